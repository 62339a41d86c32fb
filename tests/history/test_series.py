"""Metric series and step timestamps."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from watcher.history import History
from watcher.history.series import StepTimestampRecorder


def record_timestamps(steps_and_seconds):
    recorder = StepTimestampRecorder()
    for step, seconds in steps_and_seconds:
        recorder.add_timestamp(step, seconds)
    return recorder


def test_values_are_read_only():
    assert not History().with_rows([{"loss": 1.0}]).get_series("loss").values.flags.writeable


def test_concurrent_filtering_during_appends():
    losses = [math.nan if index % 3 else float(index) for index in range(3000)]
    history = History()

    def verify_until_complete():
        while len(version := history) < len(losses):
            series = version.get_series("loss").filter_finite()
            expected = losses[: len(version) : 3]
            assert series.values.tolist() == expected
            assert series.row_indices.tolist() == expected

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(verify_until_complete) for _ in range(2)]
        for loss in losses:
            history = history.with_rows([{"loss": loss}])
            history.get_series("loss").filter_finite()
    for future in futures:
        future.result()


def test_recorder_skips_non_monotonic_timestamps():
    recorder = record_timestamps([(1, 5.0), (1, 6.0), (2, 4.0), (3, math.inf), (4, 5.0)])
    timestamps = recorder.get_timestamps()
    assert timestamps.steps.tolist() == [1, 4]
    assert timestamps.seconds.tolist() == [5.0, 5.0]


def test_recorder_results_share_memory():
    recorder = record_timestamps((step, float(step)) for step in range(100))
    results = []
    for step in range(100, 103):
        recorder.add_timestamp(step, float(step))
        results.append(recorder.get_timestamps())
    assert list(map(len, results)) == [101, 102, 103]
    assert np.shares_memory(results[1].seconds, results[2].seconds)


def test_recent_samples_are_one_second_apart():
    recorder = record_timestamps([(1, 0.0), (2, 0.5), (3, 1.0), (3, 2.5)])
    assert recorder.get_timestamps().recent_samples == ((0.0, 1), (1.0, 3), (2.5, 3))


def test_recent_samples_restart_after_clock_reset():
    recorder = record_timestamps([(1, 100.0), (2, 110.0), (3, 50.0)])
    assert recorder.get_timestamps().recent_samples == ((50.0, 3),)
