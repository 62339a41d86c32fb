"""Training steps that do not update the weights."""

import math

import numpy as np

from watcher.detection.models import (
    LOSS_BASED_TYPES,
    REWARD_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.regression import HIGHER_IS_BETTER, LOWER_IS_BETTER
from watcher.detection.remedies import FROZEN_WEIGHTS_REMEDY, recommend_policy_gradient_remedy
from watcher.detection.rules.learning_rate import get_warmup_end_step
from watcher.detection.statistics import (
    FLOAT32_TOLERANCE,
    WINDOW_SIZE,
    Streak,
    estimate_std,
    get_constant_streak,
    get_dense_streak,
    get_extrema,
    get_streak,
    is_zero,
    mean,
    median,
)
from watcher.detection.sustained import Sustained
from watcher.history import MetricSeries, keys

_MIN_ZERO_GRADIENT_PERCENT = 95
_MIN_ZERO_GRADIENT_ROWS = 100
_FROZEN_WEIGHTS_CAUSE = "likely no trainable weights, or a loss that is detached from them"


def is_likely_by_chance(context: RuleContext, row_probability: float) -> bool:
    """Return whether an event with `row_probability` is plausible in a history of this length."""
    return not row_probability * len(context.history) <= context.thresholds.frozen_max_p_value


def _has_significant_trend(context: RuleContext, series: MetricSeries, sign: int) -> bool:
    """Return whether the last third of `series` is significantly better than the first."""
    if not series:
        return False
    thresholds, row_count = context.thresholds, min(max(len(series) // 3, 1), WINDOW_SIZE)
    initial_mean, recent_mean = mean(series.values[:row_count]), mean(series.values[-row_count:])
    noise_margin = (
        thresholds.significance_z_score * estimate_std(series.values) * math.sqrt(2 / row_count)
    )
    min_change = max(noise_margin, thresholds.min_improvement * abs(initial_mean))
    return sign * (initial_mean - recent_mean) > min_change


def _get_median_loss(context: RuleContext, streak: Streak) -> float:
    """Return the median absolute loss during `streak`, or NaN if none was logged."""
    losses = streak.get_concurrent_values(context.raw_loss)
    return median(np.abs(losses)) if len(losses) else math.nan


def require_nonzero_loss(context: RuleContext, streak: Streak) -> dict[str, float] | None:
    """Return the message field `median_loss` if the loss during `streak` implies a gradient."""
    median_loss = _get_median_loss(context, streak)
    return {"median_loss": median_loss} if context.loss and median_loss > 0 else None


def has_loss_converged(context: RuleContext, streak: Streak) -> bool:
    """Suppress zero gradients of a converged loss.

    A hinge loss near 0 has no gradient on most steps, and a row logs the gradient of its last step
    only. That develops gradually, so shorter streaks precede it.
    """
    thresholds, median_loss = context.thresholds, _get_median_loss(context, streak)
    if median_loss <= thresholds.converged_loss:
        return True
    is_low = median_loss <= thresholds.converged_loss_fraction * abs(context.loss.values[0])
    previous_length = streak.max_previous_length
    min_rows = thresholds.sustained_min_rows + thresholds.recurrence_factor * previous_length
    return previous_length > 0 and (is_low or streak.row_count < min_rows)


def is_gradient_norm_unmeasured(context: RuleContext, streak: Streak) -> bool:
    """Suppress a norm that was always 0, as DeepSpeed can log it, unless the losses are flat."""
    if streak.start_index:
        return False
    thresholds = context.thresholds
    if context.has_eval_loss_decreased(thresholds.min_early_improvement):
        return True
    return has_train_loss_decreased(context, streak) or (
        len(context.loss) < thresholds.frozen_min_rows
        and len(context.eval_loss.filter_finite()) < 2
    )


ZERO_GRADIENT = Rule(
    name="zero_gradient",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=60,
    training_types=LOSS_BASED_TYPES,
    detector=Sustained(keys.GRADIENT_NORM, is_zero, confirm=require_nonzero_loss),
    suppressions=(has_loss_converged, is_gradient_norm_unmeasured),
    message=(
        "Gradient norm has been exactly 0 {period} although the loss is near {median_loss:.4g}: "
        f"{_FROZEN_WEIGHTS_CAUSE}."
    ),
    remedy=FROZEN_WEIGHTS_REMEDY,
)


def detect_mostly_zero_gradient(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a gradient norm that is 0 in nearly all rows, while the loss is high and flat."""
    thresholds, norms = context.thresholds, context.gradient_norm
    if len(norms) < _MIN_ZERO_GRADIENT_ROWS or all(norms.values[-3:].tolist()) or not context.loss:
        return None
    streak = get_dense_streak(norms, _MIN_ZERO_GRADIENT_PERCENT, is_zero)
    if streak.row_count < _MIN_ZERO_GRADIENT_ROWS:
        return None
    median_loss = _get_median_loss(context, streak)
    if not median_loss > max(thresholds.converged_loss, abs(context.loss.values[0]) / 2):
        return None
    if has_train_loss_decreased(context, streak) or context.has_eval_loss_decreased(
        thresholds.min_early_improvement
    ):
        return None
    return RuleMatch.from_streak(streak, median_loss=median_loss)


MOSTLY_ZERO_GRADIENT = Rule(
    name="mostly_zero_gradient",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=65,
    training_types=LOSS_BASED_TYPES,
    detector=detect_mostly_zero_gradient,
    message=(
        "Gradient norm has been exactly 0 in nearly every row {period} although the loss is near "
        "{median_loss:.4g}: likely gradients that underflow, or a loss that is detached from the "
        "weights."
    ),
    remedy=FROZEN_WEIGHTS_REMEDY,
)


def _is_constant_without_gradient(context: RuleContext, streak: Streak) -> bool:
    """Return whether the loss is constant from the first row, with no gradient and no skipped step.

    A skipped step leaves the learning rate at 0. Together, these indicators need few rows.
    """
    norms, learning_rate = context.gradient_norm, context.learning_rate
    min_rows = context.thresholds.sustained_min_rows * (1 if context.is_complete else 2)
    return (
        not streak.start_index
        and min(streak.row_count, len(norms)) >= min_rows
        and not get_streak(norms, is_zero).start_index
        and not (learning_rate and learning_rate.values[-1] == 0)
    )


def detect_constant_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match a train loss that is identical for `frozen_min_rows` rows."""
    thresholds, losses = context.thresholds, context.loss.values
    if len(losses) < 2 or not math.isclose(losses[-1], losses[-2], rel_tol=FLOAT32_TOLERANCE):
        return None
    streak = get_constant_streak(context.loss)
    is_long = streak.row_count >= thresholds.frozen_min_rows and streak.is_sustained(thresholds)
    if not (is_long or _is_constant_without_gradient(context, streak)) or is_suppressed(streak):
        return None
    is_preference = context.training_type is TrainingType.PREFERENCE
    return RuleMatch.from_streak(streak)._replace(variant="preference" if is_preference else None)


def is_loss_at_lower_bound(context: RuleContext, _streak: Streak) -> bool:
    """Suppress a loss that has decreased to its lower bound, as with label smoothing."""
    thresholds = context.thresholds
    first_loss, latest_loss = context.loss.values[0], context.loss.values[-1]
    return bool(
        abs(latest_loss) <= thresholds.converged_loss
        or latest_loss < first_loss - thresholds.significant_drop_fraction * abs(first_loss)
    )


def is_in_warmup(context: RuleContext, _streak: Streak) -> bool:
    """Suppress a constant loss with a gradient during warm-up, such as a DPO loss of ln 2."""
    norms = context.gradient_norm.values
    return (
        len(norms) > 0
        and norms[-1] > context.thresholds.rounding_tolerance
        and context.loss.get_step(-1) <= get_warmup_end_step(context)
        and not context.is_nearly_complete
    )


CONSTANT_LOSS = Rule(
    name="constant_loss",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=70,
    training_types=LOSS_BASED_TYPES,
    detector=detect_constant_loss,
    suppressions=(is_loss_at_lower_bound, is_in_warmup),
    message=(
        "Loss has been exactly {latest_value:.4g} {period}: likely a model whose output ignores "
        "its input, or weights that are not being updated."
    ),
    message_variants=frozendict(
        preference=(
            "Loss has been exactly {latest_value:.4g} {period}: likely chosen and rejected "
            "completions that are identical or truncated, or frozen weights."
        )
    ),
    remedy=lambda context: (
        "Check that chosen and rejected differ after truncation, and that some parameters are "
        "trainable."
        if context.training_type is TrainingType.PREFERENCE
        else FROZEN_WEIGHTS_REMEDY
    ),
)


def detect_constant_eval_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[Streak]
) -> RuleMatch | None:
    """Match an eval loss that never changed: the only indicator if no gradient norm is logged."""
    thresholds, eval_loss = context.thresholds, context.eval_loss
    if context.gradient_norm or not context.loss or len(eval_loss) < thresholds.frozen_min_evals:
        return None
    streak = get_constant_streak(eval_loss)
    step_count = eval_loss.get_step(-1) - eval_loss.get_step(0)
    if streak.start_index or step_count < thresholds.sustained_min_steps:
        return None
    if eval_loss.values[-1] == 0 or is_suppressed(streak):
        return None
    return RuleMatch.from_streak(streak)


def has_train_loss_decreased(context: RuleContext, _streak: Streak) -> bool:
    """Suppress a constant metric if the train loss decreases, which requires weight updates."""
    return _has_significant_trend(context, context.loss, LOWER_IS_BETTER)


CONSTANT_EVAL_LOSS = Rule(
    name="constant_eval_loss",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=80,
    training_types=LOSS_BASED_TYPES,
    detector=detect_constant_eval_loss,
    suppressions=(has_train_loss_decreased,),
    message=f"Eval loss has been exactly {{latest_value:.6g}} {{period}}: {_FROZEN_WEIGHTS_CAUSE}.",
    remedy=FROZEN_WEIGHTS_REMEDY,
)


def is_explained_by_zero_std_groups(context: RuleContext, streak: Streak) -> bool:
    """Suppress zero gradients that equal rewards explain, as in a solved or sparse task.

    A step has no gradient if each of its groups has zero reward variance. The probability that a
    row ends with such a step is at most the row's fraction of zero-variance groups.
    """
    probabilities = streak.get_concurrent_values(context.get_series(keys.ZERO_STD_GROUP_FRACTION))
    if not len(probabilities):  # Older logs have only the mean `reward_std`, which they lower.
        reward_std = context.get_series(keys.REWARD_STD).filter_finite()
        if not reward_std and not context.reward:  # Equal rewards would make the loss 0 too.
            return not _get_median_loss(context, streak) > context.thresholds.converged_loss
        max_std = get_extrema(reward_std).maximum
        probabilities = 1 - streak.get_concurrent_values(reward_std) / max_std / 2
    if streak.step_count <= streak.row_count:
        # In a row of one step, one group with different rewards should produce a gradient.
        capped = np.minimum(probabilities, context.thresholds.masked_step_probability)
        probabilities = np.where(probabilities < 1 - FLOAT32_TOLERANCE, capped, 1)
    # One row is excluded: the first can have had different rewards before the gradient became 0.
    return is_likely_by_chance(context, float(np.sort(probabilities)[1:].prod()))


def has_policy_changed(context: RuleContext, streak: Streak) -> bool:
    """Suppress a norm that was always 0 while the reward or the KL divergence increases."""
    if streak.start_index:
        return False
    kl_divergence = context.get_series(keys.KL_DIVERGENCE).filter_finite()
    has_drifted = (
        _has_significant_trend(context, kl_divergence, HIGHER_IS_BETTER)
        and kl_divergence.values[-1] > context.thresholds.rounding_tolerance
    )
    return has_drifted or _has_significant_trend(context, context.reward, HIGHER_IS_BETTER)


ZERO_POLICY_GRADIENT = Rule(
    name="zero_policy_gradient",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=120,
    training_types=REWARD_BASED_TYPES,
    detector=Sustained(keys.GRADIENT_NORM, is_zero),
    suppressions=(is_explained_by_zero_std_groups, has_policy_changed),
    message=(
        "Gradient norm has been exactly 0 {period} although rewards differ within groups: likely "
        "no trainable weights, or completions that are all truncated and masked."
    ),
    remedy=recommend_policy_gradient_remedy,
)
