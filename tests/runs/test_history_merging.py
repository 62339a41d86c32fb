"""`HistoryMerger` combines the rows of live logs with those of checkpoints."""

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_decreasing_losses,
    make_healthy_rows,
    make_llama_factory_lines,
    make_nan_rows,
    make_swift_lines,
    write_checkpoint,
)
from tests.support.oracle import compute_expected_cells, get_history_cells


def get_losses(run):
    return run.history.get_series("loss").values.tolist()


def test_run_appears_before_first_checkpoint(root, scanner):
    append_lines(root / "a" / LLAMA_FACTORY_LOG, make_llama_factory_lines(make_healthy_rows(3)))

    metrics = scanner.scrape_metrics()

    assert metrics("trainer_global_step") == 30
    assert metrics("trainer_max_steps") == 100_000
    assert metrics("trainer_learning_rate", run="a") == 1e-4
    assert metrics("trainer_checkpoint_size_bytes") is None


def test_checkpoint_rows_replace_rounded_live_rows(root, scanner):
    exact_losses = make_decreasing_losses(5)
    rounded_losses = [round(loss, 8) for loss in exact_losses]
    append_lines(root / SWIFT_LOG, make_swift_lines(make_healthy_rows(5)), mtime=scanner.now - 1)
    assert get_losses(scanner.scan_run()) == rounded_losses

    write_checkpoint(root, make_healthy_rows(3), mtime=scanner.now)

    assert get_losses(scanner.scan_run()) == exact_losses[:3] + rounded_losses[3:]


def test_finding_in_live_rows_names_checkpoint(root, scanner):
    write_checkpoint(root, make_healthy_rows(20), mtime=scanner.now - 9)
    lines = [make_begin_line(0), *make_callback_lines(make_nan_rows(25, 3))]
    append_lines(root / CALLBACK_LOG, lines)

    run = scanner.scan_run()

    assert run.critical_finding.onset_step == 260
    assert run.critical_finding.checkpoint.step == 200
    assert run.last_good_checkpoint.step == 200


def test_resume_before_onset_clears_finding(root, scanner):
    nan_rows = make_nan_rows(25, 15)
    append_lines(root / LLAMA_FACTORY_LOG, make_llama_factory_lines(nan_rows))
    write_checkpoint(root, nan_rows[:20], mtime=scanner.now - 9)
    write_checkpoint(root, nan_rows, mtime=scanner.now - 8)
    assert scanner.scan_run().critical_finding

    resumed_rows = make_healthy_rows(21, seed=1)[20:]
    append_lines(root / LLAMA_FACTORY_LOG, make_llama_factory_lines(resumed_rows))

    run = scanner.scan_run()
    assert run.critical_finding is None
    assert run.metadata.global_step == 210
    assert run.last_good_checkpoint.step == 200


def test_deterministic_resume_revalidates_passed_checkpoints(root, scanner):
    nan_rows = make_nan_rows(25, 5)
    for row_count in (10, 20, 30):
        write_checkpoint(root, nan_rows[:row_count], mtime=scanner.now - 99 + row_count)
    for step, rows in [(0, nan_rows), (100, make_healthy_rows(21)[10:])]:
        append_lines(root / CALLBACK_LOG, [make_begin_line(step), *make_callback_lines(rows)])

    run = scanner.scan_run()

    assert get_losses(run) == make_decreasing_losses(21)
    assert run.last_good_checkpoint.step == 200


def test_new_log_ignores_old_checkpoint(root, scanner):
    write_checkpoint(root, make_healthy_rows(3), mtime=scanner.now - 900)
    append_lines(root / LLAMA_FACTORY_LOG, make_llama_factory_lines(make_healthy_rows(5, seed=1)))

    run = scanner.scan_run()

    assert get_losses(run) == make_decreasing_losses(5, seed=1)
    assert run.last_good_checkpoint is None


def test_new_checkpoint_ignores_conflicting_log(root, scanner):
    old_lines = make_llama_factory_lines(make_healthy_rows(9))
    append_lines(root / LLAMA_FACTORY_LOG, old_lines, mtime=scanner.now - 900)
    new_rows = make_healthy_rows(3, seed=1)
    write_checkpoint(root, new_rows)

    assert get_history_cells(scanner.scan_run().history) == compute_expected_cells(new_rows)


def test_summary_after_last_checkpoint_is_added_once(root, scanner):
    saved_rows = [*make_healthy_rows(3), {"step": 30, "eval_loss": 1.0, "eval_runtime": 2.0}]
    logged_rows = [*saved_rows, {"step": 30, "train_loss": 1.0, "train_runtime": 9.0}]
    write_checkpoint(root, saved_rows, mtime=scanner.now - 1)
    append_lines(root / CALLBACK_LOG, [make_begin_line(0), *make_callback_lines(logged_rows)])

    run = scanner.scan_run()

    assert get_history_cells(run.history) == compute_expected_cells(logged_rows)
    assert run.timing.state == "stopped"


def test_less_precise_log_supplies_only_later_rows(root, scanner):
    rows = make_healthy_rows(5)
    llama_factory_lines = make_llama_factory_lines(rows)
    append_lines(root / CALLBACK_LOG, make_callback_lines(rows[:3]), mtime=scanner.now - 900)
    append_lines(root / LLAMA_FACTORY_LOG, llama_factory_lines[:3], mtime=scanner.now - 899)
    assert "grad_norm" in scanner.scan_run().history.keys

    append_lines(root / LLAMA_FACTORY_LOG, llama_factory_lines[3:], mtime=scanner.now)

    assert scanner.scan_run().metadata.global_step == 50


@pytest.mark.parametrize("link_name", ["last-checkpoint", "last", "best"])
def test_swift_checkpoint_links_are_ignored(root, scanner, link_name):
    write_checkpoint(root / "v0", make_healthy_rows(3))
    (root / "v0" / link_name).symlink_to(root / "v0/checkpoint-30")

    assert scanner.scan_run_names() == ["v0"]
    assert not scanner.scan().errors
