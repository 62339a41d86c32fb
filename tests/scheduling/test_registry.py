"""One-shot reads of several roots."""

import threading

import pytest

from tests.support.daemon import wait_until
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scanner import ScanHarness
from tests.support.scheduler import BlockingStorage
from watcher.config import ScanOptions
from watcher.scheduling.registry import RunRegistry


@pytest.fixture
def run_paths(root):
    """The paths of two runs. `BlockingStorage` blocks on the first."""
    paths = [root / "stale", root / "valid"]
    for path in paths:
        write_checkpoint(path, make_healthy_rows(3))
    return paths


def create_registry(paths, storage):
    return RunRegistry(paths, ScanOptions(read_timeout=0.2), storage)


def test_overlapping_roots_report_each_run_once(root, tmp_path):
    write_checkpoint(root / "team/a", make_healthy_rows(3))
    write_checkpoint(root / "b", make_healthy_rows(3))
    (tmp_path / "link").symlink_to(root)

    runs = ScanHarness(root, root / "team", tmp_path / "link", f"{root}/").scan().runs

    assert sorted((run.root, run.name) for run in runs) == [(str(root), "b"), (f"{root}/team", "a")]


@pytest.mark.parametrize("method_name", ["stat", "list_directory", "open_file"])
def test_read_once_reports_hung_call(root, run_paths, stack, method_name):
    snapshot = create_registry([root], BlockingStorage(stack, method_name)).read_once()

    assert [run.name for run in snapshot.runs] == ["valid"]
    (error,) = snapshot.errors
    assert error.run == "stale"
    assert error.reason == "hung"


@pytest.mark.parametrize("method_name", ["resolve_path", "list_directory"])
def test_read_once_reports_hung_root(run_paths, stack, method_name):
    snapshot = create_registry(run_paths, BlockingStorage(stack, method_name)).read_once()

    assert [run.name for run in snapshot.runs] == ["valid"]
    assert [root.is_hung for root in snapshot.roots] == [True, False]
    assert "does not respond" in snapshot.roots[0].error_message


def test_hung_read_is_not_repeated(root, run_paths, stack):
    storage = BlockingStorage(stack)
    registry = create_registry([root], storage)
    registry.read_once()

    assert [error.reason for error in registry.read_once().errors] == ["hung"]
    assert len(storage.blocked_paths) == 1


def test_read_once_recovers_after_hang(root, run_paths, stack):
    storage = BlockingStorage(stack)
    registry = create_registry([root], storage)
    registry.read_once()
    storage.unblock.set()

    snapshot = registry.read_once()

    assert sorted(run.name for run in snapshot.runs) == ["stale", "valid"]
    assert snapshot.errors == ()


def test_read_once_leaves_no_threads(root, run_paths):
    previous_threads = set(threading.enumerate())

    RunRegistry([root], ScanOptions()).read_once()

    wait_until(lambda: set(threading.enumerate()) <= previous_threads, timeout=10)
