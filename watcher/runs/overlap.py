"""Compare the logs of two attempts that may have run at the same time."""

import math
from collections.abc import Sequence

from watcher.runs.summary import ends_with_summary
from watcher.runs.timestamps import COPY_WINDOW_SECONDS, StepRate
from watcher.sources.base import Segment

_MISSED_WRITE_COUNT = 9  # An attempt that has missed this many heartbeats or rows has ended.


def find_concurrent_log(attempt_logs: Sequence[Segment], logs: Sequence[Segment]) -> Segment | None:
    """Return one of `logs` that was training when one of `attempt_logs`, of its format, began."""
    for attempt_log in attempt_logs:
        if attempt_log.resume_step is None:
            continue
        for log in logs:
            is_comparable = log.precedence == attempt_log.precedence and log.resume_step is not None
            if not (is_comparable and log.start_time < attempt_log.start_time < log.end_time):
                continue
            # A process can evaluate one model after it has started to train the next.
            has_unix_times = log.job_write_time is not None
            if not has_unix_times or _get_last_step_time(log) >= _get_first_step_time(attempt_log):
                return log
    return None


def has_outlived(earlier_log: Segment, later_log: Segment) -> bool:
    """Return whether `earlier_log` was still training when `later_log` had ended."""
    earlier_time, later_time = earlier_log.job_write_time, later_log.job_write_time
    if earlier_time is None or later_time is None:
        return False
    was_concurrent = earlier_time > _get_first_step_time(later_log)
    if not was_concurrent or not _has_ended_by(later_log, earlier_time):
        return False
    has_later_step = _get_last_step_time(earlier_log) > later_time
    return has_later_step or not _has_ended_by(earlier_log, later_time)


def _has_ended_by(log: Segment, job_time: float) -> bool:
    """Return whether `log` records the end of training, or had timed out at `job_time`."""
    job = log.job_metadata
    if job.outcome or job.has_training_ended or ends_with_summary(log.history):
        return True
    if job.heartbeat_interval:
        timeout = _MISSED_WRITE_COUNT * job.heartbeat_interval
    else:
        rate = StepRate.from_log_timestamps(log.step_timestamps.recent_samples)
        row_interval = rate.seconds_per_step * rate.steps_per_write if rate else 0
        timeout = max(_MISSED_WRITE_COUNT * row_interval, COPY_WINDOW_SECONDS)
    return job_time > (log.job_write_time or 0) + timeout


def _get_first_step_time(log: Segment) -> float:
    return log.step_timestamps.seconds.item(0) if len(log.step_timestamps) else math.inf


def _get_last_step_time(log: Segment) -> float:
    """Return when the step of `log` last advanced, by the job's clock. Evaluations do not count."""
    return log.step_timestamps.seconds.item(-1) if len(log.step_timestamps) else -math.inf
