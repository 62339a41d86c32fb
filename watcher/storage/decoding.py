"""Open a run's file for parsing: within the size limit, as UTF-8, with uniform errors."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from watcher.config import MAX_CHUNK_BYTES, MAX_FILE_BYTES, MAX_NESTING_DEPTH
from watcher.errors import ErrorReason, NestingError, ReadError
from watcher.storage.base import Storage

# A file that was copied from a web page's source view can arrive as a Markdown table.
_TABLE_ROW_PATTERN = re.compile(r"^\| (.*?) ?\| \|[ \t\r]*$", re.MULTILINE)
_START_PATTERN = re.compile(r"\s*[{\[|][\s -~]", re.ASCII)  # Of JSON, or of such a table.
_PREFIX_BYTES = 64


@contextmanager
def open_run_file(storage: Storage, path: str, is_text: bool = True) -> Iterator[BinaryIO]:
    """Yield the file at `path`, as UTF-8 if `is_text`. Any failure becomes a `ReadError`."""
    try:
        with storage.open_file(path) as stream:
            size = stream.seek(0, io.SEEK_END)
            if size > MAX_FILE_BYTES:
                raise ReadError.from_size_limit("the file", MAX_FILE_BYTES)
            stream.seek(0)
            yield _transcode_to_utf8(stream, size) if is_text else stream
    except OSError as error:
        raise ReadError.from_exception(error) from None
    except NestingError, RecursionError:
        message = f"values are nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
        raise ReadError(ErrorReason.LIMIT, message) from None


def _transcode_to_utf8(stream: BinaryIO, size: int) -> BinaryIO:
    """Undo the changes of editors and web pages. A file that the Trainer wrote is not copied."""
    prefix = stream.read(_PREFIX_BYTES)
    stream.seek(0)
    encoding = json.detect_encoding(prefix)
    is_inferred_from_zeros = encoding.endswith(("-le", "-be"))  # There is no byte order mark.
    if is_inferred_from_zeros and not _START_PATTERN.match(prefix.decode(encoding, "replace")):
        encoding = "utf-8"  # The zero bytes come from a crash.
    if encoding == "utf-8" and not prefix.startswith(b"|"):
        return stream
    if size > MAX_CHUNK_BYTES:
        raise ReadError.from_size_limit("the file is not plain UTF-8 JSON and", MAX_CHUNK_BYTES)
    text = stream.read(MAX_CHUNK_BYTES).decode(encoding, errors="replace")
    return io.BytesIO(_TABLE_ROW_PATTERN.sub(r"\1", text).encode())
