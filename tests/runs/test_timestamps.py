"""The step rate and clock skew, as derived from write times."""

import shutil

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_callback_lines,
    make_decreasing_losses,
    make_healthy_rows,
    make_rows,
    write_checkpoint,
)
from tests.support.runs import DAY, HOUR, MINUTE, scan_state, write_checkpoints


def test_queue_wait_does_not_change_rate(root, scanner):
    write_checkpoints(root, scanner.now - 3 * DAY, 10 * MINUTE)
    write_checkpoint(root, make_healthy_rows(50), mtime=scanner.now)

    assert scanner.scan_run().timing.stall_timeout == pytest.approx(30 * MINUTE)


def test_rate_uses_rotated_checkpoints(root, scanner):
    write_checkpoint(root, make_healthy_rows(10), mtime=scanner.now - 10 * MINUTE)
    scanner.scan()

    shutil.rmtree(root / "checkpoint-100")
    write_checkpoint(root, make_healthy_rows(20), mtime=scanner.now)

    assert scanner.scan_run().timing.stall_timeout == pytest.approx(30 * MINUTE)


def test_rate_ignores_copied_checkpoints(root, scanner):
    write_checkpoints(root, scanner.now - 5 * HOUR, interval_seconds=2)
    write_checkpoint(root, make_healthy_rows(50), mtime=scanner.now - HOUR)
    assert scanner.scan_run().timing.stall_timeout == 12 * HOUR

    write_checkpoint(root, make_healthy_rows(60), mtime=scanner.now)

    assert scanner.scan_run().timing.stall_timeout == pytest.approx(3 * HOUR)


def test_evaluation_row_does_not_shorten_interval(root, scanner):
    rows = make_rows(make_decreasing_losses(10), logging_steps=100)
    rows.append({"step": 1005, "eval_loss": 1.0})
    append_lines(root / CALLBACK_LOG, make_callback_lines(rows, seconds_per_step=30))

    assert scanner.scan_run().timing.stall_timeout == 3 * 100 * 30


def test_speed_and_finish_time_need_two_checkpoints(root, scanner):
    write_checkpoint(root, make_healthy_rows(10), mtime=scanner.now - 50, max_steps=1000)
    metrics = scanner.scrape_metrics()
    assert metrics("trainer_steps_per_second") is None
    assert metrics("trainer_estimated_finish_timestamp_seconds") is None

    write_checkpoint(root, make_healthy_rows(20), mtime=scanner.now, max_steps=1000)

    metrics = scanner.scrape_metrics()
    assert metrics("trainer_steps_per_second") == pytest.approx(2)
    finish_time = metrics("trainer_estimated_finish_timestamp_seconds")
    assert finish_time - scanner.now == pytest.approx(400, abs=0.01)


def test_observed_write_corrects_clock_skew(root, scanner):
    skew_seconds = 20 * MINUTE
    write_checkpoints(root, scanner.now - skew_seconds, MINUTE)
    assert scan_state(scanner) == "stalled"

    for row_count in (50, 60, 70):
        mtime = scanner.now + MINUTE - skew_seconds
        write_checkpoint(root, make_healthy_rows(row_count), mtime=mtime)
        assert scan_state(scanner, MINUTE) == "running"

    assert scan_state(scanner, 14 * MINUTE) == "running"
    assert scan_state(scanner, 2 * MINUTE) == "stalled"
