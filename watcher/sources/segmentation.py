"""Assign the entries of a live log to the attempts that wrote them."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypedDict

from watcher.history import History, LogRow, StateMetadata
from watcher.history.series import StepTimestampRecorder
from watcher.sources.base import (
    AttemptOutcome,
    JobLocation,
    JobMetadata,
    ProcessIdentity,
    Segment,
    SourcePrecedence,
)
from watcher.storage.base import FileVersion

_MAX_PENDING_ROWS = 2000
# Each attempt inherits the earlier rows that it needs, so older attempts are needed only to
# determine which of them wrote a checkpoint.
_MAX_ATTEMPTS = 16
_MAX_GAP_INTERVALS = 5  # In logging intervals: how far one attempt's entries can be apart.
_MAX_CLOCK_SKEW_SECONDS = 900  # How far a job's clock may be behind its file server's.
_MIN_OVERLAP_SECONDS = 0.001


class JobMetadataUpdate(TypedDict, total=False):
    """New values for fields of `JobMetadata`."""

    attempt_id: str | None
    job: JobLocation | None
    hyperparameters: Mapping[str, float | int | bool | str]
    heartbeat_interval: float | None
    idle_seconds: float
    is_in_silent_work: bool
    longest_silent_seconds: float | None
    has_training_ended: bool
    original_inode: int | None
    process: ProcessIdentity | None
    initial_loss: float | None
    initial_loss_sample_count: int | None
    outcome: AttemptOutcome | None
    is_outcome_provisional: bool
    failure_message: str | None


class LogEntry(NamedTuple):
    """One line or record of a live log, with the Trainer's key names."""

    step: int
    row: LogRow | None = None  # Includes `step`.
    seconds: float | None = None  # Unix time, or the time since the attempt started.
    is_training_row: bool = False  # An attempt logs one only at the moment it reaches `step`.
    max_steps: int | None = None
    is_attempt_start: bool = False  # An attempt starts here, from `step`.
    replaces_step_rows: bool = False  # The rows already logged at `step` are discarded.
    replaces_last_row: bool = False  # `row` is the attempt's last row with additional keys.
    attempt_id: str | None = None
    metadata_update: JobMetadataUpdate | None = None


class AttemptAccumulator:
    """The rows, timestamps and metadata from one attempt's entries."""

    def __init__(self, first_entry: LogEntry, predecessor: AttemptAccumulator | None) -> None:
        """Inherit the rows of `predecessor` up to the step from which `first_entry` resumes."""
        # Without an explicit start, the resume step is inferred from the first training row.
        self.has_explicit_start = first_entry.is_attempt_start
        self.resume_step = first_entry.step if first_entry.is_attempt_start else None
        if first_entry.is_training_row:
            self.resume_step = max(first_entry.step - 1, 0)
        self.global_step = self.resume_step or 0  # The highest step of any entry.
        self.last_training_step = self.global_step
        self.logging_interval = 0  # The number of steps between the last two training rows.
        self.own_row_count = 0  # Excludes inherited rows.
        self.max_steps: int | None = predecessor.max_steps if predecessor else None
        self.job_metadata = JobMetadata(first_entry.attempt_id)
        self.first_entry_seconds = self.last_entry_seconds = first_entry.seconds
        # If it kept writing after the latest attempt started: for how many seconds.
        self.overlap_seconds: float | None = None
        self.identity = object()
        self.timestamp_recorder = StepTimestampRecorder()
        self._step_row_count = 0  # The number of its rows at `global_step`.
        self._history = History()
        self._pending_rows: list[LogRow] = []  # Converting rows to columns is cheaper in batches.
        if predecessor:
            step, history = self.global_step, predecessor._history
            self._history = history.head(history.count_rows_through(step))
            self._pending_rows = [row for row in predecessor._pending_rows if row["step"] <= step]
            if step:
                self.job_metadata = replace(
                    self.job_metadata,
                    initial_loss=predecessor.job_metadata.initial_loss,
                    initial_loss_sample_count=predecessor.job_metadata.initial_loss_sample_count,
                )

    def add_entry(self, entry: LogEntry) -> None:
        step, row, seconds = entry[:3]
        if entry.replaces_last_row:
            self._discard_rows(1)
        elif entry.replaces_step_rows and step == self.global_step:
            self._discard_rows(self._step_row_count)
        if entry.is_training_row and step > self.last_training_step:
            self._record_training_step(step)
        if step > self.global_step:
            self.global_step, self._step_row_count = step, 0
        self.max_steps = entry.max_steps or self.max_steps
        if entry.metadata_update:
            self._update_job_metadata(entry.metadata_update)
        if seconds is not None:
            self.last_entry_seconds = seconds
            if row is not None or entry.is_attempt_start:
                self.timestamp_recorder.add_timestamp(step, seconds)
        if row is not None:
            self._pending_rows.append(row)
            self.own_row_count += 1
            self._step_row_count += 1
            if len(self._pending_rows) >= _MAX_PENDING_ROWS:
                self.flush_rows()

    def flush_rows(self) -> History:
        """Convert the pending rows to columns, and return the complete history."""
        if self._pending_rows:
            self._history = self._history.with_rows(self._pending_rows)
            self._pending_rows = []
        return self._history

    def _record_training_step(self, step: int) -> None:
        if self.resume_step is None:
            self.resume_step = self.last_training_step = step - 1
        if self.has_explicit_start or self.last_training_step > self.resume_step:
            self.logging_interval = step - self.last_training_step
            if not self.has_explicit_start and self.resume_step < self.logging_interval:
                self.resume_step = 0  # The first row was within one interval of step 0.
        self.last_training_step = step

    def _update_job_metadata(self, update: JobMetadataUpdate) -> None:
        metadata = self.job_metadata
        # The first outcome is final, because `run` appends a second one when the process exits.
        if metadata.outcome is not None and not metadata.is_outcome_provisional:
            return
        if any(getattr(metadata, name) != value for name, value in update.items()):
            self.job_metadata = replace(metadata, **update)

    def _discard_rows(self, row_count: int) -> None:
        """Remove the last `row_count` rows, but none from before `global_step`."""
        row_count = min(row_count, self._step_row_count)
        self.own_row_count -= row_count
        self._step_row_count -= row_count
        flushed_count = row_count - len(self._pending_rows)
        if flushed_count > 0:
            self._history = self._history.head(len(self._history) - flushed_count)
            self.identity = object()
        del self._pending_rows[max(-flushed_count, 0) :]


class LogSegmenter:
    """Splits one live log into attempts.

    A restarted job inherits the rows up to its first step. The entries of two concurrent jobs can
    also be interleaved.
    """

    def __init__(self, precedence: SourcePrecedence, has_unix_times: bool) -> None:
        self.may_skip_last_row = False
        self.has_unattributed_write = False  # The file's last write belongs to no known attempt.
        self._precedence = precedence
        self._has_unix_times = has_unix_times
        self._attempts: deque[AttemptAccumulator] = deque(maxlen=_MAX_ATTEMPTS)
        self._write_time = 0.0  # The last write by a known attempt.
        self._last_entry_seconds: float | None = None

    @property
    def has_attempts(self) -> bool:
        return bool(self._attempts)

    def add_entry(self, entry: LogEntry, force_new_attempt: bool = False) -> None:
        """Add `entry` to the attempt that wrote it, or to a new one if `force_new_attempt`."""
        latest = self._attempts[-1] if self._attempts else None
        writer = None
        if latest and not (entry.is_attempt_start or force_new_attempt):
            writer = self._find_writer(entry)
            # In a log without explicit starts, a training row at an earlier step starts a new
            # attempt. Any other entry that matches no attempt is ignored, for example one from an
            # evaluation job with the same output directory.
            if writer is None and (latest.has_explicit_start or not entry.is_training_row):
                self.has_unattributed_write = True
                return
        if writer is None:
            writer = AttemptAccumulator(entry, latest)
            self._attempts.append(writer)
        elif latest and writer is not latest and entry.row is not None:
            seconds = entry.seconds if self._has_unix_times else latest.last_entry_seconds
            writer.overlap_seconds = (seconds or 0) - (latest.first_entry_seconds or 0)
        writer.add_entry(entry)
        self._last_entry_seconds, self.has_unattributed_write = entry.seconds, False

    def build_segments(self, file: FileVersion, prefer_log_times: bool) -> list[Segment]:
        """Return one segment for each attempt, oldest first.

        Times are counted back from the write time of `file`, unless `prefer_log_times`.
        """
        self._update_write_time(file)
        segments: list[Segment] = []  # Latest first, because each bounds its predecessor's times.
        for attempt in reversed(self._attempts):
            last_seconds = attempt.last_entry_seconds
            write_time, duration = self._write_time, last_seconds or 0
            if self._has_unix_times:
                duration -= attempt.first_entry_seconds or 0
                write_time -= max((self._last_entry_seconds or 0) - (last_seconds or math.inf), 0)
            end_time = last_seconds if prefer_log_times and last_seconds else write_time
            start_time = end_time - duration
            if segments:
                next_start_time = segments[-1].start_time
                start_time = min(start_time, math.nextafter(next_start_time, -math.inf))
                end_time = min(end_time, next_start_time)
                if attempt.overlap_seconds is not None:
                    overlap_seconds = max(attempt.overlap_seconds, _MIN_OVERLAP_SECONDS)
                    end_time = segments[0].start_time + overlap_seconds
            segments.append(self._build_segment(attempt, file, write_time, start_time, end_time))
        return segments[::-1]

    def _find_writer(self, entry: LogEntry) -> AttemptAccumulator | None:
        attempts, latest = self._attempts, self._attempts[-1]
        if entry.attempt_id is not None:
            for attempt in reversed(attempts):
                if attempt.job_metadata.attempt_id == entry.attempt_id:
                    return attempt
            return None
        if len(attempts) > 1 and _is_from_previous_attempt(entry, attempts[-2], latest):
            return attempts[-2]
        return latest if entry.step >= latest.global_step else None

    def _update_write_time(self, file: FileVersion) -> None:
        """Ignore another job's write, which must not make an old attempt appear active."""
        if not self.has_unattributed_write:
            self._write_time = file.write_time
        elif self._has_unix_times and self._last_entry_seconds:
            is_later = file.write_time > self._last_entry_seconds + _MAX_CLOCK_SKEW_SECONDS
            self._write_time = self._last_entry_seconds if is_later else file.write_time

    def _build_segment(
        self,
        attempt: AttemptAccumulator,
        file: FileVersion,
        write_time: float,
        start_time: float,
        end_time: float,
    ) -> Segment:
        history = attempt.flush_rows()
        return Segment(
            file=file,
            metadata=StateMetadata(
                attempt.global_step, attempt.max_steps, may_skip_last_row=self.may_skip_last_row
            ),
            history=history,
            write_time=write_time,
            precedence=self._precedence,
            identity=attempt.identity,
            resume_step=attempt.resume_step,
            inherited_row_count=len(history) - attempt.own_row_count,
            logging_interval=attempt.logging_interval,
            start_time=start_time,
            end_time=end_time,
            job_write_time=attempt.last_entry_seconds if self._has_unix_times else None,
            step_timestamps=attempt.timestamp_recorder.get_timestamps(),
            job_metadata=attempt.job_metadata,
        )


def _is_from_previous_attempt(
    entry: LogEntry, previous: AttemptAccumulator, latest: AttemptAccumulator
) -> bool:
    """Return whether `entry`, which has no attempt ID, shows that `previous` is still running.

    Its step is then slightly above that of `previous`, and far above that of `latest`.
    """
    max_interval = max(latest.logging_interval, previous.logging_interval)
    step_gap = entry.step - previous.global_step
    return (
        entry.seconds is not None
        and (entry.step > previous.last_training_step or not entry.is_training_row)
        and 0 <= step_gap <= _MAX_GAP_INTERVALS * previous.logging_interval
        and entry.step - latest.global_step > _MAX_GAP_INTERVALS * max_interval
    )
