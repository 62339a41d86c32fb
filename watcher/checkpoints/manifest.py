"""The manifest that lists one run's retained copies, and the lock that guards it."""

import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from watcher.checkpoints.models import CopyKey
from watcher.discovery.naming import RETENTION_MANIFEST_NAME
from watcher.storage.base import FileType, FileVersion

type FilesByPath = Mapping[str, FileVersion]  # By path relative to the checkpoint.
type _Label = Annotated[str, msgspec.Meta(pattern=r"\A-?[0-9]{1,20}(~[0-9]{1,9})?\Z")]

_LOCK_FILE_NAME = ".kept.lock"
_LOCK_TIMEOUT_SECONDS = 1
_LOCK_POLL_SECONDS = 0.005


class ManifestEntry(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A linked file in `.kept.json`. It is stored as an array: do not reorder the fields."""

    inode: int
    size: int
    mtime_ns: int
    owner_id: int
    is_regular: bool

    @classmethod
    def from_file_version(cls, file: FileVersion) -> Self:
        return cls(file.inode, file.size, file.mtime_ns, file.owner_id, file.is_regular)

    def to_file_version(self, path: str) -> FileVersion:
        return FileVersion(
            path,
            size=self.size,
            mtime_ns=self.mtime_ns,
            inode=self.inode,
            owner_id=self.owner_id,
            file_type=FileType.REGULAR if self.is_regular else FileType.OTHER,
        )


class RetentionManifest(msgspec.Struct, kw_only=True):
    """`.kept.json`. Each `name` is a stored key, and must not change.

    Version 2 is written only if a label has a serial number, which version 1 does not allow.
    """

    version: Literal[1, 2] = msgspec.field(name="version", default=1)
    run_path: str = msgspec.field(name="run_path")
    run_inode: int = msgspec.field(name="inode")
    entries_by_label: dict[_Label, dict[str, ManifestEntry]] = msgspec.field(name="held")

    @classmethod
    def from_files(
        cls, run_path: str, run_inode: int, files: Mapping[CopyKey, FilesByPath]
    ) -> Self:
        return cls(
            version=2 if any(key.serial_number > 1 for key in files) else 1,
            run_path=run_path,
            run_inode=run_inode,
            entries_by_label={
                key.label: {
                    path: ManifestEntry.from_file_version(file) for path, file in linked.items()
                }
                for key, linked in files.items()
            },
        )

    @property
    def copy_sizes(self) -> list[int]:
        return [
            sum(entry.size for entry in entries.values())
            for entries in self.entries_by_label.values()
        ]

    def to_files(self) -> dict[CopyKey, FilesByPath]:
        return {
            CopyKey(*map(int, label.split("~"))): {
                path: entry.to_file_version(path) for path, entry in entries.items()
            }
            for label, entries in self.entries_by_label.items()
        }


def read_manifest(dir_fd: int) -> RetentionManifest | None:
    """Return the manifest in the directory `dir_fd`, or None if it is corrupt or too new."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(RETENTION_MANIFEST_NAME, flags, dir_fd=dir_fd), "rb") as stream:
        try:
            # msgspec's own JSON codec rejects the surrogates of a path that is not UTF-8.
            return msgspec.convert(json.load(stream), RetentionManifest, str_keys=True)
        except ValueError:
            return None


def write_manifest(dir_fd: int, manifest: RetentionManifest) -> None:
    """Atomically replace the manifest in the directory `dir_fd`."""
    temporary_name = f"{RETENTION_MANIFEST_NAME}.new"
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(temporary_name, flags, 0o600, dir_fd=dir_fd), "w") as stream:
        stream.write(json.dumps(msgspec.to_builtins(manifest)))
        stream.flush()
        os.fsync(stream.fileno())
    os.rename(temporary_name, RETENTION_MANIFEST_NAME, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)


def iter_manifests(retention_directory: Path) -> Iterator[tuple[str, RetentionManifest, float]]:
    """Yield the relative directory, content and mtime of every readable manifest."""
    with suppress(OSError):
        real_directory = os.path.realpath(retention_directory)
        for path, subdirectory_names, file_names, dir_fd in os.fwalk(real_directory):
            if RETENTION_MANIFEST_NAME not in file_names:
                continue
            # The contents of a copy are untrusted. Any other subdirectory is a nested run's.
            subdirectory_names[:] = [
                name for name in subdirectory_names if not name.startswith(("checkpoint-", ".kept"))
            ]
            with suppress(OSError):
                if manifest := read_manifest(dir_fd):
                    mtime = os.lstat(RETENTION_MANIFEST_NAME, dir_fd=dir_fd).st_mtime
                    yield os.path.relpath(path, real_directory), manifest, mtime


@contextmanager
def lock_manifest(dir_fd: int) -> Iterator[None]:
    """Exclude other daemons from the directory `dir_fd`, or fail with `EAGAIN` after a timeout.

    The lock file stays as long as the manifest, so that a full disk cannot prevent a release.
    `filelock` is not used because it accepts no directory descriptor.
    """
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(_LOCK_FILE_NAME, flags, 0o600, dir_fd=dir_fd), "rb") as lock_file:
            if _try_lock(lock_file.fileno(), dir_fd):
                try:
                    yield
                finally:
                    if not os.access(RETENTION_MANIFEST_NAME, os.F_OK, dir_fd=dir_fd):
                        with suppress(FileNotFoundError):
                            os.unlink(_LOCK_FILE_NAME, dir_fd=dir_fd)
                return
        if time.monotonic() > deadline:
            raise OSError(errno.EAGAIN, "another daemon holds the lock")
        time.sleep(_LOCK_POLL_SECONDS)


def _try_lock(lock_fd: int, dir_fd: int) -> bool:
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The previous holder may have deleted the file after this process opened it.
        return os.path.samestat(os.fstat(lock_fd), os.lstat(_LOCK_FILE_NAME, dir_fd=dir_fd))
    except OSError as error:  # Lustre and NFS can be mounted without locks.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
