"""Which checkpoints `--keep-good` retains for a job with `save_total_limit=1`."""

import os
import shutil
import subprocess
from unittest import mock

import pytest

from tests.support.checkpoints import (
    MODEL_FILE,
    make_archive,
    make_fsdp_files,
    make_sharded_files,
    make_trainer_files,
    make_weights,
    truncate_entry,
    validate_directory,
    write_files,
    write_full_checkpoint,
)
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
)
from tests.support.scanner import ScanHarness
from watcher.checkpoints.inventory import measure_orphaned_bytes
from watcher.config import Config, CustomRule
from watcher.incidents.messages import format_finding
from watcher.storage.local import LocalStorage

NAN_FILES = make_trainer_files(NAN)


def test_retains_two_latest_checkpoints(job):
    for row_count in (10, 20, 30):
        run = job.save_checkpoint(
            make_healthy_rows(row_count), make_fsdp_files() | make_trainer_files()
        )

    assert job.retained_steps == [200, 300]
    assert run.last_good_checkpoint.path == str(job.get_original_path(300))
    assert (job.get_copy_path(300) / "optimizer_0/.metadata").stat().st_nlink == 2
    links = [path for path in job.retention_directory.glob("*/*/*/**/*") if path.is_file()]
    assert run.retained_bytes == sum(path.stat().st_size for path in links)


def test_copy_survives_rotation_and_restart(job):
    for row_count in (10, 20, 30):
        job.save_checkpoint(make_healthy_rows(row_count))
    for nan_count in (5, 15, 25):
        run = job.save_checkpoint(make_nan_rows(35, nan_count), NAN_FILES)

    assert job.retained_steps == [200, 300]
    checkpoint = run.last_good_checkpoint
    assert checkpoint.path == str(job.get_copy_path(300))
    assert checkpoint.step == 300
    assert checkpoint.is_resumable
    assert checkpoint.is_retained
    assert checkpoint.path in format_finding(run.critical_finding)

    job.restart_scanner()
    assert job.scanner.scan_run().findings == run.findings


def test_rotation_during_scan_keeps_copy(job):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))
    write_full_checkpoint(
        job.output_directory, make_nan_rows(25, 5), NAN_FILES, job.scanner.now + 10
    )

    state_file = job.get_original_path(200) / STATE_FILE
    (run,) = job.scanner.scan_with_concurrent_change(state_file.unlink).runs

    assert job.retained_steps == [100, 200]
    assert run.last_good_checkpoint.path == str(job.get_copy_path(200))


@pytest.mark.parametrize("rows_per_checkpoint", [1, 2, 5])
@pytest.mark.parametrize(
    "anomalous_rows",
    [
        make_rows([9.0] * 30, first_row_number=41),
        make_rows([1.2] * 30, first_row_number=41, learning_rate=0.0),
    ],
    ids=["divergence", "lr_zero"],
)
def test_delayed_finding_has_earlier_checkpoint(job, anomalous_rows, rows_per_checkpoint):
    rows = make_healthy_rows(40) + anomalous_rows
    for row_count in range(30, 71, rows_per_checkpoint):
        run = job.save_checkpoint(rows[:row_count])
        assert len(job.retained_steps) <= 2

    step = run.critical_finding.checkpoint.step
    assert 350 <= step <= 400
    assert step == max(job.retained_steps)


def test_retention_advances_after_transient_spike(job):
    losses = make_decreasing_losses(80)
    losses[40:43] = [9.0] * 3
    for row_count in range(39, 81):
        job.save_checkpoint(make_rows(losses[:row_count]))

    fallback_step, latest_step = job.retained_steps
    assert fallback_step >= 750
    assert latest_step == 800


def test_corrupt_checkpoint_evicts_no_copy(job):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))
    corrupt_files = truncate_entry(make_trainer_files(), "optimizer.pt")
    for row_count in (30, 40):
        run = job.save_checkpoint(make_healthy_rows(row_count), corrupt_files, max_steps=400)

    assert job.retained_steps == [100, 200]
    assert run.last_good_checkpoint.path == str(job.get_copy_path(200))


def test_successful_run_releases_copies(job):
    for row_count in (10, 20, 30):
        run = job.save_checkpoint(make_healthy_rows(row_count), max_steps=300)

    assert run.retained_bytes == 0
    assert list(job.retention_directory.glob("team/*")) == []


def test_release_waits_for_final_checkpoint(job):
    job.save_checkpoint(make_healthy_rows(15), max_steps=200)
    lines = [make_begin_line(0) | {"max_steps": 200}, *make_callback_lines(make_healthy_rows(20))]
    append_lines(job.output_directory / CALLBACK_LOG, lines, job.scanner.now + 5)
    assert job.scanner.scan_run(advance_seconds=5).timing.state == "finished"

    run = job.save_checkpoint(make_healthy_rows(20), NAN_FILES, max_steps=200)

    assert run.critical_finding.checkpoint.path == str(job.get_copy_path(150))


@pytest.mark.parametrize("is_daemon_running", [True, False])
def test_rewritten_copy_is_not_selected(job, is_daemon_running):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))
    # The job rewrites the same step, and is killed before it writes the state file.
    (job.get_original_path(200) / MODEL_FILE).unlink()
    write_files(job.get_original_path(200), NAN_FILES, job.scanner.now + 5)
    if is_daemon_running:
        job.scanner.scan(advance_seconds=5)
        assert job.retained_steps == [100]
    else:
        job.restart_scanner()

    run = job.save_checkpoint(make_nan_rows(20, 10), NAN_FILES)

    assert run.critical_finding.checkpoint.step == 100


def test_copy_is_not_selected_during_rewrite(job):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))

    (job.get_original_path(200) / MODEL_FILE).unlink()
    write_files(job.get_original_path(200), {MODEL_FILE: make_weights()[:-1]})

    assert job.scanner.scan_run(advance_seconds=5).last_good_checkpoint.step == 100


@pytest.mark.parametrize("is_daemon_running", [True, False])
@pytest.mark.parametrize("first_deleted_name", ["optimizer.pt", "config.json", STATE_FILE])
def test_partially_deleted_original_preserves_copies(job, is_daemon_running, first_deleted_name):
    contents, scanner = make_sharded_files(), job.scanner
    job.save_checkpoint(make_healthy_rows(10), contents)
    write_full_checkpoint(job.output_directory, make_healthy_rows(20), contents, scanner.now + 1)
    if is_daemon_running:
        scanner.scan(advance_seconds=5)
    write_full_checkpoint(job.output_directory, make_healthy_rows(30), contents, scanner.now + 2)
    fallback_step = 200 if is_daemon_running else 100

    paths = job.get_original_path(200).iterdir()
    for path in sorted(paths, key=lambda path: path.name != first_deleted_name):
        path.unlink()
        scanner.scan(advance_seconds=5)
        assert job.retained_steps == [fallback_step, 300]
        assert set(os.listdir(job.get_copy_path(fallback_step))) == {*contents, STATE_FILE}


def test_evaluation_reports_do_not_invalidate_copy(job):
    reports = {"eval.log": "", "eval_results.json": "{}"}
    job.save_checkpoint(make_healthy_rows(10), make_trainer_files() | reports)
    write_files(job.get_original_path(100), dict.fromkeys(reports, "[1]"))

    run = job.save_checkpoint(make_nan_rows(10, 10), NAN_FILES)

    assert run.last_good_checkpoint.step == 100


def test_renamed_run_selects_existing_copy(job):
    job.save_checkpoint(make_healthy_rows(10))
    job.save_checkpoint(make_nan_rows(10, 10), NAN_FILES)

    new_path = job.output_directory.rename(job.root / "renamed")

    read_only_scanner = ScanHarness(
        new_path, retention_directory=job.retention_directory, is_retention_writable=False
    )
    for run in (job.scanner.scan_run(10), job.scanner.scan_run(100), read_only_scanner.scan_run()):
        assert run.name == "renamed"
        assert run.last_good_checkpoint.path == str(job.get_copy_path(100))


def scan_read_only(job):
    return ScanHarness(
        job.root, retention_directory=job.retention_directory, is_retention_writable=False
    ).scan_run()


def test_read_only_scan_writes_nothing(job):
    write_full_checkpoint(job.output_directory, make_healthy_rows(5))

    scan_read_only(job)

    assert not job.retention_directory.exists()


def test_read_only_scan_selects_copy(job):
    job.save_checkpoint(make_healthy_rows(10))
    job.save_checkpoint(make_nan_rows(10, 10), NAN_FILES)

    assert scan_read_only(job).last_good_checkpoint.path == str(job.get_copy_path(100))


def test_rewritten_step_is_linked_again(job):
    job.save_checkpoint(make_healthy_rows(10))
    (job.get_original_path(100) / MODEL_FILE).unlink()

    job.save_checkpoint(make_healthy_rows(10), make_trainer_files(0.25))
    write_files(job.get_original_path(100), {"rng_state_1.pth": make_archive()})
    job.scanner.scan(advance_seconds=5)

    assert (job.get_copy_path(100) / MODEL_FILE).read_bytes() == make_weights(0.25)
    assert (job.get_copy_path(100) / "rng_state_1.pth").exists()


def test_user_edited_copy_is_not_deleted(job):
    job.save_checkpoint(make_healthy_rows(10))
    job.save_checkpoint(make_nan_rows(10, 10), NAN_FILES)

    (job.get_copy_path(100) / "scheduler.pt").write_bytes(make_archive("edited"))

    assert job.scanner.scan_run(advance_seconds=100).last_good_checkpoint is None
    assert validate_directory(job.get_copy_path(100)).is_resumable


def test_previous_attempt_copies_are_ignored_and_stay(job):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))

    job.scanner.now += 3600
    run = job.save_checkpoint(make_nan_rows(25, 5, seed=1), NAN_FILES)
    assert run.last_good_checkpoint is None

    job.scanner.now += 3600
    job.save_checkpoint(make_healthy_rows(3, seed=2))
    assert job.retained_steps == [30, 100, 200]
    job.save_checkpoint(make_healthy_rows(6, seed=2))
    assert job.retained_steps == [30, 60, 100, 200]


def test_short_job_releases_no_earlier_copy(job):
    job.save_checkpoint(make_healthy_rows(10))
    job.save_checkpoint(make_nan_rows(10, 10), NAN_FILES)
    job.scanner.now += 3600

    job.save_checkpoint(make_healthy_rows(1, seed=1), max_steps=10)

    assert job.retained_steps == [100]


def test_two_attempts_retain_same_step(job):
    for seed in (0, 1):
        job.scanner.now += 3600
        job.save_checkpoint(make_healthy_rows(10, seed), make_trainer_files(seed))
        run = job.save_checkpoint(make_nan_rows(10, 10, seed), NAN_FILES)

    assert run.last_good_checkpoint.path == str(job.get_copy_path("100~2"))
    assert (job.get_copy_path(100) / MODEL_FILE).read_bytes() == make_weights(0)


def test_explosion_in_last_row_releases_nothing(job):
    losses = make_decreasing_losses(40)
    job.save_checkpoint(make_rows(losses[:30]), max_steps=410)

    job.save_checkpoint(make_rows([*losses, 50.0]), max_steps=410)

    assert 300 in job.retained_steps


@pytest.mark.parametrize(
    ("eval_losses", "expected"),
    [
        ([2, NAN], [100, 200]),
        ([2, 19], [100, 200]),
        ([2, 19, 19], [100, 200]),  # An evaluation after training repeats the step.
        ([2, 2.5], []),
        ([NAN, NAN], []),
    ],
)
def test_explosion_in_last_evaluation_releases_nothing(job, eval_losses, expected):
    first_loss, *last_losses = eval_losses
    train_rows = make_healthy_rows(20)
    rows = [*train_rows[:10], {"step": 100, "eval_loss": first_loss}]
    job.save_checkpoint(rows, max_steps=200)

    rows += [*train_rows[10:], *({"step": 200, "eval_loss": loss} for loss in last_losses)]
    job.save_checkpoint(rows, max_steps=200)

    assert job.retained_steps == expected


@pytest.mark.parametrize(("free_fraction", "expected"), [(1.1, [300, 410]), (0.9, [410])])
def test_fallback_before_explosion_stays_while_checkpoint_fits(job, free_fraction, expected):
    losses = make_decreasing_losses(40)
    contents = make_trainer_files() | {"large": bytes(1 << 20)}
    job.save_checkpoint(make_rows(losses[:30]), contents)

    with mock.patch.object(LocalStorage, "get_free_bytes", return_value=free_fraction * (1 << 20)):
        job.save_checkpoint(make_rows([*losses, 50.0]), contents)

    assert job.retained_steps == expected


def test_custom_rule_has_checkpoint_before_its_streak(job):
    rule = CustomRule("high_wer", "eval_wer > 30", min_rows=4, severity="critical")
    job.restart_scanner(config=Config(custom_rules=(rule,)))
    train_rows, rows = make_healthy_rows(60), []
    for index, error_rate in enumerate([25, 20, 40, 40, 40, 40]):
        rows += train_rows[index * 10 : (index + 1) * 10]
        rows.append({"step": rows[-1]["step"], "eval_wer": error_rate})
        run = job.save_checkpoint(rows)

    assert run.critical_finding.checkpoint.path == str(job.get_copy_path(200))


def test_early_stop_releases_copies(job):
    job.save_checkpoint(make_healthy_rows(10))
    control = {"TrainerControl": {"args": {"should_training_stop": True}}}

    job.save_checkpoint(make_healthy_rows(20), stateful_callbacks=control)

    assert job.retained_steps == []


@pytest.mark.parametrize(("contents", "expected"), [(None, [200]), (NAN_FILES, [100])])
def test_full_disk_leaves_only_last_good_copy(job, contents, expected):
    job.save_checkpoint(make_healthy_rows(10))

    with mock.patch.object(LocalStorage, "get_free_bytes", return_value=100):
        job.save_checkpoint(make_healthy_rows(20), contents)

    assert job.retained_steps == expected


def test_deleted_run_copies_are_measured(job):
    run = job.save_checkpoint(make_healthy_rows(10))
    assert measure_orphaned_bytes(job.retention_directory) == {}

    shutil.rmtree(job.output_directory)

    assert list(measure_orphaned_bytes(job.retention_directory).values()) == [run.retained_bytes]


@pytest.mark.parametrize(("has_next_begun", "expected"), [(False, []), (True, [100])])
def test_link_waits_for_tar_until_next_checkpoint(job, has_next_begun, expected):
    contents = make_trainer_files() | {"large": bytes(1 << 20)}
    path = write_full_checkpoint(job.output_directory, make_healthy_rows(10), contents)
    if has_next_begun:
        job.get_original_path(200).mkdir()

    with subprocess.Popen(["tar", "-c", "large"], cwd=path, stdout=subprocess.PIPE) as tar:
        tar.stdout.read(1)  # It now blocks on the pipe, with the file open.
        job.scanner.scan()
        assert job.retained_steps == expected
        tar.stdout.read()
    job.scanner.scan(advance_seconds=2)

    assert tar.returncode == 0 or has_next_begun
    assert job.retained_steps == [100]
