"""The rules of the kind `no_learning`."""

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    get_onsets,
    make_policy_rows,
    make_ramp,
)
from tests.support.files import make_decreasing_losses, make_rows

FLAT_LOSSES = add_noise([2] * 100, 0.1)
NON_MATCHING_RUNS = {
    "too few rows": make_rows(FLAT_LOSSES[:10]),
    "loss was once lower": make_rows(make_decreasing_losses(34) + [6.0] * 6),
    "still in warm-up": make_rows(
        FLAT_LOSSES, learning_rate=[index * 1e-6 for index in range(100)]
    ),
    "eval loss decreases": add_eval_rows(make_rows(FLAT_LOSSES), eval_loss=[2.0, 1.9, 1.8, 1.7]),
    "slow decrease": make_rows(add_noise(make_ramp(2, 1.95, 100), 0.005)),
}


def test_flat_loss_is_reported():
    assert get_onsets(make_rows(FLAT_LOSSES)) == {"no_learning": 10}


@pytest.mark.parametrize("name", NON_MATCHING_RUNS)
def test_inconclusive_loss_is_not_reported(name):
    assert get_onsets(NON_MATCHING_RUNS[name]) == {}


def test_flat_reward_is_reported():
    assert get_onsets(make_policy_rows(add_noise([0.5] * 120))) == {"no_learning": 5}


def test_majority_class_scores_are_reported():
    rows = add_eval_rows(
        make_rows(add_noise([1.1, 0.9, 0.7] + [0.62] * 77, 0.01)),
        eval_accuracy=[0.69] * 4,
        eval_f1=[0.0] * 4,
        eval_loss=[0.62] * 4,
    )

    assert get_onsets(rows) == {"no_learning": 200}


def test_saturated_task_is_reported_after_delay():
    rows = make_policy_rows(
        make_ramp(0, 1, 20) + [1.0] * 30,
        reward_std=make_ramp(0.4, 0.01, 20) + [0.0] * 30,
        zero_std_fraction=make_ramp(0, 0.85, 20) + [1.0] * 30,
        grad_norm=[1.0] * 20 + [0.0] * 30,
    )

    assert get_onsets(rows[:35]) == {}
    assert get_onsets(rows) == {"no_learning": 105}


def test_very_short_run_is_not_judged():
    assert get_onsets(make_rows(add_noise([2] * 40), logging_steps=1), max_steps=40) == {}
