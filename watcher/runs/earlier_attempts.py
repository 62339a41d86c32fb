"""The findings of a job's earlier attempts, for the final report of `run`."""

from collections.abc import Callable

from watcher.detection import AuxiliaryInputs, DetectionResult
from watcher.history.history import History, StateMetadata
from watcher.runs.attempts import Attempt, MergedHistory
from watcher.runs.models import EarlierAttempt
from watcher.runs.timestamps import COPY_WINDOW_SECONDS

type RuleEvaluator = Callable[[History, StateMetadata, AuxiliaryInputs], DetectionResult]


class EarlierAttemptTracker:
    """Evaluates the rules on the attempts since `job_start_time` that a run does not show.

    Results are kept after the log's source has evicted their attempts.
    """

    def __init__(self, evaluate_rules: RuleEvaluator, job_start_time: float) -> None:
        self._evaluate_rules = evaluate_rules
        self._job_start_time = job_start_time
        self._results: dict[str, EarlierAttempt] = {}  # By attempt ID.
        self._cache_keys: dict[str, object] = {}

    def update_attempts(self, merged: MergedHistory) -> tuple[EarlierAttempt, ...]:
        """Return those attempts, oldest first. There are none if `job_start_time` is 0."""
        if not self._job_start_time:
            return ()
        for attempt in merged.other_attempts:
            self._update_attempt(attempt)
        current_id = merged.attempt.job_metadata.attempt_id
        return tuple([result for result in self._results.values() if result.id != current_id])

    def _update_attempt(self, attempt: Attempt) -> None:
        job = attempt.job_metadata
        if job.attempt_id is None:
            return
        log = attempt.logs[0]
        # The margin allows for the clock of another node.
        is_of_earlier_job = (log.job_write_time or 0) < self._job_start_time - COPY_WINDOW_SECONDS
        cache_key = len(log.history), job.outcome
        has_own_rows = len(log.history) > log.inherited_row_count
        if (
            is_of_earlier_job
            or not has_own_rows
            or self._cache_keys.get(job.attempt_id) == cache_key
        ):
            return
        self._cache_keys[job.attempt_id] = cache_key
        inputs = AuxiliaryInputs(hyperparameters=job.hyperparameters)
        findings = self._evaluate_rules(log.history, log.metadata, inputs).findings
        self._results[job.attempt_id] = EarlierAttempt(
            job.attempt_id, attempt.global_step, job.outcome, findings
        )
