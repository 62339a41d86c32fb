"""Record framing and decoding in event files."""

import io
import math
import struct
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.events import EventWriter, encode_record
from tests.support.files import make_healthy_rows, write_file
from tests.support.scanner import ScanHarness
from tests.support.sources import LogReader
from watcher.config import MAX_CHUNK_BYTES

# A tag, a value, a step and a wall time.
scalar_events = st.tuples(
    st.sampled_from(
        ["train/loss", "train/epoch", "eval/runtime", "train/train_loss", "train/step"]
    ),
    st.sampled_from([0.0, 1.0, math.nan, math.inf]),
    st.sampled_from([0, 1, 2, -1, 2**62]),
    st.sampled_from([0.0, 1e9, -1.0, math.nan, math.inf]),
)


def test_partial_record_is_read_once_complete(root):
    path = EventWriter(root).write_rows(make_healthy_rows(100)).path
    content = path.read_bytes()
    write_file(path, content[:-7])
    reader = LogReader(path).read_checked()
    assert len(reader.history) == 99
    assert reader.parsed_row_count == 99

    write_file(path, content)
    reader.read_checked()
    assert len(reader.history) == 100
    assert reader.parsed_row_count == 1


@pytest.mark.parametrize("byte_index", [20, 3], ids=["payload", "length"])
def test_corrupt_record_preserves_earlier_rows(root, scanner, byte_index):
    rows = make_healthy_rows(6)
    writer = EventWriter(root).write_rows(rows[:5])
    record_offset = writer.path.stat().st_size
    content = bytearray(writer.write_rows(rows[5:]).path.read_bytes())
    content[record_offset + byte_index] ^= 0xFF
    write_file(writer.path, bytes(content))

    snapshot = scanner.scan()
    assert snapshot.runs[0].metadata.global_step == 50
    (error,) = snapshot.errors
    assert error.message == f"has a corrupt record at byte {record_offset:,}"


def test_oversized_record_is_rejected(root):
    path = EventWriter(root).write_rows(make_healthy_rows(2)).path
    length = struct.pack("<Q", MAX_CHUNK_BYTES + 1)
    length_checksum = encode_record(length)[-4:]
    write_file(path, path.read_bytes() + length + length_checksum)
    assert "larger than the limit" in str(LogReader(path).read().error)


@given(st.lists(scalar_events | st.binary(max_size=20), max_size=12))
def test_arbitrary_records_cause_no_error(events):
    with tempfile.TemporaryDirectory() as directory:
        with EventWriter(Path(directory), arguments={"num_train_epochs": 1}) as writer:
            for event in events:
                if isinstance(event, bytes):
                    writer.write_record(event)
                else:
                    tag, value, step, writer.wall_time = event
                    writer.write_scalar(tag, value, step)
        scanner = ScanHarness(directory)
        assert not scanner.scan().errors
        assert scanner.scrape_text()


@pytest.mark.integration
@pytest.mark.parametrize(("value", "step"), [(0.0, 0), (1.5, 300), (math.inf, -1), (-2.0, 2**62)])
def test_event_writer_matches_tensorboard(root, value, step):
    reason = "the `trainer` dependency group is not installed"
    event_pb2 = pytest.importorskip("tensorboard.compat.proto.event_pb2", reason=reason)
    record_writer = pytest.importorskip("tensorboard.summary.writer.record_writer")
    with EventWriter(root, start_time=1e9, arguments=False) as writer:
        writer.write_arguments({})
        writer.write_scalar("train/loss", value, step)

    expected = io.BytesIO()
    for fields in (
        {"file_version": "brain.Event:2"},
        {"summary": {"value": [{"tag": "args/text_summary", "tensor": {"string_val": [b"{}"]}}]}},
        {"step": step, "summary": {"value": [{"tag": "train/loss", "simple_value": value}]}},
    ):
        event = event_pb2.Event(wall_time=1e9, **fields)
        record_writer.RecordWriter(expected).write(event.SerializeToString())
    assert writer.path.read_bytes() == expected.getvalue()
