"""The `--keep-good` directory: hard-link copies of checkpoints, and a manifest for each run.

Only files that the manifest lists are ever deleted, and no symbolic link is followed.
"""

import errno
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

import xxhash

from watcher.checkpoints.links import (
    are_files_unchanged,
    is_same_file,
    publish_staging_directory,
    remove_staging_directory,
    stage_links,
    unlink_files,
)
from watcher.checkpoints.manifest import (
    FilesByPath,
    RetentionManifest,
    iter_manifests,
    lock_manifest,
    read_manifest,
    write_manifest,
)
from watcher.checkpoints.models import CopyKey
from watcher.discovery.naming import RETENTION_MANIFEST_NAME
from watcher.errors import UserError
from watcher.storage.local import DIRECTORY_OPEN_FLAGS, LocalStorage

logger = logging.getLogger(__name__)

_LOCAL_STORAGE = LocalStorage()
_LINK_ERROR_MESSAGES: Mapping[int | None, str] = frozendict(
    {
        errno.EXDEV: "it is on another file system or mount, which a hard link cannot cross",
        errno.EPERM: "hard links require file system support, and the files' owner or root",
    }
)


class RunIdentity(NamedTuple):
    """The output directory to which a set of copies belongs."""

    name: str
    path: str
    inode: int  # Unlike the other fields, it survives a rename.


def describe_link_error(error: OSError) -> str:
    """Return why a checkpoint could not be linked, as a clause."""
    return _LINK_ERROR_MESSAGES.get(error.errno) or error.strerror or str(error)


def prepare_retention_directory(directory: Path) -> None:
    """Create `directory`. Raise `UserError` if that fails or it does not support hard links."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".") as temporary_directory:
            probe_path = Path(temporary_directory, "file")
            probe_path.touch()
            os.link(probe_path, probe_path.with_name("link"))
    except OSError as error:
        message = f"--keep-good cannot use {directory}: {describe_link_error(error)}"
        raise UserError(message) from None


def warn_if_different_device(directory: Path, watched_path: str) -> None:
    """Log a warning if `directory` and `watched_path` are on different devices.

    It is not an error, because the runs may be on another mount below `watched_path`.
    """
    with suppress(OSError):
        if not _is_same_device(directory, watched_path):
            logger.warning(
                "--keep-good %s cannot retain checkpoints from %s: %s",
                directory,
                watched_path,
                _LINK_ERROR_MESSAGES[errno.EXDEV],
            )


def find_runs_by_inode(retention_directory: Path, inode: int) -> Iterator[RunIdentity]:
    """Yield each identity under which the directory with `inode` has copies.

    This reads every manifest in `retention_directory`.
    """
    for name, manifest, _ in iter_manifests(retention_directory):
        if manifest.run_inode == inode:
            yield RunIdentity(name, manifest.run_path, inode)


class RetentionStore:
    """The copies of `run`, in its subdirectory of `retention_directory`.

    Every method may raise `OSError`. An instance is not thread-safe.
    """

    def __init__(self, retention_directory: Path, run: RunIdentity) -> None:
        self.retained_files: dict[CopyKey, FilesByPath] = {}  # As they were when linked.
        self._locked_fd: int | None = None
        self._retention_directory = os.path.realpath(retention_directory)
        self._run = run
        name_parts = [part for part in run.name.split("/") if part not in ("", ".", "..")]
        self._default_parts = name_parts or [os.path.basename(run.path)]
        self._path_parts = self._default_parts
        self._select_subdirectory()

    @property
    def retained_bytes(self) -> int:
        return sum(file.size for files in self.retained_files.values() for file in files.values())

    def get_copy_path(self, key: CopyKey) -> str:
        return os.path.join(self._get_subdirectory_path(), _format_copy_name(key))

    def check_same_device(self) -> None:
        """Raise `OSError` if the run is on another device, or is itself the copies' directory."""
        # A user may have deleted the directory to free space.
        os.makedirs(self._retention_directory, exist_ok=True)
        if not _is_same_device(self._retention_directory, self._run.path):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        if self._get_subdirectory_path() == self._run.path:
            raise OSError(errno.EINVAL, "the copies would be in the run's output directory")

    def is_copy_unchanged(self, key: CopyKey, files: FilesByPath) -> bool:
        """Return whether `files` include every file linked for `key`, none of them rewritten."""
        linked_files = self.retained_files.get(key)
        return linked_files is not None and are_files_unchanged(linked_files, files)

    @contextmanager
    def acquire_lock(self, create: bool = False) -> Iterator[None]:
        """Exclude other daemons, and reload `retained_files`. Every change requires this lock.

        Unless `create`, a run with no copies is not locked, and nothing is written.
        """
        if not self.retained_files:
            self._select_subdirectory()
        with ExitStack() as stack:
            try:
                if create or self.retained_files:
                    dir_fd = stack.enter_context(self._open_subdirectory(create))
                    stack.callback(self._remove_subdirectory_if_empty)
                    stack.enter_context(lock_manifest(dir_fd))
                    if self._load_manifest(dir_fd):
                        self._locked_fd = dir_fd
                    elif create:
                        raise self._build_ownership_error()
            except FileNotFoundError:  # A user or another daemon has deleted it.
                self.retained_files = {}
                if create:
                    raise
            try:
                yield
            finally:
                self._locked_fd = None

    def create_copy(self, step: int, source_path: str, validated_files: FilesByPath) -> CopyKey:
        """Link the checkpoint at `source_path`, replacing any earlier copy of the same files.

        Fails with `EAGAIN` if its files differ from `validated_files`.
        """
        dir_fd = self._get_locked_fd()
        key = CopyKey(step)
        while key in self.retained_files and not any(
            is_same_file(file, validated_files.get(path))
            for path, file in self.retained_files[key].items()
        ):
            key = CopyKey(step, key.serial_number + 1)
        copy_name = _format_copy_name(key)
        with _LOCAL_STORAGE.open_directory(source_path) as original:
            remove_staging_directory(dir_fd)
            try:
                linked_files = stage_links(original, validated_files, dir_fd)
                self._unlink_copy(key, dir_fd)
                if os.access(copy_name, os.F_OK, dir_fd=dir_fd, follow_symlinks=False):
                    message = f"{self.get_copy_path(key)} contains files that it did not create"
                    raise OSError(errno.EEXIST, message)
                # The manifest is written first, so that a crash leaves no unlisted link.
                self._save_manifest(dir_fd, self.retained_files | {key: linked_files})
                publish_staging_directory(copy_name, dir_fd, os.fstat(original.descriptors[""]))
            finally:
                remove_staging_directory(dir_fd)
        return key

    def release_copy(self, key: CopyKey) -> None:
        """Delete the links of `key`, and remove them from the manifest."""
        if key in self.retained_files:
            dir_fd = self._get_locked_fd()
            remove_staging_directory(dir_fd)  # A killed daemon may have left one.
            self._unlink_copy(key, dir_fd)
            remaining_files = self.retained_files.copy()
            del remaining_files[key]
            self._save_manifest(dir_fd, remaining_files)

    def _get_locked_fd(self) -> int:
        assert self._locked_fd is not None, "acquire_lock must be called first"
        return self._locked_fd

    def _build_ownership_error(self) -> OSError:
        if self._path_parts == self._default_parts:
            return OSError(errno.EAGAIN, "another run of the same name now uses the directory")
        path = os.path.join(self._get_subdirectory_path(), RETENTION_MANIFEST_NAME)
        return OSError(errno.EINVAL, f"{path} is corrupt, or is from a later release")

    def _remove_subdirectory_if_empty(self) -> None:
        if not self.retained_files:
            with suppress(OSError):
                os.rmdir(self._get_subdirectory_path())

    def _get_subdirectory_path(self) -> str:
        return os.path.join(self._retention_directory, *self._path_parts)

    @contextmanager
    def _open_subdirectory(self, create: bool = False) -> Iterator[int]:
        """Yield a descriptor of the run's subdirectory, unless another user can modify its path."""
        with ExitStack() as stack:
            dir_fd = os.open(self._retention_directory, DIRECTORY_OPEN_FLAGS)
            stack.callback(os.close, dir_fd)
            trusted_user_ids = {os.geteuid(), os.fstat(dir_fd).st_uid}
            unsafe_mode_bits = stat.S_IWOTH | (stat.S_IWGRP if os.geteuid() == 0 else 0)
            for name in self._path_parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, 0o755, dir_fd=dir_fd)
                dir_fd = os.open(name, DIRECTORY_OPEN_FLAGS, dir_fd=dir_fd)
                stack.callback(os.close, dir_fd)
                status = os.fstat(dir_fd)
                if status.st_uid not in trusted_user_ids or status.st_mode & unsafe_mode_bits:
                    raise OSError(errno.EACCES, f"another user can modify its subdirectory {name}")
            yield dir_fd

    def _select_subdirectory(self) -> None:
        """Use the run's name, with a hash suffix if another run of that name already uses it."""
        *parent_parts, name = self._default_parts
        suffix = xxhash.xxh32_hexdigest(os.fsencode(self._run.path))
        suffixed_parts = [*parent_parts, f"{name}~{suffix}"]
        if self._load_subdirectory(suffixed_parts) and self.retained_files:
            return
        if not self._load_subdirectory(self._default_parts):
            self._path_parts = suffixed_parts

    def _load_subdirectory(self, path_parts: list[str]) -> bool:
        """Switch to the subdirectory `path_parts`. Return False if it is another run's."""
        self._path_parts, self.retained_files = path_parts, {}
        with suppress(FileNotFoundError), self._open_subdirectory() as dir_fd:
            return self._load_manifest(dir_fd)
        return True

    def _load_manifest(self, dir_fd: int) -> bool:
        """Reload the manifest, which another daemon may have changed.

        Return False if it is another run's. An unreadable one counts as that, to protect its files.
        """
        try:
            manifest = read_manifest(dir_fd)
        except FileNotFoundError:
            self.retained_files = {}
            return True
        if manifest is None or manifest.run_path != self._run.path:
            self.retained_files = {}
            return False
        self.retained_files = manifest.to_files()
        return True

    def _save_manifest(self, dir_fd: int, retained_files: dict[CopyKey, FilesByPath]) -> None:
        if retained_files:
            manifest = RetentionManifest.from_files(self._run.path, self._run.inode, retained_files)
            write_manifest(dir_fd, manifest)
        else:
            os.unlink(RETENTION_MANIFEST_NAME, dir_fd=dir_fd)
        self.retained_files = retained_files

    def _unlink_copy(self, key: CopyKey, dir_fd: int) -> None:
        if key in self.retained_files:
            unlink_files(_format_copy_name(key), self.retained_files[key], dir_fd)


def _format_copy_name(key: CopyKey) -> str:
    return f"checkpoint-{key.label}"


def _is_same_device(left_path: Path | str, right_path: str) -> bool:
    return os.stat(left_path).st_dev == os.stat(right_path).st_dev
