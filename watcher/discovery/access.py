"""Record the permissions of a root's directories and files, to decide who may see each run.

Scans do the recording, so that a request never waits for the storage.
"""

import os
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from watcher.discovery.directory import DirectoryGroup, DirectoryNode
from watcher.discovery.symlinks import is_subpath, list_ancestor_paths
from watcher.storage.base import FileVersion, Storage
from watcher.storage.permissions import Permissions, User

_LIST_BITS = os.R_OK | os.X_OK


class _Requirement(NamedTuple):
    permissions: Permissions
    access_bits: int


type _Requirements = frozenset[_Requirement]


class _DirectoryRecord(NamedTuple):
    version: FileVersion | None
    requirements: _Requirements
    is_entry_point: bool  # A root or a link's target, whose parents no scan examines.


class _GroupRecord(NamedTuple):
    group: DirectoryGroup
    requirements_by_file: dict[FileVersion, _Requirements]
    requirements: _Requirements  # Of the files, and of the members that contain them.


class AccessIndex:
    """What a user needs to find and read the runs of one root. Thread-safe for distinct groups."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._directories: dict[DirectoryNode, _DirectoryRecord] = {}
        self._groups: dict[DirectoryNode, _GroupRecord] = {}

    def update_group(self, head: DirectoryNode, *, force: bool) -> None:
        """Record what changed in the group of `head`. Call this before its files are read.

        No scan examines the directories around a group. With `force`, they are all checked again.
        """
        group, previous = head.group, self._groups.get(head)
        is_single_file = bool(group and group.scan_result.single_file)
        self._update_directory(head, os.X_OK if is_single_file else _LIST_BITS, force=True)
        if group is None or (previous and previous.group is group and not force):
            return
        member_requirements = [
            self._update_directory(member, _LIST_BITS, force=force) for member in group.members
        ]
        if not group.scan_result.files:  # A run outlives its files, and must stay as private.
            return
        group_paths = {head.path, *(member.path for member in group.members)}
        cached = previous.requirements_by_file if previous else {}
        requirements_by_file = {}
        for file in group.scan_result.files:
            directory = os.path.dirname(file.path)
            is_in_group = directory in group_paths
            if file in cached and (is_in_group or not force):
                requirements_by_file[file] = cached[file]
                continue
            ancestor_paths = [] if is_in_group else list_ancestor_paths(directory)
            search_paths = (path for path in ancestor_paths if not is_subpath(head.path, path))
            requirements_by_file[file] = self._read_requirements(file, os.R_OK, search_paths)
        requirements = frozenset[_Requirement]().union(
            *requirements_by_file.values(),
            *(
                requirements
                for member, requirements in zip(group.members, member_requirements, strict=True)
                if member.subtree_has_run_files
            ),
        )
        self._groups[head] = _GroupRecord(group, requirements_by_file, requirements)

    def remove_node(self, node: DirectoryNode) -> None:
        self._groups.pop(node, None)
        if node.is_deleted:
            self._directories.pop(node, None)

    def can_list(self, user: User, node: DirectoryNode | None) -> bool:
        """Return whether `user` can list every scanned directory from the root to `node`."""
        return node is None or all(
            _is_satisfied(user, record.requirements)
            if (record := self._directories.get(ancestor))
            else not ancestor.is_deleted
            for ancestor in node.iter_ancestors()
        )

    def can_read(self, user: User, head: DirectoryNode) -> bool:
        """Return whether `user` can find and read every state file and log of a group."""
        record = self._groups.get(head)
        if record is None or not _is_satisfied(user, record.requirements):
            return False
        return self.can_list(user, head)

    def _update_directory(
        self, node: DirectoryNode, access_bits: int, *, force: bool
    ) -> _Requirements:
        """Record `node`. With `force`, check the directories above a root or a link's target."""
        record = self._directories.get(node)
        if record and record.version == node.version and not (force and record.is_entry_point):
            return record.requirements
        parent_path = os.path.dirname(node.path)
        is_entry_point = node.parent is None or node.parent.path != parent_path
        search_paths = list_ancestor_paths(parent_path) if is_entry_point else []
        # A version without an inode is examined again.
        version = FileVersion(node.path) if is_entry_point or not node.version else node.version
        requirements = self._read_requirements(version, access_bits, search_paths)
        self._directories[node] = _DirectoryRecord(node.version, requirements, is_entry_point)
        return requirements

    def _read_requirements(
        self, version: FileVersion, access_bits: int, search_paths: Iterable[str]
    ) -> _Requirements:
        """Return the requirements of `access_bits` on `version`, and searching `search_paths`."""
        bits_by_file = {FileVersion(path): os.X_OK for path in search_paths}
        bits_by_file[version] = access_bits
        requirements = set()
        for file, bits in bits_by_file.items():
            try:
                examined_file = file if file.inode else self._storage.stat(file.path)
                requirements.add(_Requirement(self._storage.get_permissions(examined_file), bits))
            except FileNotFoundError:  # Deleted since the scan, so it will not be read either.
                continue
            except OSError:
                requirements.add(_Requirement(Permissions(), bits))
        return _intern_requirements(frozenset(requirements))


@cache
def _intern_requirements(requirements: _Requirements) -> _Requirements:
    """Share equal sets, since nearly all files of one user have the same permissions."""
    return requirements


def _is_satisfied(user: User, requirements: _Requirements) -> bool:
    return all(permissions.allows(user, access_bits) for permissions, access_bits in requirements)
