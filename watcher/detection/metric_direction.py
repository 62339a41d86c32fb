"""Whether higher values of a metric are better, and which metric selects the best checkpoint."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from watcher.detection.statistics import WINDOW_SIZE, get_extrema
from watcher.history import LOG_ROUNDING_TOLERANCE, History, MetricSeries, StateMetadata

_WORD_PATTERN = re.compile(r"[a-z]+1?")
_NEGATION_WORDS = {"neg", "negative"}
_UNDIRECTED_WORDS = {
    *("std", "number", "support", "len", "length", "rejected", "logits", "logps", "frac"),
}
_LOWER_IS_BETTER_WORDS = {
    *("loss", "nll", "ppl", "perplexity", "error", "err", "wer", "cer", "ter", "mse", "rmse"),
    *("mae", "mape", "fid", "ece", "brier", "runtime"),
}
_HIGHER_IS_BETTER_WORDS = {
    *("accuracy", "accuracies", "acc", "f1", "precision", "recall", "specificity", "auc", "auroc"),
    *("bleu", "sacrebleu", "rouge", "rouge1", "rougel", "rougelsum", "meteor", "chrf", "cider"),
    *("map", "mar", "mrr", "ndcg", "iou", "miou", "dice", "psnr", "ssim", "em", "exact", "pass"),
    *("pearson", "pearsonr", "spearman", "spearmanr", "correlation", "mcc", "kappa"),
    *("reward", "rewards", "margin", "margins"),
}


class BestModelMetric(NamedTuple):
    """The metric by which the Trainer selects its best checkpoint (`metric_for_best_model`)."""

    key: str
    higher_is_better: bool | None  # As configured in the Trainer, which can be wrong.


def infer_direction(key: str, best_model_metric: BestModelMetric | None) -> bool | None:
    """Return whether higher values of `key` are better, or None if that is unknown.

    The name takes precedence, because jobs that track `wer` often omit `greater_is_better=False`.
    """
    direction = _infer_direction_from_name(key)
    if direction is None and best_model_metric and best_model_metric.key == key:
        return best_model_metric.higher_is_better
    return direction


@lru_cache(maxsize=4096)
def _infer_direction_from_name(key: str) -> bool | None:
    """Return the direction of the last recognized word, so `eval_reward_model_loss` is a loss."""
    words = _WORD_PATTERN.findall(key.lower())
    if not _NEGATION_WORDS.isdisjoint(words):
        return None
    for word in reversed(words):
        if word in _UNDIRECTED_WORDS:
            return None
        if word in _LOWER_IS_BETTER_WORDS or word in _HIGHER_IS_BETTER_WORDS:
            return word in _HIGHER_IS_BETTER_WORDS
    return None


def find_best_model_metric(
    history: History,
    metadata: StateMetadata,
    hyperparameters: Mapping[str, object],
    eval_keys: list[str],
) -> BestModelMetric | None:
    """Return the metric that `hyperparameters` name, or else one that logged `best_metric`.

    The state file stores the best value, but neither its key nor its direction.
    """
    metric_name = str(hyperparameters.get("metric_for_best_model"))
    configured_key = f"eval_{metric_name.removeprefix('eval_')}"
    greater_is_better = hyperparameters.get("greater_is_better")
    if configured_key in eval_keys and isinstance(greater_is_better, bool):
        return BestModelMetric(configured_key, greater_is_better)

    best_value, best_step = metadata.best_metric, metadata.best_step
    if best_value is None:
        return None
    row_range = None
    if best_step is not None:
        row_range = history.count_rows_through(best_step - 1), history.count_rows_through(best_step)
    tolerance = _get_rounding_tolerance(best_value)
    # Several keys can share a value. The overall score has a shorter name than per-class scores.
    sorted_keys = sorted(eval_keys, key=lambda key: key.count("_") + key.count("/"))
    for key in [configured_key, *sorted_keys]:
        series = history.get_series(key)
        candidates = _get_best_value_candidates(series, row_range)
        if any(abs(value - best_value) <= tolerance for value in candidates):
            # Only evaluations at a checkpoint compete, so the best need not be an extremum.
            values = series.values[-WINDOW_SIZE:]
            below_count = (values < best_value - tolerance).sum()
            above_count = (values > best_value + tolerance).sum()
            direction = None if below_count == above_count else bool(below_count > above_count)
            return BestModelMetric(key, direction)
    return None


def _get_best_value_candidates(
    series: MetricSeries, row_range: tuple[int, int] | None
) -> list[float]:
    """Return the values of `series` in `row_range`, or its extrema if `row_range` is None."""
    if row_range is None:
        extrema = get_extrema(series.filter_finite())
        return [extrema.minimum, extrema.maximum]
    start_index, end_index = map(series.count_before_row, row_range)
    return [*series.values[start_index:end_index].tolist()]


def _get_rounding_tolerance(value: float) -> float:
    """Return the rounding error of `value` in a live log (8 decimals) or event file (float32)."""
    return max(LOG_ROUNDING_TOLERANCE, 1e-7 * abs(value)) if math.isfinite(value) else 0
