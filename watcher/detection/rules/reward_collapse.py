"""A policy whose reward has dropped, or whose entropy or completion length is degenerate.

The limits for entropy and length are relative to the run's first row, so a run that began with an
extreme value does not match.
"""

import math
from typing import NamedTuple

from watcher.detection.data_switches import is_declared_data_switch
from watcher.detection.models import (
    REWARD_BASED_TYPES,
    Detector,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    Suppression,
    SuppressionCheck,
)
from watcher.detection.regression import (
    HIGHER_IS_BETTER,
    Regression,
    RegressionEpisode,
    estimate_reward_noise,
    find_reward_regressions,
    get_reward_margins,
)
from watcher.detection.remedies import format_learning_rate
from watcher.detection.statistics import (
    WINDOW_SIZE,
    Predicate,
    Streak,
    estimate_robust_std,
    get_extrema,
    get_max_streak_length,
    get_streak,
    is_at_least,
    is_at_most,
    mean,
    median,
)
from watcher.history import MetricSeries, keys

REWARD_COLLAPSE_REMEDY = (
    "Check the reward functions and some completions. Then try a lower learning rate."
)


class LimitViolation(NamedTuple):
    """The trailing values of a metric for which `predicate(values, limit)` is true."""

    streak: Streak
    predicate: Predicate
    limit: float


def detect_empty_completions(
    context: RuleContext, is_suppressed: SuppressionCheck[LimitViolation]
) -> RuleMatch | None:
    """Match completions that consist of an end token, even if that avoids a length penalty."""
    length = context.get_series(keys.COMPLETION_LENGTH)
    limit = context.thresholds.empty_completion_length
    if not length or not length.values.item(0) > 2 * limit:
        return None
    return _match_violation(context, is_suppressed, length, is_at_most, limit)


def detect_short_completions(
    context: RuleContext, is_suppressed: SuppressionCheck[LimitViolation]
) -> RuleMatch | None:
    """Match completions of at most `short_completion_fraction` of their initial length."""
    thresholds, length = context.thresholds, context.get_series(keys.COMPLETION_LENGTH)
    if not length or not length.values.item(0) > 2 * thresholds.empty_completion_length:
        return None
    limit = thresholds.short_completion_fraction * length.values.item(0)
    return _match_violation(context, is_suppressed, length, is_at_most, limit)


def detect_entropy_collapse(
    context: RuleContext, is_suppressed: SuppressionCheck[LimitViolation]
) -> RuleMatch | None:
    """Match an entropy of at most `low_entropy_fraction` of its initial value."""
    thresholds, entropy = context.thresholds, context.get_series(keys.ENTROPY)
    if not entropy or not (initial_entropy := entropy.values.item(0)) > 0:
        return None
    limit = thresholds.low_entropy_fraction * initial_entropy
    if not entropy.values.item(-1) <= limit or not context.reward:
        return None
    streak = get_streak(entropy, is_at_most, limit)
    if not streak.is_sustained(thresholds) and not _is_entropy_near_zero(context, streak):
        return None
    if is_suppressed(LimitViolation(streak, is_at_most, limit)):
        return None
    return RuleMatch.from_streak(streak, reward=context.reward.values[-1])


def detect_entropy_explosion(
    context: RuleContext, is_suppressed: SuppressionCheck[LimitViolation]
) -> RuleMatch | None:
    """Match an entropy that has doubled, and has increased by `entropy_explosion_nats`."""
    entropy = context.get_series(keys.ENTROPY)
    if not entropy or not (initial_entropy := entropy.values.item(0)) > 0:
        return None
    limit = initial_entropy + max(initial_entropy, context.thresholds.entropy_explosion_nats)
    return _match_violation(context, is_suppressed, entropy, is_at_least, limit)


def detect_truncated_completions(
    context: RuleContext, is_suppressed: SuppressionCheck[LimitViolation]
) -> RuleMatch | None:
    """Match if `supermajority_fraction` of the completions reach the maximum length."""
    truncated_fraction = context.get_series(keys.TRUNCATED_COMPLETION_FRACTION)
    limit = context.thresholds.supermajority_fraction
    if not truncated_fraction or not truncated_fraction.values.item(0) < limit / 2:
        return None
    return _match_violation(context, is_suppressed, truncated_fraction, is_at_least, limit)


def _match_violation(
    context: RuleContext,
    is_suppressed: SuppressionCheck[LimitViolation],
    series: MetricSeries,
    predicate: Predicate,
    limit: float,
) -> RuleMatch | None:
    """Return a match if `predicate(values, limit)` is sustained, in a run that logs a reward."""
    if not predicate(series.values.item(-1), limit) or not context.reward:
        return None
    streak = get_streak(series, predicate, limit)
    if not streak.is_sustained(context.thresholds):
        return None
    if is_suppressed(LimitViolation(streak, predicate, limit)):
        return None
    return RuleMatch.from_streak(streak, reward=context.reward.values[-1])


def _is_entropy_near_zero(context: RuleContext, streak: Streak) -> bool:
    """Return whether the entropy is so low that further steps would add no evidence."""
    thresholds = context.thresholds
    limit = thresholds.collapsed_entropy_fraction * streak.series.values.item(0)
    return get_max_streak_length(streak.recent_values <= limit) >= thresholds.sustained_min_rows


def _get_streak_reward(context: RuleContext, streak: Streak) -> float:
    """Return the higher of the median and the latest reward. `REWARD_DROP` handles decreases."""
    rewards = streak.get_concurrent_values(context.reward)
    latest_reward = mean(context.reward.values[-context.thresholds.baseline_rows :])
    return max(latest_reward, median(rewards) if len(rewards) else -math.inf)


def is_near_maximum_reward(context: RuleContext, reward: float) -> bool:
    """Return whether `reward` is near the run's maximum, and large relative to `reward_std`."""
    fraction, row_count = (
        context.thresholds.saturated_std_fraction,
        context.thresholds.baseline_rows,
    )
    stds = context.get_series(keys.REWARD_STD).filter_finite().values
    if not len(stds) or reward < (1 - fraction) * get_extrema(context.reward).maximum:
        return False
    # A policy with a single output has no variance either, so the initial rows are included.
    typical_std = max(mean(stds[-row_count:]), mean(stds[:row_count]) / 2)
    return typical_std < fraction * reward


def is_reward_saturated(context: RuleContext, violation: LimitViolation) -> bool:
    """Suppress a change in a policy whose reward cannot improve much further."""
    return is_near_maximum_reward(context, _get_streak_reward(context, violation.streak))


def has_reward_improved(context: RuleContext, violation: LimitViolation) -> bool:
    """Suppress a change if the reward is higher than when the metric was halfway to its limit."""
    thresholds, rewards = context.thresholds, context.reward.values
    streak, series = violation.streak, violation.streak.series
    midpoint = (series.values.item(0) + violation.limit) / 2
    midpoint_index = get_streak(series, violation.predicate, midpoint).start_index
    midpoint_row_index = series.get_row_index(min(midpoint_index, streak.start_index))
    split_index = context.reward.count_before_row(midpoint_row_index)
    previous_rewards = rewards[: max(split_index, 1)][-thresholds.baseline_rows :]
    current_reward = _get_streak_reward(context, streak)
    noise = estimate_robust_std(rewards[: max(split_index, 2 * thresholds.baseline_rows)])
    min_increase = max(
        2 * noise / math.sqrt(len(previous_rewards)),
        thresholds.min_improvement * abs(current_reward),
    )
    return current_reward - mean(previous_rewards) > min_increase


def has_reward_improved_without_drop(context: RuleContext, violation: LimitViolation) -> bool:
    """Like `has_reward_improved`, unless a current reward regression began with the violation."""
    if not has_reward_improved(context, violation):
        return False
    start_index = context.reward.count_before_row(violation.streak.start_row_index)
    max_onset_index = start_index + context.thresholds.baseline_rows
    episodes = find_reward_regressions(context)
    return not any(episode.onset_index <= max_onset_index for episode in episodes)


def has_reward_variance(context: RuleContext, violation: LimitViolation) -> bool:
    """Suppress a low but nonzero entropy while the rewards within groups still differ."""
    streak = violation.streak
    fractions = streak.get_concurrent_values(context.get_series(keys.ZERO_STD_GROUP_FRACTION))
    return (
        len(fractions) > 0
        and mean(fractions) < context.thresholds.supermajority_fraction
        and not _is_entropy_near_zero(context, streak)
    )


def _define_degeneration_rule(
    *,
    name: str,
    priority: int,
    detector: Detector[LimitViolation],
    suppressions: tuple[Suppression[LimitViolation], ...] = (),
    prefix: str,
    remedy: str,
) -> Rule[LimitViolation]:
    """Return a rule for one form of degeneration, whose message starts with `prefix`."""
    return Rule(
        name=name,
        kind=FindingKind.REWARD_COLLAPSE,
        severity=Severity.CRITICAL,
        priority=priority,
        exclusive_group="degeneration",
        training_types=REWARD_BASED_TYPES,
        detector=detector,
        suppressions=suppressions,
        message=(
            f"{prefix} "
            "{period}, with the reward at {reward:.4g}: likely too high a learning rate, or a "
            "reward that the policy can exploit."
        ),
        remedy=lambda context: f"{remedy}, or lower {format_learning_rate(context)}.",
        recommends_lower_learning_rate=True,
    )


EMPTY_COMPLETIONS = _define_degeneration_rule(
    name="empty_completions",
    priority=40,
    detector=detect_empty_completions,
    prefix="Completions have been empty",
    remedy="Give an empty completion the lowest reward",
)
SHORT_COMPLETIONS = _define_degeneration_rule(
    name="short_completions",
    priority=41,
    detector=detect_short_completions,
    suppressions=(has_reward_improved, is_reward_saturated),
    prefix="Completions have shrunk to {latest_value:.3g} tokens",
    remedy="Weaken any length penalty",
)
ENTROPY_COLLAPSE = _define_degeneration_rule(
    name="entropy_collapse",
    priority=42,
    detector=detect_entropy_collapse,
    suppressions=(has_reward_variance, has_reward_improved_without_drop, is_reward_saturated),
    prefix="Entropy has been near 0",
    remedy="Add an entropy bonus or a KL penalty",
)
ENTROPY_EXPLOSION = _define_degeneration_rule(
    name="entropy_explosion",
    priority=43,
    detector=detect_entropy_explosion,
    suppressions=(has_reward_improved,),
    prefix="Entropy has exploded to {latest_value:.3g}",
    remedy="Reduce any entropy bonus, add a KL penalty",
)
TRUNCATED_COMPLETIONS = _define_degeneration_rule(
    name="truncated_completions",
    priority=44,
    detector=detect_truncated_completions,
    suppressions=(has_reward_improved, is_reward_saturated),
    prefix="Nearly all completions have reached the length limit",
    remedy="Penalize truncated completions",
)


def is_reward_drop_sustained(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Return whether the reward is beyond the episode's margin for enough rows and steps."""
    thresholds = context.thresholds
    rolling_mean = episode.rolling_mean[episode.start_point_index :]
    low_count = max(
        get_max_streak_length(rolling_mean > episode.best_value + episode.margin),
        episode.count_points_beyond(episode.margin),
    )
    # A policy that changed within few steps also recovers within few steps.
    early_min_steps = max(episode.onset_step / 4, thresholds.early_reward_drop_min_steps)
    min_steps = min(thresholds.reward_drop_min_steps, early_min_steps)
    return (
        low_count >= thresholds.reward_drop_min_rows
        and episode.estimate_step_count(low_count) >= min_steps
    )


def is_drop_insignificant(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a drop within the standard error, as after outliers in a noisy or sparse reward."""
    thresholds, rewards = context.thresholds, context.reward.values
    onset_index = episode.onset_index
    baseline_row_count = thresholds.baseline_rows * episode.downsampled.block_size
    start_index = max(min(episode.best_end_index, onset_index) - baseline_row_count, 0)
    rewards_before = rewards[start_index:onset_index][:WINDOW_SIZE]
    rewards_after = rewards[onset_index:][-WINDOW_SIZE:]
    standard_error = estimate_reward_noise(rewards, onset_index) * math.sqrt(
        1 / len(rewards_before) + 1 / len(rewards_after)
    )
    return mean(rewards_before) - mean(rewards_after) < thresholds.reward_z_score * standard_error


def is_reward_recovering(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a recent drop that is being regained, as after a new stage of a curriculum."""
    thresholds = context.thresholds
    is_recent = context.reward.get_step(-1) - episode.onset_step < thresholds.recovery_max_steps
    return is_recent and episode.has_recovered_by(thresholds.recovery_fraction)


def is_prompt_distribution_shift(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a drop if the policy is unchanged, and its reward is above the initial one."""
    rewards = context.reward.values[episode.onset_index :][-WINDOW_SIZE:]
    drop = -episode.best_value - mean(rewards[len(rewards) // 2 :])
    max_drop = (1 - context.thresholds.significant_drop_fraction) * episode.progress
    return drop < max_drop and _is_policy_stable(context, episode)


def _is_policy_stable(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Return whether entropy and completion length are logged, and similar to before `episode`."""
    row_count, factor = context.thresholds.baseline_rows, context.thresholds.stable_policy_factor
    onset_row_index = context.reward.get_row_index(episode.onset_index)
    for series in (context.get_series(keys.ENTROPY), context.get_series(keys.COMPLETION_LENGTH)):
        if not (split_index := series.count_before_row(onset_row_index)):
            return False
        previous_mean = mean(series.values[:split_index][-row_count:])
        if not previous_mean / factor < mean(series.values[-row_count:]) < previous_mean * factor:
            return False
    return True


REWARD_DROP = Rule(
    name="reward_drop",
    kind=FindingKind.REWARD_COLLAPSE,
    severity=Severity.CRITICAL,
    priority=130,
    training_types=REWARD_BASED_TYPES,
    detector=Regression(
        keys.REWARD, HIGHER_IS_BETTER, get_reward_margins, is_reward_drop_sustained
    ),
    suppressions=(
        is_declared_data_switch,
        is_drop_insignificant,
        is_reward_recovering,
        is_prompt_distribution_shift,
    ),
    message=(
        "Reward decreased from {best_value:.4g} to {current_value:.4g} since step {onset_step:,} "
        "and has not recovered: likely too high a learning rate, or a failing reward function."
    ),
    remedy=REWARD_COLLAPSE_REMEDY,
    recommends_lower_learning_rate=True,
)
