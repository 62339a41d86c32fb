"""Render a scrape, encoding only the runs that changed since the previous one."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder, generate_latest
from prometheus_client.utils import floatToGoString

from watcher.metrics.definitions import (
    FREE_SPACE_METRIC,
    NOTIFICATIONS_METRIC,
    RUN_METRICS,
    SNAPSHOT_METRICS,
    WEB_METRIC,
    DeliveryCounts,
)
from watcher.runs.models import RunSnapshot, Snapshot

type _RunChunks = tuple[bytes, ...]  # The sample lines of one run, for each of `RUN_METRICS`.

_HEADER_LINE_COUNT = 2  # HELP and TYPE.
_UNCACHED_METRICS = [metric for metric in SNAPSHOT_METRICS if metric is not FREE_SPACE_METRIC]


@dataclass(frozen=True)
class _StaticCollector:
    """Adapts collected metrics to the interface that the encoders expect."""

    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class MetricsRenderer:
    """Renders `/metrics`, and is thread-safe.

    Gauges have the same syntax in the text format and in OpenMetrics, so one cache serves both.
    """

    def __init__(self, external_url: str | None = None) -> None:
        self._external_url = external_url
        self._lock = threading.Lock()
        # Scrapers can see different runs, so an entry lasts as long as its `RunSnapshot`.
        self._chunk_cache: WeakKeyDictionary[RunSnapshot, _RunChunks] = WeakKeyDictionary()
        self._free_space_series: WeakKeyDictionary[RunSnapshot, bytes] = WeakKeyDictionary()
        self._headers = [_encode_family(definition.collect([])) for definition in RUN_METRICS]
        self._free_space_header = _encode_family(FREE_SPACE_METRIC.collect([]))
        self._process_collector = ProcessCollector(registry=CollectorRegistry())

    def render(
        self, snapshot: Snapshot, delivery_counts: DeliveryCounts, accept: str = ""
    ) -> tuple[bytes, str]:
        """Return the response body and content type for the Accept header `accept`."""
        with self._lock:
            chunks = self._render_run_families(snapshot.runs) + self._render_free_space(snapshot)
        uncached_metrics = [
            *(definition.collect([snapshot]) for definition in _UNCACHED_METRICS),
            NOTIFICATIONS_METRIC.collect([delivery_counts]),
            WEB_METRIC.collect([self._external_url]),
            *self._process_collector.collect(),
        ]
        encode, content_type = choose_encoder(accept)
        return b"".join([*chunks, encode(_StaticCollector(uncached_metrics))]), content_type

    def _render_run_families(self, runs: tuple[RunSnapshot, ...]) -> list[bytes]:
        cache = self._chunk_cache
        cache |= _encode_runs([run for run in runs if run not in cache])
        chunks_by_family = zip(self._headers, *(cache[run] for run in runs), strict=True)
        return [b"".join(chunks) for chunks in chunks_by_family]

    def _render_free_space(self, snapshot: Snapshot) -> list[bytes]:
        """Cache each line without its value, which changes at every scan for all runs at once."""
        cache, free_bytes = self._free_space_series, snapshot.free_bytes
        if new_runs := {run: 0 for run in free_bytes if run not in cache}:
            family = FREE_SPACE_METRIC.collect([replace(snapshot, free_bytes=new_runs)])
            for run, line in zip(new_runs, _encode_samples(family), strict=True):
                cache[run] = line.rpartition(b" ")[0]
        suffixes = {
            value: f" {floatToGoString(value)}\n".encode()  # type: ignore[no-untyped-call]
            for value in set(free_bytes.values())
        }
        lines = [cache[run] + suffixes[value] for run, value in free_bytes.items()]
        return [self._free_space_header, *lines]


def _encode_family(family: Metric) -> bytes:
    return generate_latest(_StaticCollector([family]))


def _encode_samples(family: Metric) -> list[bytes]:
    """Return one line for each sample of `family`, without its newline."""
    return _encode_family(family).split(b"\n")[_HEADER_LINE_COUNT:-1]


def _encode_runs(runs: list[RunSnapshot]) -> dict[RunSnapshot, _RunChunks]:
    """Encode each metric family with the client library, and split its lines by run."""
    if not runs:
        return {}
    chunks_by_key = {(run.root, run.name): [b""] * len(RUN_METRICS) for run in runs}
    for index, definition in enumerate(RUN_METRICS):
        family = definition.collect(runs)
        if family.samples:
            for sample, line in zip(family.samples, _encode_samples(family), strict=True):
                chunks_by_key[sample.labels["root"], sample.labels["run"]][index] += line + b"\n"
    return {run: tuple(chunks_by_key[run.root, run.name]) for run in runs}
