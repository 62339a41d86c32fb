"""Run the daemon's threads in the test's own process, where faults can be injected."""

import threading
from itertools import count

from tests.support.daemon import wait_until
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scanner import MetricSamples
from watcher.config import ScanOptions
from watcher.metrics.exposition import MetricsRenderer
from watcher.scheduling.registry import RunRegistry
from watcher.scheduling.scheduler import Scheduler
from watcher.storage.local import LocalStorage

NO_POLLING = 9999  # A poll interval, in seconds, that no test outlasts.


class SchedulerHarness:
    """A running `Scheduler` for `path`, which stops when `stack` exits."""

    def __init__(self, stack, path, poll_interval=0.05, storage=None, **options):
        self.registry = RunRegistry([path], ScanOptions(**options), storage or LocalStorage())
        self.watch_manager = self.registry.roots[0].watch_manager
        self.scheduler = Scheduler(
            self.registry, poll_interval, use_events=True, on_change=lambda: None
        )
        self.scheduler.start()
        stack.callback(self.scheduler.join, 30)
        stack.callback(self.scheduler.stop)

    def get_metrics(self):
        return MetricSamples(MetricsRenderer().render(self.registry.get_snapshot(), {})[0].decode())

    def wait_for_metric(self, name, expected, **labels):
        wait_until(lambda: self.get_metrics()(name, **labels) == expected)

    def wait_for_event_update(self, output_directory):
        """Write checkpoints until an inotify event reports one before the periodic scan does."""
        row_counts = count(4)

        def write_and_count_event_updates():
            rows = make_healthy_rows(next(row_counts))
            write_checkpoint(output_directory, rows)
            self.wait_for_metric("trainer_global_step", rows[-1]["step"])
            return self.get_metrics()("watcher_updates_total", cue="event")

        wait_until(write_and_count_event_updates)


class BlockingStorage(LocalStorage):
    """Simulates a stale mount: `method_name` blocks on paths with "/stale" until `unblock` is set.

    The blocked calls resume when `stack` exits, at the latest.
    """

    def __init__(self, stack, method_name="open_file"):
        self.unblock = threading.Event()
        self.blocked_paths = []
        stack.callback(self.unblock.set)
        original_method = getattr(self, method_name)

        def block_and_call(path, **options):
            if "/stale" in path:
                self.blocked_paths.append(path)
                self.unblock.wait()
            return original_method(path, **options)

        setattr(self, method_name, block_and_call)
