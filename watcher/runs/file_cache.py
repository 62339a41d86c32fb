"""Read the files of one output directory, parsing each file version once."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from watcher.detection import Hyperparameters
from watcher.discovery.directory import DirectoryInfo, ScanResult
from watcher.discovery.naming import TRAINING_ARGS_FILE_NAME, parse_checkpoint_step
from watcher.errors import ErrorReason, ReadError
from watcher.history.history import History, StateMetadata
from watcher.sources.base import Segment, Source
from watcher.sources.registry import create_log_source
from watcher.sources.trainer_state import (
    TrainerState,
    TrainerStateSource,
    read_global_step,
    read_state_tail,
)
from watcher.storage.base import FileVersion, Storage
lazy from watcher.sources.training_args import read_training_args


class ScanCounters:
    """Thread-safe counters, keyed by a name and an optional kind."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str]] = Counter()

    def increment(self, name: str, kind: str = "", count: int = 1) -> None:
        with self._lock:
            self._counts[name, kind] += count

    def get_totals(self) -> Counter[tuple[str, str]]:
        """Return a copy of all counts."""
        with self._lock:
            return self._counts.copy()


class _CachedLog(NamedTuple):
    source: Source  # Stores the offset from which the next read continues.
    file: FileVersion
    segments: Sequence[Segment]


class FileCache:
    """Parsed state files and logs. A read error is recorded in `errors` instead of being raised."""

    def __init__(self, storage: Storage, counters: ScanCounters) -> None:
        self.errors: dict[FileVersion, ReadError] = {}
        # The files that had a transient error in the previous update.
        self.retry_files: set[FileVersion] = set()
        self._storage = storage
        self._counters = counters
        self._state_source = TrainerStateSource(storage)
        # A state stays cached only while a run references it.
        self._states = WeakValueDictionary[FileVersion, TrainerState]()
        # The versions that had already been superseded when they were read.
        self._outdated_files: set[FileVersion] = set()
        self._state_tails: dict[FileVersion, tuple[StateMetadata, History] | None] = {}
        self._global_steps: dict[FileVersion, int] = {}
        self._logs_by_path: dict[str, _CachedLog] = {}
        self._directories: Sequence[DirectoryInfo] = ()
        self._named_steps: dict[FileVersion | None, int | None] | None = None  # Built on demand.

    def begin_update(self, scan_result: ScanResult) -> None:
        """Evict the file versions that are not in `scan_result`, and clear transient errors."""
        files = scan_result.files
        self._directories, self._named_steps = scan_result.directories, None
        self.retry_files = {file for file, error in self.errors.items() if error.is_transient}
        self.errors = {
            file: error
            for file, error in self.errors.items()
            if file in files and not error.is_transient
        }
        self._outdated_files &= files
        self._state_tails = {
            file: tail for file, tail in self._state_tails.items() if file in files and tail
        }
        self._global_steps = {
            file: step for file, step in self._global_steps.items() if file in files
        }
        if self._logs_by_path:
            paths = {file.path for file in files}
            self._logs_by_path = {
                path: log for path, log in self._logs_by_path.items() if path in paths
            }

    def get_state(self, file: FileVersion) -> TrainerState | None:
        """Return the parsed state file, or None if it is unreadable."""
        state = self._states.get(file)
        if state is None and file not in self.errors:
            for segment in self._read_segments(self._state_source, file):
                assert isinstance(segment, TrainerState)
                state = self._states[file] = segment
                if not self._storage.is_current(file):
                    self._outdated_files.add(file)
        return state

    def is_partially_written(self, file: FileVersion | None) -> bool:
        """Return whether the job may still have been writing this version of a state file."""
        if file in self._outdated_files:
            return True
        error = self.errors.get(file) if file else None
        return error is not None and error.reason is ErrorReason.INCOMPLETE

    def set_base_state(self, state: TrainerState) -> None:
        """Parse the next state file incrementally if it has the rows of `state` as a prefix."""
        self._state_source.base_state = state

    def get_global_step(self, file: FileVersion) -> int | None:
        """Return the `global_step` of a state file, or its named step if it is unreadable."""
        if file in self.errors:
            return self.get_named_step(file)
        if file not in self._global_steps:
            try:
                self._global_steps[file] = read_global_step(self._storage, file)
            except ReadError:
                return self.get_named_step(file)
        return self._global_steps[file]

    def get_named_step(self, file: FileVersion) -> int | None:
        """Return the N of the `checkpoint-N` directory that contains a state file, if any."""
        # The name can be that of a symbolic link, which does not appear in the file's real path.
        if self._named_steps is None:
            self._named_steps = {
                directory.state_file: directory.step for directory in self._directories
            }
        if file in self._named_steps:
            return self._named_steps[file]
        return parse_checkpoint_step(os.path.basename(os.path.dirname(file.path)))

    def cache_global_steps(self, steps_and_files: Iterable[tuple[int, FileVersion]]) -> None:
        """Record the `global_step` of state files without opening them."""
        self._global_steps.update((file, step) for step, file in steps_and_files)

    def get_state_tail(self, file: FileVersion) -> tuple[StateMetadata, History] | None:
        """Return a state file's metadata and last rows, which suffice to identify its attempt."""
        if file not in self._state_tails:
            try:
                tail = None if file in self.errors else read_state_tail(self._storage, file)
            except ReadError:
                tail = None
            self._state_tails[file] = tail
        return self._state_tails[file]

    def get_log_segments(self, file: FileVersion) -> Sequence[Segment]:
        """Return one segment for each attempt in a live log, oldest first."""
        cached = self._logs_by_path.get(file.path)
        if cached is None or cached.file != file or file in self.retry_files:
            self.retry_files.discard(file)
            if cached is None:
                source = create_log_source(self._storage, os.path.basename(file.path))
            else:
                source = cached.source
            cached = _CachedLog(source, file, self._read_segments(source, file))
            self._logs_by_path[file.path] = cached
        return cached.segments

    def _read_segments(self, source: Source, file: FileVersion) -> Sequence[Segment]:
        segments, parsed_row_count, error = source.read(file)
        self._counters.increment("rows", count=parsed_row_count)
        if error:
            self.errors[file] = error
            self._counters.increment("read_errors", error.reason)
        return segments


class HyperparameterCache:
    """The hyperparameters of one run, from a live log or else from `training_args.bin`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._source_directory: DirectoryInfo | None = None
        self._training_args: Hyperparameters = {}

    def get_hyperparameters(
        self, state: Segment | None, logs: Sequence[Segment], directories: Sequence[DirectoryInfo]
    ) -> Hyperparameters:
        """Return the hyperparameters of the attempt that wrote `state` and `logs`.

        `directories` are those of the run that contain a `training_args.bin`.
        """
        for log in logs:
            if log.job_metadata.hyperparameters:
                return log.job_metadata.hyperparameters
        # Without a state file, any `training_args.bin` belongs to an earlier attempt.
        if state is None or not directories:
            return {}
        # Prefer the directory of the current state file, then the most recently modified one.
        directory = max(
            directories, key=lambda directory: (directory.state_file == state.file, directory.mtime)
        )
        if directory != self._source_directory:
            self._source_directory = directory
            path = os.path.join(directory.path, TRAINING_ARGS_FILE_NAME)
            self._training_args = read_training_args(self._storage, path)
        return self._training_args
