"""Training types, and the attributes that a finding receives from its rule."""

from dataclasses import replace

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_only_finding,
    make_checkpoint_inputs,
    make_increasing_rewards,
    make_policy_rows,
    make_ramp,
)
from tests.support.files import make_decreasing_losses, make_healthy_rows, make_nan_rows, make_rows
from watcher.detection import collect_remedies

PREFERENCE_COLUMNS = {"rewards/margins": 1.0, "rewards/accuracies": 0.7}
LOSSES = make_decreasing_losses(9)


@pytest.mark.parametrize(
    ("rows", "training_type", "primary_metric_keys"),
    [
        (make_rows(LOSSES), "supervised", ("loss",)),
        (
            [*make_rows(LOSSES), {"reward": 1, "reward_std": 1, "margin": 1}],
            "supervised",
            ("loss",),
        ),
        ([{"embedding_loss": 1.0}], "supervised", ("embedding_loss",)),
        (make_rows(LOSSES, accuracy=0.5), "supervised", ("loss",)),
        (make_rows(LOSSES, **PREFERENCE_COLUMNS), "preference", (*PREFERENCE_COLUMNS, "loss")),
        (make_rows(LOSSES, margin=1, accuracy=1), "preference", ("margin", "accuracy", "loss")),
        (make_policy_rows(make_increasing_rewards(9)), "policy", ("reward",)),
        ([{"objective/rlhf_reward": 1.0}], "policy", ("objective/rlhf_reward",)),
    ],
)
def test_training_type_follows_majority_of_rows(rows, training_type, primary_metric_keys):
    result = evaluate_rows(rows)

    assert result.training_type == training_type
    assert result.primary_metric_keys == primary_metric_keys
    assert (result.reward is not None) == (training_type == "policy")


def test_critical_finding_invalidates_checkpoint():
    finding = get_only_finding(make_nan_rows(60, 5))

    assert finding.invalidates_checkpoint
    assert not finding.recommends_earlier_checkpoint


def test_corrupt_checkpoint_invalidates_checkpoint():
    inputs = make_checkpoint_inputs(corruption="model.safetensors is truncated")

    assert get_only_finding(make_healthy_rows(60), inputs).invalidates_checkpoint


def test_overfit_recommends_earlier_checkpoint():
    finding = get_only_finding(add_eval_rows(make_healthy_rows(60), eval_loss=[1.5, 1.7, 1.8]))

    assert finding.recommends_earlier_checkpoint
    assert not finding.invalidates_checkpoint


def test_remedy_notes_follow_actions_once():
    finding = get_only_finding(make_nan_rows(60, 5))
    action, note = finding.remedies
    other_finding = replace(finding, remedies=("Restart the job.", note))

    assert collect_remedies([finding, other_finding]) == [action, "Restart the job.", note]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_rows(add_noise([0] * 40)), "policy"),
        (make_rows([-0.5] * 40, advantage_mean=0.1), "policy"),
        (make_rows(make_ramp(2, -3, 40)), "supervised"),
    ],
)
def test_custom_trainer_is_classified_by_loss(rows, expected):
    assert evaluate_rows(rows).training_type == expected
