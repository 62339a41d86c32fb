"""Losses that are above the first rows again."""

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    get_onsets,
)
from tests.support.files import NAN, make_decreasing_losses, make_rows
from watcher.detection import RuleSet
from watcher.detection.rules.lost_progress import REPEATED_EXPLOSIONS

STABLE_LOSSES = add_noise([3.37] + [3.28] * 19, 0.003)


@pytest.mark.parametrize("last_eval_loss", [37, NAN])
def test_eval_loss_confirms_explosion_in_last_row(last_eval_loss):
    rows = add_eval_rows(make_rows([3.6, 3.4, 33], 200), eval_loss=[3.4, 3.3, last_eval_loss])

    assert get_onsets(rows) == {"divergence": 600}


def test_unconfirmed_explosion_in_last_row_is_not_reported():
    assert (
        get_onsets(add_eval_rows(make_rows([3.6, 3.4, 33], 200), eval_loss=[3.4, 3.3, 3.3])) == {}
    )


def test_lost_progress_with_eval_loss():
    losses = STABLE_LOSSES + [3.63] * 3

    assert get_onsets(add_eval_rows(make_rows(losses, 100), eval_loss=losses)) == {
        "divergence": 2100
    }


def test_lost_progress_without_eval_loss():
    assert get_onsets(make_rows(STABLE_LOSSES + add_noise([3.63] * 6), 100)) == {"divergence": 2100}


def test_repeated_explosions_are_critical():
    losses = make_decreasing_losses(60) + ([30] * 3 + add_noise([1] * 6)) * 3

    assert get_onsets(make_rows(losses)) == {"divergence": 610}


def test_noise_around_limit_is_not_repeated_explosions():
    losses = [1.0, 1.1] * 8 + [1.3, 1.5] + [1.9, 1.7] * 4 + [2.2] * 4

    assert get_onsets(make_rows(losses, 1), rules=RuleSet([REPEATED_EXPLOSIONS])) == {}


def test_confirmed_explosion_below_first_loss():
    rows = add_eval_rows(
        make_rows([7, 3, 2.3, 2.2, 2.1, 6.5], 500), eval_loss=[3.7, 2.5, 2.35, 2.3, 2.25, 7.1]
    )

    assert get_onsets(rows) == {"divergence": 3000}
