"""Changes of the training data that the user declared, after which a metric has a new baseline."""

from watcher.detection.models import RuleContext
from watcher.detection.regression import RegressionEpisode
from watcher.history import MetricSeries


def find_data_switch(
    context: RuleContext, series: MetricSeries, index: int, block_size: int = 1
) -> int | None:
    """Return a declared step within `baseline_rows` blocks of `series.values[index]`, or None."""
    tolerance = context.thresholds.baseline_rows * block_size
    min_step = series.get_step(max(index - tolerance, 0))
    max_step = series.get_step(min(index + tolerance, len(series) - 1))
    steps = context.inputs.data_switch_steps
    return next((step for step in steps if min_step <= step <= max_step), None)


def has_data_switched(context: RuleContext, _candidate: object) -> bool:
    """Suppress a comparison with the start of the run once a declared step has passed."""
    return any(step < context.history.last_step for step in context.inputs.data_switch_steps)


def is_declared_data_switch(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a regression from before a declared step, unless it has worsened since that step."""
    series, (_, block_size, start_index) = episode.series, episode.downsampled
    steps = [step for step in context.inputs.data_switch_steps if step < series.get_step(-1)]
    if not steps or not (
        find_data_switch(context, series, episode.onset_index, block_size) is not None
        or max(steps) >= episode.onset_step
    ):
        return False
    # The new baseline starts with the first rolling mean that includes no earlier value.
    switch_index = series.count_before_row(context.history.count_rows_through(max(steps)))
    point_index = (max(switch_index, episode.onset_index) - start_index) // block_size
    means = episode.rolling_mean[point_index + context.thresholds.baseline_rows :]
    if not len(means):
        return True
    baseline = float(means.min())
    margin = max(episode.margin, context.thresholds.divergence_baseline_fraction * abs(baseline))
    return not means[-1] > baseline + margin
