"""Reads in several processes. Each test runs in a new interpreter, where forking is safe."""

import json
import sys

import pytest

from tests.support.daemon import run_process
from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)

RUN_NAMES = [f"run{index}" for index in range(6)]

USE_THREE_PROCESSES = """
import os, sys
from watcher.scheduling import batch
batch._MIN_BYTES_PER_PROCESS = 1
os.sched_getaffinity = lambda pid: range(3)
parent_pid = os.getpid()
"""

# Each process reads two runs, of which one hangs.
BLOCK_THREE_READS = """
import threading
from watcher.storage.local import LocalStorage
original_open = LocalStorage.open_file

def open_or_block(self, path):
    if any(f"/run{index}/" in path for index in range(3)):
        threading.Event().wait()
    return original_open(self, path)

LocalStorage.open_file = open_or_block
"""

LOG_OPENED_PATHS = """
from watcher.storage.local import LocalStorage
original_open = LocalStorage.open_file

def log_and_open(self, path):
    os.write(2, f"opened {path} {os.getpid()}\\n".encode())
    return original_open(self, path)

LocalStorage.open_file = log_and_open
"""

RAISE_OS_ERROR = """
import tempfile

def raise_os_error(*arguments, **options):
    raise OSError

{function_name} = raise_os_error
"""


@pytest.fixture(autouse=True)
def runs(root):
    for index, name in enumerate(RUN_NAMES):
        write_checkpoint(root / name, make_healthy_rows(10, seed=index))
        write_checkpoint(root / name, make_nan_rows(20, index, seed=index))


def run_command(arguments, *preludes):
    """Run `trainer-watcher` with `arguments`, after the Python source in `preludes`."""
    source = "\n".join([*preludes, "from watcher.cli import main", "main()"])
    return run_process(sys.executable, "-c", source, *arguments)


def run_check(root, *preludes):
    return run_command(["check", "--json", root], *preludes)


def get_run_names(process):
    return sorted(run["run"] for run in json.loads(process.stdout)["runs"])


def test_output_matches_single_process(root):
    process = run_check(root, USE_THREE_PROCESSES)

    assert get_run_names(process) == RUN_NAMES
    assert process.stdout == run_check(root).stdout


def test_export_matches_single_process(root, tmp_path):
    run_command(["export", root, "-o", tmp_path / "three.csv"], USE_THREE_PROCESSES)
    run_command(["export", root, "-o", tmp_path / "one.csv"])

    assert (tmp_path / "three.csv").read_text() == (tmp_path / "one.csv").read_text()


def test_polars_is_not_imported_before_fork(root):
    """The threads of polars do not survive a fork."""
    hook = "os.register_at_fork(before=lambda: print('polars' in sys.modules, file=sys.stderr))"

    assert run_check(root, USE_THREE_PROCESSES, hook).stderr.split() == ["False", "False"]


def test_hung_read_is_reported_from_every_process(root):
    arguments = ["check", "--json", "--hung-after=0.5", root]
    process = run_command(arguments, USE_THREE_PROCESSES, BLOCK_THREE_READS)

    assert get_run_names(process) == RUN_NAMES[3:]
    errors = json.loads(process.stdout)["errors"]
    assert sorted(error["path"] for error in errors) == [str(root / name) for name in RUN_NAMES[:3]]
    assert {error["message"] for error in errors} == {"a read has not returned"}


def test_retry_does_not_repeat_worker_reads(root):
    write_file(root / "run0/checkpoint-900" / STATE_FILE, "{")

    lines = run_check(root, USE_THREE_PROCESSES, LOG_OPENED_PATHS).stderr.splitlines()

    def get_reader_pids(name):
        return {line.split()[-1] for line in lines if line.startswith(f"opened {root}/{name}/")}

    assert len(get_reader_pids("run1")) == 1
    assert get_reader_pids("run1") != get_reader_pids("run0")


@pytest.mark.parametrize(
    "function_name", ["tempfile.TemporaryFile", "os.fork", "batch._dump_results"]
)
def test_parent_replaces_failed_worker(root, function_name):
    failure = RAISE_OS_ERROR.format(function_name=function_name)

    assert get_run_names(run_check(root, USE_THREE_PROCESSES, failure)) == RUN_NAMES
