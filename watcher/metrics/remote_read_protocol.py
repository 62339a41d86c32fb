"""The wire format of Prometheus remote read: protobuf messages in a snappy block."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
lazy import cramjam

from watcher.history.series import FloatArray
from watcher.metrics.curves import QueryError
from watcher.metrics.matchers import Matcher, MatcherType

MAX_REQUEST_BYTES = 1 << 20  # Both before and after decompression.
MAX_QUERY_COUNT = 16  # Prometheus sends one.
MAX_MATCHER_COUNT = 32
RESPONSE_HEADERS = frozendict(
    {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
)

_SAMPLES_RESPONSE_TYPE = 0

# The required subset of Prometheus's remote.proto and types.proto. The response's nested messages
# are declared as bytes, which have the same encoding, so that numpy can encode the samples.
_SCHEMA = """
name: "remote.proto" syntax: "proto3"
message_type { name: "ReadRequest"
  field { name: "queries" number: 1 label: LABEL_REPEATED type_name: ".Query" }
  field { name: "accepted_response_types" number: 2 label: LABEL_REPEATED type: TYPE_INT32 } }
message_type { name: "Query"
  field { name: "start_timestamp_ms" number: 1 type: TYPE_INT64 }
  field { name: "end_timestamp_ms" number: 2 type: TYPE_INT64 }
  field { name: "matchers" number: 3 label: LABEL_REPEATED type_name: ".LabelMatcher" }
  field { name: "hints" number: 4 type_name: ".ReadHints" } }
message_type { name: "LabelMatcher"
  field { name: "type" number: 1 type: TYPE_INT32 }
  field { name: "name" number: 2 type: TYPE_STRING }
  field { name: "value" number: 3 type: TYPE_STRING } }
message_type { name: "ReadHints" field { name: "func" number: 2 type: TYPE_STRING } }
message_type { name: "ReadResponse"
  field { name: "results" number: 1 label: LABEL_REPEATED type_name: ".QueryResult" } }
message_type { name: "QueryResult"
  field { name: "timeseries" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "TimeSeries"
  field { name: "labels" number: 1 label: LABEL_REPEATED type_name: ".Label" } }
message_type { name: "Label"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_STRING } }
"""
_MESSAGE_CLASSES: Mapping[str, Any] = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())],
    descriptor_pool.DescriptorPool(),
)

# Each tag is a field number, shifted left by 3 bits, and a wire type.
_SAMPLE_TAG, _VALUE_TAG, _TIMESTAMP_TAG = 2 << 3 | 2, 1 << 3 | 1, 2 << 3 | 0
_VARINT_OFFSET = 12  # After the sample's tag and length, the value's 9 bytes, and one more tag.


class Query(NamedTuple):
    start_ms: int  # Inclusive, like `end_ms`.
    end_ms: int
    matchers: list[Matcher]
    is_series_request: bool  # From `/api/v1/series`, which uses only the labels.


class TimeSeries(NamedTuple):
    labels: Mapping[str, str]
    timestamps_ms: NDArray[np.int64]
    values: FloatArray


def decode_request(body: bytes) -> list[Query]:
    """Return the queries in `body`. Raise `QueryError` if it is malformed or exceeds a limit."""
    try:
        if cramjam.snappy.decompress_raw_len(body) > MAX_REQUEST_BYTES:
            raise QueryError(f"the decompressed request exceeds {MAX_REQUEST_BYTES:,} bytes")
        message = bytes(cramjam.snappy.decompress_raw(body))
        request = _MESSAGE_CLASSES["ReadRequest"].FromString(message)
    except cramjam.DecompressionError, DecodeError:
        raise QueryError("the body must be a protobuf ReadRequest in a snappy block") from None
    if _SAMPLES_RESPONSE_TYPE not in (request.accepted_response_types or [_SAMPLES_RESPONSE_TYPE]):
        raise QueryError("accepted_response_types must include SAMPLES")
    if not 1 <= (query_count := len(request.queries)) <= MAX_QUERY_COUNT:
        raise QueryError(f"a request must have 1 to {MAX_QUERY_COUNT} queries, not {query_count}")
    return [_decode_query(query) for query in request.queries]


def _decode_query(query: Any) -> Query:
    if len(query.matchers) > MAX_MATCHER_COUNT:
        raise QueryError(f"a query has more than {MAX_MATCHER_COUNT} matchers")
    matchers = []
    for matcher in query.matchers:
        if matcher.type not in MatcherType:
            raise QueryError(f"a matcher's type must be 0 to 3, not {matcher.type}")
        matchers.append(Matcher(MatcherType(matcher.type), matcher.name, matcher.value))
    is_series_request = query.hints.func == "series"
    return Query(query.start_timestamp_ms, query.end_timestamp_ms, matchers, is_series_request)


def encode_response(results: Iterable[Iterable[TimeSeries]]) -> bytes:
    """Return the response body. `results` has the series of each query, in request order."""
    response = _MESSAGE_CLASSES["ReadResponse"]()
    for result in results:
        encoded_series = response.results.add().timeseries
        for series in result:
            encoded_series.append(_encode_labels(series.labels) + _encode_samples(series))
    return bytes(cramjam.snappy.compress_raw(response.SerializeToString()))


def _encode_labels(labels: Mapping[str, str]) -> bytes:
    message = _MESSAGE_CLASSES["TimeSeries"]()
    for name, value in sorted(labels.items()):
        if value:
            message.labels.add(name=name, value=value)
    encoded: bytes = message.SerializeToString()
    return encoded


def _encode_samples(series: TimeSeries) -> bytes:
    """Encode the samples as the rows of a matrix, with every varint padded to the same width."""
    timestamps = series.timestamps_ms.view(np.uint64)
    varint_width = int(timestamps.max()).bit_length() // 7 + 1
    rows = np.empty((len(timestamps), _VARINT_OFFSET + varint_width), np.uint8)
    rows[:, :3] = _SAMPLE_TAG, rows.shape[1] - 2, _VALUE_TAG
    rows[:, 3 : _VARINT_OFFSET - 1].view("<f8")[:, 0] = series.values
    rows[:, _VARINT_OFFSET - 1] = _TIMESTAMP_TAG
    shifts = np.arange(0, 7 * varint_width, 7, dtype=np.uint64)
    rows[:, _VARINT_OFFSET:] = ((timestamps >> shifts[:, np.newaxis]).astype(np.uint8) | 0x80).T
    rows[:, -1] &= 0x7F  # The last byte of a varint has no continuation bit.
    return rows.tobytes()
