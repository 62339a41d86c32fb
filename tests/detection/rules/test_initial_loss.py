"""Losses that are worse than at the start of the run."""

import random

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_only_finding,
    get_onsets,
    make_ramp,
)
from tests.support.files import make_rows
from watcher.detection import AuxiliaryInputs, InitialLoss
from watcher.sources.model_config import ModelConfig, ModelTask

DAMAGED_LOSSES = add_noise(make_ramp(5.6, 5.0, 40))


def make_inputs(loss, sample_count=32):
    return AuxiliaryInputs(initial_loss=InitialLoss(loss, sample_count))


def test_damage_before_first_row_is_critical():
    finding = get_only_finding(make_rows(DAMAGED_LOSSES), make_inputs(3.3))

    assert finding.kind == "divergence"
    assert finding.last_valid_step == 0
    assert "3.3 before training" in finding.message


def test_first_step_row_is_initial_loss():
    assert "divergence" in get_onsets(
        [{"step": 1, "loss": 4.3}, *make_rows(DAMAGED_LOSSES)], max_steps=400
    )


def test_evaluation_at_step_0_is_initial_loss():
    rows = add_eval_rows(make_rows(DAMAGED_LOSSES), eval_loss=[5.4, 5.0])

    assert get_onsets([{"step": 0, "eval_loss": 4.5}, *rows], max_steps=400) == {"divergence": 200}


def test_overfit_above_initial_evaluation_is_not_critical():
    rows = add_eval_rows(make_rows(make_ramp(0.6, 0.1, 40)), eval_loss=[0.9, 1.2])

    assert evaluate_rows([{"step": 0, "eval_loss": 0.69}, *rows]).critical_finding is None


def test_unknown_initial_loss_is_skipped_check():
    result = evaluate_rows(make_rows(DAMAGED_LOSSES))

    assert result.findings == ()
    assert "before the first update" in result.skipped_checks[0]


@pytest.mark.parametrize("logging_steps", [1, 10])
def test_one_easy_sample_is_no_baseline(logging_steps):
    rng = random.Random(0)
    losses = [3 + rng.gauss(0, 0.7 / logging_steps**0.5) for _ in range(200)]
    rows = make_rows([2, *losses] if logging_steps == 1 else losses, logging_steps)

    assert evaluate_rows(rows, make_inputs(2, sample_count=1)).critical_finding is None


def test_loss_above_first_row_is_warning():
    finding = get_only_finding(make_rows([4.5, *DAMAGED_LOSSES]), max_steps=410)

    assert finding.severity == "warning"
    assert "4.5 in the first row" in finding.message


def test_damage_with_steep_noisy_decrease():
    losses = [52, 49, 34, 28, 20, 18, 15, 9.9, 8.2, 6.6, 5.6, 4.9]

    assert get_onsets(make_rows(losses), make_inputs(2.4, 1), max_steps=120) == {"divergence": 10}


def test_large_batch_needs_few_rows():
    rows = make_rows([7.5, 5.6, 5.3], logging_steps=20)

    assert get_onsets(rows, make_inputs(3.3), max_steps=60) == {"divergence": 20}


def test_large_batch_with_low_loss_needs_few_rows():
    rows = make_rows([1.92, 1.77, 1.75], logging_steps=100)

    assert get_onsets(rows, make_inputs(0.77), max_steps=300) == {"divergence": 100}


def test_trivial_language_model_needs_no_noise_estimate():
    rows = make_rows([9.5, 7.2, 7.0], logging_steps=40)
    config = ModelConfig(ModelTask.LANGUAGE_MODELING, 50_000)
    inputs = AuxiliaryInputs(initial_loss=InitialLoss(3.2, 1), model_config=config)

    assert get_onsets(rows, inputs, max_steps=120) == {"divergence": 40}


def test_damaged_first_row_is_not_valid():
    rows = add_eval_rows(make_rows([3.6, *add_noise([4.1] * 11)]), eval_loss=[4.2, 4.1, 4.1])

    finding = get_only_finding(
        [{"step": 0, "eval_loss": 2.4}, *rows], make_inputs(2.4), max_steps=120
    )

    assert finding.last_valid_step == 0


@pytest.mark.parametrize(
    "eval_losses", [[1.3, 1.3, 1.3, 1.3], [1.3, 1.5, 1.7, 1.9]], ids=["gap", "drift"]
)
def test_other_eval_distribution_is_warning(eval_losses):
    rows = add_eval_rows(make_rows(add_noise(make_ramp(2.2, 1.9, 40))), eval_loss=eval_losses)

    finding = get_only_finding([{"step": 0, "eval_loss": 1.1}, *rows], max_steps=400)

    assert finding.severity == "warning"
    assert "eval set that differs" in finding.message


def test_gradual_curriculum_is_not_critical():
    rows = make_rows(add_noise(make_ramp(2, 2.4, 40)))

    assert evaluate_rows(rows, make_inputs(2), max_steps=400).critical_finding is None


def test_first_batch_grouped_by_length_is_no_baseline():
    rows = [{"step": 1, "loss": 1.4}, *make_rows(make_ramp(2.1, 2.0, 4), 100)]
    inputs = AuxiliaryInputs(hyperparameters={"group_by_length": True})

    assert evaluate_rows(rows, max_steps=400).critical_finding is not None
    assert evaluate_rows(rows, inputs, max_steps=400).critical_finding is None


def test_overfit_after_easy_first_batch_is_not_critical():
    rows = add_eval_rows(make_rows([2.0, 1.6, 1.4, 1.9, 1.9, 1.7]), eval_loss=[1.9, 2.3, 2.9])

    result = evaluate_rows([{"step": 1, "loss": 1.1}, *rows], max_steps=60)

    assert result.critical_finding is None
