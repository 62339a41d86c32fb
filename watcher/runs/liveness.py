"""Derive a run's state, speed and finish time: everything that depends on the current time."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from watcher.history.history import History, StateMetadata
from watcher.runs.local_process import is_writer_running
from watcher.runs.models import RunState, RunTiming
from watcher.runs.timestamps import StepRate
from watcher.sources.base import AttemptOutcome, JobMetadata, Segment
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import Storage
from watcher.thresholds import Thresholds

_DEFAULT_SAVE_STEPS = 500
_PROCESS_CHECK_INTERVAL_SECONDS = 10  # For a process that has outlived its heartbeat.
_TERMINAL_STATES = (RunState.FINISHED, RunState.STOPPED, RunState.FAILED)
_DEFAULT_FAILURE_MESSAGE = "The job reported no cause."
_HEARTBEAT_FAILURE_MESSAGE = "The heartbeat stopped: the process was killed, or its host is down."


@dataclass(frozen=True)
class Liveness:
    """The evidence from which a run's state is derived. Times are by the local clock."""

    metadata: StateMetadata
    has_summary: bool
    job_metadata: JobMetadata
    step_rate: StepRate | None
    logging_interval: int  # The number of steps between the rows of the live log, or 0.
    stall_timeout: float  # In seconds.
    last_write_time: float  # Includes heartbeats.
    thresholds: Thresholds
    job_start_time: float  # The run does not stall until `stall_timeout` after this time.
    is_superseded: bool = False  # Whether a later job, or a later search trial, has replaced it.
    log: Segment | None = None  # The live log that has `job_metadata`.
    heartbeat_timeout: float = 90  # In seconds.

    def compute_timing(self, now: float) -> RunTiming:
        """Return the run's timing at the Unix time `now`."""
        job = self.job_metadata
        is_exiting = job.is_outcome_provisional
        is_monitored = bool(job.heartbeat_interval) and (job.outcome is None or is_exiting)
        progress_time = self.last_write_time - job.idle_seconds
        stall_timeout, deadline = self.stall_timeout, self.last_write_time + self.heartbeat_timeout
        is_stalled = job.idle_seconds > stall_timeout
        # The heartbeat may die with an exiting process, so only a hang shows that it still runs.
        is_alive = is_monitored and now < deadline and (is_stalled or not is_exiting)
        abandon_timeout = self.thresholds.abandoned_after_seconds
        log = None if self._is_copied_log() else self.log
        if is_monitored and not is_alive and log and is_writer_running(log):
            # Only the heartbeat process has died, so the rows are the evidence of progress.
            row_timeout = _compute_write_timeout(log.history, self.step_rate, self.thresholds)
            stall_timeout = max(stall_timeout, 0 if job.has_training_ended else row_timeout)
            is_alive, is_stalled = True, now >= progress_time + stall_timeout
            deadline = now + _PROCESS_CHECK_INTERVAL_SECONDS
        abandon_time = progress_time + stall_timeout + abandon_timeout
        if not job.heartbeat_interval:
            deadline = min(max(progress_time, self.job_start_time) + stall_timeout, abandon_time)
        max_steps = self.metadata.max_steps
        remaining_steps = max_steps - self.metadata.global_step if max_steps else math.inf

        if is_alive:  # Even after the last step: the final save or an upload can hang.
            state, failure_message = RunState.STALLED if is_stalled else RunState.RUNNING, None
        else:
            state, failure_message = self._classify_state(remaining_steps, now >= deadline)
        if state is RunState.STALLED and now >= abandon_time:
            state = RunState.ABANDONED
        is_terminal = state in _TERMINAL_STATES
        expiry_time = self.last_write_time + abandon_timeout if is_terminal else abandon_time
        seconds_per_step = self.step_rate.seconds_per_step if self.step_rate else None
        finish_time = None
        if seconds_per_step and state is RunState.RUNNING and max_steps:
            finish_time = progress_time + max(remaining_steps, 0) * seconds_per_step
        future_times = (time for time in (deadline, expiry_time) if time > now)
        return RunTiming(
            state=state,
            last_write_time=progress_time,
            stall_timeout=stall_timeout,
            is_recent=now < expiry_time,
            steps_per_second=1 / seconds_per_step if seconds_per_step else None,
            finish_time=finish_time,
            next_check_time=min(future_times, default=math.inf),
            failure_message=failure_message,
            is_alive=is_alive,
            has_training_ended=job.has_training_ended,
        )

    def _is_copied_log(self) -> bool:
        """Return whether the log is a copy from after `train()`, which may never get an `end`."""
        original_inode = self.job_metadata.original_inode
        return bool(self.log and original_inode and self.log.file.inode != original_inode)

    def _classify_state(
        self, remaining_steps: float, has_timed_out: bool
    ) -> tuple[RunState, str | None]:
        """Return the state of a run that is not known to be alive, and its failure message.

        `has_timed_out` means that the next write or heartbeat is overdue.
        """
        job = self.job_metadata
        is_stopped_early = remaining_steps > 0 and (self.has_summary or self.metadata.has_ended)
        if failure_message := self._get_failure_message(is_stopped_early):
            return RunState.FAILED, failure_message
        if remaining_steps <= 0:
            return RunState.FINISHED, None
        if is_stopped_early or job.outcome:
            return RunState.STOPPED, None
        if not has_timed_out:
            return RunState.RUNNING, None
        if self._can_finish_without_writing(remaining_steps):
            return RunState.FINISHED, None
        return RunState.STOPPED if self.is_superseded else RunState.STALLED, None

    def _get_failure_message(self, is_stopped_early: bool) -> str | None:
        """Return why the job failed, or None if it is not known to have failed.

        A job that saved on a stop request and was then killed, as on preemption, has not failed.
        """
        job = self.job_metadata
        if job.outcome is AttemptOutcome.FAILED:
            message = job.failure_message or _DEFAULT_FAILURE_MESSAGE
            is_own_error = job.has_training_ended and "killed" not in message
            return message if is_own_error or not is_stopped_early else None
        if job.outcome or not job.heartbeat_interval or is_stopped_early:
            return None
        # If the summary is the last evidence, the log may merely have become unwritable.
        is_complete = self.has_summary and not job.has_training_ended
        return None if is_complete or self._is_copied_log() else _HEARTBEAT_FAILURE_MESSAGE

    def _can_finish_without_writing(self, remaining_steps: float) -> bool:
        """Return whether the job would write no checkpoint or row for `remaining_steps`."""
        metadata = self.metadata
        if metadata.may_skip_last_checkpoint and remaining_steps < self._get_checkpoint_interval():
            return True
        return metadata.may_skip_last_row and remaining_steps < self.logging_interval

    def _get_checkpoint_interval(self) -> int:
        """Return the steps between checkpoints, or 0 if `global_step` is not a multiple of them.

        Such a run saves by epoch, so it never skips its last checkpoint.
        """
        default_interval = self.step_rate.steps_per_write if self.step_rate else _DEFAULT_SAVE_STEPS
        interval = self.metadata.save_steps or default_interval
        return 0 if self.metadata.global_step % interval else interval


def compute_stall_timeout(
    history: History, step_rate: StepRate | None, job_metadata: JobMetadata, thresholds: Thresholds
) -> float:
    """Return the number of seconds without progress after which a run is stalled."""
    if not job_metadata.heartbeat_interval:
        return _compute_write_timeout(history, step_rate, thresholds)
    # A heartbeat reports every step, evaluation batch and checkpoint.
    seconds_per_step = step_rate.seconds_per_step if step_rate else 0
    return max(
        thresholds.stall_floor_seconds,
        thresholds.stall_factor * seconds_per_step,
        _compute_silent_work_timeout(job_metadata, thresholds),
    )


def _compute_silent_work_timeout(job_metadata: JobMetadata, thresholds: Thresholds) -> float:
    """Return how long the job's current operation without callbacks may take, or 0 if none."""
    if not (job_metadata.is_in_silent_work or job_metadata.has_training_ended):
        return 0
    if job_metadata.longest_silent_seconds is None:
        return min(thresholds.silent_work_seconds, thresholds.stall_default_seconds)
    return thresholds.stall_factor * job_metadata.longest_silent_seconds


def _compute_write_timeout(
    history: History, step_rate: StepRate | None, thresholds: Thresholds
) -> float:
    """Return the stall timeout of a job that shows progress only by its rows and checkpoints."""
    min_timeout = thresholds.stall_floor_seconds
    if step_rate is None:
        return max(thresholds.stall_default_seconds, min_timeout)
    # Even a job that logs every second writes nothing during an evaluation.
    evaluation_seconds = sum(
        seconds
        for key, seconds in history.latest_values.items()
        if key.endswith("_runtime") and key.startswith("eval_") and 0 < seconds < math.inf
    )
    write_interval = step_rate.seconds_per_step * step_rate.steps_per_write + evaluation_seconds
    return max(thresholds.stall_factor * write_interval, min_timeout)


def has_later_trial(storage: Storage, trial_path: str, since: float) -> bool:
    """Return whether a sibling of `trial_path` wrote its first checkpoint after the time `since`.

    This distinguishes a pruned trial of a hyperparameter search from a hung one. The trial's own
    files are the same in both cases.
    """
    trial_paths = _list_subdirectories(storage, os.path.dirname(trial_path))
    # Trials are numbered, and the highest number is the most likely to be later.
    trial_paths.sort(key=lambda path: (len(path), path), reverse=True)
    return any(min(_iter_state_mtimes(storage, path), default=0) > since for path in trial_paths)


def _iter_state_mtimes(storage: Storage, trial_path: str) -> Iterator[float]:
    for checkpoint_path in _list_subdirectories(storage, trial_path, prefix="checkpoint"):
        # Ray stores each checkpoint one level deeper.
        for directory in (checkpoint_path, *_list_subdirectories(storage, checkpoint_path)):
            try:
                yield storage.stat(os.path.join(directory, STATE_FILE_NAME)).mtime
            except OSError:
                continue


def _list_subdirectories(storage: Storage, path: str, prefix: str = "") -> list[str]:
    """Return the directories and links in `path` whose names start with `prefix`, if readable."""
    try:
        return [
            entry.path
            for entry in storage.list_directory(path)
            if entry.name.startswith(prefix)
            and (entry.is_dir(follow_symlinks=False) or entry.is_symlink())
        ]
    except OSError:
        return []
