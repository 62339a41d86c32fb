"""Write TensorBoard event files as the Trainer does, without the `tensorboard` package."""

import json
import struct
import time

import google_crc32c

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # Protobuf's wire types.


class EventWriter:
    """Writes one attempt's event file.

    `arguments` overrides the default training arguments. If it is False, none are written, as in
    the file of an evaluation job or of another program.
    """

    def __init__(
        self,
        output_directory,
        start_time=None,
        log_directory="runs/Jan03_10-00-00_node.example",
        arguments=None,
    ):
        self.wall_time = start_time or time.time()
        file_name = f"events.out.tfevents.{self.wall_time:.0f}.node.7.0"
        self.path = (output_directory / log_directory).resolve() / file_name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        output_directory.mkdir(parents=True, exist_ok=True)
        self._stream = self.path.open("ab")
        self._write_event(_encode_bytes_field(3, b"brain.Event:2"))  # Event.file_version
        if arguments is not False:
            defaults = {"output_dir": output_directory.name, "max_steps": -1, "logging_steps": 10}
            self.write_arguments(defaults | (arguments or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()

    def write_arguments(self, arguments):
        """Write the text event with which the Trainer starts training, and flush."""
        tensor = _encode_bytes_field(8, json.dumps(arguments).encode())  # TensorProto.string_val
        self._write_summary("args/text_summary", _encode_bytes_field(8, tensor))  # Value.tensor
        self._stream.flush()

    def write_rows(self, rows):
        """Write one scalar for each key of each of `rows`, flush, and return this writer."""
        for row in rows:
            self.wall_time += 0.001
            for key in sorted(row.keys() - {"step"}, key=lambda key: key == "epoch"):
                tag = key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"
                self.write_scalar(tag, row[key], row["step"])
        self._stream.flush()
        return self

    def write_scalar(self, tag, value, step):
        simple_value = _encode_field_key(2, _FIXED32) + struct.pack("<f", value)
        self._write_summary(tag, simple_value, step)

    def write_record(self, payload):
        self._stream.write(encode_record(payload))

    def _write_summary(self, tag, encoded_value, step=0):
        value = _encode_bytes_field(1, tag.encode()) + encoded_value  # Value.tag
        summary = _encode_bytes_field(1, value)  # Summary.value
        self._write_event(_encode_bytes_field(5, summary), step)  # Event.summary

    def _write_event(self, encoded_body, step=0):
        payload = b""  # Protobuf omits `wall_time` and `step` if they are 0.
        if self.wall_time:
            payload += _encode_field_key(1, _FIXED64) + struct.pack("<d", self.wall_time)
        if step:
            payload += _encode_field_key(2, _VARINT) + _encode_varint(step)
        self.write_record(payload + encoded_body)


def encode_record(payload):
    """Return `payload` with TFRecord framing."""
    length = struct.pack("<Q", len(payload))
    return length + _compute_masked_crc(length) + payload + _compute_masked_crc(payload)


def _compute_masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _encode_bytes_field(field_number, data):
    return _encode_field_key(field_number, _LENGTH_DELIMITED) + _encode_varint(len(data)) + data


def _encode_field_key(field_number, wire_type):
    return bytes([field_number << 3 | wire_type])  # One byte suffices for field numbers up to 15.


def _encode_varint(value):
    value %= 2**64  # A negative int64 is encoded as its two's complement.
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
