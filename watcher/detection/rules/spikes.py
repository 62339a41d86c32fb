"""Signs of instability: outliers in the loss or the gradient norm, and a growing gradient norm."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.detection.data_switches import find_data_switch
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
from watcher.detection.remedies import format_learning_rate, recommend_stable_updates
from watcher.detection.statistics import (
    WINDOW_SIZE,
    compute_block_means,
    find_streak_start,
    get_extrema,
    mean,
    median,
)
from watcher.history import MetricSeries
from watcher.history.series import FloatArray

_BLOCK_SIZE = 16  # In rows. Several outliers in one block count as one spike.
_BASELINE_BLOCK_COUNT = 4

type _IndexArray = NDArray[np.int64]


class Spike(NamedTuple):
    """An outlier `peak` in `series`, and the mean `baseline` of the block before it."""

    series: MetricSeries
    peak_index: int
    peak: float
    baseline: float


def detect_recent_spike(
    context: RuleContext, is_suppressed: SuppressionCheck[Spike]
) -> RuleMatch | None:
    """Match the latest spike of the loss or the gradient norm, until it expires.

    That takes `spike_recent_rows`, and a checkpoint after the one that first contained the spike.
    """
    for metric_name, series, indices in _iterate_spike_indices(context):
        if not len(indices):
            continue
        index = indices.item(-1)
        is_recent = len(series) - index <= context.thresholds.spike_recent_rows
        if not is_recent and series.get_step(index) <= _get_previous_checkpoint_step(context):
            continue
        peak = series.values[index]
        baseline = mean(series.values[: index // _BLOCK_SIZE * _BLOCK_SIZE][-_BLOCK_SIZE:])
        if not is_suppressed(Spike(series, index, peak, baseline)):
            return RuleMatch.from_index(
                series, index, metric_name=metric_name, peak=peak, baseline=baseline
            )
    return None


def _get_previous_checkpoint_step(context: RuleContext) -> float:
    """Return the step of the checkpoint before the latest, 0 for the first, or inf without any."""
    steps = [step for step in context.inputs.checkpoint_steps if step <= context.history.last_step]
    if not steps:
        return math.inf
    latest_step, save_steps = max(steps), context.metadata.save_steps
    previous_step = max((step for step in steps if step < latest_step), default=0)
    if save_steps:  # Rotation may have deleted that checkpoint.
        return max(previous_step, (latest_step - 1) // save_steps * save_steps)
    return previous_step


def count_spikes(context: RuleContext) -> tuple[int, int | None]:
    """Return the number of steps with a spike, suppressed or not, and the last of those steps."""
    step_arrays = [
        series.get_steps(indices)
        for _, series, indices in _iterate_spike_indices(context)
        if len(indices)
    ]
    if not step_arrays:
        return 0, None
    steps = np.sort(np.concatenate(step_arrays), kind="stable")
    return 1 + int(np.count_nonzero(steps[1:] != steps[:-1])), steps.item(-1)


def _iterate_spike_indices(context: RuleContext) -> Iterator[tuple[str, MetricSeries, _IndexArray]]:
    """Yield the display name, series and spike indices of the loss and of the gradient norm."""
    thresholds = context.thresholds
    for metric_name, series, min_ratio in [
        ("Loss", context.loss, thresholds.spike_loss_ratio),
        ("Gradient norm", context.gradient_norm.filter_finite(), thresholds.spike_gradient_ratio),
    ]:
        indices = series.aggregate(_update_spike_indices, min_ratio, thresholds.spike_factor)
        yield metric_name, series, indices


def _update_spike_indices(
    previous: _IndexArray | None,
    values: FloatArray,
    first_new_index: int,
    min_ratio: float,
    factor: float,
) -> _IndexArray:
    """Return the index of each spike in `values`.

    A spike is at least `min_ratio` times the recent mean, and `factor` times as far above that mean
    as the recent maximum. The second condition adapts to noise of any scale and distribution.
    """
    indices = np.empty(0, np.int64) if previous is None else previous
    first_new_block = max(first_new_index // _BLOCK_SIZE, 1)  # Block 0 has no baseline.
    if len(values) <= first_new_block * _BLOCK_SIZE:
        return indices
    first_block = max(first_new_block - _BASELINE_BLOCK_COUNT, 0)
    window = values[first_block * _BLOCK_SIZE :]
    block_maxima = np.maximum.reduceat(window, np.arange(0, len(window), _BLOCK_SIZE))
    baselines = compute_block_means(window, _BLOCK_SIZE)[: len(block_maxima) - 1]
    recent_maxima = block_maxima[:-1].copy()
    for lag in range(1, _BASELINE_BLOCK_COUNT):
        np.maximum(recent_maxima[lag:], block_maxima[: -1 - lag], out=recent_maxima[lag:])
    limits = baselines + np.maximum(
        factor * (recent_maxima - baselines), (min_ratio - 1) * np.abs(baselines)
    )
    new_indices = []
    for offset in ((block_maxima[1:] > limits) & (recent_maxima != 0)).nonzero()[0].tolist():
        start_index = (first_block + offset + 1) * _BLOCK_SIZE
        block = values[start_index : start_index + _BLOCK_SIZE]
        index = start_index + int((block > limits[offset]).argmax())
        if index >= first_new_index:
            new_indices.append(index)
    return np.append(indices, new_indices) if new_indices else indices


def is_spike_negligible(context: RuleContext, spike: Spike) -> bool:
    """Suppress a peak far below the first value, as one hard batch causes near convergence."""
    limit = context.thresholds.converged_loss_fraction * abs(spike.series.values[0])
    return bool(spike.peak < limit)


def is_gradient_clipped(context: RuleContext, spike: Spike) -> bool:
    """Suppress a moderate gradient spike, which the Trainer's default clipping neutralizes."""
    return (
        spike.series is not context.loss
        and context.inputs.hyperparameters.get("max_grad_norm") != 0
        and spike.peak / spike.baseline < context.thresholds.clipped_spike_ratio
    )


def is_preference_noise(context: RuleContext, spike: Spike) -> bool:
    """Suppress a moderate preference loss: its noise starts at 0 and grows with the margins."""
    return (
        context.training_type is TrainingType.PREFERENCE
        and spike.series is context.loss
        and spike.peak < context.thresholds.preference_spike_ratio * spike.series.values.item(0)
    )


def is_spike_at_data_switch(context: RuleContext, spike: Spike) -> bool:
    """Suppress a spike at a declared step."""
    return find_data_switch(context, spike.series, spike.peak_index) is not None


SPIKE = Rule(
    name="spike",
    kind=FindingKind.SPIKE,
    severity=Severity.WARNING,
    priority=100,
    training_types=LOSS_BASED_TYPES,
    detector=detect_recent_spike,
    suppressions=(
        is_spike_negligible,
        is_gradient_clipped,
        is_preference_noise,
        is_spike_at_data_switch,
    ),
    message=(
        "{metric_name} spiked to {peak:.4g} at step {onset_step:,}, from about {baseline:.4g}: "
        "likely a bad batch, or a learning rate near the edge of stability."
    ),
    remedy=lambda context: (
        f"If spikes repeat, inspect those batches, or lower {format_learning_rate(context)}."
    ),
    recommends_lower_learning_rate=True,
)


def detect_gradient_growth(
    context: RuleContext, _is_suppressed: SuppressionCheck[None]
) -> RuleMatch | None:
    """Match a gradient norm that stays far above its median, which often precedes a divergence."""
    thresholds, series = context.thresholds, context.gradient_norm.filter_finite_nonzero()
    factor, min_rows = thresholds.gradient_growth_factor, thresholds.gradient_growth_min_rows
    if len(series) < 2 * min_rows or series.values[-1] < factor * get_extrema(series).minimum:
        return None
    norms = series.values[-WINDOW_SIZE:]
    baseline = median(norms[: len(norms) // 2])
    if float(norms[-thresholds.baseline_rows :].min()) < factor * baseline:
        return None
    row_count = len(norms) - find_streak_start(norms > thresholds.significance_z_score * baseline)
    if row_count < min_rows:
        return None
    onset_index = len(series) - row_count
    return RuleMatch.from_index(series, onset_index, baseline=baseline, latest_value=norms[-1])


GRADIENT_GROWTH = Rule(
    name="gradient_growth",
    kind=FindingKind.GRADIENT_GROWTH,
    severity=Severity.WARNING,
    priority=80,
    supersedes=(FindingKind.SPIKE,),
    detector=detect_gradient_growth,
    message=(
        "Gradient norm has grown from about {baseline:.4g} to {latest_value:.4g} since step "
        "{onset_step:,}: likely an instability that will cause divergence."
    ),
    remedy=recommend_stable_updates,
    recommends_lower_learning_rate=True,
)
