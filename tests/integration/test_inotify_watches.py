"""The inotify watches, descriptors and threads of a `serve` process."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import EXECUTABLE_PATH, require_executable, wait_until
from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint


def count_watches(daemon):
    watch_count = 0
    for path in Path(f"/proc/{daemon.process.pid}/fdinfo").iterdir():
        with suppress(OSError):  # The descriptor was closed.
            watch_count += path.read_text().count("\ninotify ")
    return watch_count


@pytest.mark.slow
def test_thousand_roots_use_few_resources(root, serve):
    paths = [root / f"run{index}" for index in range(1000)]
    for path in paths:
        write_checkpoint(path, make_healthy_rows(3))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    command = [require_executable("prlimit"), f"--nofile=1024:{hard_limit}", EXECUTABLE_PATH]
    daemon = serve(*paths, "--poll-interval", "1d", command=command)
    wait_until(lambda: count_watches(daemon) == 2000)

    write_checkpoint(paths[-1], make_nan_rows(20, 5))
    daemon.wait_for_metric("trainer_diverged", 1, run="run999")

    process = psutil.Process(daemon.process.pid)
    assert process.num_fds() < 100
    assert process.num_threads() < 100
    assert len(daemon.log.splitlines()) < 10


def test_ignored_and_excluded_trees_are_not_watched(root, serve):
    write_checkpoint(root / "a", make_healthy_rows(3))
    for name in (".git", "data"):
        for index in range(20):
            (root / name / str(index)).mkdir(parents=True)
    daemon = serve(root, "--exclude", "data*", "--poll-interval", "1d")
    daemon.wait_for_metric("watcher_scans_total", 2)

    (root / "data").rename(root / "data-old")
    write_checkpoint(root / "a", make_healthy_rows(4))

    daemon.wait_for_metric("trainer_global_step", 40)
    wait_until(lambda: count_watches(daemon) == 4)  # The root, the run and two checkpoints.


def test_renamed_tree_is_watched(root, serve):
    write_checkpoint(root / "old/a", make_healthy_rows(3))
    daemon = serve(root, "--poll-interval", "1d")
    daemon.wait_for_metric("watcher_scans_total", 2)

    (root / "old").rename(root / "new")
    daemon.wait_for_metric("trainer_global_step", 30, run="new/a")

    for row_count in (4, 5):
        write_checkpoint(root / "new/a", make_healthy_rows(row_count))
        daemon.wait_for_metric("trainer_global_step", 10 * row_count)
    wait_until(lambda: count_watches(daemon) == 6)


def test_transient_directories_leak_no_watches(root, serve, tmp_path):
    daemon = serve(root, "--poll-interval", "0.2")
    daemon.wait_for_metric("watcher_events_active", 1)

    for index in range(30):
        (root / f"{index}/inner").mkdir(parents=True)
        (root / str(index)).rename(tmp_path / f"moved{index}")

    wait_until(lambda: count_watches(daemon) == 1)
