"""An increase of the loss that comes from a change of the data."""

import pytest

from tests.support.detection import add_eval_rows, add_noise, get_onsets
from tests.support.files import make_decreasing_losses, make_rows
from watcher.detection import AuxiliaryInputs

LOSSES = make_decreasing_losses(60) + add_noise([2.5] * 20)


def test_switch_at_other_step_explains_nothing():
    inputs = AuxiliaryInputs(data_switch_steps=(200,))

    assert get_onsets(make_rows(LOSSES), inputs) == {"divergence": 610}


def test_divergence_after_switch_is_reported():
    rows = make_rows(LOSSES + add_noise([5] * 10))

    assert "divergence" in get_onsets(rows, AuxiliaryInputs(data_switch_steps=(600,)))


@pytest.mark.parametrize(("last_eval_loss", "is_divergence"), [(1.27, False), (2, True)])
def test_eval_loss_distinguishes_switch(last_eval_loss, is_divergence):
    rows = add_eval_rows(make_rows(LOSSES), eval_loss=[2, 1.4, 1.2, last_eval_loss])

    assert ("divergence" in get_onsets(rows)) == is_divergence
