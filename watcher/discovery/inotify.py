"""Use inotify events to trigger early rescans. The periodic scan detects whatever they miss."""

import errno
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

lazy from watchdog.observers.inotify_c import (
    CallbackId,
    InotifyEvent,
    InotifyFD,
    WatchDescriptor,
)

from watcher.discovery.directory import DirectoryNode
from watcher.discovery.naming import DirectoryNameType
from watcher.sources.registry import is_log_file
from watcher.sources.trainer_state import STATE_FILE_NAME
lazy from watcher.discovery.inotify_worker import DEFAULT_MASK, EVENT_FILE_MASK, InotifyWorker

logger = logging.getLogger(__name__)

# A file is empty when it is created, and in a new directory its close event can be missed.
_CREATE_DELAY_SECONDS = 0.1
_RETRY_SECONDS = 600

_callback_ids = itertools.count()


class RescanScheduler(Protocol):
    """Receives the requests of one root's `WatchManager`. Methods must not block."""

    def schedule_rescan(self, node: DirectoryNode, delay_seconds: float) -> None:
        """Scan `node` after at most `delay_seconds`."""

    def schedule_log_rescan(self, node: DirectoryNode) -> None:
        """Scan `node`, in which a log was written. Frequent requests can be batched."""

    def request_scan(self) -> None:
        """Scan the whole root, because events may have been missed."""


class WatchManager:
    """The inotify watches of one root. Until `start` is called, it only records the requests.

    Args:
        root_name: The prefix of log messages.
        includes_child: Takes a node and the name of an entry, and returns whether it is scanned.
    """

    _scheduler: RescanScheduler  # Set by `start`, before any watch exists.

    def __init__(
        self, root_name: str, includes_child: Callable[[DirectoryNode, str], bool]
    ) -> None:
        self.error_count = 0
        self._root_name = root_name
        self._includes_child = includes_child
        self._single_file_name: str | None = None
        self._worker: InotifyWorker | None = None
        self._pending_nodes: dict[DirectoryNode, None] = {}  # An ordered set: the root is first.
        # Directories that an event reported as created, and that no scan has listed yet.
        self._unlisted_nodes: dict[str, DirectoryNode] = {}
        self._previous_unlisted_paths: set[str] = set()
        # Only the worker thread modifies the remaining attributes.
        self._instance: InotifyFD | None = None
        self._watches: dict[DirectoryNode, tuple[WatchDescriptor, CallbackId]] = {}
        self._nodes_by_descriptor: dict[WatchDescriptor, tuple[DirectoryNode, ...]] = {}
        self._failure_time: float | None = None

    @property
    def is_active(self) -> bool:
        return bool(self._watches) and not self._has_instance_stopped()

    def start(self, worker: InotifyWorker, scheduler: RescanScheduler) -> None:
        """Add the requested watches, and restore any that were lost. Call after every scan."""
        self._scheduler, self._worker = scheduler, worker
        # A directory that two scans have not listed was moved away right after its creation.
        for path in self._previous_unlisted_paths & self._unlisted_nodes.keys():
            self._discard_unlisted_node(path)
        self._previous_unlisted_paths = set(self._unlisted_nodes)
        if self._pending_nodes or self._has_instance_stopped():
            worker.submit(self._add_pending_watches)

    def add_watch(self, node: DirectoryNode) -> None:
        """Request a watch on `node`, or extend its mask if it contains event files."""
        if self._worker is None:
            self._pending_nodes[node] = None
        elif node not in self._watches or node.listing.event_file_paths:
            self._worker.submit(partial(self._add_watch_and_rescan, node))

    def remove_watch(self, node: DirectoryNode) -> None:
        self._pending_nodes.pop(node, None)
        if self._worker:
            self._worker.submit(partial(self._unregister_watch, node))

    def set_single_file(self, name: str | None) -> None:
        """Treat `name` as a state file, and ignore subdirectories. None restores the default."""
        self._single_file_name = name

    def pop_unlisted_node(self, path: str) -> DirectoryNode | None:
        """Return the node that a create event made for `path`, if any. It is already watched."""
        return self._unlisted_nodes.pop(path, None)

    # Watchdog's `WatchCallback` protocol, called on the instance's thread.

    def on_event(self, event: InotifyEvent) -> None:
        name = os.fsdecode(event.name)
        for node in self._nodes_by_descriptor.get(event.wd, ()):
            if not event.is_directory:
                self._handle_file_event(node, name, event)
            elif event.is_attrib:
                if changed_node := node.children.get(name) if name else node:
                    self._scheduler.schedule_rescan(changed_node, _CREATE_DELAY_SECONDS)
            elif self._single_file_name is None and name and self._includes_child(node, name):
                self._handle_directory_event(node, name, event)

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        """Handle a deleted or unmounted directory. If it reappears, a scan restores its watch."""
        # An instance that has stopped reports all its watches as deleted. Those reports are
        # ignored, because the next instance reuses the same descriptors.
        if self._worker and threading.current_thread() is self._instance:
            self._worker.submit(partial(self._discard_descriptor, wd))

    def on_queue_overflow(self) -> None:
        pass

    def on_events_lost(self) -> None:
        self._record_error("inotify events were lost; scanning now")
        self._scheduler.request_scan()

    def _handle_file_event(self, node: DirectoryNode, name: str, event: InotifyEvent) -> None:
        if is_log_file(name):
            self._scheduler.schedule_log_rescan(node)
        elif name == STATE_FILE_NAME or name == self._single_file_name:
            if event.is_close_write or event.is_moved_to:
                self._scheduler.schedule_rescan(node, 0)
            elif not event.is_modify:
                self._scheduler.schedule_rescan(node, _CREATE_DELAY_SECONDS)
        else:
            may_be_new_link = event.is_create and not node.has_run_entries and "." not in name
            if may_be_new_link or name in node.listing.link_names:
                self._scheduler.schedule_rescan(node, _CREATE_DELAY_SECONDS)

    def _handle_directory_event(self, node: DirectoryNode, name: str, event: InotifyEvent) -> None:
        if event.is_create and name not in node.children:
            # Watch it immediately, to receive the close event of its state file.
            child = node.create_child(name)
            self.add_watch(self._unlisted_nodes.setdefault(child.path, child))
        else:
            self._discard_unlisted_node(os.path.join(node.path, name))
            self._scheduler.schedule_rescan(node, _CREATE_DELAY_SECONDS)

    def _discard_unlisted_node(self, path: str) -> None:
        if node := self.pop_unlisted_node(path):
            node.is_deleted = True
            self.remove_watch(node)

    def _has_instance_stopped(self) -> bool:
        return self._instance is not None and not self._instance.is_alive()

    def _record_error(self, message: str) -> None:
        self.error_count += 1
        logger.warning("%s: %s", self._root_name, message)

    # The remaining methods run on the worker thread.

    def _add_pending_watches(self) -> None:
        if self._has_instance_stopped():
            self._record_error("the inotify thread has stopped; restarting it")
            self._pending_nodes.update(dict.fromkeys(self._watches))
            self._watches, self._nodes_by_descriptor, self._instance = {}, {}, None
        failure_time = self._failure_time
        if failure_time is not None and time.monotonic() - failure_time < _RETRY_SECONDS:
            return
        self._failure_time = None
        added_count = sum(self._register_watch(node) for node in list(self._pending_nodes))
        if added_count:
            self._scheduler.request_scan()  # Covers the writes made before the watches existed.

    def _add_watch_and_rescan(self, node: DirectoryNode) -> None:
        # An incomplete checkpoint needs no scan until the close event of its state file.
        if not (self._register_watch(node) and _is_incomplete_checkpoint(node)):
            self._scheduler.schedule_rescan(node, _CREATE_DELAY_SECONDS)

    def _register_watch(self, node: DirectoryNode) -> bool:
        """Add or replace the watch on `node`. On failure, leave it pending and return False."""
        self._pending_nodes[node] = None
        is_suspended = self._failure_time is not None or self._has_instance_stopped()
        if node.is_deleted or is_suspended or self._worker is None:
            return False
        mask = EVENT_FILE_MASK if node.listing.event_file_paths else DEFAULT_MASK
        callback_id = CallbackId(next(_callback_ids))
        try:
            self._instance = self._instance or self._worker.get_instance()
            self._unregister_watch(node)
            descriptor = self._instance.add_callback(
                os.fsencode(node.path), mask, self, callback_id
            )
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                self._failure_time = time.monotonic()
                scope = " for new directories" if self._watches else ""
                self._record_error(
                    f"inotify is unavailable{scope} ({error.strerror}); falling back to polling"
                )
            return False
        if descriptor < 0:  # Watchdog suppresses EACCES. The watch is retried after every scan.
            self._instance.remove_callbacks([(descriptor, callback_id)])
            self._pending_nodes[node] = None
            return False
        self._pending_nodes.pop(node, None)
        self._watches[node] = descriptor, callback_id
        nodes = self._nodes_by_descriptor.get(descriptor, ())
        self._nodes_by_descriptor[descriptor] = (*nodes, node)
        return True

    def _unregister_watch(self, node: DirectoryNode) -> None:
        if node.is_deleted:
            self._pending_nodes.pop(node, None)
        watch = self._watches.pop(node, None)
        if watch is None or self._instance is None:
            return
        descriptor, _ = watch
        nodes = self._nodes_by_descriptor.pop(descriptor)
        if remaining_nodes := tuple(other for other in nodes if other is not node):
            self._nodes_by_descriptor[descriptor] = remaining_nodes
        with suppress(OSError):
            self._instance.remove_callbacks([watch])

    def _discard_descriptor(self, descriptor: WatchDescriptor) -> None:
        for node in self._nodes_by_descriptor.pop(descriptor, ()):
            self._watches.pop(node, None)
            if not node.is_deleted:
                self._pending_nodes[node] = None


def _is_incomplete_checkpoint(node: DirectoryNode) -> bool:
    """Return whether `node` is a checkpoint with no state file, log or subdirectory yet."""
    if node.name_type is not DirectoryNameType.CHECKPOINT or node.state_file:
        return False
    with suppress(OSError), os.scandir(node.path) as entries:
        return not any(
            entry.name == STATE_FILE_NAME or is_log_file(entry.name) or entry.is_dir()
            for entry in entries
        )
    return False
