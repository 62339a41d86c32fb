"""A learning rate that is 0, or whose schedule has restarted."""

import math
from typing import NamedTuple

import numpy as np

from watcher.detection.models import (
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.statistics import WINDOW_SIZE, Streak, estimate_std, is_zero, mean
from watcher.detection.sustained import Sustained
from watcher.history import LOG_ROUNDING_TOLERANCE, MetricSeries, keys
from watcher.history.series import FloatArray

_RELATIVE_TOLERANCE = 1e-3  # Learning rates can be printed with four significant digits.


class ScheduleSummary(NamedTuple):
    """The shape of a learning rate series.

    Attributes:
        warmup_row_count: The number of warm-up rows, or None while the rate is still increasing.
        maximum: The highest learning rate.
        is_decreasing: Whether the latest change was a decrease.
        increase_count: How often an increase has followed a decrease.
        last_increase_index: The index in the series of the latest such increase.
        maximum_before_increase: The highest learning rate before `last_increase_index`.
    """

    warmup_row_count: int | None = None
    maximum: float = 0
    is_decreasing: bool = False
    increase_count: int = 0
    last_increase_index: int = 0
    maximum_before_increase: float = 0


def summarize_schedule(learning_rate: MetricSeries) -> ScheduleSummary:
    return learning_rate.aggregate(_update_schedule_summary)


def _update_schedule_summary(
    previous: ScheduleSummary | None, rates: FloatArray, first_new_index: int
) -> ScheduleSummary:
    warmup_row_count, maximum, is_decreasing, increase_count, increase_index, previous_maximum = (
        previous or ScheduleSummary()
    )
    if warmup_row_count is None:
        # Values are compared two rows apart, because a skipped fp16 step repeats a value.
        start_index = max(first_new_index - 2, 0)
        earlier_rates, later_rates = rates[start_index:-2], rates[start_index + 2 :]
        plateau_offsets = ((later_rates <= earlier_rates) & (earlier_rates > 0)).nonzero()[0]
        if len(plateau_offsets):
            warmup_row_count = start_index + plateau_offsets.item(0) + 1
    start_index = max(first_new_index, 1)
    differences = rates[start_index:] - rates[start_index - 1 : -1]
    change_offsets = differences.nonzero()[0]
    is_decrease = np.concatenate([[is_decreasing], differences[change_offsets] < 0])
    increase_offsets = change_offsets[is_decrease[:-1] > is_decrease[1:]]
    if len(increase_offsets):
        increase_count += len(increase_offsets)
        increase_index = start_index + increase_offsets.item(-1)
        rates_before_increase = rates[first_new_index:increase_index]
        previous_maximum = float(np.fmax.reduce(rates_before_increase, initial=maximum))
    return ScheduleSummary(
        warmup_row_count,
        float(np.fmax.reduce(rates[first_new_index:], initial=maximum)),
        bool(is_decrease[-1]),
        increase_count,
        increase_index,
        previous_maximum,
    )


def get_warmup_end_step(context: RuleContext) -> float:
    """Return the step at which the warm-up ended or is configured to end, or inf if unknown."""
    row_count = summarize_schedule(context.learning_rate).warmup_row_count
    if row_count is not None:
        return context.learning_rate.get_step(row_count - 1) if row_count > 1 else 0
    if len(context.learning_rate) > 1:
        return math.inf
    return _get_configured_warmup_steps(context)


def _get_configured_warmup_steps(context: RuleContext) -> float:
    # In transformers 5, `warmup_steps` below 1 is a ratio.
    hyperparameters = context.inputs.hyperparameters
    warmup = float(hyperparameters.get("warmup_steps") or hyperparameters.get("warmup_ratio") or 0)
    return warmup * (context.metadata.max_steps or 0) if warmup < 1 else warmup


def is_schedule_complete(context: RuleContext, streak: Streak) -> bool:
    """Suppress zeros that begin after `completion_fraction` of `max_steps`."""
    min_step = context.thresholds.completion_fraction * (context.metadata.max_steps or math.inf)
    return streak.start_index > 0 and streak.start_step >= min_step


def is_learning_rate_rounded_to_zero(_context: RuleContext, streak: Streak) -> bool:
    """Suppress zeros that follow the smallest value that a live log can represent."""
    index = streak.start_index
    return index > 0 and bool(streak.series.values[index - 1] == LOG_ROUNDING_TOLERANCE)


def is_other_group_learning(context: RuleContext, streak: Streak) -> bool:
    """Suppress zeros while the model may be learning: the Trainer logs only the first group's rate.

    If the rate has always been 0, only a lack of progress shows that no other group has one.
    """
    thresholds = context.thresholds
    eval_losses = streak.get_concurrent_values(context.eval_loss.filter_finite())
    if len(eval_losses) > 1 and eval_losses[-1] == eval_losses[0]:
        return False
    is_always_zero = not streak.start_index
    if (
        len(eval_losses) > 1
        and eval_losses[-1] < (1 - thresholds.min_early_improvement) * eval_losses[0]
    ):
        return True
    is_policy = context.training_type is TrainingType.POLICY
    series, sign = (context.reward, -1) if is_policy else (context.loss, 1)
    start_index = series.count_before_row(streak.start_row_index)
    row_count = min((len(series) - start_index) // 3, WINDOW_SIZE)
    if not row_count:
        return False
    recent_values = series.values[start_index:][-row_count:]
    noise = estimate_std(series.values[start_index:][-2 * row_count :])
    # A rate that became 0 is nearly always that of every group, so it needs strong evidence.
    z_score, min_fraction = thresholds.significance_z_score, thresholds.significant_drop_fraction
    if is_always_zero:
        z_score, min_fraction = 1, thresholds.min_early_improvement
    # Learning can be complete within the first rows, so those are compared separately.
    for count, factor in ((row_count, z_score), (1, thresholds.significance_z_score)):
        initial_mean = mean(series.values[start_index : start_index + count])
        min_change = max(
            factor * noise * math.sqrt(1 / count + 1 / row_count),
            min_fraction * abs(initial_mean),
        )
        if sign * (initial_mean - mean(recent_values)) > min_change:
            return True
    norms = context.gradient_norm.values
    return (
        is_always_zero
        and streak.step_count
        < thresholds.zero_learning_rate_steps + _get_configured_warmup_steps(context)
        and not context.is_nearly_complete
        and context.inputs.hyperparameters.get("learning_rate") != 0
        and (not len(norms) or 0 < norms[-1] < math.inf)
    )


LR_ZERO = Rule(
    name="lr_zero",
    kind=FindingKind.LR_ZERO,
    severity=Severity.CRITICAL,
    priority=50,
    supersedes=(FindingKind.FROZEN,),
    detector=Sustained(keys.LEARNING_RATE, is_zero),
    suppressions=(is_schedule_complete, is_learning_rate_rounded_to_zero, is_other_group_learning),
    message=(
        "Learning rate has been 0 {period}, so nothing is learned: likely a schedule shorter than "
        "the run, or an optimizer that skips each step."
    ),
    remedy="Check the scheduler's length, and whether the optimizer skips every step.",
)


def detect_schedule_restart(
    context: RuleContext, is_suppressed: SuppressionCheck[int]
) -> RuleMatch | None:
    """Match a schedule that has begun again. The candidate is the index of its first value."""
    schedule, rates = summarize_schedule(context.learning_rate), context.learning_rate.values
    if not schedule.increase_count:
        return None
    # A restart either increases to the schedule's peak, or drops to the start of its warm-up.
    index = schedule.last_increase_index
    has_dropped = _is_abrupt_drop(rates[:index][-3:], context.thresholds.restart_drop_factor)
    if has_dropped or _repeats_initial_learning_rates(rates, index - 1):
        index -= 1
    elif not _repeats_initial_learning_rates(rates, index):
        return None
    if is_suppressed(index):
        return None
    return RuleMatch.from_index(
        context.learning_rate, index, previous_rate=rates[index - 1], restart_rate=rates[index]
    )


def _is_abrupt_drop(rates: FloatArray, factor: float) -> bool:
    """Return whether the last of `rates` dropped by `factor`, faster than a steady decay does."""
    first_rate, previous_rate, last_rate = rates[0], rates[-2], rates[-1]
    return bool(
        previous_rate > factor * last_rate
        and previous_rate - last_rate > factor * (first_rate - previous_rate)
    )


def _repeats_initial_learning_rates(rates: FloatArray, index: int) -> bool:
    """Return whether the two values at `index` equal the first two of `rates`.

    `logging_first_step` adds an initial row, so the values at offset 1 are compared too.
    """
    pair = rates[index : index + 2]
    return (
        index > 2
        and len(pair) == 2
        and any(
            np.allclose(pair, rates[offset : offset + 2], rtol=_RELATIVE_TOLERANCE, atol=0)
            for offset in (0, 1)
        )
    )


def is_cyclic_schedule(context: RuleContext, restart_index: int) -> bool:
    """Suppress a restart that is repeated, configured or at the end of a decay, unless resumed."""
    learning_rate = context.learning_rate
    previous_step = learning_rate.get_step(restart_index - 1)
    restart_step = learning_rate.get_step(restart_index)
    if any(previous_step <= step < restart_step for step in context.inputs.resume_steps):
        return False
    schedule = summarize_schedule(learning_rate)
    decayed_learning_rate = (1 - context.thresholds.completion_fraction) * schedule.maximum
    return (
        schedule.increase_count > 1
        or "restart" in str(context.inputs.hyperparameters.get("lr_scheduler_type"))
        or bool(learning_rate.values[restart_index - 1] <= decayed_learning_rate)
    )


LR_RESTART = Rule(
    name="lr_restart",
    kind=FindingKind.LR_RESTART,
    severity=Severity.WARNING,
    priority=90,
    detector=detect_schedule_restart,
    suppressions=(is_cyclic_schedule,),
    message=(
        "Learning rate went from {previous_rate:.3g} to {restart_rate:.3g} at step {onset_step:,} "
        "and restarted its schedule: likely a resume that restored neither scheduler nor "
        "optimizer."
    ),
    remedy="Unless that was intended, resume from a checkpoint that has scheduler state.",
    indicates_schedule_restart=True,
)
