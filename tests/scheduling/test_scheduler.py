"""The scheduler continues despite hung reads and a shortage of threads."""

import threading
from unittest import mock

import pytest

from tests.support.daemon import wait_until
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scheduler import NO_POLLING, BlockingStorage, SchedulerHarness


def test_hung_reads_do_not_block_other_runs(root, stack):
    for index in range(60):
        write_checkpoint(root / f"stale{index}", make_healthy_rows(3))
    storage = BlockingStorage(stack)
    harness = SchedulerHarness(stack, root, storage=storage, read_timeout=0.5)
    wait_until(
        lambda: len(harness.get_metrics().get_samples("watcher_unreadable", reason="hung")) == 60
    )

    write_checkpoint(root / "valid", make_healthy_rows(3))
    harness.wait_for_metric("trainer_global_step", 30, run="valid")

    storage.unblock.set()
    harness.wait_for_metric("watcher_runs", 61)


def test_write_during_read_triggers_another_read(root, stack):
    storage = BlockingStorage(stack)
    harness = SchedulerHarness(stack, root, NO_POLLING, storage)
    harness.wait_for_metric("watcher_scans_total", 2)
    write_checkpoint(root / "stale", make_healthy_rows(3))
    wait_until(lambda: storage.blocked_paths)

    write_checkpoint(root / "stale", make_healthy_rows(4))
    wait_until(lambda: harness.get_metrics()("watcher_updates_total", cue="event"))
    storage.unblock.set()

    harness.wait_for_metric("trainer_global_step", 40)


def test_new_run_does_not_revert_readiness(root, stack):
    storage = BlockingStorage(stack)
    harness = SchedulerHarness(stack, root, storage=storage)
    harness.wait_for_metric("watcher_ready", 1)

    write_checkpoint(root / "stale", make_healthy_rows(3))
    wait_until(lambda: storage.blocked_paths)

    assert harness.get_metrics()("watcher_ready") == 1


def test_added_root_is_scanned_immediately(root, stack, tmp_path):
    write_checkpoint(tmp_path / "added/a", make_healthy_rows(3))
    harness = SchedulerHarness(stack, root, NO_POLLING)
    harness.wait_for_metric("watcher_scans_total", 2)

    harness.registry.add_root(tmp_path / "added")

    wait_until(lambda: harness.registry.get_snapshot().runs, timeout=10)


@pytest.mark.slow
def test_failed_thread_start_is_retried(root, stack):
    write_checkpoint(root / "a", make_healthy_rows(3))
    original_start, failures = threading.Thread.start, iter(range(300))

    def start_or_fail(thread):
        if thread.name == "pool" and next(failures, None) is not None:
            raise RuntimeError("can't start new thread")
        original_start(thread)

    with mock.patch.object(threading.Thread, "start", start_or_fail):
        SchedulerHarness(stack, root).wait_for_metric("trainer_global_step", 30)
