"""Degenerate completions, which are a warning even if the reward increases: it may be exploited."""

from watcher.detection.models import (
    REWARD_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.statistics import get_dense_streak, get_streak, is_at_least, is_at_most, mean
from watcher.history import keys

_MIN_TRUNCATED_ROW_PERCENT = 75


def detect_length_limit(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match if nearly all completions are truncated, in the latest rows and in most before them."""
    thresholds, fractions = (
        context.thresholds,
        context.get_series(keys.TRUNCATED_COMPLETION_FRACTION),
    )
    limit = thresholds.supermajority_fraction
    if not fractions or not mean(fractions.values[-thresholds.baseline_rows :]) >= limit:
        return None
    streak = get_dense_streak(fractions, _MIN_TRUNCATED_ROW_PERCENT, is_at_least, limit)
    if not streak.is_sustained(thresholds):
        return None
    variant = "from_start" if _is_truncated_from_start(context) else None
    return RuleMatch.from_streak(streak)._replace(variant=variant)


def _is_truncated_from_start(context: RuleContext) -> bool:
    thresholds = context.thresholds
    fractions = context.get_series(keys.TRUNCATED_COMPLETION_FRACTION)
    return fractions.values.item(0) >= thresholds.supermajority_fraction


def _recommend_length_remedy(context: RuleContext) -> str:
    if _is_truncated_from_start(context):
        return "Raise max_completion_length, and check that the model generates its EOS token."
    return "Read some completions. Then penalize truncation, or raise max_completion_length."


LENGTH_LIMIT = Rule(
    name="length_limit",
    kind=FindingKind.DEGENERATE_COMPLETIONS,
    severity=Severity.WARNING,
    priority=1,
    training_types=REWARD_BASED_TYPES,
    detector=detect_length_limit,
    message=(
        "Nearly all completions have reached the length limit {period}: likely a reward that "
        "favors length, or too low a limit."
    ),
    message_variants=frozendict(
        from_start=(
            "Nearly all completions have reached the length limit {period}, as they did before "
            "training: likely too low a limit, or the wrong EOS token."
        )
    ),
    remedy=_recommend_length_remedy,
)


def detect_shrunken_completions(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match completions that shrank to a few tokens while the entropy or the gradient vanished."""
    thresholds, length = context.thresholds, context.get_series(keys.COMPLETION_LENGTH)
    if not length:
        return None
    initial_length, row_count = length.values.item(0), thresholds.baseline_rows
    limit = max(
        min(thresholds.short_completion_length, initial_length / 2),
        thresholds.short_completion_fraction * initial_length,
    )
    if not length.values.item(-1) <= limit:
        return None
    streak = get_streak(length, is_at_most, limit)
    has_vanished = any(
        mean(values[-row_count:]) < thresholds.vanished_fraction * mean(values[:row_count])
        for aliases in (keys.ENTROPY, keys.GRADIENT_NORM)
        if len(values := context.get_valid_series(aliases).values)
    )
    if not has_vanished or not streak.is_sustained(thresholds):
        return None
    return RuleMatch.from_streak(streak, initial_length=initial_length)


SHRUNKEN_COMPLETIONS = Rule(
    name="shrunken_completions",
    kind=FindingKind.DEGENERATE_COMPLETIONS,
    severity=Severity.WARNING,
    priority=2,
    training_types=REWARD_BASED_TYPES,
    detector=detect_shrunken_completions,
    message=(
        "Completions have shrunk from {initial_length:.3g} to {latest_value:.3g} tokens {period}, "
        "and the policy has stopped exploring: likely a reward that a short output can exploit."
    ),
    remedy="Read some completions, and check what the reward functions give a minimal one.",
)
