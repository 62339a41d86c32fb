"""The rule `divergence`."""

import random

import pytest

from tests.support.detection import (
    add_eval_rows,
    add_noise,
    get_only_finding,
    get_onsets,
    make_ramp,
)
from tests.support.files import make_decreasing_losses, make_rows
from watcher.detection import AuxiliaryInputs, evaluate_rules
from watcher.history import History, StateMetadata
from watcher.thresholds import Thresholds

LOSSES = make_decreasing_losses(60)
RESCALED_ROWS = make_rows(LOSSES + add_noise([8.0] * 30))
WARMUP_RATES = make_ramp(1e-6, 1e-4, 20) + make_ramp(1e-4, 0, 80)
WARMUP_LOSSES = make_ramp(2.2, 2, 8) + make_ramp(2, 2.8, 12)


@pytest.mark.parametrize(("logging_steps", "expected"), [(500, {"divergence": 6500}), (1, {})])
def test_sparse_log_needs_fewer_rows(logging_steps, expected):
    losses = [*make_decreasing_losses(12), 1e3, 1e3, 1e3]

    assert get_onsets(make_rows(losses, logging_steps)) == expected


def test_explosion_is_not_estimated_as_noise():
    rows = make_rows([3.0, 5.0, 15.0, 30.0, 27.0, 14.0], logging_steps=25)

    assert get_onsets(rows) == {"divergence": 50}


def test_increase_in_short_noisy_log():
    losses = [1.4, 1.0, 0.9, 1.0, 0.88, 1.0, 0.95, 1.0, 0.88, 0.85, *add_noise([1.4] * 10)]

    assert get_onsets(make_rows(losses, logging_steps=20)) == {"divergence": 220}


def test_increase_in_initial_rows():
    assert get_onsets(make_rows([3.9, 3.7, 3.6] + [10.4] * 9)) == {"divergence": 40}


@pytest.mark.parametrize("logging_steps", [1, 10])
@pytest.mark.parametrize("losses", [make_ramp(1, 30, 10), [1.46**index for index in range(10)]])
def test_monotonic_increase_in_short_log(losses, logging_steps):
    assert get_only_finding(make_rows(losses, logging_steps)).kind == "divergence"


def test_downsampling_reveals_increase_in_noise():
    rng = random.Random(1)
    losses = [mean * rng.uniform(0.4, 1.6) for mean in [3] * 50 + [1] * 900 + [1.9] * 300]

    onsets = get_onsets(make_rows(losses, logging_steps=1))

    assert onsets == {"divergence": pytest.approx(951, abs=16)}


def test_loss_key_alias():
    rows = [
        {"step": row["step"], "embedding_loss": row["loss"]}
        for row in make_rows(LOSSES + [9.0] * 9)
    ]

    assert get_onsets(rows) == {"divergence": 610}


def test_finding_is_stable_until_recovery():
    losses = LOSSES + [2.2] * 8 + [2.2, 1.5, 1.9] * 10

    for row_count in range(68, len(losses) + 1):
        assert get_onsets(make_rows(losses[:row_count])) == {"divergence": 610}, row_count
    assert get_onsets(make_rows(losses + [1.0] * 10)) == {}


def test_onset_is_stable_beyond_window():
    losses = make_decreasing_losses(3000) + add_noise([2.5] * 20_000)
    history = History().with_rows(make_rows(losses))

    for row_count in (3010, 5100, 23_000):
        (finding,) = evaluate_rules(history.head(row_count), StateMetadata(), Thresholds()).findings
        assert finding.kind == "divergence"
        assert finding.onset_step == 30_010


def test_permanent_warmup_increase_is_reported():
    rows = make_rows(WARMUP_LOSSES + add_noise([2.8] * 40), learning_rate=WARMUP_RATES)

    assert "divergence" in get_onsets(rows)


def test_transient_warmup_increase_is_never_reported():
    rows = make_rows(WARMUP_LOSSES + make_ramp(2.8, 1.8, 40), learning_rate=WARMUP_RATES)

    for row_count in range(len(rows)):
        assert "divergence" not in get_onsets(rows[:row_count]), row_count


@pytest.mark.parametrize(
    "hyperparameters", [{"warmup_steps": 500}, {"warmup_steps": 0.005}, {"warmup_ratio": 0.005}]
)
def test_hyperparameters_define_unlogged_warmup(hyperparameters):
    rows = make_rows(make_ramp(1.1, 0.6, 15) + make_ramp(0.6, 0.95, 55), learning_rate=None)

    assert "divergence" in get_onsets(rows)
    assert get_onsets(rows, AuxiliaryInputs(hyperparameters=hyperparameters)) == {}


def test_eval_before_increase_does_not_suppress():
    rows = add_eval_rows(RESCALED_ROWS, eval_loss=[1.4, 1.1, 1.0])[:-1]

    assert get_onsets(rows) == {"divergence": 610}


def test_worse_eval_does_not_suppress():
    assert get_onsets(add_eval_rows(RESCALED_ROWS, eval_loss=[1.4, 1.1, 7.0])) == {
        "divergence": 610
    }


def test_slightly_worse_later_eval_keeps_suppression():
    rows = make_rows(LOSSES + add_noise([8.0] * 60))

    assert get_onsets(add_eval_rows(rows, eval_loss=[1.4, 1.1, 1.11, 1.15])) == {}


def test_further_increase_ends_suppression():
    rows = add_eval_rows(RESCALED_ROWS, eval_loss=[1.4, 1.1, 1.0])

    assert "divergence" in get_onsets(rows + make_rows([90.0] * 9, first_row_number=91))


def test_eval_after_spike_does_not_suppress_explosion():
    losses = [*make_decreasing_losses(39), 40.0, 1.2, *add_noise([35.0] * 19, 3)]

    rows = add_eval_rows(make_rows(losses), eval_loss=[1.5, 1.3, 30])

    assert get_onsets(rows) == {"divergence": 400}


def test_eval_within_onset_row_is_not_baseline():
    rows = make_rows([2.0] * 5 + [9.0] * 10, logging_steps=20)
    rows.insert(5, {"step": 110, "eval_loss": 9.0})

    assert get_onsets([*rows, {"step": 300, "eval_loss": 8.0}]) == {"divergence": 120}
