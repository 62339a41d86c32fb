"""Measure the `--keep-good` directory as a whole, across the daemons that share it."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from watcher.checkpoints.manifest import iter_manifests
from watcher.sources.trainer_state import STATE_FILE_NAME

logger = logging.getLogger(__name__)

_ACTIVE_SECONDS = 3600  # A run whose manifest changed within this time is expected to save again.
_CACHE_SECONDS = 10
_IDLE_FACTOR = 50  # The pause between two measurements is at least this multiple of their duration.


def estimate_other_runs_bytes(retention_directory: Path, run_path: str, now: float) -> int:
    """Return the space for one more checkpoint of every active run except that at `run_path`."""
    sizes = _read_checkpoint_sizes(retention_directory, now - now % _CACHE_SECONDS)
    return sum(sizes.values()) - sizes.get(run_path, 0)


@lru_cache(maxsize=1)
def _read_checkpoint_sizes(retention_directory: Path, now: float) -> Mapping[str, int]:
    return {
        manifest.run_path: max(manifest.copy_sizes, default=0)
        for _, manifest, mtime in iter_manifests(retention_directory)
        if now - mtime < _ACTIVE_SECONDS
    }


def measure_orphaned_bytes(retention_directory: Path) -> dict[str, int]:
    """Return the size of the copies of each deleted or renamed run, by their directory."""
    return {
        os.path.join(retention_directory, name): sum(manifest.copy_sizes)
        for name, manifest, _ in iter_manifests(retention_directory)
        if _is_run_deleted(manifest.run_path)
    }


def _is_run_deleted(run_path: str) -> bool:
    try:
        with os.scandir(run_path) as entries:
            return not any(
                entry.name.endswith((STATE_FILE_NAME, ".jsonl")) or entry.is_dir()
                for entry in entries
            )
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


class OrphanMonitor:
    """Keeps `orphaned_bytes` current from its own thread, because a scrape must not wait for I/O.

    It stays None without a `retention_directory`.
    """

    def __init__(self, retention_directory: Path | None) -> None:
        self.orphaned_bytes: int | None = None
        self._retention_directory = retention_directory
        self._stop_event = threading.Event()

    @contextmanager
    def run_in_background(self, interval_seconds: float) -> Iterator[None]:
        if directory := self._retention_directory:
            arguments = directory, interval_seconds
            threading.Thread(None, self._measure_forever, "orphans", arguments, daemon=True).start()
        try:
            yield
        finally:
            self._stop_event.set()

    def _measure_forever(self, directory: Path, interval_seconds: float) -> None:
        sizes: dict[str, int] = {}
        timeout = -math.inf
        while not self._stop_event.wait(max(timeout, 0)):
            start_time = time.monotonic()
            previous_sizes, sizes = sizes, measure_orphaned_bytes(directory)
            self.orphaned_bytes = sum(sizes.values())
            for path in sorted(sizes.keys() - previous_sizes.keys()):
                logger.info("%s retains %d bytes of a deleted or renamed run", path, sizes[path])
            timeout = max(interval_seconds, _IDLE_FACTOR * (time.monotonic() - start_time))
