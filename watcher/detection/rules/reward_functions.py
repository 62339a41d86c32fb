"""A reward function that returns no value, or the same value for every completion."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from watcher.detection.models import (
    REWARD_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    resolve_key,
)
from watcher.detection.regression import find_reward_regressions
from watcher.detection.rules.frozen import is_likely_by_chance
from watcher.detection.rules.reward_collapse import REWARD_COLLAPSE_REMEDY
from watcher.detection.statistics import (
    FLOAT32_TOLERANCE,
    WINDOW_SIZE,
    Streak,
    get_constant_streak,
    get_extrema,
    get_step_before,
    get_streak,
    is_at_most,
    is_nonfinite,
    median,
)
from watcher.history import MetricSeries, keys
from watcher.history.series import FloatArray


class MissingRewardCandidate(NamedTuple):
    """The trailing rows in which the reward `key` is null or non-finite."""

    key: str
    streak: Streak


class ConstantRewardCandidate(NamedTuple):
    """The trailing rows in which a reward is equal for all completions.

    Attributes:
        reward: The finite values of the total reward, or of one reward function.
        zero_std_streak: The rows of the reward's standard deviation.
        is_total: Whether `reward` is the total reward.
        is_abrupt: Whether the standard deviation was normal until the streak.
        has_jumped: Whether the reward reached its constant in one unusually large change.
    """

    reward: MetricSeries
    zero_std_streak: Streak
    is_total: bool
    is_abrupt: bool
    has_jumped: bool


def _get_reward_function_keys(context: RuleContext) -> list[str]:
    """Return each function's key: `rewards/NAME/mean`, or `rewards/NAME` in older TRL versions."""
    return sorted(
        key
        for key in context.history.keys
        if key.startswith(keys.REWARD_FUNCTION_PREFIXES)
        and not key.endswith(keys.REWARD_FUNCTION_STD_SUFFIXES)
    )


def _format_reward_name(key: str) -> str:
    if key in keys.REWARD:
        return "The reward"
    return f"The reward from {key.partition('rewards/')[2].removesuffix('/mean')}"


def _get_last_valid_step(series: MetricSeries, onset_index: int) -> int:
    """Return the step two rows before the onset. The row between is a mean that can include it."""
    return get_step_before(series, onset_index - 1) if onset_index else 0


def detect_missing_reward(
    context: RuleContext, is_suppressed: SuppressionCheck[MissingRewardCandidate]
) -> RuleMatch | None:
    """Match a reward function that returns None. TRL logs that as null, and formerly as NaN."""
    history = context.history
    for key in [resolve_key(history, keys.REWARD), *_get_reward_function_keys(context)]:
        if math.isfinite(history.latest_values.get(key, math.nan)):
            continue
        series = history.get_series(key)
        if key in history.latest_values:
            streak = get_streak(series, is_nonfinite)
        else:
            streak = _get_null_streak(history.get_null_series(key), series)
        if not streak.is_sustained(context.thresholds):
            continue
        if not is_suppressed(MissingRewardCandidate(key, streak)):
            finite_series = series.filter_finite()
            last_valid_step = _get_last_valid_step(finite_series, len(finite_series))
            values = {"reward_name": _format_reward_name(key), "period": streak.format_period()}
            return RuleMatch(streak.start_step, last_valid_step, values)
    return None


def _get_null_streak(null_series: MetricSeries, series: MetricSeries) -> Streak:
    """Return the nulls after the last value of `series`."""
    start_index = null_series.count_before_row(series.get_row_index(-1)) if series else 0
    return Streak(null_series, start_index, max_previous_length=0)


def is_task_specific_reward(context: RuleContext, candidate: MissingRewardCandidate) -> bool:
    """Suppress a function that often returns None, as it does for the prompts of other tasks."""
    key, row_count = candidate.key, candidate.streak.row_count
    if key in keys.REWARD:
        return False
    present_count = len(context.history.get_series(key).filter_finite())
    if not present_count:
        return True
    missing_count = context.history.count_rows_with_key(key) - present_count - row_count
    missing_probability = (missing_count + 1) / (missing_count + present_count + 2)
    return is_likely_by_chance(context, missing_probability**row_count)


MISSING_REWARD = Rule(
    name="missing_reward",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=90,
    supersedes=(FindingKind.FROZEN,),
    training_types=REWARD_BASED_TYPES,
    detector=detect_missing_reward,
    suppressions=(is_task_specific_reward,),
    message=(
        "{reward_name} has had no value {period}: likely a reward function that has begun to "
        "return None, as when its service is down."
    ),
    remedy="Check why the reward function returns None, and any service that it calls.",
)


def detect_constant_reward(
    context: RuleContext, is_suppressed: SuppressionCheck[ConstantRewardCandidate]
) -> RuleMatch | None:
    """Match the total reward, or one function's, if it is equal for all completions."""
    for key, std_key in _iterate_reward_key_pairs(context):
        candidate = _find_constant_reward(context, key, std_key)
        if candidate and not is_suppressed(candidate):
            streak = candidate.zero_std_streak
            values = {
                "reward_name": _format_reward_name(key),
                "reward": candidate.reward.values[-1],
                "period": streak.format_period(),
            }
            last_valid_step = _get_last_valid_step(streak.series, streak.start_index)
            return RuleMatch(streak.start_step, last_valid_step, values)
    return None


def detect_constant_reward_after_drop(
    context: RuleContext, is_suppressed: SuppressionCheck[ConstantRewardCandidate]
) -> RuleMatch | None:
    """Match a constant reward if the total reward is also far below its best."""
    match = detect_constant_reward(context, is_suppressed)
    has_dropped = match and any(
        episode.count_points_beyond(episode.margin) for episode in find_reward_regressions(context)
    )
    return match if has_dropped else None


def _iterate_reward_key_pairs(context: RuleContext) -> Iterator[tuple[str, str]]:
    """Yield the keys of the mean and standard deviation, of the total and then of each function."""
    yield resolve_key(context.history, keys.REWARD), resolve_key(context.history, keys.REWARD_STD)
    for key in _get_reward_function_keys(context):
        for suffix in keys.REWARD_FUNCTION_STD_SUFFIXES:
            yield key, key.removesuffix("/mean") + suffix


def _find_constant_reward(
    context: RuleContext, key: str, std_key: str
) -> ConstantRewardCandidate | None:
    if not context.history.latest_values.get(std_key, math.inf) <= FLOAT32_TOLERANCE:
        return None
    reward = context.history.get_series(key).filter_finite()
    streak = _find_zero_std_streak(context, reward, context.history.get_series(std_key))
    if streak is None:
        return None
    is_total = key in keys.REWARD
    if not streak.start_index:
        may_be_saturated = context.is_partial_history and reward.values.item(-1) > 0
        if not is_total or may_be_saturated:
            return None
        return ConstantRewardCandidate(reward, streak, is_total, is_abrupt=False, has_jumped=False)
    is_abrupt = _has_std_dropped_abruptly(context, streak)
    has_jumped = _has_reward_jumped(context, streak, reward)
    # One of several functions can become constant in a valid run, but only gradually.
    if not (is_total or is_abrupt or has_jumped):
        return None
    return ConstantRewardCandidate(reward, streak, is_total, is_abrupt, has_jumped)


def _find_zero_std_streak(
    context: RuleContext, reward: MetricSeries, reward_std: MetricSeries
) -> Streak | None:
    """Return the rows in which `reward` is constant and `reward_std` is 0, if that is sustained."""
    if len(reward) < 2:
        return None
    constant_streak = get_constant_streak(reward)
    if not constant_streak.is_sustained(context.thresholds):
        return None
    # `reward_std` can have been 0 for longer, while different prompts still had different rewards.
    streak = get_streak(reward_std, is_at_most, FLOAT32_TOLERANCE)
    constant_start_index = reward_std.count_before_row(constant_streak.start_row_index)
    start_index = max(streak.start_index, constant_start_index)
    previous_length = max(streak.max_previous_length, start_index - streak.start_index)
    streak = Streak(reward_std, start_index, previous_length)
    return streak if streak.is_sustained(context.thresholds) else None


def _has_std_dropped_abruptly(context: RuleContext, streak: Streak) -> bool:
    """Return whether `reward_std` was normal until `streak`. Learning reduces it gradually."""
    thresholds = context.thresholds
    previous_stds = streak.series.values[: max(streak.start_index - 1, 0)][-WINDOW_SIZE:]
    if len(previous_stds) < thresholds.baseline_rows:
        return False
    zero_std_series = context.get_series(keys.ZERO_STD_GROUP_FRACTION)
    fractions = _get_previous_values(context, streak, zero_std_series)[-thresholds.baseline_rows :]
    min_std = thresholds.abrupt_std_fraction * median(previous_stds)
    return bool(
        previous_stds[-thresholds.frozen_min_rows :].min() > FLOAT32_TOLERANCE
        and previous_stds[-2:].min() > min_std > FLOAT32_TOLERANCE
        and not (fractions > thresholds.abrupt_std_fraction).any()
    )


def _has_reward_jumped(context: RuleContext, streak: Streak, reward: MetricSeries) -> bool:
    """Return whether the change to the constant is far larger than the preceding changes."""
    thresholds, previous_rewards = context.thresholds, _get_previous_values(context, streak, reward)
    if len(previous_rewards) < max(thresholds.baseline_rows, 2):
        return False
    change = abs(reward.values.item(-1) - previous_rewards.item(-1))
    max_previous_change = np.abs(np.diff(previous_rewards)).max()
    return bool(change > thresholds.significance_z_score * max_previous_change + FLOAT32_TOLERANCE)


def _get_previous_values(context: RuleContext, streak: Streak, series: MetricSeries) -> FloatArray:
    """Return the last values of `series` before `streak`, without the row that can include it."""
    end_index = series.count_before_row(streak.series.get_row_index(streak.start_index - 1))
    return series.values[:end_index][-context.thresholds.frozen_min_rows :]


def is_sparse_reward(context: RuleContext, candidate: ConstantRewardCandidate) -> bool:
    """Suppress the initial steps, in which a sparse reward may not have been earned yet.

    A short run is allowed half of its steps. A run without `max_steps` is treated as short.
    """
    streak, max_steps = candidate.zero_std_streak, context.thresholds.sparse_reward_max_steps
    max_steps_for_run = min(max_steps, (context.metadata.max_steps or max_steps) / 2)
    return not streak.start_index and streak.step_count < max_steps_for_run


def is_maximum_reward(context: RuleContext, candidate: ConstantRewardCandidate) -> bool:
    """Suppress a reward that gradually reached its maximum, as a solved task or format does."""
    is_sudden = candidate.is_abrupt and (candidate.is_total or candidate.has_jumped)
    if not candidate.zero_std_streak.start_index or is_sudden:
        return False
    minimum, _, maximum, _ = get_extrema(candidate.reward)
    tolerance = context.thresholds.significant_drop_fraction * (maximum - minimum)
    return maximum - candidate.reward.values.item(-1) <= tolerance + FLOAT32_TOLERANCE


def is_recurring_zero_std(context: RuleContext, candidate: ConstantRewardCandidate) -> bool:
    """Suppress a short streak at a usual reward, which recurs with few prompts per step."""
    thresholds, streak = context.thresholds, candidate.zero_std_streak
    if not streak.start_index or candidate.is_abrupt or candidate.has_jumped:
        return False
    previous_rewards = _get_previous_values(context, streak, candidate.reward)
    is_usual_reward = (
        len(previous_rewards) > 0
        and candidate.reward.values[-1] >= previous_rewards.min() - FLOAT32_TOLERANCE
    )
    is_short = (
        streak.step_count < thresholds.sparse_reward_max_steps
        or streak.row_count < thresholds.sustained_min_rows * streak.max_previous_length
    )
    return is_usual_reward and streak.max_previous_length > 0 and is_short


_CONSTANT_REWARD_SUPPRESSIONS = (is_sparse_reward, is_maximum_reward, is_recurring_zero_std)
_CONSTANT_REWARD_MESSAGE = (
    "{reward_name} has been {reward:.4g} for every completion {period}: likely a reward function "
    "that fails and returns a default, or a policy with only one output."
)

CONSTANT_REWARD_AFTER_DROP = Rule(
    name="constant_reward_after_drop",
    kind=FindingKind.REWARD_COLLAPSE,
    severity=Severity.CRITICAL,
    priority=100,
    supersedes=(FindingKind.FROZEN,),
    training_types=REWARD_BASED_TYPES,
    detector=detect_constant_reward_after_drop,
    suppressions=_CONSTANT_REWARD_SUPPRESSIONS,
    message=_CONSTANT_REWARD_MESSAGE,
    remedy=REWARD_COLLAPSE_REMEDY,
    recommends_lower_learning_rate=True,
)

CONSTANT_REWARD = Rule(
    name="constant_reward",
    kind=FindingKind.FROZEN,
    severity=Severity.CRITICAL,
    priority=110,
    training_types=REWARD_BASED_TYPES,
    detector=detect_constant_reward,
    suppressions=_CONSTANT_REWARD_SUPPRESSIONS,
    message=_CONSTANT_REWARD_MESSAGE,
    remedy="Read some completions, and check that the reward functions score them differently.",
)
