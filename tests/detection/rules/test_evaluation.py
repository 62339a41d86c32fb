"""The rules `overfit`, `eval_nonfinite` and `eval_collapse`."""

import pytest

from tests.support.detection import add_eval_rows, get_only_finding, get_onsets
from tests.support.files import NAN, make_healthy_rows
from watcher.detection import AuxiliaryInputs

TRAIN_ROWS = make_healthy_rows(60)


@pytest.mark.parametrize(
    ("eval_columns", "expected"),
    [
        ({"eval_loss": [2, 1.5, 1.6, 1.7, 1.8]}, {"overfit": 240}),
        ({"eval_wiki_loss": [1.5, 1.7, 1.8]}, {"overfit": 200}),
        ({"eval_loss": [2, 1.5, 1.52, 1.9, 1.7]}, {}),
    ],
)
def test_overfit_requires_sustained_increase(eval_columns, expected):
    assert get_onsets(add_eval_rows(TRAIN_ROWS, **eval_columns)) == expected


def test_overfit_from_eval_at_step_zero():
    rows = [{"step": 0, "eval_loss": 1.0}, *add_eval_rows(TRAIN_ROWS, eval_loss=[1.2, 1.4])]

    assert get_onsets(rows) == {"overfit": 0}


def test_overfit_prefers_later_best_score():
    rows = add_eval_rows(TRAIN_ROWS, eval_loss=[1, 1.2, 1.3, 1.4], eval_wer=[30, 25, 20, 21])

    finding = get_only_finding(rows, best_metric=20, best_step=450)

    assert finding.kind == "overfit"
    assert finding.onset_step == 150
    assert finding.last_valid_step == 450
    assert "eval_wer went on improving, to 20 at step 450" in finding.message


def test_nan_eval_loss_is_warning():
    finding = get_only_finding(add_eval_rows(TRAIN_ROWS, eval_loss=[2, NAN, NAN]))

    assert finding.kind == "eval_nonfinite"
    assert finding.severity == "warning"
    assert finding.onset_step == 400


@pytest.mark.parametrize(
    ("scores", "best_metric", "is_collapse"),
    [
        ([0.5, 0.7, 0.8, 0.8, 0.1, 0.1], None, True),
        ([0.5, 0.3, 0.2, 0.2, 0.9, 0.9], None, True),
        ([0.9, 0.8, 0.7, 0.6, 0.1, 0.1], None, False),
        ([0.9, 0.8, 0.7, 0.6, 0.1, 0.1], 0.9, True),
        ([0.1, 0.2, 0.3, 0.4, 0.9, 0.9], 0.9, False),
    ],
)
def test_collapse_direction_of_unknown_key(scores, best_metric, is_collapse):
    onsets = get_onsets(add_eval_rows(TRAIN_ROWS, eval_custom=scores), best_metric=best_metric)

    assert onsets == ({"eval_collapse": 500} if is_collapse else {})


def test_score_that_improves_late_is_no_collapse():
    assert get_onsets(add_eval_rows(TRAIN_ROWS, eval_f1=[0.1, 0.08, 0.06, 0.06, 0.26, 0.26])) == {}


@pytest.mark.parametrize("tracked_name", ["unseen_loss", "unseen_accuracy"])
def test_overfit_uses_tracked_eval_set(tracked_name):
    rows = add_eval_rows(
        TRAIN_ROWS,
        eval_familiar_loss=[2, 1.5, 1.2, 1.1],
        eval_unseen_loss=[2, 2.4, 2.6, 2.8],
        eval_unseen_accuracy=[0.7, 0.69, 0.68, 0.67],
    )
    hyperparameters = {"metric_for_best_model": tracked_name, "greater_is_better": False}

    assert get_onsets(rows, AuxiliaryInputs(hyperparameters=hyperparameters)) == {"overfit": 150}
