"""Start the job, forward signals to it, and return its exit status.

A forked process, the monitor, reads the logs, evaluates the rules and sends notifications. The
supervisor only waits, so that no error in monitoring can terminate it, and with it a Slurm
allocation or a container. It runs before the job starts, so this module must be cheap to import.
"""

import errno
import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple, NoReturn

import platformdirs

from watcher.job.ipc import ExitStatus, JobOptions, JobStatusFile, create_status_file, print_message
from watcher.job.signals import BLOCKED_SIGNALS, SignalForwarder, drain_pending_signals
lazy from watcher.job.monitor import JobMonitor

_MONITOR_TIMEOUT_SECONDS = 60  # For the final scan, pending notifications and `--on-critical`.
_MTIME_RESOLUTION_SECONDS = 0.01  # The kernel sets mtimes from a coarse clock.
_CRITICAL_EXIT_CODE = 3  # The monitor's exit code if a critical finding is active.


class _CommandResult(NamedTuple):
    """The outcome of one execution of the job's command."""

    exit_status: ExitStatus
    has_critical_finding: bool = False


def supervise_job(command: Sequence[str], options: JobOptions) -> int:
    """Run `command` until it exits, and return the exit status for `run`."""
    _reserve_standard_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # SIG_IGN would discard the job's exit status.
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
    result = _execute_command(command, options, original_mask)
    return result.exit_status.shell_status or int(result.has_critical_finding)


def _execute_command(
    command: Sequence[str], options: JobOptions, signal_mask: Iterable[int]
) -> _CommandResult:
    """Execute `command` once, with a status file and a monitor that end with it."""
    default_directory = platformdirs.user_state_path("trainer-watcher")
    state_directory = options.notification_options.state_directory or default_directory
    with create_status_file(state_directory) as status_file:
        start_time = time.time() - _MTIME_RESOLUTION_SECONDS
        try:
            job_pid = _spawn_job(command, status_file.build_job_environment(), signal_mask)
        except OSError as error:
            print_message(f"cannot start {command[0]}: {error.strerror}")
            exit_code = 127 if error.errno == errno.ENOENT else 126  # The shell's convention.
            return _CommandResult(ExitStatus(exit_code))
        monitor = _MonitorProcess(options, status_file, job_pid, start_time)
        exit_status = _wait_for_job(job_pid, monitor, status_file)
        timeout = _MONITOR_TIMEOUT_SECONDS + (options.stop_grace_seconds or 0)
        return _CommandResult(exit_status, monitor.wait_for_result(exit_status, timeout))


def _reserve_standard_descriptors() -> None:
    """Open /dev/null on each closed descriptor from 0 to 2, so that no other file gets it.

    The new descriptors are not inheritable, so they are still closed in the job.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _spawn_job(
    command: Sequence[str], environment: Mapping[str, str], signal_mask: Iterable[int]
) -> int:
    """Start `command` with the open files and signal dispositions that `run` inherited."""
    try:
        return os.posix_spawnp(
            command[0],
            list(command),
            environment,
            setsigmask=signal_mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these at startup.
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    script_path = shutil.which(command[0]) or command[0]  # Shells accept a script without `#!`.
    return _spawn_job(["/bin/sh", script_path, *command[1:]], environment, signal_mask)


def _wait_for_job(job_pid: int, monitor: _MonitorProcess, status_file: JobStatusFile) -> ExitStatus:
    """Forward signals to `job_pid` until it exits."""
    interrupt_time = -math.inf
    with closing(SignalForwarder(job_pid)) as forwarder:
        while (exit_code := _poll_exit_code(job_pid)) is None:
            monitor.is_running()  # Reports a crash of the monitor.
            signal_number = signal.sigwaitinfo(BLOCKED_SIGNALS).si_signo
            if signal_number == signal.SIGINT:  # A hung mount must not delay the forwarding.
                threading.Thread(target=status_file.record_interrupt, daemon=True).start()
            if signal_number == signal.SIGCHLD:
                continue
            if signal.SIGINT in forwarder.forward_signals(signal_number):
                interrupt_time = time.monotonic()
    if signal.SIGINT in set(drain_pending_signals()):  # The job may exit before SIGINT is read.
        interrupt_time = time.monotonic()
    return ExitStatus(exit_code, seconds_since_interrupt=time.monotonic() - interrupt_time)


def _poll_exit_code(child_pid: int) -> int | None:
    exited_pid, wait_status = os.waitpid(child_pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if exited_pid else None


class _MonitorProcess:
    """The forked process that runs `JobMonitor`. It receives the job's `ExitStatus` on a pipe."""

    def __init__(
        self, options: JobOptions, status_file: JobStatusFile, job_pid: int, start_time: float
    ) -> None:
        self._exit_code: int | None = None
        try:
            read_descriptor, self._write_descriptor = os.pipe()
            self._pid = os.fork()
        except OSError as error:
            self._exit_code = 1
            print_message(f"cannot start monitoring; the job continues: {error}")
            return
        if self._pid == 0:
            self._run_child(options, status_file, job_pid, start_time, read_descriptor)
        os.close(read_descriptor)

    def is_running(self) -> bool:
        """Poll the process, and print a message the first time that it is found to have failed."""
        if self._exit_code is None:
            self._exit_code = _poll_exit_code(self._pid)
            if self._exit_code not in (None, 0, _CRITICAL_EXIT_CODE):
                print_message("monitoring failed; the job is not affected")
        return self._exit_code is None

    def wait_for_result(self, exit_status: ExitStatus, timeout: float) -> bool:
        """Send `exit_status`, and return whether the final report has a critical finding.

        Kills the process after `timeout` seconds, or on Ctrl-C.
        """
        if self.is_running():
            with suppress(OSError):
                os.write(self._write_descriptor, json.dumps(exit_status).encode())
        deadline = time.monotonic() + timeout
        while self.is_running():
            remaining_seconds = max(0, deadline - time.monotonic())
            signal_info = signal.sigtimedwait({signal.SIGCHLD, signal.SIGINT}, remaining_seconds)
            if not signal_info or signal_info.si_signo == signal.SIGINT:
                os.kill(self._pid, signal.SIGKILL)
                print_message("stopped waiting for the final report")
                break
        return self._exit_code == _CRITICAL_EXIT_CODE

    def _run_child(
        self,
        options: JobOptions,
        status_file: JobStatusFile,
        job_pid: int,
        start_time: float,
        read_descriptor: int,
    ) -> NoReturn:
        exit_code = 1
        try:
            os.close(self._write_descriptor)
            _detach_from_terminal()
            monitor = JobMonitor(options, status_file, job_pid, start_time)
            exit_code = _CRITICAL_EXIT_CODE if monitor.run(read_descriptor) else 0
        except Exception as error:
            print_message(f"{type(error).__name__}: {error}")
        finally:
            os._exit(exit_code)  # A normal exit would wait for threads blocked on a hung mount.


def _detach_from_terminal() -> None:
    """Release the terminal, stdin and stdout, and survive the signals that terminate the job."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.stderr:
        os.dup2(sys.stderr.fileno(), 1)
    ignored_signals = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    for signal_number in ignored_signals:
        signal.signal(signal_number, lambda *_: None)  # `--on-critical` would inherit SIG_IGN.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
