"""The rules `lr_zero` and `lr_restart`."""

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    get_only_finding,
    get_onsets,
    make_ramp,
)
from tests.support.files import make_decreasing_losses, make_rows
from watcher.detection import AuxiliaryInputs

WARMUP_AND_DECAY = make_ramp(1e-5, 1e-4, 10) + make_ramp(1e-4, 0, 90)
LINEAR_DECAY = make_ramp(1e-4, 0, 100)


@pytest.mark.parametrize(("max_steps", "expected"), [(2000, {}), (4000, {"lr_zero": 1930})])
def test_zero_learning_rate_is_allowed_near_max_steps(max_steps, expected):
    rows = make_rows(make_decreasing_losses(200), learning_rate=[1e-4] * 192 + [0] * 8)

    assert get_onsets(rows, max_steps=max_steps) == expected


@pytest.mark.parametrize(
    ("rates", "resume_steps"),
    [
        (WARMUP_AND_DECAY[:50] + WARMUP_AND_DECAY[:10], ()),
        (LINEAR_DECAY[:50] + LINEAR_DECAY[:10], ()),
        (WARMUP_AND_DECAY[:50] + make_ramp(1e-6, 1e-5, 10), ()),
        (WARMUP_AND_DECAY[50:] + WARMUP_AND_DECAY[50:60], (500,)),
    ],
)
def test_schedule_restart_is_reported(rates, resume_steps):
    rows = make_rows(make_decreasing_losses(60), learning_rate=rates)

    finding = get_only_finding(rows, AuxiliaryInputs(resume_steps=resume_steps))

    assert finding.kind == "lr_restart"
    assert finding.onset_step == 510
    assert finding.indicates_schedule_restart


@pytest.mark.parametrize(
    ("rates", "resume_steps"),
    [
        pytest.param(WARMUP_AND_DECAY[50:] + WARMUP_AND_DECAY[50:60], (), id="next cycle"),
        pytest.param(WARMUP_AND_DECAY[:50] + make_ramp(8e-5, 7e-5, 10), (500,), id="more steps"),
        pytest.param(WARMUP_AND_DECAY[:60], (500,), id="restored scheduler"),
    ],
)
def test_intended_schedule_is_not_reported(rates, resume_steps):
    rows = make_rows(make_decreasing_losses(60), learning_rate=rates)

    assert get_onsets(rows, AuxiliaryInputs(resume_steps=resume_steps)) == {}


def test_first_group_at_zero_is_given_time_to_learn():
    assert get_onsets(make_rows(add_noise([2] * 30), logging_steps=1, learning_rate=0)) == {}


def test_zero_learning_rate_without_progress():
    assert get_onsets(make_rows(add_noise([2] * 60), learning_rate=0)) == {"lr_zero": 10}


def test_constant_eval_loss_proves_zero_learning_rate():
    rows = add_eval_rows(make_rows(add_noise([2] * 10), learning_rate=0), eval_loss=[2, 2])

    assert get_onsets(rows) == {"lr_zero": 10}
