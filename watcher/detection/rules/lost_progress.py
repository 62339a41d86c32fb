"""A loss that has lost all its progress: it is above the first logged rows again.

`divergence.py` compares with the best loss, and so misses an explosion in the last rows, an
increase that is small next to a large constant part, and explosions that resemble each other.
"""

import math

import numpy as np

from watcher.detection.data_switches import has_data_switched
from watcher.detection.models import (
    LOSS_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.remedies import recommend_divergence_remedy
from watcher.detection.rules.initial_loss import has_trained_enough, is_eval_loss_near_best
from watcher.detection.statistics import (
    WINDOW_SIZE,
    Streak,
    estimate_robust_std,
    get_dense_streak,
    get_extrema,
    get_streak,
    is_at_least,
    mean,
    median,
)
from watcher.history.series import BoolArray, FloatArray

_STABLE_ROW_COUNT = 16


def _exceeds_or_is_nan(values: FloatArray, limit: float) -> BoolArray:
    return ~(values <= limit)


def _get_first_loss(context: RuleContext) -> float:
    """Return the first loss, or the higher of the first two if the first is that of one batch."""
    return float(context.loss.values[: 2 if context.loss.get_step(0) <= 1 else 1].max())


def _find_confirmed_increase(
    context: RuleContext, fraction: float, min_rows: int, min_evals: int, min_steps: int
) -> Streak | None:
    """Return the trailing losses that are `fraction` above the first, if the eval loss is too."""
    loss, eval_loss, first_loss = context.loss, context.eval_loss, _get_first_loss(context)
    limit, eval_limit = (1 + fraction) * first_loss, (1 + fraction) * eval_loss.values.item(0)
    if loss.values.item(-1) <= limit or eval_loss.values.item(-1) <= eval_limit:
        return None
    streak = get_streak(loss, _exceeds_or_is_nan, limit)
    if streak.row_count < min_rows or streak.step_count < min_steps:
        return None
    eval_count = len(streak.get_concurrent_values(eval_loss))
    eval_streak = get_streak(eval_loss, _exceeds_or_is_nan, eval_limit)
    # An eval loss that was already high, as in overfitting, does not confirm noise in the loss.
    noise = estimate_robust_std(loss.values[: streak.start_index])
    increase = mean(streak.recent_values) - first_loss
    is_significant = increase > context.thresholds.significance_z_score * noise
    return (
        streak if is_significant and min(eval_count, eval_streak.row_count) >= min_evals else None
    )


def detect_confirmed_increase(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match train and eval losses that both exceed their first values, by far or for long."""
    thresholds, loss, eval_loss = context.thresholds, context.loss, context.eval_loss
    if len(eval_loss) < 2 or len(loss) < 2 or context.is_partial_history:
        return None
    if not loss.values.item(-1) > loss.values.item(0) > thresholds.converged_loss:
        return None
    if not 0 < eval_loss.values.item(0) < math.inf:
        return None
    streak = _find_confirmed_increase(
        context, thresholds.confirmed_explosion_fraction, 1, 1, thresholds.explosion_min_steps
    )
    if streak is None:
        streak = _find_confirmed_increase(
            context,
            thresholds.lost_progress_fraction,
            thresholds.explosion_min_rows,
            thresholds.sustained_min_evals,
            thresholds.divergence_min_steps,
        )
        # A moderate increase is a common transient while the learning rate peaks.
        if streak is None or not has_trained_enough(context, loss.values.item(0)):
            return None
    if is_suppressed(streak):
        return None
    # The increase began before the loss passed its first value.
    earliest = get_streak(loss, _exceeds_or_is_nan, loss.values.item(0))
    return RuleMatch.from_streak(
        earliest, first_loss=loss.values[0], eval_loss=eval_loss.values[-1]
    )


CONFIRMED_INCREASE = Rule(
    name="confirmed_increase",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=32,
    exclusive_group="divergence",
    training_types=LOSS_BASED_TYPES,
    detector=detect_confirmed_increase,
    suppressions=(has_data_switched,),
    message=(
        "Loss has been above its first value of {first_loss:.4g} {period} and is at "
        "{latest_value:.4g}, and eval loss increased with it, to {eval_loss:.4g}: likely too high "
        "a learning rate."
    ),
    remedy=recommend_divergence_remedy,
    recommends_lower_learning_rate=True,
)


def detect_confirmed_explosion(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match train and eval losses that doubled together, which undid over half of the progress.

    The first losses of an untrained model are too high for `detect_confirmed_increase`.
    """
    thresholds, loss, eval_loss = context.thresholds, context.loss, context.eval_loss
    if len(eval_loss) < 2 or len(loss) < 2 or context.is_partial_history:
        return None
    factor, best_loss = thresholds.eval_collapse_factor, get_extrema(loss).minimum
    limit = max(factor * best_loss, (loss.values.item(0) + best_loss) / 2)
    if not loss.values.item(-1) > limit > thresholds.converged_loss:
        return None
    streak = get_streak(loss, _exceeds_or_is_nan, limit)
    eval_index = eval_loss.count_before_row(streak.start_row_index)
    if streak.step_count < thresholds.explosion_min_steps or not 0 < eval_index < len(eval_loss):
        return None
    if not eval_loss.values.item(-1) > factor * eval_loss.values.item(eval_index - 1) > 0:
        return None
    previous_loss = median(loss.values[: streak.start_index][-thresholds.explosion_min_rows :])
    if loss.values.item(-1) <= factor * previous_loss or is_suppressed(streak):
        return None
    return RuleMatch.from_streak(
        streak, previous_loss=previous_loss, eval_loss=eval_loss.values[-1]
    )


CONFIRMED_EXPLOSION = Rule(
    name="confirmed_explosion",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=33,
    exclusive_group="divergence",
    training_types=LOSS_BASED_TYPES,
    detector=detect_confirmed_explosion,
    suppressions=(has_data_switched,),
    message=(
        "Loss increased from {previous_loss:.4g} to {latest_value:.4g} {period}, and eval loss "
        "increased with it, to {eval_loss:.4g}: likely too high a learning rate."
    ),
    remedy=recommend_divergence_remedy,
    recommends_lower_learning_rate=True,
)


def detect_lost_progress(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match a smooth loss that decreased by little, and then increased by over twice as much."""
    thresholds, loss = context.thresholds, context.loss
    if len(loss) < thresholds.divergence_min_rows + thresholds.baseline_rows:
        return None
    first_loss, fraction = loss.values.item(0), thresholds.lost_progress_fraction
    if not loss.values.item(-1) > (1 + fraction) * first_loss > 0 or context.is_partial_history:
        return None
    streak = get_streak(loss, _exceeds_or_is_nan, (1 + fraction) * first_loss)
    if not streak.is_sustained(thresholds) or streak.step_count < thresholds.divergence_min_steps:
        return None
    earliest = get_streak(loss, _exceeds_or_is_nan, first_loss)
    stable_losses = loss.values[: earliest.start_index][-WINDOW_SIZE:]
    if len(stable_losses) < thresholds.divergence_min_rows:
        return None
    stable_loss = median(stable_losses)
    progress, increase = first_loss - stable_loss, mean(streak.recent_values) - stable_loss
    min_progress = thresholds.significance_z_score * estimate_robust_std(stable_losses)
    if not min_progress < progress < min(fraction * first_loss, increase / 2):
        return None
    if not has_trained_enough(context, first_loss) or is_suppressed(streak):
        return None
    return RuleMatch.from_streak(earliest, first_loss=first_loss, stable_loss=stable_loss)


LOST_PROGRESS = Rule(
    name="lost_progress",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=35,
    exclusive_group="divergence",
    training_types=LOSS_BASED_TYPES,
    detector=detect_lost_progress,
    suppressions=(has_data_switched, is_eval_loss_near_best),
    message=(
        "Loss decreased from {first_loss:.4g} to {stable_loss:.4g}, but has been above its first "
        "value {period} and is at {latest_value:.4g}: likely too high a learning rate, or a change "
        "in the data."
    ),
    remedy=recommend_divergence_remedy,
    recommends_lower_learning_rate=True,
)


def detect_repeated_explosions(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match a loss that has exploded several times, and is on average far worse than at first."""
    thresholds, loss = context.thresholds, context.loss
    min_rows, factor = thresholds.divergence_min_rows, 1 + thresholds.explosion_increase_fraction
    if len(loss) < _STABLE_ROW_COUNT + min_rows:
        return None
    recent_maximum, first_loss = max(loss.values[-min_rows:].tolist()), loss.values.item(0)
    if not recent_maximum > factor * first_loss > thresholds.converged_loss:
        return None
    initial_losses = loss.values[:_STABLE_ROW_COUNT]
    limit = factor * float(initial_losses.max())
    if recent_maximum < limit or context.is_partial_history:
        return None
    min_percent = round(100 * thresholds.oscillation_row_fraction / 2)
    streak = get_dense_streak(loss, min_percent, is_at_least, limit)
    # Two explosions are distinct only if the loss returned to its initial range between them.
    losses = streak.recent_values
    is_exploded = losses[(losses >= limit) | (losses <= initial_losses.max())] >= limit
    explosion_count = 1 + int(np.count_nonzero(is_exploded[1:] > is_exploded[:-1]))
    if explosion_count < thresholds.explosion_min_rows or is_exploded.sum() < min_rows:
        return None
    if mean(losses) < limit or is_suppressed(streak):
        return None
    return RuleMatch.from_streak(streak, count=explosion_count, peak=losses.max())


REPEATED_EXPLOSIONS = Rule(
    name="repeated_explosions",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=34,
    exclusive_group="divergence",
    training_types=LOSS_BASED_TYPES,
    detector=detect_repeated_explosions,
    suppressions=(has_data_switched, is_eval_loss_near_best),
    message=(
        "Loss has exploded {count} times {period}, up to {peak:.4g}: likely too high a learning "
        "rate."
    ),
    remedy=recommend_divergence_remedy,
    recommends_lower_learning_rate=True,
)
