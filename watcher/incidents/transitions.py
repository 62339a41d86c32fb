"""Detect what changed between two snapshots of a run, and log each transition once."""

import logging
from collections.abc import Iterable

from watcher.errors import ScanError
from watcher.incidents.fingerprint import Fingerprint
from watcher.incidents.incident import URGENT_INCIDENT_TYPES, Incident, get_run_incidents
from watcher.incidents.messages import format_error
from watcher.runs.models import ReadResult, RunSnapshot
from watcher.runs.timestamps import is_copied_run

logger = logging.getLogger("watcher")


def diff_incidents(previous: RunSnapshot | None, current: RunSnapshot) -> list[Incident]:
    """Return the incidents of `current` that began after `previous`, or all if that is None."""
    if previous is current:
        return []
    incidents = get_run_incidents(current)
    if previous is None or not incidents:
        return incidents
    previous_names = {incident.name for incident in get_run_incidents(previous)}
    return [
        incident
        for incident in incidents
        if incident.name not in previous_names or not _is_same_incident(incident, previous, current)
    ]


def diff_errors(previous: Iterable[ScanError], current: Iterable[ScanError]) -> list[ScanError]:
    """Return the errors in `current` whose path and reason are not in `previous`."""
    previous_keys = {(error.path, error.reason) for error in previous}
    return [error for error in current if (error.path, error.reason) not in previous_keys]


def format_incident(run: RunSnapshot, incident: Incident) -> str:
    """Return "PATH: KIND: MESSAGE"."""
    return f"{run.path}: {incident.kind or incident.name}: {incident.message}"


def log_transitions(previous: ReadResult, current: ReadResult) -> None:
    """Log the state changes, new incidents, recoveries and new errors between two reads."""
    previous_runs = {run.path: run for run in previous.runs}
    for run in current.runs:
        if run.timing.is_recent:
            _log_run_transitions(previous_runs.get(run.path), run)
    if current.errors:
        log_new_errors(previous.errors, current.errors)


def log_new_errors(previous: Iterable[ScanError], current: Iterable[ScanError]) -> None:
    """Log a warning for each error in `current` that is not in `previous`."""
    for error in diff_errors(previous, current):
        logger.warning("%s", format_error(error))


def _log_run_transitions(previous: RunSnapshot | None, current: RunSnapshot) -> None:
    state = current.timing.state
    if previous and previous.timing.state is not state:
        logger.info("%s is %s at step %d", current.path, state, current.metadata.global_step)
    for incident in diff_incidents(previous, current):
        is_urgent = incident.type in URGENT_INCIDENT_TYPES
        # A first read logs only urgent incidents, so that startup does not flood the log.
        if (previous or is_urgent) and not is_copied_run(current):
            level = logging.WARNING if is_urgent else logging.INFO
            logger.log(level, "%s", format_incident(current, incident))
    if previous and previous.critical_finding and not current.critical_finding:
        logger.info("%s has recovered", current.path)


def _is_same_incident(incident: Incident, previous: RunSnapshot, current: RunSnapshot) -> bool:
    # This runs for every row of a live log, and a fingerprint costs a pass over the history.
    if previous.attempt == current.attempt and previous.checkpoints == current.checkpoints:
        return True
    fingerprint = Fingerprint.from_run(previous, previous.timing.last_write_time)
    return fingerprint.matches_incident(incident, current)
