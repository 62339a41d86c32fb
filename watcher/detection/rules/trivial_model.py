"""A loss that only a trivial model would have: that of the class prior, or one of nearly 0."""

import math

import numpy as np

from watcher.detection.data_switches import has_data_switched
from watcher.detection.models import (
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.remedies import format_learning_rate, recommend_stable_updates
from watcher.detection.rules.initial_loss import (
    get_baseline,
    get_trivial_loss,
    is_eval_loss_near_best,
)
from watcher.detection.rules.no_learning import has_enough_rows, has_enough_steps
from watcher.detection.statistics import (
    downsample_full_range,
    estimate_std,
    get_extrema,
    mean,
    median,
)
from watcher.history import keys
from watcher.sources.model_config import ModelTask

_SUPERVISED = frozenset({TrainingType.SUPERVISED})
# If the task is unknown, a first loss above that of 20 equally likely classes suggests tokens.
_MIN_TOKEN_LOSS = math.log(20)


def detect_prior_plateau(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a loss at the level of the class prior that has not decreased in three quarters."""
    thresholds, loss, trivial_loss = context.thresholds, context.loss, get_trivial_loss(context)
    if trivial_loss is None or not has_enough_rows(context, loss):
        return None
    points, block_size, _ = downsample_full_range(loss)
    count = max(len(points) // 4, 1)
    recent_mean, config = mean(points[-count:]), context.inputs.model_config
    # A loss far above that of a uniform guess has another scale, such as a sum over batches.
    max_loss = (1 + thresholds.significant_drop_fraction) * math.log(config.class_count or 1)
    if not trivial_loss < recent_mean < max_loss or not has_enough_steps(context, loss):
        return None
    if mean(points[count : 2 * count]) > (1 + thresholds.min_improvement) * recent_mean:
        return None
    if not context.is_nearly_complete and loss.get_step(-1) < thresholds.no_learning_min_steps:
        return None
    unit = "tokens" if config.task is ModelTask.LANGUAGE_MODELING else "classes"
    return RuleMatch.from_index(
        loss, count * block_size, recent_mean=recent_mean, count=config.class_count, unit=unit
    )


PRIOR_PLATEAU = Rule(
    name="prior_plateau",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=25,
    training_types=_SUPERVISED,
    detector=detect_prior_plateau,
    message=(
        "Loss has not decreased since step {onset_step:,} and is near {recent_mean:.4g}, little "
        "better than a guess among {count:,} {unit}: likely a model that predicts only their "
        "frequencies."
    ),
    remedy=lambda context: (
        f"Lower {format_learning_rate(context)}, and check that the labels match their inputs."
    ),
)


def detect_incomplete_recovery(
    context: RuleContext, is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a loss that exploded, and has only returned to about that of an untrained model."""
    thresholds, loss = context.thresholds, context.loss
    if len(loss) <= thresholds.explosion_min_rows:
        return None
    factor, (first_loss, second_loss) = 1 + thresholds.explosion_increase_fraction, loss.values[:2]
    max_recovered_loss = thresholds.trivial_loss_fraction * first_loss
    if loss.values.item(-1) < max_recovered_loss and second_loss < factor * first_loss:
        return None
    if not get_extrema(loss).maximum > factor * first_loss > thresholds.converged_loss:
        return None
    if context.is_partial_history:
        return None
    if (trivial_loss := get_trivial_loss(context)) is None:
        baseline = get_baseline(context)
        # A first row that averages part of the explosion does not show the untrained loss.
        untrained_loss = first_loss if second_loss < factor * first_loss else 0
        trivial_loss = thresholds.trivial_loss_fraction * (
            baseline.loss if baseline else untrained_loss
        )
    points, block_size, _ = downsample_full_range(loss)
    recent_points = points[-max(len(points) // 10, 1) :]
    if (recent_mean := mean(recent_points)) < trivial_loss:
        return None
    noise_margin = thresholds.significance_z_score * estimate_std(recent_points)
    is_exploded = points > factor * max(first_loss, recent_mean) + noise_margin
    # Rows of few steps are noisy, so more of them must have exploded, within a short interval.
    steps_per_point = loss.get_step(-1) / len(points)
    is_coarse = thresholds.explosion_min_rows * steps_per_point >= thresholds.explosion_min_steps
    min_count = thresholds.explosion_min_rows if is_coarse else thresholds.divergence_min_rows
    if np.convolve(is_exploded, np.ones(3 * min_count)).max() < min_count or is_suppressed(None):
        return None
    onset_index = block_size * int(is_exploded.argmax())
    return RuleMatch.from_index(loss, onset_index, peak=points.max(), recent_mean=recent_mean)


INCOMPLETE_RECOVERY = Rule(
    name="incomplete_recovery",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=5,
    training_types=_SUPERVISED,
    detector=detect_incomplete_recovery,
    suppressions=(has_data_switched, is_eval_loss_near_best),
    message=(
        "Loss exploded at step {onset_step:,}, up to {peak:.4g}. It is near {recent_mean:.4g} "
        "again, which may be no better than a trivial model: likely too high a learning rate."
    ),
    remedy=recommend_stable_updates,
    recommends_lower_learning_rate=True,
)


def detect_label_leakage(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a language model's loss that nearly vanished before any sample was repeated."""
    thresholds, loss, initial_loss = context.thresholds, context.loss, context.inputs.initial_loss
    if len(loss) < thresholds.explosion_min_rows:
        return None
    first_loss = max(loss.values.item(0), initial_loss.value if initial_loss else 0)
    limit = thresholds.leakage_loss_fraction * first_loss
    # One row can be an outlier in either direction, so this only excludes clear cases quickly.
    if not 0 < loss.values.item(-1) < thresholds.converged_loss_fraction * first_loss:
        return None
    task, history = context.inputs.model_config.task, context.history
    if task is None and not any(map(history.count_rows_with_key, keys.TOKEN_ACCURACY)):
        limit = min(limit, thresholds.converged_loss) if first_loss > _MIN_TOKEN_LOSS else 0
    epochs = history.get_series("epoch")
    epoch_count = int(epochs.values.searchsorted(1, side="right"))
    if task is ModelTask.CLASSIFICATION or not epoch_count:
        return None
    end_index = loss.count_before_row(epochs.get_row_index(epoch_count - 1) + 1)
    row_count = min(thresholds.baseline_rows, end_index // 2)
    if not row_count or (final_loss := median(loss.values[:end_index][-row_count:])) > limit:
        return None
    points, block_size, _ = downsample_full_range(loss)
    onset_index = min(block_size * int((points <= limit).argmax()), end_index - 1)
    return RuleMatch.from_index(loss, onset_index, first_loss=first_loss, final_loss=final_loss)


LABEL_LEAKAGE = Rule(
    name="label_leakage",
    kind=FindingKind.LABEL_LEAKAGE,
    severity=Severity.WARNING,
    priority=45,
    training_types=_SUPERVISED,
    detector=detect_label_leakage,
    message=(
        "Loss decreased from {first_loss:.4g} to {final_loss:.4g} within the first epoch, by step "
        "{onset_step:,}: likely labels that the model can copy from its input, or only padding "
        "and end tokens as labels."
    ),
    remedy="Decode the unmasked labels of one batch, and check their shift and the attention mask.",
)
