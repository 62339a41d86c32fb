"""Likelihood displacement: preference training that makes the chosen completions less likely."""

import math
from functools import partial

from watcher.detection.models import (
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.remedies import format_learning_rate
from watcher.detection.statistics import (
    WINDOW_SIZE,
    downsample_full_range,
    estimate_std,
    find_crossing_index,
    mean,
)
from watcher.history import keys

_MIN_WINDOW_ROWS = 2


def detect_displacement(
    severity: Severity, context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match if the chosen log-probability decreased by `displacement_fraction` as margins rose.

    Some decrease is normal. It is critical only if it is twice that, if it is mostly shared with
    the rejected completions, and if the preference is still not learned.
    """
    thresholds, series = context.thresholds, context.get_valid_series(keys.CHOSEN_LOG_PROBABILITY)
    is_critical = severity is Severity.CRITICAL
    fraction = thresholds.displacement_fraction * (2 if is_critical else 1)
    if len(series) < 2 * _MIN_WINDOW_ROWS or not context.loss:
        return None
    row_count = min(max(len(series) // 10, _MIN_WINDOW_ROWS), 2 * thresholds.baseline_rows)

    def get_means(aliases: tuple[str, ...]) -> tuple[float, float]:
        values = context.get_valid_series(aliases).values
        return (mean(values[:row_count]), mean(values[-row_count:])) if len(values) else (0, 0)

    initial, current = get_means(keys.CHOSEN_LOG_PROBABILITY)
    if not current < (1 + fraction) * initial < 0:
        return None
    standard_error = estimate_std(series.values) * math.sqrt(2 / row_count)
    if initial - current < thresholds.significance_z_score * standard_error:
        return None
    # Longer completions have lower log-probabilities too, but no lower rewards.
    initial_reward, reward = get_means(keys.CHOSEN_REWARD)
    initial_margin, margin = get_means(keys.REWARD_MARGIN)
    if reward >= min(initial_reward, 0) or margin <= max(initial_margin, 0):
        return None
    points, block_size, _ = downsample_full_range(series)
    limit = (1 + thresholds.displacement_fraction / 2) * initial
    onset_index = block_size * find_crossing_index(-points, -limit)
    # A short window would make the severity alternate with the noise.
    loss_count = max(len(context.loss) * (len(series) - onset_index) // len(series), 1)
    initial_loss, loss = (
        get_means(keys.LOSS)[0],
        mean(context.loss.values[-WINDOW_SIZE:][-loss_count:]),
    )
    min_decrease = thresholds.displacement_margin_factor * (margin - initial_margin)
    is_severe = (
        initial_reward - reward >= min_decrease
        and loss >= (1 - thresholds.significant_drop_fraction) * initial_loss
        and series.get_step(-1) >= thresholds.divergence_min_steps
    )
    if is_critical and not is_severe:
        return None
    return RuleMatch.from_index(series, onset_index, initial=initial, current=current)


def _define_displacement_rule(severity: Severity, priority: int) -> Rule[None]:
    return Rule(
        name=f"likelihood_displacement_{severity}",
        kind=FindingKind.LIKELIHOOD_DISPLACEMENT,
        severity=severity,
        priority=priority,
        exclusive_group="divergence",
        training_types=frozenset({TrainingType.PREFERENCE}),
        detector=partial(detect_displacement, severity),
        message=(
            "The log-probability of the chosen completions decreased from {initial:.4g} to "
            "{current:.4g} since step {onset_step:,} while margins increased: the model is likely "
            "unlearning both completions of each pair."
        ),
        remedy=lambda context: (
            f"Lower {format_learning_rate(context)}, raise beta, or add an SFT loss on the chosen "
            "completions."
        ),
        recommends_lower_learning_rate=True,
    )


SEVERE_DISPLACEMENT = _define_displacement_rule(Severity.CRITICAL, priority=36)
DISPLACEMENT = _define_displacement_rule(Severity.WARNING, priority=46)
