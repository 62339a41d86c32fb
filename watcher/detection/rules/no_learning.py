"""A run whose weights are updated, but whose metrics have not improved since its start."""

import math
from collections.abc import Callable
from typing import NamedTuple

from watcher.detection.metric_direction import infer_direction
from watcher.detection.models import (
    LOSS_BASED_TYPES,
    REWARD_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.regression import HIGHER_IS_BETTER, LOWER_IS_BETTER
from watcher.detection.remedies import format_learning_rate
from watcher.detection.rules.evaluation import get_score_keys
from watcher.detection.rules.learning_rate import get_warmup_end_step
from watcher.detection.rules.reward_collapse import is_near_maximum_reward
from watcher.detection.statistics import (
    FLOAT32_TOLERANCE,
    Streak,
    compute_block_means,
    downsample_full_range,
    estimate_robust_std,
    estimate_std,
    get_constant_streak,
    get_extrema,
    get_streak,
    is_at_least,
    is_at_most,
    mean,
)
from watcher.history import MetricSeries, keys
from watcher.history.series import FloatArray

_PREFIX_LENGTHS = (1, 3, 10, 30)


class Plateau(NamedTuple):
    """A series that has not improved since its first value.

    Attributes:
        series: The complete series.
        recent_mean: The mean of its last quarter.
        standard_error: The standard error of the difference between the means of two quarters.
        improvement: How much better its last quarter is than its first.
    """

    series: MetricSeries
    recent_mean: float
    standard_error: float
    improvement: float


def detect_flat_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[Plateau]
) -> RuleMatch | None:
    """Match a train loss that has not decreased since the first row."""
    plateau = _find_plateau(context, context.loss, LOWER_IS_BETTER, estimate_robust_std)
    if plateau is None or is_suppressed(plateau):
        return None
    return RuleMatch.from_index(context.loss, 0, recent_mean=plateau.recent_mean)


def detect_flat_reward(
    context: RuleContext, is_suppressed: SuppressionCheck[Plateau]
) -> RuleMatch | None:
    """Match a reward that has not increased since the first row."""
    plateau = _find_plateau(context, context.reward, HIGHER_IS_BETTER, estimate_std)
    if plateau is None or is_suppressed(plateau):
        return None
    return RuleMatch.from_index(context.reward, 0, recent_mean=plateau.recent_mean)


def _find_plateau(
    context: RuleContext,
    series: MetricSeries,
    sign: int,
    estimate_noise: Callable[[FloatArray], float],
) -> Plateau | None:
    """Return a plateau, unless `series` began worse than its last quarter or was once better."""
    if context.is_partial_history or not has_enough_rows(context, series):
        return None
    if not has_enough_steps(context, series):
        return None
    thresholds, points = context.thresholds, downsample_full_range(series).points
    quarter_length = max(len(points) // 4, 2)
    recent_mean, noise = mean(points[-quarter_length:]), estimate_noise(series.values)
    standard_error = noise * math.sqrt(2 / (len(series) / 4))
    min_change = max(
        _get_min_improvement(context) * abs(recent_mean),
        standard_error * (2 if context.is_nearly_complete else 1),
    )
    improvement = sign * (mean(points[:quarter_length]) - recent_mean)
    if improvement > min_change:
        return None
    # Learning can be complete within the initial rows, so shorter prefixes are compared too.
    min_change = thresholds.min_improvement * abs(recent_mean)
    noise_margin = thresholds.significance_z_score * noise
    for prefix_length in _PREFIX_LENGTHS:
        prefix = series.values[: min(prefix_length, len(series) // 2)]
        prefix_margin = max(min_change, noise_margin / math.sqrt(len(prefix)))
        if sign * (mean(prefix) - recent_mean) > prefix_margin:
            return None
    best_mean = float((sign * compute_block_means(points, quarter_length)).min())
    if sign * recent_mean - best_mean > max(min_change, noise_margin):
        return None
    return Plateau(series, recent_mean, standard_error, improvement)


def has_enough_rows(context: RuleContext, series: MetricSeries) -> bool:
    """Return whether `series` is long enough. Rows that cover many steps have less noise."""
    thresholds = context.thresholds
    min_rows = thresholds.no_learning_min_rows
    if series and series.get_step(-1) >= thresholds.no_learning_min_steps:
        min_rows = thresholds.baseline_rows if context.is_nearly_complete else min_rows // 2
    return len(series) >= max(min_rows, 2)


def has_enough_steps(context: RuleContext, series: MetricSeries) -> bool:
    """Return whether `series` extends far enough past the warm-up to expect an improvement."""
    thresholds, max_steps = context.thresholds, context.metadata.max_steps
    step = series.get_step(-1)
    if step < thresholds.no_learning_floor_steps:
        return False
    steps_since_warmup = step - get_warmup_end_step(context)
    if steps_since_warmup >= thresholds.no_learning_min_steps:
        return True
    has_progressed = not max_steps or step >= thresholds.no_learning_min_progress * max_steps
    return steps_since_warmup > 0 and has_progressed


def _get_min_improvement(context: RuleContext) -> float:
    """Return the relative improvement that counts as learning. An incomplete run needs less."""
    if context.is_nearly_complete:
        return context.thresholds.min_improvement
    return context.thresholds.min_early_improvement


def is_too_noisy_for_trend(context: RuleContext, plateau: Plateau) -> bool:
    """Suppress an early plateau whose standard error is large enough to hide an improvement."""
    thresholds = context.thresholds
    return (
        not context.is_nearly_complete
        and plateau.series.get_step(-1) < thresholds.no_learning_min_steps
        and plateau.standard_error > thresholds.min_improvement * abs(plateau.recent_mean)
    )


def is_improvement_within_noise(context: RuleContext, plateau: Plateau) -> bool:
    """Suppress a small improvement if the noise of small batches could hide a sufficient one."""
    thresholds, magnitude = context.thresholds, abs(plateau.recent_mean)
    hyperparameters = context.inputs.hyperparameters
    batch_size = hyperparameters.get("per_device_train_batch_size")
    is_single_sample = batch_size == hyperparameters.get("gradient_accumulation_steps", 1) == 1
    min_improvement = 0 if is_single_sample else thresholds.min_early_improvement * magnitude
    return (
        plateau.improvement > min_improvement
        and plateau.improvement + 2 * plateau.standard_error
        > thresholds.min_improvement * magnitude
    )


def has_eval_loss_improved(context: RuleContext, _plateau: Plateau) -> bool:
    """Suppress a flat train loss if the eval loss, which has less noise, has decreased."""
    return context.has_eval_loss_decreased(_get_min_improvement(context))


def is_plateau_saturated(context: RuleContext, plateau: Plateau) -> bool:
    """Suppress a reward that has been near its maximum from the start."""
    return is_near_maximum_reward(context, plateau.recent_mean)


FLAT_LOSS = Rule(
    name="flat_loss",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=10,
    training_types=LOSS_BASED_TYPES,
    detector=detect_flat_loss,
    suppressions=(is_too_noisy_for_trend, has_eval_loss_improved, is_improvement_within_noise),
    message=(
        "Loss has not decreased since step {onset_step:,} and is near {recent_mean:.4g}: likely a "
        "wrong learning rate, frozen weights or wrong labels."
    ),
    remedy=lambda context: (
        f"Check {format_learning_rate(context)}, and that the labels match their inputs."
    ),
)

FLAT_REWARD = Rule(
    name="flat_reward",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=40,
    training_types=REWARD_BASED_TYPES,
    detector=detect_flat_reward,
    suppressions=(is_too_noisy_for_trend, is_plateau_saturated),
    message=(
        "Reward has not increased since step {onset_step:,} and is near {recent_mean:.4g}: "
        "likely too low a learning rate, or too noisy a reward."
    ),
    remedy=lambda context: (
        f"Raise {format_learning_rate(context)}, or sample more completions for each step."
    ),
)


def detect_zero_std_groups(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match if nearly all groups have had zero reward variance for `sparse_reward_max_steps`."""
    thresholds = context.thresholds
    if zero_std_fraction := context.get_series(keys.ZERO_STD_GROUP_FRACTION):
        streak = get_streak(zero_std_fraction, is_at_least, thresholds.supermajority_fraction)
    else:
        streak = get_streak(context.get_series(keys.REWARD_STD), is_at_most, FLOAT32_TOLERANCE)
    is_long_enough = (
        streak.is_sustained(thresholds) and streak.step_count >= thresholds.sparse_reward_max_steps
    )
    return RuleMatch.from_streak(streak) if is_long_enough else None


def _recommend_prompt_difficulty(context: RuleContext) -> str:
    rewards = context.reward.values[-context.thresholds.baseline_rows :]
    if len(rewards) and is_near_maximum_reward(context, mean(rewards)):
        return "Use harder prompts: the policy already earns the maximum reward."
    return "Use easier prompts, or a reward that gives partial credit."


ZERO_STD_GROUPS = Rule(
    name="zero_std_groups",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=30,
    training_types=REWARD_BASED_TYPES,
    detector=detect_zero_std_groups,
    message=(
        "Nearly every group's completions have had equal rewards {period}, so there is nothing to "
        "learn from: likely prompts that have become too easy, or are too hard."
    ),
    remedy=_recommend_prompt_difficulty,
)


def detect_constant_scores(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match if all eval scores are constant for at least half of the evaluations.

    The loss does not reveal a classifier that always predicts the majority class: it decreases to
    the entropy of the class prior.
    """
    streaks = {}
    for key in get_score_keys(context):
        if (streak := _find_constant_score_streak(context, key)) is None:
            return None
        streaks[key] = streak
    if not streaks:
        return None
    key, streak = min(streaks.items(), key=lambda item: item[1].row_count)
    min_steps = context.thresholds.sustained_min_steps
    if streak.row_count < streak.start_index or streak.step_count < min_steps:
        return None
    if not has_enough_steps(context, streak.series) or is_suppressed(streak):
        return None
    return RuleMatch.from_streak(streak, key=key)


def _find_constant_score_streak(context: RuleContext, key: str) -> Streak | None:
    """Return the trailing identical values of `key`.

    If some values were identical and none improved on the first, return the complete series.
    """
    min_evals = context.thresholds.frozen_min_evals
    series = context.history.get_series(key).filter_finite()
    streak = get_constant_streak(series)
    if not series or max(streak.row_count, streak.max_previous_length + 1) < min_evals:
        return None
    first_score, extrema = series.values.item(0), get_extrema(series)
    if infer_direction(key, context.best_model_metric) is False:
        improvement = first_score - extrema.minimum
    else:
        improvement = extrema.maximum - first_score
    change = max(improvement, abs(series.values[-1] - first_score))
    if change <= context.thresholds.min_improvement * abs(first_score):
        return streak._replace(start_index=0)
    return streak if streak.row_count >= min_evals else None


def is_loss_decreasing_or_converged(context: RuleContext, streak: Streak) -> bool:
    """Suppress constant scores, as a small eval set gives, while a loss decreases or is near 0."""
    thresholds, train_losses = context.thresholds, context.loss.values
    max_ratio = 1 - thresholds.significant_drop_fraction
    for series in (context.loss, context.eval_loss):
        losses = streak.get_concurrent_values(series)
        row_count = max(len(losses) // 3, 1)
        if len(losses) and mean(losses[-row_count:]) < max_ratio * mean(losses[:row_count]):
            return True
    return (
        len(train_losses) > 0
        and train_losses[-1] < thresholds.converged_loss_fraction * train_losses[0]
    )


CONSTANT_SCORES = Rule(
    name="constant_scores",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=20,
    training_types=LOSS_BASED_TYPES,
    detector=detect_constant_scores,
    suppressions=(is_loss_decreasing_or_converged,),
    message=(
        "No eval score has moved {period}, with {key} at {latest_value:.4g}: likely a model that "
        "predicts the majority class for every sample."
    ),
    remedy=lambda context: (
        f"Lower {format_learning_rate(context)}, or weight the classes, and check the labels."
    ),
)
