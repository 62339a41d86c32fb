"""A loss increase that sibling runs share."""

import pytest

from tests.support.detection import add_noise
from tests.support.files import make_decreasing_losses, make_rows, write_checkpoint
from watcher.config import ScanOptions
from watcher.scheduling.registry import RunRegistry


def write_run(output_directory, seed, stable_count=60, final_loss=2.5):
    losses = make_decreasing_losses(stable_count, seed) + add_noise([final_loss] * 20)
    write_checkpoint(output_directory, make_rows(losses))


def read_kinds(root):
    runs = RunRegistry([root], ScanOptions()).read_once().runs
    return [finding.kind for run in runs for finding in run.findings]


def test_shared_increase_is_data_switch(tmp_path):
    write_run(tmp_path / "a", seed=0)
    write_run(tmp_path / "b", seed=1)

    assert read_kinds(tmp_path) == ["data_switch"] * 2


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("copy", {"seed": 0}),
        ("other-step", {"seed": 1, "stable_count": 80}),
        ("exploded", {"seed": 1, "final_loss": 50}),
        ("other/parent", {"seed": 1}),
    ],
)
def test_other_increases_stay_critical(tmp_path, name, arguments):
    write_run(tmp_path / "a", seed=0)
    write_run(tmp_path / name, **arguments)

    assert read_kinds(tmp_path) == ["divergence"] * 2


def test_replaced_snapshots_keep_their_identity(tmp_path):
    write_run(tmp_path / "a", seed=0)
    write_run(tmp_path / "b", seed=1)
    registry = RunRegistry([tmp_path], ScanOptions())

    assert registry.read_once().runs == registry.get_snapshot().runs
