"""Incident identity across restarts, reruns, renames and copies, as notifications show it."""

import os
import shutil
import time
from unittest import mock

import pytest

from tests.support.daemon import require_executable, run_checked
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.notifications import DAY, HOUR, NONFINITE_TITLE
from tests.support.scanner import ScanHarness
from watcher.config import Shard


def test_restart_repeats_nothing(notifier, write_run):
    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]

    notifier.restart()

    assert notifier.dispatch_pending() == []


def test_different_values_are_new_incident(notifier, write_run):
    write_run(make_nan_rows(20, 5))
    notifier.dispatch_pending()

    write_run(make_nan_rows(20, 5, seed=1))
    notifier.restart()

    assert notifier.dispatch_pending() == [NONFINITE_TITLE]


def test_each_rerun_notifies_again(notifier, write_run, root):
    notifier.restart(notify_on_end=True)
    for learning_rate in (1e-3, 1e-4):
        write_run(make_rows([0.0] * 5, learning_rate=learning_rate, grad_norm=None))
        assert notifier.dispatch_pending() == ["a is broken: zero_loss"]

    shutil.rmtree(root / "a")
    notifier.dispatch_pending()
    write_run(make_rows([0.0] * 5, learning_rate=1e-4, grad_norm=None))
    assert notifier.dispatch_pending() == ["a is broken: zero_loss"]

    for seed in (1, 2):
        write_run(make_healthy_rows(5, seed), max_steps=50)
        assert notifier.dispatch_pending()[-1:] == ["a has finished"]


def test_onset_after_global_step_notifies_once(notifier, write_run):
    write_run(make_nan_rows(20, 5), global_step=100)
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]

    notifier.restart()

    assert notifier.dispatch_pending() == []


def test_later_onset_is_new_incident(notifier, write_run):
    """No scan observes the recovery between the two incidents."""
    losses = make_decreasing_losses(40) + [9.0] * 10
    write_run(make_rows(losses))
    assert notifier.dispatch_pending() == ["a is broken: divergence"]

    recovered_rows = make_rows(losses + make_decreasing_losses(90)[50:])
    write_run(recovered_rows + make_rows([0.0] * 5, first_row_number=91, grad_norm=NAN))

    assert notifier.dispatch_pending() == [NONFINITE_TITLE]


@pytest.mark.parametrize("is_daemon_running", [True, False])
def test_resume_with_equal_values_is_new(notifier, write_run, root, scanner, is_daemon_running):
    for nan_count in (0, 5, 10):
        write_run(make_nan_rows(20, nan_count))
        notifier.dispatch_pending(HOUR)

    for nan_count in (5, 10, 15):
        write_run(make_nan_rows(20, nan_count))
        scanner.now += HOUR
        if is_daemon_running:
            notifier.dispatch_pending()
    notifier.scanner = ScanHarness(root, now=scanner.now)
    notifier.restart()
    notifier.dispatch_pending()

    assert notifier.webhook.titles == [NONFINITE_TITLE] * 2


def test_resume_in_live_log_is_new(notifier, root, scanner):
    for start_index in (0, 20):
        lines = [
            make_begin_line(10 * start_index, scanner.now),
            *make_callback_lines(make_nan_rows(20, 5)[start_index:], scanner.now),
        ]
        append_lines(root / "a" / CALLBACK_LOG, lines, mtime=scanner.now)

        titles = notifier.dispatch_pending() + notifier.dispatch_pending(60)

        assert titles == [NONFINITE_TITLE]


def test_checkpoint_completed_during_scan(notifier, write_run, scanner):
    """The file's mtime changes between the listing and the read, but it is written only once."""
    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending(HOUR) == [NONFINITE_TITLE]
    path = write_run(make_nan_rows(20, 10))
    content = path.read_text()
    write_file(path, content[:100], mtime=scanner.now)

    snapshot = scanner.scan_with_concurrent_change(
        lambda: write_file(path, content, mtime=scanner.now + 1)
    )

    with mock.patch.object(scanner.registry, "get_snapshot", return_value=snapshot):
        assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(60) == []


def test_rewritten_final_checkpoint_is_same_incident(notifier, write_run):
    for _ in range(2):
        write_run(make_nan_rows(20, 5), max_steps=250)
        notifier.dispatch_pending(60)

    assert notifier.webhook.titles == [NONFINITE_TITLE]


@pytest.mark.parametrize("has_live_log", [False, True])
def test_lagging_mtimes_are_one_stall(notifier, root, scanner, has_live_log):
    for row_count in range(1, 40):
        rows, mtime = make_healthy_rows(row_count), scanner.now - 14 * HOUR
        if has_live_log:
            append_lines(root / "a" / CALLBACK_LOG, make_callback_lines(rows[-1:]), mtime=mtime)
        else:
            write_checkpoint(root / "a", rows, mtime=mtime)
        notifier.dispatch_pending(HOUR)

    assert notifier.webhook.titles == ["a has stalled"]


@pytest.mark.parametrize("is_daemon_running", [True, False])
def test_rename_after_rotation_repeats_nothing(
    notifier, write_run, root, scanner, is_daemon_running
):
    notifier.restart(notify_on_end=True)
    write_checkpoint(root / "stalled", make_healthy_rows(3, seed=1), mtime=scanner.now - 13 * HOUR)
    write_checkpoint(root / "done", make_healthy_rows(3, seed=2), mtime=scanner.now, max_steps=30)
    write_run(make_nan_rows(20, 5))
    assert len(notifier.dispatch_pending()) == 3
    write_run(make_nan_rows(20, 10))
    shutil.rmtree(root / "a/checkpoint-250")
    notifier.dispatch_pending()

    for name in os.listdir(root):
        (root / name).rename(root / f"old-{name}")
    if not is_daemon_running:
        notifier.scanner = ScanHarness(root, now=scanner.now)
        notifier.restart(notify_on_end=True)

    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending() == []
    write_checkpoint(root / "old-a", make_healthy_rows(40), mtime=notifier.scanner.now)
    assert notifier.dispatch_pending() == ["old-a has recovered"]


def test_parent_rename_repeats_nothing(notifier, root, scanner):
    for seed in range(3):
        write_checkpoint(root / f"team/{seed}", make_nan_rows(20, 5, seed), mtime=scanner.now)
    assert len(notifier.dispatch_pending()) == 3

    (root / "team").rename(root / "archive")

    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(60) == []
    assert scanner.scan_run_names() == ["archive/0", "archive/1", "archive/2"]


def test_new_root_and_shards_repeat_nothing(notifier, root, scanner):
    for seed in range(4):
        write_checkpoint(root / f"team/{seed}", make_nan_rows(20, 5, seed), mtime=scanner.now)
    assert len(notifier.dispatch_pending()) == 4

    for shard_index in range(3):
        notifier.scanner = ScanHarness(root / "team", now=scanner.now, shard=Shard(shard_index, 3))
        notifier.restart()
        assert notifier.dispatch_pending() == []


def test_identical_siblings_each_notify(notifier, root, scanner):
    scanner.now = time.time()
    for name in "abc":  # Their values and their mtimes are equal.
        write_checkpoint(root / name, make_nan_rows(20, 5), mtime=scanner.now)
    assert len(notifier.dispatch_pending(9)) == 3

    write_checkpoint(root / "d", make_nan_rows(20, 5), mtime=scanner.now)

    assert notifier.dispatch_pending() == ["d is broken: nonfinite"]


@pytest.mark.parametrize(("copy_flag", "checkpoint_count"), [("-a", 1), ("-r", 2)])
def test_copy_of_notified_run_repeats_nothing(notifier, root, scanner, copy_flag, checkpoint_count):
    scanner.now = time.time() - HOUR
    for index in range(checkpoint_count):
        mtime = scanner.now - 600 * (checkpoint_count - index)
        write_checkpoint(root / "a", make_nan_rows(20, 50 * index + 5), mtime=mtime)
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]

    run_checked(require_executable("cp"), copy_flag, root / "a", root / "b")

    assert notifier.dispatch_pending(HOUR + 9) == []


def test_copied_run_notifies_only_after_training(notifier, write_run, root, scanner, tmp_path):
    for nan_count in (50, 100, 150):
        mtime = scanner.now - 99 * DAY + nan_count
        write_checkpoint(tmp_path / "archive/a", make_nan_rows(20, nan_count), mtime=mtime)
    time.sleep(0.02)  # The copy must be newer than the lock file, and mtimes have a coarse tick.
    run_checked(require_executable("cp"), "-r", tmp_path / "archive/a", root)
    scanner.now = time.time()

    assert notifier.dispatch_pending(9) == []
    assert scanner.scrape_metrics().get_samples("trainer_incident") == []
    notifier.restart()
    assert notifier.dispatch_pending() == []

    write_run(make_nan_rows(20, 200))
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]


def test_copied_live_log_does_not_notify(notifier, root, scanner):
    start_time = scanner.now - 99 * DAY
    lines = [
        make_begin_line(0, start_time),
        *make_callback_lines(make_nan_rows(20, 5), start_time, seconds_per_step=1),
    ]
    append_lines(root / "a" / CALLBACK_LOG, lines, mtime=scanner.now)

    assert notifier.dispatch_pending(9) == []
    assert scanner.scan_run().critical_finding
