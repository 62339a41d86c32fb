"""Downsampling preserves the shape of a curve."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from watcher.metrics.curves import select_downsampled_indices


@given(st.lists(st.floats(), min_size=3, max_size=200).map(np.array), st.integers(2, 100))
def test_downsampling_keeps_extremes_within_limit(values, max_points):
    indices = select_downsampled_indices(values, max_points)

    is_finite = np.isfinite(values)
    assert 0 < len(indices) <= max_points
    if is_finite.any():
        assert values[is_finite].min() in values[indices]
        assert values[is_finite].max() in values[indices]
    if (~is_finite).sum() <= (max_points - 3) // 2:
        assert set(np.flatnonzero(~is_finite)) <= set(indices)


def test_downsampling_keeps_spikes_and_nan_onset():
    values = np.linspace(5, 1, 100_000)
    values[[123, 40_000, 77_777]] = 9, -9, np.inf
    values[90_000:] = np.nan

    indices = select_downsampled_indices(values, 100)

    assert {0, 123, 40_000, 77_777, 90_000, 99_999} <= set(indices)


def test_downsampling_covers_long_nan_interval():
    values = np.concatenate([np.linspace(5, 1, 50_000), np.full(40_000, np.nan)])
    isolated_indices = np.arange(52_000, 90_000, 2000)
    values[isolated_indices] = 3

    indices = select_downsampled_indices(values, 500)

    assert {*isolated_indices, *(isolated_indices - 1), *(isolated_indices + 1)} <= set(indices)
    assert np.diff(indices[indices >= 50_000]).max() < 400
