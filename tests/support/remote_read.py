"""A remote read client. It encodes and decodes by field number, without the product's schema."""

import struct
import urllib.error
import urllib.request
from collections import defaultdict
from typing import NamedTuple

import cramjam

_MATCHER_TYPES = {"=": 0, "!=": 1, "=~": 2, "!~": 3}


class Series(NamedTuple):
    labels: dict
    timestamps: list
    values: list


def encode_varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(number, value):
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_varint(number << 3 | 2) + encode_varint(len(data)) + data


def encode_query(*matchers, start_ms=-(10**12), end_ms=10**13, func="", **equal_labels):
    """Return a ReadRequest with one query. Each of `matchers` is (name, operator, value)."""
    query = encode_field(1, start_ms) + encode_field(2, end_ms)
    for name, operator, value in [*matchers, *((n, "=", v) for n, v in equal_labels.items())]:
        matcher_type = encode_field(1, _MATCHER_TYPES.get(operator, operator))
        query += encode_field(3, matcher_type + encode_field(2, name) + encode_field(3, value))
    return encode_field(1, query + encode_field(4, encode_field(2, func)))


def compress_request(message):
    return bytes(cramjam.snappy.compress_raw(message))


def decode_response(body):
    """Return a list of `Series` for each query."""
    response = _decode_message(bytes(cramjam.snappy.decompress_raw(body)))
    return [list(map(_decode_series, _decode_message(result)[1])) for result in response[1]]


def post_request(url, body, headers=None):
    """Send `body` to the daemon at `url`, and return the status, body and headers."""
    headers = {"Content-Encoding": "snappy", **(headers or {})}
    request = urllib.request.Request(f"{url}/api/v1/read", body, headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read(), response.headers


def _decode_series(data):
    fields = _decode_message(data)
    labels, samples = (list(map(_decode_message, fields[number])) for number in (1, 2))
    return Series(
        {label[1][0].decode(): label[2][0].decode() for label in labels},
        [sample[2][0] for sample in samples],
        [sample[1][0] for sample in samples],
    )


def _decode_message(data):
    fields, offset = defaultdict(list), 0
    while offset < len(data):
        tag, offset = _decode_varint(data, offset)
        if tag & 7 == 1:
            (value,), offset = struct.unpack_from("<d", data, offset), offset + 8
        else:
            value, offset = _decode_varint(data, offset)
            if tag & 7 == 2:
                value, offset = data[offset : offset + value], offset + value
        fields[tag >> 3].append(value)
    return fields


def _decode_varint(data, offset):
    value = shift = 0
    while True:
        value |= (data[offset] & 127) << shift
        offset, shift = offset + 1, shift + 7
        if data[offset - 1] < 128:
            return value - (value >> 63 << 64), offset
