"""Decide which symbolic links to directories are followed, and which path names each target."""

import errno
import os
import threading
from typing import NamedTuple

from watcher.errors import ErrorReason, ReadError
from watcher.storage.base import FileType, Storage

_MAX_LINK_COUNT = 40  # The kernel's limit for resolving one path.


def resolve_directory_link(storage: Storage, link_path: str) -> str | None:
    """Return the real path of the directory that `link_path` points to, or None for other targets.

    Each link in the chain must belong to root, the daemon's user, or the target's owner. Otherwise,
    anyone who can write to a run could expose a directory that only the daemon can read.

    Raises:
        ReadError: A link belongs to another user.
        OSError: The target is unreachable.
    """
    path, name = os.path.split(link_path)
    pending_components = [name]
    link_owner_ids: list[int] = []
    while pending_components:
        path = os.path.normpath(os.path.join(path, pending_components.pop()))
        version = storage.stat(path)
        if version.file_type is FileType.SYMLINK:
            if len(link_owner_ids) == _MAX_LINK_COUNT:
                return None
            link_owner_ids.append(version.owner_id)
            target = storage.read_link(path)
            pending_components += reversed([component or "." for component in target.split("/")])
            path = "/" if target.startswith("/") else os.path.dirname(path)
        elif version.file_type is not FileType.DIRECTORY:
            if pending_components:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            return None
    if not set(link_owner_ids) <= {0, os.geteuid(), version.owner_id}:
        message = (
            "is a symbolic link whose owner does not own its target, so it is not followed: "
            "pass it as a PATH, or --exclude it"
        )
        raise ReadError(ErrorReason.LINK, message)
    return path


def is_subpath(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


class PathOwner(NamedTuple):
    """A root or a link that points to a directory. Of several, the smallest names the runs."""

    is_link: bool  # A root precedes any link.
    is_alias: bool  # A link with a specific name precedes one such as `latest`.
    root_index: int  # An earlier root precedes a later one.
    relative_path: str


class PathOwnership:
    """Assigns each run to the nearest root or link above it, where those overlap. Thread-safe.

    The result is independent of the order of registration, so all shards agree on it.
    """

    def __init__(self) -> None:
        self.version = 0  # Incremented when a scanned directory may have changed its owner.
        self._lock = threading.Lock()
        self._targets_by_owner: dict[PathOwner, str] = {}
        self._owners_by_target: dict[str, PathOwner] = {}
        self._ancestor_paths: set[str] = set()  # Of every target that was ever registered.

    def register_path(self, owner: PathOwner, target: str | None) -> None:
        """Record that `owner` points to the real path `target`, or to nothing if that is None."""
        if self._targets_by_owner.get(owner) == target:
            return
        with self._lock:
            if owner in self._targets_by_owner:
                self._remove_owner(owner)
            if target is not None:
                self._add_owner(owner, target)

    def has_other_owner(self, path: str, owner: PathOwner | None) -> bool:
        """Return whether `path` is assigned to a root or link other than `owner`."""
        return self._owners_by_target.get(path, owner) != owner

    def find_enclosing_root(self, path: str) -> str | None:
        """Return the real path of the nearest root that contains `path`, ignoring links."""
        for ancestor_path in list_ancestor_paths(path):
            owner = self._owners_by_target.get(ancestor_path)
            if owner and not owner.is_link:
                return ancestor_path
        return None

    def _add_owner(self, owner: PathOwner, target: str) -> None:
        ancestor_paths = list_ancestor_paths(target)
        if target in self._ancestor_paths or any(map(self._owners_by_target.get, ancestor_paths)):
            self.version += 1
        self._ancestor_paths.update(ancestor_paths)
        self._targets_by_owner[owner] = target
        self._owners_by_target[target] = min(owner, self._owners_by_target.get(target, owner))

    def _remove_owner(self, owner: PathOwner) -> None:
        target = self._targets_by_owner.pop(owner)
        candidates = [
            candidate for candidate, path in self._targets_by_owner.items() if path == target
        ]
        if candidates:
            self._owners_by_target[target] = min(candidates)
        else:
            del self._owners_by_target[target]
        self.version += 1


def list_ancestor_paths(path: str) -> list[str]:
    """Return `path` and every directory above it, nearest first."""
    paths = [path]
    while paths[-1] != "/":
        paths.append(os.path.dirname(paths[-1]))
    return paths
