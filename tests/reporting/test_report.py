"""The content of the text report."""

import shutil
import time

import pytest

from tests.support.checkpoints import make_trainer_files, write_full_checkpoint
from tests.support.cli import invoke_cli
from tests.support.daemon import EXECUTABLE_PATH, run_process
from tests.support.files import (
    NAN,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
)
from tests.support.notifications import HOUR
from tests.support.reporting import read_terminal, write_job
from tests.support.scanner import ScanHarness


def test_ambiguous_names_show_paths(root):
    for parent in "xy":
        write_checkpoint(root / parent / "bert", make_healthy_rows(3))

    output = invoke_cli("check", root / "x", root / "y").stdout

    assert f"{root}/x/bert" in output
    assert f"{root}/y/bert" in output


def test_skipped_custom_rule_is_listed_once(root, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("[[rules]]\nname = 'mine'\nwhen = 'los > 1'")
    for name in "ab":
        write_checkpoint(root / name, make_healthy_rows(3))

    output = run_process(EXECUTABLE_PATH, "check", root, "--config", config_path).stdout

    assert "2 runs: The rule mine is skipped: it needs los" in output


def test_stall_details(root):
    write_checkpoint(root / "a", make_healthy_rows(9), mtime=time.time() - 12 * HOUR)

    output = invoke_cli("check", root).stdout

    assert "12 h ago" in output
    assert "no progress" in output
    assert f"Resume from {root}/a/checkpoint-90" in output
    assert "1 stalled" in output


def test_failure_details(root):
    failure = "OutOfMemoryError: \x1b[2J"
    write_job(root / "a", {}, {"event": "end", "step": 93, "outcome": "failed", "failure": failure})

    output = invoke_cli("check", root).stdout

    assert r"OutOfMemoryError: \x1b" in output
    assert "host node7" in output
    assert f"Resume from {root}/a/checkpoint-90" in output
    assert "1 failed" in output


@pytest.mark.parametrize(("max_steps", "expected"), [(210, " overdue"), (20_000, " in 5 h")])
def test_finish_time_column(root, max_steps, expected):
    for row_count, age_seconds in [(10, 200), (20, 100)]:
        mtime = time.time() - age_seconds
        write_checkpoint(root / "a", make_healthy_rows(row_count), mtime=mtime, max_steps=max_steps)

    assert invoke_cli("check", root).stdout.splitlines()[2].endswith(expected)


def test_primary_metric_follows_training_type(root):
    preference_keys = {"rewards/margins": 1.5, "rewards/accuracies": 0.875}
    write_checkpoint(root / "dpo", make_rows(make_decreasing_losses(3), **preference_keys))
    write_checkpoint(root / "grpo", make_rows([0.0] * 3, reward=[0.25, 1.0, 0.5]))

    output = invoke_cli("check", root).stdout

    assert "reward 0.5  ▁█▃" in output
    assert "margins 1.5, accuracies 0.875  ▁▁▁" in output


def test_best_eval_loss_ignores_tracked_metric(root):
    rows = make_rows([3, 2, 1], eval_loss=[2.5, 1.25, 1.5], eval_accuracy=[0.5, 0.6, 0.75])
    write_checkpoint(root / "a", rows, best_metric=0.75)

    assert "1.25  accuracy 0.75" in invoke_cli("check", root).stdout


def test_resume_names_retained_checkpoint(root, tmp_path):
    scanner = ScanHarness(root, retention_directory=tmp_path / "retained")
    original_path = write_full_checkpoint(root / "a", make_healthy_rows(20), mtime=scanner.now - 60)
    scanner.scan()
    write_full_checkpoint(root / "a", make_nan_rows(20, 5), make_trainer_files(NAN))
    shutil.rmtree(original_path)

    output = invoke_cli("check", root, "--keep-good", tmp_path / "retained").stdout

    assert f"Resume from {tmp_path}/retained/a/checkpoint-200" in output


def test_progress_bar_requires_terminal(root):
    for index in range(100):
        write_checkpoint(root / str(index), make_healthy_rows(2))

    assert run_process(EXECUTABLE_PATH, "check", root, "--json").stderr == ""
    assert b"Reading runs" in read_terminal("stderr", root, "--json")
