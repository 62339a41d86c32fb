"""The `Storage` protocol, through which every file of a run is listed and read."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from enum import IntEnum, auto
from typing import BinaryIO, NamedTuple, Protocol

from watcher.storage.permissions import Permissions

type RangeReader = Callable[[int, int], bytes]
"""Takes an offset and a length in bytes, and reads nothing beyond that range."""

_NANOSECONDS_PER_SECOND = 10**9
_MAX_MTIME_SKEW_NS = 600 * _NANOSECONDS_PER_SECOND
_COARSEST_TIMESTAMP_SECONDS = 2


class FileType(IntEnum):
    REGULAR = auto()
    DIRECTORY = auto()
    SYMLINK = auto()
    OTHER = auto()


class FileVersion(NamedTuple):
    """One version of a file or directory. Two are equal only if it did not change in between."""

    path: str
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0  # 0 if the file could not be examined.
    device: int = 0
    owner_id: int = 0
    file_type: FileType = FileType.REGULAR
    # With whole-second timestamps, a rewrite within the same second is undetectable. Such a
    # version is superseded, and the file is read once more, when that second has passed.
    is_provisional: bool = False
    group_id: int = 0
    mode: int = 0  # The permission bits.

    @property
    def mtime(self) -> float:
        return self.mtime_ns / _NANOSECONDS_PER_SECOND

    @property
    def ctime(self) -> float:
        return self.ctime_ns / _NANOSECONDS_PER_SECOND

    @property
    def write_time(self) -> float:
        """The Unix time of the last write.

        An mtime far in the future would outrank every later write, so the ctime replaces it.
        """
        is_in_future = self.mtime_ns > self.ctime_ns + _MAX_MTIME_SKEW_NS
        return (self.ctime_ns if is_in_future else self.mtime_ns) / _NANOSECONDS_PER_SECOND

    @property
    def is_regular(self) -> bool:
        return self.file_type is FileType.REGULAR

    def is_same_file(self, other: FileVersion) -> bool:
        """Return whether `other` is a version of the same inode."""
        return self.inode == other.inode and self.device == other.device

    def has_same_content(self, other: FileVersion | None) -> bool:
        """Compare size and mtime only, since some file systems give each hard link an inode."""
        return other is not None and self.size == other.size and self.mtime_ns == other.mtime_ns


class DirectoryEntry(Protocol):
    """The part of `os.DirEntry` that costs no further request to the storage."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str: ...

    def is_dir(self, *, follow_symlinks: bool) -> bool: ...

    def is_symlink(self) -> bool: ...


class OpenDirectory(Protocol):
    """A recursive listing of a checkpoint, with random access to its files."""

    @property
    def files(self) -> Mapping[str, FileVersion]:
        """Every entry but directories, by relative path, which is also the version's `path`.

        A version's ctime is set to its mtime, because creating a hard link changes the real one.
        It has no `group_id` or `mode`.
        """

    @property
    def is_complete(self) -> bool:
        """False if the listing reached a limit, or a subdirectory denied access."""

    @property
    def last_write_time(self) -> float:
        """The latest mtime in `files`, or the directory's own if there is no file."""

    def open_ranges(self, relative_path: str) -> AbstractContextManager[RangeReader]:
        """Open a regular file for range reads. Raise `OSError` or `ReadError` on failure."""


class Storage(Protocol):
    """A read-only file tree. Methods are thread-safe, may block, and raise `OSError`.

    Paths are absolute. Only `resolve_path` follows symbolic links.
    """

    def stat(self, path: str) -> FileVersion:
        """Return the current version of the file, directory or symbolic link at `path`."""

    def is_current(self, version: FileVersion) -> bool:
        """Return whether the file still exists in this version. Never raises."""

    def list_directory(self, path: str) -> Iterator[DirectoryEntry]:
        """Yield the entries of the directory at `path`, in any order."""

    def open_file(self, path: str) -> BinaryIO:
        """Open the regular file at `path`. Raise `ReadError` for any other type of file."""

    def open_directory(
        self, path: str, name_pattern: re.Pattern[str] | None = None
    ) -> AbstractContextManager[OpenDirectory]:
        """List `path` recursively, omitting entries whose names do not match `name_pattern`."""

    def read_link(self, path: str) -> str:
        """Return the target of the symbolic link at `path`."""

    def resolve_path(self, path: str, *, strict: bool = True) -> str:
        """Return `path` with no symbolic link in it. If `strict`, the target must exist."""

    def get_free_bytes(self, path: str) -> int | None:
        """Return the free space at `path`, or None if it is unknown. Never raises."""

    def get_permissions(self, version: FileVersion) -> Permissions:
        """Return who may access a file or directory. `version` is a result of `stat`."""

    def get_owner_name(self, owner_id: int) -> str:
        """Return the user name for a `FileVersion.owner_id`. Never raises."""


def get_file_version(storage: Storage, path: str, now: float) -> FileVersion | None:
    """Return the version of the file at `path` at Unix time `now`, or None if it does not exist."""
    try:
        version = storage.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError:  # Opening the file fails in the same way, and reports the cause.
        return FileVersion(path)
    is_coarse = version.ctime_ns % _NANOSECONDS_PER_SECOND == 0
    if is_coarse and now - version.ctime < _COARSEST_TIMESTAMP_SECONDS:
        return version._replace(is_provisional=True)
    return version


def path_exists(storage: Storage, path: str) -> bool:
    """Return whether `path` can be examined. A dangling symbolic link exists."""
    try:
        storage.stat(path)
    except OSError:
        return False
    return True
