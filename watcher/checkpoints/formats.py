"""Validate checkpoint files with a few range reads. Nothing is unpickled or decompressed.

A file in an unknown format, such as a Git LFS pointer, is never reported as corrupt.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jiter
import numpy as np

from watcher.storage.base import RangeReader

NO_TENSORS_MESSAGE = "contains no tensors"
EMPTY_TENSORS_MESSAGE = "contains tensors of shape [0], as when sharded weights are not gathered"
_TRUNCATED_MESSAGE = "is truncated"

_ZIP_START_SIGNATURE = b"PK\3\4"
_ZIP_END_SIGNATURE = b"PK\5\6"
_ZIP_END_RECORD_BYTES = 22
_ZIP_TAIL_BYTES = 128  # Only a comment can follow the end record, and torch writes none.
_LENGTH_FIELD_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_MAX_SAMPLE_BYTES = 4096
_WEIGHT_NAME_PATTERN = re.compile(r"(?:^|[._])weight$")
_BOUND_NAME_PATTERN = re.compile(
    r"(?:^|[._])(?:min|max|bounds?|clamp|clip|limits?|threshold|upper|lower|mask)(?:_[^.]*)?$"
)


class CorruptFileError(Exception):
    """A file cannot be loaded. The message is printed after the file's name."""


class UnknownFormatError(Exception):
    """A file is not in the format that its name implies, so it cannot be validated."""


class _FloatFormat(NamedTuple):
    """A floating-point format. Its values are read as integers, since numpy has no bf16."""

    item_size: int
    infinity_bits: int  # Ignoring the sign bit, any larger bit pattern is a NaN.


_FLOAT_FORMATS = frozendict(
    F32=_FloatFormat(4, 0x7F80_0000),
    F16=_FloatFormat(2, 0x7C00),
    BF16=_FloatFormat(2, 0x7F80),
)


class _TensorInfo(NamedTuple):
    name: str
    dtype: str
    start_offset: int
    end_offset: int
    shape: object

    @property
    def allows_infinity(self) -> bool:
        """Whether it is a scalar or a bound, such as a clamp's or a quantization observer's."""
        is_buffer = self.shape in ([], [1]) or bool(_BOUND_NAME_PATTERN.search(self.name))
        return is_buffer and not _WEIGHT_NAME_PATTERN.search(self.name)


def validate_zip(read_range: RangeReader, size: int) -> None:
    """Check that a `torch.save` archive of `size` bytes ends with a zip end record."""
    tail = read_range(max(size - _ZIP_TAIL_BYTES, 0), _ZIP_TAIL_BYTES)
    if 0 <= tail.find(_ZIP_END_SIGNATURE) <= len(tail) - _ZIP_END_RECORD_BYTES:
        return
    if _ZIP_START_SIGNATURE.startswith(read_range(0, len(_ZIP_START_SIGNATURE))):
        raise CorruptFileError(_TRUNCATED_MESSAGE)
    raise UnknownFormatError


def read_json_object(read_range: RangeReader, size: int, max_bytes: int) -> dict[str, Any]:
    """Parse a JSON object. Raise `UnknownFormatError` if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise UnknownFormatError
    content = read_range(0, size)
    if not content.lstrip().startswith(b"{"):
        raise UnknownFormatError
    return _parse_object(content, CorruptFileError(_TRUNCATED_MESSAGE))


def sample_safetensors(
    read_range: RangeReader, size: int, max_bytes: int, max_tensor_count: int
) -> bool | None:
    """Validate the header against `size`, and return whether the sampled values are all finite.

    Reads at most `max_bytes`, and samples at most `max_tensor_count` tensors. Returns None if no
    tensor has a supported dtype.
    """
    # One read fetches the header. For a small file it also saves an NFS round trip per sample.
    prefix = read_range(0, size if size <= max_bytes else max_bytes // 4)

    def read_buffered(offset: int, length: int) -> bytes:
        if offset + length <= len(prefix):
            return prefix[offset : offset + length]
        return read_range(offset, length)

    data_offset = _LENGTH_FIELD_BYTES + _parse_header_length(prefix, size)
    tensors = _read_tensor_infos(read_buffered, size, data_offset, max_bytes // 2)
    sampled_tensors = _sample_evenly(_filter_weight_tensors(tensors), max_tensor_count)
    if not sampled_tensors:
        return None

    max_length = min(_MAX_SAMPLE_BYTES, max_bytes // 4 // len(sampled_tensors))
    sample_groups: dict[tuple[str, bool], bytearray] = {}
    for tensor in sampled_tensors:
        _, dtype, start_offset, end_offset, _ = tensor
        length = min(end_offset - start_offset, max_length)
        length -= length % _FLOAT_FORMATS[dtype].item_size
        # Sample the middle: the first row of an embedding is often padding, which never trains.
        offset = data_offset + start_offset + (end_offset - start_offset - length) // 8 * 4
        sample_groups.setdefault((dtype, tensor.allows_infinity), bytearray()).extend(
            read_buffered(offset, length)
        )
    return all(
        _are_values_finite(samples, _FLOAT_FORMATS[dtype], allows_infinity)
        for (dtype, allows_infinity), samples in sample_groups.items()
    )


def _parse_header_length(prefix: bytes, size: int) -> int:
    if size <= _LENGTH_FIELD_BYTES:
        raise CorruptFileError(_TRUNCATED_MESSAGE)
    if not any(prefix[: 2 * _LENGTH_FIELD_BYTES]):
        raise CorruptFileError("begins with zeros")  # It was allocated, but never written.
    if prefix[_LENGTH_FIELD_BYTES : _LENGTH_FIELD_BYTES + 1] != b"{":
        raise UnknownFormatError
    header_length = int.from_bytes(prefix[:_LENGTH_FIELD_BYTES], "little")
    if _LENGTH_FIELD_BYTES + header_length > size:
        raise CorruptFileError(_TRUNCATED_MESSAGE)
    return header_length


def _read_tensor_infos(
    read_range: RangeReader, size: int, data_offset: int, max_bytes: int
) -> list[_TensorInfo]:
    """Return the tensors in the last `max_bytes` of the header, validated against `size`."""
    # Tensors are listed in the order of their data, so a long header's suffix gives the file size.
    header_offset = max(_LENGTH_FIELD_BYTES, data_offset - max_bytes)
    is_complete = header_offset == _LENGTH_FIELD_BYTES
    tensors = _parse_header(read_range(header_offset, data_offset - header_offset), is_complete)
    expected_size = data_offset + max((tensor.end_offset for tensor in tensors), default=0)
    if size < expected_size:
        raise CorruptFileError(_TRUNCATED_MESSAGE)
    if is_complete and size > expected_size:
        raise CorruptFileError("is longer than its header specifies")
    if is_complete and size == data_offset:
        raise CorruptFileError(NO_TENSORS_MESSAGE)
    # A model may have a few empty buffers, such as the bounds of an unused quantization observer.
    empty_names = [
        tensor.name
        for tensor in tensors
        if tensor.shape == [0] and tensor.dtype in _FLOAT_FORMATS and not tensor.allows_infinity
    ]
    if len(empty_names) > len(tensors) / 2 or any(map(_WEIGHT_NAME_PATTERN.search, empty_names)):
        raise CorruptFileError(EMPTY_TENSORS_MESSAGE)
    return tensors


def _parse_header(header: bytes, is_complete: bool) -> list[_TensorInfo]:
    """Return the tensors in `header`, which is only a suffix unless `is_complete`."""
    error = CorruptFileError("has a corrupt header") if is_complete else UnknownFormatError()
    if not is_complete:
        header = b"{" + header.partition(b"},")[2]
    entries = _parse_object(header, error)
    entries.pop("__metadata__", None)
    try:
        tensors = [
            _TensorInfo(name, entry["dtype"], *entry["data_offsets"], shape=entry.get("shape"))  # type: ignore[misc]
            for name, entry in entries.items()
        ]
    except KeyError, TypeError:
        raise error from None
    for _, dtype, start_offset, end_offset, _ in tensors:
        has_valid_types = (type(dtype), type(start_offset), type(end_offset)) == (str, int, int)
        if not has_valid_types or not 0 <= start_offset <= end_offset:
            raise error
    return tensors


def _parse_object(content: bytes, error: Exception) -> dict[str, Any]:
    """Parse `content` as a JSON object, or raise `error`."""
    try:
        value = jiter.from_json(content, cache_mode="none")
    except ValueError:
        raise error from None
    if not isinstance(value, dict):
        raise error
    return value


def _filter_weight_tensors(tensors: list[_TensorInfo]) -> list[_TensorInfo]:
    names = {tensor.name for tensor in tensors}
    return [
        tensor
        for tensor in tensors
        if tensor.dtype in _FLOAT_FORMATS
        and tensor.end_offset > tensor.start_offset
        and f"{tensor.name}.absmax" not in names  # bitsandbytes packs 4-bit values into any dtype.
    ]


def _are_values_finite(data: bytearray, float_format: _FloatFormat, allows_infinity: bool) -> bool:
    """Return whether `data` has no NaN, nor +inf unless `allows_infinity`. Masks contain -inf."""
    item_size, infinity_bits = float_format
    bits = np.frombuffer(data, f"<u{item_size}", len(data) // item_size)
    magnitudes = bits & (np.iinfo(bits.dtype).max >> 1)
    return not (
        (magnitudes > infinity_bits) | ((bits == infinity_bits) & (not allows_infinity))
    ).any()


def _sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most `max_count` evenly spaced items, always including the last."""
    if len(items) <= max_count:
        return items
    interval_count = max(max_count - 1, 1)
    return [items[-1 - (len(items) - 1) * index // interval_count] for index in range(max_count)]
