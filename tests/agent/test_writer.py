"""The durations that the writer learns for operations without callbacks."""

from types import SimpleNamespace

import pytest

from watcher.agent import writer
from watcher.agent.heartbeat import LONGEST_SILENT


@pytest.mark.parametrize(
    ("earlier_operations", "operation", "expected_seconds"),
    [
        ([], "save", 0),
        ([("save", 40), (None, 500), ("save", 30)], "save", 40),
        ([("save", 40)], "metrics", 0),
        ([("start", 40)], "start", 0),
    ],
)
def test_longest_duration_is_by_operation(
    monkeypatch, earlier_operations, operation, expected_seconds
):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(writer, "time", clock)
    attempt_writer = writer.AttemptWriter("unused", 0)
    for earlier_operation, seconds in earlier_operations:
        attempt_writer.record_activity(1, earlier_operation)
        clock.seconds += seconds
    attempt_writer.record_activity(1, operation)
    assert attempt_writer.progress[LONGEST_SILENT] == expected_seconds
