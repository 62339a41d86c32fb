"""Deduplicate incidents across scans, daemon restarts, renames and copies.

Equal metric values prove nothing, since a rerun or a sibling with the same seed logs them too. A
fingerprint therefore also has what is unique to one attempt: its ID, if any, and its files' mtimes.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from watcher.history import History
from watcher.history.diff import diff_histories
from watcher.incidents.incident import Incident, IncidentType
from watcher.runs.models import RunSnapshot, RunState
from watcher.runs.timestamps import count_copied_checkpoints

type KeyStepValue = tuple[str, int, float]
type CheckpointMtime = tuple[int, int]  # (step, mtime of the state file in nanoseconds)

# Together, these keys differ between attempts even if the loss is NaN throughout.
_SAMPLED_KEYS = ("loss", "learning_rate", "eval_runtime")
_MAX_CHECKPOINT_COUNT = 20


@dataclass(frozen=True)
class Fingerprint:
    """The identifying features of one attempt at the Unix time `timestamp`."""

    timestamp: float
    step: int = 0  # The highest step reached.
    last_write_time: float = 0.0
    metric_samples: tuple[KeyStepValue, ...] = ()  # The latest finite, nonzero value of each key.
    checkpoint_mtimes: tuple[CheckpointMtime, ...] = ()
    attempt_id: str | None = None
    resume_steps: tuple[int, ...] | None = None
    inode: int | None = None  # Of the output directory. Version 1 state files have none.

    @classmethod
    def from_run(cls, run: RunSnapshot, now: float) -> Self:
        metric_samples = tuple(
            (key, series.get_step(-1), float(series.values[-1]))
            for key in _SAMPLED_KEYS
            if (series := run.history.get_series(key).filter_finite_nonzero())
        )
        return cls(
            timestamp=now,
            step=_get_max_step(run),
            last_write_time=run.timing.last_write_time,
            metric_samples=metric_samples,
            checkpoint_mtimes=_get_checkpoint_mtimes(run),
            attempt_id=run.attempt.id,
            resume_steps=run.resume_steps,
            inode=run.directory_inode,
        )

    @property
    def index_keys(self) -> set[Hashable]:
        """Lookup keys. Two fingerprints of one attempt nearly always share at least one."""
        keys = (self.attempt_id, self.last_write_time, self.metric_samples, *self.checkpoint_mtimes)
        return {key for key in keys if key}

    def needs_refresh(self, run: RunSnapshot) -> bool:
        """Return whether to take a new fingerprint, before rotation deletes these checkpoints."""
        elapsed_seconds = run.timing.last_write_time - self.last_write_time
        if elapsed_seconds > 0 and _get_checkpoint_mtimes(run) != self.checkpoint_mtimes:
            return True
        return elapsed_seconds > run.timing.stall_timeout or self.inode is None

    def with_current_mtimes(self, run: RunSnapshot) -> Self:
        """Update `checkpoint_mtimes`, so that past overwrites do not suggest another attempt."""
        current_mtimes = dict(_get_checkpoint_mtimes(run))
        checkpoint_mtimes = tuple(
            (step, current_mtimes.get(step, mtime_ns)) for step, mtime_ns in self.checkpoint_mtimes
        )
        return replace(self, checkpoint_mtimes=checkpoint_mtimes)

    def matches_incident(self, incident: Incident, run: RunSnapshot) -> bool:
        """Return whether `incident` is the fingerprinted one, given that `run` is the same run."""
        if not self.matches_attempt(run, incident.step):
            return False
        if incident.type is IncidentType.STALLED:
            # If mtimes lag behind the local clock, every write looks stalled. That is one stall.
            return run.timing.last_write_time <= max(self.timestamp, self.last_write_time)
        return incident.type is IncidentType.FAILED or incident.step <= self.step

    def matches_attempt(self, run: RunSnapshot, onset_step: int) -> bool:
        """Return False if the job was restarted and repeated a step at or after `onset_step`."""
        if self.attempt_id and run.attempt.id:
            return self.attempt_id == run.attempt.id
        max_step = _get_max_step(run)
        if not _contains_samples(run.history, self.metric_samples, max_step):
            return False
        if run.timing.last_write_time <= self.last_write_time or count_copied_checkpoints(run):
            return True  # No training occurred: files were deleted, or restored from a copy.
        if self.resume_steps is not None and len(run.resume_steps) > len(self.resume_steps):
            return False
        return max_step >= self.step and not self._has_overwritten_checkpoint(run, onset_step)

    def is_origin_of(self, other: Fingerprint, run: RunSnapshot, notified_at: float) -> bool:
        """Return whether `run`, with fingerprint `other`, was moved or copied from this run.

        `notified_at` is the Unix time of the latest notification about this run.
        """
        if self.attempt_id and other.attempt_id:
            return self.attempt_id == other.attempt_id
        shares_mtime = self.last_write_time == other.last_write_time or bool(
            {*self.checkpoint_mtimes} & {*other.checkpoint_mtimes}
        )
        if self.inode in (None, other.inode) and shares_mtime:
            return True
        # Sibling runs can write within one clock tick, but a copy is created afterward.
        was_created_later = (
            run.state_file is not None and run.state_file.ctime_ns / 1e9 > notified_at
        )
        return was_created_later and (shares_mtime or count_copied_checkpoints(run) > 0)

    def _has_overwritten_checkpoint(self, run: RunSnapshot, onset_step: int) -> bool:
        # The Trainer can write its last checkpoint twice, with an evaluation in between.
        has_ended = run.timing.state in (RunState.FINISHED, RunState.STOPPED)
        tolerances_ns = {self.step: run.timing.stall_timeout * 1e9 if has_ended else 0}
        previous_mtimes = dict(self.checkpoint_mtimes)
        return any(
            mtime_ns - previous_mtimes.get(step, mtime_ns) > tolerances_ns.get(step, 0)
            for step, mtime_ns in _get_checkpoint_mtimes(run)
            if step >= onset_step
        )


def _get_checkpoint_mtimes(run: RunSnapshot) -> tuple[CheckpointMtime, ...]:
    """Return the latest checkpoints, excluding an earlier attempt's that await overwriting."""
    max_step = _get_max_step(run)
    candidates = sorted(
        (checkpoint.step, checkpoint.state_file.mtime_ns)
        for checkpoint in run.checkpoints
        if checkpoint.state_file and checkpoint.step
    )
    mtimes: list[CheckpointMtime] = []
    for step, mtime_ns in candidates:
        if step <= max_step and (not mtimes or mtime_ns >= mtimes[-1][1]):
            mtimes.append((step, mtime_ns))
    return tuple(mtimes[-_MAX_CHECKPOINT_COUNT:])


def _get_max_step(run: RunSnapshot) -> int:
    """Return the highest step. `global_step` can lag behind the rows, and so behind an onset."""
    return max([run.metadata.global_step, *(finding.onset_step for finding in run.findings)])


def _contains_samples(history: History, samples: Iterable[KeyStepValue], max_step: int) -> bool:
    """Return whether `history` has all `samples` up to `max_step`, allowing for rounding."""
    for key, step, value in samples:
        if step <= max_step:
            expected = History().with_rows([{"step": step, key: value}])
            if diff_histories(expected, history).last_common_step is None:
                return False
    return True
