"""The direction of metrics, and the best value of the best model metric."""

import pytest

from tests.support.detection import add_eval_rows, evaluate_rows
from tests.support.files import make_healthy_rows
from watcher.detection import AuxiliaryInputs

EVALUATED_ROWS = add_eval_rows(
    make_healthy_rows(40),
    eval_loss=[2.0, 1.5, 1.2, 1.3],
    eval_f1=[0.5, 0.8, 0.7, 0.6],
    eval_wer=[0.8, 0.5, 0.4, 0.3],
    eval_custom=[9.0, 3.0, 4.0, 5.0],
)


@pytest.mark.parametrize(
    ("best_value", "best_step", "expected"),
    [
        (None, None, ("eval_loss", 1.2)),
        (2.0, 100, ("eval_loss", 1.2)),  # Only the first evaluation was at a checkpoint.
        (0.8, 200, ("eval_f1", 0.8)),
        (0.8, 100, ("eval_wer", 0.3)),  # The job omitted `greater_is_better=False`.
        (3.000000004, 200, ("eval_custom", 3.0)),
        (9.0, None, ("eval_custom", 9.0)),
    ],
)
def test_best_metric_is_inferred_from_state(best_value, best_step, expected):
    result = evaluate_rows(EVALUATED_ROWS, best_metric=best_value, best_step=best_step)

    assert result.best_metric == expected


def test_hyperparameters_define_best_model_metric():
    hyperparameters = {"metric_for_best_model": "custom", "greater_is_better": False}

    result = evaluate_rows(EVALUATED_ROWS, AuxiliaryInputs(hyperparameters=hyperparameters))

    assert result.best_metric == ("eval_custom", 3.0)
    assert result.is_higher_better("eval_custom") is False


@pytest.mark.parametrize(
    ("direction", "metric_keys"),
    [
        (True, ["eval_f1", "eval_rougeL", "reward", "rewards/margins", "eval_exact_match"]),
        (False, ["loss", "eval_wer", "eval_reward_model_loss", "eval_perplexity"]),
        (None, ["learning_rate", "reward_std", "rewards/rejected", "eval_neg_mse", "eval_custom"]),
    ],
)
def test_direction_is_inferred_from_name(direction, metric_keys):
    result = evaluate_rows([])

    for key in metric_keys:
        assert result.is_higher_better(key) is direction, key
