"""All built-in rules together, on synthetic runs that are anomalous or hard to classify."""

import math
import random

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_only_finding,
    get_onsets,
    make_cosine_restarts,
    make_increasing_rewards,
    make_policy_rows,
    make_ramp,
    make_reward_function_columns,
    make_step_change,
)
from tests.support.files import (
    NAN,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
)

LOSSES = make_decreasing_losses(60)
REWARDS = make_increasing_rewards(40)
FLAT_REWARDS = add_noise([0.5] * 60)
CONVERGING_LOSSES = [round(0.6**index, 4) for index in range(60)]


def add_exponential_noise(values):
    rng = random.Random(1)
    return [value * rng.expovariate(1) for value in values]


# In each run, the anomaly begins at step 610.
LOSS_ANOMALIES = {
    "nan logged as 0": (make_nan_rows(60, 5), "nonfinite", 600),
    "nan loss": (make_rows(LOSSES + [NAN] * 5, grad_norm=None), "nonfinite", 600),
    "infinite loss": (make_rows(LOSSES + [math.inf] * 5), "nonfinite", 600),
    "nan gradients": (
        make_rows(make_decreasing_losses(70), grad_norm=[1.0] * 60 + [NAN] * 10),
        "nonfinite",
        600,
    ),
    # Without a gradient norm, the NaN can have begun within the row before the first 0.
    "zero loss without gradients": (
        make_rows(LOSSES + [0.0] * 5, grad_norm=None),
        "zero_loss",
        591,
    ),
    "masked labels": (
        make_rows(LOSSES + [0.0] * 5, grad_norm=[1.0] * 60 + [0.0] * 5),
        "zero_loss",
        600,
    ),
    "explosion": (make_rows(LOSSES + [3.0 * 1.5**index for index in range(12)]), "divergence", 600),
    "sustained increase": (make_rows(LOSSES + [2.2] * 12, grad_norm=None), "divergence", 600),
    "oscillation": (make_rows(LOSSES + [30.0, 9.0, 0.9] * 5), "divergence", 600),
    "explosion, then nan": (make_rows([*LOSSES, 9, 80, 700] + [NAN] * 5), "nonfinite", 600),
    "zero learning rate": (
        make_rows(make_decreasing_losses(70), learning_rate=[1e-4] * 60 + [0] * 10),
        "lr_zero",
        600,
    ),
}

FROZEN_RUNS = {
    "zero gradient from the start": (make_rows(add_noise([2] * 20), grad_norm=0.0), 10),
    "gradient becomes zero": (
        make_rows(
            make_decreasing_losses(40) + add_noise([1.2] * 20), grad_norm=make_step_change(1.0, 0.0)
        ),
        410,
    ),
    "dpo loss at ln 2": (
        make_rows([math.log(2)] * 12, grad_norm=1e-7, **{"rewards/margins": 0.0}),
        10,
    ),
    "constant eval loss": (
        add_eval_rows(make_rows(add_noise([2] * 15), grad_norm=None), eval_loss=[2.01] * 3),
        50,
    ),
    "zero policy gradient": (
        make_policy_rows(FLAT_REWARDS, grad_norm=make_step_change(1.0, 0.0)),
        205,
    ),
    "zero policy gradient in an older log": (
        make_policy_rows(FLAT_REWARDS, zero_std_fraction=None, grad_norm=0.0),
        5,
    ),
    "zero policy gradient in single-step rows": (
        make_policy_rows(
            [0, 0.1] * 10,
            logging_steps=1,
            reward_std=[0, 0.2] * 10,
            zero_std_fraction=None,
            grad_norm=0.0,
        ),
        1,
    ),
    "reward becomes null": (make_policy_rows(REWARDS + [None] * 6), 205),
    "reward is always null": (make_policy_rows([None] * 6), 5),
    "one function becomes null": (
        make_policy_rows(
            FLAT_REWARDS, **make_reward_function_columns(make_step_change(0.3, None), 0.1)
        ),
        205,
    ),
    "one function becomes nan": (
        make_policy_rows(
            FLAT_REWARDS, **make_reward_function_columns(make_step_change(0.3, NAN), 0.1)
        ),
        205,
    ),
    "one function becomes constant": (
        make_policy_rows(
            FLAT_REWARDS,
            **make_reward_function_columns(make_step_change(0.3, 0.0), make_step_change(0.1, 0.0)),
        ),
        205,
    ),
    "one function jumps to its maximum": (
        make_policy_rows(
            FLAT_REWARDS,
            **make_reward_function_columns(
                add_noise([0.6] * 40) + [1.0] * 20, make_step_change(0.3, 0.0)
            ),
        ),
        205,
    ),
    "one function drops after a solved task": (
        make_policy_rows(
            FLAT_REWARDS, **make_reward_function_columns(make_step_change(0.2, 0.0), 0.0)
        ),
        205,
    ),
    "constant above the previous maximum": (
        make_policy_rows(
            REWARDS + [1.0] * 20,
            reward_std=make_step_change(0.3, 6e-8),
            zero_std_fraction=make_step_change(0.1, 1.0),
        ),
        205,
    ),
    "constant after a solved task": (
        make_policy_rows(
            make_ramp(0, 1, 20) + [1.0] * 20 + [0.7] * 9,
            reward_std=make_ramp(0.4, 0, 20) + [0] * 29,
        ),
        205,
    ),
    "reward is always zero": (
        make_policy_rows([0.0] * 20, reward_std=0.0, zero_std_fraction=1.0),
        5,
    ),
    "reward is zero since a resume": (
        make_policy_rows([0.0] * 20, reward_std=0.0, zero_std_fraction=1.0, first_row_number=101),
        505,
    ),
}

COLLAPSED_RUNS = {
    "reward increases, then drops": (make_policy_rows(REWARDS + add_noise([0.1] * 9)), 205),
    "reward drops from the start": (make_policy_rows(add_noise([0.9] * 2 + [0.2] * 9)), 15),
    "negative reward drops": (make_policy_rows(add_noise(make_step_change(-1, -3))), 205),
    "entropy collapse": (
        make_policy_rows(
            FLAT_REWARDS,
            entropy=make_step_change(1.0, 0.001),
            zero_std_fraction=make_step_change(0.1, 1.0),
        ),
        205,
    ),
    "entropy collapse within few steps": (
        make_policy_rows([0.1] * 12, logging_steps=1, entropy=[1.0] * 6 + [1e-5] * 6),
        7,
    ),
    "entropy collapse with a small reward drop": (
        make_policy_rows(
            REWARDS + add_noise([0.55] * 20), entropy=[1.0] * 4 + [0.4] * 36 + [0.0] * 20
        ),
        205,
    ),
    "entropy collapse after the reward increase": (
        make_policy_rows(REWARDS + add_noise([0.8] * 20), entropy=make_step_change(1.0, 0.0)),
        205,
    ),
    "entropy collapse with the ms-swift key": (
        make_policy_rows(
            FLAT_REWARDS, entropy=None, **{"entropy/mean": make_step_change(1.0, 0.0)}
        ),
        205,
    ),
    "entropy explosion": (make_policy_rows(FLAT_REWARDS, entropy=make_step_change(1.0, 7.0)), 205),
    "truncated completions": (
        make_policy_rows(FLAT_REWARDS, truncated_fraction=make_step_change(0.05, 1.0)),
        205,
    ),
    "short completions": (
        make_policy_rows(FLAT_REWARDS, completion_length=make_step_change(200, 3)),
        205,
    ),
    "empty completions that avoid a penalty": (
        make_policy_rows(make_ramp(-1, 0, 60), completion_length=make_step_change(20, 1)),
        205,
    ),
}

HEALTHY_RUNS = {
    "decreasing loss": make_healthy_rows(300),
    "fp16 skipped steps": make_rows(
        LOSSES, grad_norm=[math.inf if index % 9 in (4, 5) else 1.0 for index in range(60)]
    ),
    "fp16 scaler calibration": make_rows(
        LOSSES, logging_steps=1, grad_norm=[NAN] * 15 + [1.0] * 45
    ),
    "masked batch": make_rows(
        [*LOSSES, 0.0, 1.05], logging_steps=1, grad_norm=[1.0] * 60 + [0.0, 1.0]
    ),
    "masked batch without the nan filter": make_rows([*LOSSES, NAN, 1.05]),
    "loss converges to 0": make_rows(CONVERGING_LOSSES, grad_norm=None),
    "skipped step at loss 0": make_rows(CONVERGING_LOSSES, grad_norm=[0.1] * 58 + [math.inf, 0.1]),
    "cosine restart": make_rows(
        LOSSES + [1 + 0.9 * 0.97**index for index in range(60)],
        learning_rate=make_cosine_restarts(120),
    ),
    "batch size 1": make_rows(add_exponential_noise(make_decreasing_losses(600)), logging_steps=1),
    "zero learning rate at both ends": make_rows(
        LOSSES, learning_rate=[0] * 3 + [1e-4] * 54 + [0] * 3
    ),
    "batches sorted by length": make_rows(
        [
            loss * (1.2 - 0.4 * (index % 50) / 50)
            for index, loss in enumerate(make_decreasing_losses(400))
        ],
        logging_steps=1,
    ),
    "hinge loss": make_rows(
        [1, 0.4, 0.1, 0.02, 0.003] + [0.0] * 9, grad_norm=[1.0] * 5 + [0.0] * 9
    ),
    "learning rate rounded to 0": make_rows(
        LOSSES, learning_rate=[round(1e-6 * 0.8**index, 8) for index in range(60)]
    ),
    "transient loss increase": make_rows(LOSSES + [3.0] * 5 + [1.0] * 30),
    "negative loss": make_rows([loss - 3 for loss in make_decreasing_losses(200)]),
    "resumed after a hinge loss reached 0": make_rows(
        [0.0] * 30, grad_norm=0.0, first_row_number=101
    ),
    "resumed on a plateau": make_rows(add_noise([0.8] * 90), first_row_number=101),
    "saturated dpo with hard pairs": make_rows(
        make_ramp(0.69, 0.001, 20) + [0.0, 0.0, 0.0, 0.0, 0.5] * 12, **{"rewards/margins": 30.0}
    ),
    "increasing reward": make_policy_rows(make_increasing_rewards(100)),
    "erratic policy loss": make_rows(
        [0.0] * 30 + [-0.2, 0.01] * 10 + [900.0] * 10 + [0.0] * 20,
        reward=[index / 80 for index in range(80)],
    ),
    "transient reward drop": make_policy_rows(REWARDS + add_noise([0.1] * 5 + [0.9] * 20)),
    "harder prompts": make_policy_rows(REWARDS + add_noise([0.55] * 40)),
    "learned format reward": make_policy_rows(
        make_increasing_rewards(60),
        **make_reward_function_columns(
            make_ramp(0.1, 0.98, 40) + [1.0] * 20, make_step_change(0.3, 0.0)
        ),
    ),
    "resumed after a solved task": make_policy_rows(
        [1.0] * 19, reward_std=0.0, zero_std_fraction=1.0, grad_norm=0.0, first_row_number=101
    ),
    "entropy and length decrease as the reward increases": make_policy_rows(
        make_increasing_rewards(60),
        entropy=[0.8**index for index in range(60)],
        completion_length=[30 + 200 * 0.8**index for index in range(60)],
    ),
    "reward in every eighth row": [
        row if index % 8 == 0 else {"step": row["step"], "loss": 0.0, "clip_ratio": 0.0}
        for index, row in enumerate(make_policy_rows(make_ramp(0.1, 0.9, 80), logging_steps=1))
    ],
}


def assert_critical_finding(finding, kind, onset_step):
    assert finding.kind == kind
    assert finding.severity == "critical"
    assert finding.onset_step == onset_step
    assert finding.last_valid_step < onset_step
    assert f"step {onset_step}" in finding.message
    assert "likely" in finding.message


@pytest.mark.parametrize("scale", [0.01, 1, 1e6])
@pytest.mark.parametrize("name", LOSS_ANOMALIES)
def test_loss_anomaly_is_detected_at_any_scale(name, scale):
    rows, kind, last_valid_step = LOSS_ANOMALIES[name]

    finding = get_only_finding([row | {"loss": row["loss"] * scale} for row in rows])

    assert_critical_finding(finding, kind, onset_step=610)
    assert finding.last_valid_step == last_valid_step


@pytest.mark.parametrize("name", FROZEN_RUNS)
def test_frozen_run_is_detected(name):
    rows, onset_step = FROZEN_RUNS[name]

    assert_critical_finding(get_only_finding(rows), "frozen", onset_step)


@pytest.mark.parametrize("name", COLLAPSED_RUNS)
def test_reward_collapse_is_detected(name):
    rows, onset_step = COLLAPSED_RUNS[name]

    assert_critical_finding(get_only_finding(rows), "reward_collapse", onset_step)


@pytest.mark.parametrize("name", HEALTHY_RUNS)
def test_healthy_run_is_never_critical(name):
    rows = HEALTHY_RUNS[name]

    for row_count in range(len(rows) + 1):
        assert evaluate_rows(rows[:row_count]).critical_finding is None, row_count


@pytest.mark.parametrize("name", HEALTHY_RUNS)
def test_healthy_run_ends_without_findings(name):
    assert get_onsets(HEALTHY_RUNS[name]) == {}
