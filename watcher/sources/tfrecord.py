"""Split a TensorBoard event file into TFRecord records, and decode them with protobuf.

length (8 bytes) | checksum of the length (4) | an `Event` message | its checksum (4)
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from watcher.config import MAX_CHUNK_BYTES
from watcher.errors import ErrorReason, ReadError

_BATCH_BYTES = 1 << 20
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_RECORD_HEADER = struct.Struct("<QI")
_FRAMING_BYTES = _RECORD_HEADER.size + _CHECKSUM_BYTES
_CRC_MASK_DELTA = np.uint32(0xA282EAD8)

# The required subset of TensorBoard's `Event`, with the field numbers of event.proto,
# summary.proto and tensor.proto. Protobuf merges concatenated messages. With the scalar fields
# declared as repeated, many events therefore decode in one call, into columns.
_EVENTS_SCHEMA = """
name: "events.proto"
message_type { name: "Events"
  field { name: "wall_time" number: 1 label: LABEL_REPEATED type: TYPE_DOUBLE }
  field { name: "step" number: 2 label: LABEL_REPEATED type: TYPE_INT64 }
  field { name: "summary" number: 5 type: TYPE_MESSAGE type_name: ".Summary" } }
message_type { name: "Summary"
  field { name: "value" number: 1 type: TYPE_MESSAGE type_name: ".Value" } }
message_type { name: "Value"
  field { name: "tag" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "simple_value" number: 2 label: LABEL_REPEATED type: TYPE_FLOAT }
  field { name: "tensor" number: 8 type: TYPE_MESSAGE type_name: ".Tensor" } }
message_type { name: "Tensor"
  field { name: "string_val" number: 8 label: LABEL_REPEATED type: TYPE_BYTES } }
"""
_DESCRIPTOR_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTOR_POOL.Add(text_format.Parse(_EVENTS_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_EventsMessage: Any = message_factory.GetMessageClass(
    _DESCRIPTOR_POOL.FindMessageTypeByName("Events")
)


class ScalarEvents(NamedTuple):
    """Consecutive events of one number each, as columns."""

    wall_times: Sequence[float]
    steps: Sequence[int]
    tags: Sequence[bytes]
    values: Sequence[float]


class TextEvent(NamedTuple):
    tag: bytes
    text: bytes


def read_records(
    stream: BinaryIO, batch_bytes: int = _BATCH_BYTES
) -> Iterator[tuple[list[bytes], int]]:
    """Yield batches of valid records from `stream`, each with the offset at which it ends.

    A partially written last record is ignored. Raise `ReadError` at a corrupt or oversized one.
    """
    offset, data = stream.tell(), b""
    while chunk := stream.read(max(batch_bytes, len(data))):
        data += chunk
        records, checksums = _split_records(data)
        valid_records = records[: _count_valid_records(records, checksums)]
        byte_count = sum(map(len, valid_records)) + len(valid_records) * _FRAMING_BYTES
        offset, data = offset + byte_count, data[byte_count:]
        yield valid_records, offset
        if not data.strip(b"\0"):  # NFS returns zeros where another host's write is still pending.
            return
        if len(valid_records) < len(records) or not _has_valid_length(data):
            raise ReadError(ErrorReason.INVALID, f"has a corrupt record at byte {offset:,}")
        has_header = len(data) >= _RECORD_HEADER.size
        if has_header and _RECORD_HEADER.unpack_from(data)[0] > MAX_CHUNK_BYTES:
            raise ReadError.from_size_limit(f"the record at byte {offset:,}", MAX_CHUNK_BYTES)


def decode_events(records: list[bytes]) -> Iterator[ScalarEvents | TextEvent]:
    """Yield the scalar and text events in `records`, in order. Other events are skipped."""
    try:
        events = _EventsMessage.FromString(b"".join(records))
    except DecodeError:
        events = _EventsMessage()
    value = events.summary.value
    columns = events.wall_time, events.step, value.tag, value.simple_value
    if all(len(column) == len(records) for column in columns):
        yield ScalarEvents(*(column[:] for column in columns))
    elif len(records) > 1:  # Some events are not scalars, so the columns are misaligned.
        middle_index = len(records) // 2
        if any(map(len, columns[2:])) or not events.ByteSize():
            yield from decode_events(records[:middle_index])
            yield from decode_events(records[middle_index:])
    elif len(value.tag) == 1:
        # Protobuf omits a field whose value is 0.
        wall_time, step = (column[-1] if column else 0 for column in columns[:2])
        if value.simple_value:
            yield ScalarEvents([wall_time], [step], value.tag[:], value.simple_value[-1:])
        elif value.tensor.string_val:
            yield TextEvent(value.tag[0], value.tensor.string_val[0])


def _split_records(data: bytes) -> tuple[list[bytes], list[bytes]]:
    """Return the complete records at the start of `data`, and their stored checksums."""
    records, checksums = [], []
    offset, data_size = 0, len(data)
    unpack_header, header_size = _RECORD_HEADER.unpack_from, _RECORD_HEADER.size
    while offset + _FRAMING_BYTES <= data_size:
        payload_start = offset + header_size
        payload_end = payload_start + unpack_header(data, offset)[0]
        offset = payload_end + _CHECKSUM_BYTES
        if offset > data_size:
            break
        records.append(data[payload_start:payload_end])
        checksums.append(data[payload_end:offset])
    return records, checksums


def _count_valid_records(records: list[bytes], checksums: list[bytes]) -> int:
    """Return the number of `records` before the first checksum mismatch."""
    crcs = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    masked_crcs = ((crcs >> 15) | (crcs << 17)) + _CRC_MASK_DELTA
    is_mismatch = masked_crcs != np.frombuffer(b"".join(checksums), "<u4")
    return int(is_mismatch.argmax()) if is_mismatch.any() else len(records)


def _has_valid_length(data: bytes) -> bool:
    """Return whether the partial record in `data` has no corrupt length, and so can complete."""
    if len(data) < _RECORD_HEADER.size:
        return True
    length_bytes, checksum = data[:_LENGTH_BYTES], data[_LENGTH_BYTES : _RECORD_HEADER.size]
    return _count_valid_records([length_bytes], [checksum]) == 1
