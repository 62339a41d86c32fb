"""A child process of the Trainer that logs that the Trainer is alive and, later, how it exited.

A thread could not do this. It would stop logging whenever a long call held the GIL, and it could
observe a signal only by replacing the job's handler.

The callback runs this file as a script with the job's interpreter, so it imports no other module of
the package. The callback kills the process if it ends the attempt itself.
"""

from __future__ import annotations

import glob
import json
import mmap
import os
import re
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import Any

UNKNOWN_FAILURE = "the process exited for an unknown reason; it was probably killed"
STATUS_FILE_VARIABLE = "TRAINER_WATCHER_REPORT_FILE"
INTERRUPT_LINE = b"interrupted\n"

_POLL_INTERVAL_SECONDS = 0.25
# After training: short enough to write the `end` event before the shell's next command reads it.
_EXIT_POLL_INTERVAL_SECONDS = 0.01
_SUPERVISOR_WAIT_SECONDS = 2  # `run` may know the exit code when this process does not.
_INTERRUPT_WINDOW_SECONDS = 10  # An exit this soon after Ctrl-C is attributed to Ctrl-C.
_TAIL_BYTES = 1 << 20
# The fields of the shared memory, which are doubles.
FIELD_COUNT = 6
STEP, ACTIVITY_TIME, IS_SILENT, LONGEST_SILENT, HAS_TRAINING_ENDED, INTERRUPT_TIME = range(
    FIELD_COUNT
)
# After training, the job is active while it exceeds either rate. Polling threads stay below both.
_MIN_IO_BYTES_PER_SECOND = 100_000
_MIN_CHILD_CPU_FRACTION = 0.1
# Indexes into the fields of /proc/PID/stat that follow the name.
START_TICKS_INDEX = 19
_MEMORY_SIZE_INDEX, _STACK_ADDRESS_INDEX, _WAIT_STATUS_INDEX = 20, 25, 49
_SYS_PIDFD_OPEN = 434  # From asm-generic/unistd.h.
# From linux/pidfd.h.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")  # The `mask` and `exit_code` fields of `struct pidfd_info`.


class AttemptLog:
    """The events of one attempt in the callback's log."""

    def __init__(self, path: str, attempt_id: str) -> None:
        self.path = path
        self.attempt_id = attempt_id

    def append_event(self, event: str, **fields: Any) -> None:
        """Append one event. A log that was deleted is not created again."""
        record = {"event": event, "attempt": self.attempt_id, **fields, "time": time.time()}
        prefix = "\n" if event == "end" else ""  # A killed job may have written a partial line.
        with suppress(OSError), open(self.path, "ab", buffering=0, opener=_open_existing) as file:
            file.write(f"{prefix}{json.dumps(record)}\n".encode())

    def get_size(self) -> int | None:
        try:
            return os.stat(self.path).st_size
        except OSError:
            return None

    def follow_rename(self, directory_inode: int | None) -> None:
        """Update `path` if the output directory now has another name in the same parent."""
        directory, name = os.path.split(os.path.abspath(self.path))
        if self.get_size() is None:
            with suppress(OSError):
                for entry in os.scandir(os.path.dirname(directory)):
                    if entry.inode() == directory_inode:
                        self.path = os.path.join(entry.path, name)

    def is_active(self) -> bool:
        """Return whether the end of the log has events of this attempt, but no `end` event."""
        tail = self._read_tail()
        return bool(tail) and b'{"event": "end"' not in tail

    def has_training_ended(self) -> bool:
        """Return whether `train()` has returned, although the process may continue."""
        return b'{"event": "train_end"' in self._read_tail()

    def has_shutdown(self) -> bool:
        """Return whether the interpreter began a normal exit after `train()`."""
        return b'{"event": "shutdown"' in self._read_tail()

    def end_attempt(self, failure: str | None, step: int | None = None) -> None:
        """Append an `end` event, unless the attempt already has one.

        The outcome is `failed`. If `failure` is None, it is that of `train()`, or else `stopped`.
        `step` defaults to the last step in the log.
        """
        if self.is_active():
            tail = self._read_tail()
            is_finished = b'"outcome": "finished"' in tail
            outcome = "failed" if failure else "finished" if is_finished else "stopped"
            if step is None:
                step = int([0, *re.findall(rb'"step": (\d+)', tail)][-1])
            self.append_event("end", step=step, outcome=outcome, failure=failure)

    def _read_tail(self) -> bytes:
        """Return this attempt's lines within the last `_TAIL_BYTES` of the log."""
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            attempt_field = f'"attempt": "{self.attempt_id}"'.encode()
            lines = file.read(_TAIL_BYTES).split(b"\n")
            return b"\n".join(line for line in lines if attempt_field in line)
        return b""


class _TrainerProcess:
    """The parent process, which runs the Trainer."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pidfd = _open_pidfd(pid)
        self._usage = (time.monotonic(), 0, 0.0)
        self._wait_status: int | None = None
        self._sigterm_time = float("-inf")
        # Without permission to read them, /proc reports both the address and the status as 0.
        fields = read_stat_fields(pid)
        self._can_read_status = (
            len(fields) > _WAIT_STATUS_INDEX and fields[_STACK_ADDRESS_INDEX] != b"0"
        )

    def wait_for_exit(self, is_imminent: bool) -> bool:
        """Wait for up to `_POLL_INTERVAL_SECONDS`, and return whether the process has exited."""
        deadline = time.monotonic() + _POLL_INTERVAL_SECONDS
        timeout = _EXIT_POLL_INTERVAL_SECONDS if is_imminent else _POLL_INTERVAL_SECONDS
        while time.monotonic() < deadline:
            # Slurm and systemd signal every process of a job, so the Trainer received this too.
            if signal_info := signal.sigtimedwait({signal.SIGTERM}, timeout):
                if signal_info.si_pid == self._pid:  # It may now wait for its children to exit.
                    signal.raise_signal(signal.SIGKILL)
                self._sigterm_time = time.monotonic()
            if not self._is_alive():
                return True
        return False

    def was_terminated(self) -> bool:
        """Return whether SIGTERM arrived immediately before the exit."""
        return time.monotonic() - self._sigterm_time < 2 * _POLL_INTERVAL_SECONDS

    def has_done_work(self) -> bool:
        """Return whether its processes did I/O, or its children computed, since the previous call.

        Its own CPU time is no evidence, because a hung collective operation keeps a core busy.
        """
        start_time, byte_count, cpu_seconds = self._usage
        child_pids = _list_descendants(self._pid)
        self._usage = (
            time.monotonic(),
            sum(map(_get_io_bytes, [self._pid, *child_pids])),
            sum(map(_get_cpu_seconds, child_pids)),
        )
        duration = self._usage[0] - start_time
        return (
            self._usage[1] - byte_count > _MIN_IO_BYTES_PER_SECOND * duration
            or self._usage[2] - cpu_seconds > _MIN_CHILD_CPU_FRACTION * duration
        )

    def get_exit_code(self) -> int | None:
        """Return the exit code, or None if it is unavailable.

        Since Linux 6.15, a pidfd has it after the process was reaped.
        """
        if self._wait_status is not None:
            return os.waitstatus_to_exitcode(self._wait_status)
        with suppress(OSError, ValueError):
            import fcntl  # The callback imports this module on Windows too.

            request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            response = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, request)
            field_mask, exit_status = _PIDFD_INFO.unpack(response)
            if field_mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(exit_status)
        return None

    def _is_alive(self) -> bool:
        """Return False once the process has begun to release its memory.

        From then until it is reaped, /proc has its wait status.
        """
        is_parent = os.getppid() == self._pid
        fields = read_stat_fields(self._pid) if self._can_read_status else []
        if fields and fields[_MEMORY_SIZE_INDEX] == b"0":
            self._wait_status = int(fields[_WAIT_STATUS_INDEX])
        return is_parent and self._wait_status is None


def describe_exit(exit_code: int) -> str:
    """Describe `exit_code`, in which signal N is -N (as in `subprocess`) or 128 + N (shells)."""
    try:
        return f"killed by {signal.Signals(-exit_code if exit_code < 0 else exit_code - 128).name}"
    except ValueError:
        return f"exited with status {exit_code}"


def describe_failure(exit_code: int) -> str | None:
    """Describe an exit during training, or return None if `exit_code` means a deliberate stop."""
    is_deliberate = exit_code in (0, -signal.SIGINT, 128 + signal.SIGINT)
    return None if is_deliberate else describe_exit(exit_code)


def get_inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _read_proc_file(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def read_stat_fields(pid: int | str) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat that follow the name, or none if it is unreadable."""
    return _read_proc_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _get_io_bytes(pid: int) -> int:
    return sum(map(int, re.findall(rb"[rw]char: (\d+)", _read_proc_file(f"/proc/{pid}/io"))))


def _get_cpu_seconds(pid: int) -> float:
    ticks = sum(map(int, read_stat_fields(pid)[11:15]))  # utime, stime, cutime and cstime.
    return ticks / os.sysconf("SC_CLK_TCK")


def _list_descendants(pid: int) -> list[int]:
    """Return the descendants of `pid`, except this process."""
    paths = glob.glob(f"/proc/{pid}/task/*/children")
    child_pids = {int(child) for path in paths for child in _read_proc_file(path).split()}
    child_pids.discard(os.getpid())
    return [each for child in child_pids for each in (child, *_list_descendants(child))]


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _open_pidfd(pid: int) -> int:
    """Return a pidfd for `pid`, or -1. The `os` module of conda's and uv's builds lacks this."""
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError, OSError):
            import ctypes  # Optional in a Python build.

            return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))
    return -1


def _was_interrupted(interrupt_time: float) -> bool:
    """Return whether Ctrl-C just occurred: at the monotonic `interrupt_time`, or as `run` saw."""
    if interrupt_time and time.monotonic() - interrupt_time < _INTERRUPT_WINDOW_SECONDS:
        return True
    with suppress(KeyError, OSError), open(os.environ[STATUS_FILE_VARIABLE], "rb") as file:
        age_seconds = time.time() - os.fstat(file.fileno()).st_mtime
        return age_seconds < _INTERRUPT_WINDOW_SECONDS and file.read().endswith(INTERRUPT_LINE)
    return False


def _write_heartbeats(
    log: AttemptLog, trainer: _TrainerProcess, interval_seconds: float, progress: Any
) -> None:
    """Until `trainer` exits, append `alive` whenever `log` is unchanged for `interval_seconds`."""
    log_size, last_write_time = log.get_size(), time.monotonic()
    work_time, is_measuring_work = 0.0, False
    while not trainer.wait_for_exit(is_imminent=bool(progress[HAS_TRAINING_ENDED])):
        if progress[HAS_TRAINING_ENDED] and not is_measuring_work:
            is_measuring_work = True
            trainer.has_done_work()  # Discard the work of training.
        now = time.monotonic()
        previous_size, log_size = log_size, log.get_size()
        if log_size != previous_size:
            last_write_time = now
        elif now - last_write_time >= interval_seconds:
            if is_measuring_work and trainer.has_done_work():
                work_time = now
            log.append_event(
                "alive",
                step=int(progress[STEP]),
                idle=round(max(0, now - max(progress[ACTIVITY_TIME], work_time)), 1),
                silent=bool(progress[IS_SILENT]),
                longest_silent=round(progress[LONGEST_SILENT], 3) or None,
            )
            log_size, last_write_time = log.get_size(), now


def main(log_path: str, attempt_id: str, trainer_pid: str, interval_seconds: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    log = AttemptLog(log_path, attempt_id)
    trainer = _TrainerProcess(int(trainer_pid))
    progress = memoryview(mmap.mmap(sys.stdin.fileno(), 0)).cast("d")
    directory_inode = get_inode(os.path.dirname(log_path))
    _write_heartbeats(log, trainer, float(interval_seconds), progress)
    log.follow_rename(directory_inode)
    exit_code, has_shutdown = trainer.get_exit_code(), log.has_shutdown()
    # On Ctrl-C, a launcher kills its workers, and a script's handler exits with any status.
    may_be_interrupted = has_shutdown or exit_code in (None, -signal.SIGTERM, -signal.SIGKILL)
    if may_be_interrupted and _was_interrupted(progress[INTERRUPT_TIME]):
        exit_code = -signal.SIGINT
    if exit_code is None and not has_shutdown and trainer.was_terminated():
        exit_code = -signal.SIGTERM
    if exit_code is None:
        time.sleep(_SUPERVISOR_WAIT_SECONDS)
        failure = None if has_shutdown else UNKNOWN_FAILURE
    else:
        failure = describe_failure(exit_code)
    log.end_attempt(failure, int(progress[STEP]))


if __name__ == "__main__":
    main(*sys.argv[1:])
