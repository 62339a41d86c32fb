"""Chart data: the metric series of `/api/history`, and the chart metadata of `/api/outlines`."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from watcher.history.series import FloatArray, StepTimestamps
from watcher.metrics.curves import sample_evenly, select_downsampled_indices, smooth_series
from watcher.reporting.export import encode_json_floats
from watcher.runs.models import RunSnapshot

_CHUNK_BYTES = 1 << 21
_MAX_POINT_BYTES = 100  # Of one point's JSON, excluding the run name and the key.
_AXIS_SAMPLE_COUNT = 300


@dataclass(frozen=True)
class SeriesOptions:
    """The transformations of each series, in the order in which they are applied."""

    # Weights of an exponential moving average, in [0, 1). A weight of 0 disables it.
    value_smoothing: float = 0  # Replaces each point's "value".
    overlay_smoothing: float = 0  # Adds "smoothed" to each point.
    from_step: float = -np.inf
    to_step: float = np.inf
    max_points: int | None = None


class AxisMapping(NamedTuple):
    """Steps, and the position of each on the epoch or time axis."""

    steps: NDArray[np.int64]
    positions: FloatArray


def stream_series_json(
    runs: list[RunSnapshot], keys: list[str], options: SeriesOptions
) -> Iterator[bytes]:
    """Yield a JSON array of the points of `keys` in `runs`, skipping keys that a run lacks.

    The chunks have about `_CHUNK_BYTES` each, so a large response is never entirely in memory.
    """
    chunk, separator = bytearray(b"["), b""
    for run in runs:
        for key in keys:
            if key not in run.history.keys:
                continue
            for fragment in _encode_points(run.name, key, _select_points(run, key, options)):
                chunk += separator + fragment
                separator = b","
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
    yield bytes(chunk + b"]")


def _encode_points(run_name: str, key: str, points: pl.DataFrame) -> Iterator[bytes]:
    """Yield the rows of `points` as batches of comma-separated JSON objects."""
    # Polars formats the numbers, because `json` is three times as slow and holds the GIL.
    prefix = json.dumps({"run": run_name, "key": key})[:-1] + ', "step": '
    value_fields = [
        expression
        for column in points.columns[1:]
        for expression in (pl.lit(f', "{column}": '), encode_json_floats(column))
    ]
    point_json = pl.concat_str(pl.lit(prefix), pl.col("step"), *value_fields, pl.lit("}"))
    for batch in points.iter_slices(_CHUNK_BYTES // (len(prefix) + _MAX_POINT_BYTES)):
        yield batch.select(point_json.str.join(",").cast(pl.Binary)).item()


def _select_points(run: RunSnapshot, key: str, options: SeriesOptions) -> pl.DataFrame:
    """Return the columns step, value and optionally smoothed, after applying `options`."""
    series = run.history.get_series(key)
    steps = series.steps
    columns: dict[str, NDArray[Any]] = {"step": steps, "value": series.values}
    weights = {"value": options.value_smoothing, "smoothed": options.overlay_smoothing}
    for column, weight in weights.items():
        if weight:
            columns[column] = smooth_series(run, key, weight)

    # The nearest point beyond each end is included, so that a line reaches the chart's edges.
    is_in_range = (steps >= options.from_step) | np.append(steps[1:] > options.from_step, True)
    is_in_range &= (steps <= options.to_step) | np.append(True, steps[:-1] < options.to_step)
    indices = np.flatnonzero(is_in_range)
    if options.max_points is not None and len(indices) > options.max_points:
        indices = indices[select_downsampled_indices(columns["value"][indices], options.max_points)]
    return pl.DataFrame({column: array[indices] for column, array in columns.items()})


def _map_steps_to_epochs(run: RunSnapshot) -> AxisMapping:
    epochs = run.history.get_series("epoch").filter_finite()
    return AxisMapping(epochs.steps, epochs.values)


def _map_steps_to_seconds(run: RunSnapshot) -> AxisMapping:
    """Map steps to the seconds since the first step that has a timestamp."""
    timestamps = run.row_times.timestamps if _has_time_axis(run) else StepTimestamps()
    return AxisMapping(timestamps.steps, timestamps.seconds - timestamps.seconds[:1])


def _has_time_axis(run: RunSnapshot) -> bool:
    return len(run.row_times.timestamps) > 1  # A single timestamp defines no interval.


AXIS_MAPPERS: Mapping[str, Callable[[RunSnapshot], AxisMapping]] = frozendict(
    epoch=_map_steps_to_epochs, time=_map_steps_to_seconds
)


def render_chart_metadata_json(runs: list[RunSnapshot], axis: str | None) -> str:
    """Return what a chart needs besides the series of `runs`, as a JSON array.

    `axis` is a key of `AXIS_MAPPERS`, or None to omit the mapping from steps to that axis.
    """
    return json.dumps([_build_chart_metadata(run, axis) for run in runs], allow_nan=False)


def _build_chart_metadata(run: RunSnapshot, axis: str | None) -> dict[str, Any]:
    checkpoint_steps = {checkpoint.step for checkpoint in run.checkpoints}
    return {
        "run": run.name,
        "keys": sorted(run.history.keys),
        "checkpoints": sorted(step for step in checkpoint_steps if step is not None),
        "resumes": run.resume_steps,
        "has_time": _has_time_axis(run),
        "scale": _select_interpolation_points(AXIS_MAPPERS[axis](run)) if axis else None,
    }


def _select_interpolation_points(mapping: AxisMapping) -> list[tuple[int, float]]:
    """Return (step, position) pairs, sorted by step, between which `mapping` is nearly linear."""
    steps, first_indices = np.unique(mapping.steps, return_index=True)
    positions = mapping.positions[first_indices]
    # Old Trainers round the epoch, so it is accurate only at the steps where it changes.
    change_indices = np.flatnonzero(np.diff(positions, prepend=np.nan) != 0)
    # The largest gaps are pauses, such as a long evaluation. Both sides of each are included.
    gap_offsets = np.argsort(np.abs(np.diff(positions[change_indices])))[-_AXIS_SAMPLE_COUNT:]
    index_groups = [
        sample_evenly(change_indices, _AXIS_SAMPLE_COUNT),
        change_indices[gap_offsets],
        change_indices[gap_offsets + 1],
        np.arange(len(steps))[-1:],  # The last step, if there is one.
    ]
    indices = np.unique(np.concatenate(index_groups))
    return [(int(steps[index]), float(positions[index])) for index in indices]
