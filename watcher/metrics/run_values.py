"""The values and label values of metrics that a `RunSnapshot` does not contain directly."""

import re
from statistics import median_high

from watcher.errors import ErrorReason
from watcher.incidents.incident import Incident, IncidentType
from watcher.runs.models import RunSnapshot
from watcher.sources.base import JobLocation
from watcher.text import escape_surrogates

_TOKEN_COUNT_KEYS = ("num_input_tokens_seen", "num_tokens")  # The Trainer's and TRL's totals.
_TOKEN_RATE_ROW_COUNT = 10
_MAX_LABEL_LENGTH = 300
_FINDING_TYPES = (IncidentType.CRITICAL_FINDING, IncidentType.WARNING)
# A clause and its delimiter, as in "Loss has been NaN since step 9: likely an overflow; ...".
_CLAUSE_PATTERN = re.compile(r"(.+?)([.:;] |\.?$)")
# The state that has held since the onset, or the likely cause. Their numbers are constants.
_CONSTANT_TEXT_PATTERN = re.compile(r".* been .*?(?= since step )|likely .*")
_NUMBER_PATTERN = re.compile(r"(?<!\w)\d")  # Excludes names like `fp16`.


def get_last_eval_step(run: RunSnapshot) -> int | None:
    """Return the step of the last row that has an evaluation key."""
    history = run.history
    eval_keys = [key for key in history.keys if key.startswith("eval_")]
    row_indices = [history.get_series(key).get_row_index(-1) for key in eval_keys]
    return history.steps.item(max(row_indices)) if row_indices else None


def estimate_tokens_per_second(run: RunSnapshot) -> float | None:
    """Return the Trainer's own rate, or else the recent tokens per step times the step rate."""
    logged_rate = run.history.latest_values.get("train_tokens_per_second")
    # transformers 4 divides the tokens of all attempts by the runtime of the latest one.
    if logged_rate is not None and not _is_resumed(run):
        return logged_rate
    key = next((key for key in _TOKEN_COUNT_KEYS if key in run.history.keys), None)
    if key is None or run.timing.steps_per_second is None:
        return None
    totals = run.history.get_series(key).filter_finite()
    # The median ignores the row at which a resume restarts the total.
    tokens_per_step = [
        (totals.values.item(index) - totals.values.item(index - 1)) / step_count
        for index in range(max(len(totals) - _TOKEN_RATE_ROW_COUNT, 1), len(totals))
        if (step_count := totals.get_step(index) - totals.get_step(index - 1)) > 0
    ]
    return median_high(tokens_per_step) * run.timing.steps_per_second if tokens_per_step else None


def _is_resumed(run: RunSnapshot) -> bool:
    runtimes = run.history.get_series("train_runtime").values  # Each attempt starts at 0.
    return bool(run.resume_steps or (runtimes[1:] < runtimes[:-1]).any())


def get_job_labels(run: RunSnapshot) -> tuple[str, ...]:
    """Return the host, the Slurm job, the pod and the model's name. An unknown one is empty."""
    location = run.attempt.job_location or JobLocation()
    values = location.host, location.slurm_job, location.pod, run.hyperparameters.get("model_name")
    return tuple(_format_label(str(value or "")) for value in values)


def format_incident_cause(incident: Incident) -> str:
    """Return the part of the incident's message that is constant, and so adds only one series."""
    if incident.type not in _FINDING_TYPES or incident.kind == ErrorReason.NOT_RETAINED:
        return _format_label(incident.message)
    cause = ""
    for clause, delimiter in _CLAUSE_PATTERN.findall(incident.message):
        if match := _CONSTANT_TEXT_PATTERN.match(clause):
            cause += match[0] + delimiter
        elif not _NUMBER_PATTERN.search(clause):  # Other numbers change with every row.
            cause += clause + delimiter
        elif delimiter.startswith(".") and cause.endswith((": ", "; ")):
            cause = cause[:-2] + delimiter
    return _format_label(cause.rstrip())


def _format_label(text: str) -> str:
    return escape_surrogates(text)[:_MAX_LABEL_LENGTH]
