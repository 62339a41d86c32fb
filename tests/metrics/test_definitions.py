"""The names, labels and values of the metrics."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.checkpoints import write_full_checkpoint
from tests.support.daemon import REPOSITORY_ROOT, require_executable, run_checked
from tests.support.files import (
    NAN,
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.notifications import DAY
from tests.support.reporting import write_job
from tests.support.scanner import ScanHarness
from watcher.config import MAX_KEY_COUNT
from watcher.metrics.definitions import (
    NOTIFICATIONS_METRIC,
    RUN_METRICS,
    SNAPSHOT_METRICS,
    WEB_METRIC,
)

GOLDEN_PATH = Path(__file__).parents[1] / "golden/scrape.txt"
GOLDEN_TIME = 1_700_000_000


@pytest.fixture
def scrape_text(root):
    """A scrape of one healthy run, one with a critical finding, and one that is unreadable."""
    eval_row = {"step": 400, "eval_loss": 1.25, "eval_wer": 12, "eval_f1": {"a b": "0.5"}}
    rows = [*make_healthy_rows(40), eval_row, {"step": 400, "rewards/chosen": NAN, "note": "hi"}]
    metadata = {"best_metric": 12, "best_model_checkpoint": "out/checkpoint-400", "epoch": 0.4}
    write_checkpoint(root / 'good "one"', rows[:20], mtime=GOLDEN_TIME - 110, max_steps=1000)
    write_checkpoint(root / 'good "one"', rows, mtime=GOLDEN_TIME - 10, max_steps=1000, **metadata)
    write_checkpoint(root / "team/broken", make_nan_rows(20, 0), mtime=GOLDEN_TIME - 900)
    write_checkpoint(root / "team/broken", make_nan_rows(20, 10), mtime=GOLDEN_TIME - 600)
    lfs_pointer = "version https://git-lfs.github.com/spec/v1\n"
    write_file(root / "pointer" / STATE_FILE, lfs_pointer, mtime=GOLDEN_TIME - 60)
    return ScanHarness(root, now=GOLDEN_TIME).scrape_text()


def test_scrape_matches_golden_file(scrape_text, root):
    """Set UPDATE_GOLDEN=1 to rewrite the file."""
    text = scrape_text.replace(str(root), "/runs").replace(f'owner="{root.owner()}"', 'owner="kim"')
    text = re.sub(r"(?m)^(# \w+ )?process_.*\n", "", text)
    text = re.sub(r"(?m)^((trainer_disk_free|watcher_scan_duration)_.*) \S+$", r"\1 1.0", text)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN_PATH.write_text(text)

    assert text == GOLDEN_PATH.read_text()


@pytest.mark.integration
def test_scrape_passes_promtool(scrape_text):
    run_checked(require_executable("promtool"), "check", "metrics", input=scrape_text)


def test_docs_list_every_metric():
    expected_lines = [
        f"| `{definition.name}` | {', '.join(definition.labels)} | {definition.help} |"
        for definition in [*RUN_METRICS, *SNAPSHOT_METRICS, NOTIFICATIONS_METRIC, WEB_METRIC]
    ]

    text = (REPOSITORY_ROOT / "docs/metrics.md").read_text()

    assert re.findall(r"(?m)^\| `(?:trainer|watcher)_.*", text) == expected_lines


def test_unlogged_keys_are_absent(root, scanner):
    write_file(root / STATE_FILE, make_state_json([], epoch=None))

    names = {sample.name for sample in scanner.scrape_metrics().samples}

    assert "trainer_global_step" in names
    for key in ("loss", "epoch", "best_metric", "grad_norm"):
        assert f"trainer_{key}" not in names


def test_key_cardinality_is_limited(root, scanner):
    rows = [{"step": step, f"sample/{step}": 1.0} for step in range(5 * MAX_KEY_COUNT)]
    write_checkpoint(root, [*rows, {"step": 9999, "loss": 1, "learning_rate": 2, "eval_loss": 3}])

    metrics = scanner.scrape_metrics()

    assert len(metrics.get_samples("trainer_train_metric")) == MAX_KEY_COUNT
    assert metrics("trainer_loss") == 1
    assert metrics("trainer_learning_rate") == 2
    assert metrics("trainer_eval_loss") == 3
    assert metrics("watcher_unreadable", reason="limit") == 1


def test_policy_run_exports_reward(root, scanner):
    write_checkpoint(
        root, [row | {"reward": 0.25, "reward_std": 0.1} for row in make_healthy_rows(3)]
    )

    metrics = scanner.scrape_metrics()

    assert metrics("trainer_reward") == 0.25
    assert metrics("trainer_family_info", family="policy") == 1


def test_only_numeric_hyperparameters_are_exported(root, scanner):
    write_job(root, {"learning_rate": 3e-6, "bf16": True, "optim": "adamw_torch"})

    samples = scanner.scrape_metrics().get_samples("trainer_hyperparameter")

    values = {sample.labels["name"]: sample.value for sample in samples}
    assert values == {"learning_rate": 3e-6, "bf16": 1}


def test_old_runs_have_no_incidents(root, scanner):
    for prefix, age_seconds in [("new", 60), ("old", 3 * DAY)]:
        mtime = scanner.now - age_seconds
        write_checkpoint(root / f"{prefix}-nan", make_nan_rows(20, 5), mtime=mtime)
        write_file(root / f"{prefix}-invalid" / STATE_FILE, "<html>", mtime=mtime)

    samples = scanner.scrape_metrics().get_samples("trainer_incident")

    types_by_run = {sample.labels["run"]: sample.labels["trouble"] for sample in samples}
    assert types_by_run == {"new-nan": "broken", "new-invalid": "unreadable"}


def test_failure_incident_names_attempt(root, scanner):
    write_job(root, {}, {"event": "end", "step": 90, "outcome": "failed", "failure": "OSError"})

    assert scanner.scrape_metrics()("trainer_incident", trouble="failed", attempt="a1") == 90


def test_incident_names_retained_checkpoint(root, tmp_path):
    scanner = ScanHarness(root, retention_directory=tmp_path / "retained")
    for nan_count in (0, 5):
        write_full_checkpoint(root / "a", make_nan_rows(20, nan_count))
        scanner.scan(90)
    shutil.rmtree(root / "a/checkpoint-200")

    metrics = scanner.scrape_metrics(90)

    retained_path = str(tmp_path / "retained/a/checkpoint-200")
    assert metrics("trainer_incident", checkpoint=retained_path, resumable="yes") == 210
    assert metrics("trainer_last_good_checkpoint_resumable") == 1
    assert metrics("trainer_kept_bytes") > 0
