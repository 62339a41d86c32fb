"""One watched path: its scans and reads as pool tasks, and their results."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from watcher.config import ScanOptions
from watcher.discovery.access import AccessIndex
from watcher.discovery.children import ScanScope
from watcher.discovery.directory import DirectoryNode, ScanResult
from watcher.discovery.inotify import WatchManager
from watcher.discovery.scanner import (
    ScanContext,
    Scanner,
    SingleFileScanner,
    TreeScanner,
    is_tree_root,
)
from watcher.discovery.symlinks import PathOwner, PathOwnership
from watcher.errors import ErrorReason, ReadError, ScanError
from watcher.incidents.transitions import log_new_errors
from watcher.runs.file_cache import ScanCounters
from watcher.runs.models import RootSnapshot
from watcher.runs.tracker import OutputDirectoryTracker
from watcher.scheduling.read_task import HUNG_READ_MESSAGE, ReadTask
from watcher.scheduling.thread_pool import HungTasks, Task, TaskPriority, ThreadPool
from watcher.storage.base import Storage
from watcher.storage.permissions import User
from watcher.text import escape_surrogates
lazy from watcher.checkpoints.store import warn_if_different_device

logger = logging.getLogger(__name__)

_SCANS_PER_FULL_SCAN = 10
_HUNG_ROOT_MESSAGE = "does not respond: the mount may be stale"


class ScanListener(Protocol):
    """Receives the progress of a registry. Methods are called on any thread, and must not block."""

    def on_root_added(self) -> None: ...

    def on_backlog(self) -> None:
        """Handle the start of a backlog in the thread pool."""

    def on_scan_end(self, root: Root) -> None:
        """Handle the end of a scan of `root`. Its reads can still be pending."""

    def on_change(self) -> None:
        """Handle a possible change of the snapshot."""


class ScanExecutor:
    """Runs the scans and reads of all roots on one thread pool, and notifies listeners."""

    def __init__(self, hung_timeout: float) -> None:
        self.pool = ThreadPool(hung_timeout, self._notify_backlog)
        self.records_permissions = False  # Only a daemon has other users to serve.
        self._listeners: tuple[ScanListener, ...] = ()
        self._deferred_reads: set[ReadTask] | None = None

    @contextmanager
    def subscribe(self, listener: ScanListener) -> Iterator[None]:
        """Notify `listener` for the duration of the block."""
        self._listeners += (listener,)
        try:
            yield
        finally:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

    @contextmanager
    def defer_reads(self) -> Iterator[set[ReadTask]]:
        """Collect the reads submitted during the block in the yielded set, without running them."""
        self._deferred_reads = set()
        try:
            yield self._deferred_reads
        finally:
            self._deferred_reads = None

    def submit_read(self, read_task: ReadTask, priority: TaskPriority) -> None:
        if (deferred_reads := self._deferred_reads) is not None:
            deferred_reads.add(read_task)
        else:
            function = partial(self._run_read, read_task)
            self.pool.submit(Task(read_task, function, priority, read_task.device))

    def notify_root_added(self) -> None:
        for listener in self._listeners:
            listener.on_root_added()

    def notify_scan_end(self, root: Root) -> None:
        for listener in self._listeners:
            listener.on_scan_end(root)

    def notify_change(self) -> None:
        for listener in self._listeners:
            listener.on_change()

    def _notify_backlog(self) -> None:
        for listener in self._listeners:
            listener.on_backlog()

    def _run_read(self, read_task: ReadTask) -> None:
        read_task.run()
        self.notify_change()


class ScanProgress:
    """Counts the pending tasks of one scan of a root. Its times are from `time.monotonic`."""

    def __init__(self, is_full_scan: bool, on_end: Callable[[ScanProgress], None]) -> None:
        self.is_full_scan = is_full_scan
        self.start_time = self.last_progress_time = time.monotonic()
        self.end_time: float | None = None
        self.measured_devices: set[int] = set()  # Free space is queried once per scan and device.
        self._on_end = on_end
        self._lock = threading.Lock()
        self._pending_count = 1

    def add_task(self) -> None:
        with self._lock:
            self._pending_count += 1

    def complete_task(self) -> None:
        with self._lock:
            self._pending_count -= 1
            self.last_progress_time = time.monotonic()
            is_last = not self._pending_count
        if is_last:
            self._on_end(self)
            self.end_time = time.monotonic()


class Root:
    """One watched path. Thread-safe: the pool runs one task at a time for each directory group."""

    def __init__(
        self,
        storage: Storage,
        path: str,
        index: int,
        options: ScanOptions,
        ownership: PathOwnership,
        executor: ScanExecutor,
    ) -> None:
        self.path = os.path.abspath(path)
        self.name = escape_surrogates(self.path)
        self.real_path: str | None = None
        self.latest_scan: ScanProgress | None = None
        self._storage = storage
        self._options = options
        self._executor = executor
        self._owner = PathOwner(is_link=False, is_alias=False, root_index=index, relative_path="")
        excluded_paths = []
        if directory := options.retention_directory:
            excluded_paths.append(storage.resolve_path(str(directory.absolute()), strict=False))
        self._scope = ScanScope(
            self.path,
            index,
            ownership,
            options.exclude_patterns,
            excluded_paths,
            options.shard.owns_run,
        )
        self.watch_manager = WatchManager(self.name, self._scope.includes_child)
        self._scanner: Scanner | None = None
        self._access = AccessIndex(storage)
        self._read_tasks: dict[DirectoryNode, ReadTask] = {}
        self._errors: dict[DirectoryNode, tuple[ScanError, ...]] = {}
        self._free_bytes_by_device: dict[int, int | None] = {}
        self._counters = ScanCounters()
        self._scan_count = 0
        self._creation_time = options.clock()
        self._last_scan_time: float | None = None
        self._last_scan_seconds: float | None = None
        self._error_message: str | None = None
        self._was_scanned = False
        self._was_loaded = False

    def start_resolving(self) -> None:
        """Submit a task that registers the root's real path, without scanning it."""

        def resolve_path() -> None:
            with suppress(OSError):  # The first scan reports the error.
                self._resolve_path()

        self._executor.pool.submit(Task(self, resolve_path, TaskPriority.EVENT, self._get_device()))

    def start_scan(self) -> None:
        """Submit a scan of the whole root, unless one is already pending."""
        self._scan_count += 1
        progress = ScanProgress(self._scan_count % _SCANS_PER_FULL_SCAN == 0, self._end_scan)
        function = partial(self._scan_root, progress)
        if self._executor.pool.submit(Task(self, function, TaskPriority.SCAN, self._get_device())):
            self.latest_scan = progress

    def start_rescan(self, node: DirectoryNode) -> bool:
        """Submit a scan of the group of `node`. Return False if the whole root needs a scan."""
        scanner = self._scanner
        if scanner is None or self._error_message:
            return False
        self._submit_group_scan(scanner, node.invalidate_group(), None, TaskPriority.EVENT)
        return True

    def update_load_state(self, hung_tasks: HungTasks) -> None:
        """Record that the initial load is complete, if it is, so later reads cannot revert that."""
        if self._is_loaded(hung_tasks):
            self._was_loaded = True

    def is_visible_to(self, user: User) -> bool:
        """Return whether `user` can list the root, as far as any scan has shown."""
        scanner = self._scanner
        return scanner is None or self._access.can_list(user, scanner.root_node)

    def get_read_tasks(self, user: User | None = None) -> list[ReadTask]:
        """Return the task of each directory group, or of those whose files `user` can read."""
        if user is None:
            return list(self._read_tasks.values())
        tasks = self._read_tasks.copy()
        return [task for head, task in tasks.items() if self._access.can_read(user, head)]

    def get_snapshot(self, hung_tasks: HungTasks) -> RootSnapshot:
        """Return the root's status. `hung_tasks` can include the tasks of other roots."""
        scanner = self._scanner
        is_hung = self in hung_tasks or (scanner is not None and scanner.root_node in hung_tasks)
        counters = self._counters.get_totals()
        counters["event_faults", ""] = self.watch_manager.error_count
        return RootSnapshot(
            name=self.name,
            error_message=_HUNG_ROOT_MESSAGE if is_hung else self._error_message,
            last_reachable_time=self._last_scan_time or self._creation_time,
            is_loaded=self._is_loaded(hung_tasks),
            is_hung=is_hung,
            is_inotify_active=self.watch_manager.is_active,
            last_scan_time=self._last_scan_time,
            scan_seconds=self._last_scan_seconds,
            counters=counters,
        )

    def get_errors(self, hung_tasks: HungTasks, user: User | None = None) -> list[ScanError]:
        """Return the errors of hung tasks, unlistable directories and rejected links.

        With `user`, return only those whose paths that user can discover.
        """
        scan_errors = [
            error
            for head, errors in self._errors.copy().items()
            for error in errors
            if self._can_list(user, head.parent if error.path == head.path else head)
        ]
        return self._get_hung_errors(hung_tasks, user) + scan_errors

    def _can_list(self, user: User | None, node: DirectoryNode | None) -> bool:
        return user is None or self._access.can_list(user, node)

    def _get_hung_errors(self, hung_tasks: HungTasks, user: User | None = None) -> list[ScanError]:
        """Return an error for each hung task below the root directory."""
        scanner = self._scanner
        if not hung_tasks or scanner is None:
            return []
        now, read_tasks = self._options.clock(), set(self.get_read_tasks(user))
        errors = []
        for key, elapsed_seconds in hung_tasks.items():
            since = now - elapsed_seconds
            if isinstance(key, ReadTask) and key in read_tasks:
                errors.append(key.create_hung_error(since))
            elif (
                isinstance(key, DirectoryNode)
                and _is_descendant(key, scanner.root_node)
                and self._can_list(user, key.parent)
            ):
                error = ReadError(ErrorReason.HUNG, HUNG_READ_MESSAGE)
                errors.append(self._scope.create_error(key.relative_path, key.path, error, since))
        return errors

    def _is_loaded(self, hung_tasks: HungTasks) -> bool:
        """Return whether the first scan and its reads, which can outlast it, are done or hung."""
        if self._was_loaded:
            return True
        if not (self._was_scanned or self._get_hung_errors(hung_tasks)):
            return False
        return all(task.has_result or task in hung_tasks for task in self.get_read_tasks())

    def _resolve_path(self) -> str:
        """Register and return the real path. On `OSError`, the previous one stays registered."""
        self.real_path = real_path = self._storage.resolve_path(self.path)
        self._scope.ownership.register_path(self._owner, real_path)
        return real_path

    def _scan_root(self, progress: ScanProgress) -> None:
        try:
            if scanner := self._update_scanner(self._resolve_path()):
                self._submit_group_scan(scanner, scanner.root_node, progress, TaskPriority.SCAN)
            else:
                self._set_error(None)
        except OSError as error:
            self._set_error(error)
        finally:
            progress.complete_task()

    def _update_scanner(self, real_path: str) -> Scanner | None:
        """Return a scanner for `real_path`, or None if that path belongs to another root."""
        is_tree = is_tree_root(self._storage, real_path)
        is_owned = not self._scope.ownership.has_other_owner(real_path, self._owner)
        if scanner := self._scanner:
            is_same_type = isinstance(scanner, TreeScanner) == is_tree
            if is_owned and is_same_type and scanner.path == real_path:
                return scanner
            self._scanner, self._read_tasks, self._errors = None, {}, {}
            self._access = AccessIndex(self._storage)
            scanner.close()
        if not is_owned:
            return None
        if self._options.retention_directory and self._options.is_retention_writable:
            warn_if_different_device(self._options.retention_directory, real_path)
        arguments = self._storage, real_path, self._scope, self.watch_manager
        self._scanner = (
            TreeScanner(*arguments, self._owner) if is_tree else SingleFileScanner(*arguments)
        )
        return self._scanner

    def _end_scan(self, progress: ScanProgress) -> None:
        if self._error_message is None:
            self._last_scan_seconds = time.monotonic() - progress.start_time
            self._last_scan_time = self._options.clock()
        self._was_scanned = True
        self._counters.increment("scans")
        self._executor.notify_scan_end(self)
        self._executor.notify_change()

    def _submit_group_scan(
        self,
        scanner: Scanner,
        head: DirectoryNode,
        progress: ScanProgress | None,
        priority: TaskPriority,
    ) -> None:
        """Submit a scan of the group of `head`. `progress` is None if an event triggered it."""
        function = partial(self._scan_group, scanner, head, progress)
        if progress:
            progress.add_task()
        is_queued = self._executor.pool.submit(
            Task(head, function, priority, self._get_device(head))
        )
        if progress and not is_queued:
            progress.complete_task()

    def _scan_group(
        self, scanner: Scanner, head: DirectoryNode, progress: ScanProgress | None
    ) -> None:
        context = ScanContext(self._options.clock(), bool(progress and progress.is_full_scan))
        try:
            if scanner is self._scanner and not head.is_deleted:
                scanner.scan_directory(head, context)
                if head is scanner.root_node:
                    self._set_error(None)
                self._apply_group_scan(scanner, head, context, progress)
        except (OSError, ReadError) as error:
            self._set_error(error)
        finally:
            if progress:
                progress.complete_task()

    def _apply_group_scan(
        self,
        scanner: Scanner,
        head: DirectoryNode,
        context: ScanContext,
        progress: ScanProgress | None,
    ) -> None:
        """Record the outputs in `context`, and submit the scans and the read that follow."""
        for node in context.removed_nodes:
            self._remove_group(node)
        if self._executor.records_permissions:
            self._access.update_group(head, force=context.is_full_scan)
        if context.errors or (context.errors is not None and head in self._errors):
            self._update_errors(head, context.errors, context.now, scanner.is_in_shard(head))
        if context.listing_failed:
            return
        group = head.group
        for node in group.subdirectories if group else ():
            if progress or node.group is None:  # An event descends only into new directories.
                self._submit_group_scan(scanner, node, progress, TaskPriority.SCAN)
        for node in context.dirty_nodes:
            self._submit_group_scan(scanner, node.invalidate_group(), progress, TaskPriority.EVENT)
        is_tracked = head in self._read_tasks
        if group and (group.scan_result.files or is_tracked) and scanner.is_in_shard(head):
            self._schedule_read(head, group.scan_result, context.now, progress)
        if head.is_deleted:  # A concurrent scan of its parent deleted it.
            self._remove_group(head)

    def _remove_group(self, head: DirectoryNode) -> None:
        self._errors.pop(head, None)
        if self._read_tasks.pop(head, None):
            self._executor.notify_change()
        self._access.remove_node(head)

    def _schedule_read(
        self,
        head: DirectoryNode,
        scan_result: ScanResult,
        now: float,
        progress: ScanProgress | None,
    ) -> None:
        """Submit a read of `scan_result` if its tracker needs one."""
        if scan_result.last_write_time < now - self._options.max_age_seconds:
            self._read_tasks.pop(head, None)
            return
        self._update_free_bytes(scan_result, progress)
        task = self._read_tasks.get(head)
        if task is None:
            self.update_load_state({})  # The new task is unread, and must not revert the state.
            task = self._read_tasks[head] = self._create_read_task(scan_result, now)
        elif scan_result is not task.scan_result:
            if scan_result.files != task.scan_result.files:
                self._counters.increment("updates", "scan" if progress else "event")
        elif not task.tracker.needs_read(scan_result, task.free_bytes, now):
            return
        task.scan_result, task.scan_time = scan_result, now
        is_live_update = task.has_result and not progress
        priority = TaskPriority.EVENT if is_live_update else TaskPriority.READ
        self._executor.submit_read(task, priority)

    def _create_read_task(self, scan_result: ScanResult, now: float) -> ReadTask:
        tracker = OutputDirectoryTracker(
            self._storage, self.name, self._options, self._counters, self._was_scanned
        )
        return ReadTask(self.name, tracker, scan_result, now, self._free_bytes_by_device)

    def _update_free_bytes(self, scan_result: ScanResult, progress: ScanProgress | None) -> None:
        """Query a device once per scan. After an event, query it only if it is new."""
        directory = scan_result.directories[0]
        device = directory.device
        if device in (progress.measured_devices if progress else self._free_bytes_by_device):
            return
        if progress:
            progress.measured_devices.add(device)
        self._free_bytes_by_device[device] = self._storage.get_free_bytes(directory.path)

    def _update_errors(
        self, head: DirectoryNode, errors: tuple[ScanError, ...], now: float, is_in_shard: bool
    ) -> None:
        """Replace the errors of a group. An error that continues keeps its start time."""
        previous_errors = self._errors.pop(head, ())
        start_times = {error.path: error.since for error in previous_errors}
        errors = tuple(
            replace(error, since=start_times.get(error.path, now))
            for error in errors
            if is_in_shard or error.reason is not ErrorReason.LINK
        )
        log_new_errors(previous_errors, errors)
        if errors:
            self._errors[head] = errors

    def _set_error(self, error: OSError | ReadError | None) -> None:
        """Record why the root is unreachable, or None if it is reachable, and log any change."""
        message = str(ReadError.from_exception(error)) if error else None
        if message != self._error_message:
            level = logging.WARNING if message else logging.INFO
            logger.log(level, "%s: %s", self.name, message or "is reachable again")
            self._error_message = message

    def _get_device(self, node: DirectoryNode | None = None) -> int | str:
        """Return the device of `node`, or of the root, by which the pool limits its threads.

        Until the device is known, roots with the same parent directory count as one device.
        """
        if node is None and (scanner := self._scanner):
            node = scanner.root_node
        while node and node.version is None:
            node = node.parent
        return node.version.device if node and node.version else os.path.dirname(self.path)


def _is_descendant(node: DirectoryNode, ancestor: DirectoryNode) -> bool:
    return node is not ancestor and ancestor in node.iter_ancestors()
