"""Losses that only a trivial model would have."""

import pytest

from tests.support.detection import add_noise, get_only_finding, get_onsets, make_ramp
from tests.support.files import make_rows
from watcher.detection import AuxiliaryInputs
from watcher.sources.model_config import ModelConfig, ModelTask

CLASSIFIER = AuxiliaryInputs(model_config=ModelConfig(ModelTask.CLASSIFICATION, 8))
LANGUAGE_MODEL = AuxiliaryInputs(model_config=ModelConfig(ModelTask.LANGUAGE_MODELING, 50_000))
EXPLOSION = [6.6, 6.2, 5.9, 5.8, 5.8] + [30] * 6


def make_vanishing_rows(first_loss, **columns):
    return make_rows([first_loss * (0.7**index + 0.001) for index in range(40)], **columns)


def test_classifier_at_class_prior():
    rows = make_rows(add_noise([2.08, 2] + [1.9] * 58))

    assert "among 8 classes" in get_only_finding(rows, CLASSIFIER).message


@pytest.mark.parametrize("losses", [[2.08, 1.5] + [0.9] * 58, make_ramp(2.08, 1.7, 60)])
def test_learning_classifier_has_no_finding(losses):
    assert get_onsets(make_rows(add_noise(losses)), CLASSIFIER) == {}


def test_recovery_to_trivial_loss_is_warning():
    assert get_onsets(make_rows(add_noise(EXPLOSION + [5.7] * 40), 20)) == {"no_learning": 120}


def test_recovery_beyond_trivial_loss_clears():
    assert get_onsets(make_rows(add_noise(EXPLOSION + make_ramp(5.7, 3.5, 40)), 20)) == {}


@pytest.mark.parametrize(
    ("rows", "inputs"),
    [
        (make_vanishing_rows(7), None),
        (make_vanishing_rows(2), LANGUAGE_MODEL),
        (make_vanishing_rows(2, mean_token_accuracy=1), None),
    ],
)
def test_label_leakage(rows, inputs):
    assert get_only_finding(rows, inputs).kind == "label_leakage"


@pytest.mark.parametrize(
    ("rows", "inputs"),
    [
        (make_vanishing_rows(7), CLASSIFIER),
        (make_vanishing_rows(0.7), None),
        (make_vanishing_rows(7, epoch=make_ramp(0.2, 8, 40)), LANGUAGE_MODEL),
    ],
)
def test_easy_or_memorized_task_is_no_leakage(rows, inputs):
    assert get_onsets(rows, inputs) == {}
