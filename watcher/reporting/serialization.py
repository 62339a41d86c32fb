"""The JSON document of `check --json` and `/api/runs`, which docs/commands.md describes.

Its keys are released, so each one that differs from its field's name is explicit.
"""

import json
import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import msgspec

from watcher.checkpoints.models import CheckpointInfo
from watcher.detection import Finding
from watcher.errors import ScanError
from watcher.incidents.incident import sort_by_severity
from watcher.incidents.messages import (
    format_checkpoint_caveat,
    format_error,
    format_finding,
    format_state_cause,
    get_error_kind,
    get_remedies,
    group_errors_by_run,
    select_resume_checkpoint,
)
from watcher.reporting.ranking import MetricSummary, get_logged_keys, get_majority_direction
from watcher.runs.models import RunSnapshot, Snapshot
from watcher.text import escape_surrogates

type _JsonValue = float | str | None  # A non-finite number is a string; see `_encode_nonfinite`.

# msgspec's own encoder cannot escape non-ASCII text, and would silently write NaN as null.
_JSON_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False)

# A `RunSnapshot` is immutable, so its JSON is valid for as long as the other inputs are equal.
_json_cache: WeakKeyDictionary[RunSnapshot, tuple[object, str]] = WeakKeyDictionary()


class _JobJson(msgspec.Struct):
    host: str | None
    pid: int | None
    slurm_job: str | None


class _KeyValueJson(msgspec.Struct):
    key: str
    value: _JsonValue


class _MetricSummaryJson(msgspec.Struct):
    last: _JsonValue
    minimum: _JsonValue = msgspec.field(name="lowest")
    maximum: _JsonValue = msgspec.field(name="highest")


class _FindingJson(msgspec.Struct):
    kind: str
    severity: str
    onset_step: int = msgspec.field(name="step")
    message: str
    checkpoint_path: str | None = msgspec.field(name="checkpoint")


class _ResumeJson(msgspec.Struct):
    path: str
    caveat: str


class _RunErrorJson(msgspec.Struct):
    kind: str
    message: str


class _RunJson(msgspec.Struct):
    name: str = msgspec.field(name="run")
    root: str
    path: str
    owner: str
    labels: dict[str, str]
    job: _JobJson | None
    training_type: str = msgspec.field(name="family")
    hyperparameters: dict[str, _JsonValue]
    state: str
    failure: str | None
    is_recent: bool = msgspec.field(name="recent")
    global_step: int
    max_steps: int | None
    epoch: _JsonValue
    loss: _JsonValue
    reward: _JsonValue
    learning_rate: _JsonValue
    eval_loss: _JsonValue
    primary_metrics: list[_KeyValueJson] = msgspec.field(name="lead")
    best_metric: _KeyValueJson | None = msgspec.field(name="best")
    best_eval_loss: float | None
    metric_summaries: dict[str, _MetricSummaryJson] = msgspec.field(name="values")
    last_write_time: float = msgspec.field(name="last_update")
    stall_timeout: _JsonValue = msgspec.field(name="allowance_seconds")
    estimated_finish_time: _JsonValue = msgspec.field(name="estimated_finish")
    last_good_checkpoint: str | None
    is_resumable: bool | None = msgspec.field(name="resumable")
    findings: list[_FindingJson]
    state_cause: str | None = msgspec.field(name="why")
    remedies: list[str]
    resume_checkpoint: _ResumeJson | None = msgspec.field(name="resume")
    skipped_checks: tuple[str, ...] = msgspec.field(name="unchecked")
    errors: list[_RunErrorJson] = msgspec.field(name="faults")


class _PathErrorJson(msgspec.Struct):
    path: str
    message: str


class _DocumentJson(msgspec.Struct):
    """The top-level fields other than `runs`, which is joined from cached text."""

    errors: list[_PathErrorJson]
    roots: list[str]
    is_ready: bool = msgspec.field(name="ready")
    denied_run_count: int = msgspec.field(name="denied_runs")
    keys: list[str]
    higher_is_better: dict[str, bool | None]


def serialize_runs(
    snapshot: Snapshot, runs: Sequence[RunSnapshot] | None = None, keys: Sequence[str] = ()
) -> str:
    """Return the JSON document for `runs`, with a summary of each of `keys` in each run.

    `runs` defaults to all runs of `snapshot`, most severe first.
    """
    if runs is None:
        runs = sort_by_severity(snapshot.runs)
    compared_keys = set(keys)
    for run in runs:
        compared_keys.update(run.detection.primary_metric_keys)
        if best_metric := run.detection.best_metric:
            compared_keys.add(best_metric.key)
    document = _DocumentJson(
        errors=[_PathErrorJson(path, message) for path, message in get_error_messages(snapshot)],
        roots=[root.name for root in snapshot.roots],
        is_ready=snapshot.is_ready,
        denied_run_count=snapshot.denied_run_count,
        keys=get_logged_keys(runs),
        higher_is_better={key: get_majority_direction(runs, key) for key in sorted(compared_keys)},
    )
    errors_by_run = group_errors_by_run(snapshot)
    runs_json = ", ".join(_serialize_run(run, keys, errors_by_run.get(run, [])) for run in runs)
    return f'{{"runs": [{runs_json}], {_encode_struct(document).removeprefix("{")}'


def get_error_messages(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Return (path, message) for each unreachable root, and then for each scan error."""
    root_errors = [(root.name, root.error_message) for root in snapshot.roots if root.error_message]
    scan_errors = [(escape_surrogates(error.path), error.message) for error in snapshot.errors]
    return root_errors + sorted(scan_errors)


def _serialize_run(run: RunSnapshot, keys: Sequence[str], errors: list[ScanError]) -> str:
    cached_inputs, text = _json_cache.get(run, (None, ""))
    if cached_inputs != (keys, errors):
        text = _encode_struct(_build_run_json(run, keys, errors))
        _json_cache[run] = (keys, errors), text
    return text


def _encode_struct(struct: msgspec.Struct) -> str:
    return _JSON_ENCODER.encode(msgspec.to_builtins(struct, enc_hook=float))


def _build_run_json(run: RunSnapshot, keys: Sequence[str], errors: list[ScanError]) -> _RunJson:
    detection, timing, latest_values = run.detection, run.timing, run.history.latest_values
    location, last_good = run.attempt.job_location, run.last_good_checkpoint
    best_metric = detection.best_metric
    return _RunJson(
        name=run.name,
        root=run.root,
        path=escape_surrogates(run.path),
        owner=run.owner,
        labels=dict(run.labels),
        job=_JobJson(location.host, location.pid, location.slurm_job) if location else None,
        training_type=detection.training_type,
        hyperparameters={
            name: _encode_nonfinite(value) for name, value in run.hyperparameters.items()
        },
        state=timing.state,
        failure=timing.failure_message,
        is_recent=timing.is_recent,
        global_step=run.metadata.global_step,
        max_steps=run.metadata.max_steps,
        epoch=_encode_nonfinite(run.metadata.epoch),
        loss=_encode_nonfinite(latest_values.get("loss")),
        reward=_encode_nonfinite(detection.reward),
        learning_rate=_encode_nonfinite(latest_values.get("learning_rate")),
        eval_loss=_encode_nonfinite(latest_values.get("eval_loss")),
        primary_metrics=[
            _KeyValueJson(key, _encode_nonfinite(latest_values.get(key)))
            for key in detection.primary_metric_keys
        ],
        best_metric=(
            _KeyValueJson(best_metric.key, _encode_nonfinite(best_metric.value))
            if best_metric
            else None
        ),
        best_eval_loss=MetricSummary.from_run(run, "eval_loss").minimum,
        metric_summaries={
            key: _build_summary_json(run, key) for key in keys if key in run.history.keys
        },
        last_write_time=timing.last_write_time,
        stall_timeout=_encode_nonfinite(timing.stall_timeout),
        estimated_finish_time=_encode_nonfinite(timing.finish_time),
        last_good_checkpoint=_get_checkpoint_path(last_good),
        is_resumable=last_good.is_resumable if last_good else None,
        findings=[_build_finding_json(finding) for finding in run.findings],
        state_cause=format_state_cause(run),
        remedies=get_remedies(run),
        resume_checkpoint=_build_resume_json(run),
        skipped_checks=detection.skipped_checks,
        errors=[
            _RunErrorJson(get_error_kind(error), escape_surrogates(format_error(error)))
            for error in errors
        ],
    )


def _build_summary_json(run: RunSnapshot, key: str) -> _MetricSummaryJson:
    summary = MetricSummary.from_run(run, key)
    return _MetricSummaryJson(_encode_nonfinite(summary.last), summary.minimum, summary.maximum)


def _build_finding_json(finding: Finding) -> _FindingJson:
    return _FindingJson(
        kind=finding.kind,
        severity=finding.severity,
        onset_step=finding.onset_step,
        message=format_finding(finding),
        checkpoint_path=_get_checkpoint_path(finding.checkpoint),
    )


def _build_resume_json(run: RunSnapshot) -> _ResumeJson | None:
    if (checkpoint := select_resume_checkpoint(run)) is None:
        return None
    return _ResumeJson(escape_surrogates(checkpoint.path), format_checkpoint_caveat(checkpoint))


def _get_checkpoint_path(checkpoint: CheckpointInfo | None) -> str | None:
    return escape_surrogates(checkpoint.path) if checkpoint else None


def _encode_nonfinite(value: _JsonValue) -> _JsonValue:
    """Convert NaN and the infinities, which JSON lacks, to "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
