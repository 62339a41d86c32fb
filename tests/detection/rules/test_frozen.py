"""Zero gradients that are brief or interrupted."""

from tests.support.detection import add_noise, get_onsets
from tests.support.files import make_rows


def test_short_run_with_constant_loss_and_no_gradient():
    assert get_onsets(make_rows([11.9] * 12, logging_steps=1, grad_norm=0)) == {"frozen": 1}


def test_skipped_initial_steps_are_not_frozen():
    assert get_onsets(make_rows([0.69] * 12, logging_steps=1, grad_norm=0, learning_rate=0)) == {}


def test_gradient_that_is_nearly_always_zero():
    rows = make_rows(add_noise([1.6] * 300), grad_norm=([0] * 99 + [1e-5]) * 3)

    assert get_onsets(rows) == {"frozen": 10}
