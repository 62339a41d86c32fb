"""Scan synchronously, with a clock that the test controls."""

import time
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from watcher.config import ScanOptions
from watcher.metrics.exposition import MetricsRenderer
from watcher.runs.tracker import OutputDirectoryTracker
from watcher.scheduling.registry import RunRegistry
from watcher.storage.local import LocalStorage


class ScanHarness:
    """A `RunRegistry` whose clock returns `now`. `options` are fields of `ScanOptions`.

    Each scanning method first adds its `advance_seconds` to `now`.
    """

    def __init__(self, *paths, now=None, storage=None, **options):
        self.now = now or time.time()
        scan_options = ScanOptions(clock=lambda: self.now, **options)
        self.registry = RunRegistry(paths, scan_options, storage or LocalStorage())
        self._renderer = MetricsRenderer()

    def scan(self, advance_seconds=0):
        """Scan every root, and return the snapshot."""
        self.now += advance_seconds
        self.registry.scan_roots()
        return self.registry.get_snapshot()

    def scan_with_concurrent_change(self, apply_change):
        """Scan one run, calling `apply_change()` between listing its files and reading them."""
        original_read = OutputDirectoryTracker.read

        def read_after_change(*arguments):
            apply_change()
            original_read(*arguments)

        with mock.patch.object(OutputDirectoryTracker, "read", read_after_change):
            return self.scan()

    def scan_run(self, advance_seconds=0):
        """Scan, and return the only run."""
        (run,) = self.scan(advance_seconds).runs
        return run

    def scan_run_names(self, advance_seconds=0):
        return sorted(run.name for run in self.scan(advance_seconds).runs)

    def scrape_text(self, advance_seconds=0):
        return self._renderer.render(self.scan(advance_seconds), {})[0].decode()

    def scrape_metrics(self, advance_seconds=0):
        return MetricSamples(self.scrape_text(advance_seconds))


class MetricSamples:
    """The parsed samples of a scrape in Prometheus' text format."""

    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def get_samples(self, name, **labels):
        """Return the samples of the metric `name` that have all of `labels`."""
        return [
            sample
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        """Return the value of the only matching sample, or None if there is none."""
        samples = self.get_samples(name, **labels)
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None
