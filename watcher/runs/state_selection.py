"""Select the current state among a run's state files, and detect concurrent writers."""

import math
from collections.abc import Callable, Sequence
from itertools import filterfalse

from watcher.history.diff import classify_change
from watcher.runs.file_cache import FileCache, ScanCounters
from watcher.runs.prefix_index import PrefixIndex
from watcher.runs.timestamps import COPY_WINDOW_SECONDS, group_by_write_time
from watcher.sources.trainer_state import TrainerState
from watcher.storage.base import FileVersion

type StatePredicate = Callable[[TrainerState], bool]

# How long a deleted state stays current, since its file may only be in the middle of a replacement.
_DELETION_GRACE_SECONDS = 5
# How long a displaced state is remembered, in case its job writes another checkpoint.
_DISPLACED_STATE_TTL_SECONDS = 24 * 3600
# A concurrent writer is considered stopped after this many of its checkpoint intervals.
_WRITER_TIMEOUT_FACTOR = 3


class StateSelector:
    """Selects the latest readable state file as the current state.

    The exception is a file that is a prefix of another one written at about the same time, because
    a copy assigns mtimes in any order.

    Comparisons are cached until a file changes, so an update reads one file regardless of the
    number of checkpoints.
    """

    def __init__(self, file_cache: FileCache, counters: ScanCounters) -> None:
        self.next_check_time = math.inf
        self._file_cache = file_cache
        self._counters = counters
        self._writer_detector = ConcurrentWriterDetector()
        self._current_state: TrainerState | None = None
        self._files: Sequence[FileVersion] = ()
        self._successors: dict[FileVersion, FileVersion] = {}  # Each key is a prefix of its value.

    @property
    def has_concurrent_writers(self) -> bool:
        """Whether two jobs are writing checkpoints alternately."""
        return self._writer_detector.selected_state is not None

    def select_state(
        self,
        files: Sequence[FileVersion],
        *,
        has_critical_finding: bool,
        fails_critical_rule: StatePredicate,
        now: float,
    ) -> TrainerState | None:
        """Return the state that the run should show, or None if no file is readable.

        Args:
            files: The run's state files.
            has_critical_finding: Whether the run's previous snapshot had a critical finding. If so,
                deleting the current state file always rewinds the run.
            fails_critical_rule: Evaluates the rules on a state. Called only to choose between two
                concurrent writers.
            now: The current Unix time.
        """
        if files != self._files or self._file_cache.retry_files:
            self._apply_file_changes(files)
            self._schedule_reselection(has_critical_finding, now)
        if now >= self.next_check_time:
            self.next_check_time = math.inf
            self._set_current_state(self._find_latest_state())
        self._writer_detector.update_selection(self._current_state, fails_critical_rule, now)
        return self._writer_detector.selected_state or self._current_state

    def _apply_file_changes(self, files: Sequence[FileVersion]) -> None:
        file_set = set(files)
        new_files = file_set.difference(self._files) | (self._file_cache.retry_files & file_set)
        self._files = files
        self._successors = {
            file: successor
            for file, successor in self._successors.items()
            if file in file_set and successor in file_set
        }
        if not new_files:
            return
        for file in new_files:
            # `stat` failed, so this file could be the latest. Reading it records the error.
            if not file.inode:
                self._file_cache.get_state(file)
        state = self._find_direct_successor(new_files) or self._find_latest_state()
        # If every new file is unreadable, the last valid state stays current.
        are_all_unreadable = new_files <= self._file_cache.errors.keys()
        if state and (self._current_state is None or not are_all_unreadable):
            self._set_current_state(state)

    def _schedule_reselection(self, has_critical_finding: bool, now: float) -> None:
        """Set `next_check_time` if the current state's file was deleted other than by rotation."""
        state = self._current_state
        if state is None or any(file.path == state.file.path for file in self._files):
            self.next_check_time = math.inf
        # Users delete the bad checkpoints of a run manually, which must clear its finding.
        elif has_critical_finding or not self._was_deleted_by_rotation(state, now):
            self.next_check_time = min(self.next_check_time, now + _DELETION_GRACE_SECONDS)

    def _was_deleted_by_rotation(self, state: TrainerState, now: float) -> bool:
        """Return whether the Trainer itself deleted `state`, which does not rewind the run.

        At the end of training it may keep only the best checkpoint. And if higher steps of an
        earlier attempt fill `save_total_limit`, some versions delete each new checkpoint at once.
        """
        metadata = state.metadata
        steps = {self._file_cache.get_named_step(file) for file in self._files}
        has_ended = metadata.has_ended or metadata.progress == 1
        has_only_best = has_ended and steps - {None} == {metadata.best_step}
        has_higher_step = any(step and step > metadata.global_step for step in steps)
        return (has_only_best or has_higher_step) and now - state.write_time < COPY_WINDOW_SECONDS

    def _find_direct_successor(self, new_files: set[FileVersion]) -> TrainerState | None:
        """Return the state of the only new file, if it is the latest and extends the current one.

        No older file extended the current state, so none can extend this one, and no further
        comparison is needed.
        """
        if self._current_state is None or len(new_files) != 1:
            return None
        (new_file,) = new_files
        if any(file.write_time > new_file.write_time for file in self._files):
            return None
        state = self._file_cache.get_state(new_file)
        return state if state and self._current_state.is_prefix_of(state) else None

    def _find_latest_state(self) -> TrainerState | None:
        """Return the latest readable state that no file of the same write-time group extends."""
        for group in group_by_write_time(self._files, self._get_step_and_size):
            latest = next(filter(None, map(self._file_cache.get_state, group)), None)
            if latest is None:
                continue
            latest_step_and_size = latest.metadata.global_step, latest.file.size
            other_files = (file for file in group if file != latest.file)
            if all(self._get_step_and_size(file) <= latest_step_and_size for file in other_files):
                return latest
            heads = {head.file: head for head in self._find_head_states(group)}
            return next((heads[file] for file in group if file in heads), latest)
        return None

    def _find_head_states(self, files: list[FileVersion]) -> PrefixIndex:
        """Return the states of `files` that no other of them extends.

        Files are read in order of increasing length, so that only the rows that each one adds are
        parsed.
        """
        file_set = set(files)

        def has_successor(file: FileVersion) -> bool:
            return self._successors.get(file) in file_set

        heads = PrefixIndex()
        for file in sorted(filterfalse(has_successor, files), key=self._get_step_and_size):
            if (state := self._file_cache.get_state(file)) is None:
                continue
            for head in heads.find_candidates(state):
                if head.is_prefix_of(state):
                    self._successors[head.file] = file
                    heads.remove_state(head)
                elif state.is_prefix_of(head):
                    self._successors[file] = head.file
            if not has_successor(file):
                heads.add_state(state)
        return heads

    def _get_step_and_size(self, file: FileVersion) -> tuple[int, int]:
        return self._file_cache.get_global_step(file) or 0, file.size

    def _set_current_state(self, state: TrainerState | None) -> None:
        previous, self._current_state = self._current_state, state
        if state is None:
            return
        if previous and state is not previous and (change := classify_change(previous, state)):
            self._counters.increment("changes", change)
        self._file_cache.set_base_state(state)


class ConcurrentWriterDetector:
    """Detects two jobs that write checkpoints alternately to one directory, and selects one.

    The evidence is a history that was displaced by another, and then reappears with more rows.
    """

    def __init__(self) -> None:
        self.selected_state: TrainerState | None = None  # Set only while two jobs are writing.
        self._current_state: TrainerState | None = None
        self._displaced_state: TrainerState | None = None
        self._alternation_count = 0
        # How many seconds the displaced job may be idle. None until it has reappeared.
        self._idle_timeout: float | None = None

    def update_selection(
        self, state: TrainerState | None, fails_critical_rule: StatePredicate, now: float
    ) -> None:
        """Update `selected_state`, given the `state` that is current by write time."""
        previous, self._current_state = self._current_state, state
        if state is None or (previous and state.write_time < previous.write_time):
            self._reset()  # The later files were deleted.
        elif previous and state is not previous:
            if not state.extends(previous):
                self._record_displacement(previous, state)
            if self._displaced_state and self._idle_timeout:
                self._select_writer(state, self._displaced_state, fails_critical_rule)
        if self._displaced_state:
            idle_seconds = now - self._displaced_state.write_time
            if idle_seconds > (self._idle_timeout or _DISPLACED_STATE_TTL_SECONDS):
                self._reset()

    def _record_displacement(self, previous: TrainerState, state: TrainerState) -> None:
        displaced = self._displaced_state
        if displaced and displaced.is_prefix_of(state):
            self._alternation_count += 1
            idle_seconds = state.write_time - displaced.write_time
            if self._alternation_count > 1 or idle_seconds <= COPY_WINDOW_SECONDS:
                self._idle_timeout = max(_WRITER_TIMEOUT_FACTOR * idle_seconds, COPY_WINDOW_SECONDS)
        else:
            self._reset()
        self._displaced_state = previous

    def _select_writer(
        self, current: TrainerState, displaced: TrainerState, fails_critical_rule: StatePredicate
    ) -> None:
        """Select the job that started later, unless only the other has a critical finding."""
        is_earlier_current = self._alternation_count % 2 == 1
        later, earlier = (displaced, current) if is_earlier_current else (current, displaced)
        if fails_critical_rule(later):
            self.selected_state = later
        # A single alternation may be a user who resumed the earlier attempt.
        elif self._alternation_count > 1:
            self.selected_state = earlier if fails_critical_rule(earlier) else later

    def _reset(self) -> None:
        self.selected_state = None
        self._displaced_state = None
        self._alternation_count = 0
        self._idle_timeout = None
