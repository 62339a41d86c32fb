"""The `Regression` detector: a metric that is worse than its best rolling mean."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from watcher.detection.models import (
    KeyAliases,
    RuleContext,
    RuleMatch,
    SuppressionCheck,
    TrainingType,
)
from watcher.detection.statistics import (
    DownsampledSeries,
    estimate_robust_std,
    estimate_std,
    find_streak_start,
    get_max_streak_length,
    iterate_resolutions,
    mean,
    median,
)
from watcher.history import MetricSeries
from watcher.history.series import FloatArray

# The factor that orients a metric so that higher values are worse.
LOWER_IS_BETTER = 1
HIGHER_IS_BETTER = -1

_INITIAL_ROW_COUNT = 3
_MIN_REWARD_NOISE_ROWS = 10
# The initial drop of a long run would dominate its progress, so this prefix is excluded.
_EXCLUDED_PREFIX_FRACTION = 0.005


class Margins(NamedTuple):
    """The minimum distance from the best value. The largest of the three margins applies.

    Attributes:
        baseline_fraction: As a fraction of the best value.
        progress_fraction: As a fraction of the improvement from the initial value to the best.
        noise_factor: In standard deviations.
        estimate_noise: Returns the standard deviation, given the values and the number of them
            that precede the regression.
    """

    baseline_fraction: float
    progress_fraction: float
    noise_factor: float
    estimate_noise: Callable[[FloatArray, int], float]


class RegressionEpisode(NamedTuple):
    """The trailing interval in which a series is over half a margin worse than its best value.

    Attributes:
        series: The complete series.
        sign: `LOWER_IS_BETTER` or `HIGHER_IS_BETTER`. `rolling_mean` and `best_value` are
            multiplied by it, so that higher is always worse.
        downsampled: `series` at the resolution at which the episode was found.
        rolling_mean: The mean of each downsampled point and those just before it.
        best_point_index: The index of the minimum of `rolling_mean`.
        start_point_index: The index of the first point that can belong to the episode.
        onset_index: The index in `series` of the first degraded value.
        best_value: The minimum of `rolling_mean`.
        progress: The improvement from the initial value to `best_value`.
        margin: The largest of the `Margins`, in the metric's units.
    """

    series: MetricSeries
    sign: int
    downsampled: DownsampledSeries
    rolling_mean: FloatArray
    best_point_index: int
    start_point_index: int
    onset_index: int
    best_value: float
    progress: float
    margin: float

    @property
    def onset_step(self) -> int:
        return self.series.get_step(self.onset_index)

    @property
    def best_end_index(self) -> int:
        """The length that `series` had when it reached its best value."""
        downsampled = self.downsampled
        return downsampled.start_index + (self.best_point_index + 1) * downsampled.block_size

    def count_points_beyond(self, margin: float) -> int:
        """Return the most consecutive points that are over `margin` worse than `best_value`."""
        points = self.sign * self.downsampled.points[self.start_point_index :]
        return get_max_streak_length(points > self.best_value + margin)

    def estimate_step_count(self, point_count: int) -> float:
        """Return the number of steps that the last `point_count` points cover."""
        row_count = min(point_count * self.downsampled.block_size, len(self.series) - 1)
        return self.series.get_step(-1) - self.series.get_step(-1 - row_count)

    def get_current_value(self, point_count: int) -> float:
        """Return the median of the values in the last `point_count` points, with their own sign."""
        row_count = point_count * self.downsampled.block_size
        return median(self.series.values[self.onset_index :][-row_count:])

    def has_recovered_by(self, fraction: float) -> bool:
        """Return whether over `fraction` of the distance from the worst to the best is regained."""
        worst_value = self.rolling_mean[self.start_point_index :].max()
        recovery = worst_value - self.rolling_mean[-1]
        return bool(recovery > fraction * (worst_value - self.best_value))


@dataclass(frozen=True, slots=True)
class Regression:
    """Matches if a metric has become worse than its best rolling mean, and has not recovered.

    The candidates are the `RegressionEpisode`s at each resolution. The message fields are
    `best_value` and `current_value`.

    Attributes:
        key: The names under which the metric is logged.
        sign: `LOWER_IS_BETTER` or `HIGHER_IS_BETTER`.
        get_margins: Returns the margins for a run.
        is_sustained: Returns whether an episode is long enough to report.
    """

    key: KeyAliases
    sign: int
    get_margins: Callable[[RuleContext], Margins]
    is_sustained: Callable[[RuleContext, RegressionEpisode], bool]

    def __call__(
        self, context: RuleContext, is_suppressed: SuppressionCheck[RegressionEpisode], /
    ) -> RuleMatch | None:
        series, window_size = context.get_valid_series(self.key), context.thresholds.baseline_rows
        episodes = [
            episode
            for episode in _find_episodes(series, self.sign, self.get_margins(context), window_size)
            if self.is_sustained(context, episode) and not is_suppressed(episode)
        ]
        if not episodes or (episode := select_finest_episode(episodes)) is None:
            return None
        match = RuleMatch.from_index(
            series,
            episode.onset_index,
            best_value=self.sign * episode.best_value,
            current_value=episode.get_current_value(window_size),
        )
        return match._replace(candidate=episode)


def get_loss_margins(context: RuleContext) -> Margins:
    thresholds = context.thresholds
    return Margins(
        thresholds.divergence_baseline_fraction,
        thresholds.divergence_progress_fraction,
        thresholds.divergence_noise_factor,
        partial(_estimate_loss_noise, context),
    )


def get_reward_margins(context: RuleContext) -> Margins:
    thresholds = context.thresholds
    return Margins(
        thresholds.reward_baseline_fraction,
        thresholds.reward_progress_fraction,
        thresholds.reward_noise_factor,
        estimate_reward_noise,
    )


def _estimate_loss_noise(context: RuleContext, losses: FloatArray, stable_count: int) -> float:
    """Return the noise of the first `stable_count` losses.

    Those can include an explosion in the initial rows, so the result is capped: real noise is well
    below the loss of an untrained model.
    """
    noise = estimate_robust_std(losses[:stable_count])
    if context.is_partial_history:
        return noise
    return min(noise, abs(losses.item(0)) / context.thresholds.significance_z_score)


def estimate_reward_noise(rewards: FloatArray, stable_count: int) -> float:
    """Return the larger noise of the first `stable_count` rewards and of all rewards.

    A few initial rewards can have a low variance by chance.
    """
    stable_rewards = rewards[: max(stable_count, _MIN_REWARD_NOISE_ROWS)]
    return max(estimate_std(stable_rewards), estimate_std(rewards))


def find_reward_regressions(context: RuleContext) -> Iterator[RegressionEpisode]:
    """Yield the reward's current episode at each resolution, however short it is."""
    margins, window_size = get_reward_margins(context), context.thresholds.baseline_rows
    return _find_episodes(context.reward, HIGHER_IS_BETTER, margins, window_size)


def find_primary_regressions(context: RuleContext) -> Iterator[RegressionEpisode]:
    """Yield the current episodes of the reward in a policy run, and otherwise of the loss."""
    if context.training_type is TrainingType.POLICY:
        return find_reward_regressions(context)
    margins, window_size = get_loss_margins(context), context.thresholds.baseline_rows
    return _find_episodes(context.loss, LOWER_IS_BETTER, margins, window_size)


def select_finest_episode(episodes: list[RegressionEpisode]) -> RegressionEpisode | None:
    """Return the episode at the finest resolution whose window includes the earliest best value."""
    best_end_index = min((episode.best_end_index for episode in episodes), default=0)
    return next(
        (episode for episode in episodes if episode.downsampled.start_index < best_end_index), None
    )


def _find_episodes(
    series: MetricSeries, sign: int, margins: Margins, window_size: int
) -> Iterator[RegressionEpisode]:
    """Yield the episode at each resolution that has one, from the finest to the coarsest."""
    for downsampled in iterate_resolutions(series, _INITIAL_ROW_COUNT):
        if episode := _find_episode(series, sign, downsampled, margins, window_size):
            yield episode


def _find_episode(
    series: MetricSeries,
    sign: int,
    downsampled: DownsampledSeries,
    margins: Margins,
    window_size: int,
) -> RegressionEpisode | None:
    """Return the episode in `downsampled`. The margins are tested from the cheapest to compute."""
    values, (points, block_size, offset) = series.values, downsampled
    rolling_mean = _compute_rolling_mean(downsampled, sign, window_size)
    best_index = int(rolling_mean.argmin())
    best_value, current_value = rolling_mean.item(best_index), rolling_mean.item(-1)
    margin = margins.baseline_fraction * abs(best_value)
    if not current_value > best_value + margin / 2:
        return None

    progress = _measure_progress(values[: offset + (best_index + 1) * block_size], sign, best_value)
    margin = max(margin, margins.progress_fraction * progress)
    if not current_value > best_value + margin / 2:
        return None

    stable_count = max(find_streak_start(rolling_mean > best_value + margin / 2), 2 * window_size)
    point_noise = row_noise = margins.estimate_noise(values, offset + stable_count * block_size)
    if block_size > 1:  # Autocorrelated noise does not average out.
        measured_noise = estimate_robust_std(points[:stable_count])
        point_noise = max(row_noise / math.sqrt(block_size), measured_noise)
    margin = max(margin, margins.noise_factor * point_noise)
    limit = best_value + margin / 2
    # Block means lag behind a recovery, so a significant one in the latest rows counts too.
    if not min(current_value, sign * mean(values[-window_size:]) + 2 * row_noise) > limit:
        return None

    # The rolling mean lags too, so the onset is within the window of its first degraded value.
    start_point_index = max(find_streak_start(rolling_mean > limit) - window_size, 0)
    start_index = offset + start_point_index * block_size
    window = sign * values[start_index : start_index + (window_size + 1) * block_size]
    # The onset is the index that best splits the window into values below and above `limit`.
    onset_index = start_index + int((window - limit).cumsum()[:-1].argmin()) + 1
    return RegressionEpisode(
        series,
        sign,
        downsampled,
        rolling_mean,
        best_index,
        start_point_index,
        onset_index,
        best_value,
        progress,
        margin,
    )


def _measure_progress(values: FloatArray, sign: int, best_value: float) -> float:
    """Return the improvement from the initial `values` to `best_value`, which is oriented."""
    start_index = int(len(values) * _EXCLUDED_PREFIX_FRACTION)
    initial_values = sign * values[start_index : start_index + _INITIAL_ROW_COUNT]
    # The first loss can be arbitrarily high, but the first reward measures the initial model.
    first_value = initial_values.item(0) if sign == HIGHER_IS_BETTER else best_value
    return max(median(initial_values), first_value) - best_value


def _compute_rolling_mean(
    downsampled: DownsampledSeries, sign: int, window_size: int
) -> FloatArray:
    """Return the oriented rolling mean. At the start of a run, the window is shorter."""
    points = downsampled.points
    means = np.convolve(points, np.full(window_size, sign / window_size))[: len(points)]
    partial_means = means[: window_size - 1]
    if downsampled.start_index:
        partial_means[:] = means[len(partial_means) :][:1]
    else:
        partial_means *= window_size / np.arange(1, len(partial_means) + 1)
    return means
