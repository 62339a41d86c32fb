"""Smoothing, and the JSON of series and chart metadata."""

import gzip
import json
import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.files import NAN, make_rows, write_checkpoint
from watcher.history.series import StepTimestamps
from watcher.runs.row_times import RowTimes
from watcher.web.series import (
    SeriesOptions,
    render_chart_metadata_json,
    stream_series_json,
)


def get_points(scanner, keys, **options):
    chunks = stream_series_json([scanner.scan_run()], keys, SeriesOptions(**options))
    return json.loads(b"".join(chunks))


def get_axis_mapping(run, axis):
    (metadata,) = json.loads(render_chart_metadata_json([run], axis))
    return metadata["scale"]


def test_step_range_includes_adjacent_points(root, scanner):
    write_checkpoint(root, make_rows([4.0, 3.0, 2.0, 1.0]))

    points = get_points(scanner, ["loss"], from_step=22, to_step=28)

    assert [point["step"] for point in points] == [20, 30]


def test_json_is_strict_and_exact(root, scanner):
    write_checkpoint(root / 'a"', make_rows([0.1, 1e-7, 1e22, NAN, math.inf, -math.inf]))

    points = get_points(scanner, ["never logged", "loss"])

    expected_values = [0.1, 1e-7, 1e22, "NaN", "Infinity", "-Infinity"]
    assert points == [
        {"run": 'a"', "key": "loss", "step": 10 * row_number, "value": value}
        for row_number, value in enumerate(expected_values, start=1)
    ]


def test_smoothing_skips_nan_and_precedes_range(root, scanner):
    write_checkpoint(root, make_rows([4.0, 1.0, NAN, 2.0, 7.0]))

    points = get_points(scanner, ["loss"], value_smoothing=0.5, from_step=20, to_step=40)

    assert [point["value"] for point in points] == [2, "NaN", 2]


def test_zero_loss_is_not_smoothed(root, scanner):
    write_checkpoint(root, make_rows([4.0, 1.0, 0.0, 0.0, 2.0]))

    points = get_points(scanner, ["loss"], overlay_smoothing=0.5)

    assert [point["value"] for point in points] == [4, 1, 0, 0, 2]
    assert [point["smoothed"] for point in points] == [4, 2, 0, 0, 2]


def test_zero_score_is_smoothed(root, scanner):
    write_checkpoint(root, make_rows([1.0] * 5, score=[4.0, 1.0, 0.0, 0.0, 2.0]))

    points = get_points(scanner, ["score"], value_smoothing=0.5)

    assert min(point["value"] for point in points) > 0


@pytest.fixture
def long_run_keys(root):
    """Three keys of run a, which has 30,000 rows."""
    write_checkpoint(root / "a", make_rows(np.linspace(5, 1, 30_000).tolist(), logging_steps=1))
    return ["loss", "grad_norm", "epoch"]


def test_long_response_is_chunked(scanner, long_run_keys):
    chunks = list(stream_series_json([scanner.scan_run()], long_run_keys, SeriesOptions()))

    assert len(chunks) > 1
    assert max(map(len, chunks)) < 5e6
    assert [point["step"] for point in json.loads(b"".join(chunks))] == [*range(1, 30_001)] * 3


@pytest.mark.slow
def test_gzip_response_contains_all_chunks(root, scanner, serve, long_run_keys):
    chunks = stream_series_json([scanner.scan_run()], long_run_keys, SeriesOptions())
    headers = {"Accept-Encoding": "gzip"}

    _, body, _ = serve(root).get("/api/history", headers, run="a", key=long_run_keys)

    assert gzip.decompress(body) == b"".join(chunks)


def test_time_mapping_preserves_pause(root, scanner):
    write_checkpoint(root, make_rows([2.0, 1.0]))
    steps = np.arange(100_000)
    elapsed_seconds = steps * 0.5 + 3600 * (steps > 77_777)
    timestamps = StepTimestamps(steps, 1e9 + elapsed_seconds)

    mapping = get_axis_mapping(replace(scanner.scan_run(), row_times=RowTimes(timestamps)), "time")

    assert len(mapping) < 1000
    interpolated_seconds = np.interp(steps, *zip(*mapping, strict=True))
    np.testing.assert_allclose(interpolated_seconds, elapsed_seconds, rtol=1e-6)


@pytest.mark.parametrize(
    ("epochs", "expected_mapping"),
    [
        pytest.param(None, [], id="absent"),
        pytest.param([NAN] * 5, [], id="nan"),
        pytest.param([0, 0, 0.01, 0.01, 0.02], [[10, 0], [30, 0.01], [50, 0.02]], id="rounded"),
    ],
)
def test_epoch_mapping_uses_epoch_changes(root, scanner, epochs, expected_mapping):
    history = [{"step": step, "loss": 1.0} for step in range(10, 60, 10)]
    if epochs:
        history = [row | {"epoch": epoch} for row, epoch in zip(history, epochs, strict=True)]
    write_checkpoint(root, history)

    assert get_axis_mapping(scanner.scan_run(), "epoch") == expected_mapping
