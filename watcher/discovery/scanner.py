"""Scan a root, which is a directory tree or a single file, one directory group at a time."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace

from watcher.discovery.children import ChildSynchronizer, ScanScope
from watcher.discovery.directory import DirectoryGroup, DirectoryInfo, DirectoryNode, ScanResult
from watcher.discovery.event_files import EventFileIndex
from watcher.discovery.inotify import WatchManager
from watcher.discovery.naming import (
    LOG_DIRECTORY_NAMES,
    DirectoryNameType,
    classify_name,
    parse_checkpoint_step,
)
from watcher.discovery.symlinks import PathOwner, PathOwnership
from watcher.errors import ErrorReason, ReadError, ScanError
from watcher.sources.registry import LOG_SOURCES_BY_FILE_NAME, is_log_file
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import FileType, FileVersion, Storage, get_file_version
from watcher.text import escape_surrogates

type Scanner = TreeScanner | SingleFileScanner

_IDLE_RUN_SECONDS = 3600
_EMPTY_ROOT_GRACE_SECONDS = 300


@dataclass(slots=True)
class ScanContext:
    """The parameters of one directory group's scan, and its outputs other than the group."""

    now: float
    is_full_scan: bool = False  # Disables the shortcuts for unchanged groups and idle runs.
    listing_failed: bool = False  # The head could not be listed, so its cached state is kept.
    errors: tuple[ScanError, ...] | None = None  # None if the previous errors still apply.
    # Nodes that were deleted, or are no longer the head of a group.
    removed_nodes: list[DirectoryNode] = field(default_factory=list)
    # Output directories whose event files, stored in another directory, changed.
    dirty_nodes: list[DirectoryNode] = field(default_factory=list)


class TreeScanner:
    """Scans the directories below one root. Threads can scan different groups concurrently."""

    def __init__(
        self,
        storage: Storage,
        path: str,
        scope: ScanScope,
        watch_manager: WatchManager,
        owner: PathOwner | None = None,
    ) -> None:
        self.path = path
        self.root_node = DirectoryNode(path, "", owner=owner)
        self._storage = storage
        self._scope = scope
        self._watch_manager = watch_manager
        self._synchronizer = ChildSynchronizer(storage, scope, watch_manager)
        self._event_files = EventFileIndex(storage)
        self._root_run_name = escape_surrogates(
            os.path.basename(scope.root_path) or scope.root_path
        )

    def scan_directory(self, node: DirectoryNode, context: ScanContext) -> None:
        """Update `node.group` and the outputs in `context`.

        If the root is unreachable, raise `OSError` or `ReadError` and keep all cached state.
        """
        try:
            if self._scope.ownership.has_other_owner(node.path, node.owner):
                self._reset_node(node, context)
            else:
                self._update_group(node, context)
        except (OSError, ReadError) as error:
            if node is self.root_node:
                raise
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not node.owner:
                # If the root was unmounted, every directory is missing but none was deleted.
                self._check_root_mounted(context.now)
                self._reset_node(node, context)
            else:
                cause = ReadError.from_exception(error)
                listing_error = ReadError(cause.reason, f"cannot be listed: {cause}")
                run_name = self._get_run_name(node)
                context.errors = (
                    self._scope.create_error(run_name, node.path, listing_error, context.now),
                )
                context.listing_failed = True
                node.is_dirty = True  # The next scan must not skip the group, and keep the error.

    def is_in_shard(self, node: DirectoryNode) -> bool:
        """Return whether this shard reads the group whose head is `node`."""
        return self._scope.owns_run(node.relative_path or self._root_run_name)

    def close(self) -> None:
        """Release the watches and the path ownership of every node."""
        self._synchronizer.delete_subtrees([self.root_node])

    def _update_group(self, head: DirectoryNode, context: ScanContext) -> None:
        if head is self.root_node:
            self._check_root_mounted(context.now)
        was_dirty, head.is_dirty = head.is_dirty, False
        if self._update_listing(head, context, force=context.is_full_scan) and head.has_run_entries:
            self._scan_new_log_directories(head, context)
        self._update_files(head, context)
        is_cache_usable = head.info and not (was_dirty or context.is_full_scan)
        if is_cache_usable and self._is_group_unchanged(head, context.now):
            return

        subdirectories: list[DirectoryNode] = []
        members = self._scan_members(head, subdirectories, context)
        nodes = [head, *members]
        directories = tuple([info for node in nodes for info in self._get_directories(node)])
        # An unchanged result keeps its identity, which is what suppresses another read.
        if (group := head.group) and directories == group.scan_result.directories:
            scan_result = group.scan_result
        else:
            scan_result = ScanResult(directories)
        head.group = DirectoryGroup(
            scan_result, tuple(subdirectories), _get_complete_state_files(members), tuple(members)
        )
        context.errors = tuple([error for node in nodes for error in node.link_errors])

    def _scan_new_log_directories(self, head: DirectoryNode, context: ScanContext) -> None:
        """Index the event files in new log directories, so the run's first read includes them."""
        pending_nodes = [child for child in head.children.values() if child.is_log_directory]
        for node in pending_nodes:
            if node.version is None and node.owner is None:
                with suppress(OSError, ReadError):  # The node's own scan reports the error.
                    self._update_listing(node, context)
                    self._update_files(node, context)
                    if node.parent is head:
                        pending_nodes += node.children.values()

    def _is_group_unchanged(self, head: DirectoryNode, now: float) -> bool:
        """Return whether the state files alone show that no member has changed.

        Of a run that has been idle for `_IDLE_RUN_SECONDS`, only the latest state file is checked.
        """
        group = head.group
        if group is None or head.version is None or not head.is_stable:
            return False
        scan_result, idle_cutoff = group.scan_result, now - _IDLE_RUN_SECONDS
        latest_file = scan_result.latest_state_file
        if latest_file and max(scan_result.last_write_time, head.version.mtime) < idle_cutoff:
            return self._storage.is_current(latest_file)
        state_files = group.complete_state_files
        if state_files is None:
            return False
        if not (state_files and self.is_in_shard(head)):
            return True
        return all(map(self._storage.is_current, state_files))

    def _scan_members(
        self,
        parent: DirectoryNode,
        subdirectories: list[DirectoryNode],
        context: ScanContext,
        is_in_checkpoint: bool = False,
    ) -> list[DirectoryNode]:
        """Return the checkpoint candidates below `parent`. Add other nodes to `subdirectories`."""
        members: list[DirectoryNode] = []
        for child in parent.children.values():
            # Directories inside a checkpoint contain shards and configuration, and rarely change.
            is_skippable = is_in_checkpoint and child.is_stable and not child.subtree_has_run_files
            if is_skippable and not (context.is_full_scan or child.is_dirty):
                continue
            if child.is_checkpoint_candidate and not self._update_member(child, context):
                continue
            if not child.is_checkpoint_candidate:  # The new listing can have changed this.
                subdirectories.append(child)
                continue
            if child.group:
                child.group = None
                context.removed_nodes.append(child)
            members.append(child)
            if child.children:
                has_state_file = child.state_file is not None
                members += self._scan_members(child, subdirectories, context, has_state_file)
        return members

    def _update_member(self, node: DirectoryNode, context: ScanContext) -> bool:
        """Refresh a checkpoint candidate, and return whether it still belongs to this tree.

        A complete checkpoint costs one storage call, for its state file.
        """
        is_trainer_checkpoint = node.name_type is DirectoryNameType.CHECKPOINT
        ownership = self._scope.ownership
        if not is_trainer_checkpoint and ownership.has_other_owner(node.path, node.owner):
            return False
        was_dirty, node.is_dirty = node.is_dirty, False
        is_unchanged = (
            node.state_file
            and not node.update_state_file(self._storage, context.now)
            and not (node.log_files or was_dirty)
        )
        if is_unchanged and node.is_stable and not context.is_full_scan:
            return True
        try:
            if not self._update_listing(node, context) and is_unchanged:
                return True
        except FileNotFoundError, NotADirectoryError:
            return False
        except OSError, ReadError:  # Reading the state file fails too, and reports the cause.
            state_path = os.path.join(node.path, STATE_FILE_NAME)
            node.listing = node.listing._replace(state_path=state_path)
        self._update_files(node, context)
        return True

    def _update_listing(
        self, node: DirectoryNode, context: ScanContext, *, force: bool = False
    ) -> bool:
        """Refresh the listing, watch and children of `node`. Return whether it was listed."""
        previous, had_event_files = node.version, bool(node.listing.event_file_paths)
        if not node.update_listing(self._storage, context.now, force=force):
            return False
        is_replaced = previous and node.version and previous.inode != node.version.inode
        if is_replaced:  # The new directory is a different run, and needs new watches.
            self._reset_node(node, context)
            self._watch_manager.remove_watch(node)
        has_event_files = bool(node.listing.event_file_paths)
        if previous is None or is_replaced or had_event_files != has_event_files:
            self._watch_manager.add_watch(node)
        self._record_deletions(self._synchronizer.update_children(node, context.now), context)
        return True

    def _update_files(self, node: DirectoryNode, context: ScanContext) -> None:
        now, listing = context.now, node.listing
        for output_node in self._event_files.update_directory(
            node, now, force=context.is_full_scan
        ):
            if output_node is not node:
                context.dirty_nodes.append(output_node)
        if listing.state_path or node.state_file:
            node.update_state_file(self._storage, now)
        event_files = self._event_files.get_files(node)
        if listing.log_paths or event_files or node.log_files:
            node.update_log_files(self._storage, now, event_files)
        if node.state_file or node.log_files or listing.event_file_paths:
            ancestor: DirectoryNode | None = node
            while ancestor and not ancestor.subtree_has_run_files:
                ancestor.subtree_has_run_files = True
                ancestor = ancestor.parent

    def _reset_node(self, node: DirectoryNode, context: ScanContext) -> None:
        """Clear the cached state of a directory that was deleted or replaced, or changed owner."""
        self._record_deletions(self._synchronizer.delete_subtrees(node.children.values()), context)
        context.removed_nodes.append(node)
        node.children = {}
        node.group = node.info = None
        node.unstable_since = context.now  # Forces another listing.

    def _record_deletions(self, nodes: list[DirectoryNode], context: ScanContext) -> None:
        context.removed_nodes += nodes
        for node in nodes:
            context.dirty_nodes += self._event_files.update_directory(node, context.now, force=True)

    def _get_directories(self, node: DirectoryNode) -> list[DirectoryInfo]:
        info = node.info or self._build_info(node)
        return self._event_files.split_runs(node, info) if node.log_files else [info]

    def _build_info(self, node: DirectoryNode) -> DirectoryInfo:
        """Build, cache and return `node.info`."""
        parent, name_type, checkpoint_name = node.parent, node.name_type, node.name
        step = parse_checkpoint_step(checkpoint_name)
        if parent and parent.is_checkpoint_wrapper:
            name_type, checkpoint_name = parent.name_type, parent.name
            parent = parent.parent
        version = node.version or FileVersion(node.path)
        node.info = DirectoryInfo(
            node.path,
            self._get_run_name(node),
            name_type,
            checkpoint_name,
            parent.path if parent else "",
            step,
            node.state_file,
            node.log_files,
            node.listing.has_training_args,
            version.mtime,
            version.owner_id,
            version.device,
            version.inode,
        )
        return node.info

    def _get_run_name(self, node: DirectoryNode) -> str:
        """Return a unique `run` label. A conflict gets the prefix `./`, which no real path has."""
        name = node.relative_path
        if not name:
            return self._root_run_name
        conflicts_with_root = name == self._root_run_name and self.root_node.has_run_entries
        if conflicts_with_root or escape_surrogates(name) != name:
            return "./" + escape_surrogates(name.replace("\\", "\\\\"))
        return name

    def _check_root_mounted(self, now: float) -> None:
        """Raise `ReadError` if an empty directory has replaced the root, as after an unmount.

        A newly created directory on the same device is accepted after a grace period.
        """
        version, previous = self._storage.stat(self.path), self.root_node.version
        if previous is None or version.is_same_file(previous):
            return
        if any(True for _ in self._storage.list_directory(self.path)):
            return
        is_recreated = version.device == previous.device and version.ctime >= previous.ctime
        is_grace_expired = now - version.ctime >= _EMPTY_ROOT_GRACE_SECONDS
        if not (is_recreated and (self.root_node.listing.is_empty or is_grace_expired)):
            message = "was replaced by an empty directory: it may be unmounted"
            raise ReadError(ErrorReason.IO, message)


class SingleFileScanner:
    """Scans a root that is one file or one checkpoint.

    Only that file is evaluated. The checkpoints next to it are candidates to resume from.
    """

    def __init__(
        self, storage: Storage, path: str, scope: ScanScope, watch_manager: WatchManager
    ) -> None:
        self.path = path
        self._storage = storage
        self._scope = scope
        self._watch_manager = watch_manager
        is_checkpoint = _is_directory(storage, path)
        self._file_path = os.path.join(path, STATE_FILE_NAME) if is_checkpoint else path
        directory, file_name = os.path.split(self._file_path)
        self.root_node = DirectoryNode(directory, "")
        self._run_name = escape_surrogates(os.path.basename(scope.root_path))
        self._output_scanner: TreeScanner | None = None
        if file_name == STATE_FILE_NAME or file_name in LOG_SOURCES_BY_FILE_NAME:
            is_in_checkpoint = file_name == STATE_FILE_NAME and _has_checkpoint_name(directory)
            output_directory = os.path.dirname(directory) if is_in_checkpoint else directory
            self._run_name = escape_surrogates(os.path.basename(output_directory))
            # The output directory is not watched, and owns no path of another root.
            output_scope = replace(scope, root_path=output_directory, ownership=PathOwnership())
            inactive_manager = WatchManager(output_directory, output_scope.includes_child)
            self._output_scanner = TreeScanner(
                storage, output_directory, output_scope, inactive_manager
            )
        watch_manager.set_single_file(file_name)

    def scan_directory(self, node: DirectoryNode, context: ScanContext) -> None:
        """Update `node.group`. Raise `OSError` or `ReadError` if the file is missing."""
        previous, version = node.version, self._storage.stat(node.path)
        node.version = version
        if previous is None or not version.is_same_file(previous):
            self._watch_manager.remove_watch(node)
            self._watch_manager.add_watch(node)
        file = get_file_version(self._storage, self._file_path, context.now)
        if file is None:
            raise ReadError(ErrorReason.IO, f"has no {STATE_FILE_NAME}")
        default_info = DirectoryInfo(
            self._output_scanner.path if self._output_scanner else self._file_path,
            self._run_name,
            owner_id=version.owner_id,
            device=version.device,
            inode=version.inode,
        )
        directories = self._scan_output_directory(context.now) or (default_info,)
        scan_result = ScanResult(directories, single_file=file)
        if node.group is None or node.group.scan_result != scan_result:
            node.group = DirectoryGroup(scan_result)

    def is_in_shard(self, node: DirectoryNode) -> bool:
        """Return whether this shard reads the file."""
        return self._scope.owns_run(self._run_name)

    def close(self) -> None:
        """Release the watch."""
        self._watch_manager.remove_watch(self.root_node)
        self._watch_manager.set_single_file(None)

    def _scan_output_directory(self, now: float) -> tuple[DirectoryInfo, ...]:
        if self._output_scanner is None:
            return ()
        head = self._output_scanner.root_node.invalidate_group()
        with suppress(OSError, ReadError):  # The file can be evaluated without the checkpoints.
            self._output_scanner.scan_directory(head, ScanContext(now))
        return head.group.scan_result.directories if head.group else ()


def is_tree_root(storage: Storage, real_path: str) -> bool:
    """Return whether `real_path` is a directory of runs, rather than a file or one checkpoint."""
    if storage.stat(real_path).file_type is not FileType.DIRECTORY:
        return False
    if not _has_checkpoint_name(real_path):
        return True
    # An output directory can be named like a checkpoint.
    names = {entry.name for entry in storage.list_directory(real_path)}
    if STATE_FILE_NAME not in names and not names.isdisjoint(LOG_DIRECTORY_NAMES):
        return True
    return any(is_log_file(name) or _has_checkpoint_name(name) for name in names)


def _is_directory(storage: Storage, real_path: str) -> bool:
    try:
        return storage.stat(real_path).file_type is FileType.DIRECTORY
    except OSError:
        return False


def _has_checkpoint_name(path: str) -> bool:
    return classify_name(os.path.basename(path)) is DirectoryNameType.CHECKPOINT


def _get_complete_state_files(members: list[DirectoryNode]) -> tuple[FileVersion, ...] | None:
    """Return the state files of `members`, or None if any member can still change otherwise."""
    state_files = [
        member.state_file
        for member in members
        if member.state_file and member.is_stable and not member.log_files
    ]
    return tuple(state_files) if len(state_files) == len(members) else None
