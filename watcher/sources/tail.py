"""Base classes for files that a job appends to. Each read parses only the new bytes."""

import json
from abc import ABC, abstractmethod
from typing import BinaryIO, ClassVar, override

from watcher.config import MAX_CHUNK_BYTES, MAX_NESTING_DEPTH
from watcher.errors import ErrorReason, ReadError
from watcher.history import LogRow, flatten_row
from watcher.sources.base import SourcePrecedence, SourceReadResult
from watcher.sources.segmentation import LogEntry, LogSegmenter
from watcher.storage.base import FileVersion, Storage
from watcher.storage.decoding import open_run_file

_BOUNDARY_SAMPLE_BYTES = 256
_MAX_PROBE_LINES = 100  # A file with no entry in this many lines belongs to another program.


class AppendOnlyLogSource(ABC):
    """The source of one live log. A log that is truncated or replaced is parsed from the start."""

    precedence: ClassVar[SourcePrecedence]
    is_text: ClassVar[bool] = True
    has_unix_times: ClassVar[bool] = False
    prefers_log_times: ClassVar[bool] = False  # Whether times in the log override its mtime.

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._file: FileVersion | None = None  # The version last read.
        self._parsed_row_count = 0  # In the current read.
        self._reset_parser()

    def read(self, file: FileVersion) -> SourceReadResult:
        """Parse what was appended to `file`, and return all its segments."""
        read_error, self._parsed_row_count = None, 0
        try:
            with open_run_file(self._storage, file.path, self.is_text) as stream:
                if not self._is_prefix_unchanged(file, stream):
                    self._reset_parser()
                self._file = file
                stream.seek(self._offset)
                try:
                    self._parse_new_entries(stream)
                finally:
                    self._boundary_samples = self._read_boundary_samples(stream)
        except ReadError as error:
            read_error = ReadError.from_exception(error)
        segments = self._segmenter.build_segments(self._file or file, self.prefers_log_times)
        return SourceReadResult(segments, self._parsed_row_count, read_error)

    @abstractmethod
    def _parse_new_entries(self, stream: BinaryIO) -> None:
        """Add each complete entry in `stream` to `_segmenter`, and advance `_offset` past it."""

    def _reset_parser(self) -> None:
        self._segmenter = LogSegmenter(self.precedence, self.has_unix_times)
        self._offset = 0
        self._boundary_samples = (b"", b"")

    def _is_prefix_unchanged(self, file: FileVersion, stream: BinaryIO) -> bool:
        """Return whether the first `_offset` bytes are unchanged, by sampling their two ends.

        If they are, `stream` is left at `_offset`.
        """
        previous = self._file
        return (
            previous is not None
            and file.inode == previous.inode
            and (file.size > previous.size or file == previous)
            and self._read_boundary_samples(stream) == self._boundary_samples
        )

    def _read_boundary_samples(self, stream: BinaryIO) -> tuple[bytes, bytes]:
        """Return the first bytes of `stream`, and the last ones before `_offset`."""
        length = min(self._offset, _BOUNDARY_SAMPLE_BYTES)
        stream.seek(0)
        first_bytes = stream.read(length)
        stream.seek(self._offset - length)
        return first_bytes, stream.read(length)


class JsonLinesSource(AppendOnlyLogSource):
    """The source of a live log with one JSON object on each line."""

    # Whether only this format uses the file's name, so that unusable content is an error.
    has_exclusive_name: ClassVar[bool] = False

    @abstractmethod
    def _parse_entry(self, record: LogRow) -> LogEntry | None:
        """Return the entry for one line's JSON object, or None to skip the line."""

    @override
    def _reset_parser(self) -> None:
        super()._reset_parser()
        self._line_count = 0
        self._has_rows = False
        self._is_last_line_valid = True

    @override
    def _is_prefix_unchanged(self, file: FileVersion, stream: BinaryIO) -> bool:
        if not super()._is_prefix_unchanged(file, stream):
            return False
        # The last line may have been accepted without its newline, because it parsed. If anything
        # but a newline follows, that line was incomplete, and the log is parsed from the start.
        return self._boundary_samples[1][-1:] in b"\n" or stream.read(1) in b"\r\n"

    @override
    def _parse_new_entries(self, stream: BinaryIO) -> None:
        self._parse_new_lines(stream)
        if self._has_rows or not self.has_exclusive_name:
            return
        if not self._is_last_line_valid:
            raise ReadError(ErrorReason.INVALID, "has no rows, and contains invalid lines")
        if not self._line_count:  # A full disk leaves an empty file.
            raise ReadError(ErrorReason.INCOMPLETE, "has no complete line")

    def _parse_new_lines(self, stream: BinaryIO) -> None:
        while self._segmenter.has_attempts or self._line_count < _MAX_PROBE_LINES:
            line = stream.readline(MAX_CHUNK_BYTES + 1)
            if not line:
                return
            if len(line) > MAX_CHUNK_BYTES:
                raise ReadError.from_size_limit("a line", MAX_CHUNK_BYTES)
            is_terminated = line.endswith(b"\n")
            if record := _parse_line(line, is_terminated):
                if entry := self._parse_entry(record):
                    self._segmenter.add_entry(entry)
                    self._has_rows |= bool(entry.row)
            elif not is_terminated:  # A partial line, which may be a new job's.
                self._segmenter.has_unattributed_write |= self.has_unix_times
                return
            self._offset += len(line)
            if not line.isspace():
                self._is_last_line_valid = bool(record) and self._segmenter.has_attempts
                self._line_count += 1
                self._parsed_row_count += 1
            if not is_terminated:
                return


def _parse_line(line: bytes, is_terminated: bool) -> LogRow | None:
    """Return the JSON object in `line`, if any. Raise `NestingError` if it is nested too deeply."""
    record = _parse_json_object(line.lstrip(b"\0"))  # A crash can leave zero bytes.
    if not record and is_terminated:
        # A job that is killed mid-write leaves a partial line, to which the next attempt appends.
        record = _parse_json_object(line[line.rfind(b'{"') :])
    if record and line.count(b"{") + line.count(b"[") > MAX_NESTING_DEPTH:
        flatten_row(record)  # Raises now, before the row can invalidate an entire batch.
    return record


def _parse_json_object(data: bytes) -> LogRow | None:
    try:
        value = json.loads(data.decode(errors="replace"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
