"""Assign each TensorBoard event file to its output directory.

The Trainer writes event files to `logging_dir`: usually `OUTPUT/runs/<date>_<host>`, often
`OUTPUT/logs`, and sometimes a `logs` directory next to the output directory.
"""

import os
import re
import threading
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

from watcher.discovery.directory import DirectoryInfo, DirectoryNode, get_file_versions
from watcher.discovery.naming import LOG_DIRECTORY_NAMES
from watcher.storage.base import FileVersion, Storage
from watcher.text import escape_unprintable
lazy from watcher.sources.tensorboard import read_initial_arguments

type _FilesByNode = dict[DirectoryNode, tuple[_AssignedFile, ...]]

_DEFAULT_LOG_DIRECTORY_PATTERN = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
_TRIAL_NAME_PATTERN = re.compile(r"run-\w+")
_MAX_SEARCH_DEPTH = 4
_MAX_OUTPUT_DIR_LENGTH = 200  # In a run's name.
_PREFIX_BYTES = 1 << 15  # Training arguments appear within this prefix of a file, or never.


class _PathArguments(NamedTuple):
    """The `TrainingArguments` of the same names, as an event file records them."""

    output_dir: PurePosixPath
    logging_dir: PurePosixPath | None  # transformers 5 has no such argument.


class _CacheEntry(NamedTuple):
    file: FileVersion
    arguments: _PathArguments | None


class _AssignedFile(NamedTuple):
    file: FileVersion
    missing_output_dir: str | None  # Set if the file's `output_dir` is not in the tree.


class EventFileIndex:
    """The event files of one tree, by output directory. Thread-safe.

    A log node is a directory that contains event files. An output node is the directory of the run
    that they describe.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._files_by_output_node: dict[DirectoryNode, _FilesByNode] = {}
        self._files_by_log_node: dict[DirectoryNode, _FilesByNode] = {}
        self._cache: dict[DirectoryNode, dict[str, _CacheEntry]] = {}  # By log node and file path.
        # These are reassigned at every scan, since a change nearby can alter their output node.
        self._ambiguous_log_nodes: set[DirectoryNode] = set()

    def get_files(self, output_node: DirectoryNode) -> tuple[FileVersion, ...]:
        """Return the event files that are assigned to `output_node`, sorted by path."""
        files_by_log_node = self._files_by_output_node.get(output_node)
        if not files_by_log_node:
            return ()
        return tuple(sorted(file for files in files_by_log_node.values() for file, _ in files))

    def split_runs(self, node: DirectoryNode, directory: DirectoryInfo) -> list[DirectoryInfo]:
        """Return `directory`, which describes `node`, and any runs that only share its logs.

        Files that name different missing output directories are separate runs. The path of each
        such run is that of its first file.
        """
        files_by_output_dir: defaultdict[str, list[FileVersion]] = defaultdict(list)
        for assigned_files in self._files_by_output_node.get(node, {}).values():
            for file, missing_output_dir in assigned_files:
                if missing_output_dir:
                    files_by_output_dir[missing_output_dir].append(file)
        if len(files_by_output_dir) < 2:
            return [directory]
        runs = [
            DirectoryInfo(
                min(files).path,
                f"{directory.run_name}@{output_dir}",
                log_files=tuple(sorted(files)),
                owner_id=min(files).owner_id,
                device=min(files).device,
                inode=min(files).inode,
            )
            for output_dir, files in sorted(files_by_output_dir.items())
        ]
        moved_paths = {file.path for run in runs for file in run.log_files}
        log_files = tuple(file for file in directory.log_files if file.path not in moved_paths)
        return [directory._replace(log_files=log_files), *runs]

    def update_directory(
        self, log_node: DirectoryNode, now: float, *, force: bool
    ) -> list[DirectoryNode]:
        """Index the event files in `log_node`, and return the output nodes whose files changed.

        With `force`, the files are reassigned even if they are unchanged.
        """
        paths = log_node.listing.event_file_paths
        if not paths and log_node not in self._cache:
            return []
        files = () if log_node.is_deleted else get_file_versions(self._storage, paths, now)
        cached_entries = self._cache.get(log_node, {})
        is_reusable = not force and log_node not in self._ambiguous_log_nodes
        if is_reusable and files == tuple(entry.file for entry in cached_entries.values()):
            return []
        entries = [
            _CacheEntry(file, self._get_arguments(file, cached_entries.get(file.path)))
            for file in files
        ]
        if entries:
            self._cache[log_node] = {entry.file.path: entry for entry in entries}
        else:
            self._cache.pop(log_node, None)
        return self._store_assignment(log_node, self._assign_files(log_node, entries))

    def _get_arguments(
        self, file: FileVersion, cached: _CacheEntry | None
    ) -> _PathArguments | None:
        if cached and cached.file.inode == file.inode:
            is_final = cached.arguments is not None or cached.file.size > _PREFIX_BYTES
            if is_final or cached.file == file:
                return cached.arguments
        arguments = read_initial_arguments(self._storage, file.path)
        if arguments is None:
            return None
        logging_dir = arguments.get("logging_dir")
        return _PathArguments(
            _parse_path(arguments["output_dir"]), _parse_path(logging_dir) if logging_dir else None
        )

    def _assign_files(self, log_node: DirectoryNode, entries: list[_CacheEntry]) -> _FilesByNode:
        """Group the files of `entries`, which are in `log_node`, by output node."""
        assignment: _FilesByNode = {}
        output_node = default_node = _get_default_output_node(log_node)
        missing_output_dir = None
        self._ambiguous_log_nodes.discard(log_node)
        for file, arguments in entries:
            # A file without arguments is an evaluation that followed the preceding file's training.
            if arguments:
                found_node = self._find_output_node(log_node, arguments)
                output_node = found_node or default_node
                missing_output_dir = None if found_node else _format_path(arguments.output_dir)
            trials = [
                child
                for name, child in output_node.children.items()
                if _TRIAL_NAME_PATTERN.fullmatch(name)
            ]
            # The trials of a search are separate runs, but all log to the same directory.
            if output_node.has_run_entries or not any(trial.has_checkpoints for trial in trials):
                assigned_file = _AssignedFile(file, missing_output_dir)
                assignment[output_node] = (*assignment.get(output_node, ()), assigned_file)
            if trials or (arguments and not _is_inside_output_directory(log_node, arguments)):
                self._ambiguous_log_nodes.add(log_node)
        return assignment

    def _store_assignment(
        self, log_node: DirectoryNode, assignment: _FilesByNode
    ) -> list[DirectoryNode]:
        """Replace the assignment of `log_node`, and return the output nodes that it affects."""
        with self._lock:
            previous = self._files_by_log_node.pop(log_node, {})
            if assignment:
                self._files_by_log_node[log_node] = assignment
            changed_nodes = [
                node for node in previous | assignment if previous.get(node) != assignment.get(node)
            ]
            for output_node in changed_nodes:
                # This is a copy, because `get_files` iterates without the lock.
                files_by_log_node = dict(self._files_by_output_node.get(output_node, {}))
                if output_node in assignment:
                    files_by_log_node[log_node] = assignment[output_node]
                else:
                    del files_by_log_node[log_node]
                if files_by_log_node:
                    self._files_by_output_node[output_node] = files_by_log_node
                else:
                    del self._files_by_output_node[output_node]
        return changed_nodes

    def _find_output_node(
        self, log_node: DirectoryNode, arguments: _PathArguments
    ) -> DirectoryNode | None:
        """Return the node that `arguments.output_dir` refers to, or None if there is none.

        The job's paths can be relative to another machine or working directory, so they are matched
        by their last components and their depth, and are never opened.
        """
        output_dir, logging_dir = arguments
        if logging_dir is None or _is_relocated(log_node, logging_dir):
            if _is_inside_output_directory(log_node, arguments):
                return _get_default_output_node(log_node)
        elif _is_inside_output_directory(log_node, arguments):
            return _get_ancestor(log_node, len(logging_dir.relative_to(output_dir).parts))
        components = output_dir.parts[-_MAX_SEARCH_DEPTH:]
        for level_count in range(_MAX_SEARCH_DEPTH + 1):
            ancestor = _get_ancestor(log_node, level_count)
            if ancestor is not log_node and os.path.basename(ancestor.path) == output_dir.name:
                return ancestor
            for start_index in range(len(components)):
                node = _find_descendant(ancestor, components[start_index:])
                # `output_dir` is untrusted, and must not add rows to another user's run.
                if node and node is not log_node and self._has_same_owner(node, log_node):
                    return node
        return log_node if os.path.basename(log_node.path) == output_dir.name else None

    def _has_same_owner(self, output_node: DirectoryNode, log_node: DirectoryNode) -> bool:
        try:
            version = output_node.version or self._storage.stat(output_node.path)
            return version.owner_id == self._storage.stat(log_node.path).owner_id
        except OSError:
            return False


def _parse_path(value: object) -> PurePosixPath:
    return PurePosixPath(str(value).replace("\\", "/"))


def _format_path(path: PurePosixPath) -> str:
    return escape_unprintable(str(path)[-_MAX_OUTPUT_DIR_LENGTH:])


def _get_default_output_node(log_node: DirectoryNode) -> DirectoryNode:
    """Return the output node that the directory names around `log_node` suggest."""
    if log_node.has_run_entries:
        return log_node
    for node in (log_node, _get_ancestor(log_node, 1)):
        if node.parent and os.path.basename(node.path) in LOG_DIRECTORY_NAMES:
            return node.parent
    return log_node


def _is_inside_output_directory(log_node: DirectoryNode, arguments: _PathArguments) -> bool:
    output_dir, logging_dir = arguments
    is_default_name = _DEFAULT_LOG_DIRECTORY_PATTERN.fullmatch(os.path.basename(log_node.path))
    if logging_dir is None or (is_default_name and _is_relocated(log_node, logging_dir)):
        return bool(is_default_name)
    return bool(output_dir.name) and logging_dir.is_relative_to(output_dir)


def _is_relocated(log_node: DirectoryNode, logging_dir: PurePosixPath) -> bool:
    """Return whether `log_node` is not `logging_dir`, and is in a directory such as `runs`."""
    parent_path, name = os.path.split(log_node.path)
    if name == logging_dir.name or os.path.basename(parent_path) not in LOG_DIRECTORY_NAMES:
        return False
    # An output directory that is its own `logging_dir` can be renamed below `runs`.
    is_default_name = _DEFAULT_LOG_DIRECTORY_PATTERN.fullmatch(name) is not None
    return is_default_name or os.path.basename(parent_path) == logging_dir.name


def _get_ancestor(node: DirectoryNode, level_count: int) -> DirectoryNode:
    """Return the node `level_count` levels above `node`, or the root if that is nearer."""
    for _ in range(level_count):
        node = node.parent or node
    return node


def _find_descendant(node: DirectoryNode, names: tuple[str, ...]) -> DirectoryNode | None:
    for name in names:
        if name not in node.children:
            return None
        node = node.children[name]
    return node
