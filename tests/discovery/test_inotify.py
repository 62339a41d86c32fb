"""After an inotify failure, scanning continues, the failure is logged, and watches are restored."""

import ctypes
import errno
import shutil
from unittest import mock

import pytest
from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants, InotifyFD

from tests.support.daemon import wait_until
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scheduler import NO_POLLING, SchedulerHarness
from watcher.discovery import inotify


def simulate_watch_limit():
    error = OSError(errno.ENOSPC, "inotify watch limit reached")
    return mock.patch.object(InotifyFD, "add_callback", side_effect=error)


def test_lost_events_trigger_scan(root, stack, caplog):
    harness = SchedulerHarness(stack, root, NO_POLLING)
    harness.wait_for_metric("watcher_scans_total", 2)

    with mock.patch.object(harness.scheduler, "schedule_rescan") as schedule_rescan:
        write_checkpoint(root / "a", make_healthy_rows(3))
        wait_until(lambda: schedule_rescan.called)
        harness.watch_manager.on_events_lost()
        harness.wait_for_metric("trainer_global_step", 30)

    assert harness.get_metrics()("watcher_event_faults_total") == 1
    assert "events were lost" in caplog.text


def test_writing_weights_triggers_no_rescan(root, stack):
    write_checkpoint(root / "a", make_healthy_rows(3))
    harness = SchedulerHarness(stack, root, NO_POLLING)
    harness.wait_for_metric("watcher_scans_total", 2)
    manager = harness.watch_manager

    with (
        mock.patch.object(manager, "on_event", wraps=manager.on_event) as on_event,
        mock.patch.object(harness.scheduler, "schedule_rescan") as schedule_rescan,
    ):
        with (root / "a/checkpoint-30/model.safetensors").open("wb", buffering=0) as weights:
            for _ in range(1000):
                weights.write(bytes(1024))
        wait_until(lambda: on_event.call_count >= 2)

    masks = [call.args[0].mask for call in on_event.call_args_list]
    assert masks == [InotifyConstants.IN_CREATE, InotifyConstants.IN_CLOSE_WRITE]
    schedule_rescan.assert_not_called()


def test_watch_limit_falls_back_to_polling(root, stack, caplog, monkeypatch):
    with simulate_watch_limit():
        harness = SchedulerHarness(stack, root)
        harness.wait_for_metric("watcher_event_faults_total", 1)
        write_checkpoint(root / "a", make_healthy_rows(3))
        harness.wait_for_metric("trainer_global_step", 30)
        assert harness.get_metrics()("watcher_events_active") == 0
    assert caplog.text.count("inotify watch limit reached") == 1

    monkeypatch.setattr(inotify, "_RETRY_SECONDS", 0)
    harness.wait_for_metric("watcher_events_active", 1)


def test_denied_watch_is_inactive_and_retried(root, stack):
    def deny_watch(*_):
        ctypes.set_errno(errno.EACCES)
        return -1

    with mock.patch.object(inotify_c, "inotify_add_watch", side_effect=deny_watch) as add_watch:
        harness = SchedulerHarness(stack, root)
        wait_until(lambda: add_watch.call_count >= 2)
        assert not harness.watch_manager.is_active

    harness.wait_for_event_update(root / "a")


def test_failed_watch_is_retried(root, stack, caplog, monkeypatch):
    harness = SchedulerHarness(stack, root)
    harness.wait_for_metric("watcher_events_active", 1)
    with simulate_watch_limit():
        write_checkpoint(root / "a", make_healthy_rows(3))
        wait_until(lambda: "inotify is unavailable for new directories" in caplog.text)
    harness.wait_for_metric("trainer_global_step", 30)

    monkeypatch.setattr(inotify, "_RETRY_SECONDS", 0)
    harness.wait_for_event_update(root / "a")

    assert harness.get_metrics()("watcher_event_faults_total") == 1
    assert len(caplog.records) == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_stopped_inotify_thread_is_restarted(root, stack, caplog):
    harness = SchedulerHarness(stack, root)
    harness.wait_for_metric("watcher_events_active", 1)

    with mock.patch.object(harness.watch_manager, "on_event", side_effect=RuntimeError):
        (root / "a").mkdir()
        harness.wait_for_metric("watcher_event_faults_total", 1)

    harness.wait_for_metric("watcher_events_active", 1)
    assert "the inotify thread has stopped" in caplog.text


def test_recreated_root_is_watched(root, stack):
    write_checkpoint(root / "a", make_healthy_rows(3))
    harness = SchedulerHarness(stack, root)
    harness.wait_for_metric("watcher_events_active", 1)
    shutil.rmtree(root)
    harness.wait_for_metric("watcher_root_reachable", 0)

    write_checkpoint(root / "b", make_healthy_rows(4))

    harness.wait_for_metric("trainer_global_step", 40, run="b")
    harness.wait_for_metric("watcher_runs", 1)
    harness.wait_for_metric("watcher_events_active", 1)


def test_restored_root_is_watched(root, stack, tmp_path):
    harness = SchedulerHarness(stack, root)
    harness.wait_for_metric("watcher_events_active", 1)
    root.rename(tmp_path / "moved")
    harness.wait_for_metric("watcher_root_reachable", 0)

    (tmp_path / "moved").rename(root)

    harness.wait_for_event_update(root / "a")
