"""A remedy fits the run's hyperparameters and state."""

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    get_only_finding,
    make_policy_rows,
)
from tests.support.files import NAN, make_decreasing_losses, make_rows
from watcher.detection import AuxiliaryInputs

LOSSES = make_decreasing_losses(60)


@pytest.mark.parametrize(
    ("fp16", "max_grad_norm", "expected"),
    [
        (False, 1, "Lower the learning rate (now 0.001). Inspect the data at the onset."),
        (True, 1, "Use bf16 in place of fp16, or lower the learning rate (now 0.001)."),
        (False, 0, "Lower the learning rate (now 0.001), or clip gradients with max_grad_norm."),
    ],
)
def test_overflow_remedy(fp16, max_grad_norm, expected):
    hyperparameters = {"learning_rate": 1e-3, "fp16": fp16, "max_grad_norm": max_grad_norm}
    inputs = AuxiliaryInputs(hyperparameters=hyperparameters)

    assert get_only_finding(make_rows(LOSSES + [NAN] * 3), inputs).remedies[0].startswith(expected)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, "Raise the learning rate"),
        ({"grad_norm": 0}, "Check that some parameters are trainable"),
        ({"grad_norm": 0, "truncated_fraction": 1}, "Raise max_completion_length"),
    ],
)
def test_policy_with_different_rewards(columns, expected):
    rows = make_policy_rows(add_noise([0.5] * 60), **columns)

    assert get_only_finding(rows, max_steps=300).remedies[0].startswith(expected)


@pytest.mark.parametrize(("max_steps", "expected"), [(600, "Use the best"), (900, "Stop training")])
def test_only_unfinished_run_is_told_to_stop(max_steps, expected):
    rows = add_eval_rows(make_rows(LOSSES), eval_loss=[2, 2.4, 2.6, 2.8])

    assert get_only_finding(rows, max_steps=max_steps).remedies[0].startswith(expected)
