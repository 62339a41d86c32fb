"""The rules `slowdown`, `bad_checkpoint` and `disk_full`."""

from dataclasses import replace

import pytest

from tests.support.detection import (
    evaluate_rows,
    get_onsets,
    make_checkpoint_inputs,
    make_timestamp_inputs,
)
from tests.support.files import make_healthy_rows, make_nan_rows, make_rows
from watcher.detection import AuxiliaryInputs

HEALTHY_ROWS = make_healthy_rows(60)


@pytest.mark.parametrize(
    ("step_durations", "interval_steps", "onset_step"),
    [
        pytest.param([2.5] * 60 + [12] * 20, 10, 600, id="live log"),
        pytest.param([2.5] * 3000 + [6] * 200, 10, pytest.approx(30_000, abs=160), id="long log"),
        pytest.param([1, 1, 1, 3, 3, 3], 500, 1500, id="checkpoint times"),
    ],
)
def test_slowdown_is_reported(step_durations, interval_steps, onset_step):
    inputs = make_timestamp_inputs(step_durations, interval_steps)

    assert get_onsets(HEALTHY_ROWS, inputs) == {"slowdown": onset_step}


@pytest.mark.parametrize(
    "step_durations",
    [
        pytest.param([2.5] * 60 + [4] * 60, id="small factor"),
        pytest.param([2.5] * 60 + [12] * 3, id="short"),
        pytest.param([2.5] * 60 + [12] * 20 + [2.5] * 3, id="recovered"),
        pytest.param([2.5] * 60 + [9000], id="queued"),
        pytest.param([2.5, 2.5, 2.5, 60] * 20, id="evaluations"),
        pytest.param([0, 0, 0, 0, 0.1] * 200, id="one-second resolution"),
    ],
)
def test_duration_variation_is_not_slowdown(step_durations):
    assert get_onsets(HEALTHY_ROWS, make_timestamp_inputs(step_durations)) == {}


def test_storage_warnings_accompany_critical_finding():
    inputs = replace(
        make_checkpoint_inputs(corruption="model.safetensors is truncated"),
        disk_shortage=(14_200_000_000, 950_000_000),
    )

    findings = evaluate_rows(make_nan_rows(60, 5), inputs).findings

    assert [finding.kind for finding in findings] == ["nonfinite", "bad_checkpoint", "disk_full"]
    _, bad_checkpoint, disk_full = findings
    assert bad_checkpoint.last_valid_step < 600
    assert (
        "checkpoint-600 cannot be loaded: model.safetensors is truncated" in bad_checkpoint.message
    )
    assert "14.2 GB, and 950 MB is free" in disk_full.message


@pytest.mark.parametrize(("step", "expected"), [(None, {}), (3, {}), (400, {"restart": 0})])
def test_restart_in_process(step, expected):
    assert get_onsets(make_rows([2.0]), AuxiliaryInputs(restarted_from_step=step)) == expected
