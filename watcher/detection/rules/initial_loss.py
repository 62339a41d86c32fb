"""A loss that stays worse than before training, although it may have decreased in every row."""

import math
from typing import NamedTuple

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
from watcher.detection.remedies import recommend_stable_updates
from watcher.detection.rules.learning_rate import get_warmup_end_step
from watcher.detection.statistics import (
    WINDOW_SIZE,
    downsample_full_range,
    find_crossing_index,
    get_streak,
    is_at_least,
    mean,
)
from watcher.sources.model_config import ModelTask

# The range of the standard deviation of one sample's loss, relative to the mean loss.
_MIN_SAMPLE_NOISE = 0.1
_MAX_SAMPLE_NOISE = 0.5
# Below this loss the maximum is absolute: one easy batch can have a small fraction of the mean.
_MIN_PROPORTIONAL_NOISE_LOSS = 1
_MAX_LOW_LOSS_STD = 1.5
# In nats. No batch is this much easier than the mean for a model that knows only token frequencies.
_MAX_TRIVIAL_MODEL_GAP = 1.5
_DEFAULT_SAMPLE_COUNT = 8  # The Trainer's default batch size.
_MIN_NOISE_ROWS = 3  # For one second difference.
_PREFIX_ROW_COUNTS = (1, 3, 10)
_MIN_PREFIX_STEPS = 3
_MIN_INCREASE_TO_GAP_RATIO = 2  # On a logarithmic scale.


class Baseline(NamedTuple):
    """An early train loss: the mean of `step_count` steps, each of `sample_count` samples."""

    loss: float
    step_count: int
    sample_count: int | None


class LateLosses(NamedTuple):
    """The mean losses of the last two quarters of a run, and the `limit` that both exceed."""

    third_quarter: float
    fourth_quarter: float
    limit: float


def get_baseline(context: RuleContext) -> Baseline | None:
    """Return the loss before the first update: the row of step 1, or else the callback's value."""
    loss, initial_loss = context.loss, context.inputs.initial_loss
    if context.inputs.hyperparameters.get("group_by_length"):
        return None  # The first batch has the longest samples, whose loss is atypical.
    sample_count = initial_loss.sample_count if initial_loss else _get_batch_size(context)
    if loss and loss.get_step(0) <= 1:
        return Baseline(loss.values.item(0), 1, sample_count)
    return Baseline(initial_loss.value, 1, sample_count) if initial_loss else None


def _get_batch_size(context: RuleContext) -> int | None:
    """Return a lower bound of the samples per step, since the device count is unknown."""
    hyperparameters = context.inputs.hyperparameters
    batch_size = int(hyperparameters.get("per_device_train_batch_size", 0))
    return max(batch_size * int(hyperparameters.get("gradient_accumulation_steps", 1)), 0) or None


def get_trivial_loss(context: RuleContext) -> float | None:
    """Return the lowest loss that the frequencies of the classes or tokens plausibly explain."""
    thresholds, (task, class_count) = context.thresholds, context.inputs.model_config
    if class_count is None:
        return None
    if task is ModelTask.LANGUAGE_MODELING:
        return thresholds.unigram_loss_fraction * math.log(class_count)
    return thresholds.trivial_loss_fraction * math.log(class_count)


def has_loss_before_training(context: RuleContext) -> bool:
    return get_baseline(context) is not None or _has_initial_evaluation(context)


def _has_initial_evaluation(context: RuleContext) -> bool:
    return len(context.eval_loss) > 0 and context.eval_loss.get_step(0) == 0


def has_trained_enough(context: RuleContext, baseline: float) -> bool:
    """Return whether the run has outlasted a transient around the peak of the learning rate.

    A loss that is only moderately above `baseline` is given twice as long as one that exploded.
    """
    thresholds, step = context.thresholds, context.loss.get_step(-1)
    if context.is_nearly_complete:
        return step >= thresholds.sustained_min_steps
    min_step = max(thresholds.explosion_min_steps, 2 * get_warmup_end_step(context))
    has_exploded = context.loss.values[-1] > (1 + thresholds.explosion_increase_fraction) * baseline
    return step >= (min_step if has_exploded else 2 * min_step)


def _get_late_losses(context: RuleContext, limit: float) -> LateLosses | None:
    """Return the losses if the latest rows and both of the last quarters exceed `limit`."""
    points = downsample_full_range(context.loss).points
    count = max(len(points) // 4, 1)
    losses = LateLosses(mean(points[-2 * count : -count]), mean(points[-count:]), limit)
    recent_loss = mean(context.loss.values[-min(context.thresholds.baseline_rows, count) :])
    return losses if min(losses.third_quarter, losses.fourth_quarter, recent_loss) > limit else None


def _get_early_loss(context: RuleContext) -> float:
    """Return the mean loss of the quarter of the run that follows the warm-up and the first row."""
    loss, (points, block_size, _) = context.loss, downsample_full_range(context.loss)
    row_count = context.history.count_rows_through(int(get_warmup_end_step(context)))
    start_index = min(max(loss.count_before_row(row_count) // block_size, 1), len(points) // 2)
    return mean(points[start_index:][: max(len(points) // 4, 1)])


def _is_trivial_language_model(context: RuleContext, loss: float) -> bool:
    is_language_model = context.inputs.model_config.task is ModelTask.LANGUAGE_MODELING
    return is_language_model and loss > (get_trivial_loss(context) or math.inf)


def _is_increase_significant(context: RuleContext, baseline: Baseline, late_loss: float) -> bool:
    """Return whether `late_loss` exceeds `baseline` beyond the noise of its few samples.

    Failing that, it may exceed the mean of the first rows, which has less noise and can only be
    raised by the damage.
    """
    loss, z_score = context.loss, context.thresholds.significance_z_score
    max_stable_loss = (1 + context.thresholds.explosion_increase_fraction) * baseline.loss
    if late_loss > max(max_stable_loss, baseline.loss + _MAX_TRIVIAL_MODEL_GAP) and (
        _is_trivial_language_model(context, late_loss)
    ):
        return True
    # The first rows are excluded, because the damage itself would count as noise.
    losses = loss.values[min(len(loss) // 3, len(loss) - _MIN_NOISE_ROWS) :][-WINDOW_SIZE:]
    differences = np.diff(losses, 2)
    row_margin = z_score * math.sqrt(differences @ differences / len(differences) / 6)
    row_margin *= 1 + 2 / len(differences)  # An estimate from few rows can be far too low.
    if baseline.loss > _MIN_PROPORTIONAL_NOISE_LOSS:  # An exploded loss has far more noise.
        row_margin *= max_stable_loss / max(mean(losses), max_stable_loss)
    steps_per_row = max(loss.get_step(-1) - loss.get_step(0), 1) / (len(loss) - 1)
    margin = row_margin * math.sqrt(steps_per_row / baseline.step_count)
    sample_count = (baseline.sample_count or _DEFAULT_SAMPLE_COUNT) * baseline.step_count
    unit_margin = z_score / math.sqrt(sample_count)
    if baseline.sample_count:
        is_proportional = baseline.loss > _MIN_PROPORTIONAL_NOISE_LOSS
        max_std = _MAX_SAMPLE_NOISE * baseline.loss if is_proportional else _MAX_LOW_LOSS_STD
        margin = min(margin, max_std * unit_margin)
    margin = max(margin, _MIN_SAMPLE_NOISE * baseline.loss * unit_margin)
    if late_loss > baseline.loss + margin:
        return True
    if len(loss) < context.thresholds.divergence_min_rows:
        return False
    # The row of step 1 is the baseline itself.
    start_index = int(loss.get_step(0) <= 1)
    min_margin = context.thresholds.initial_loss_increase_fraction * baseline.loss
    return any(
        late_loss - mean(loss.values[start_index : start_index + row_count])
        > max(row_margin / math.sqrt(row_count), min_margin)
        for row_count in _PREFIX_ROW_COUNTS
        if row_count * steps_per_row >= _MIN_PREFIX_STEPS and row_count <= len(loss) // 4
    )


def _match_train_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[LateLosses], baseline: Baseline
) -> RuleMatch | None:
    thresholds, loss = context.thresholds, context.loss
    limit = (1 + thresholds.initial_loss_increase_fraction) * baseline.loss
    if not loss.values.item(-1) > baseline.loss > thresholds.converged_loss:
        return None
    if not has_trained_enough(context, baseline.loss):
        return None
    if (losses := _get_late_losses(context, limit)) is None:
        return None
    late_loss = (losses.third_quarter + losses.fourth_quarter) / 2
    # The damage must be present early. A later or gradual increase can be harder data, which
    # `divergence.py` distinguishes.
    lowest_loss = min(late_loss, _get_early_loss(context))
    if lowest_loss <= limit or not _is_increase_significant(context, baseline, lowest_loss):
        return None
    if is_suppressed(losses):
        return None
    points, block_size, _ = downsample_full_range(loss)
    onset_index = block_size * find_crossing_index(points, (baseline.loss + late_loss) / 2)
    return RuleMatch.from_index(
        loss, onset_index, metric_name="Loss", baseline=baseline.loss, current=losses.fourth_quarter
    )


def _has_eval_set_other_distribution(context: RuleContext, losses: LateLosses) -> bool:
    """Return whether the eval loss at step 0 is no estimate of the train loss before training.

    Damage raises both losses to a similar level, and they then move together.
    """
    loss, eval_loss = context.loss, context.eval_loss
    initial_eval, second_eval, latest_eval = map(eval_loss.values.item, (0, 1, -1))
    gap = losses.fourth_quarter / latest_eval
    if max(gap, 1 / gap) ** _MIN_INCREASE_TO_GAP_RATIO > latest_eval / initial_eval:
        return True
    earlier_losses = loss.values[: max(loss.count_before_row(eval_loss.get_row_index(1)), 1)]
    earlier_loss = mean(earlier_losses[-context.thresholds.baseline_rows :])
    eval_change = latest_eval / second_eval
    tolerance = 1 + context.thresholds.min_improvement
    return eval_change > tolerance * max(losses.fourth_quarter / earlier_loss, 1)


def _match_eval_loss(
    context: RuleContext, is_suppressed: SuppressionCheck[LateLosses]
) -> RuleMatch | None:
    """Match an eval loss above that of step 0. Unlike in overfitting, the train loss is too."""
    eval_loss, initial_loss = context.eval_loss, context.eval_loss.values.item(0)
    limit = (1 + context.thresholds.initial_loss_increase_fraction) * initial_loss
    if not eval_loss.values.item(-1) > limit > context.thresholds.converged_loss:
        return None
    if not has_trained_enough(context, initial_loss):
        return None
    losses = _get_late_losses(context, limit)
    if losses is None or _has_eval_set_other_distribution(context, losses) or is_suppressed(losses):
        return None
    return RuleMatch.from_index(
        eval_loss,
        get_streak(eval_loss, is_at_least, limit).start_index,
        metric_name="Eval loss",
        baseline=initial_loss,
        current=eval_loss.values[-1],
    )


def detect_loss_above_initial(
    context: RuleContext, is_suppressed: SuppressionCheck[LateLosses]
) -> RuleMatch | None:
    """Match a loss whose second half is significantly worse than before training."""
    if len(context.loss) < _MIN_NOISE_ROWS:
        return None
    baseline = get_baseline(context)
    if baseline and (match := _match_train_loss(context, is_suppressed, baseline)):
        return match
    if not _has_initial_evaluation(context):
        return None
    # An eval set from another distribution can degrade while the training succeeds.
    if baseline and not _get_late_losses(context, baseline.loss):
        return None
    return _match_eval_loss(context, is_suppressed)


def detect_loss_above_first_row(
    context: RuleContext, is_suppressed: SuppressionCheck[LateLosses]
) -> RuleMatch | None:
    """Like `detect_loss_above_initial`, if only the mean of the first steps is known."""
    loss = context.loss
    if len(loss) < max(context.thresholds.divergence_min_rows, _MIN_NOISE_ROWS):
        return None
    if loss.values.item(-1) <= loss.values.item(0) or context.is_partial_history:
        return None
    if has_loss_before_training(context) or loss.get_step(0) <= 1:
        return None
    baseline = Baseline(loss.values.item(0), loss.get_step(0), None)
    return _match_train_loss(context, is_suppressed, baseline)


def is_returning_to_initial_loss(context: RuleContext, losses: LateLosses) -> bool:
    """Suppress a loss whose trend reaches the limit within as many steps again, or by the end."""
    step, max_steps = context.loss.get_step(-1), context.metadata.max_steps or math.inf
    quarter_count = min(4 * max(max_steps - step, 0) / step, 4)
    decrease = quarter_count * (losses.third_quarter - losses.fourth_quarter)
    return losses.fourth_quarter - decrease <= losses.limit


def is_eval_loss_near_best(context: RuleContext, _candidate: object) -> bool:
    """Suppress an increase if the eval loss is no worse than when the train loss was low."""
    eval_loss, loss = context.eval_loss.filter_finite(), context.loss
    if len(eval_loss) < 2:
        return False
    first_eval, latest_eval = eval_loss.values.item(0), eval_loss.values.item(-1)
    if latest_eval > (1 + context.thresholds.lost_progress_fraction) * first_eval:
        return False
    # A first evaluation after the damage is no evidence.
    row_count = context.thresholds.baseline_rows
    earlier_losses = loss.values[: loss.count_before_row(eval_loss.get_row_index(0))][-row_count:]
    return not len(earlier_losses) or mean(earlier_losses) < mean(loss.values[-row_count:]) * (
        1 - context.thresholds.lost_progress_fraction
    )


_ABOVE_INITIAL_CAUSE = "likely a learning rate so high that it damaged the model"

ABOVE_INITIAL_LOSS = Rule(
    name="above_initial_loss",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=31,
    exclusive_group="divergence",
    training_types=LOSS_BASED_TYPES,
    detector=detect_loss_above_initial,
    suppressions=(has_data_switched, is_eval_loss_near_best, is_returning_to_initial_loss),
    message=(
        "{metric_name} was {baseline:.4g} before training, has been worse since step "
        f"{{onset_step:,}}, and is near {{current:.4g}}: {_ABOVE_INITIAL_CAUSE}."
    ),
    remedy=recommend_stable_updates,
    recommends_lower_learning_rate=True,
)

ABOVE_FIRST_ROW = Rule(
    name="above_first_row",
    kind=FindingKind.NO_LEARNING,
    severity=Severity.WARNING,
    priority=6,
    training_types=LOSS_BASED_TYPES,
    detector=detect_loss_above_first_row,
    suppressions=ABOVE_INITIAL_LOSS.suppressions,
    message=(
        "Loss was {baseline:.4g} in the first row, has been worse since step {onset_step:,}, "
        f"and is near {{current:.4g}}: {_ABOVE_INITIAL_CAUSE}."
    ),
    remedy=recommend_stable_updates,
    recommends_lower_learning_rate=True,
)
