"""Numerical failure: NaN or infinite values, and a loss of 0 that is logged in place of NaN."""

import math
from typing import NamedTuple

import numpy as np

from watcher.checkpoints.models import CheckpointInfo
from watcher.detection.models import (
    LOSS_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.regression import (
    LOWER_IS_BETTER,
    find_primary_regressions,
    select_finest_episode,
)
from watcher.detection.remedies import recommend_overflow_remedy
from watcher.detection.statistics import (
    Streak,
    get_dense_streak,
    get_step_before,
    get_streak,
    is_nonfinite,
)
from watcher.history import keys
from watcher.history.series import BoolArray, FloatArray

_MIN_NONFINITE_PERCENT = 50


class NonfiniteCandidate(NamedTuple):
    """The evidence of a numerical failure in the latest rows.

    Attributes:
        invalid_losses: The result of `get_invalid_loss_streak`.
        has_nonfinite_gradient: Whether the latest gradient norm is non-finite.
        has_nonfinite_eval: Whether the eval loss became non-finite at the same time.
        is_sustained: Whether the losses or the gradient norms were invalid for enough rows.
    """

    invalid_losses: Streak
    has_nonfinite_gradient: bool
    has_nonfinite_eval: bool
    is_sustained: bool


class ZeroLossCandidate(NamedTuple):
    """Trailing losses that are 0 or non-finite.

    Attributes:
        losses: The streak.
        has_nonfinite_eval: Whether the eval loss became non-finite at the same time.
        can_be_valid: Whether the streak starts with 0, and no non-finite gradient contradicts it.
        gradient_norms: The gradient norms during the streak.
        previous_loss: The smallest absolute loss just before the streak, or None at the first row.
    """

    losses: Streak
    has_nonfinite_eval: bool
    can_be_valid: bool
    gradient_norms: FloatArray
    previous_loss: float | None


def detect_nonfinite(
    context: RuleContext, is_suppressed: SuppressionCheck[NonfiniteCandidate]
) -> RuleMatch | None:
    """Match non-finite weights in the latest checkpoint, or non-finite values in the log."""
    checkpoint = context.inputs.latest_checkpoint
    if checkpoint and checkpoint.weights_are_finite is False:
        return _extend_to_preceding_regression(context, _match_weights(context, checkpoint))
    if _are_latest_values_valid(context):
        return None
    gradients = get_streak(context.gradient_norm, is_nonfinite)
    losses = get_invalid_loss_streak(context)
    if (first_streak := _get_earliest_streak(gradients, losses)) is None:
        return None
    has_nonfinite_gradient = gradients.row_count > 0
    has_nonfinite_eval = _has_concurrent_nonfinite_eval(context, first_streak)
    is_sustained = gradients.is_sustained(context.thresholds) or (
        (has_nonfinite_gradient or bool(losses.recent_values.any()))
        and _has_enough_evidence(context, losses, has_nonfinite_gradient + has_nonfinite_eval)
    )
    if not is_sustained and not (has_nonfinite_gradient and has_nonfinite_eval):
        return None
    candidate = NonfiniteCandidate(losses, has_nonfinite_gradient, has_nonfinite_eval, is_sustained)
    if is_suppressed(candidate):
        return None
    return _extend_to_preceding_regression(context, _match_rows(context, first_streak, losses))


def _are_latest_values_valid(context: RuleContext) -> bool:
    """Return whether the latest loss and gradient norm rule out a failure. This is a fast path."""
    loss = context.raw_loss.values.item(-1) if context.raw_loss else 1.0
    gradient_norm = context.gradient_norm.values.item(-1) if context.gradient_norm else 1.0
    return loss != 0 and math.isfinite(loss) and math.isfinite(gradient_norm)


def _get_earliest_streak(*streaks: Streak) -> Streak | None:
    """Return the non-empty streak with the lowest start step."""
    non_empty_streaks = [streak for streak in streaks if streak.row_count]
    return min(non_empty_streaks, key=lambda streak: streak.start_step, default=None)


def _match_weights(context: RuleContext, checkpoint: CheckpointInfo) -> RuleMatch:
    """Return the match for non-finite weights. Invalid rows before `checkpoint` set the onset."""
    losses = get_invalid_loss_streak(context)
    first_streak = _get_earliest_streak(get_streak(context.gradient_norm, is_nonfinite), losses)
    if first_streak:
        weights_note = f"The weights in {checkpoint.name} are NaN or infinite. "
        match = _match_rows(context, first_streak, losses, weights_note)
        if match.last_valid_step < checkpoint.step:
            return match
    last_valid_step = min(context.inputs.last_finite_weights_step, checkpoint.step - 1)
    values = {"checkpoint_name": checkpoint.name, "cause": _describe_overflow_cause(context)}
    return RuleMatch(checkpoint.step, last_valid_step, values, variant="weights")


def _match_rows(
    context: RuleContext, first_streak: Streak, losses: Streak, weights_note: str = ""
) -> RuleMatch:
    """Return the match for `first_streak`, which is `losses` or the non-finite gradient norms."""
    nonfinite_losses = losses.recent_values[losses.recent_values != 0]
    if first_streak is losses:
        value = "NaN (logged as 0)"
        if len(nonfinite_losses):
            value = _format_nonfinite(nonfinite_losses[-1])
        return RuleMatch.from_streak(losses, weights_note=weights_note, value=value)
    is_logged_as_zero = losses.row_count > 0 and not len(nonfinite_losses)
    match = RuleMatch.from_streak(
        first_streak,
        weights_note=weights_note,
        value=_format_nonfinite(first_streak.recent_values[-1]),
        loss_note=", with the loss logged as 0" if is_logged_as_zero else "",
        cause=_describe_overflow_cause(context),
    )
    return match._replace(variant="gradient")


def _format_nonfinite(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"


def _describe_overflow_cause(context: RuleContext) -> str:
    uses_fp16 = context.inputs.hyperparameters.get("fp16")
    if uses_fp16:
        return "an fp16 overflow, which bf16 or a lower learning rate would avoid"
    other_cause = "fp16" if uses_fp16 is None else "bad data"
    return f"an overflow, from too high a learning rate or {other_cause}"


def _extend_to_preceding_regression(context: RuleContext, match: RuleMatch) -> RuleMatch:
    """Move the onset to that of a preceding regression, and set the field `trend_note`.

    NaN often follows a loss explosion, whose checkpoints are already invalid.
    """
    episode = select_finest_episode(
        [
            episode
            for episode in find_primary_regressions(context)
            if episode.count_points_beyond(episode.margin) > 0
        ]
    )
    if episode is None or episode.onset_step >= match.onset_step:
        return match._replace(values={**match.values, "trend_note": ""})
    is_loss = episode.sign == LOWER_IS_BETTER
    trend = "the loss had been rising" if is_loss else "the reward had been falling"
    step_before_episode = get_step_before(episode.series, episode.onset_index)
    return match._replace(
        onset_step=episode.onset_step,
        last_valid_step=min(step_before_episode, match.last_valid_step),
        values={**match.values, "trend_note": f"; {trend} since step {episode.onset_step:,}"},
    )


def _has_enough_evidence(context: RuleContext, losses: Streak, other_indicator_count: int) -> bool:
    """Return whether `losses` is long enough. Each independent indicator counts as one more row."""
    if not losses.row_count:
        return False
    thresholds = context.thresholds
    # One invalid batch makes a row NaN, but a row is 0 only if all of its batches were invalid.
    covers_many_batches = (
        bool(losses.recent_values[-1] == 0) and losses.step_count >= thresholds.zero_loss_min_steps
    )
    evidence_count = losses.row_count + other_indicator_count + covers_many_batches
    return evidence_count >= thresholds.invalid_loss_min_rows


def _has_concurrent_nonfinite_eval(context: RuleContext, streak: Streak) -> bool:
    """Return whether the eval loss became non-finite together with `streak`, and not earlier."""
    eval_streak = get_streak(context.eval_loss, is_nonfinite)
    if not eval_streak.row_count or not streak.row_count:
        return False
    if not streak.start_index:  # There is no valid row to compare with, so require invalid losses.
        return not len(context.raw_loss.filter_finite_nonzero())
    last_valid_step = streak.series.get_step(streak.start_index - 1)
    return eval_streak.start_index > 0 and eval_streak.start_step >= last_valid_step


def _matches_previous_streaks(context: RuleContext, losses: Streak) -> bool:
    """Return whether the run has recovered from invalid losses of a comparable length."""
    thresholds, previous_length = context.thresholds, losses.max_previous_length
    min_rows = thresholds.invalid_loss_min_rows + thresholds.recurrence_factor * previous_length
    return previous_length > 0 and losses.row_count < min_rows


def has_finite_weights_after_last_gradient(context: RuleContext) -> bool:
    """Return whether a checkpoint at or after the latest gradient norm has finite weights."""
    checkpoint = context.inputs.latest_checkpoint
    return (
        checkpoint is not None
        and bool(checkpoint.weights_are_finite)
        and checkpoint.step >= context.gradient_norm.get_step(-1)
    )


def is_skipped_step(context: RuleContext, candidate: NonfiniteCandidate) -> bool:
    """Suppress isolated non-finite gradients if later weights are finite: the step was skipped."""
    return not candidate.is_sustained and has_finite_weights_after_last_gradient(context)


def is_recurring_nonfinite_loss(context: RuleContext, candidate: NonfiniteCandidate) -> bool:
    """Suppress streaks like earlier ones, which data with many masked batches produces."""
    has_other_indicator = candidate.has_nonfinite_gradient or candidate.has_nonfinite_eval
    return not has_other_indicator and _matches_previous_streaks(context, candidate.invalid_losses)


def is_only_loss_invalid(context: RuleContext, losses: Streak) -> bool:
    """Return whether the NaN `losses` recur next to gradient norms that are finite and vary."""
    if not losses.max_previous_length or not losses.recent_values.all():
        return False
    norms = context.gradient_norm.values[-context.thresholds.baseline_rows :]
    return bool(
        len(norms) > 1 and 0 < norms.min() <= norms.max() < math.inf and norms[-1] != norms[-2]
    )


def has_finite_gradients(context: RuleContext, candidate: NonfiniteCandidate) -> bool:
    """Suppress a NaN that only the logged loss has, as from the mean of an empty subset."""
    return not candidate.has_nonfinite_eval and is_only_loss_invalid(
        context, candidate.invalid_losses
    )


NONFINITE = Rule(
    name="nonfinite",
    kind=FindingKind.NONFINITE,
    severity=Severity.CRITICAL,
    priority=10,
    supersedes_all=True,
    detector=detect_nonfinite,
    suppressions=(is_skipped_step, is_recurring_nonfinite_loss, has_finite_gradients),
    message=(
        "{weights_note}Loss has been {value} {period}: likely an overflow, or batches whose labels "
        "are all masked{trend_note}."
    ),
    message_variants=frozendict(
        gradient=(
            "{weights_note}Gradient norm has been {value} {period}{loss_note}: likely "
            "{cause}{trend_note}."
        ),
        weights=(
            "The weights in {checkpoint_name} are NaN or infinite, although the log does not show "
            "it: likely {cause}{trend_note}."
        ),
    ),
    remedy=recommend_overflow_remedy,
    recommends_lower_learning_rate=True,
)


def detect_frequent_nonfinite_loss(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a loss that is non-finite in most of the recent rows, without being critical."""
    loss, row_count = context.raw_loss, context.thresholds.frozen_min_rows
    if len(context.loss) == len(loss) or np.isfinite(loss.values[-row_count:]).all():
        return None
    streak = get_dense_streak(loss, _MIN_NONFINITE_PERCENT, is_nonfinite)
    return RuleMatch.from_streak(streak) if streak.row_count >= row_count else None


LOSS_NONFINITE = Rule(
    name="loss_nonfinite",
    kind=FindingKind.LOSS_NONFINITE,
    severity=Severity.WARNING,
    priority=3,
    detector=detect_frequent_nonfinite_loss,
    message=(
        "Loss has been NaN or infinite in most rows {period} although training continues: likely "
        "a mean over an empty part of the batch. The loss cannot show a divergence."
    ),
    remedy="Check for batches that lack labels, or one of the two kinds of example in KTO.",
)


def detect_zero_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[ZeroLossCandidate]
) -> RuleMatch | None:
    """Match trailing losses of exactly 0."""
    loss = context.raw_loss
    if not len(loss) or loss.values[-1] != 0:
        return None
    streak = get_streak(loss, _is_zero_or_nonfinite)
    candidate = _create_zero_loss_candidate(context, streak)
    if not _has_enough_evidence(context, streak, candidate.has_nonfinite_eval):
        return None
    if is_suppressed(candidate):
        return None
    start_index = streak.start_index
    previous_note = f", straight from {loss.values[start_index - 1]:.4g}" if start_index else ""
    match = RuleMatch.from_streak(streak, previous_note=previous_note)
    if start_index and not len(context.gradient_norm):
        # The row in which NaN begins has a plausible mean, so it does not confirm its own step.
        eval_loss = context.eval_loss.filter_finite()
        confirmed_step = max(
            loss.get_step(start_index - 2) + 1 if start_index > 1 else 0,
            eval_loss.get_step(-1) if eval_loss else 0,
        )
        match = match._replace(last_valid_step=min(confirmed_step, match.last_valid_step))
    return _extend_to_preceding_regression(context, match)


def get_invalid_loss_streak(context: RuleContext) -> Streak:
    """Return the trailing losses that are non-finite, or are 0 without having converged to 0."""
    loss = context.raw_loss
    streak = get_streak(loss, _is_zero_or_nonfinite)
    if not streak.row_count or loss.values[streak.start_index] != 0:
        return streak
    candidate = _create_zero_loss_candidate(context, streak)
    are_zeros_valid = candidate.can_be_valid and (
        context.training_type is TrainingType.POLICY
        or any(is_valid(context, candidate) for is_valid in _VALID_ZERO_SUPPRESSIONS)
    )
    if are_zeros_valid:
        return streak._replace(start_index=get_streak(loss, is_nonfinite).start_index)
    return streak


def _is_zero_or_nonfinite(losses: FloatArray) -> BoolArray:
    return ~np.logical_and(np.isfinite(losses), losses)


def _create_zero_loss_candidate(context: RuleContext, streak: Streak) -> ZeroLossCandidate:
    losses, start_index = streak.series.values, streak.start_index
    min_rows = context.thresholds.invalid_loss_min_rows
    gradient_norms = streak.get_concurrent_values(context.gradient_norm)
    min_gradient_count = min_rows if start_index else 1
    has_nonfinite_gradients = (
        len(gradient_norms) >= min_gradient_count
        and not np.isfinite(gradient_norms[-min_gradient_count:]).any()
    )
    previous_losses = losses[:start_index][-min_rows:].tolist()
    return ZeroLossCandidate(
        losses=streak,
        has_nonfinite_eval=_has_concurrent_nonfinite_eval(context, streak),
        can_be_valid=losses.item(start_index) == 0 and not has_nonfinite_gradients,
        gradient_norms=gradient_norms,
        previous_loss=min((abs(loss) for loss in previous_losses if abs(loss) > 0), default=None),
    )


def _is_previous_loss_at_most(
    context: RuleContext, candidate: ZeroLossCandidate, limit: float
) -> bool:
    """Return whether the loss was at most `limit` and `converged_loss` before the zeros."""
    return (
        candidate.can_be_valid
        and not candidate.has_nonfinite_eval
        and candidate.previous_loss is not None
        and candidate.previous_loss <= context.thresholds.converged_loss
        and candidate.previous_loss <= limit
    )


def is_preference_loss_saturated(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress zeros next to finite, positive reward margins. NaN would affect the margins too."""
    latest_values = context.history.latest_values
    if not candidate.can_be_valid or not any(key in latest_values for key in keys.REWARD_MARGIN):
        return False
    margins = candidate.losses.get_concurrent_values(context.get_series(keys.REWARD_MARGIN))
    return len(margins) > 0 and 0 < margins[-1] < math.inf


def is_zero_since_resume(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress a partial history that starts at 0: the loss may have converged before it."""
    return (
        candidate.can_be_valid
        and not candidate.has_nonfinite_eval
        and candidate.previous_loss is None
        and context.is_partial_history
    )


def is_loss_rounded_to_zero(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress zeros after a very small loss, because transformers 4 logs four decimals."""
    return _is_previous_loss_at_most(context, candidate, context.thresholds.rounding_tolerance)


def has_varying_gradient(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress zeros with a gradient norm that varies. DeepSpeed repeats it for skipped steps."""
    previous_loss, norms = candidate.previous_loss, candidate.gradient_norms
    has_converged = previous_loss is None or previous_loss <= context.thresholds.converged_loss
    if not candidate.can_be_valid or not has_converged:
        return False
    positive_norms = norms[np.isfinite(norms) & (norms > 0)]
    return len(positive_norms) > 0 and (
        len(norms) == 1 or positive_norms.min() != positive_norms.max()
    )


def is_converged_hinge_loss(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress zeros without a gradient after a large decrease, as a hinge loss produces."""
    if candidate.previous_loss is None or candidate.gradient_norms.any():
        return False
    limit = context.thresholds.converged_loss_fraction * abs(context.loss.values[0])
    return _is_previous_loss_at_most(context, candidate, limit)


def is_recurring_zero_loss(context: RuleContext, candidate: ZeroLossCandidate) -> bool:
    """Suppress streaks like earlier ones, which data with many masked batches produces."""
    return not candidate.has_nonfinite_eval and _matches_previous_streaks(context, candidate.losses)


# The suppressions that establish that the loss really is 0.
_VALID_ZERO_SUPPRESSIONS = (
    is_preference_loss_saturated,
    is_zero_since_resume,
    is_loss_rounded_to_zero,
    has_varying_gradient,
    is_converged_hinge_loss,
)


def _recommend_zero_loss_remedy(context: RuleContext) -> str:
    remedy = "Check that truncation or the collator leaves some labels."
    norms = context.gradient_norm.values
    if len(norms) and norms[-1] == 0:  # An overflow would make the gradient non-finite.
        return remedy
    return f"{remedy} If so, the loss overflowed. {recommend_overflow_remedy(context)}"


ZERO_LOSS = Rule(
    name="zero_loss",
    kind=FindingKind.ZERO_LOSS,
    severity=Severity.CRITICAL,
    priority=20,
    supersedes_all=True,
    training_types=LOSS_BASED_TYPES,
    detector=detect_zero_loss,
    suppressions=(*_VALID_ZERO_SUPPRESSIONS, is_recurring_zero_loss),
    message=(
        "Loss has been exactly 0 {period}{previous_note}: likely NaN, which the Trainer logs as 0, "
        "or batches whose labels are all masked{trend_note}."
    ),
    remedy=_recommend_zero_loss_remedy,
)
