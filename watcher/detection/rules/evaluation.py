"""Evaluation metrics that degrade while the training metrics are normal."""

import math
import re
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from watcher.detection.metric_direction import infer_direction
from watcher.detection.models import (
    LOSS_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.statistics import (
    WINDOW_SIZE,
    estimate_robust_std,
    find_streak_start,
    get_extrema,
    get_streak,
    is_nonfinite,
    mean,
)
from watcher.history import MetricSeries

_NON_SCORE_PATTERN = re.compile(r"loss|runtime|_time|per_second|len|token|entropy|_std|_kl|ratio|/")


class OverfitCandidate(NamedTuple):
    """An increase of the eval loss from its minimum.

    Attributes:
        eval_loss: The finite eval losses.
        latest_increase: The increase at the latest evaluation.
        sustained_increase: The smallest increase among the last few evaluations.
    """

    eval_loss: MetricSeries
    latest_increase: float
    sustained_increase: float


def get_score_keys(context: RuleContext) -> list[str]:
    """Return the keys of the eval scores.

    More than `max_score_count` scores are treated as per-class scores, of which some always
    fluctuate. Only the best model metric is returned then.
    """
    max_count = context.thresholds.max_score_count
    score_keys = list(islice(filter(_is_score_key, context.eval_keys), max_count + 1))
    if len(score_keys) > max_count:
        score_keys = []
    metric = context.best_model_metric
    if metric and not metric.key.endswith("loss") and metric.key not in score_keys:
        score_keys.append(metric.key)
    return score_keys


@lru_cache(maxsize=4096)
def _is_score_key(key: str) -> bool:
    return not _NON_SCORE_PATTERN.search(key)


def detect_overfit(
    context: RuleContext, is_suppressed: SuppressionCheck[OverfitCandidate]
) -> RuleMatch | None:
    """Match an eval loss that stays above its minimum while the train loss decreases."""
    min_evals, eval_loss = context.thresholds.sustained_min_evals, context.eval_loss.filter_finite()
    best_loss, best_index, _, _ = get_extrema(eval_loss)
    later_losses = eval_loss.values[best_index + 1 :]
    margin = context.thresholds.overfit_increase_fraction * abs(best_loss)
    if len(later_losses) < min_evals or later_losses[-1] <= best_loss + margin:
        return None
    sustained_loss = float(later_losses[-min_evals - 1 :].min())
    if sustained_loss <= best_loss + margin / 2:
        return None
    train_losses = _find_train_loss_decrease(context, eval_loss.get_row_index(best_index))
    candidate = OverfitCandidate(
        eval_loss, later_losses[-1] - best_loss, sustained_loss - best_loss
    )
    if train_losses is None or is_suppressed(candidate):
        return None
    onset_step = eval_loss.get_step(best_index)
    values = {
        "best_loss": best_loss,
        "latest_loss": later_losses[-1],
        "previous_train_loss": train_losses[0],
        "train_loss": train_losses[1],
    }
    if best_score := _find_best_score_after(context, onset_step):
        key, score, step = best_score
        values |= {"score_key": key, "score": score, "score_step": step}
        return RuleMatch(onset_step, step, values, variant="score_improved")
    return RuleMatch(onset_step, onset_step, values, None if onset_step else "never_improved")


def _find_train_loss_decrease(context: RuleContext, row_index: int) -> tuple[float, float] | None:
    """Return the mean train loss at `row_index` and now, if it has decreased."""
    losses = context.raw_loss.filter_finite()
    # The best evaluation can precede the first loss row, which is then used instead.
    split_index = max(losses.count_before_row(row_index), 1)
    if split_index >= len(losses):
        return None
    row_count = min(max(min(split_index, len(losses) - split_index) // 4, 1), WINDOW_SIZE)
    previous_mean = mean(losses.values[split_index - row_count : split_index])
    recent_mean = mean(losses.values[-row_count:])
    return (previous_mean, recent_mean) if recent_mean < previous_mean else None


def _find_best_score_after(context: RuleContext, step: int) -> tuple[str, float, int] | None:
    """Return the key, best value and best step of the best model metric, if it is after `step`.

    Without a best model metric, a run's only score is used.
    """
    metric, score_keys = context.best_model_metric, get_score_keys(context)
    only_key = score_keys[0] if len(score_keys) == 1 else None
    key = metric.key if metric else only_key
    if key not in score_keys or (higher_is_better := infer_direction(key, metric)) is None:
        return None
    series = context.history.get_series(key).filter_finite()
    if not series:
        return None
    extrema = get_extrema(series)
    best_index = extrema.maximum_index if higher_is_better else extrema.minimum_index
    best_step = series.get_step(best_index)
    return (key, series.values.item(best_index), best_step) if best_step > step else None


def is_increase_within_noise(context: RuleContext, candidate: OverfitCandidate) -> bool:
    """Suppress an increase within the noise: the minimum of many evaluations is an outlier."""
    thresholds, losses = context.thresholds, candidate.eval_loss.values
    return (
        len(losses) > thresholds.baseline_rows
        and candidate.sustained_increase
        < thresholds.overfit_noise_factor * estimate_robust_std(losses)
    )


def is_increase_negligible(context: RuleContext, candidate: OverfitCandidate) -> bool:
    """Suppress a small absolute increase: an eval loss near 0 can double without any effect."""
    return candidate.latest_increase < context.thresholds.overfit_min_increase


def _recommend_overfit_remedy(context: RuleContext) -> str:
    eval_loss = context.eval_loss.filter_finite()
    if eval_loss.get_step(get_extrema(eval_loss).minimum_index) == 0:
        return "Check that the eval set resembles the training data, or train on some such data."
    if context.is_complete:
        return "Use the best checkpoint, and train for fewer steps or on more data next time."
    return "Stop training, unless the target metric is still improving."


_OVERFIT_MESSAGE_PREFIX = (
    "Eval loss has risen from {best_loss:.4g} to {latest_loss:.4g} since step {onset_step:,} while "
    "train loss fell from {previous_train_loss:.4g} to {train_loss:.4g}"
)

OVERFIT = Rule(
    name="overfit",
    kind=FindingKind.OVERFIT,
    severity=Severity.WARNING,
    priority=50,
    training_types=LOSS_BASED_TYPES,
    detector=detect_overfit,
    suppressions=(is_increase_within_noise, is_increase_negligible),
    message=f"{_OVERFIT_MESSAGE_PREFIX}: the model is likely memorizing its training data.",
    message_variants=frozendict(
        score_improved=(
            f"{_OVERFIT_MESSAGE_PREFIX}, "
            "but {score_key} went on improving, to {score:.4g} at step {score_step:,}: the model "
            "is likely growing overconfident rather than worse, so go by that score."
        ),
        never_improved=(
            f"{_OVERFIT_MESSAGE_PREFIX}. It was lowest before training: likely an eval set that "
            "differs from the training data."
        ),
    ),
    remedy=_recommend_overfit_remedy,
    recommends_earlier_checkpoint=True,
)


def detect_nonfinite_eval_loss(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a latest eval loss that is NaN or infinite."""
    if not len(context.eval_loss) or math.isfinite(context.eval_loss.values[-1]):
        return None
    return RuleMatch.from_streak(get_streak(context.eval_loss, is_nonfinite))


EVAL_NONFINITE = Rule(
    name="eval_nonfinite",
    kind=FindingKind.EVAL_NONFINITE,
    severity=Severity.WARNING,
    priority=60,
    detector=detect_nonfinite_eval_loss,
    message=(
        "Eval loss has not been finite {period} although training continues: likely an eval "
        "sample whose labels are all masked, or an fp16 overflow."
    ),
    remedy=lambda context: (
        "Check for an eval sample without labels"
        + ("." if context.inputs.hyperparameters.get("fp16") is False else ", or an fp16 overflow.")
    ),
    recommends_earlier_checkpoint=True,
)


def detect_eval_collapse(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match the first score that stays worse than its best by `eval_collapse_factor`."""
    for key in get_score_keys(context):
        if match := _match_score_collapse(context, key):
            return match
    return None


def _match_score_collapse(context: RuleContext, key: str) -> RuleMatch | None:
    thresholds, series = context.thresholds, context.history.get_series(key).filter_finite()
    minimum, _, maximum, _ = get_extrema(series)
    if len(series) <= thresholds.sustained_min_evals or minimum < 0:
        return None
    lower_limit = maximum / thresholds.eval_collapse_factor
    # An error rate near 0 doubles easily, so it must also exceed its initial value.
    upper_limit = max(minimum * thresholds.eval_collapse_factor, series.values[0])
    if lower_limit <= series.values[-1] <= upper_limit:
        return None
    higher_is_better = infer_direction(key, context.best_model_metric)
    if higher_is_better is None:
        higher_is_better = _infer_direction_from_trend(context, series)
    if higher_is_better is None:
        return None
    scores = series.values[-WINDOW_SIZE:]
    is_collapsed = scores < lower_limit if higher_is_better else scores > upper_limit
    collapsed_count = len(scores) - find_streak_start(is_collapsed)
    if collapsed_count < thresholds.sustained_min_evals:
        return None
    return RuleMatch.from_index(
        series,
        len(series) - collapsed_count,
        key=key,
        best_score=maximum if higher_is_better else minimum,
        latest_score=scores[-1],
    )


def _infer_direction_from_trend(context: RuleContext, series: MetricSeries) -> bool | None:
    """Return whether the initial scores increase, or None without a consistent trend.

    Scores improve at the start of a run, so that trend is the better direction.
    """
    thresholds = context.thresholds
    eval_count = min(thresholds.direction_eval_count, len(series) - thresholds.sustained_min_evals)
    scores = series.values[:eval_count]
    signs = np.sign(scores[1:] - scores[:-1]).tolist()
    increase_count, decrease_count = signs.count(1), signs.count(-1)
    if 2 * min(increase_count, decrease_count) >= max(increase_count, decrease_count):
        return None
    return bool(increase_count > decrease_count)


EVAL_COLLAPSE = Rule(
    name="eval_collapse",
    kind=FindingKind.EVAL_COLLAPSE,
    severity=Severity.WARNING,
    priority=70,
    detector=detect_eval_collapse,
    message=(
        "Since step {onset_step:,}, {key} has collapsed from {best_score:.4g} to "
        "{latest_score:.4g} although training continues: likely degenerate predictions, or an "
        "incorrect evaluation."
    ),
    remedy="Read some predictions, and check the code that scores them.",
    recommends_earlier_checkpoint=True,
)
