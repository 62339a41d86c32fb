"""Storage on a POSIX file system, local or mounted."""

import errno
import os
import pwd
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO
lazy import shutil

from watcher.errors import ErrorReason, ReadError
from watcher.storage.base import FileType, FileVersion, RangeReader
from watcher.storage.permissions import ACL_ATTRIBUTE, Permissions
from watcher.text import escape_surrogates

DIRECTORY_OPEN_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_MAX_ENTRY_COUNT = 50_000  # DeepSpeed writes three files for each rank.
_MAX_SUBDIRECTORY_COUNT = 64  # Each takes a descriptor while the directory is open.
# Most reads are of a file's first or last few lines, for which the default of 128 KiB is wasteful.
_BUFFER_BYTES = 8 << 10
_FILE_TYPES = {
    stat.S_IFREG: FileType.REGULAR,
    stat.S_IFDIR: FileType.DIRECTORY,
    stat.S_IFLNK: FileType.SYMLINK,
}
_NOT_A_FILE_MESSAGES = {
    stat.S_IFLNK: "is a symbolic link to a file, which is followed only when given as a PATH",
    stat.S_IFDIR: "is a directory, not a regular file",
}


class LocalStorage:
    """Implements `Storage`. It never opens a pipe or device, or a file through a symbolic link."""

    def stat(self, path: str) -> FileVersion:
        return to_file_version(path, os.lstat(path))

    def is_current(self, version: FileVersion) -> bool:
        # This is the main work of an idle daemon, so it builds no `FileVersion`.
        try:
            status = os.lstat(version.path)
        except OSError:
            return False
        current = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return version[1:5] == current and not version.is_provisional

    def list_directory(self, path: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(path) as entries:
            yield from entries

    def open_file(self, path: str) -> BinaryIO:
        return _open_regular_file(path)

    @contextmanager
    def open_directory(
        self, path: str, name_pattern: re.Pattern[str] | None = None, *, dir_fd: int | None = None
    ) -> Iterator[LocalDirectory]:
        """With `dir_fd`, `path` is a name in that open directory."""
        with ExitStack() as stack:
            descriptor = _open_without_links(path, DIRECTORY_OPEN_FLAGS, dir_fd)
            yield LocalDirectory(descriptor, stack, name_pattern)

    def read_link(self, path: str) -> str:
        return os.readlink(path)

    def resolve_path(self, path: str, *, strict: bool = True) -> str:
        return os.path.realpath(path, strict=strict)

    def get_free_bytes(self, path: str) -> int | None:
        try:
            return shutil.disk_usage(path).free
        except OSError:
            return None

    def get_permissions(self, version: FileVersion) -> Permissions:
        try:
            acl = os.getxattr(version.path, ACL_ATTRIBUTE, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
                raise
            acl = b""
        return Permissions(version.owner_id, version.group_id, version.mode, acl)

    @staticmethod
    @cache
    def get_owner_name(owner_id: int) -> str:
        try:
            return escape_surrogates(pwd.getpwuid(owner_id).pw_name)
        except KeyError:  # Common in a container.
            return str(owner_id)


class LocalDirectory:
    """Implements `OpenDirectory` with descriptors, so no file is reached through a link.

    Every descriptor is closed when `stack` exits.
    """

    def __init__(
        self, descriptor: int, stack: ExitStack, name_pattern: re.Pattern[str] | None
    ) -> None:
        self.files: dict[str, FileVersion] = {}
        self.descriptors: dict[str, int] = {}  # By relative path, parents first. "" is the top.
        self.is_complete = True
        self._stack = stack
        self._name_pattern = name_pattern
        self._entry_count = 0
        self._add_directory("", descriptor)

    @property
    def last_write_time(self) -> float:
        if not self.files:
            return os.fstat(self.descriptors[""]).st_mtime
        return max(self.files.values(), key=attrgetter("mtime_ns")).mtime

    def locate_file(self, relative_path: str) -> tuple[int, str]:
        """Return the descriptor of the parent of `relative_path`, and its base name."""
        parent_path, name = os.path.split(relative_path)
        return self.descriptors[parent_path], name

    @contextmanager
    def open_ranges(self, relative_path: str) -> Iterator[RangeReader]:
        parent_descriptor, name = self.locate_file(relative_path)
        with _open_regular_file(name, parent_descriptor) as stream:
            descriptor = stream.fileno()
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # Disables read-ahead.
            yield lambda offset, length: os.pread(descriptor, length, offset)

    def _add_directory(self, relative_path: str, descriptor: int) -> None:
        self.descriptors[relative_path] = descriptor
        self._stack.callback(os.close, descriptor)
        prefix = os.path.join(relative_path, "")
        with os.scandir(descriptor) as entries:
            for entry in entries:
                self._entry_count += 1
                if self._entry_count > _MAX_ENTRY_COUNT:
                    self.is_complete = False
                    return
                if self._name_pattern and not self._name_pattern.fullmatch(entry.name):
                    continue
                with suppress(FileNotFoundError):  # A temporary file, or checkpoint rotation.
                    self._add_entry(prefix + entry.name, entry, descriptor)

    def _add_entry(self, relative_path: str, entry: os.DirEntry[str], dir_fd: int) -> None:
        if not entry.is_dir(follow_symlinks=False):
            status = entry.stat(follow_symlinks=False)
            self.files[relative_path] = to_file_version(relative_path, status, ignore_ctime=True)
        elif len(self.descriptors) > _MAX_SUBDIRECTORY_COUNT:
            self.is_complete = False
        else:
            try:
                descriptor = os.open(entry.name, DIRECTORY_OPEN_FLAGS, dir_fd=dir_fd)
                self._add_directory(relative_path, descriptor)
            except PermissionError:
                self.is_complete = False


def to_file_version(path: str, status: os.stat_result, ignore_ctime: bool = False) -> FileVersion:
    """Convert the result of `os.lstat(path)`. With `ignore_ctime`, it is as in `OpenDirectory`."""
    fields = (
        path,
        status.st_size,
        status.st_mtime_ns,
        status.st_mtime_ns if ignore_ctime else status.st_ctime_ns,
        status.st_ino,
        status.st_dev,
        status.st_uid,
        _FILE_TYPES.get(stat.S_IFMT(status.st_mode), FileType.OTHER),
        False,
        0 if ignore_ctime else status.st_gid,
        0 if ignore_ctime else stat.S_IMODE(status.st_mode),
    )
    return tuple.__new__(FileVersion, fields)  # Skips the constructor, which doubles the cost.


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` in one step, unless the block raises."""
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary_path.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_regular_file(path: str, dir_fd: int | None = None) -> BinaryIO:
    handle = _open_without_links(path, os.O_PATH, dir_fd)  # Pins the file without opening it.
    try:
        file_format = stat.S_IFMT(os.fstat(handle).st_mode)
        if file_format != stat.S_IFREG:
            default = "is a pipe, socket or device, not a regular file"
            raise ReadError(ErrorReason.NOT_A_FILE, _NOT_A_FILE_MESSAGES.get(file_format, default))
        return open(f"/proc/self/fd/{handle}", "rb", buffering=_BUFFER_BYTES)
    finally:
        os.close(handle)


def _open_without_links(path: str, flags: int, dir_fd: int | None) -> int:
    """Return a descriptor for `path`, none of whose parents may be a symbolic link.

    A symbolic link swapped into `path` after the scan would lead elsewhere, so the descriptor's
    real path is verified. That costs a file server one call, however deep `path` is.
    """
    handle = os.open(path, flags | os.O_NOFOLLOW, dir_fd=dir_fd)
    try:
        if dir_fd is None and os.readlink(f"/proc/self/fd/{handle}").casefold() != path.casefold():
            raise FileNotFoundError(errno.ENOENT, "was moved or deleted")
    except OSError:
        os.close(handle)
        raise
    return handle
