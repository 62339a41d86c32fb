"""Group the segments of a run's sources into attempts, and merge them into one history."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from watcher.history import keys
from watcher.history.diff import HistoryDiff, diff_histories
from watcher.history.history import History, StateMetadata
from watcher.runs.file_cache import FileCache
from watcher.runs.overlap import find_concurrent_log, has_outlived
from watcher.runs.summary import ends_with_summary
from watcher.runs.timestamps import COPY_WINDOW_SECONDS
from watcher.sources.base import AttemptOutcome, JobMetadata, Segment
from watcher.sources.trainer_state import TrainerState
from watcher.storage.base import FileVersion

type SegmentComparator = Callable[[Segment, Segment], HistoryDiff]

_LOG_START_TOLERANCE_SECONDS = 60  # One job opens all of its logs within this time.
_WRITE_ORDER_MARGIN_SECONDS = 60
_MTIME_RESOLUTION_SECONDS = 2
_DISTINCTIVE_KEYS = (*keys.LOSS, *keys.GRADIENT_NORM, *keys.EVAL_LOSS, "eval_runtime")
_INITIAL_ROW_COUNT = 8  # Two logs can be of one attempt only if this many initial rows match.


@dataclass(eq=False)
class Attempt:
    """One execution of `train()`, with the segment that each source has for it."""

    logs: list[Segment]  # In order of precedence.
    state: TrainerState | None = None

    @property
    def resume_step(self) -> int:
        """The step at which it started: the minimum, since some logs give only an upper bound."""
        return min((log.resume_step for log in self.logs if log.resume_step is not None), default=0)

    @property
    def segments(self) -> list[Segment]:
        return [self.state, *self.logs] if self.state else self.logs

    @property
    def global_step(self) -> int:
        return max(segment.metadata.global_step for segment in self.segments)

    @property
    def logging_interval(self) -> int:
        """The number of steps between the rows of its logs, or 0 if that is unknown."""
        return max((log.logging_interval for log in self.logs), default=0)

    @property
    def job_metadata(self) -> JobMetadata:
        return self.logs[0].job_metadata if self.logs else JobMetadata()

    def could_have_checkpoint_at(self, step: int) -> bool:
        """Return whether it trained far enough for another attempt to resume from `step`."""
        return self.resume_step < step <= self.global_step + self.logging_interval


@dataclass(frozen=True, eq=False)
class MergedHistory:
    """The history of a run's latest attempt, including the rows that it inherited."""

    metadata: StateMetadata
    history: History
    attempt: Attempt
    resume_chain: Sequence[Attempt]  # `attempt`, preceded by those whose rows it inherits.
    other_attempts: Sequence[Attempt]  # All but `attempt`, oldest first.
    # The step that the process had reached before it restarted `attempt` at step 0, if it did.
    restarted_from_step: int | None
    resume_steps: tuple[int, ...]
    identity: object  # Stays equal as long as the history only gains rows from live logs.
    # An earlier attempt's log that was still being written after this attempt started.
    concurrent_log: Segment | None

    @property
    def base_state(self) -> TrainerState | None:
        """The state file from which `history` takes its first rows, if any."""
        return next((attempt.state for attempt in self.resume_chain if attempt.state), None)

    @property
    def has_log_ended(self) -> bool:
        """Whether the job has logged the end of training or its training summary."""
        job = self.attempt.job_metadata
        return bool(job.outcome) or job.has_training_ended or self.has_summary

    @property
    def has_summary(self) -> bool:
        """Whether this attempt, and not an earlier one, logged the training summary."""
        return ends_with_summary(self.history) and self.has_own_rows

    @property
    def has_own_rows(self) -> bool:
        """Whether any row comes after the attempt's resume step."""
        resume_step = self.attempt.resume_step
        inherited_row_count = self.history.count_rows_through(resume_step) if resume_step else 0
        return len(self.history) > inherited_row_count


class HistoryMerger:
    """Merges segments. Reuses the results of the previous merge, so a new live row is cheap."""

    def __init__(self) -> None:
        # A cache entry that one merge does not use is dropped.
        self._cache: dict[Hashable, Any] = {}
        self._previous_cache: dict[Hashable, Any] = {}

    def merge_segments(
        self, state: TrainerState | None, logs: Sequence[Segment]
    ) -> MergedHistory | None:
        """Merge the current `state` with `logs`. Return None if they contain no attempt."""
        self._previous_cache, self._cache = self._cache, {}
        all_attempts = group_into_attempts(
            state, logs, self._diff_initial_rows, self._diff_state_to_log
        )
        if not all_attempts:
            return None
        attempts = all_attempts[: _find_current_index(all_attempts) + 1]
        _assign_evaluation_logs(logs, attempts[-1])
        resume_chain = _get_resume_chain(attempts)
        # A state file contains the rows of all earlier attempts.
        state_indices = (index for index, attempt in enumerate(resume_chain) if attempt.state)
        chain = resume_chain[next(state_indices, 0) :]
        history = History()
        for attempt, successor in zip(chain, [*chain[1:], None], strict=True):
            history = self._merge_attempt(attempt, history, successor)
        latest = chain[-1]
        identity = tuple(
            (attempt.resume_step, *(segment.identity for segment in attempt.segments))
            for attempt in chain
        )
        resume_steps = {
            attempt.resume_step
            for attempt in attempts
            if 0 < attempt.resume_step <= latest.resume_step
        }
        return MergedHistory(
            _merge_metadata(latest, history, state),
            history,
            latest,
            resume_chain,
            [attempt for attempt in all_attempts if attempt is not latest],
            _find_step_before_restart(attempts),
            tuple(sorted(resume_steps)),
            identity,
            find_concurrent_log(latest.logs, logs),
        )

    def _merge_attempt(
        self, attempt: Attempt, inherited_history: History, successor: Attempt | None
    ) -> History:
        """Return the rows of the state file, or `inherited_history`, plus later rows of each log.

        The result ends at the step from which `successor` resumed.
        """
        history, step = inherited_history, attempt.resume_step
        if attempt.state:
            history = attempt.state.history
            step = max(attempt.state.metadata.global_step, history.last_step)
        for log in attempt.logs:
            if successor is None or step < successor.resume_step:
                history = self._append_log_rows(history, step, log)
                step = max(step, history.last_step)
        if successor is None:
            return history
        end_step = successor.resume_step
        return self._get_or_compute(
            ("truncated", history, end_step),
            lambda: history.head(history.count_rows_through(end_step)),
        )

    def _append_log_rows(self, history: History, step: int, log: Segment) -> History:
        """Return `history`, which is complete through `step`, plus the later rows of `log`."""
        if not len(history):
            return log.history
        if log.metadata.global_step < step:
            return history
        key = "appended", history, step, log.identity
        merged: History
        if key in self._previous_cache:
            merged, next_row_index = self._previous_cache[key]
        else:
            merged, next_row_index = history, _find_first_new_row(history, step, log)
        if next_row_index < len(log.history):
            merged = merged.with_rows_from(log.history, next_row_index)
            next_row_index = len(log.history)
        # The first new row can still change until the log has passed `step`.
        if log.history.last_step > step:
            self._cache[key] = merged, next_row_index
        return merged

    def _diff_initial_rows(self, left: Segment, right: Segment) -> HistoryDiff:
        left_count, right_count = (
            min(len(log.history), log.inherited_row_count + _INITIAL_ROW_COUNT)
            for log in (left, right)
        )
        return self._get_or_compute(
            ("initial_rows", left.identity, right.identity, left_count, right_count),
            lambda: diff_histories(left.history.head(left_count), right.history.head(right_count)),
        )

    def _diff_state_to_log(self, state: Segment, log: Segment) -> HistoryDiff:
        overlap_row_count = log.history.count_rows_through(state.history.last_step)
        # Inherited rows are skipped, since a log only infers them for the checkpoint it resumed.
        return self._get_or_compute(
            ("state", state.identity, log.identity, overlap_row_count),
            lambda: diff_histories(state.history, log.history, log.resume_step or -1),
        )

    def _get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        result: T = self._previous_cache[key] if key in self._previous_cache else compute()
        self._cache[key] = result
        return result


class CheckpointAncestry:
    """Determines which checkpoints are ancestors of the attempt that a run shows.

    Results are cached until the merged history changes other than by gaining live rows.
    """

    def __init__(self, file_cache: FileCache) -> None:
        self._file_cache = file_cache
        self._merged: MergedHistory | None = None
        self._ancestor_steps: dict[FileVersion, int | None] = {}

    def set_history(self, merged: MergedHistory) -> None:
        if self._merged is None or self._merged.identity != merged.identity:
            self._ancestor_steps = {}
        self._merged = merged

    def get_ancestor_step(self, file: FileVersion) -> int | None:
        """Return the step of a state file, or None if it is unreadable or is not an ancestor."""
        merged = self._merged
        if merged is None or file in self._file_cache.errors:
            return None
        if (state := merged.attempt.state) and state.file == file:
            return state.metadata.global_step
        if file in self._ancestor_steps:
            return self._ancestor_steps[file]
        # These results are not cached, since the history can still reach the file's step.
        if (self._file_cache.get_global_step(file) or 0) > merged.metadata.global_step:
            return None
        if (tail := self._file_cache.get_state_tail(file)) is None:
            return None
        metadata, last_rows = tail
        if metadata.global_step > merged.metadata.global_step:
            return None
        is_ancestor = _is_ancestor(metadata.global_step, last_rows, merged.history)
        # Without distinctive values, the checkpoint of a previous fold would match too.
        if is_ancestor and not _has_distinctive_values(last_rows):
            is_ancestor = not _predates_attempt(file, metadata.global_step, merged.attempt)
        self._ancestor_steps[file] = metadata.global_step if is_ancestor else None
        return self._ancestor_steps[file]


def group_into_attempts(
    state: TrainerState | None,
    logs: Sequence[Segment],
    diff_initial_rows: SegmentComparator,
    diff_state_to_log: SegmentComparator,
) -> list[Attempt]:
    """Group `state` and the training logs among `logs` into attempts, oldest first."""
    attempts: list[Attempt] = []
    for log in sorted(logs, key=lambda log: log.start_time):
        if log.resume_step is None:
            continue
        if attempts and _belongs_to_attempt(log, attempts[-1], diff_initial_rows):
            attempts[-1].logs.append(log)
            attempts[-1].logs.sort(key=lambda log: log.precedence)
        else:
            attempts.append(Attempt([log]))
    if state:
        _assign_state(state, attempts, diff_state_to_log)
    return attempts


def _belongs_to_attempt(
    log: Segment, attempt: Attempt, diff_initial_rows: SegmentComparator
) -> bool:
    """Return whether `log` records `attempt` in another format."""
    if any(other.precedence == log.precedence for other in attempt.logs):
        return False
    primary_log = attempt.logs[0]
    diff = diff_initial_rows(primary_log, log)
    if diff.first_conflict_step is not None:
        return False
    # Equal seeds give equal rows, so the two must also have been written at the same time.
    if log.start_time <= primary_log.end_time + _LOG_START_TOLERANCE_SECONDS:
        return True
    return diff.last_common_step is not None and log.metadata.global_step == attempt.global_step


def _assign_state(
    state: TrainerState, attempts: list[Attempt], diff_state_to_log: SegmentComparator
) -> None:
    """Assign `state` to the latest attempt that could have written it, or insert a new attempt."""
    for attempt in reversed(attempts):
        if any(_could_have_written_state(log, state, diff_state_to_log) for log in attempt.logs):
            attempt.state = state
            return
    index = sum(not _is_later_attempt(attempt.logs[0], state) for attempt in attempts)
    attempts.insert(index, Attempt([], state))


def _assign_evaluation_logs(logs: Sequence[Segment], attempt: Attempt) -> None:
    """Add the logs that evaluate the last step of `attempt`. An evaluation opens its own file."""
    evaluation_logs = (log for log in logs if log.resume_step is None)
    for log in sorted(evaluation_logs, key=lambda log: log.start_time):
        is_later = all(log.start_time >= other.start_time for other in attempt.logs)
        if is_later and log.metadata.global_step == attempt.global_step:
            attempt.logs.append(log)


def _could_have_written_state(
    log: Segment, state: Segment, diff_state_to_log: SegmentComparator
) -> bool:
    """Return whether the attempt that wrote `log` could also have written `state`."""
    resume_step = log.resume_step or 0
    if state.metadata.global_step <= resume_step:
        return False
    # A checkpoint's step can be after the log's last row, but its rows cannot.
    if log.metadata.global_step < state.history.last_step:
        return False
    # A much later state is another attempt's, such as a rerun with the same seed.
    if state.write_time > log.file.write_time + COPY_WINDOW_SECONDS:
        return False
    diff = diff_state_to_log(state, log)
    if diff.first_conflict_step is not None:
        return False
    if diff.last_common_step is not None and diff.last_common_step > resume_step:
        return True
    # The state was saved before the attempt's first row, so only the times can be compared.
    return state.history.last_step <= resume_step and state.write_time >= log.start_time


def _is_later_attempt(log: Segment, state: Segment) -> bool:
    """Return whether `log` belongs to a later attempt than `state`.

    After a copy, an event file still contains its original timestamps, while the state file has the
    time of the copy. So the log file's own write time is compared too, with a margin.
    """
    return (
        log.end_time >= state.write_time
        or log.write_time > state.write_time + _WRITE_ORDER_MARGIN_SECONDS
    )


def _find_current_index(attempts: Sequence[Attempt]) -> int:
    """Return the index of the latest attempt, or of an earlier one that outlived it."""
    current_index = len(attempts) - 1
    for index in reversed(range(current_index)):
        earlier_logs, later_logs = attempts[index].logs, attempts[current_index].logs
        if earlier_logs and later_logs and has_outlived(earlier_logs[0], later_logs[0]):
            current_index = index
    return current_index


def _find_step_before_restart(attempts: Sequence[Attempt]) -> int | None:
    """Return the highest step that the process of the last attempt discarded by restarting."""
    *earlier_attempts, latest = attempts
    location = latest.job_metadata.job
    if latest.resume_step or location is None or location.pid is None:
        return None
    discarded_steps = []
    # `auto_find_batch_size` can restart several times, and only the first loses many steps.
    for attempt in reversed(earlier_attempts):
        job = attempt.job_metadata
        is_same_process = job.job == location and job.process == latest.job_metadata.process
        was_interrupted = job.outcome in (None, AttemptOutcome.FAILED)
        if not is_same_process or not was_interrupted or job.has_training_ended:
            break
        discarded_steps.append(attempt.global_step)
    return max(discarded_steps, default=None)


def _get_resume_chain(attempts: list[Attempt]) -> list[Attempt]:
    """Return the latest attempt and those whose rows it inherits, oldest first."""
    *earlier_attempts, latest = attempts
    chain = [latest]
    while earlier_attempts and (step := chain[0].resume_step):
        # An aborted attempt may lie between an attempt and the one that it resumed.
        candidates = [
            attempt for attempt in earlier_attempts if attempt.could_have_checkpoint_at(step)
        ]
        parent = (candidates or earlier_attempts)[-1]
        chain.insert(0, parent)
        earlier_attempts = earlier_attempts[: earlier_attempts.index(parent)]
    return chain


def _find_first_new_row(history: History, step: int, log: Segment) -> int:
    """Return the index of the first row of `log` that `history`, ending at `step`, lacks."""
    if history.last_step < step and log.resume_step == step:
        # The log may have inherited rows that `history` lacks.
        return log.history.count_rows_through(history.last_step)
    # Rows such as the summary can be logged at the checkpoint's step, after it was written.
    existing_keys = {key for row in history.get_rows_at_step(step).values() for key in row}
    for row_index, row in log.history.get_rows_at_step(step).items():
        row_keys = row.keys() - {"epoch"}
        has_mostly_new_keys = len(row_keys - existing_keys) > len(row_keys & existing_keys)
        if row_index >= log.inherited_row_count and has_mostly_new_keys:
            return row_index
    return log.history.count_rows_through(step)


def _merge_metadata(attempt: Attempt, history: History, state: Segment | None) -> StateMetadata:
    """Return the metadata of `attempt`. The run's current `state` may be an earlier attempt's."""
    if attempt.state:
        metadata = attempt.state.metadata
        if attempt.global_step == metadata.global_step:
            return metadata
    elif state and attempt.resume_step >= state.metadata.global_step:
        # The attempt resumed at or after `state`, whose best checkpoint is therefore still valid.
        metadata = replace(state.metadata, has_ended=False)
    else:
        metadata = StateMetadata()
    logged_max_steps = (log.metadata.max_steps for log in attempt.logs if log.metadata.max_steps)
    return replace(
        metadata,
        global_step=attempt.global_step,
        max_steps=next(logged_max_steps, metadata.max_steps),
        epoch=history.latest_values.get("epoch", metadata.epoch),
        # A job may log one more step after a stop request. Any later step means that it resumed.
        has_ended=metadata.has_ended and attempt.global_step <= metadata.global_step + 1,
        may_skip_last_checkpoint=False,
        may_skip_last_row=attempt.logs[0].metadata.may_skip_last_row,
    )


def _is_ancestor(step: int, last_rows: History, history: History) -> bool:
    """Return whether a state file at `step` that ends with `last_rows` is a prefix of `history`."""
    if not len(last_rows):
        return not history.count_rows_through(step)
    # The last rows suffice, because no other attempt logs identical values at those steps.
    diff = diff_histories(last_rows, history)
    return diff.first_conflict_step is None and diff.last_common_step is not None


def _has_distinctive_values(rows: History) -> bool:
    return any(len(rows.get_series(key).filter_finite_nonzero()) for key in _DISTINCTIVE_KEYS)


def _predates_attempt(file: FileVersion, step: int, attempt: Attempt) -> bool:
    """Return whether `file`, at a `step` that `attempt` trained itself, is older than `attempt`."""
    start_time = min((log.start_time for log in attempt.logs), default=0)
    return step > attempt.resume_step and file.write_time < start_time - _MTIME_RESOLUTION_SECONDS
