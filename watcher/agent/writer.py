"""Write the events of an attempt. docs/live-logs.md specifies the log format."""

from __future__ import annotations

import json
import math
import mmap
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from . import metadata
from .heartbeat import (
    ACTIVITY_TIME,
    FIELD_COUNT,
    HAS_TRAINING_ENDED,
    IS_SILENT,
    LONGEST_SILENT,
    STATUS_FILE_VARIABLE,
    STEP,
    get_inode,
)

FILE_NAME = "trainer_watcher.jsonl"
FORMAT_VERSION = 2
HEARTBEAT_SECONDS = 10.0

_HEARTBEAT_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "heartbeat.py")
_MAX_ARRAY_SIZE = 4096
_TAIL_BYTES = 1 << 16


class AttemptWriter:
    """Writes the events of one call of `Trainer.train`, and owns its heartbeat process."""

    def __init__(self, log_path: str, first_step: int, attempt_id: str | None = None) -> None:
        self.log_path = log_path
        self.first_step = first_step
        # Not `random`: the job seeds it, and depends on its state.
        self.attempt_id = attempt_id or os.urandom(6).hex()
        self._pid = os.getpid()
        self._heartbeat: subprocess.Popen[bytes] | None = None
        self._last_poll_time = 0.0
        self._has_reported_error = False
        self.progress: Any = [0.0] * FIELD_COUNT
        self._operation: str | None = None
        self._longest_seconds: dict[str, float] = {}  # Of the completed operations, by name.

    def begin_attempt(self, args: Any, state: Any, model: Any) -> None:
        """Start the heartbeat, register the attempt with `run`, and write the `begin` event."""
        # `Trainer.__init__` creates `output_dir`, but a script can change the argument afterward.
        if getattr(args, "should_save", False):
            with suppress(OSError):
                os.makedirs(os.path.dirname(self.log_path), exist_ok=True)
        with suppress(OSError):
            self._start_heartbeat()
        self.record_activity(state.global_step, "start")
        hostname = socket.gethostname()
        self._register_attempt(hostname)
        self.append_event(
            "begin",
            version=FORMAT_VERSION,
            step=state.global_step,
            max_steps=state.max_steps,
            host=hostname,
            pid=self._pid,
            slurm_job=metadata.get_slurm_job_id(),
            heartbeat=HEARTBEAT_SECONDS if self._heartbeat else None,
            hyperparameters=metadata.get_hyperparameters(args, model),
            pod=metadata.get_pod_name(hostname),
            process=metadata.get_process_identity(),
        )

    def record_activity(self, step: int, operation: str | None) -> None:
        """Publish `step`, and the `operation` without callbacks that starts now, if any."""
        progress, now = self.progress, time.monotonic()
        if (operation or self._operation) and not progress[HAS_TRAINING_ENDED]:
            longest = self._longest_seconds
            # These two occur once, and callbacks divide them into parts of unrelated durations.
            if self._operation and self._operation not in ("start", "stop"):
                seconds = now - progress[ACTIVITY_TIME]
                longest[self._operation] = max(seconds, longest.get(self._operation, 0.001))
            self._operation = operation
            progress[IS_SILENT] = float(bool(operation))
            progress[LONGEST_SILENT] = longest.get(operation or "", 0.0)
        progress[STEP] = float(step)
        progress[ACTIVITY_TIME] = now

    def end_training(self, outcome: str) -> None:
        """Record that `train()` is returning. The final save usually follows."""
        step = int(self.progress[STEP])
        self.record_activity(step, "save")
        self.progress[HAS_TRAINING_ENDED] = 1.0
        self.append_event("train_end", step=step, outcome=outcome, inode=get_inode(self.log_path))

    def record_shutdown(self, outcome: str) -> None:
        """Record that the interpreter is exiting normally, with a status that is not yet known."""
        self.append_event("shutdown", step=int(self.progress[STEP]), outcome=outcome)

    def end_attempt(self, outcome: str, failure: str | None = None) -> None:
        try:
            step = int(self.progress[STEP])
            self.append_event("end", step=step, outcome=outcome, failure=failure)
        finally:
            self.stop_heartbeat()

    def append_event(self, event: str, **fields: Any) -> None:
        record = {"event": event, "attempt": self.attempt_id, **fields, "time": time.time()}
        # The leading newline terminates a partial line that a killed process may have written.
        self._write_line(f"\n{_encode_json(record)}")

    def append_row(self, row: dict[str, Any]) -> None:
        """Append a `log` event. This can run at every step, so it encodes only `row`."""
        self._write_line(
            f'{{"event": "log", "attempt": "{self.attempt_id}", '
            f'"row": {_encode_json(row)}, "time": {time.time():.6f}}}'
        )

    def _write_line(self, line: str) -> None:
        if os.getpid() != self._pid:
            return  # A forked worker inherits this object, but must not write to the log.
        if self.progress[HAS_TRAINING_ENDED] and not os.path.exists(self.log_path):
            return  # The script has deleted or moved its output.
        try:
            _append_line(self.log_path, line, os.O_CREAT)
        except OSError as error:
            if not self._has_reported_error:
                self._has_reported_error = True
                _report_status(f"log_error {self.attempt_id} {error}")
            raise

    def has_heartbeat(self) -> bool:
        return self._heartbeat is not None and self._heartbeat.poll() is None

    def stop_heartbeat(self) -> None:
        if self._heartbeat and os.getpid() == self._pid:
            self._heartbeat.kill()
            with suppress(subprocess.TimeoutExpired):
                self._heartbeat.wait(1)
        self._heartbeat = None

    def restart_heartbeat_if_killed(self) -> None:
        """Replace a killed heartbeat, or the next long pause would be reported as a failure."""
        if self._heartbeat and (now := time.monotonic()) - self._last_poll_time >= 1:
            self._last_poll_time = now  # Polling at every row would be 10% of the callback's cost.
            if (self._heartbeat.poll() or 0) < 0:
                self._start_heartbeat()

    def _register_attempt(self, hostname: str) -> None:
        registration = {
            "log": self.log_path,
            "attempt": self.attempt_id,
            "host": hostname,
            "pid": self._pid,
            "slurm_step": metadata.get_slurm_step_id(),
            "step": self.first_step,
        }
        _report_status(_encode_json(registration))

    def _start_heartbeat(self) -> None:
        """Start heartbeat.py, which reads `progress` from shared memory."""
        # In a frozen application, `sys.executable` would start the job a second time.
        if getattr(sys, "frozen", False) or not os.path.exists(_HEARTBEAT_SCRIPT):
            return
        # A write to a mapped file on a disk or a network mount could block the training step.
        with tempfile.TemporaryFile(dir="/dev/shm") as shared_file:
            shared_file.write(struct.pack(f"{len(self.progress)}d", *self.progress))
            shared_file.flush()
            self.progress = memoryview(mmap.mmap(shared_file.fileno(), 0)).cast("d")
            arguments = [self.log_path, self.attempt_id, str(self._pid), str(HEARTBEAT_SECONDS)]
            self._heartbeat = subprocess.Popen(
                # -S skips the job's packages, but honors PYTHONHOME, which this Python may need.
                [sys.executable, "-S", _HEARTBEAT_SCRIPT, *arguments],
                env={**os.environ, "PYTHONPATH": ""},
                stdin=shared_file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C and Ctrl-Z must reach only the job.
            )


def read_latest_attempt_id(log_path: str, start_time: float) -> str | None:
    """Return the attempt ID of the log's last line, or None if the line predates `start_time`."""
    with suppress(OSError, IndexError), open(log_path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        matches = re.findall(rb'"attempt": "(\w+)".*"time": ([\d.]+)}', file.read())
        attempt_id, write_time = matches[-1]
        # Ranks start at slightly different times.
        if float(write_time) > start_time - HEARTBEAT_SECONDS:
            return str(attempt_id, "ascii")
    return None


def _report_status(line: str) -> None:
    with suppress(KeyError, OSError):  # `run` did not start this job, or has exited.
        _append_line(os.environ[STATUS_FILE_VARIABLE], line)


def _convert_to_numbers(value: Any) -> Any:
    """Convert a tensor or an array to a float or a list, and any other object to None."""
    with suppress(Exception):
        size = math.prod(getattr(value, "shape", ()))
        if size == 1:
            with suppress(Exception):
                return float(value.item() if hasattr(value, "item") else value)
        return value.tolist() if size <= _MAX_ARRAY_SIZE else None
    return None


_encode_json = json.JSONEncoder(default=_convert_to_numbers, skipkeys=True).encode


def _append_line(path: str, line: str, open_flags: int = 0) -> None:
    # Closing the file makes the line visible over NFS, and generates an inotify event.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | open_flags, 0o666)
    try:
        os.write(descriptor, f"{line}\n".encode())
    finally:
        os.close(descriptor)
