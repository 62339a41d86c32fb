"""The rules `spike` and `gradient_growth`."""

import pytest

from tests.support.detection import add_noise, evaluate_rows, get_onsets, make_ramp
from tests.support.files import make_decreasing_losses, make_rows
from watcher.detection import AuxiliaryInputs

LOSSES = make_decreasing_losses(60)
SPIKED_LOSSES = [
    6.0 if index in (99, 299) else loss for index, loss in enumerate(make_decreasing_losses(400))
]


def test_recent_spike_is_reported():
    assert get_onsets(make_rows(SPIKED_LOSSES[:305])) == {"spike": 3000}


def test_old_spikes_are_only_counted():
    gradient_norms = [50.0 if index in (99, 199) else 1.0 for index in range(400)]

    result = evaluate_rows(make_rows(SPIKED_LOSSES, grad_norm=gradient_norms))

    assert result.findings == ()
    assert result.spike_count == 3
    assert result.last_spike_step == 3000


def test_unclipped_gradient_spike_is_reported():
    rows = make_rows(LOSSES, grad_norm=[1.0] * 59 + [20.0])

    assert get_onsets(rows, AuxiliaryInputs(hyperparameters={"max_grad_norm": 0})) == {"spike": 600}


def test_exponential_gradient_growth_is_reported():
    gradient_norms = add_noise([1.0] * 40) + [1.5**index for index in range(20)]

    assert get_onsets(make_rows(LOSSES, grad_norm=gradient_norms)) == {"gradient_growth": 440}


def test_moderate_gradient_growth_is_not_reported():
    assert get_onsets(make_rows(LOSSES, grad_norm=make_ramp(1, 5, 60))) == {}


@pytest.mark.parametrize(
    ("checkpoint_steps", "save_steps", "expected"),
    [
        ((500, 1000), None, {"spike": 650}),
        ((1000,), 500, {"spike": 650}),
        ((800, 1000), None, {}),
        ((1000,), 100, {}),
    ],
)
def test_spike_lasts_until_second_checkpoint(checkpoint_steps, save_steps, expected):
    losses = make_decreasing_losses(100)
    losses[64] *= 20
    inputs = AuxiliaryInputs(checkpoint_steps=checkpoint_steps)

    assert get_onsets(make_rows(losses), inputs, save_steps=save_steps) == expected
