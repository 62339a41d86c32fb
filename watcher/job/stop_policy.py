"""Decide whether `--stop-on-critical` stops the job."""

from collections.abc import Sequence

from watcher.history import keys
from watcher.job.ipc import AttemptRegistration
from watcher.job.registry import ACTIVE_STATES, JobRunRegistry
from watcher.runs.models import RunSnapshot

# A resumed job that inherits a critical finding is stopped after this many rows of its own.
_MAX_RECOVERY_ROW_COUNT = 5


def find_run_to_stop(
    registry: JobRunRegistry, registrations: Sequence[AttemptRegistration]
) -> RunSnapshot | None:
    """Return a run that this job is training now, and whose own rows have a critical finding."""
    for run in registry.get_snapshot().runs:
        is_training = run.timing.state in ACTIVE_STATES and not run.timing.has_training_ended
        if not (is_training and _has_own_critical_finding(run)):
            continue
        if registration := registry.get_registration(run):
            if _is_current_attempt(run, registration, registrations):
                return run
        elif registry.is_output_directory(run):  # A run below it could belong to another job.
            return run
    return None


def _is_current_attempt(
    run: RunSnapshot,
    registration: AttemptRegistration,
    registrations: Sequence[AttemptRegistration],
) -> bool:
    """Return whether `run` shows what its process is training now. It can be one scan old."""
    latest_by_process = {(each.host, each.pid): each for each in registrations}
    if latest_by_process[registration.host, registration.pid] is not registration:
        return False
    if run.attempt.id == registration.attempt_id:
        return registration.log.is_active() and not registration.log.has_training_ended()
    # The log is not writable, and a checkpoint does not name its attempt.
    return run.timing.last_write_time >= registration.read_time


def _has_own_critical_finding(run: RunSnapshot) -> bool:
    """Return whether a critical finding began in the latest attempt, or outlasted its recovery."""
    if not (run.critical_finding and run.attempt.has_own_rows):
        return False
    resume_step = run.attempt.resume_step or 0
    if not resume_step or run.critical_finding.onset_step > resume_step:
        return True
    return any(
        (run.history.get_series(key).steps > resume_step).sum() >= _MAX_RECOVERY_ROW_COUNT
        for key in keys.LOSS
    )
