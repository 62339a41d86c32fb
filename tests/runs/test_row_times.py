"""Rows have Unix times, which stay constant as a run grows."""

import shutil

import numpy as np
import pytest

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.runs import DAY, HOUR, MINUTE, scan_incremental_and_fresh, write_checkpoints


def get_times(run, *steps):
    """Return the time of each of `steps`, or None where it is unknown."""
    times = run.row_times.get_times(np.array(steps)).tolist()
    return [None if np.isnan(time) else time for time in times]


def approx_times(*times):
    return [None if time is None else pytest.approx(time, abs=0.001, rel=0) for time in times]


def write_attempt(root, start_time, first_step, last_step):
    """Append an attempt that takes one second for each step."""
    rows = make_healthy_rows(last_step // 10)[first_step // 10 :]
    lines = make_callback_lines(rows, start_time - first_step, seconds_per_step=1)
    end_time = start_time + last_step - first_step
    append_lines(root / CALLBACK_LOG, [make_begin_line(first_step, start_time), *lines], end_time)


def test_all_checkpoints_are_used(root, scanner):
    write_checkpoints(root, scanner.now, MINUTE, count=40)
    first_time = scanner.now - 39 * MINUTE

    times = get_times(scanner.scan_run(), 90, 100, 150, 4000)

    assert times == approx_times(None, first_time, first_time + 30, scanner.now)


def test_rotation_does_not_move_times(root, scanner):
    scanner.now -= DAY
    for number in range(1, 31):
        scanner.now += 10 * number
        write_checkpoint(root, make_healthy_rows(10 * number), mtime=scanner.now)
        shutil.rmtree(root / f"checkpoint-{100 * (number - 1)}", ignore_errors=True)
        run = scanner.scan_run()
        if number == 3:
            expected = get_times(run, 100, 150, 250, 300)

    assert None not in expected
    assert get_times(run, 100, 150, 250, 300) == expected


def test_final_state_does_not_move_times(root, scanner):
    write_checkpoints(root, scanner.now - HOUR, MINUTE)
    expected = get_times(scanner.scan_run(), 350, 400)
    rows = [*make_healthy_rows(40), {"step": 400, "train_loss": 1.0, "train_runtime": 9.0}]
    write_file(root / STATE_FILE, make_state_json(rows), mtime=scanner.now)

    for run in scan_incremental_and_fresh(scanner, root):
        assert get_times(run, 350, 400) == expected


def test_new_job_does_not_inherit_times(root, scanner):
    write_checkpoints(root, scanner.now - DAY, MINUTE)
    scanner.scan()
    for checkpoint in root.iterdir():
        shutil.rmtree(checkpoint)
    write_checkpoint(root, make_healthy_rows(50, seed=1), mtime=scanner.now)

    assert get_times(scanner.scan_run(), 300, 500) == approx_times(None, scanner.now)


def test_copied_checkpoints_give_no_times(root, scanner):
    write_checkpoints(root, scanner.now, 0.001)

    assert get_times(scanner.scan_run(), 100, 350) == [None, None]


def test_resume_keeps_inherited_times(root, scanner):
    first_start, second_start = scanner.now - DAY, scanner.now - 200
    write_attempt(root, first_start, 0, 250)
    write_attempt(root, second_start, 200, 400)
    write_checkpoint(root, make_healthy_rows(40), mtime=scanner.now)

    times = get_times(scanner.scan_run(), 10, 200, 210)

    assert times == approx_times(first_start + 10, first_start + 200, second_start + 10)


def test_checkpoints_time_rows_before_log(root, scanner):
    write_checkpoints(root, scanner.now - DAY, MINUTE)
    write_attempt(root, scanner.now - 50, 400, 450)

    times = get_times(scanner.scan_run(), 350, 450)

    assert times == approx_times(scanner.now - DAY - 30, scanner.now)


def test_times_survive_many_resumes(root, scanner):
    start_time = scanner.now - DAY
    for index in range(40):
        write_attempt(root, start_time + index * 1000, 100 * index, 100 * (index + 1))
        run = scanner.scan_run()

    assert get_times(run, 10) == approx_times(start_time + 10)


def test_elapsed_times_have_constant_origin(root, scanner):
    start_time = scanner.now - HOUR
    for step, write_delay in ((10, 0), (20, 0.7), (30, 0.2)):
        line = {"loss": 1 / step, "global_step/max_steps": f"{step}/99", "elapsed_time": f"{step}s"}
        append_lines(root / SWIFT_LOG, [line], mtime=start_time + step + write_delay)
        run = scanner.scan_run()

    assert get_times(run, 10, 30) == approx_times(start_time + 10, start_time + 30)
