"""Inputs and output readers for the tests of `check`."""

import json
import os
import pty
import subprocess
import time

from tests.support.cli import invoke_cli
from tests.support.daemon import EXECUTABLE_PATH
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_rows,
    write_checkpoint,
)

FLAT_ROWS = make_rows([2.0, 2.01] * 30)  # These produce a warning.


def list_run_names(*arguments):
    """Return the names of the runs that `check --json` lists, in order."""
    document = json.loads(invoke_cli("check", *arguments, "--json").stdout)
    return [run["run"] for run in document["runs"]]


def read_terminal(stream_name, *arguments):
    """Run `check` with "stdout" or "stderr" on a pseudo-terminal, and return that output."""
    leader_fd, follower_fd = pty.openpty()
    try:
        streams = {"stdout": subprocess.DEVNULL, stream_name: follower_fd}
        subprocess.run([EXECUTABLE_PATH, "check", *arguments], env={"TERM": "xterm"}, **streams)
        os.set_blocking(leader_fd, False)
        return os.read(leader_fd, 1 << 16)
    finally:
        os.close(leader_fd)
        os.close(follower_fd)


def write_job(output_directory, hyperparameters, *final_lines):
    """Write checkpoint-90 and the callback log of its job, which ends with `final_lines`."""
    rows, now = make_healthy_rows(9, seed=len(output_directory.name)), time.time()
    metadata = {"version": 2, "host": "node7", "pid": 123, "hyperparameters": hyperparameters}
    lines = [make_begin_line(0, now - 90) | metadata, *make_callback_lines(rows, now - 90, 1)]
    lines += [line | {"time": now} for line in final_lines]
    write_checkpoint(output_directory, rows)
    append_lines(output_directory / CALLBACK_LOG, [line | {"attempt": "a1"} for line in lines])
