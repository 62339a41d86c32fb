"""Which changes cause a notification, delivered through Apprise to a real HTTP server."""

import shutil

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.notifications import DAY, HOUR, NONFINITE_TITLE, RECOVERED_TITLE
from tests.support.scanner import ScanHarness


def test_incident_and_recovery_notify_once(notifier, write_run):
    write_run(make_healthy_rows(20))
    assert notifier.dispatch_pending() == []

    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]

    write_run(make_nan_rows(20, 9))
    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(13 * HOUR) == []

    write_run(make_healthy_rows(22))
    assert notifier.dispatch_pending() == [RECOVERED_TITLE]
    assert notifier.dispatch_pending() == []


def test_divergence_then_nan_is_one_incident(notifier, write_run):
    losses = make_decreasing_losses(40) + [9.0] * 10 + [0.0] * 9
    write_run(make_rows(losses[:50]))
    assert notifier.dispatch_pending() == ["a is broken: divergence"]

    for row_count in range(51, 60):
        write_run(make_rows(losses[:row_count]))
        assert notifier.dispatch_pending() == []


def test_stall_recovery_and_finish(notifier, write_run):
    notifier.restart(notify_on_end=True)
    write_run(make_healthy_rows(20))
    assert notifier.dispatch_pending(13 * HOUR) == ["a has stalled"]
    assert notifier.dispatch_pending(2 * DAY) == []

    write_run(make_healthy_rows(30))
    assert notifier.dispatch_pending() == [RECOVERED_TITLE]

    write_run(make_healthy_rows(40), max_steps=400)
    assert notifier.dispatch_pending() == ["a has finished"]
    assert notifier.dispatch_pending() == []


def test_startup_notifies_only_recent_incidents(notifier, root, scanner):
    rows = make_nan_rows(20, 5)
    write_checkpoint(root / "finished", rows, mtime=scanner.now - 20 * HOUR, max_steps=250)
    write_checkpoint(root / "old", rows, mtime=scanner.now - 3 * DAY)

    assert notifier.dispatch_pending() == ["finished is broken: nonfinite"]


def test_deleting_checkpoint_is_not_recovery(notifier, write_run, root, scanner):
    write_run(make_healthy_rows(20))
    notifier.dispatch_pending()
    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending() == [NONFINITE_TITLE]

    shutil.rmtree(root / "a/checkpoint-250")
    notifier.scanner = ScanHarness(root, now=scanner.now)
    notifier.restart()

    assert notifier.dispatch_pending() == []


def test_inherited_rows_do_not_notify(notifier, write_run, root, scanner):
    write_run(make_nan_rows(20, 5))
    assert notifier.dispatch_pending(HOUR) == [NONFINITE_TITLE]

    append_lines(root / "a" / CALLBACK_LOG, [make_begin_line(250, scanner.now)], mtime=scanner.now)

    assert notifier.dispatch_pending() == []


def test_unreachable_root_is_debounced(notifier, root):
    notifier.dispatch_pending()
    root.rmdir()
    assert notifier.dispatch_pending(60) == []
    assert notifier.dispatch_pending(600) == [f"{root} is unreachable"]
    assert notifier.dispatch_pending() == []

    root.mkdir()
    assert notifier.dispatch_pending() == [f"{root} is back"]
    assert notifier.dispatch_pending() == []


def test_unreadable_run_notifies_once(notifier, root, scanner):
    write_file(root / "old" / STATE_FILE, "<html>", mtime=scanner.now - 2 * DAY)
    path = write_file(root / "a" / STATE_FILE, "<html>", mtime=scanner.now)
    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(60) == ["a is unreadable"]
    assert str(path) in notifier.last_body
    assert notifier.dispatch_pending(HOUR) == []

    (root / "a").rename(root / "b")
    assert notifier.dispatch_pending() == []
    assert notifier.dispatch_pending(60) == []

    (root / "b" / STATE_FILE).unlink()
    write_checkpoint(root / "b", make_healthy_rows(3), mtime=scanner.now)
    assert notifier.dispatch_pending() == ["b can be read again"]


def test_stale_unreadable_file_is_not_resolved(notifier, root, scanner):
    write_file(root / "a" / STATE_FILE, "<html>", mtime=scanner.now - HOUR)
    notifier.dispatch_pending()
    assert notifier.dispatch_pending(9) == ["a is unreadable"]

    assert notifier.dispatch_pending(DAY) == []


def test_superseded_corrupt_file_does_not_notify(notifier, write_run, root, scanner):
    write_file(root / "a/checkpoint-10" / STATE_FILE, "<html>", mtime=scanner.now)
    notifier.dispatch_pending(30)

    write_run(make_healthy_rows(3))

    assert notifier.dispatch_pending(90) == []


def test_flapping_run_is_rate_limited(notifier, write_run):
    for row_count in range(3, 12):
        write_run(make_healthy_rows(row_count))
        notifier.dispatch_pending()
        notifier.dispatch_pending(60)
        write_run(make_nan_rows(row_count, 5))
        notifier.dispatch_pending()
    assert notifier.webhook.titles == [NONFINITE_TITLE, RECOVERED_TITLE] * 2 + [NONFINITE_TITLE]
    assert "flapping" in notifier.last_body

    write_run(make_healthy_rows(30))
    assert notifier.dispatch_pending() == []

    notifier.scanner.now += HOUR
    write_run(make_healthy_rows(31))
    assert notifier.dispatch_pending() == [RECOVERED_TITLE]


def test_warnings_are_opt_in_and_sent_once(notifier, write_run):
    eval_rows = [{"step": 100 * index, "eval_loss": 1 + index} for index in (1, 2, 3)]
    for row_count, expected_titles in [(40, []), (41, ["a has a warning: overfit"]), (42, [])]:
        write_run(sorted(make_healthy_rows(row_count) + eval_rows, key=lambda row: row["step"]))
        assert notifier.dispatch_pending() == expected_titles
        notifier.restart(notify_on_warning=True)

    assert "Resume" not in notifier.last_body


def test_concurrent_writers_stop_flapping(notifier, write_run):
    for row_count in range(10, 60, 10):
        for rows in (
            make_nan_rows(20, row_count, seed=1),
            make_healthy_rows(20 + row_count, seed=2),
        ):
            write_run(rows)
            notifier.dispatch_pending()

    expected_titles = [NONFINITE_TITLE, RECOVERED_TITLE, "a has two jobs writing in it"]
    assert notifier.webhook.titles == expected_titles


def test_each_failed_attempt_notifies_once(notifier, log_event):
    log_event("end", outcome="failed", failure="OSError")
    assert notifier.dispatch_pending() == ["a has failed"]
    assert notifier.dispatch_pending(HOUR) == []

    log_event("begin", "second", version=2, max_steps=900, heartbeat=10)
    assert notifier.dispatch_pending() == []

    log_event("end", "second", outcome="failed", failure="OSError")
    assert notifier.dispatch_pending() == ["a has failed"]


def test_canceling_hung_job_is_not_recovery(notifier, log_event):
    for elapsed_seconds, idle_seconds in [(1000, 1000), (9, 1010)]:
        notifier.scanner.now += elapsed_seconds
        log_event("alive", idle=idle_seconds)
        notifier.dispatch_pending()
    assert notifier.webhook.titles == ["a has stalled"]
    assert "The process is alive" in notifier.last_body

    log_event("end", outcome="stopped")

    assert notifier.dispatch_pending() == []
