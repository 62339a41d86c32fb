"""A lost heartbeat is not a failure while the job's process is running on this host."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.callback_log import AttemptWriter
from tests.support.files import make_healthy_rows
from tests.support.runs import DAY, MINUTE, scan_state
from watcher.history import History, StateMetadata
from watcher.runs.local_process import is_writer_running
from watcher.sources.base import JobLocation, JobMetadata, ProcessIdentity, Segment
from watcher.storage.base import FileVersion


@pytest.fixture
def process():
    """A child process that has started, and runs until its standard input is closed."""
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        yield child
        child.kill()


def read_identity(pid):
    return ProcessIdentity(
        Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        os.stat(f"/proc/{pid}/ns/pid").st_ino,
        int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]),
    )


def make_log(pid, identity):
    job_metadata = JobMetadata(job=JobLocation("container", pid), process=identity)
    return Segment(
        file=FileVersion("log"),
        metadata=StateMetadata(),
        history=History(),
        write_time=0,
        job_metadata=job_metadata,
    )


def test_run_follows_process_without_heartbeat(root, scanner, process):
    writer = AttemptWriter(root, scanner, host=socket.gethostname(), pid=process.pid)
    writer.write_rows(make_healthy_rows(5))
    assert scan_state(scanner, 5 * MINUTE) == "running"

    timing = scanner.scan_run(15 * MINUTE).timing
    assert timing.state == "stalled"
    assert timing.is_alive

    process.kill()
    process.wait()
    assert scan_state(scanner, 10) == "failed"


@pytest.mark.parametrize(
    ("begin_fields", "age_seconds"),
    [({"host": "other"}, 0), ({"pid": 1}, 0), ({"pid": -1}, 0), ({"pid": 2**40}, 0), ({}, DAY)],
    ids=["other_host", "init", "negative_pid", "huge_pid", "reused_pid"],
)
def test_unrelated_process_does_not_count(root, scanner, process, begin_fields, age_seconds):
    scanner.now -= age_seconds
    AttemptWriter(
        root, scanner, **{"host": socket.gethostname(), "pid": process.pid} | begin_fields
    )

    assert scan_state(scanner, 5 * MINUTE) == "failed"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"pid_namespace": 1}, True),
        ({"start_ticks": 1}, False),
        ({"start_ticks": 1, "pid_namespace": 1}, False),
        ({"boot_id": "other"}, False),
    ],
    ids=["same", "container", "reused_pid", "same_pid_in_container", "other_boot"],
)
def test_identity_must_match(process, changes, expected):
    log = make_log(process.pid, read_identity(process.pid)._replace(**changes))

    assert is_writer_running(log) is expected


def test_zombie_is_not_running(process):
    log = make_log(process.pid, read_identity(process.pid))
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)

    assert not is_writer_running(log)
