"""Synchronize the children of a directory node with its listing, following links where allowed."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
lazy import mimetypes

from watcher.discovery.directory import DirectoryNode
from watcher.discovery.inotify import WatchManager
from watcher.discovery.naming import DirectoryNameType, classify_name, is_excluded, is_ignored_name
from watcher.discovery.symlinks import PathOwner, PathOwnership, is_subpath, resolve_directory_link
from watcher.errors import ErrorReason, ReadError, ScanError
from watcher.storage.base import Storage
from watcher.text import escape_surrogates

_CHECKPOINT_NAME_TYPES = (
    DirectoryNameType.CHECKPOINT,
    DirectoryNameType.NUMBERED,
    DirectoryNameType.ALIAS,
)
_TOOL_DIRECTORY_NAMES = ("bin", "lib", "wandb")
# File suffixes that `mimetypes` may not recognize.
_EXTRA_FILE_SUFFIXES = (".log", ".jsonl", ".yaml", ".yml", ".safetensors", ".pt", ".parquet")


@dataclass(frozen=True)
class ScanScope:
    """Defines which directories belong to one root."""

    root_path: str  # As the user passed it, made absolute.
    root_index: int
    ownership: PathOwnership
    exclude_patterns: Sequence[str]
    excluded_paths: Sequence[str]  # Real paths, such as that of `--keep-good`.
    owns_run: Callable[[str], bool]  # Takes a relative path. True if it belongs to this shard.

    def includes_child(self, parent: DirectoryNode, name: str) -> bool:
        """Return whether the entry `name` of `parent` is neither ignored nor excluded."""
        relative_path = f"{parent.relative_path}/{name}".lstrip("/")
        return self._includes_path(f"{parent.path}/{name}", relative_path)

    def is_directly_reachable(self, real_path: str) -> bool:
        """Return whether the scan of any root reaches `real_path` without following a link."""
        root_path = self.ownership.find_enclosing_root(real_path)
        if root_path is None:
            return False
        names = real_path[len(root_path) :].split("/")[1:]
        return all(
            self._includes_path(f"{root_path}/{relative_path}", relative_path)
            for relative_path in accumulate(names, os.path.join)
        )

    def create_error(
        self, relative_path: str, path: str, error: ReadError, now: float
    ) -> ScanError:
        """Return the record of `error` at `path`. `relative_path` becomes the `run` label."""
        root_name, run_name = escape_surrogates(self.root_path), escape_surrogates(relative_path)
        return ScanError(root_name, run_name, path, error.reason, str(error), now)

    def _includes_path(self, real_path: str, relative_path: str) -> bool:
        name = relative_path.rpartition("/")[2]
        if is_ignored_name(name) or real_path in self.excluded_paths:
            return False
        if not self.exclude_patterns:
            return True
        user_path = f"{self.root_path}/{relative_path}"
        return not is_excluded(self.exclude_patterns, name, relative_path, real_path, user_path)


class ChildSynchronizer:
    """Creates and deletes the nodes of one tree, with their watches and path ownership."""

    def __init__(self, storage: Storage, scope: ScanScope, watch_manager: WatchManager) -> None:
        self._storage = storage
        self._scope = scope
        self._watch_manager = watch_manager

    def update_children(self, node: DirectoryNode, now: float) -> list[DirectoryNode]:
        """Give `node` a child for each subdirectory and followed link. Return the deleted nodes."""
        previous_children, listing = node.children, node.listing
        has_run_files = bool(listing.state_path or listing.log_paths)
        if not (previous_children or listing.directory_names or listing.link_names):
            node.has_checkpoints, node.has_run_entries, node.link_errors = False, has_run_files, ()
            return []
        directory_paths = {
            name: os.path.join(node.path, name)
            for name in listing.directory_names
            if name in previous_children or self._scope.includes_child(node, name)
        }
        name_types = {
            previous_children[name].name_type if name in previous_children else classify_name(name)
            for name in directory_paths
        }
        # `_resolve_links` reads these two flags.
        node.has_run_entries = has_run_files or not name_types.isdisjoint(_CHECKPOINT_NAME_TYPES)
        node.has_checkpoints |= DirectoryNameType.CHECKPOINT in name_types
        link_targets, link_errors = self._resolve_links(node, now)

        children = {
            name: self._get_or_create_child(node, name, path)
            for name, path in (directory_paths | link_targets).items()
        }
        deleted_nodes = self.delete_subtrees(
            child for name, child in previous_children.items() if children.get(name) is not child
        )
        for name in link_targets:
            self._register_link(children[name])
        node.children, node.link_errors = children, link_errors
        node.has_checkpoints = any(
            child.name_type is DirectoryNameType.CHECKPOINT for child in children.values()
        )
        return deleted_nodes

    def delete_subtrees(self, nodes: Iterable[DirectoryNode]) -> list[DirectoryNode]:
        """Mark `nodes` and their descendants as deleted, stop watching them, and return them."""
        deleted_nodes = list(nodes)
        for node in deleted_nodes:
            deleted_nodes.extend(node.children.values())
            node.is_deleted = True
            self._watch_manager.remove_watch(node)
            if node.owner and node.owner.is_link:
                self._scope.ownership.register_path(node.owner, None)
        return deleted_nodes

    def _get_or_create_child(self, parent: DirectoryNode, name: str, path: str) -> DirectoryNode:
        child = parent.children.get(name)
        if child and child.path == path and not child.is_deleted:
            return child
        return self._watch_manager.pop_unlisted_node(path) or parent.create_child(name, path)

    def _register_link(self, node: DirectoryNode) -> None:
        # A linked `checkpoint-N` needs no owner: it is a checkpoint of this run even if another run
        # contains the same directory.
        if node.name_type is not DirectoryNameType.CHECKPOINT:
            is_alias = node.name_type is DirectoryNameType.ALIAS
            node.owner = PathOwner(True, is_alias, self._scope.root_index, node.relative_path)
            self._scope.ownership.register_path(node.owner, node.path)

    def _resolve_links(
        self, node: DirectoryNode, now: float
    ) -> tuple[dict[str, str], tuple[ScanError, ...]]:
        """Return the real target of each link to follow, by name, and the errors of the others."""
        targets: dict[str, str] = {}
        errors: list[ScanError] = []
        for name in node.listing.link_names:
            if not self._scope.includes_child(node, name):
                continue
            link_path = os.path.join(node.path, name)
            link_error: ReadError | None = None
            try:
                target = resolve_directory_link(self._storage, link_path)
                if target and self._should_follow_link(node, name, target):
                    targets[name] = target
            except ReadError as error:
                # A rejected link hides no run if its target is scanned anyway.
                target = self._storage.resolve_path(link_path, strict=False)
                link_error = None if self._scope.is_directly_reachable(target) else error
            except OSError as error:
                child = node.children.get(name)
                if child and child.subtree_has_run_files and not node.has_run_entries:
                    # The target may be remounted. Until then its runs keep their last values.
                    targets[name] = child.path
                elif not _is_dangling_link_expected(node, name):
                    cause = ReadError.from_exception(error)
                    message = f"is a symbolic link that cannot be followed: {cause}"
                    link_error = ReadError(ErrorReason.LINK, message)
            if link_error:
                relative_path = os.path.join(node.relative_path, name)
                errors.append(self._scope.create_error(relative_path, link_path, link_error, now))
        return targets, tuple(errors)

    def _should_follow_link(self, parent: DirectoryNode, name: str, target: str) -> bool:
        """Return whether `target` is not scanned already. Raise `ReadError` for a cycle."""
        if any(is_subpath(target, path) for path in self._scope.excluded_paths):
            return False
        is_cycle = any(is_subpath(ancestor.path, target) for ancestor in parent.iter_ancestors())
        if classify_name(name) is DirectoryNameType.CHECKPOINT:
            return os.path.dirname(target) != parent.path and not is_cycle
        if self._scope.is_directly_reachable(target) or any(
            ancestor.owner and ancestor.owner.is_link and is_subpath(target, ancestor.path)
            for ancestor in parent.iter_ancestors()
        ):
            return False
        if is_cycle:
            message = "is a symbolic link to an ancestor directory, so it is not followed"
            raise ReadError(ErrorReason.LINK, message)
        return True


def _is_dangling_link_expected(parent: DirectoryNode, name: str) -> bool:
    """Return whether the dangling link `name` is unlikely to have pointed to a run.

    Links to files, and links inside runs, tool directories and environments, routinely dangle.
    """
    if mimetypes.guess_type(name)[0] or name.endswith(_EXTRA_FILE_SUFFIXES):
        return True
    return any(
        ancestor.name.startswith(".")
        or ancestor.name in _TOOL_DIRECTORY_NAMES
        or ancestor.listing.state_path
        or ancestor.listing.log_paths
        or ancestor.has_checkpoints
        for ancestor in parent.iter_ancestors()
    )
