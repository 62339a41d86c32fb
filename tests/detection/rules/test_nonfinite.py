"""The rules `nonfinite` and `zero_loss`."""

import math

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    evaluate_rows,
    get_only_finding,
    get_onsets,
    make_checkpoint_inputs,
    make_ramp,
)
from tests.support.files import NAN, make_decreasing_losses, make_nan_rows, make_rows
from watcher.detection import AuxiliaryInputs

LOSSES = make_decreasing_losses(60)
LAST_GRADIENT_NAN_ROWS = make_rows(LOSSES, grad_norm=[1.0] * 59 + [NAN])


@pytest.mark.parametrize(("gradient_norm", "kind"), [(NAN, "nonfinite"), (None, "zero_loss")])
def test_zero_loss_from_first_row(gradient_norm, kind):
    assert get_onsets(make_rows([0.0] * 4, grad_norm=gradient_norm)) == {kind: 10}


def test_nan_is_detected_after_two_steps():
    rows = make_rows([*LOSSES, 0.0, 0.0], logging_steps=1, grad_norm=[1.0] * 60 + [NAN] * 2)

    assert get_onsets(rows) == {"nonfinite": 61}


def test_finite_eval_confirms_row_before_zeros():
    rows = [
        *make_rows(LOSSES, grad_norm=None),
        {"step": 600, "eval_loss": 1.0},
        *make_rows([0.0] * 3, first_row_number=61, grad_norm=None),
    ]

    assert get_only_finding(rows).last_valid_step == 600


@pytest.mark.parametrize(("last_eval_loss", "expected"), [(NAN, {"zero_loss": 410}), (0.5, {})])
@pytest.mark.parametrize("converged_loss", [0.02, 0.0005])
def test_eval_loss_disambiguates_converged_zeros(converged_loss, last_eval_loss, expected):
    rows = make_rows(make_ramp(2, converged_loss, 40) + [0.0] * 20, grad_norm=None)

    assert get_onsets(add_eval_rows(rows, eval_loss=[1, 0.5, last_eval_loss])) == expected


@pytest.mark.parametrize(
    ("eval_losses", "expected"),
    [([2, 1.5, NAN], {"nonfinite": 600}), ([NAN] * 3, {"eval_nonfinite": 200})],
)
def test_only_concurrent_nan_eval_confirms_gradient(eval_losses, expected):
    assert get_onsets(add_eval_rows(LAST_GRADIENT_NAN_ROWS, eval_loss=eval_losses)) == expected


@pytest.mark.parametrize("columns", [{}, {"rewards/margins": NAN}])
def test_one_row_with_three_indicators(columns):
    rows = add_eval_rows(make_rows([0.0], grad_norm=NAN, **columns), eval_loss=[NAN])

    assert get_onsets(rows) == {"nonfinite": 10}


def test_streak_excludes_steps_before_log():
    rows = make_rows(LOSSES[:8], logging_steps=1, first_row_number=501, grad_norm=NAN)

    assert get_onsets(rows) == {}


@pytest.mark.parametrize(
    ("rows", "onset_step", "last_valid_step"),
    [
        (make_rows(LOSSES), 600, 400),
        (LAST_GRADIENT_NAN_ROWS, 600, 590),
        (make_nan_rows(50, 10), 510, 500),
        (make_nan_rows(60, 2), 600, 400),  # The NaN rows follow the checkpoint.
    ],
)
def test_nan_weights_are_always_critical(rows, onset_step, last_valid_step):
    finding = get_only_finding(rows, make_checkpoint_inputs(weights_are_finite=False))

    assert finding.kind == "nonfinite"
    assert finding.onset_step == onset_step
    assert finding.last_valid_step == last_valid_step
    assert "checkpoint-600" in finding.message


@pytest.mark.parametrize(
    ("inputs", "is_skipped_check"),
    [
        (make_checkpoint_inputs(weights_are_finite=True), False),
        (make_checkpoint_inputs(weights_are_finite=None), True),
        (make_checkpoint_inputs(step=400, weights_are_finite=True), True),
        (None, True),
    ],
)
def test_single_nan_gradient_requires_later_weights(inputs, is_skipped_check):
    result = evaluate_rows(LAST_GRADIENT_NAN_ROWS, inputs)

    assert result.findings == ()
    assert ("could not be checked" in " ".join(result.skipped_checks)) == is_skipped_check


@pytest.mark.parametrize("uses_fp16", [True, False])
def test_overflow_cause_follows_precision(uses_fp16):
    rows = make_rows(LOSSES, grad_norm=[1.0] * 50 + [math.inf] * 10)

    finding = get_only_finding(rows, AuxiliaryInputs(hyperparameters={"fp16": uses_fp16}))

    assert ("fp16" in finding.message) == uses_fp16


def test_mostly_nan_loss_with_finite_gradients_is_warning():
    result = evaluate_rows(make_rows(([0.9] + [NAN] * 9) * 6, grad_norm=add_noise([20] * 60)))

    assert [finding.kind for finding in result.findings] == ["loss_nonfinite"]
