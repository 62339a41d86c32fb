"""Constant reward functions under the keys of each trainer."""

import pytest

from tests.support.detection import (
    get_onsets,
    make_increasing_rewards,
    make_policy_rows,
    make_step_change,
)
from watcher.detection import evaluate_rules
from watcher.history import History, StateMetadata
from watcher.thresholds import Thresholds


def make_failing_judge_rows(std_suffix):
    columns = {
        "rewards/judge/mean": make_step_change(0.5, 0),
        f"rewards/judge/{std_suffix}": make_step_change(0.3, 0),
    }
    return make_policy_rows(make_increasing_rewards(60), **columns)


@pytest.mark.parametrize("std_suffix", ["std", "group_std"])
def test_constant_reward_function(std_suffix):
    assert get_onsets(make_failing_judge_rows(std_suffix)) == {"frozen": 205}


def test_sdpo_reward_function_without_value():
    columns = {"self_distillation/rewards/judge": make_step_change(0.5, None)}

    assert get_onsets(make_policy_rows(make_increasing_rewards(60), **columns)) == {"frozen": 205}


def test_baseline_of_one_row():
    rows = make_policy_rows([0.5] * 2 + [0] * 20, reward_std=[0.3] * 2 + [0] * 20)
    history = History().with_rows(rows)

    result = evaluate_rules(history, StateMetadata(history.last_step), Thresholds(baseline_rows=1))

    assert result.critical_finding is not None
