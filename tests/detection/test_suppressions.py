"""Every suppression has a run that it suppresses, and that is reported without it."""

import math
from dataclasses import replace

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_onsets,
    make_checkpoint_inputs,
    make_cosine_restarts,
    make_increasing_rewards,
    make_policy_rows,
    make_ramp,
    make_step_change,
    make_timestamp_inputs,
)
from tests.support.files import NAN, make_decreasing_losses, make_rows
from watcher.detection import BUILTIN_RULES, AuxiliaryInputs, InitialLoss, RuleSet, data_switches
from watcher.detection.rules import (
    divergence,
    evaluation,
    frozen,
    initial_loss,
    learning_rate,
    no_learning,
    nonfinite,
    reward_collapse,
    reward_functions,
    spikes,
    system,
)

LOSSES = make_decreasing_losses(60)
REWARDS = make_increasing_rewards(40)
FLAT_REWARDS = add_noise([0.5] * 60)
SAWTOOTH_LOSSES = make_ramp(4, 1, 10) + ([1.0] * 9 + [1.9] * 7) * 3 + [1.9] * 2
RESTARTING_RATES = make_cosine_restarts(80)
WARMUP_RATES = make_ramp(1e-6, 1e-4, 50) + make_ramp(1e-4, 9e-5, 20)
DECAYING_ENTROPY = [0.8**index for index in range(60)]


def make_case(suppression, kind, rows, inputs=None, **metadata_fields):
    return pytest.param(suppression, kind, rows, inputs, metadata_fields, id=suppression.__name__)


def make_rows_ending_in_zeros(losses, final_gradient_norms):
    """Return `losses`, followed by one loss of 0 for each of `final_gradient_norms`."""
    zeros = [0.0] * len(final_gradient_norms)
    return make_rows(losses + zeros, grad_norm=[1.0] * len(losses) + final_gradient_norms)


def remove_suppression(suppression):
    """Return the built-in rules without `suppression`."""

    def filter_suppressions(suppressions):
        return tuple(other for other in suppressions if other is not suppression)

    return RuleSet(
        replace(
            rule,
            suppressions=filter_suppressions(rule.suppressions),
            final_suppressions=filter_suppressions(rule.final_suppressions),
        )
        for rule in BUILTIN_RULES
    )


SWITCH_INPUTS = AuxiliaryInputs(data_switch_steps=(600,))
INITIAL_LOSS_INPUTS = AuxiliaryInputs(initial_loss=InitialLoss(2, 32))

CASES = [
    make_case(
        data_switches.is_declared_data_switch,
        "divergence",
        make_rows(LOSSES + add_noise([2.5] * 20)),
        SWITCH_INPUTS,
    ),
    make_case(
        data_switches.has_data_switched,
        "divergence",
        make_rows(add_noise([4] * 80)),
        replace(INITIAL_LOSS_INPUTS, data_switch_steps=(5,)),
    ),
    make_case(
        spikes.is_spike_at_data_switch, "spike", make_rows([*LOSSES, 20, 1, 1]), SWITCH_INPUTS
    ),
    make_case(
        spikes.is_preference_noise,
        "spike",
        make_rows([*add_noise([0.69] * 30, 0.005), 1.2], **{"rewards/margins": 0.1}),
    ),
    make_case(
        divergence.is_evaluation_imminent,
        "divergence",
        add_eval_rows(make_rows(LOSSES), eval_loss=[3, 2, 1.5, 1.3, 1.2])
        + make_rows(add_noise([2.5] * 10), first_row_number=61),
    ),
    make_case(
        initial_loss.is_returning_to_initial_loss,
        "divergence",
        make_rows(make_ramp(5, 3, 20)),
        INITIAL_LOSS_INPUTS,
    ),
    make_case(
        initial_loss.is_eval_loss_near_best,
        "divergence",
        [
            {"step": 0, "eval_loss": 2},
            *add_eval_rows(make_rows(add_noise([8] * 60)), eval_loss=[2, 1.9, 1.8]),
        ],
        INITIAL_LOSS_INPUTS,
    ),
    make_case(learning_rate.is_other_group_learning, "lr_zero", make_rows(LOSSES, learning_rate=0)),
    make_case(
        nonfinite.has_finite_gradients,
        "nonfinite",
        make_rows([*LOSSES, NAN, 1.0] + [NAN] * 9, grad_norm=add_noise([1] * 71)),
    ),
    make_case(
        no_learning.is_improvement_within_noise,
        "no_learning",
        make_rows([loss + 0.1 * (-1) ** i for i, loss in enumerate(make_ramp(3.3, 3.2, 80))]),
        max_steps=800,
    ),
    make_case(
        nonfinite.is_skipped_step,
        "nonfinite",
        add_eval_rows(
            make_rows(LOSSES, grad_norm=[1.0] * 59 + [math.inf]), eval_loss=[2, 1.5, NAN]
        ),
        make_checkpoint_inputs(weights_are_finite=True),
    ),
    make_case(
        nonfinite.is_recurring_nonfinite_loss,
        "nonfinite",
        make_rows([*LOSSES, NAN, NAN, 1.0, NAN, NAN, NAN]),
    ),
    make_case(
        nonfinite.is_recurring_zero_loss, "zero_loss", make_rows([*LOSSES, 0, 0, 1.0, 0, 0, 0])
    ),
    make_case(
        nonfinite.is_preference_loss_saturated,
        "zero_loss",
        [
            row | {"rewards/margins": 90.0}
            for row in make_rows_ending_in_zeros([0.69, 0.5, 0.2], [0.0] * 6)
        ],
    ),
    make_case(
        nonfinite.is_zero_since_resume,
        "zero_loss",
        make_rows([0.0] * 30, grad_norm=0.0, first_row_number=101),
    ),
    make_case(
        nonfinite.is_loss_rounded_to_zero,
        "zero_loss",
        make_rows_ending_in_zeros([0.004, 0.001, 0.0005], [0.0] * 6),
    ),
    make_case(
        nonfinite.has_varying_gradient,
        "zero_loss",
        make_rows_ending_in_zeros([1, 0.1, 0.01], make_ramp(0.01, 0.001, 6)),
    ),
    make_case(
        nonfinite.is_converged_hinge_loss,
        "zero_loss",
        make_rows_ending_in_zeros([1, 0.1, 0.01], [0.0] * 6),
    ),
    make_case(
        learning_rate.is_schedule_complete,
        "lr_zero",
        make_rows(make_decreasing_losses(200), learning_rate=[1e-4] * 192 + [0] * 8),
        max_steps=2000,
    ),
    make_case(
        learning_rate.is_learning_rate_rounded_to_zero,
        "lr_zero",
        make_rows(LOSSES, learning_rate=[1e-8] * 50 + [0] * 10),
    ),
    make_case(
        learning_rate.is_cyclic_schedule,
        "lr_restart",
        make_rows(make_decreasing_losses(80), learning_rate=RESTARTING_RATES),
    ),
    make_case(
        divergence.is_within_restart_margin,
        "divergence",
        make_rows(LOSSES + [1.9] * 20, learning_rate=RESTARTING_RATES),
    ),
    make_case(
        divergence.is_within_initial_rows_margin, "divergence", make_rows([2.0] + [2.5] * 12)
    ),
    make_case(
        divergence.is_within_partial_history_margin,
        "divergence",
        make_rows([0.02] * 20 + [0.1] * 12, first_row_number=500),
    ),
    make_case(divergence.is_recurring_increase, "divergence", make_rows(SAWTOOTH_LOSSES)),
    make_case(
        divergence.is_warmup_transient,
        "divergence",
        make_rows(make_ramp(1.1, 0.6, 15) + make_ramp(0.6, 0.95, 55), learning_rate=WARMUP_RATES),
    ),
    make_case(
        divergence.is_eval_loss_unaffected,
        "divergence",
        add_eval_rows(make_rows(LOSSES + add_noise([8.0] * 30)), eval_loss=[1.4, 1.1, 1.0]),
    ),
    make_case(
        frozen.has_loss_converged,
        "frozen",
        make_rows(make_ramp(1, 0.01, 20) + [0.01] * 6, grad_norm=[1.0] * 20 + [0.0] * 6),
    ),
    make_case(frozen.is_gradient_norm_unmeasured, "frozen", make_rows(LOSSES, grad_norm=0.0)),
    make_case(
        frozen.has_train_loss_decreased,
        "frozen",
        add_eval_rows(make_rows(LOSSES, grad_norm=None), eval_loss=[2] * 3),
    ),
    make_case(
        frozen.is_loss_at_lower_bound, "frozen", make_rows(make_ramp(1, 0.3251, 20) + [0.3251] * 20)
    ),
    make_case(frozen.is_in_warmup, "frozen", make_rows([0.6931] * 15, learning_rate=WARMUP_RATES)),
    make_case(
        frozen.is_explained_by_zero_std_groups,
        "frozen",
        make_policy_rows(
            make_increasing_rewards(46), zero_std_fraction=0.8, grad_norm=[1.0] * 40 + [0.0] * 6
        ),
    ),
    make_case(frozen.has_policy_changed, "frozen", make_policy_rows(REWARDS, grad_norm=0.0)),
    make_case(
        reward_functions.is_task_specific_reward,
        "frozen",
        make_policy_rows(REWARDS, **{"rewards/code/mean": [0.5, None, None] * 11 + [None] * 7}),
    ),
    make_case(
        reward_functions.is_sparse_reward,
        "frozen",
        make_policy_rows([0.0] * 12, reward_std=0.0, zero_std_fraction=1.0),
    ),
    make_case(
        reward_functions.is_maximum_reward,
        "frozen",
        make_policy_rows(
            make_ramp(0, 1, 20) + [1.0] * 10,
            reward_std=make_ramp(0.4, 0, 20) + [0.0] * 10,
            zero_std_fraction=make_ramp(0, 1, 20) + [1.0] * 10,
        ),
    ),
    make_case(
        reward_functions.is_recurring_zero_std,
        "frozen",
        make_policy_rows(
            [0, 0, 0.2] * 9 + [0] * 6, reward_std=[0, 0, 0.3] * 9 + [0] * 6, zero_std_fraction=None
        ),
    ),
    make_case(
        reward_collapse.is_drop_insignificant,
        "reward_collapse",
        make_policy_rows([1.0] + [0.0] * 14, reward_std=None, zero_std_fraction=None),
    ),
    make_case(
        reward_collapse.is_prompt_distribution_shift,
        "reward_collapse",
        make_policy_rows(REWARDS + add_noise([0.38] * 30)),
    ),
    make_case(
        reward_collapse.is_reward_recovering,
        "reward_collapse",
        make_policy_rows(REWARDS + [0.1] * 8 + make_ramp(0.2, 0.55, 8), entropy=None),
    ),
    make_case(
        reward_collapse.has_reward_improved,
        "reward_collapse",
        make_policy_rows(
            make_ramp(0.1, 0.9, 30), truncated_fraction=make_ramp(0, 1, 15) + [1.0] * 15
        ),
    ),
    make_case(
        reward_collapse.has_reward_improved_without_drop,
        "reward_collapse",
        make_policy_rows(make_increasing_rewards(60), entropy=DECAYING_ENTROPY),
    ),
    make_case(
        reward_collapse.has_reward_variance,
        "reward_collapse",
        make_policy_rows(FLAT_REWARDS, entropy=make_step_change(1, 0.02)),
    ),
    make_case(
        reward_collapse.is_reward_saturated,
        "reward_collapse",
        make_policy_rows(
            add_noise([0.95] * 60, 0.01), reward_std=0.1, completion_length=make_step_change(200, 3)
        ),
    ),
    make_case(
        no_learning.is_plateau_saturated,
        "no_learning",
        make_policy_rows(add_noise([0.95] * 120, 0.01), reward_std=0.1),
    ),
    make_case(
        no_learning.is_too_noisy_for_trend,
        "no_learning",
        make_rows([0.6, 1.4] * 30, logging_steps=1),
        max_steps=120,
    ),
    make_case(
        no_learning.has_eval_loss_improved,
        "no_learning",
        add_eval_rows(make_rows([2, 2.1] * 40), eval_loss=[2.0, 1.9]),
    ),
    make_case(
        no_learning.is_loss_decreasing_or_converged,
        "no_learning",
        add_eval_rows(make_rows(LOSSES), eval_accuracy=[0.9] * 4),
    ),
    make_case(
        evaluation.is_increase_within_noise,
        "overfit",
        add_eval_rows(
            make_rows(LOSSES), eval_loss=[1.5, 1.1, 1.4, 1.0, 1.4, 1.1, 1.4, 1.1, 1.4, 1.2]
        ),
    ),
    make_case(
        evaluation.is_increase_negligible,
        "overfit",
        add_eval_rows(make_rows(LOSSES), eval_loss=[0.1, 1e-5, 2e-5, 3e-5]),
    ),
    make_case(spikes.is_spike_negligible, "spike", make_rows([2.0] + [0.0005] * 99 + [0.005])),
    make_case(
        spikes.is_gradient_clipped, "spike", make_rows(LOSSES, grad_norm=[1.0] * 59 + [20.0])
    ),
    make_case(
        system.has_completion_length_increased,
        "slowdown",
        make_policy_rows(make_increasing_rewards(80), completion_length=[100] * 40 + [400] * 40),
        make_timestamp_inputs([5] * 40 + [20] * 40, interval_steps=5),
    ),
]
CASE_PARAMETERS = ("suppression", "kind", "rows", "inputs", "metadata_fields")


def test_every_suppression_has_test_case():
    declared = {
        suppression
        for rule in BUILTIN_RULES
        for suppression in (*rule.suppressions, *rule.final_suppressions)
    }

    assert {case.values[0] for case in CASES} == declared


@pytest.mark.parametrize(CASE_PARAMETERS, CASES)
def test_suppression_prevents_finding(suppression, kind, rows, inputs, metadata_fields):
    result = evaluate_rows(rows, inputs, **metadata_fields)

    assert kind not in [finding.kind for finding in result.findings]
    assert suppression.__name__ in [match.suppression_name for match in result.suppressed_matches]


@pytest.mark.parametrize(CASE_PARAMETERS, CASES)
def test_finding_is_reported_without_suppression(suppression, kind, rows, inputs, metadata_fields):
    assert kind in get_onsets(rows, inputs, remove_suppression(suppression), **metadata_fields)
