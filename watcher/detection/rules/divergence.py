"""A loss that exploded, or increased and did not recover."""

import numpy as np

from watcher.detection.data_switches import is_declared_data_switch
from watcher.detection.models import (
    LOSS_BASED_TYPES,
    FindingKind,
    Rule,
    RuleContext,
    RuleMatch,
    Severity,
    SuppressionCheck,
)
from watcher.detection.regression import (
    LOWER_IS_BETTER,
    Regression,
    RegressionEpisode,
    get_loss_margins,
)
from watcher.detection.remedies import recommend_divergence_remedy
from watcher.detection.rules.learning_rate import get_warmup_end_step, summarize_schedule
from watcher.detection.statistics import WINDOW_SIZE, get_extrema, get_max_streak_length, median
from watcher.history import keys
from watcher.history.series import FloatArray

_MAX_EVAL_WAIT_FRACTION = 0.25  # Of the steps so far.


def is_loss_increase_sustained(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Return whether the loss stays or oscillates beyond the episode's margin."""
    if _exceeds_margin(context, episode, episode.margin):
        return True
    # If steps are not monotonic, fewer rows can cover more steps, so a wider margin can match.
    margin = _get_widened_margin(context, episode)
    return margin > episode.margin and _exceeds_margin(context, episode, margin)


def _exceeds_margin(context: RuleContext, episode: RegressionEpisode, margin: float) -> bool:
    return _stays_beyond_margin(context, episode, margin) or _oscillates_beyond_margin(
        context, episode, margin
    )


def _stays_beyond_margin(context: RuleContext, episode: RegressionEpisode, margin: float) -> bool:
    """Return whether enough consecutive points exceed `margin`.

    Fewer rows suffice if they cover many steps, or if they are far above the first loss.
    """
    thresholds = context.thresholds
    min_rows = thresholds.divergence_min_rows
    high_count = episode.count_points_beyond(margin)
    if high_count >= min_rows or episode.downsampled.block_size > 1:
        return high_count >= min_rows
    if (
        high_count > min_rows / 2
        and episode.estimate_step_count(high_count) >= thresholds.divergence_min_steps
    ):
        return True
    explosion_margin = max(margin, _get_explosion_margin(context, episode))
    exploded_count = episode.count_points_beyond(explosion_margin)
    return exploded_count > min_rows / 2 + 1 or (
        exploded_count >= thresholds.explosion_min_rows
        and episode.estimate_step_count(exploded_count) >= thresholds.explosion_min_steps
    )


def _oscillates_beyond_margin(
    context: RuleContext, episode: RegressionEpisode, margin: float
) -> bool:
    """Return whether many rows, consecutive or not, are far beyond `margin`."""
    thresholds = context.thresholds
    min_rows = thresholds.divergence_min_rows
    # Only a stable period before the onset shows that the oscillation is not the usual noise.
    if episode.downsampled.block_size > 1 or episode.onset_index < 2 * min_rows:
        return False
    min_amplitude = max(
        margin,
        _get_explosion_margin(context, episode),
        thresholds.recurrence_factor * _get_previous_increases(episode).max(),
    )
    losses = context.loss.values[episode.onset_index :][-WINDOW_SIZE:]
    high_count = int(np.count_nonzero(losses > episode.best_value + min_amplitude))
    return high_count >= max(min_rows, thresholds.oscillation_row_fraction * len(losses))


def _get_explosion_margin(context: RuleContext, episode: RegressionEpisode) -> float:
    """Return the margin that is `explosion_increase_fraction` above the first loss."""
    first_loss = max(context.loss.values.item(0), episode.best_value)
    increase = context.thresholds.explosion_increase_fraction * abs(first_loss)
    return first_loss + increase - episode.best_value


def _get_previous_increases(episode: RegressionEpisode) -> FloatArray:
    """Return the distance of each point before `episode` from the running minimum."""
    rolling_mean = episode.rolling_mean[: episode.start_point_index + 1]
    return rolling_mean - np.minimum.accumulate(rolling_mean)


def _get_restart_margin(context: RuleContext, episode: RegressionEpisode) -> float:
    """Return the margin if the schedule has restarted since the best loss, and otherwise 0."""
    thresholds, schedule = context.thresholds, summarize_schedule(context.learning_rate)
    if not schedule.maximum < thresholds.recurrence_factor * schedule.maximum_before_increase:
        return 0
    best_row_index = context.loss.get_row_index(episode.best_end_index - 1)
    restart_row_index = context.learning_rate.get_row_index(schedule.last_increase_index)
    if restart_row_index < best_row_index - thresholds.baseline_rows:
        return 0
    return thresholds.recurrence_factor * episode.margin


def _get_initial_rows_margin(context: RuleContext, episode: RegressionEpisode) -> float:
    """Return the margin if the best loss is in an incomplete first window, and otherwise 0."""
    if episode.best_point_index >= context.thresholds.baseline_rows - 1:
        return 0
    return context.thresholds.initial_rows_increase_fraction * abs(episode.best_value)


def _get_partial_history_margin(context: RuleContext, episode: RegressionEpisode) -> float:
    """Return the margin if the initial rows are missing, and otherwise 0.

    The loss is assumed to have decreased by 1, or by half if that is more.
    """
    if not context.is_partial_history:
        return 0
    return context.thresholds.divergence_progress_fraction * max(1, abs(episode.best_value))


def _get_widened_margin(context: RuleContext, episode: RegressionEpisode) -> float:
    """Return the largest of the episode's margin and those for special cases."""
    return max(
        episode.margin,
        _get_restart_margin(context, episode),
        _get_initial_rows_margin(context, episode),
        _get_partial_history_margin(context, episode),
    )


def _is_within_margin(context: RuleContext, episode: RegressionEpisode, margin: float) -> bool:
    """Return whether `margin` is the widest applicable one, and the loss does not exceed it."""
    return (
        margin > episode.margin
        and margin >= _get_widened_margin(context, episode)
        and not _exceeds_margin(context, episode, margin)
    )


def is_within_restart_margin(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a moderate increase after a schedule restart, which undoes progress by design."""
    return _is_within_margin(context, episode, _get_restart_margin(context, episode))


def is_within_initial_rows_margin(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a moderate increase from the initial rows, which are an unreliable baseline."""
    return _is_within_margin(context, episode, _get_initial_rows_margin(context, episode))


def is_within_partial_history_margin(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress an increase that may be small compared with the progress before the log began."""
    return _is_within_margin(context, episode, _get_partial_history_margin(context, episode))


def is_recurring_increase(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress an increase that is neither longer nor higher than earlier, temporary ones.

    Batches that are sorted by length produce such a sawtooth.
    """
    thresholds, margin = context.thresholds, _get_widened_margin(context, episode)
    min_rows, previous_increases = thresholds.divergence_min_rows, _get_previous_increases(episode)
    high_count = episode.count_points_beyond(margin)
    if high_count >= min_rows + get_max_streak_length(previous_increases > margin / 2):
        return False
    recurrence_margin = max(margin, thresholds.recurrence_factor * previous_increases.max())
    if episode.count_points_beyond(recurrence_margin) >= min(min_rows, high_count):
        return False
    return not _oscillates_beyond_margin(context, episode, margin)


def is_warmup_transient(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a moderate increase that begins while the learning rate is near its peak.

    It is tolerated for the duration of the warm-up again. After that, the loss must be recovering.
    """
    thresholds, warmup_end_step = context.thresholds, get_warmup_end_step(context)
    if not 0 < episode.onset_step <= 2 * warmup_end_step:
        return False
    max_increase = max(
        thresholds.warmup_progress_fraction * episode.progress,
        thresholds.warmup_baseline_fraction * abs(episode.best_value),
    )
    if episode.count_points_beyond(max_increase) >= thresholds.explosion_min_rows:
        return False
    elapsed_warmups = context.loss.get_step(-1) / warmup_end_step - 1
    if context.is_nearly_complete:  # No steps remain, so most of the recovery must have happened.
        elapsed_warmups = max(elapsed_warmups, 2)
    min_recovery = thresholds.recovery_fraction * elapsed_warmups
    return elapsed_warmups < 1 or episode.has_recovered_by(min_recovery)


def is_eval_loss_unaffected(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress an increase after which the eval loss is barely worse than before.

    The data can change, and so can the scale of the loss, as with gradient accumulation.
    """
    thresholds, eval_loss = context.thresholds, context.eval_loss.filter_finite()
    step_before_onset = context.loss.get_step(episode.onset_index - 1)
    split_index = eval_loss.count_before_row(context.history.count_rows_through(step_before_onset))
    if not split_index:
        return False
    baseline = eval_loss.values.item(split_index - 1)
    later_losses = eval_loss.values[split_index:][:WINDOW_SIZE]
    peak_increase = episode.rolling_mean[episode.start_point_index :].max() - episode.best_value
    tolerance = np.clip(
        thresholds.unaffected_eval_fraction * peak_increase / abs(episode.best_value),
        thresholds.min_improvement,
        thresholds.significant_drop_fraction,
    )
    max_unaffected_loss = baseline + tolerance * abs(baseline)
    unaffected_offsets = (later_losses <= max_unaffected_loss).nonzero()[0]
    # A spike can precede the real explosion, so a far worse latest evaluation takes precedence.
    exploded_loss = baseline + thresholds.explosion_increase_fraction * abs(baseline)
    if not len(unaffected_offsets) or eval_loss.values[-1] > exploded_loss:
        return False

    def get_increase_at_evaluation(eval_index: int) -> float:
        """Return how far the train loss was above its best at evaluation `eval_index`."""
        end_index = max(context.loss.count_before_row(eval_loss.get_row_index(eval_index)), 1)
        start_index = episode.onset_index if end_index > episode.onset_index else 0
        row_count = thresholds.baseline_rows * episode.downsampled.block_size
        return median(context.loss.values[start_index:end_index][-row_count:]) - episode.best_value

    # The evaluation must have followed the increase, and the loss must not be much higher now.
    evaluated_increase = get_increase_at_evaluation(split_index + unaffected_offsets.item(-1))
    current_increase = episode.get_current_value(thresholds.baseline_rows) - episode.best_value
    return (
        evaluated_increase > get_increase_at_evaluation(split_index - 1) + episode.margin / 2
        and current_increase <= (1 + thresholds.explosion_increase_fraction) * evaluated_increase
    )


def _may_be_data_switch(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Return whether the increase is moderate, after the warm-up, and at a normal gradient norm."""
    thresholds, row_count = context.thresholds, context.thresholds.baseline_rows
    if episode.onset_step <= 2 * get_warmup_end_step(context):
        return False
    if episode.count_points_beyond(_get_explosion_margin(context, episode)):
        return False
    norms = context.gradient_norm
    split_index = norms.count_before_row(context.loss.get_row_index(episode.onset_index))
    if not split_index:
        return True
    previous_norm = median(norms.values[:split_index][-2 * row_count :])
    factor = thresholds.stable_policy_factor
    return previous_norm / factor < median(norms.values[-row_count:]) < previous_norm * factor


def is_evaluation_imminent(context: RuleContext, episode: RegressionEpisode) -> bool:
    """Suppress a possible data switch until the next evaluation, if the run evaluates often."""
    eval_loss, step = context.eval_loss, context.history.last_step
    if len(eval_loss) < 2 or context.is_complete:
        return False
    eval_step = eval_loss.get_step(-1)
    interval = eval_step - eval_loss.get_step(-2)
    # The train loss needs several rows to show an increase, so an earlier evaluation is too early.
    index = min(episode.onset_index + context.thresholds.baseline_rows // 2, len(context.loss) - 1)
    return (
        eval_step < context.loss.get_step(index)
        and step <= eval_step + interval
        and interval <= _MAX_EVAL_WAIT_FRACTION * step
        and _may_be_data_switch(context, episode)
    )


def detect_divergence(
    context: RuleContext, is_suppressed: SuppressionCheck[RegressionEpisode]
) -> RuleMatch | None:
    """Match a sustained regression of the loss, and note whether the data could explain it."""
    match = _LOSS_REGRESSION(context, is_suppressed)
    if match is None or not _may_be_data_switch(context, match.candidate):
        return match
    eval_loss = context.eval_loss.filter_finite()
    max_eval_loss = (1 + context.thresholds.significant_drop_fraction) * get_extrema(
        eval_loss
    ).minimum
    return match._replace(
        may_be_data_switch=not eval_loss or eval_loss.values.item(-1) <= max_eval_loss
    )


_LOSS_REGRESSION = Regression(
    keys.LOSS, LOWER_IS_BETTER, get_loss_margins, is_loss_increase_sustained
)

DIVERGENCE = Rule(
    name="divergence",
    kind=FindingKind.DIVERGENCE,
    severity=Severity.CRITICAL,
    priority=30,
    training_types=LOSS_BASED_TYPES,
    exclusive_group="divergence",
    detector=detect_divergence,
    suppressions=(
        is_declared_data_switch,
        is_within_restart_margin,
        is_within_initial_rows_margin,
        is_within_partial_history_margin,
        is_recurring_increase,
        is_warmup_transient,
    ),
    final_suppressions=(is_eval_loss_unaffected, is_evaluation_imminent),
    message=(
        "Loss increased from {best_value:.4g} to {current_value:.4g} since step {onset_step:,} and "
        "has not recovered: likely too high a learning rate, or a change in the data."
    ),
    remedy=recommend_divergence_remedy,
    recommends_lower_learning_rate=True,
)
