"""Derive incidents from snapshots, and order runs by severity.

An incident is one `IncidentType` in one attempt. `fingerprint.py` recognizes an incident that was
seen before.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from watcher.checkpoints.models import CheckpointInfo
from watcher.detection import Finding
from watcher.errors import ErrorReason, ScanError
from watcher.incidents.messages import (
    format_error,
    format_finding,
    format_state_cause,
    select_resume_checkpoint,
)
from watcher.runs.models import RunSnapshot, RunState, Snapshot

type RunKey = tuple[str, str]  # (root, run name). An empty run name denotes the root itself.


class IncidentType(StrEnum):
    """In descending severity. The values appear in metrics and in the notification state."""

    CRITICAL_FINDING = "broken"
    FAILED = "failed"
    UNREACHABLE = "unreachable"
    CONCURRENT_WRITERS = "two_jobs"
    UNREADABLE = "unreadable"
    STALLED = "stalled"
    WARNING = "warning"


URGENT_INCIDENT_TYPES = (IncidentType.CRITICAL_FINDING, IncidentType.FAILED)

_STORAGE_INCIDENT_TYPES = (
    IncidentType.UNREACHABLE,
    IncidentType.CONCURRENT_WRITERS,
    IncidentType.UNREADABLE,
)
_INCIDENT_TYPES_BY_STATE = {
    RunState.FAILED: IncidentType.FAILED,
    RunState.STALLED: IncidentType.STALLED,
}
_SEVERITY_RANKS = {incident_type: rank for rank, incident_type in enumerate([*IncidentType, None])}
_STATE_RANKS = {state: rank for rank, state in enumerate(RunState)}
_STALE_SECONDS = 24 * 3600


class Incident(NamedTuple):
    """One condition of a run or a root that should be reported."""

    type: IncidentType
    kind: str = ""  # The finding's kind, or the `ErrorReason` of a scan error.
    message: str = ""
    step: int = 0  # The finding's onset step, or else the run's global step.
    checkpoint: CheckpointInfo | None = None  # The checkpoint to roll back to.
    since: float = 0  # The Unix time at which a file or a root became unreadable.

    @property
    def name(self) -> str:
        """The deduplication key. Critical findings share one, since their kind often changes."""
        return self.kind if self.type is IncidentType.WARNING else self.type

    @property
    def is_storage_incident(self) -> bool:
        """Whether it concerns file access, and so can change while the `RunSnapshot` does not."""
        return self.type in _STORAGE_INCIDENT_TYPES

    def is_stale(self, now: float) -> bool:
        """Return whether a file has been unreadable for over a day, the limit for recent runs."""
        return self.type is IncidentType.UNREADABLE and now - self.since > _STALE_SECONDS


class IncidentTarget(NamedTuple):
    """A run or a root, with its current incidents."""

    key: RunKey
    run: RunSnapshot | None  # None for a root, and for a run without any readable file.
    incidents: list[Incident]

    @property
    def name(self) -> str:
        root_name, run_name = self.key
        return run_name or root_name


def iter_incident_targets(
    snapshot: Snapshot, skipped_runs: Container[RunSnapshot] = ()
) -> Iterator[IncidentTarget]:
    """Yield the roots, the runs with scan errors, and the recent runs not in `skipped_runs`."""
    for root in snapshot.roots:
        if root.error_message:
            incident = Incident(
                IncidentType.UNREACHABLE, message=root.error_message, since=root.last_reachable_time
            )
            yield IncidentTarget((root.name, ""), None, [incident])
        elif root.is_loaded:
            yield IncidentTarget((root.name, ""), None, [])
    errors_by_key: dict[RunKey, list[ScanError]] = defaultdict(list)
    for error in snapshot.errors:
        errors_by_key[error.root, error.run or "."].append(error)
    for run in snapshot.runs:
        key = run.root, run.name
        errors = errors_by_key.pop(key, None)
        if errors or (run.timing.is_recent and run not in skipped_runs):
            storage_incidents = get_storage_incidents(errors, run) if errors else []
            yield IncidentTarget(key, run, get_run_incidents(run) + storage_incidents)
    for key, errors in errors_by_key.items():
        yield IncidentTarget(key, None, get_storage_incidents(errors, None))


def get_run_incidents(run: RunSnapshot) -> list[Incident]:
    """Return the incidents of a recent run, most severe first.

    A failure, a stall or another critical finding is part of the first critical finding's incident.
    """
    if not run.timing.is_recent:
        return []
    # Rows inherited from an earlier attempt do not apply to the current job.
    findings = run.findings if run.attempt.has_own_rows else ()
    incidents = [
        _create_finding_incident(finding)
        for finding in findings
        if not finding.is_critical or finding is run.critical_finding
    ]
    state_type = _INCIDENT_TYPES_BY_STATE.get(run.timing.state)
    if state_type and not any(finding.is_critical for finding in findings):
        incidents.append(_create_state_incident(run, state_type))
    incidents.sort(key=lambda incident: _SEVERITY_RANKS[incident.type])
    return incidents


def get_storage_incidents(errors: Sequence[ScanError], run: RunSnapshot | None) -> list[Incident]:
    """Return the latest incident of each type among the scan `errors` of one run.

    `run` is None if none of its files could be read.
    """
    incidents_by_type: dict[IncidentType, Incident] = {}
    for error in sorted(errors, key=lambda error: error.since):
        message = format_error(error)
        if error.reason is ErrorReason.CONCURRENT_WRITERS:
            incident = Incident(IncidentType.CONCURRENT_WRITERS, "", message, since=error.since)
        elif error.reason is ErrorReason.NOT_RETAINED:
            incident = Incident(IncidentType.WARNING, error.reason, message)
        elif _blocks_monitoring(error, run):
            incident = Incident(IncidentType.UNREADABLE, error.reason, message, since=error.since)
        else:
            continue
        incidents_by_type[incident.type] = incident
    return list(incidents_by_type.values())


def has_training_incident(run: RunSnapshot, include_warnings: bool) -> bool:
    """Return whether `run` has failed or has a critical finding, however old it is.

    With `include_warnings`, a stall or any other finding counts too.
    """
    incident_type = _get_most_severe_type(run)
    return incident_type is not None if include_warnings else incident_type in URGENT_INCIDENT_TYPES


def get_severity_rank(run: RunSnapshot) -> tuple[int, bool, int, str, str]:
    """Return a sort key: by `IncidentType`, then recent runs first, then by state and name."""
    severity_rank, timing = _SEVERITY_RANKS[_get_most_severe_type(run)], run.timing
    return severity_rank, not timing.is_recent, _STATE_RANKS[timing.state], run.name, run.root


def sort_by_severity(runs: Iterable[RunSnapshot]) -> list[RunSnapshot]:
    """Return `runs` with the most severe first."""
    return sorted(runs, key=get_severity_rank)


def _get_most_severe_type(run: RunSnapshot) -> IncidentType | None:
    """Classify `run` by its findings and state. Unlike an incident, it need not be recent."""
    if run.critical_finding:
        return IncidentType.CRITICAL_FINDING
    state_type = _INCIDENT_TYPES_BY_STATE.get(run.timing.state)
    return state_type or (IncidentType.WARNING if run.findings else None)


def _create_finding_incident(finding: Finding) -> Incident:
    incident_type = IncidentType.CRITICAL_FINDING if finding.is_critical else IncidentType.WARNING
    message = format_finding(finding)
    return Incident(incident_type, finding.kind, message, finding.onset_step, finding.checkpoint)


def _create_state_incident(run: RunSnapshot, incident_type: IncidentType) -> Incident:
    return Incident(
        incident_type,
        message=format_state_cause(run, include_location=False) or "",
        step=run.metadata.global_step,
        checkpoint=select_resume_checkpoint(run),
    )


def _blocks_monitoring(error: ScanError, run: RunSnapshot | None) -> bool:
    """Return whether `error` could hide new rows.

    A corrupt file that is followed by later files does not, and neither does the key limit.
    """
    if run is None or error.reason in (ErrorReason.HUNG, ErrorReason.INTERNAL):
        return True
    exceeds_key_limit = error.reason is ErrorReason.LIMIT and error.path == run.path
    return not exceeds_key_limit and error.since >= run.timing.last_write_time - 1
