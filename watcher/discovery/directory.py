"""The cached state of one directory, and the immutable results that a scan derives from it."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from watcher.discovery.naming import (
    LOG_DIRECTORY_NAMES,
    RETENTION_MANIFEST_NAME,
    TRAINING_ARGS_FILE_NAME,
    DirectoryNameType,
    classify_name,
)
from watcher.discovery.symlinks import PathOwner
from watcher.errors import ErrorReason, ReadError, ScanError
from watcher.sources.registry import LOG_SOURCES_BY_FILE_NAME, is_event_file
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import FileType, FileVersion, Storage, get_file_version

# A listing is reused only if it was taken this long after the directory changed, because a second
# change within the same timestamp tick would be undetectable.
_STABLE_LISTING_SECONDS = 2


class DirectoryInfo(NamedTuple):
    """A directory, and the files in it that a source can read."""

    path: str
    run_name: str  # Its `run` label, if it is classified as a run.
    name_type: DirectoryNameType = DirectoryNameType.OTHER
    checkpoint_name: str = ""  # The name that `name_type` describes: its own or its wrapper's.
    parent_path: str = ""  # The directory whose checkpoint it may be.
    step: int | None = None  # The N of `checkpoint-N`, which can be the name of a link to `path`.
    state_file: FileVersion | None = None
    log_files: tuple[FileVersion, ...] = ()
    has_training_args: bool = False
    mtime: float = 0
    owner_id: int = 0
    device: int = 0
    inode: int = 0


@dataclass(frozen=True)
class ScanResult:
    """A directory, followed by the checkpoint candidates below it, parents first.

    They are read together, because only their contents determine how many runs they are.
    """

    directories: tuple[DirectoryInfo, ...]
    # Set if the root is one file. `directories` then only supplies checkpoints to resume from.
    single_file: FileVersion | None = None

    @cached_property
    def files(self) -> frozenset[FileVersion]:
        """Every state file and log file."""
        state_files = [self.single_file, *(directory.state_file for directory in self.directories)]
        log_files = (directory.log_files for directory in self.directories)
        return frozenset(filter(None, state_files)).union(*log_files)

    @cached_property
    def last_write_time(self) -> float:
        return max((file.write_time for file in self.files), default=0)

    @cached_property
    def latest_state_file(self) -> FileVersion | None:
        state_files = filter(None, (directory.state_file for directory in self.directories))
        return max(state_files, key=lambda file: file.write_time, default=None)


class DirectoryListing(NamedTuple):
    """The entries of a directory that are relevant to discovery."""

    state_path: str | None = None
    log_paths: tuple[str, ...] = ()
    event_file_paths: tuple[str, ...] = ()
    directory_names: tuple[str, ...] = ()
    link_names: tuple[str, ...] = ()
    has_training_args: bool = False
    is_empty: bool = True


class DirectoryGroup(NamedTuple):
    """A directory and the checkpoint candidates below it, which one task scans together."""

    scan_result: ScanResult
    # Directories below the group that are not members. Each is the head of another group.
    subdirectories: tuple[DirectoryNode, ...] = ()
    # The members' state files if all members are complete checkpoints, otherwise None.
    complete_state_files: tuple[FileVersion, ...] | None = None
    members: tuple[DirectoryNode, ...] = ()  # The checkpoint candidates.


_EMPTY_LISTING = DirectoryListing()


@dataclass(eq=False, slots=True)
class DirectoryNode:
    """The cached state of one directory, refreshed with a minimum of storage calls.

    Apart from `is_dirty` and `is_deleted`, only the task that is scanning the directory assigns
    the fields. Their values are never mutated, so other threads can read them.
    """

    # Position in the tree.
    path: str  # Contains no symbolic link.
    relative_path: str  # From the root, through any links.
    parent: DirectoryNode | None = None
    name_type: DirectoryNameType = DirectoryNameType.OTHER
    owner: PathOwner | None = None  # Set if a root or a link points directly to this directory.

    # The last listing, and what is derived from it.
    version: FileVersion | None = None
    listing: DirectoryListing = _EMPTY_LISTING
    unstable_since: float | None = 0  # When the directory changed. None once `listing` is stable.
    children: dict[str, DirectoryNode] = field(default_factory=dict)
    link_errors: tuple[ScanError, ...] = ()
    has_checkpoints: bool = False  # A child's name is of type `CHECKPOINT`.
    has_run_entries: bool = False  # It has a state file, a log, or a child named like a checkpoint.

    # The files of a run.
    state_file: FileVersion | None = None
    log_files: tuple[FileVersion, ...] = ()
    subtree_has_run_files: bool = False  # Never reset.

    # Cached results.
    info: DirectoryInfo | None = None  # None if it must be rebuilt.
    group: DirectoryGroup | None = None  # Set on the head of a group only.

    # Any thread may set these.
    is_dirty: bool = False  # An event arrived, so the next scan must not skip this directory.
    is_deleted: bool = False

    @property
    def name(self) -> str:
        """The base name of the directory, or of the link to it. Empty for the root."""
        return self.relative_path.rpartition("/")[2]

    @property
    def is_stable(self) -> bool:
        """Whether `listing` stays valid for as long as `version` is current."""
        return self.unstable_since is None

    @property
    def is_log_directory(self) -> bool:
        return self.name in LOG_DIRECTORY_NAMES

    @property
    def is_checkpoint_candidate(self) -> bool:
        """Whether it is named like a checkpoint, and has no checkpoints or training log itself."""
        parent, name_type = self.parent, self.name_type
        if parent is None or self.has_checkpoints:
            return False
        if name_type is DirectoryNameType.CHECKPOINT:  # An evaluation can write a log into it.
            return True
        if self.listing.log_paths or "runs" in self.children:
            return False
        if name_type is DirectoryNameType.OTHER:
            return parent.is_checkpoint_wrapper and not self.is_log_directory
        if name_type is DirectoryNameType.AMBIGUOUS:
            return parent.has_run_entries or parent.is_checkpoint_wrapper
        return True

    @property
    def is_checkpoint_wrapper(self) -> bool:
        """Whether it is a numbered directory with the checkpoint one level below, as in Ray."""
        return (
            self.name_type is DirectoryNameType.NUMBERED
            and not self.listing.state_path
            and self.is_checkpoint_candidate
        )

    def create_child(self, name: str, path: str | None = None) -> DirectoryNode:
        """Return a node for the entry `name`, without attaching it. `path` is a link's target."""
        return DirectoryNode(
            path or os.path.join(self.path, name),
            f"{self.relative_path}/{name}" if self.relative_path else name,
            self,
            classify_name(name),
        )

    def iter_ancestors(self) -> Iterator[DirectoryNode]:
        """Yield this node, then each node above it up to the root."""
        node: DirectoryNode | None = self
        while node:
            yield node
            node = node.parent

    def invalidate_group(self) -> DirectoryNode:
        """Mark the nodes from this one to the head of its group as dirty, and return the head."""
        node = self
        # A node that only an event has reported is not yet a child. Its parent must be listed.
        while node.parent and (
            node.is_checkpoint_candidate or node.parent.children.get(node.name) is not node
        ):
            node.is_dirty = True
            node = node.parent
        node.is_dirty = True
        return node

    def update_listing(self, storage: Storage, now: float, *, force: bool) -> bool:
        """List the directory if it may have changed or `force` is set. Return whether it was."""
        previous, version = self.version, storage.stat(self.path)
        if version != previous:
            if version.file_type is not FileType.DIRECTORY:
                raise NotADirectoryError(errno.ENOTDIR, "is no longer a directory")
            self.unstable_since = now if previous else min(version.ctime, now)
            self.info = None
        elif self.is_stable and not force:
            return False
        listing = _read_listing(storage, self.path)
        is_emptied = listing.is_empty and not self.listing.is_empty
        if is_emptied and previous and version.device != previous.device:
            raise ReadError(ErrorReason.IO, "is an empty mount point: its file system is unmounted")
        if listing != self.listing:
            self.listing, self.info = listing, None
        self.version = version
        if self.unstable_since is not None and now - self.unstable_since >= _STABLE_LISTING_SECONDS:
            self.unstable_since = None
        return True

    def update_state_file(self, storage: Storage, now: float) -> bool:
        """Refresh `state_file`, and return whether it changed."""
        path = self.listing.state_path
        state_file = get_file_version(storage, path, now) if path else None
        if state_file == self.state_file:
            return False
        self.state_file, self.info = state_file, None
        return True

    def update_log_files(
        self, storage: Storage, now: float, event_files: tuple[FileVersion, ...]
    ) -> None:
        """Set `log_files` to the current versions of the listed logs, followed by `event_files`."""
        log_files = get_file_versions(storage, self.listing.log_paths, now) + event_files
        if log_files != self.log_files:
            self.log_files, self.info = log_files, None


def get_file_versions(
    storage: Storage, paths: tuple[str, ...], now: float
) -> tuple[FileVersion, ...]:
    """Return the current version of each of `paths` that exists."""
    return tuple([file for path in paths if (file := get_file_version(storage, path, now))])


def _read_listing(storage: Storage, path: str) -> DirectoryListing:
    state_path, has_training_args, is_empty = None, False, True
    log_paths, event_file_paths, directory_names, link_names = [], [], [], []
    for entry in storage.list_directory(path):
        name, is_empty = entry.name, False
        if name == RETENTION_MANIFEST_NAME:  # The checkpoints here are retained copies.
            return DirectoryListing(is_empty=False)
        if name == STATE_FILE_NAME:
            state_path = entry.path
        elif name in LOG_SOURCES_BY_FILE_NAME:
            log_paths.append(entry.path)
        elif name == TRAINING_ARGS_FILE_NAME:
            has_training_args = True
        elif entry.is_dir(follow_symlinks=False):
            directory_names.append(name)
        elif is_event_file(name):
            event_file_paths.append(entry.path)
        elif entry.is_symlink():
            link_names.append(name)
    return DirectoryListing(
        state_path,
        tuple(sorted(log_paths)),
        tuple(sorted(event_file_paths)),
        tuple(sorted(directory_names)),
        tuple(sorted(link_names)),
        has_training_args,
        is_empty,
    )
