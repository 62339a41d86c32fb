"""A run shows its latest attempt, regardless of the files that earlier attempts left."""

import os

import pytest

from tests.support.events import EventWriter
from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_llama_factory_lines,
    make_nan_rows,
    make_state_json,
    make_swift_lines,
    write_checkpoint,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.runs import (
    DAY,
    HOUR,
    STOP_REQUESTED,
    get_error_reasons,
    scan_incremental_and_fresh,
    scan_state,
)

EVALUATION_ROW = {"step": 0, "eval_loss": 3.0, "eval_runtime": 2.0, "epoch": 0}

# The first checkpoint of a new job, whose rows are a prefix of the old job's in both cases.
parametrize_new_checkpoint = pytest.mark.parametrize(
    ("rows", "step"), [(make_healthy_rows(10), 100), ([], 5)], ids=["same_seed", "no_rows"]
)


def write_log(log_format, output_directory, rows, mtime):
    match log_format:
        case "events":
            writer = EventWriter(output_directory, start_time=mtime).write_rows(rows)
            os.utime(writer.path, (mtime, mtime))
        case "callback":
            lines = [make_begin_line(0, mtime), *make_callback_lines(rows, mtime)]
            append_lines(output_directory / CALLBACK_LOG, lines, mtime)
        case "llama_factory":
            lines = make_llama_factory_lines(rows)
            append_lines(output_directory / LLAMA_FACTORY_LOG, lines, mtime)


def write_without_training(log_format, output_directory):
    """Write a partial line or an evaluation, neither of which continues the logged attempt."""
    match log_format:
        case "events":
            writer = EventWriter(output_directory, arguments=False)
            writer.write_rows([EVALUATION_ROW | {"step": 300}])
        case "callback":
            append_lines(output_directory / CALLBACK_LOG, ['{"event": "beg'])
        case "llama_factory":
            lines = make_llama_factory_lines([EVALUATION_ROW])
            append_lines(output_directory / LLAMA_FACTORY_LOG, lines)


@parametrize_new_checkpoint
def test_new_job_does_not_inherit_finding(root, scanner, rows, step):
    write_checkpoint(root, make_nan_rows(20, 10), mtime=scanner.now - 10 * DAY)
    assert not scanner.scan_run().timing.is_recent

    write_checkpoint(root, rows, mtime=scanner.now, global_step=step)

    for run in scan_incremental_and_fresh(scanner, root):
        assert run.metadata.global_step == step
        assert run.critical_finding is None
        assert run.timing.state == "running"


def test_partial_checkpoint_does_not_revive_old_attempt(root, scanner):
    old_mtime = scanner.now - 10 * DAY
    write_checkpoint(root, make_nan_rows(20, 10), mtime=old_mtime)
    assert scanner.scan_run().critical_finding

    write_file(root / "checkpoint-100" / STATE_FILE, "{", mtime=scanner.now)

    for run in scan_incremental_and_fresh(scanner, root):
        assert run.metadata.global_step == 300
        assert run.timing.last_write_time == pytest.approx(old_mtime, abs=1)
        assert not run.timing.is_recent


def test_rerun_of_finished_run_can_stall(root, scanner):
    write_checkpoint(root, make_healthy_rows(30), mtime=scanner.now - 10 * DAY, max_steps=300)
    scanner.scan()

    write_checkpoint(root, make_healthy_rows(10), mtime=scanner.now - 13 * HOUR, max_steps=300)

    for run in scan_incremental_and_fresh(scanner, root):
        assert run.timing.state == "stalled"


def test_slow_unordered_copy_is_one_attempt(root, scanner):
    for index, row_count in enumerate([100, 150, 20, 50, 80]):
        write_checkpoint(root, make_healthy_rows(row_count), mtime=scanner.now - 3000 + 600 * index)

    assert scanner.scan_run().metadata.global_step == 1500


def test_late_best_copy_is_not_new_attempt(root, scanner):
    for row_count in (10, 20):
        mtime = scanner.now - 10 * DAY + row_count
        write_checkpoint(root, make_healthy_rows(row_count), mtime=mtime, max_steps=200)
    write_file(root / "best" / STATE_FILE, make_state_json(make_healthy_rows(10), max_steps=200))

    run = scanner.scan_run()

    assert run.timing.state == "finished"
    assert not run.timing.is_recent


def test_resumed_stopped_run_is_running(root, scanner):
    rows = make_healthy_rows(11)
    lines = make_llama_factory_lines(rows)
    write_checkpoint(root, rows[:10], mtime=scanner.now - 9, stateful_callbacks=STOP_REQUESTED)
    append_lines(root / LLAMA_FACTORY_LOG, lines[:10], mtime=scanner.now - 10)
    assert scan_state(scanner) == "stopped"

    append_lines(root / LLAMA_FACTORY_LOG, lines[10:], mtime=scanner.now)

    assert scan_state(scanner) == "running"


def test_rewind_excludes_abandoned_checkpoints(root, scanner):
    nan_rows = make_nan_rows(25, 15)
    for row_count in (10, 20, 40):
        write_checkpoint(root, nan_rows[:row_count], mtime=scanner.now - 99 + row_count)
    assert scanner.scan_run().last_good_checkpoint.step == 200

    forked_rows = make_healthy_rows(10) + make_nan_rows(25, 15, seed=1)[10:]
    write_checkpoint(root, forked_rows[:39], mtime=scanner.now)

    assert scanner.scan_run().last_good_checkpoint.step == 100


def test_resume_skips_aborted_attempt(root, scanner):
    first_rows, resumed_rows = make_healthy_rows(30), make_healthy_rows(33, seed=2)[20:]
    lines = [make_begin_line(0), *make_callback_lines(first_rows)]
    append_lines(root / CALLBACK_LOG, lines, mtime=scanner.now - 9)
    write_checkpoint(root, first_rows[:20], mtime=scanner.now - 10)
    for step, rows in [(0, make_healthy_rows(2, seed=1)), (200, resumed_rows)]:
        append_lines(root / CALLBACK_LOG, [make_begin_line(step), *make_callback_lines(rows)])

    run = scanner.scan_run()

    assert get_history_cells(run.history) == compute_expected_cells(first_rows[:20] + resumed_rows)
    assert run.resume_steps == (200,)
    assert run.last_good_checkpoint.step == 200


def test_inherited_rows_are_not_own_rows(root, scanner):
    write_checkpoint(root, make_nan_rows(20, 5), mtime=scanner.now - 9)
    append_lines(root / CALLBACK_LOG, [make_begin_line(250)])
    assert not scanner.scan_run().attempt.has_own_rows

    append_lines(root / CALLBACK_LOG, make_callback_lines(make_nan_rows(20, 6)[-1:]))

    assert scanner.scan_run().attempt.has_own_rows


def test_step_logged_twice_is_one_row(root, scanner):
    for line in make_swift_lines(make_healthy_rows(50)):
        append_lines(root / SWIFT_LOG, [line, line])

    assert len(scanner.scan_run().history) == 50


@pytest.mark.parametrize("has_attempt_ids", [False, True], ids=["version_1", "version_2"])
def test_late_row_does_not_hide_new_attempt(root, scanner, caplog, has_attempt_ids):
    def append_and_scan(attempt_id, lines):
        fields = {"time": scanner.now} | ({"attempt": attempt_id} if has_attempt_ids else {})
        append_lines(root / CALLBACK_LOG, [line | fields for line in lines], mtime=scanner.now)
        return scanner.scan(advance_seconds=1)

    old_lines = make_callback_lines(make_healthy_rows(301))
    append_and_scan("old", [make_begin_line(0), *old_lines[:-1]])
    append_and_scan("new", [make_begin_line(0)])
    append_and_scan("old", old_lines[-1:])
    snapshot = append_and_scan("new", make_callback_lines(make_nan_rows(11, 9, seed=1)))

    (run,) = snapshot.runs
    assert run.metadata.global_step == 200
    assert run.critical_finding.onset_step == 120
    assert get_error_reasons(snapshot) == ["two_jobs"]
    assert caplog.text.count("two jobs") == 1
    assert not scanner.scan(advance_seconds=HOUR).errors


def test_interleaved_old_row_is_ignored(root, scanner):
    old_lines = make_llama_factory_lines(make_healthy_rows(302))
    new_lines = make_llama_factory_lines(make_nan_rows(11, 9, seed=1))
    lines = [*old_lines[:300], *new_lines[:15], old_lines[301], *new_lines[15:]]
    append_lines(root / LLAMA_FACTORY_LOG, lines)

    run = scanner.scan_run()

    assert run.metadata.global_step == 200
    assert run.critical_finding.onset_step == 120


@pytest.mark.parametrize("log_format", ["callback", "llama_factory", "events"])
@parametrize_new_checkpoint
def test_new_job_ignores_old_log(root, scanner, log_format, rows, step):
    write_log(log_format, root, make_nan_rows(20, 10), scanner.now - 3 * DAY)
    assert scanner.scan_run().critical_finding

    write_checkpoint(root, rows, mtime=scanner.now, global_step=step)

    for run in scan_incremental_and_fresh(scanner, root):
        assert run.metadata.global_step == step
        assert run.critical_finding is None


@pytest.mark.parametrize("log_format", ["callback", "llama_factory", "events"])
def test_unrelated_write_does_not_revive_old_attempt(root, scanner, log_format):
    write_log(log_format, root, make_nan_rows(20, 10), scanner.now - 3 * DAY)
    scanner.scan()

    write_without_training(log_format, root)

    for run in scan_incremental_and_fresh(scanner, root):
        assert not run.timing.is_recent
