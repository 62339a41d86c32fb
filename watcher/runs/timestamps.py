"""Interpret write times: the step rate, clock skew, and whether files were copied.

A copy gives files new mtimes, in any order and faster than training could. All code that
distinguishes a copy from a live job is in this module.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, Self
lazy from statistics import median

import numpy as np

from watcher.checkpoints.models import CheckpointRef
from watcher.history.diff import diff_histories
from watcher.history.series import StepTimestamp, StepTimestamps
from watcher.runs.models import RunSnapshot
from watcher.runs.row_times import LogSpanTracker, RowTimes
from watcher.sources.base import Segment
from watcher.sources.trainer_state import TrainerState
from watcher.storage.base import FileVersion

# Files written within this many seconds of each other may come from one copy, so their times do
# not determine which is the later attempt.
COPY_WINDOW_SECONDS = 960
# The longest wait for a copy in progress, which looks like a run with fewer checkpoints.
MAX_COPY_WAIT_SECONDS = 5
_COPY_IDLE_SECONDS = 0.9  # A copy is complete once nothing has been written for this long.
_COPY_TAIL_SECONDS = 2  # A run's other files may be copied this long after its checkpoints.
_MIN_WRITE_INTERVAL_SECONDS = 0.2  # Files written closer together were certainly copied.
_MAX_COPY_INTERVAL_SECONDS = 500  # Files written closer together may have been copied.
_MIN_TRAINING_TO_COPY_TIME_RATIO = 10
_MAX_STEPS_PER_SECOND = 1000  # The Trainer's loop is slower than this for any model.
# Two checkpoints can appear together at a job's last step, or through a synchronization tool.
_MIN_COPIED_CHECKPOINT_COUNT = 3
# A file that is this much newer than its last row was copied. Clock skew and idle time are smaller.
_COPIED_ROW_AGE_SECONDS = 7 * 24 * 3600
_MIN_UNIX_TIMESTAMP = 1e9  # A smaller timestamp is relative to the job's start.

_RATE_TIMESTAMP_COUNT = 16  # The step rate is that of the latest writes.
# If an observed write has an mtime that lags the local clock by an amount in this range, the file
# server's clock is assumed to be behind. A smaller lag is the delay until the next scan, and a
# larger one is an old file that was copied with its mtime preserved.
_MIN_SKEW_SECONDS = 30
_MAX_SKEW_SECONDS = 3 * 3600


class StepRate(NamedTuple):
    """How fast a run trains, and how many steps pass between its writes."""

    seconds_per_step: float
    steps_per_write: int

    @classmethod
    def from_timestamps(
        cls, timestamps: Sequence[StepTimestamp], min_steps_per_write: int = 0
    ) -> Self | None:
        """Return the rate, or None if the step never increases in `timestamps`.

        The median is used because deleted checkpoints and time in a job queue are outliers.
        """
        intervals = [
            (end_time - start_time, end_step - start_step)
            for (start_time, start_step), (end_time, end_step) in pairwise(timestamps)
            if end_step > start_step
        ]
        if not intervals:
            return None
        seconds_per_step = median([seconds / step_count for seconds, step_count in intervals])
        _, last_step_count = intervals[-1]
        return cls(seconds_per_step, max(last_step_count, min_steps_per_write))

    @classmethod
    def from_log_timestamps(cls, timestamps: Sequence[StepTimestamp]) -> Self | None:
        """Return the rate of a live log, or None if it has fewer than two intervals.

        An evaluation can directly follow a row, so the largest interval is used as the usual one.
        """
        step_counts = [
            end_step - start_step
            for (_, start_step), (_, end_step) in pairwise(timestamps)
            if end_step > start_step
        ]
        return cls.from_timestamps(timestamps, max(step_counts)) if len(step_counts) > 1 else None


class WriteTimeTracker:
    """Tracks what a run's current files do not show: deleted checkpoints' times, and clock skew.

    `is_new` means that the run's first file appeared while it was being watched. Methods take the
    `state` and `logs` of the attempt that the run shows.
    """

    def __init__(self, is_new: bool) -> None:
        self._is_new = is_new
        self._state: TrainerState | None = None
        self._checkpoint_writes: list[StepTimestamp] = []
        self._row_timestamps = StepTimestamps()
        self._span_tracker = LogSpanTracker()
        self._checkpoint_cache_key: object = None
        self._checkpoint_rate: StepRate | None = None
        self._checkpoint_timestamps = StepTimestamps()
        self._log_writes: list[StepTimestamp] = []
        self._server_write_time: float | None = None  # The latest, by the file server's clock.
        self._observed_time: float | None = None  # When that write was observed, if it was.
        self._skew_seconds = 0.0

    def update_row_times(
        self,
        state: TrainerState | None,
        logs_by_attempt: Sequence[Sequence[Segment]],
        checkpoints: Sequence[CheckpointRef],
    ) -> RowTimes:
        """Return the times of the rows. `state` and the logs may be those of resumed attempts."""
        spans = self._span_tracker.update_spans(logs_by_attempt)
        if state is None:
            return RowTimes(spans=spans)
        self._update_checkpoint_times(state, checkpoints)
        return RowTimes(self._row_timestamps, spans)

    def update_step_rate(
        self,
        state: TrainerState | None,
        logs: Sequence[Segment],
        checkpoints: Sequence[CheckpointRef],
    ) -> tuple[StepRate | None, StepTimestamps]:
        """Return the step rate and the time of each step, from `logs` or else `checkpoints`."""
        if state:
            self._update_checkpoint_times(state, checkpoints)
        checkpoint_timestamps = self._checkpoint_timestamps if state else StepTimestamps()
        if not logs:
            return self._checkpoint_rate, checkpoint_timestamps
        log = max(logs, key=lambda log: log.metadata.global_step)
        samples: Sequence[StepTimestamp] = log.step_timestamps.recent_samples
        if not samples:  # The log has no timestamps, so use the times at which it grew.
            latest = StepTimestamp(log.write_time, log.metadata.global_step)
            recent_writes = self._log_writes[1 - _RATE_TIMESTAMP_COUNT :]
            samples = self._log_writes = select_increasing_timestamps(latest, recent_writes)
        return (
            StepRate.from_log_timestamps(samples) or self._checkpoint_rate,
            log.step_timestamps if len(log.step_timestamps) else checkpoint_timestamps,
        )

    def update_last_write_time(
        self,
        state: Segment | None,
        logs: Sequence[Segment],
        state_files: Sequence[FileVersion],
        stall_timeout: float,
        now: float,
    ) -> float:
        """Return the time of the attempt's last write, by the local clock.

        Each of `state_files` is evidence that the job is alive, even if it is truncated or is not
        the current state.
        """
        training_segments = [log for log in logs if log.resume_step is not None]
        if state:
            training_segments.append(state)
        server_time = max(segment.write_time for segment in training_segments)
        # A write after a long idle period is a new attempt's, and must not revive the old attempt.
        max_idle_seconds = max(stall_timeout, COPY_WINDOW_SECONDS)
        write_times = [file.write_time for file in state_files] + [log.write_time for log in logs]
        for write_time in sorted(write_times):
            if server_time < write_time <= server_time + max_idle_seconds:
                server_time = write_time
        if server_time != self._server_write_time:
            is_copy = any(_has_preserved_mtime(segment.file) for segment in training_segments)
            self._update_skew(server_time, self._is_new and not is_copy, now)
        # A heartbeat has the job's own time, which is valid even if the file server's is behind.
        heartbeat_times = [
            log.job_write_time or 0 for log in logs if log.job_metadata.heartbeat_interval
        ]
        past_heartbeat_times = (time for time in heartbeat_times if time <= now)
        return max([server_time + self._skew_seconds, *past_heartbeat_times])

    def _update_skew(self, server_time: float, is_first_write_observed: bool, now: float) -> None:
        previous_time = self._server_write_time
        if previous_time is None:
            is_observed = is_first_write_observed
        else:
            is_observed = server_time > previous_time
            # A live job's mtimes advance no faster than the local clock. Faster ones are a copy's.
            if is_observed and self._observed_time is not None:
                elapsed_seconds = now - self._observed_time
                is_observed = server_time - previous_time <= elapsed_seconds + 2 * _MIN_SKEW_SECONDS
        skew_seconds = now - server_time
        is_server_behind = is_observed and _MIN_SKEW_SECONDS < skew_seconds < _MAX_SKEW_SECONDS
        self._skew_seconds = skew_seconds if skew_seconds < 0 or is_server_behind else 0
        self._observed_time = None if previous_time is None else now
        self._server_write_time = server_time

    def _update_checkpoint_times(
        self, state: TrainerState, checkpoints: Sequence[CheckpointRef]
    ) -> None:
        cache_key = state.identity, checkpoints
        if cache_key == self._checkpoint_cache_key:
            return
        self._checkpoint_cache_key = cache_key
        writes = self._merge_checkpoint_writes(state, _get_checkpoint_timestamps(checkpoints))
        self._state, self._checkpoint_writes = state, writes
        self._row_timestamps = _convert_to_arrays(_drop_too_fast_timestamps(writes))
        latest = StepTimestamp(state.write_time, state.metadata.global_step)
        training_writes = drop_copied_timestamps(select_increasing_timestamps(latest, writes))
        self._checkpoint_timestamps = _convert_to_arrays(training_writes)
        recent_writes = training_writes[-_RATE_TIMESTAMP_COUNT:]
        # `save_steps` keeps its default of 500 in a run that saves by epoch, so it applies only if
        # some checkpoint is at a multiple of it.
        save_steps = state.metadata.save_steps or 0
        uses_save_steps = save_steps > 0 and any(
            step % save_steps == 0 for _, step in recent_writes
        )
        self._checkpoint_rate = StepRate.from_timestamps(
            recent_writes, save_steps if uses_save_steps else 0
        )

    def _merge_checkpoint_writes(
        self, state: TrainerState, existing: list[StepTimestamp]
    ) -> list[StepTimestamp]:
        """Return the first write of each step up to `state`, including deleted checkpoints."""
        previous, known = self._state, self._checkpoint_writes
        if previous and not state.extends(previous):
            common_step = diff_histories(previous.history, state.history).last_common_step or 0
            existing_steps = {step for _, step in existing}
            known = [
                write
                for write in known
                if write.step <= common_step and write.step not in existing_steps
            ]
        # A step can be saved again, in its checkpoint or in the output directory.
        times_by_step = {step: seconds for seconds, step in (*existing, *known)}
        last_step = state.metadata.global_step
        latest = StepTimestamp(
            min(state.write_time, times_by_step.get(last_step, math.inf)), last_step
        )
        writes = (StepTimestamp(seconds, step) for step, seconds in times_by_step.items())
        return select_increasing_timestamps(latest, writes, min_interval_seconds=0)


def select_increasing_timestamps(
    latest: StepTimestamp,
    candidates: Iterable[StepTimestamp],
    min_interval_seconds: float = _MIN_WRITE_INTERVAL_SECONDS,
) -> list[StepTimestamp]:
    """Return the `candidates` that increase in both time and step, followed by `latest`."""
    selected = [latest]
    for candidate in sorted(candidates, reverse=True):
        successor = selected[-1]
        is_earlier = candidate.seconds <= successor.seconds - min_interval_seconds
        if is_earlier and candidate.step < successor.step:
            selected.append(candidate)
    return selected[::-1]


def _drop_too_fast_timestamps(timestamps: list[StepTimestamp]) -> list[StepTimestamp]:
    """Drop the leading `timestamps` that are closer together than training allows: a copy's."""
    for index, (start, end) in enumerate(pairwise(timestamps)):
        if end.seconds - start.seconds >= get_min_training_seconds(end.step - start.step):
            return timestamps[index:]
    return timestamps[-1:]


def _convert_to_arrays(timestamps: Sequence[StepTimestamp]) -> StepTimestamps:
    write_times, steps = zip(*timestamps, strict=True)
    return StepTimestamps(np.array(steps), np.array(write_times, float))


def drop_copied_timestamps(timestamps: list[StepTimestamp]) -> list[StepTimestamp]:
    """Drop the leading `timestamps` if they are close together and a much slower one follows.

    That pattern is a run that was copied and then resumed. A fast job that then waited in a queue
    has the same pattern, and its rate is known again at its next checkpoint.
    """
    max_seconds_per_step = 0.0
    for index, (previous, current) in enumerate(pairwise(timestamps), start=1):
        interval_seconds = current.seconds - previous.seconds
        seconds_per_step = interval_seconds / (current.step - previous.step)
        if index > 1 and seconds_per_step > _MIN_TRAINING_TO_COPY_TIME_RATIO * max_seconds_per_step:
            return timestamps[index:]
        if interval_seconds > _MAX_COPY_INTERVAL_SECONDS:
            break
        max_seconds_per_step = max(max_seconds_per_step, seconds_per_step)
    return timestamps


def group_by_write_time(
    files: Iterable[FileVersion], get_tie_breaker: Callable[[FileVersion], tuple[int, ...]]
) -> Iterator[list[FileVersion]]:
    """Yield `files`, latest first, in groups that could each come from one copy.

    Files with equal times are ordered by descending `get_tie_breaker`, then path. It is called only
    for those files, since it may read them.
    """
    group: list[FileVersion] = []
    latest_first = sorted(files, key=lambda file: file.write_time, reverse=True)
    for write_time, files_at_time in groupby(latest_first, key=lambda file: file.write_time):
        if group and group[-1].write_time - write_time > COPY_WINDOW_SECONDS:
            yield group
            group = []
        tied_files = list(files_at_time)
        if len(tied_files) > 1:
            tied_files.sort(key=lambda file: (get_tie_breaker(file), file.path), reverse=True)
        group += tied_files
    yield group


def is_copied_run(run: RunSnapshot, since: float = 0) -> bool:
    """Return whether `run` was copied here complete. Return False if that cannot be determined.

    The intervals between checkpoints are evidence only if the last write is at or after `since`.
    """
    write_time, timestamps = run.timing.last_write_time, run.step_timestamps
    max_row_time = write_time - _COPIED_ROW_AGE_SECONDS
    if len(timestamps) and _MIN_UNIX_TIMESTAMP < timestamps.seconds[-1] < max_row_time:
        return True
    return write_time >= since and count_copied_checkpoints(run) >= _MIN_COPIED_CHECKPOINT_COUNT


def count_copied_checkpoints(run: RunSnapshot) -> int:
    """Return the number of checkpoints if all of `run` was written faster than training, else 0."""
    timestamps = _get_checkpoint_timestamps(run.checkpoints)
    if len(timestamps) < 2:
        return 0
    steps = sorted({step for _, step in timestamps})
    write_times = sorted(write_time for write_time, _ in timestamps)
    min_seconds = sum(get_min_training_seconds(end - start) for start, end in pairwise(steps))
    # Some file systems store only whole seconds.
    resolution_seconds = 1 if all(write_time.is_integer() for write_time in write_times) else 0
    is_too_fast = write_times[-1] - write_times[0] + resolution_seconds < min_seconds
    has_later_write = run.timing.last_write_time > write_times[-1] + _COPY_TAIL_SECONDS
    return len(steps) if is_too_fast and not has_later_write else 0


def get_min_training_seconds(step_count: int) -> float:
    """Return the shortest time in which a job can write two checkpoints `step_count` apart."""
    return min(step_count / _MAX_STEPS_PER_SECOND, 1)


def estimate_copy_end_time(run: RunSnapshot, first_seen_time: float) -> float:
    """Return the Unix time by which a copy of `run` that may be in progress is complete.

    The result is at most `MAX_COPY_WAIT_SECONDS` after `first_seen_time`, when the run appeared,
    and is 0 if there is no reason to wait.
    """
    write_time = run.timing.last_write_time
    deadline = first_seen_time + MAX_COPY_WAIT_SECONDS
    if write_time + 1 < run.last_change_time < deadline:  # The copy preserves mtimes.
        return min(deadline, run.last_change_time + _COPY_IDLE_SECONDS)
    return min(deadline, write_time + _COPY_IDLE_SECONDS) if run.checkpoints else 0


def _get_checkpoint_timestamps(checkpoints: Iterable[CheckpointRef]) -> list[StepTimestamp]:
    return [
        StepTimestamp(checkpoint.state_file.write_time, checkpoint.step)
        for checkpoint in checkpoints
        if checkpoint.state_file and checkpoint.step
    ]


def _has_preserved_mtime(file: FileVersion) -> bool:
    """Return whether the mtime is a second or more before the ctime, as after `cp -p`."""
    return file.ctime_ns - file.mtime_ns >= 10**9
