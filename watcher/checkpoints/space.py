"""Measure whether the next checkpoints fit beside the retained copies."""

import math
from pathlib import Path

from watcher.checkpoints.inventory import estimate_other_runs_bytes
from watcher.storage.base import Storage

SPACE_CHECK_SECONDS = 5

_MARGIN_FACTOR = 1.25  # Logs, and the state file, grow between two checkpoints.


class SpaceMonitor:
    """The free space of the file system of the run at `run_path`.

    Attributes:
        is_low: Whether one more checkpoint of every active run, with a margin, does not fit.
        is_exhausted: Whether this run's next checkpoint does not fit.
        next_check_time: The Unix time at which `measure` is due.
    """

    def __init__(self, storage: Storage, retention_directory: Path, run_path: str) -> None:
        self._storage = storage
        self._retention_directory = retention_directory
        self._run_path = run_path
        self.reset()

    def reset(self) -> None:
        self.is_low = self.is_exhausted = False
        self.next_check_time = math.inf

    def measure(self, next_checkpoint_bytes: int, now: float) -> None:
        """Set `is_low` and `is_exhausted`. `next_checkpoint_bytes` is 0 if the run has ended."""
        if (free_bytes := self._storage.get_free_bytes(self._run_path)) is not None:
            other_bytes = estimate_other_runs_bytes(self._retention_directory, self._run_path, now)
            self.is_low = free_bytes < int((next_checkpoint_bytes + other_bytes) * _MARGIN_FACTOR)
            self.is_exhausted = free_bytes < next_checkpoint_bytes

    def schedule_check(self, now: float) -> None:
        self.next_check_time = min(self.next_check_time, now + SPACE_CHECK_SECONDS)

    def has_free_bytes(self, required_bytes: int) -> bool:
        """Return whether `required_bytes` fit now, or the free space is unknown."""
        free_bytes = self._storage.get_free_bytes(self._run_path)
        return free_bytes is None or free_bytes >= required_bytes
