"""All roots together: the entry point of every command that reads runs."""

import threading
import time
from collections.abc import Iterable
from os import PathLike, fspath

from watcher.config import ScanOptions
from watcher.discovery.symlinks import PathOwnership
from watcher.errors import ScanError
from watcher.runs.models import RunSnapshot, Snapshot
from watcher.runs.siblings import reclassify_data_switches
from watcher.scheduling.batch import ProgressWrapper, read_batch
from watcher.scheduling.read_task import ReadTask
from watcher.scheduling.root import Root, ScanExecutor
from watcher.storage.base import Storage
from watcher.storage.local import LocalStorage
from watcher.storage.permissions import User

_DEFAULT_STORAGE = LocalStorage()
_PARTIAL_WRITE_RETRY_SECONDS = 0.5


class RunRegistry:
    """The runs below a set of roots.

    Either a `Scheduler` scans the roots continuously, or the caller uses `read_once`. Both run the
    same tasks on `executor`. Any thread may call `add_root` and `get_snapshot`, which scan nothing.
    """

    def __init__(
        self,
        paths: Iterable[str | PathLike[str]],
        options: ScanOptions,
        storage: Storage = _DEFAULT_STORAGE,
    ) -> None:
        self.options = options
        self.ownership = PathOwnership()
        self.executor = ScanExecutor(options.read_timeout)
        self.roots: tuple[Root, ...] = ()
        self._storage = storage
        self._root_names: set[str] = set()
        self._lock = threading.Lock()
        for path in paths:
            self.add_root(path)

    def add_root(self, path: str | PathLike[str]) -> None:
        """Watch `path`, unless it is already a root."""
        with self._lock:
            index = len(self.roots)
            root = Root(
                self._storage, fspath(path), index, self.options, self.ownership, self.executor
            )
            if root.name not in self._root_names:
                self._root_names.add(root.name)
                self.roots += (root,)
        self.executor.notify_root_added()

    def start_scans(self) -> None:
        """Submit a scan of every root, without waiting for it."""
        for root in self.roots:
            root.start_scan()

    def scan_roots(self, track_progress: ProgressWrapper = iter, allow_fork: bool = False) -> None:
        """Scan every root and read what changed. Return when all tasks are done or hung.

        Args:
            track_progress: Wraps the iteration over the reads, as a progress bar does.
            allow_fork: Allows reading in several processes. This is safe only before the caller
                starts a thread or imports polars.
        """
        pool = self.executor.pool
        try:
            with self.executor.defer_reads() as due_tasks:
                # If roots or links overlap, another pass assigns each run to the nearest one.
                ownership_version = None
                while ownership_version != self.ownership.version:
                    ownership_version = self.ownership.version
                    self.start_scans()
                    pool.wait()
            pool.stop_idle_workers()
            read_tasks = [task for task in self._get_read_tasks() if task in due_tasks]
            # The thread of a hung scan could resume, and hold a lock at the time of the fork.
            read_batch(self.executor, read_tasks, track_progress, allow_fork and pool.is_idle)
        except BaseException:
            pool.cancel_pending_tasks()
            raise
        finally:
            pool.stop_idle_workers()

    def read_once(
        self, track_progress: ProgressWrapper = iter, allow_fork: bool = False
    ) -> Snapshot:
        """Call `scan_roots` and return a final snapshot.

        A partially written file is read once more after a delay, and then reported as an error.
        """
        self.scan_roots(track_progress, allow_fork)
        if any(task.tracker.result.partial_writes for task in self._get_read_tasks()):
            time.sleep(_PARTIAL_WRITE_RETRY_SECONDS)
            self.scan_roots()
        return self.get_snapshot(is_final=True)

    def get_snapshot(self, is_final: bool = False, *, user: User | None = None) -> Snapshot:
        """Return the current results. With `is_final`, partially written files are errors.

        With `user`, the snapshot contains only what that user could read from the file system.
        """
        hung_tasks = self.executor.pool.get_hung_tasks()
        roots = [root for root in self.roots if user is None or root.is_visible_to(user)]
        # Listed first, so that a run that appears in between cannot count as denied.
        denied_tasks = set(self._get_read_tasks()) if user else set()
        # The roots are captured before the runs. Otherwise a root could finish loading in between,
        # and the snapshot would be ready while it lacks some runs.
        root_snapshots = tuple(root.get_snapshot(hung_tasks) for root in roots)
        runs: list[RunSnapshot] = []
        errors: list[ScanError] = []
        free_bytes_by_run = {}
        for root in roots:
            errors += root.get_errors(hung_tasks, user)
            for task in root.get_read_tasks(user):
                denied_tasks.discard(task)
                result = task.tracker.result
                runs += result.runs
                errors += result.errors + result.partial_writes if is_final else result.errors
                if (free_bytes := task.free_bytes) is not None:
                    free_bytes_by_run.update(dict.fromkeys(result.runs, free_bytes))
        # While a directory moves from one group to another, both can contain its run.
        unique_runs = {(run.root, run.name): run for run in runs}
        final_runs = reclassify_data_switches(unique_runs.values())
        return Snapshot(
            timestamp=self.options.clock(),
            roots=root_snapshots,
            runs=final_runs,
            errors=tuple(errors),
            free_bytes={
                final_run: free_bytes_by_run[run]
                for run, final_run in zip(unique_runs.values(), final_runs, strict=True)
                if run in free_bytes_by_run
            },
            shard_count=self.options.shard.shard_count,
            config=self.options.config,
            denied_run_count=self._count_runs(denied_tasks),
        )

    def _count_runs(self, tasks: set[ReadTask]) -> int:
        """Count the runs of those `tasks` that still exist. An unreadable run counts too."""
        if not tasks:
            return 0
        results = (task.tracker.result for task in tasks.intersection(self._get_read_tasks()))
        return sum(len(result.runs) or bool(result.errors) for result in results)

    def _get_read_tasks(self) -> list[ReadTask]:
        return [task for root in self.roots for task in root.get_read_tasks()]
