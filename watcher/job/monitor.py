"""The monitor process of `run`, from the job's start to the final report."""

import json
import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack

from watcher.agent.heartbeat import UNKNOWN_FAILURE, describe_exit
from watcher.job.ipc import (
    AttemptRegistration,
    ExitStatus,
    JobOptions,
    JobStatusFile,
    print_message,
)
from watcher.job.processes import ProcessTree, is_running_locally, wait_for_hooks
from watcher.notifications.receivers import DeliveryResult, NotificationMessage, create_receivers
from watcher.text import redact_secrets

# This import accounts for most of the monitor's startup time and memory.
lazy from watcher.job.embedded_daemon import EmbeddedDaemon
lazy from watcher.job.stop_policy import find_run_to_stop
lazy from watcher.runs.models import RunSnapshot, RunState

_POLL_INTERVAL_SECONDS = 0.25
# The heartbeat writes the `end` event first if it can: it has the Trainer's exit code, whereas the
# supervisor may have only a launcher's.
_HEARTBEAT_POLL_COUNT = 4
# `enable_jit_checkpoint` saves 3 seconds after SIGTERM, so SIGKILL must arrive before that.
_JIT_GRACE_SECONDS = 1


class JobMonitor:
    """Prints the job's incidents, stops it if requested, and records how it exited."""

    def __init__(
        self, options: JobOptions, status_file: JobStatusFile, job_pid: int, start_time: float
    ) -> None:
        self._options = options
        self._status_file = status_file
        self._job_pid = job_pid
        self._start_time = start_time
        self._process_tree = ProcessTree(job_pid)
        self._exit_stack = ExitStack()
        self._daemon: EmbeddedDaemon | None = None
        self._has_stopped_job = False
        self._unwritable_log_paths: set[str] = set()

    def run(self, pipe_descriptor: int) -> bool:
        """Monitor the job until its `ExitStatus` arrives on `pipe_descriptor`.

        Returns whether the final report has a critical finding.
        """
        with self._exit_stack:
            while not select.select([pipe_descriptor], [], [], _POLL_INTERVAL_SECONDS)[0]:
                self._poll_job()
            payload = os.read(pipe_descriptor, select.PIPE_BUF)
            # An empty payload means that the supervisor was killed. The job may still be running.
            while not payload and self._process_tree.get_running_processes():
                self._poll_job()
                time.sleep(_POLL_INTERVAL_SECONDS)
            exit_status = ExitStatus(*json.loads(payload)) if payload else None
            has_critical_finding = self._report_exit(exit_status)
        wait_for_hooks()
        return has_critical_finding

    def _poll_job(self) -> None:
        self._read_status_file()
        if not (daemon := self._update_daemon()):
            return
        daemon.print_new_incidents()
        if self._has_stopped_job or not (grace_seconds := self._options.stop_grace_seconds):
            return
        self._read_status_file()  # Another attempt may have begun while the daemon was starting.
        if run := find_run_to_stop(daemon.registry, self._status_file.registrations):
            self._stop_job(run, grace_seconds)

    def _read_status_file(self) -> None:
        """Read the job's new lines, and print why a log is not writable, once for each log."""
        self._status_file.read_new_lines()
        for registration in self._status_file.registrations:
            error = self._status_file.log_errors.get(registration.attempt_id)
            if error and registration.log_path not in self._unwritable_log_paths:
                self._unwritable_log_paths.add(registration.log_path)
                print_message(
                    f"the job cannot write {registration.log_path}: {error}",
                    "monitoring its checkpoints and other logs instead",
                )

    def _stop_job(self, run: RunSnapshot, grace_seconds: float) -> None:
        self._has_stopped_job = True
        print_message(f"stopping the job, because {run.path} has a critical finding")
        is_guarded = self._status_file.record_stop()
        if not is_guarded and run.hyperparameters.get("enable_jit_checkpoint"):
            grace_seconds = min(grace_seconds, _JIT_GRACE_SECONDS)
        # Record the stop first, so that no daemon reports the signal as a new failure.
        for registration in self._get_active_registrations():
            registration.log.end_attempt(failure=None)
        self._process_tree.terminate(self._status_file.registrations, grace_seconds)

    def _update_daemon(self) -> EmbeddedDaemon | None:
        """Start the daemon when it is first needed, and add the registered attempts to it."""
        options, status_file = self._options, self._status_file
        is_needed = status_file.registrations or options.output_directory or options.listen_address
        if is_needed and not self._daemon:
            self._daemon = EmbeddedDaemon(
                options, status_file, self._job_pid, self._start_time, self._exit_stack
            )
        if self._daemon:
            self._daemon.registry.add_new_attempts()
        return self._daemon

    def _report_exit(self, exit_status: ExitStatus | None) -> bool:
        """Print the final report, and return whether it has a critical finding."""
        self._read_status_file()
        self._end_active_attempts(exit_status)
        self._status_file.remove()
        failure = None
        if exit_status and not self._has_stopped_job:
            failure = exit_status.get_failure_message()
        daemon = self._update_daemon()
        report = daemon.print_final_report(failure) if daemon else None
        if not self._status_file.registrations:
            diagnosis = self._status_file.diagnose_missing_registration()
            print_message(f"no Trainer reported. {diagnosis}")
        if exit_status and exit_status.exit_code:
            print_message(f"the command ended: {describe_exit(exit_status.exit_code)}")
        if failure and exit_status:
            self._notify_command_failure(exit_status, report.runs if report else ())
        if not (daemon and report):
            return False
        for attempt_id, description in report.broken_attempts.items():
            if attempt_id not in daemon.reported_attempt_ids:  # It was replaced before any scan.
                self._send_notification("has a broken attempt", description)
        return report.has_critical_finding

    def _notify_command_failure(self, exit_status: ExitStatus, runs: Sequence[RunSnapshot]) -> None:
        """Send a notification for a failure before or after training, unless a run has sent one."""
        if any(run.timing.failure_message or run.critical_finding for run in runs):
            return
        is_launcher = all(each.pid != self._job_pid for each in self._status_file.registrations)
        is_stopped = any(run.timing.state is RunState.STOPPED for run in runs)
        if failure := exit_status.get_failure_message(is_launcher and is_stopped):
            description = f"The command failed before or after training: {failure}."
            self._send_notification("has failed", description)

    def _send_notification(self, title_suffix: str, description: str) -> None:
        if os.getenv("SLURM_PROCID", "0") != "0":
            return  # Each task has its own `run`, and only task 0 notifies.
        # The command is omitted, because its arguments can contain a token.
        lines = [redact_secrets(description), f"Directory: {os.getcwd()}"]
        if slurm_job_id := os.getenv("SLURM_JOB_ID"):
            lines.append(f"Slurm job: {slurm_job_id}")
        message = NotificationMessage(f"A job on {socket.gethostname()} {title_suffix}", lines)
        for receiver in create_receivers(self._options.notification_options):
            is_selected = not (receiver.is_critical_only or receiver.run_patterns)
            if is_selected and receiver.deliver(message) is DeliveryResult.FAILED:
                print_message(f"could not notify {receiver.name}")

    def _end_active_attempts(self, exit_status: ExitStatus | None) -> None:
        """Write the `end` events that neither the callback nor the heartbeat wrote."""
        for _ in range(_HEARTBEAT_POLL_COUNT):
            if not self._get_active_registrations():
                return
            time.sleep(_POLL_INTERVAL_SECONDS)
        for registration in self._get_active_registrations():
            log = registration.log
            if is_running_locally(registration):
                print_message(
                    f"the command has exited, but the Trainer (pid {registration.pid}) is running"
                )
            elif exit_status and (
                exit_status.exit_code
                or registration.pid == self._job_pid
                or log.has_training_ended()
            ):
                log.end_attempt(exit_status.get_failure_message())
            else:
                log.end_attempt(UNKNOWN_FAILURE)

    def _get_active_registrations(self) -> list[AttemptRegistration]:
        """Return the latest registration for each log, unless its attempt has an `end` event."""
        latest_by_log_path = {
            registration.log_path: registration for registration in self._status_file.registrations
        }
        return [
            registration
            for registration in latest_by_log_path.values()
            if registration.log.is_active()
        ]
