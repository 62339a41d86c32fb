"""Read `trainer_state.json`, parsing only the rows that the previous version did not have.

The Trainer rewrites the entire file at each checkpoint, and fields of variable length precede the
history, so a new version is never a byte-wise append. But it usually repeats the old rows byte for
byte. A `PrefixHash` stores their length and hash; if both match, parsing starts after them.

    { "epoch": 2.0, "log_history": [   {...}, {...}   , {...}, {...}   ], "max_steps": 900 }
    '----------- header -----------'   '-- hashed --'  '-- parsed --'  '------ footer -----'

Rows are parsed in batches, which bounds memory use and releases the GIL in between.
"""

import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import jiter
import xxhash

from watcher.config import MAX_CHUNK_BYTES
from watcher.errors import ErrorReason, ReadError
from watcher.history import History, LogRow, StateMetadata
from watcher.history.diff import PrefixHash, extends_state
from watcher.sources.base import Segment, SourceReadResult
from watcher.storage.base import FileVersion, Storage
from watcher.storage.decoding import open_run_file

STATE_FILE_NAME = "trainer_state.json"

_BATCH_BYTES = 1 << 20
_HASH_BUFFER_BYTES = 1 << 18
_BOUNDARY_SEARCH_BYTES = 1 << 16  # Enough for the header, or for the footer and one row.
_GLOBAL_STEP_SEARCH_BYTES = 2048
_MAX_HISTORY_KEY_MATCHES = 10  # Nested objects can have a `log_history` key too.
_PLACEHOLDER_ROW = b"{}"  # Replaces the rows already consumed, so that the rest is valid JSON.

_DECODER = json.JSONDecoder()
_HISTORY_START_PATTERN = re.compile(rb'"log_history"\s*:\s*\[(?=(\s*))')
_GLOBAL_STEP_PATTERN = re.compile(rb'"global_step"\s*:\s*(\d{1,15})\s*,')
_ROW_SEPARATOR_PATTERN = re.compile(r"[\s,]*")
# What remains of a number, keyword, string or escape sequence when the file ends inside it.
_TRUNCATED_TOKEN_PATTERN = re.compile(r'[\w.+-]{0,9}|"(?:[^"\\\n]|\\.)*+\\?')
# Common causes of invalid JSON: a regular expression, the reason and the message.
_ERROR_SIGNATURES = (
    (r"\A\s*\Z", ErrorReason.INCOMPLETE, "is empty"),
    (
        r"\Aversion https://git-lfs",
        ErrorReason.LFS_POINTER,
        "is a Git LFS pointer, not the file itself: run `git lfs pull`",
    ),
    (r"\A\s*<(?!<)", ErrorReason.INVALID, "is an HTML page, not JSON: download the raw file"),
    (r"(?m)^(<{7}|={7}|>{7})", ErrorReason.INVALID, "has merge conflict markers"),
    (
        r"\0{4}",
        ErrorReason.INCOMPLETE,
        "is filled with zero bytes, as after a crash during the write",
    ),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainerState(Segment):
    """A parsed state file. Its history includes the rows of the attempts that it resumed."""

    prefix_hash: PrefixHash | None = None
    matched_prefix_hash: PrefixHash | None = None  # The base state's, if its rows were skipped.

    def extends(self, earlier: TrainerState) -> bool:
        """Return whether this history begins with all the rows of `earlier`."""
        return extends_state(self, earlier)

    def is_prefix_of(self, other: TrainerState) -> bool:
        """Return whether `other` extends this state, and has more rows or a later step."""
        # The last checkpoint can follow the previous one by a few steps, with no row in between.
        progress = len(self.history), self.metadata.global_step
        other_progress = len(other.history), other.metadata.global_step
        return progress < other_progress and len(other.history) > 0 and other.extends(self)


class TrainerStateSource:
    """Reads all the state files of one output directory."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.base_state: TrainerState | None = None  # The state that the next file likely extends.

    def read(self, file: FileVersion) -> SourceReadResult:
        """Parse `file`, skipping the rows of `base_state`, and make the result the base state."""
        base_state = self.base_state
        try:
            state = read_state(self._storage, file, base_state)
        except ReadError as error:
            return SourceReadResult(error=ReadError.from_exception(error))
        skipped_count = len(base_state.history) if base_state and state.matched_prefix_hash else 0
        self.base_state = state
        return SourceReadResult((state,), parsed_row_count=len(state.history) - skipped_count)


def read_state(
    storage: Storage, file: FileVersion, base_state: TrainerState | None = None
) -> TrainerState:
    """Parse the state file `file`, or raise `ReadError`.

    If it extends `base_state`, the shared rows are not parsed again. The history is the same.
    """
    with open_run_file(storage, file.path) as stream:
        parser = _StateParser(stream)
        matched_prefix_hash = parser.skip_base_rows(base_state) if base_state else None
        metadata = parser.parse_to_end()
    return TrainerState(
        file=file,
        metadata=metadata,
        history=parser.history,
        write_time=file.write_time,
        prefix_hash=parser.prefix_hash,
        matched_prefix_hash=matched_prefix_hash,
    )


def read_state_tail(storage: Storage, file: FileVersion) -> tuple[StateMetadata, History]:
    """Return the metadata and at least the last row of `file`, normally in constant time."""
    with open_run_file(storage, file.path) as stream, suppress(ReadError):
        parser = _StateParser(stream)
        parser.skip_to_last_row()
        return parser.parse_to_end(), parser.history
    state = read_state(storage, file)
    return state.metadata, state.history


def read_global_step(storage: Storage, file: FileVersion) -> int:
    """Return the `global_step` of `file`. The Trainer sorts its keys, so it is near the start."""
    with open_run_file(storage, file.path) as stream:
        header = stream.read(_GLOBAL_STEP_SEARCH_BYTES).partition(b'"log_history"')[0]
    match = _GLOBAL_STEP_PATTERN.search(header)
    return int(match[1]) if match else read_state_tail(storage, file)[0].global_step


class _StateParser:
    """Parses one state file in batches, and hashes the bytes of the rows that it consumes."""

    def __init__(self, stream: BinaryIO) -> None:
        self.history = History()
        self._stream = stream
        self._header, self._row_indent = _find_header(stream.read(_BOUNDARY_SEARCH_BYTES))
        self._hasher = xxhash.xxh3_128()
        self._consumed_bytes = 0  # Counted from the end of the header.
        stream.seek(len(self._header))

    @property
    def prefix_hash(self) -> PrefixHash | None:
        if not self._consumed_bytes:
            return None
        return PrefixHash(self._consumed_bytes, self._hasher.digest())

    @property
    def _placeholder(self) -> bytes:
        return _PLACEHOLDER_ROW if self._consumed_bytes else b""

    def skip_base_rows(self, base_state: TrainerState) -> PrefixHash | None:
        """If the file repeats the rows of `base_state`, skip them and return their hash."""
        expected_hash = base_state.prefix_hash
        if expected_hash is None or not self._header:
            return None
        buffer = memoryview(bytearray(_HASH_BUFFER_BYTES))
        while remaining_bytes := expected_hash.byte_count - self._consumed_bytes:
            byte_count = self._stream.readinto(buffer[:remaining_bytes])  # type: ignore[attr-defined]
            if not byte_count:
                break
            self._consume_bytes(buffer[:byte_count])
        if self.prefix_hash == expected_hash:
            self.history = base_state.history
            return expected_hash
        self._hasher.reset()
        self._consumed_bytes = 0
        self._stream.seek(len(self._header))
        return None

    def skip_to_last_row(self) -> None:
        """Seek to the last row boundary without hashing, which invalidates `prefix_hash`."""
        header_size = len(self._header)
        offset = max(header_size, self._stream.seek(0, io.SEEK_END) - _BOUNDARY_SEARCH_BYTES)
        self._stream.seek(offset)
        boundary = self._find_last_row_boundary(self._stream.read())
        self._consumed_bytes = offset + boundary - header_size if boundary else 0
        self._stream.seek(header_size + self._consumed_bytes)

    def parse_to_end(self) -> StateMetadata:
        """Append the remaining rows to `history`, and return the other fields."""
        rows: list[LogRow] = []
        unparsed = b""
        while chunk := self._stream.read(max(_BATCH_BYTES, len(unparsed))):
            self.history = self.history.with_rows(rows)
            unparsed += chunk
            if len(unparsed) > MAX_CHUNK_BYTES:
                raise ReadError.from_size_limit("a chunk with no row boundary", MAX_CHUNK_BYTES)
            rows, unparsed = self._parse_complete_rows(unparsed)
        document, last_rows = self._parse_tail(unparsed, len(self.history) + len(rows))
        self.history = self.history.with_rows(rows + last_rows)
        return StateMetadata.from_document(document, self.history.last_step)

    def _parse_complete_rows(self, data: bytes) -> tuple[list[LogRow], bytes]:
        """Return the rows before the last row boundary in `data`, and the bytes after it."""
        boundary = self._find_last_row_boundary(data)
        if not boundary:
            return [], data
        batch = memoryview(data)[:boundary]
        try:
            elements = jiter.from_json(b"".join([b"[", self._placeholder, batch, b"]"]))
        except ValueError:  # A false boundary, or invalid JSON, which `_parse_tail` reports.
            return [], data
        rows = self._extract_rows(elements)
        self._consume_bytes(batch)
        return rows, data[boundary:]

    def _parse_tail(
        self, tail: bytes, preceding_row_count: int
    ) -> tuple[dict[str, Any], list[LogRow]]:
        """Parse the header and `tail` as one document. Return it, and the rows in `tail`."""
        text = _decode_text(self._header + self._placeholder + tail)
        try:
            document = json.loads(text)
        except ValueError as error:
            raise _diagnose_json_error(text, error, preceding_row_count) from None
        if not isinstance(document, dict) or not isinstance(document.get("log_history"), list):
            raise ReadError(ErrorReason.INVALID, "is not a Trainer state: no log_history list")
        rows = self._extract_rows(document["log_history"])
        if self._header:
            self._consume_bytes(tail[: _measure_elements(tail, len(rows))])
        return document, rows

    def _extract_rows(self, elements: list[Any]) -> list[LogRow]:
        """Return the `elements` of `log_history` without the placeholder."""
        if elements and not isinstance(elements[0], dict):
            message = "is not a Trainer state: log_history is not a list of objects"
            raise ReadError(ErrorReason.INVALID, message)
        return elements[bool(self._consumed_bytes) :]

    def _find_last_row_boundary(self, data: bytes) -> int:
        """Return the last offset in `data` that appears to end a row, or 0. Parsing verifies it."""
        separators = [b"}," + self._row_indent + b"{"] if self._row_indent else [b"},{", b"}, {"]
        return max(map(data.rfind, separators)) + 1 if self._header else 0

    def _consume_bytes(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        self._consumed_bytes += len(data)


def _find_header(prefix: bytes) -> tuple[bytes, bytes]:
    """Return `prefix` up to the `[` of `log_history`, and the whitespace before a row.

    Both are empty if `prefix` has no top-level `log_history`.
    """
    for match in islice(_HISTORY_START_PATTERN.finditer(prefix), _MAX_HISTORY_KEY_MATCHES):
        header = prefix[: match.end()]
        with suppress(ValueError):
            json.loads(_decode_text(header + b"]}"))  # Fails if the key is not at the top level.
            return header, match[1]
    return b"", b""


def _measure_elements(data: bytes, element_count: int) -> int:
    """Return the length in bytes of the first `element_count` JSON array elements in `data`."""
    text, end_index = _decode_text(data), 0
    with suppress(ValueError):
        for _ in range(element_count):
            separator = _ROW_SEPARATOR_PATTERN.match(text, end_index)
            _, end_index = _DECODER.raw_decode(text, separator.end() if separator else end_index)
    return len(text[:end_index].encode(errors="surrogateescape"))


def _decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _diagnose_json_error(text: str, error: ValueError, preceding_row_count: int) -> ReadError:
    """Explain the `error` from parsing `text`, which omits the first `preceding_row_count` rows."""
    for pattern, reason, message in _ERROR_SIGNATURES:
        if re.search(pattern, text):
            return ReadError(reason, message)
    if not isinstance(error, json.JSONDecodeError):
        return ReadError(ErrorReason.LIMIT, "has an integer of thousands of digits")
    is_unclosed_object = text.lstrip().startswith("{") and error.msg != "Extra data"
    if is_unclosed_object and _TRUNCATED_TOKEN_PATTERN.fullmatch(text[error.pos :].strip()):
        message = "is truncated: it ends before its JSON is complete"
        return ReadError(ErrorReason.INCOMPLETE, message)
    location = (
        f"after row {preceding_row_count:,}" if preceding_row_count else f"at line {error.lineno}"
    )
    return ReadError(ErrorReason.INVALID, f"is not valid JSON: {error.msg.lower()} {location}")
