"""Decide when to scan: a directory group after an inotify event, and each root periodically."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from watcher.discovery.directory import DirectoryNode
from watcher.discovery.inotify_worker import InotifyWorker
from watcher.scheduling.registry import RunRegistry
from watcher.scheduling.root import Root
from watcher.scheduling.thread_pool import TICK_SECONDS

logger = logging.getLogger(__name__)

# A job can log hundreds of rows a second, so reads are debounced. The first row after an idle
# period is read immediately. Later rows are delayed, for longer when many logs are active. The due
# time is rounded up to a multiple of `_LOG_TICK_SECONDS`, so that several logs share one wake-up.
_LOG_IDLE_SECONDS = 1
_LOG_DELAY_SECONDS = 0.2
_HIGH_LOAD_LOG_DELAY_SECONDS = 0.7
_HIGH_LOAD_RESCAN_COUNT = 30
_LOG_TICK_SECONDS = 0.1

_STALLED_SCAN_SECONDS = 1  # A scan with no progress for this long does not delay the next one.
_REQUESTED_SCAN_POLL_SECONDS = 5 * TICK_SECONDS
_READINESS_POLL_SECONDS = 0.02
_RESOLVE_TIMEOUT_SECONDS = 1
_ERROR_RETRY_SECONDS = 1


class _PendingRescan(NamedTuple):
    due_time: float
    root: Root


class Scheduler(threading.Thread):
    """Scans `registry` continuously. It only submits tasks, so it cannot hang on a mount.

    Args:
        registry: The roots to scan.
        poll_interval: The seconds between the scans of each root.
        use_events: Whether inotify events trigger additional scans.
        on_change: Called on any thread whenever the snapshot may have changed.
    """

    def __init__(
        self,
        registry: RunRegistry,
        poll_interval: float,
        use_events: bool,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(name="scheduler", daemon=True)
        self._registry = registry
        self._pool = registry.executor.pool
        self._poll_interval = poll_interval
        self._inotify_worker = InotifyWorker() if use_events else None
        self._change_callback = on_change
        self._wakeup = threading.Event()
        self._is_stopping = False
        self._is_ready = False
        self._hung_paths: set[tuple[str, str]] = set()
        self._root_count = 0
        self._next_status_time = 0.0
        self._lock = threading.Lock()  # Guards the next five attributes.
        self._pending_rescans: dict[DirectoryNode, _PendingRescan] = {}
        self._log_event_times: dict[DirectoryNode, float] = {}
        self._requested_roots: set[Root] = set()
        self._next_scan_time = 0.0
        self._next_wakeup_time = 0.0
        registry.executor.records_permissions = True
        self._resolve_roots()
        self._ownership_version = registry.ownership.version

    def run(self) -> None:
        with self._registry.executor.subscribe(self):
            while not self._is_stopping:
                self._wakeup.clear()
                try:
                    sleep_seconds = self._run_once()
                except Exception:  # A failed iteration must not end the scheduler.
                    logger.exception("unexpected error in the scheduler")
                    sleep_seconds = _ERROR_RETRY_SECONDS
                self._wakeup.wait(sleep_seconds)
        self._pool.close()
        if self._inotify_worker:
            self._inotify_worker.close()

    def stop(self) -> None:
        """Make the thread exit, without waiting for it or for running tasks."""
        self._is_stopping = True
        self._wakeup.set()

    def scan_and_wait(self, timeout: float) -> None:
        """Start a new scan of every root, and wait up to `timeout` seconds for its reads."""
        deadline = time.monotonic() + timeout
        self._pool.wait(timeout / 2)
        self._registry.start_scans()
        self._pool.wait(deadline - time.monotonic())

    def request_scan(self, root: Root) -> None:
        """Scan `root` as soon as its current scan allows."""
        with self._lock:
            self._requested_roots.add(root)
            self._next_scan_time = 0
        self._wakeup.set()

    def schedule_rescan(self, root: Root, node: DirectoryNode, due_time: float) -> None:
        """Scan `node` at the monotonic time `due_time`, unless it is already due earlier."""
        with self._lock:
            pending = self._pending_rescans.get(node)
            if pending is None or due_time < pending.due_time:
                self._pending_rescans[node] = _PendingRescan(due_time, root)
            if due_time < self._next_wakeup_time:
                self._wakeup.set()

    def schedule_log_rescan(self, root: Root, node: DirectoryNode) -> None:
        """Scan `node` after a write to its log, debouncing frequent writes."""
        due_time = now = time.monotonic()
        with self._lock:
            previous_time = self._log_event_times.get(node, -math.inf)
            self._log_event_times[node] = now
        if now - previous_time < _LOG_IDLE_SECONDS:
            is_high_load = len(self._pending_rescans) > _HIGH_LOAD_RESCAN_COUNT
            due_time += _HIGH_LOAD_LOG_DELAY_SECONDS if is_high_load else _LOG_DELAY_SECONDS
            due_time = math.ceil(due_time / _LOG_TICK_SECONDS) * _LOG_TICK_SECONDS
        self.schedule_rescan(root, node, due_time)

    # The `ScanListener` protocol.

    def on_root_added(self) -> None:
        self._wakeup.set()

    def on_backlog(self) -> None:
        is_sleeping = self._next_wakeup_time > time.monotonic() + TICK_SECONDS
        if is_sleeping and threading.current_thread() is not self:
            self._wakeup.set()

    def on_scan_end(self, root: Root) -> None:
        if self._inotify_worker:
            root.watch_manager.start(self._inotify_worker, _RootScheduler(self, root))
        if self._ownership_version != self._registry.ownership.version:
            self._wakeup.set()

    def on_change(self) -> None:
        self._change_callback()

    def _resolve_roots(self) -> None:
        """Register every real path before the first scan, so that overlaps are known.

        The wait has a timeout, because a root on a stale mount can hang.
        """
        for root in self._registry.roots:
            root.start_resolving()
        self._pool.wait(_RESOLVE_TIMEOUT_SECONDS)

    def _run_once(self) -> float:
        """Submit the tasks that are due, and return the seconds until the next iteration."""
        now = time.monotonic()
        self._start_due_rescans(now)
        self._start_due_scans(now)
        if now >= self._next_status_time:
            self._update_status(now)
        self._pool.adjust_concurrency()
        with self._lock:
            self._next_wakeup_time = min(
                self._next_scan_time,
                self._next_status_time,
                now + TICK_SECONDS if self._pool.has_backlog else math.inf,
                *(rescan.due_time for rescan in self._pending_rescans.values()),
            )
        return max(self._next_wakeup_time - time.monotonic(), 0)

    def _start_due_rescans(self, now: float) -> None:
        with self._lock:
            due_rescans = [
                (node, root)
                for node, (due_time, root) in self._pending_rescans.items()
                if due_time <= now
            ]
            for node, _ in due_rescans:
                del self._pending_rescans[node]
            self._next_wakeup_time = math.inf  # A request during this iteration causes another.
        for node, root in due_rescans:
            if not root.start_rescan(node):
                self.request_scan(root)

    def _start_due_scans(self, now: float) -> None:
        roots, ownership_version = self._registry.roots, self._registry.ownership.version
        if self._ownership_version != ownership_version:  # A run may have moved to another root.
            self._ownership_version = ownership_version
            for root in roots:
                self.request_scan(root)
        if now < self._next_scan_time and len(roots) == self._root_count:
            return
        with self._lock:
            self._root_count, self._next_scan_time = len(roots), math.inf
            requested_roots, self._requested_roots = self._requested_roots, set()
        next_scan_time = math.inf
        for root in roots:
            due_time = self._compute_due_time(root, root in requested_roots)
            if due_time <= now:
                root.start_scan()
                due_time = now + self._poll_interval
            elif root in requested_roots:
                with self._lock:
                    self._requested_roots.add(root)
                due_time = min(due_time, now + _REQUESTED_SCAN_POLL_SECONDS)
            next_scan_time = min(next_scan_time, due_time)
        with self._lock:
            self._next_scan_time = min(self._next_scan_time, next_scan_time)

    def _compute_due_time(self, root: Root, is_requested: bool) -> float:
        """Return the monotonic time at which the next scan of `root` can start."""
        scan = root.latest_scan
        if scan is None:
            return 0
        interval = 0 if is_requested else self._poll_interval
        if scan.end_time is None:
            stall_timeout = min(_STALLED_SCAN_SECONDS, 5 * self._poll_interval)
            return max(scan.start_time + interval, scan.last_progress_time + stall_timeout)
        # Scans that take longer than the interval must not keep the file system constantly busy.
        idle_seconds = min(scan.end_time - scan.start_time, interval / 2)
        return max(scan.start_time + interval, scan.end_time + idle_seconds)

    def _update_status(self, now: float) -> None:
        """Log readiness and hung tasks, which no single task can observe."""
        registry, hung_tasks = self._registry, self._pool.get_hung_tasks()
        for root in registry.roots:
            root.update_load_state(hung_tasks)
        if not self._is_ready:
            snapshots = (root.get_snapshot(hung_tasks) for root in registry.roots)
            self._is_ready = all(snapshot.is_loaded or snapshot.is_hung for snapshot in snapshots)
            if self._is_ready:
                logger.info("ready; runs found: %d", len(registry.get_snapshot().runs))
                self.on_change()
        if hung_tasks or self._hung_paths:
            hung_paths = registry.get_snapshot().hung_paths
            for path, message in hung_paths - self._hung_paths:
                logger.warning("%s: %s", path, message)
            self._hung_paths = hung_paths
        self._evict_log_event_times(now)
        interval = self._pool.hung_timeout / 2 if self._is_ready else _READINESS_POLL_SECONDS
        self._next_status_time = now + interval

    def _evict_log_event_times(self, now: float) -> None:
        with self._lock:
            self._log_event_times = {
                node: event_time
                for node, event_time in self._log_event_times.items()
                if now - event_time < _LOG_IDLE_SECONDS
            }


@dataclass(frozen=True)
class _RootScheduler:
    """Implements `RescanScheduler` for one root."""

    scheduler: Scheduler
    root: Root

    def schedule_rescan(self, node: DirectoryNode, delay_seconds: float) -> None:
        self.scheduler.schedule_rescan(self.root, node, time.monotonic() + delay_seconds)

    def schedule_log_rescan(self, node: DirectoryNode) -> None:
        self.scheduler.schedule_log_rescan(self.root, node)

    def request_scan(self) -> None:
        self.scheduler.request_scan(self.root)
