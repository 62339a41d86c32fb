"""The heartbeat script, started as the callback starts it."""

import json
import os
import re
import signal
import sys

import pytest

from tests.support.daemon import ChildProcess, run_checked, wait_until
from tests.support.files import CALLBACK_LOG, write_file
from tests.support.jobs import build_python_command, read_log_events
from watcher.agent import heartbeat

BEGIN_LINE = '{"event": "begin", "attempt": "a"}\n'
# Takes the place of the Trainer: starts the heartbeat with an interval of 0.1 s, and sleeps.
PARENT_SCRIPT = """
import os, subprocess, sys, time
script_path, log_path, progress_path = sys.argv[1:]
command = [sys.executable, "-S", script_path, log_path, "a", str(os.getpid()), "0.1"]
subprocess.Popen(command, stdin=open(progress_path, "r+b"))
time.sleep(600)
"""


@pytest.fixture
def progress_path(tmp_path):
    return write_file(tmp_path / "progress", bytes(48))


@pytest.mark.slow
def test_unknown_exit_is_logged_after_partial_line(root, progress_path):
    log_path = write_file(root / CALLBACK_LOG, BEGIN_LINE + '{"event": "lo')
    exited_pid = int(run_checked("sh", "-c", "echo $$"))
    with progress_path.open("r+b") as progress_file:
        command = [sys.executable, heartbeat.__file__, log_path, "a", exited_pid, 10]
        run_checked(*command, stdin=progress_file)
    end_event = json.loads(log_path.read_text().splitlines()[-1])
    assert end_event["outcome"] == "failed"
    assert end_event["failure"] == heartbeat.UNKNOWN_FAILURE


def test_signal_is_logged_after_parent_is_reaped(root, tmp_path, progress_path):
    log_path = write_file(root / CALLBACK_LOG, BEGIN_LINE)
    command = build_python_command(PARENT_SCRIPT, heartbeat.__file__, log_path, progress_path)
    with ChildProcess(tmp_path, command) as parent:
        wait_until(lambda: read_log_events(root, "alive"))
        parent.process.send_signal(signal.SIGKILL)
        parent.process.wait()
    (end_event,) = wait_until(lambda: read_log_events(root, "end"))
    kernel_version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    expected_failures = {"killed by SIGKILL"}
    if kernel_version < (6, 15):  # A pidfd does not provide the exit status.
        expected_failures.add(heartbeat.UNKNOWN_FAILURE)
    assert end_event["failure"] in expected_failures
