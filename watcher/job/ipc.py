"""Data that the supervisor, the monitor and the job exchange.

This module is imported before the job starts, so it must be cheap to import.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from watcher.agent.heartbeat import (
    INTERRUPT_LINE,
    STATUS_FILE_VARIABLE,
    AttemptLog,
    describe_failure,
)
from watcher.agent.stop_guard import STOP_LINE
from watcher.config import Config, NotificationOptions
from watcher.environment import get_child_environment
from watcher.text import escape_unprintable, redact_secrets

_STARTUP_DIRECTORY = str(Path(__file__).absolute().with_name("startup"))
# After Ctrl-C, a launcher can exit with any status. A later exit has a cause of its own.
_INTERRUPT_WINDOW_SECONDS = 10
_LAUNCHER_SHUTDOWN_SECONDS = 30  # How long torchrun waits for its workers, by default.


@dataclass(frozen=True)
class JobOptions:
    """How `run` monitors its job."""

    config: Config
    notification_options: NotificationOptions
    poll_interval: float
    output_directory: str | None  # Scanned until the callback registers an attempt.
    stop_grace_seconds: float | None  # From SIGTERM to SIGKILL. With None, no job is stopped.
    retention_directory: Path | None
    listen_address: tuple[str, int] | None
    token_file: Path | None


class ExitStatus(NamedTuple):
    """How the job's command exited."""

    exit_code: int  # -N if signal N killed the command.
    seconds_since_interrupt: float = math.inf  # From the last SIGINT to the exit.

    @property
    def shell_status(self) -> int:
        """The status that a shell would report: 128 + N for signal N."""
        return self.exit_code if self.exit_code >= 0 else 128 - self.exit_code

    def get_failure_message(self, is_launcher_stopping: bool = False) -> str | None:
        """Describe the failure, or return None after success or a deliberate stop.

        `is_launcher_stopping` means that the command is a launcher whose Trainer was interrupted.
        """
        window = _INTERRUPT_WINDOW_SECONDS + is_launcher_stopping * _LAUNCHER_SHUTDOWN_SECONDS
        was_interrupted = self.exit_code >= 0 and self.seconds_since_interrupt < window
        return None if was_interrupted else describe_failure(self.exit_code)


class AttemptRegistration(NamedTuple):
    """An attempt that the callback in this job has started."""

    log_path: str
    attempt_id: str
    host: str
    pid: int
    slurm_step_id: str | None
    first_step: int = 0  # Positive if the attempt resumed from a checkpoint.
    read_time: float = 0  # When the monitor read the line, which is after the attempt began.

    @classmethod
    def from_json(cls, line: bytes) -> Self:
        """Parse a line of the status file. The keys are fixed: any release may write them."""
        fields = json.loads(line)
        return cls(
            log_path=fields["log"],
            attempt_id=fields["attempt"],
            host=fields["host"],
            pid=fields["pid"],
            slurm_step_id=fields["slurm_step"],
            first_step=fields.get("step", 0),
            read_time=time.time(),
        )

    @property
    def output_directory(self) -> str:
        return os.path.dirname(self.log_path)

    @property
    def log(self) -> AttemptLog:
        return AttemptLog(self.log_path, self.attempt_id)


class JobStatusFile:
    """The file through which the job reports its attempts to `run`.

    It is a file, in the state directory if possible, because `srun` may start the Trainer on
    another host, which shares the home directory but not the temporary directory or loopback.

    Each line is a stage that startup/sitecustomize.py reached, an `AttemptRegistration` as JSON, or
    `log_error ATTEMPT_ID MESSAGE`. The supervisor appends a line for Ctrl-C, so that the heartbeat
    does not record a failure, and the monitor appends one for stop_guard.py.
    `path` is None if no file could be created.
    """

    def __init__(self, path: str | None) -> None:
        self.registrations: list[AttemptRegistration] = []
        self.log_errors: dict[str, str] = {}  # Why a log is not writable, by attempt ID.
        self._path = path or ""  # Every operation on "" raises FileNotFoundError.
        self._offset = 0
        self._stage_details: dict[str, str] = {}

    @property
    def is_callback_loaded(self) -> bool:
        """Whether sitecustomize.py has loaded the callback and the stop guard into the job."""
        return "loaded" in self._stage_details

    def build_job_environment(self) -> dict[str, str]:
        """Return the original environment, with the variables that load the callback."""
        environment = get_child_environment()
        search_paths = filter(None, [_STARTUP_DIRECTORY, environment.get("PYTHONPATH")])
        return {
            **environment,
            "PYTHONPATH": os.pathsep.join(search_paths),
            STATUS_FILE_VARIABLE: self._path,
        }

    def read_new_lines(self) -> None:
        """Parse the complete lines that were appended since the previous call."""
        # Reopening the file revalidates the NFS client's cache.
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                try:
                    self.registrations.append(AttemptRegistration.from_json(line))
                except KeyError, TypeError, ValueError:
                    self._parse_stage(line.decode(errors="replace").strip())

    def record_interrupt(self) -> None:
        self._append_line(INTERRUPT_LINE)

    def record_stop(self) -> bool:
        """Announce that the job is about to be stopped. Return whether the job will obey it."""
        return self._append_line(STOP_LINE) and self.is_callback_loaded

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)

    def diagnose_missing_registration(self) -> str:
        """Explain why `registrations` is empty, from the last stage that the job reached."""
        if not self._path:
            return "The state directory and the temporary directories are full or not writable."
        if "error" in self._stage_details:
            return f"The callback could not be loaded: {self._stage_details['error']}"
        if self.is_callback_loaded:
            return (
                "The callback was loaded, but no main process started training. The job may have "
                "exited first, only evaluated, run a hyperparameter search, or be another rank."
            )
        if "python" in self._stage_details:
            return (
                "Python started, but never imported transformers.Trainer. A launcher that starts "
                "another Python process must pass PYTHONPATH to it."
            )
        return (
            "No Python process used the PYTHONPATH that run set. A container, ssh, `python -I` or "
            "a script that sets PYTHONPATH discards it; add the callback to the training script."
        )

    def _parse_stage(self, line: str) -> None:
        stage, _, detail = line.partition(" ")
        self._stage_details[stage] = detail
        if stage == "log_error":
            attempt_id, _, message = detail.partition(" ")
            self.log_errors.setdefault(attempt_id, message)

    def _append_line(self, line: bytes) -> bool:
        with suppress(OSError):
            with open(self._path, "ab") as file:
                file.write(line)
            return True
        return False


@contextmanager
def create_status_file(state_directory: Path) -> Iterator[JobStatusFile]:
    """Create a file with mode 0600, and remove it on exit.

    Falls back to a temporary directory if `state_directory` is full or not writable.
    """
    path = None
    for directory in (state_directory.absolute(), None, Path("/dev/shm")):
        try:
            path = _allocate_file(directory)
            break
        except OSError as error:
            name = directory or "the temporary directory"
            print_message(f"cannot write in {name}: {error.strerror}")
    status_file = JobStatusFile(path)
    try:
        yield status_file
    finally:
        status_file.remove()


def _allocate_file(directory: Path | None) -> str:
    """Create a file in `directory`, or in the temporary directory, and return its path."""
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    descriptor, path = tempfile.mkstemp(prefix="trainer-watcher-job-", dir=directory)
    try:
        # A full file system still accepts an empty file. This write allocates a block, which
        # also has room for later lines if the file system fills up after the job has started.
        with open(descriptor, "wb") as file:
            file.write(b"created\n")
    except OSError:
        os.unlink(path)
        raise
    return path


def print_message(*lines: str) -> None:
    """Write `lines` to standard error, after a newline that ends any progress bar's line."""
    text = "".join(
        f"trainer-watcher: {escape_unprintable(redact_secrets(line))}\n" for line in lines
    )
    with suppress(OSError):
        os.write(2, f"\n{text}".encode())
