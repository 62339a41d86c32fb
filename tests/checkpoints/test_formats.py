"""Fuzz the file parsers: any content is validated in bounded time and memory, with no exception.

`EXAMPLES=50000 pytest tests/checkpoints/test_formats.py` runs a longer search.
"""

import json
import struct
import time
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.checkpoints import (
    INDEX_FILE,
    make_archive,
    make_sharded_files,
    validate_directory,
    write_files,
)

MAX_MEMORY_BYTES = 16 << 20
MAX_CPU_SECONDS = 2  # Detects a hang. It is not a performance target.
SHARDED_FILES = make_sharded_files(2)
SHARD_FILE = "model-00001-of-00002.safetensors"

offsets = st.integers(-2, 300) | st.sampled_from([2**31, 2**63, 2**64, 10**400, 0.5, True, None])
json_values = st.recursive(
    offsets | st.text(max_size=5) | st.floats(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3)
    ),
    max_leaves=6,
)
tensor_entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "F16", "BF16", "I8"]) | json_values,
        "data_offsets": st.lists(offsets, min_size=2, max_size=2) | json_values,
    }
)
shard_indexes = json_values.map(lambda value: json.dumps({"weight_map": value}).encode())


def add_length_prefix(header):
    return struct.pack("<Q", len(header)) + header


def to_bytes(content):
    return content.encode() if isinstance(content, str) else content


@st.composite
def draw_mutated_content(draw, content):
    buffer = bytearray(to_bytes(content))
    for _ in range(draw(st.integers(1, 4))):
        offset = draw(st.integers(0, len(buffer)))
        buffer[offset : offset + draw(st.integers(0, 9))] = draw(st.binary(max_size=9))
    return bytes(buffer)


@st.composite
def draw_safetensors_file(draw):
    """An arbitrary header, followed by as much data as it specifies, up to 300 bytes."""
    header = draw(st.dictionaries(st.text(max_size=3), tensor_entries | json_values, max_size=4))
    length = 0
    for entry in header.values():
        match entry:
            case {"data_offsets": [*_, end_offset]} if end_offset in range(301):
                length = max(length, int(end_offset))
    data = draw(st.binary(min_size=length, max_size=length))
    return add_length_prefix(json.dumps(header).encode()) + data


@pytest.fixture(scope="module")
def validate_with_file(tmp_path_factory):
    """Validates a sharded checkpoint with one file replaced, and asserts the resource limits."""
    directory = write_files(tmp_path_factory.mktemp("checkpoint"), SHARDED_FILES)

    def validate_with_file(name, content):
        (directory / name).write_bytes(content)
        start_time = time.process_time()
        tracemalloc.start()
        try:
            result = validate_directory(directory)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            (directory / name).unlink()
            if name in SHARDED_FILES:
                write_files(directory, {name: SHARDED_FILES[name]})
        assert peak_bytes < MAX_MEMORY_BYTES
        assert time.process_time() - start_time < MAX_CPU_SECONDS
        if result.corruption:
            assert result.corruption.isprintable()
            assert len(result.corruption) < 300
        return result

    return validate_with_file


@given(draw_mutated_content(SHARDED_FILES[SHARD_FILE]) | draw_safetensors_file())
@example(b"\xff" * 8 + b"{}")
@example(add_length_prefix(b'{"a":' + b"[" * 100_000))
@example(add_length_prefix(b'{"a":' + b"9" * 100_000 + b"}"))
@example(add_length_prefix(b'{"a":[' + b"{}," * 40_000 + b"{}]}"))
@example(add_length_prefix(b"{" + b" " * 5_000_000 + b"}"))
def test_fuzz_safetensors(validate_with_file, content):
    validate_with_file(SHARD_FILE, content)


@given(draw_mutated_content(SHARDED_FILES[INDEX_FILE]) | shard_indexes)
@example(b'{"weight_map":{"a":"../../../outside"}}')
@example(b'{"weight_map":{"a":"' + b"\\u0000" * 20_000 + b'"}}')
@example(b'{"weight_map":{"a":"\\ud800"}}')
def test_fuzz_shard_index(validate_with_file, content):
    validate_with_file(INDEX_FILE, content)


@given(draw_mutated_content(make_archive()) | st.binary(max_size=40))
def test_fuzz_zip(validate_with_file, content):
    validate_with_file("optimizer.pt", content)


@given(st.from_regex(r"model-[0-9]{1,30}-of-[0-9]{1,30}\.bin", fullmatch=True))
@example("model-1-of-999999999.bin")
def test_fuzz_shard_names(validate_with_file, name):
    validate_with_file(name, make_archive())


@pytest.mark.parametrize("name", [SHARD_FILE, INDEX_FILE, "optimizer.pt"])
def test_truncation_at_every_offset(validate_with_file, name):
    content = to_bytes(SHARDED_FILES[name])
    for length in range(len(content)):
        assert validate_with_file(name, content[:length]).corruption.startswith(name), length
