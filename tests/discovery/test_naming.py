"""Recognizing checkpoints by directory name and by content."""

import shutil
from typing import NamedTuple
from unittest import mock

import pytest

from tests.support.checkpoints import write_full_checkpoint
from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.config import Shard
from watcher.discovery.naming import DirectoryNameType, classify_name, parse_checkpoint_step
from watcher.history import diff
from watcher.sources import trainer_state

HOUR = 3600


class RunSummary(NamedTuple):
    name: str
    global_step: int
    has_critical_finding: bool = False


def write_state_file(directory, rows, mtime=None, **metadata):
    write_file(directory / STATE_FILE, make_state_json(rows, **metadata), mtime)


def summarize_runs(*scanners):
    """Scan with each of `scanners`, and return the sorted summaries of all their runs."""
    return sorted(
        RunSummary(run.name, run.metadata.global_step, run.critical_finding is not None)
        for scanner in scanners
        for run in scanner.scan().runs
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("checkpoint-500", DirectoryNameType.CHECKPOINT),
        ("last-checkpoint", DirectoryNameType.CHECKPOINT),
        ("global_step400", DirectoryNameType.NUMBERED),
        ("checkpoint-100-hf", DirectoryNameType.NUMBERED),
        ("final_model", DirectoryNameType.ALIAS),
        ("checkpoint-500.bak", DirectoryNameType.AMBIGUOUS),
        ("gradient-checkpointing", DirectoryNameType.AMBIGUOUS),
        ("sweep", DirectoryNameType.OTHER),
    ],
)
def test_classify_name(name, expected):
    assert classify_name(name) is expected


@pytest.mark.parametrize(
    ("name", "expected"), [("checkpoint-500", 500), ("last-checkpoint", None), ("step-5", None)]
)
def test_parse_checkpoint_step(name, expected):
    assert parse_checkpoint_step(name) == expected


@pytest.mark.parametrize(
    "template",
    ["checkpoint-epoch-{}", "global_step{}00", "checkpoint_00000{}/checkpoint", "epoch_{}"],
)
def test_strictly_numbered_directories_form_one_run(root, scanner, template):
    for number in range(1, 5):
        rows = make_nan_rows(25, 15)[: 10 * number]
        mtime = scanner.now - (4 - number) * 5 * HOUR
        write_state_file(root / "job" / template.format(number), rows, mtime)
        expected = [RunSummary("job", 100 * number, has_critical_finding=number > 2)]
        assert summarize_runs(scanner) == expected
        assert summarize_runs(ScanHarness(root)) == expected

    run = scanner.scan_run()
    assert run.last_good_checkpoint.path == str(root / "job" / template.format(2))
    assert run.timing.stall_timeout == pytest.approx(15 * HOUR)


@pytest.mark.parametrize("template", ["model_{}", "checkpoint-{}-hf", "global_step_{}/actor"])
def test_numbered_series_forms_one_run(root, scanner, template):
    for number in (1, 2, 3):
        write_state_file(root / "job" / template.format(number), make_healthy_rows(10 * number))

    assert summarize_runs(scanner) == [RunSummary("job", 300)]


def test_only_new_numbered_checkpoint_is_read(root, scanner):
    for number in range(1, 6):
        rows = make_healthy_rows(10 * number)
        write_state_file(root / f"job/epoch_{number}", rows, scanner.now - 9 + number)
    scanner.scan()
    write_state_file(root / "job/epoch_6", make_healthy_rows(60))

    with mock.patch.object(
        trainer_state, "read_state", wraps=trainer_state.read_state
    ) as read_state:
        assert summarize_runs(scanner) == [RunSummary("job", 600)]
    assert read_state.call_count == 1


def test_resume_from_numbered_checkpoint_continues_run(root, scanner):
    for number in (1, 2, 3):
        rows = make_nan_rows(15, 15)[: 10 * number]
        write_state_file(root / f"job/epoch_{number}", rows, scanner.now - 9 + number)
    resumed_rows = make_healthy_rows(10) + make_healthy_rows(20, seed=1)[10:]
    write_state_file(root / "job/epoch_2", resumed_rows)

    assert summarize_runs(scanner) == [RunSummary("job", 200)]


@pytest.mark.parametrize(
    "name", ["final_model", "best", "checkpoint-100.bak", "other-checkpoint-5"]
)
def test_checkpoint_candidate_must_share_history(root, scanner, name):
    for run_name, rows in [("same", make_healthy_rows(10)), ("other", make_nan_rows(10, 20))]:
        for row_count in (10, 20):
            write_checkpoint(root / run_name, make_healthy_rows(row_count))
        write_state_file(root / run_name / name, rows)

    assert summarize_runs(scanner) == [
        RunSummary("other", 200),
        RunSummary(f"other/{name}", 300, has_critical_finding=True),
        RunSummary("same", 200),
    ]


def test_candidate_with_checkpoints_is_run(root, scanner):
    for name in ("dpo/checkpoint-200", "a", "a/best-lr"):
        write_checkpoint(root / name, make_healthy_rows(3))
    shutil.copytree(root / "a/checkpoint-30", root / "a/checkpoint-best")

    expected = ["a", "a/best-lr", "dpo/checkpoint-200"]
    assert scanner.scan_run_names() == expected
    assert scanner.scan_run_names(advance_seconds=9) == expected


def test_final_model_joins_log_only_run(root, scanner):
    rows = make_healthy_rows(10)
    append_lines(root / "job" / CALLBACK_LOG, [make_begin_line(0), *make_callback_lines(rows)])
    write_state_file(root / "job/final_model", rows)

    assert summarize_runs(scanner) == [RunSummary("job", 100)]


@pytest.mark.parametrize(
    "names",
    [("a", "b"), ("gradient-checkpointing", "no-checkpointing"), ("best-of-4", "best-of-8")],
)
def test_siblings_with_equal_rows_are_separate(root, scanner, names):
    for name in names:
        write_state_file(root / "sweep" / name, make_healthy_rows(10))

    assert scanner.scan_run_names() == [f"sweep/{name}" for name in names]


def test_siblings_with_different_max_steps_are_separate(root, scanner):
    for epoch_count in (1, 3):
        rows = make_healthy_rows(10 * epoch_count)
        write_state_file(root / f"sweep/epoch_{epoch_count}", rows, max_steps=100 * epoch_count)

    assert scanner.scan_run_names() == ["sweep/epoch_1", "sweep/epoch_3"]


def test_run_inside_checkpoint_has_one_shard(root):
    for row_count in (10, 20):
        write_checkpoint(root / "sft", make_healthy_rows(row_count))
    write_checkpoint(root / "sft/checkpoint-100/dpo", make_nan_rows(10, 5, seed=1))
    expected = [RunSummary("sft", 200), RunSummary("sft/checkpoint-100/dpo", 150, True)]
    for number in range(1, 5):
        finished_name, live_name = f"sft/checkpoint-{number}000", f"live/checkpoint-{number}"
        write_checkpoint(root / finished_name, make_healthy_rows(3, seed=number))
        write_state_file(root / finished_name, make_healthy_rows(4, seed=number))
        lines = [make_begin_line(0), *make_callback_lines(make_nan_rows(5, 5, seed=number))]
        append_lines(root / live_name / CALLBACK_LOG, lines)
        expected += [RunSummary(finished_name, 40), RunSummary(live_name, 100, True)]

    sharded_scanners = [ScanHarness(root, shard=Shard(index, 3)) for index in range(3)]
    assert summarize_runs(ScanHarness(root)) == sorted(expected)
    assert summarize_runs(*sharded_scanners) == sorted(expected)


def test_root_named_like_checkpoint_is_run(root):
    lines = [make_begin_line(0), *make_callback_lines(make_nan_rows(5, 5))]
    append_lines(root / "checkpoint-1" / CALLBACK_LOG, lines)

    assert summarize_runs(ScanHarness(root / "checkpoint-1")) == [
        RunSummary("checkpoint-1", 100, has_critical_finding=True)
    ]


def test_full_scan_finds_run_in_old_checkpoint(root, scanner):
    for row_count in (10, 20):
        write_checkpoint(root / "sft", make_healthy_rows(row_count))
    scanner.scan(advance_seconds=9)
    append_lines(root / "sft/checkpoint-100" / CALLBACK_LOG, [make_begin_line(0)])

    names_by_scan = [scanner.scan_run_names() for _ in range(10)]

    assert names_by_scan[-1] == ["sft", "sft/checkpoint-100"]


def test_evaluation_log_creates_no_run(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(10))
    line = {"current_steps": 0, "total_steps": 8, "eval_loss": 1.0}
    append_lines(root / "a/checkpoint-100" / LLAMA_FACTORY_LOG, [line])

    assert summarize_runs(scanner) == [RunSummary("a", 100)]


def test_unreadable_candidate_is_reported(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(10))
    for name in ("a/best", "b/epoch_1", "final"):
        write_file(root / name / STATE_FILE, "<html>")

    assert sorted(error.run for error in scanner.scan().errors) == ["a", "b", "final"]


def test_retained_checkpoints_are_not_runs(root, scanner):
    write_full_checkpoint(root / "a", make_healthy_rows(10), mtime=scanner.now - 99)
    ScanHarness(root, retention_directory=root / "retained").scan()
    assert (root / "retained/a/checkpoint-100").is_dir()

    assert scanner.scan_run_names() == ["a"]


def test_checkpoint_with_mismatched_step_is_run(root, scanner):
    write_checkpoint(root / "sft", make_healthy_rows(10))
    names = ["sft/checkpoint-5000", "dpo/checkpoint-1000", "dpo/checkpoint-2000"]
    for name in names:
        write_state_file(root / name, make_nan_rows(10, 10, seed=1), max_steps=200)

    assert scanner.scan_run_names() == sorted(["sft", *names])


def test_alias_from_before_resume_is_checkpoint(root, scanner):
    write_state_file(root / "a/best", make_healthy_rows(20), scanner.now - HOUR)
    write_checkpoint(root / "a", make_healthy_rows(10) + make_healthy_rows(30, seed=1)[10:])

    assert summarize_runs(scanner) == [RunSummary("a", 300)]


def test_alias_from_previous_job_is_stopped(root, scanner):
    write_state_file(root / "a/best", make_healthy_rows(10), scanner.now - 13 * HOUR)
    write_checkpoint(root / "a", make_healthy_rows(10, seed=1))

    states = {run.name: run.timing.state for run in scanner.scan().runs}

    assert states == {"a": "running", "a/best": "stopped"}


def test_numbered_sweep_needs_no_pairwise_diff(root, scanner):
    for number in range(50):
        write_state_file(root / f"step_{number}", make_healthy_rows(10, seed=number))

    with mock.patch.object(diff, "diff_histories", wraps=diff.diff_histories) as diff_histories:
        assert len(scanner.scan_run_names()) == 50
    diff_histories.assert_not_called()
