"""The daemon that runs inside the monitor process, restricted to the runs of one job."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, override

from watcher.checkpoints.store import prepare_retention_directory
from watcher.config import ScanOptions
from watcher.daemon import logger as daemon_logger
from watcher.daemon import run_daemon
from watcher.errors import ScanError, UserError
from watcher.incidents.messages import format_error, format_finding, format_state_cause
from watcher.incidents.transitions import diff_errors, diff_incidents, format_incident
from watcher.job.ipc import JobOptions, JobStatusFile, print_message
from watcher.job.registry import JobRunRegistry
from watcher.reporting.report import print_report
from watcher.runs.models import RunSnapshot, RunState
from watcher.scheduling.registry import RunRegistry
from watcher.scheduling.scheduler import Scheduler
from watcher.web.server import ServerOptions

_FINAL_SCAN_TIMEOUT_SECONDS = 15


class FinalReport(NamedTuple):
    """The job's runs after its command has exited."""

    runs: Sequence[RunSnapshot] = ()
    # The descriptions of broken attempts that no run shows, by attempt ID.
    broken_attempts: Mapping[str, str] = frozendict()

    @property
    def has_critical_finding(self) -> bool:
        return bool(self.broken_attempts) or any(run.critical_finding for run in self.runs)


class EmbeddedDaemon:
    """Scans, notifies and serves in background threads until `exit_stack` is closed."""

    def __init__(
        self,
        options: JobOptions,
        status_file: JobStatusFile,
        job_pid: int,
        start_time: float,
        exit_stack: ExitStack,
    ) -> None:
        _configure_terminal_logging()
        scan_options = ScanOptions(
            config=options.config,
            job_start_time=start_time,
            retention_directory=_try_prepare_retention(options.retention_directory),
        )
        self.registry = JobRunRegistry(scan_options, status_file, job_pid, options.output_directory)
        self.reported_attempt_ids: set[str | None] = set()  # Those seen with a critical finding.
        self._status_file = status_file
        self._scheduler = _start_daemon(self.registry, options, exit_stack)
        self._previous_runs: dict[str, RunSnapshot] = {}
        self._previous_errors: Sequence[ScanError] = ()

    def print_new_incidents(self) -> None:
        """Print the incidents and scan errors that began since the previous call."""
        snapshot = self.registry.get_snapshot()
        lines = [
            line
            for run in snapshot.runs
            for line in _format_new_incidents(self._previous_runs.get(run.path), run)
        ]
        lines += map(format_error, diff_errors(self._previous_errors, snapshot.errors))
        if lines:
            print_message(*lines)
        self.reported_attempt_ids |= {
            run.attempt.id for run in snapshot.runs if run.critical_finding
        }
        self._previous_runs = {run.path: run for run in snapshot.runs}
        self._previous_errors = snapshot.errors

    def print_final_report(self, command_failure: str | None) -> FinalReport:
        """Scan once more after the command has exited, and print the job's runs."""
        self._scheduler.scan_and_wait(_FINAL_SCAN_TIMEOUT_SECONDS)
        self.registry.command_failure = command_failure
        snapshot = self.registry.get_snapshot(is_final=True)
        if snapshot.runs:
            print_message("the verdict:")  # A released heading, at which scripts split the output.
            with suppress(OSError, SystemExit):  # Rich raises SystemExit on a closed pipe.
                print_report(snapshot)
                sys.stdout.flush()
        elif self._status_file.log_errors:
            print_message("no final report: the job could not write its log, and has no checkpoint")
        elif self._status_file.registrations:
            print_message(
                "no final report: the callback's log could not be written or read, "
                "or another job now writes to it"
            )
        broken_attempts = {
            attempt.id: f"{run.path}: attempt {number} of this job is broken: "
            f"{finding.kind}: {format_finding(finding)}"
            for run, number, attempt in self.registry.iter_broken_attempts()
            if (finding := attempt.critical_finding)
        }
        if broken_attempts:
            print_message(*broken_attempts.values())
        return FinalReport(snapshot.runs, broken_attempts)


def _format_new_incidents(previous: RunSnapshot | None, run: RunSnapshot) -> Iterator[str]:
    for incident in diff_incidents(previous, run):
        yield format_incident(run, incident)
    # The failure is part of the critical finding's incident, but it explains why the output ends.
    if run.timing.state is RunState.FAILED and run.critical_finding and run.attempt.has_own_rows:
        is_printed = previous and previous.timing.state is RunState.FAILED
        if not is_printed:
            yield f"{run.path}: failed: {format_state_cause(run, include_location=False)}"


class _TerminalHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _configure_terminal_logging() -> None:
    """Print the daemon's URL and warnings, but not the transition log, which would be duplicate."""
    handler = _TerminalHandler()
    handler.addFilter(lambda record: record.name != "watcher")
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    daemon_logger.setLevel(logging.INFO)


def _try_prepare_retention(retention_directory: Path | None) -> Path | None:
    """Return `retention_directory` if it is usable. Otherwise print the error and return None."""
    try:
        if retention_directory:
            prepare_retention_directory(retention_directory)
    except UserError as error:
        print_message(f"monitoring without checkpoint retention: {error}")
        return None
    return retention_directory


def _start_daemon(registry: RunRegistry, options: JobOptions, exit_stack: ExitStack) -> Scheduler:
    """Start the daemon, without its HTTP server if that fails to start."""

    def enter_daemon(server_options: ServerOptions | None) -> Scheduler:
        return exit_stack.enter_context(
            run_daemon(
                registry, server_options, options.notification_options, options.poll_interval
            )
        )

    if options.listen_address:
        try:
            host, port = options.listen_address
            return enter_daemon(ServerOptions(host, port, token_file=options.token_file))
        except (UserError, OSError) as error:
            print_message(f"monitoring without the HTTP server: {error}")
    return enter_daemon(None)
