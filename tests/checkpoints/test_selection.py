"""The checkpoint that a run selects, and the findings that its checkpoints cause."""

import os
from dataclasses import replace
from unittest import mock

import pytest

from tests.support.checkpoints import (
    LFS_POINTER,
    MODEL_FILE,
    make_archive,
    make_deepspeed_files,
    make_megatron_files,
    make_sharded_files,
    make_trainer_files,
    make_weights,
    omit_files,
    truncate_entry,
    write_files,
    write_full_checkpoint,
)
from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    NAN,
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
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.checkpoints import validation
from watcher.incidents.messages import (
    format_finding,
    format_resume_lines,
    select_resume_checkpoint,
)
from watcher.runs.models import RunState
from watcher.storage.local import LocalDirectory, LocalStorage

VALID_FILES = make_trainer_files()
NAN_FILES = make_trainer_files(NAN)
TRUNCATED_FILES = truncate_entry(VALID_FILES, MODEL_FILE)


def assert_selection(run, *, kinds, step):
    """Assert the `kinds` of the findings, and the `step` of the last good checkpoint."""
    assert [finding.kind for finding in run.findings] == kinds
    checkpoint = run.last_good_checkpoint
    assert (checkpoint.step if checkpoint else None) == step


def test_nan_weights_override_healthy_log(root, scanner):
    for row_count, contents in (10, VALID_FILES), (20, NAN_FILES), (30, NAN_FILES):
        write_full_checkpoint(root, make_healthy_rows(row_count), contents)

    assert_selection(scanner.scan_run(), kinds=["nonfinite"], step=100)


def test_later_corruption_does_not_hide_nan(root, scanner):
    for row_count, contents in (10, VALID_FILES), (20, NAN_FILES), (30, TRUNCATED_FILES):
        mtime = scanner.now - 600 + row_count
        write_full_checkpoint(root, make_healthy_rows(row_count), contents, mtime)

    assert_selection(scanner.scan_run(), kinds=["nonfinite"], step=100)


@pytest.mark.parametrize(("age", "kinds"), [(0, ["nonfinite"]), (9000, [])], ids=["new", "stale"])
def test_final_model_after_last_checkpoint(root, scanner, age, kinds):
    write_full_checkpoint(root, make_healthy_rows(15), mtime=scanner.now - 600)
    write_files(root, {MODEL_FILE: make_weights(NAN)}, mtime=scanner.now - age)
    write_file(root / STATE_FILE, make_state_json(make_healthy_rows(20), max_steps=200))

    assert_selection(scanner.scan_run(), kinds=kinds, step=150)


@pytest.mark.parametrize(("age", "kinds"), [(0, ["nonfinite"]), (3600, [])], ids=["new", "stale"])
def test_final_model_without_state_file(root, scanner, age, kinds):
    end_line = {"event": "end", "outcome": "finished", "step": 60, "time": scanner.now}
    append_lines(root / CALLBACK_LOG, [make_begin_line(0, scanner.now - 9), end_line])
    scanner.scan()

    write_file(root / MODEL_FILE, make_weights(NAN), scanner.now - age)

    assert_selection(scanner.scan_run(), kinds=kinds, step=None)


def test_last_checkpoint_alias_is_validated(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(15), mtime=scanner.now - 600)
    state_json = make_state_json(make_healthy_rows(20))
    write_files(root / "last-checkpoint", NAN_FILES | {STATE_FILE: state_json})

    assert_selection(scanner.scan_run(), kinds=["nonfinite"], step=150)


def test_previous_attempt_weights_are_ignored(root, scanner):
    write_full_checkpoint(root, make_nan_rows(10, 10), NAN_FILES, mtime=scanner.now - 3600)
    write_full_checkpoint(root, make_healthy_rows(5, seed=1), mtime=scanner.now - 10)

    assert_selection(scanner.scan_run(), kinds=[], step=50)


@pytest.mark.parametrize(
    ("contents", "stable_seconds"),
    [
        (TRUNCATED_FILES | {STATE_FILE: make_state_json(make_healthy_rows(20))}, 60),
        (omit_files(VALID_FILES, "rng_state.pth"), 300),
        ({}, 300),
    ],
    ids=["truncated", "no_state_file", "empty"],
)
def test_incomplete_checkpoint_is_reported_once_stable(root, scanner, contents, stable_seconds):
    write_full_checkpoint(root, make_healthy_rows(10), mtime=scanner.now - 600)
    (root / "checkpoint-200").mkdir()
    write_files(root / "checkpoint-200", contents, mtime=scanner.now)
    assert_selection(scanner.scan_run(), kinds=[], step=100)
    assert_selection(scanner.scan_run(advance_seconds=stable_seconds - 1), kinds=[], step=100)

    incremental_run = scanner.scan_run(advance_seconds=2)
    fresh_run = ScanHarness(root, now=scanner.now).scan_run()

    assert_selection(incremental_run, kinds=["bad_checkpoint"], step=100)
    assert_selection(fresh_run, kinds=["bad_checkpoint"], step=100)
    (finding,) = incremental_run.findings
    assert "checkpoint-200" in finding.message
    assert format_finding(finding).endswith("The last good checkpoint is checkpoint-100.")


def test_in_place_repair_is_detected(root, scanner):
    directory = write_full_checkpoint(
        root, make_healthy_rows(10), TRUNCATED_FILES, scanner.now - 600
    )
    assert_selection(scanner.scan_run(), kinds=["bad_checkpoint"], step=None)

    (directory / MODEL_FILE).write_bytes(make_weights())

    assert_selection(scanner.scan_run(advance_seconds=61), kinds=[], step=100)


def test_future_mtime_does_not_hide_corruption(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(10), TRUNCATED_FILES, mtime=scanner.now + 500)

    assert_selection(scanner.scan_run(), kinds=[], step=None)
    assert_selection(scanner.scan_run(advance_seconds=61), kinds=["bad_checkpoint"], step=None)


def test_interrupted_first_checkpoint_is_not_selected(root, scanner):
    mtime = scanner.now - 400
    append_lines(root / LLAMA_FACTORY_LOG, make_llama_factory_lines(make_healthy_rows(10)), mtime)
    write_files(root / "checkpoint-100", VALID_FILES | {"training_args.bin": "."}, mtime)

    assert_selection(scanner.scan_run(), kinds=["bad_checkpoint"], step=None)


def test_checkpoints_without_state_files_are_selected(root, scanner):
    append_lines(root / SWIFT_LOG, make_swift_lines(make_healthy_rows(20)))
    for step in (100, 203):
        write_files(root / f"checkpoint-{step}", make_megatron_files(step))
    assert_selection(scanner.scan_run(), kinds=[], step=203)

    append_lines(root / SWIFT_LOG, make_swift_lines(make_nan_rows(25, 8)[20:]))
    write_files(root / "checkpoint-300", make_megatron_files(300, NAN))

    run = scanner.scan_run(advance_seconds=400)
    assert_selection(run, kinds=["nonfinite"], step=203)
    assert run.last_good_checkpoint.is_resumable


@pytest.mark.parametrize(
    ("contents", "is_resumable", "caveats"),
    [
        (VALID_FILES, True, []),
        ({MODEL_FILE: make_weights()}, False, ["weights only"]),
        (dict.fromkeys(VALID_FILES, LFS_POINTER), None, ["known"]),
    ],
)
def test_resumability_reaches_messages(root, scanner, contents, is_resumable, caveats):
    write_full_checkpoint(root, make_healthy_rows(10), contents)
    write_full_checkpoint(root, make_nan_rows(10, 10), NAN_FILES)

    finding = scanner.scan_run().critical_finding

    assert finding.checkpoint.is_resumable is is_resumable
    assert ("weights only" in format_finding(finding)) == (is_resumable is False)
    path_line, *caveat_lines = format_resume_lines(finding.checkpoint)
    assert path_line == f"Resume from {root}/checkpoint-100"
    for caveat, line in zip(caveats, caveat_lines, strict=True):
        assert caveat in line


def test_overfit_run_recommends_one_checkpoint(root, scanner):
    rows = []
    for row in make_healthy_rows(40):
        rows += [row, {"step": row["step"], "eval_loss": 1 + abs(row["step"] - 100) / 200}]
    for row_count in (20, 80):
        write_full_checkpoint(root, rows[:row_count])

    run = scanner.scan_run()

    assert_selection(run, kinds=["overfit"], step=400)
    assert format_finding(run.findings[0]).endswith("The checkpoint to keep is checkpoint-100.")
    failed_run = replace(run, timing=replace(run.timing, state=RunState.FAILED))
    assert select_resume_checkpoint(failed_run) is None
    assert select_resume_checkpoint(replace(failed_run, findings=())).step == 400


def test_disk_full_clears_when_run_finishes(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(10), max_steps=200)
    with mock.patch.object(LocalStorage, "get_free_bytes", return_value=10**9) as get_free_bytes:
        assert_selection(scanner.scan_run(), kinds=[], step=100)

        get_free_bytes.return_value = 100
        assert_selection(scanner.scan_run(advance_seconds=10), kinds=["disk_full"], step=100)

        write_full_checkpoint(root, make_healthy_rows(20), max_steps=200)
        assert_selection(scanner.scan_run(advance_seconds=10), kinds=[], step=200)


def test_permission_error_is_not_reported(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(10), NAN_FILES, mtime=scanner.now - 600)

    with mock.patch.object(LocalDirectory, "open_ranges", side_effect=PermissionError):
        snapshot = scanner.scan()

    assert_selection(snapshot.runs[0], kinds=[], step=100)
    assert snapshot.errors == ()


def test_validation_is_lazy_and_cached(root, scanner):
    rows = make_nan_rows(20, 30)
    for row_count in range(5, 50, 5):
        contents = VALID_FILES if row_count <= 20 else NAN_FILES
        write_full_checkpoint(root, rows[:row_count], contents, scanner.now + row_count - 50)

    validate_spy = mock.Mock(wraps=validation.validate_checkpoint)
    with mock.patch.object(validation, "validate_checkpoint", validate_spy):
        for _ in range(5):
            assert_selection(scanner.scan_run(advance_seconds=100), kinds=["nonfinite"], step=200)

    assert validate_spy.call_count == 2  # The latest checkpoint, and the last good one.


@pytest.mark.parametrize("is_retaining", [False, True])
def test_live_row_opens_no_checkpoint(root, tmp_path, is_retaining):
    scanner = ScanHarness(root, retention_directory=tmp_path / "retained" if is_retaining else None)
    log_path, rows = root / CALLBACK_LOG, make_healthy_rows(40)
    append_lines(log_path, [make_begin_line(0), *make_callback_lines(rows[:20])])
    for row_count in (10, 20):
        write_full_checkpoint(root, rows[:row_count])
    for _ in range(2):  # Linking changes the state file's version.
        scanner.scan(advance_seconds=3)

    with mock.patch("os.open", wraps=os.open) as open_spy:
        for row in rows[20:]:
            append_lines(log_path, make_callback_lines([row]))
            assert_selection(scanner.scan_run(advance_seconds=1), kinds=[], step=200)

    opened_paths = [str(call.args[0]) for call in open_spy.call_args_list]
    assert str(log_path) in opened_paths
    assert not [path for path in opened_paths if "checkpoint-" in path]


@pytest.mark.parametrize("directory_name", ["checkpoint-10", "."])
@pytest.mark.parametrize("row_count", [1, 0])
def test_unsampled_weights_are_a_skipped_check(root, scanner, directory_name, row_count):
    state_json = make_state_json(make_healthy_rows(row_count), global_step=10)
    write_files(
        root / directory_name, {"pytorch_model.bin": make_archive(), STATE_FILE: state_json}
    )

    skipped_checks = scanner.scan_run().detection.skipped_checks

    assert any("could not be sampled" in message for message in skipped_checks)


@pytest.mark.parametrize(
    ("complete_files", "incomplete_files"),
    [
        (VALID_FILES, omit_files(VALID_FILES, MODEL_FILE)),
        (VALID_FILES, {}),
        (make_deepspeed_files(4), make_deepspeed_files(3, step=200)),
    ],
)
def test_sibling_reveals_missing_files(root, scanner, complete_files, incomplete_files):
    write_full_checkpoint(root, make_healthy_rows(10), complete_files, scanner.now - 600)
    write_full_checkpoint(root, make_healthy_rows(20), incomplete_files, scanner.now - 300)

    assert_selection(scanner.scan_run(), kinds=["bad_checkpoint"], step=100)


def test_fewer_larger_shards_are_complete(root, scanner):
    files = make_deepspeed_files(2, step=200)
    files |= {path: make_archive("state" * 4) for path in files if path.endswith(".pt")}
    write_full_checkpoint(root, make_healthy_rows(10), make_deepspeed_files(4), scanner.now - 600)
    write_full_checkpoint(root, make_healthy_rows(20), files, scanner.now - 300)

    assert_selection(scanner.scan_run(), kinds=[], step=200)


def test_staged_shards_are_missing(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(10), make_deepspeed_files(1), scanner.now - 300)
    write_files(root / "tmp-checkpoint-100", make_deepspeed_files(2))

    assert_selection(scanner.scan_run(), kinds=["bad_checkpoint"], step=None)


def test_earlier_fold_without_state_is_ignored(root, scanner):
    write_files(root / "checkpoint-100", make_megatron_files(), scanner.now - 3600)
    lines = [make_begin_line(0), *make_callback_lines(make_healthy_rows(20))]
    append_lines(root / CALLBACK_LOG, lines)

    assert scanner.scan_run().last_good_checkpoint is None


@pytest.mark.parametrize("checkpoint_rows", [15, 20])
@pytest.mark.parametrize(
    ("contents", "error_count"), [(TRUNCATED_FILES, 1), (make_sharded_files(), 0)]
)
def test_final_model_corruption_is_reported(root, scanner, checkpoint_rows, contents, error_count):
    write_full_checkpoint(root, make_healthy_rows(checkpoint_rows), mtime=scanner.now - 600)
    state_json = make_state_json(make_healthy_rows(20), max_steps=200)
    write_files(root, contents | {STATE_FILE: state_json}, scanner.now - 120)

    run = scanner.scan_run()

    assert ["final model" in finding.message for finding in run.findings] == [True] * error_count
    assert run.last_good_checkpoint.step == checkpoint_rows * 10


def test_listed_sibling_is_validated_on_demand(root, scanner):
    write_full_checkpoint(root, make_healthy_rows(10), {})
    write_full_checkpoint(root, make_nan_rows(10, 10), {})

    assert_selection(scanner.scan_run(), kinds=["nonfinite"], step=100)
