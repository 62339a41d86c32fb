"""The Unix time of each row of a run, which does not change as the run grows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watcher.history.series import FloatArray, StepTimestamps
from watcher.sources.base import Segment


class LogSpan(NamedTuple):
    """The timestamps of one attempt's log. They apply to the steps after `resume_step`."""

    resume_step: int
    timestamps: StepTimestamps
    origin: float  # The Unix time at which `timestamps.seconds` is 0.


@dataclass(frozen=True, eq=False)
class RowTimes:
    """Maps steps to Unix times. Construction copies no array, so a live row's cost is constant."""

    checkpoints: StepTimestamps = field(default_factory=StepTimestamps)
    spans: Sequence[LogSpan] = ()  # Oldest first. Each supersedes `checkpoints` and earlier spans.

    def get_times(self, steps: NDArray[np.int64]) -> FloatArray:
        """Return the logged or interpolated time of each of `steps`, or NaN if it is unknown."""
        known = self.timestamps
        if not len(known):
            return np.full(len(steps), np.nan)
        return np.interp(steps, known.steps, known.seconds, left=np.nan, right=np.nan)

    @cached_property
    def timestamps(self) -> StepTimestamps:
        """The steps whose times are known exactly, with those Unix times."""
        steps, seconds = self.checkpoints.steps, self.checkpoints.seconds
        for resume_step, timestamps, origin in self.spans:
            # The rows at `resume_step` are inherited, unless the attempt started from scratch.
            start_index = timestamps.steps.searchsorted(resume_step, "right") if resume_step else 0
            own_seconds = timestamps.seconds[start_index:] + origin
            # A later time is that of a copy, or of a clock that was ahead.
            is_inherited = (steps <= resume_step) & (seconds <= own_seconds.min(initial=np.inf))
            is_inherited &= resume_step > 0
            steps = np.concatenate([steps[is_inherited], timestamps.steps[start_index:]])
            seconds = np.concatenate([seconds[is_inherited], own_seconds])
        return StepTimestamps(steps, seconds)


class LogSpanTracker:
    """Tracks the spans of a run's logs, and keeps the origin of each constant."""

    def __init__(self) -> None:
        self._spans: dict[Hashable, LogSpan] = {}

    def update_spans(self, logs_by_attempt: Sequence[Sequence[Segment]]) -> tuple[LogSpan, ...]:
        """Return a span for each attempt that has timestamps. Both are ordered oldest first."""
        spans: dict[Hashable, LogSpan] = {}
        for logs in logs_by_attempt:
            timed_logs = [
                log for log in logs if log.resume_step is not None and len(log.step_timestamps)
            ]
            if not timed_logs:
                continue
            log = min(timed_logs, key=lambda log: log.job_write_time is None)
            timestamps = log.step_timestamps
            key = log.file.path, timestamps.steps.item(0), timestamps.seconds.item(0)
            spans[key] = LogSpan(log.resume_step or 0, timestamps, self._get_origin(key, log))
        if spans:
            # A source keeps only its latest attempts, but the rows of older ones are inherited.
            first_resume_step = next(iter(spans.values())).resume_step
            spans = {
                key: span
                for key, span in self._spans.items()
                if span.resume_step < first_resume_step and key not in spans
            } | spans
        self._spans = spans
        return tuple(spans.values())

    def _get_origin(self, key: Hashable, log: Segment) -> float:
        if log.job_write_time is not None:
            return 0
        # `start_time` is derived from the file's mtime, so it varies slightly with every row.
        previous = self._spans.get(key)
        elapsed_seconds = log.step_timestamps.seconds.item(-1)
        is_same_attempt = previous and previous.timestamps.seconds.item(-1) <= elapsed_seconds
        return previous.origin if previous and is_same_attempt else log.start_time
