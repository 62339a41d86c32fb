"""Select the runs, attempts and errors that belong to one job."""

import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, override

from watcher.config import ScanOptions
from watcher.errors import ScanError
from watcher.job.ipc import AttemptRegistration, JobStatusFile
from watcher.job.processes import is_unrelated_process
from watcher.runs.models import EarlierAttempt, RunSnapshot, RunState, Snapshot
from watcher.scheduling.registry import RunRegistry
from watcher.storage.permissions import User

ACTIVE_STATES = (RunState.RUNNING, RunState.STALLED)


class BrokenAttempt(NamedTuple):
    """An attempt of this job that has a critical finding, and that its run no longer shows."""

    run: RunSnapshot
    number: int  # Counts this job's attempts in the run's directory, from 1.
    attempt: EarlierAttempt


class JobRunRegistry(RunRegistry):
    """A registry whose snapshots contain only the runs that this job wrote.

    An output directory can contain an earlier attempt, or the runs of other jobs. Those must not
    notify, appear in the metrics, start `--on-critical`, stop this job or set its exit status.
    """

    command_failure: str | None = None  # Applies to runs in which no callback could record it.

    def __init__(
        self,
        options: ScanOptions,
        status_file: JobStatusFile,
        job_pid: int,
        output_directory: str | None,
    ) -> None:
        super().__init__([output_directory] if output_directory else [], options)
        self._status_file = status_file
        self._job_pid = job_pid
        self._output_directory = output_directory and os.path.realpath(output_directory)
        # Other threads read these, so they are replaced, never modified.
        self._registrations: dict[str, AttemptRegistration] = {}  # By attempt ID.
        self._latest_registrations: dict[str, AttemptRegistration] = {}  # By real directory.
        self._is_unrelated_by_attempt_id: dict[str | None, bool] = {}

    def add_new_attempts(self) -> None:
        """Watch the output directory of each attempt that registered since the previous call."""
        for registration in self._status_file.registrations:
            if registration.attempt_id not in self._registrations:
                directory = os.path.realpath(registration.output_directory)
                self._registrations = self._registrations | {registration.attempt_id: registration}
                self._latest_registrations = self._latest_registrations | {directory: registration}
                self.add_root(registration.output_directory)

    @override
    def get_snapshot(self, is_final: bool = False, *, user: User | None = None) -> Snapshot:
        snapshot = super().get_snapshot(is_final, user=user)
        job_runs = {run: self._apply_failure(run) for run in snapshot.runs if self._is_job_run(run)}
        is_job_run_by_key = {(run.root, run.name): run in job_runs for run in snapshot.runs}
        return replace(
            snapshot,
            runs=tuple(job_runs.values()),
            errors=tuple(
                error
                for error in snapshot.errors
                if is_job_run_by_key.get((error.root, error.run), self._is_job_error(error))
            ),
            free_bytes={
                job_runs[run]: size for run, size in snapshot.free_bytes.items() if run in job_runs
            },
        )

    def get_registration(self, run: RunSnapshot) -> AttemptRegistration | None:
        """Return the attempt of this job that `run` shows, if it registered."""
        if registration := self._registrations.get(run.attempt.id or ""):
            return registration
        # Without a writable log, the checkpoints and event files are the evidence of an attempt.
        if self._status_file.log_errors and self._is_written_since_start(run):
            registration = self._latest_registrations.get(os.path.realpath(run.path))
            if registration and registration.attempt_id in self._status_file.log_errors:
                return registration
        return None

    def is_output_directory(self, run: RunSnapshot) -> bool:
        """Return whether `run` is in `--output-dir` itself, and not in a subdirectory."""
        return os.path.realpath(run.path) == self._output_directory

    def iter_broken_attempts(self) -> Iterator[BrokenAttempt]:
        """Yield the broken attempts that a new start replaced, as in a k-fold loop.

        An attempt that was followed by a resume is omitted: the resumed attempt has the result.
        """
        for run in super().get_snapshot().runs:
            attempts = {attempt.id: attempt for attempt in run.earlier_attempts}
            registrations = [
                registration
                for registration in self._registrations.values()
                if registration.attempt_id in attempts or registration.attempt_id == run.attempt.id
            ]
            for number, registration in enumerate(registrations, start=1):
                attempt = attempts.get(registration.attempt_id)
                was_resumed = number < len(registrations) and registrations[number].first_step > 0
                if attempt and attempt.critical_finding and not was_resumed:
                    yield BrokenAttempt(run, number, attempt)

    def _apply_failure(self, run: RunSnapshot) -> RunSnapshot:
        if not (self.command_failure and run.timing.state in ACTIVE_STATES):
            return run
        registration = self.get_registration(run)
        if registration and registration.attempt_id not in self._status_file.log_errors:
            return run
        timing = replace(run.timing, state=RunState.FAILED, failure_message=self.command_failure)
        return replace(run, timing=timing)

    def _is_job_run(self, run: RunSnapshot) -> bool:
        if self._registrations:
            return self.get_registration(run) is not None
        return self._is_written_since_start(run) and not self._is_unrelated_run(run)

    def _is_written_since_start(self, run: RunSnapshot) -> bool:
        return run.timing.last_write_time >= self.options.job_start_time

    def _is_unrelated_run(self, run: RunSnapshot) -> bool:
        """Return whether the log of `run`, which did not register, names another job."""
        location = run.attempt.job_location
        if location is None or location.pid is None or self.is_output_directory(run):
            return False
        # The result is cached, because it could not be determined after the process has exited.
        if run.attempt.id not in self._is_unrelated_by_attempt_id:
            own_slurm_ids = {os.getenv("SLURM_JOB_ID"), _get_array_task_id()} - {None}
            self._is_unrelated_by_attempt_id[run.attempt.id] = (
                location.slurm_job not in own_slurm_ids
                if location.slurm_job and own_slurm_ids
                else location.host == socket.gethostname()
                and is_unrelated_process(location.pid, self._job_pid)
            )
        return self._is_unrelated_by_attempt_id[run.attempt.id]

    def _is_job_error(self, error: ScanError) -> bool:
        """Classify an error that has no readable run by its path."""
        if not (self._registrations and error.run):
            return True
        path = os.path.dirname(error.path)
        if os.path.basename(path).startswith("checkpoint-"):
            path = os.path.dirname(path)
        return any(
            os.path.realpath(directory) in self._latest_registrations
            for directory in (path, error.path)
        )


def _get_array_task_id() -> str | None:
    array_id, task_id = os.getenv("SLURM_ARRAY_JOB_ID"), os.getenv("SLURM_ARRAY_TASK_ID")
    return array_id and f"{array_id}_{task_id}"
