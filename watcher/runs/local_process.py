"""Determine whether the process that wrote a log is running on this host."""

import os
from contextlib import suppress
from pathlib import Path
lazy import socket

lazy import psutil

from watcher.sources.base import ProcessIdentity, Segment
lazy from watcher.agent.heartbeat import START_TICKS_INDEX, read_stat_fields

# Without a `ProcessIdentity`, a process that started this long after the log's last write has
# reused the PID. The margin allows for a wall clock that was adjusted since then.
_PID_REUSE_SECONDS = 900


def is_writer_running(log: Segment) -> bool:
    """Return whether the process of `log` exists here. Return False if that is unknown."""
    location, identity = log.job_metadata.job, log.job_metadata.process
    if location is None or location.pid is None or location.pid <= 0:
        return False
    with suppress(OSError):
        if identity:
            return _is_identified_process_running(location.pid, identity)
        return location.host == socket.gethostname() and _could_be_writer(location.pid, log)
    return False


def _is_identified_process_running(pid: int, identity: ProcessIdentity) -> bool:
    if Path("/proc/sys/kernel/random/boot_id").read_text().strip() != identity.boot_id:
        return False
    if os.stat("/proc/self/ns/pid").st_ino == identity.pid_namespace:
        return _matches_process(pid, pid, identity)
    # The process of a container has another PID in our namespace, if it is visible at all.
    return any(_matches_process(local_pid, pid, identity) for local_pid in psutil.pids())


def _matches_process(local_pid: int, own_pid: int, identity: ProcessIdentity) -> bool:
    """Return whether `local_pid` is running, and is `own_pid` in its innermost namespace."""
    with suppress(OSError, ValueError, IndexError):
        fields = read_stat_fields(local_pid)
        if fields[0] == b"Z" or int(fields[START_TICKS_INDEX]) != identity.start_ticks:
            return False
        status_lines = Path(f"/proc/{local_pid}/status").read_bytes().splitlines()
        pid_lines = [line for line in status_lines if line.startswith((b"Pid:", b"NSpid:"))]
        return int(pid_lines[-1].split()[-1]) == own_pid
    return False


def _could_be_writer(pid: int, log: Segment) -> bool:
    """Check `pid` for a log that has no `ProcessIdentity`, and so may be from another namespace."""
    with suppress(psutil.Error, OverflowError):
        process = psutil.Process(pid)
        return (
            pid != 1  # Every namespace has one.
            and bool(process.cmdline())  # Zombies and kernel threads have none.
            and process.uids().effective == log.file.owner_id
            and process.create_time() < log.write_time + _PID_REUSE_SECONDS
        )
    return False
