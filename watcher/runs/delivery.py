"""Estimate how late heartbeats can arrive, as in a directory that is synchronized periodically."""

from collections import deque

from watcher.sources.base import Segment
from watcher.thresholds import Thresholds

_RECENT_DELIVERY_COUNT = 8
_MIN_HEARTBEAT_COUNT = 2  # A timeout of fewer heartbeat intervals would expire in normal operation.
_MIN_COPY_DELAY_SECONDS = 1  # A job's own write sets the ctime sooner after the line's time.


class HeartbeatTimeoutEstimator:
    """Learns the delivery interval of one run's log from the times at which it grows."""

    def __init__(self) -> None:
        self._previous_log: Segment | None = None
        self._previous_write_time = 0.0
        # For each recent delivery: the age that the previous heartbeat had reached, in seconds.
        self._delays: deque[float] = deque(maxlen=_RECENT_DELIVERY_COUNT)

    def update_timeout(
        self, log: Segment | None, last_write_time: float, thresholds: Thresholds, now: float
    ) -> float:
        """Return the seconds after `last_write_time` at which the heartbeat of `log` is lost."""
        timeout: float = thresholds.heartbeat_timeout_seconds
        if log is None or not (interval := log.job_metadata.heartbeat_interval):
            return timeout
        timeout = max(timeout, _MIN_HEARTBEAT_COUNT * interval)
        previous = self._previous_log
        is_same_attempt = (
            previous and previous.job_metadata.attempt_id == log.job_metadata.attempt_id
        )
        if previous and is_same_attempt and previous.job_write_time != log.job_write_time:
            self._delays.append(now - self._previous_write_time)
        self._previous_log, self._previous_write_time = log, last_write_time
        if not self._delays and _is_copy_of_live_log(log, interval, timeout):
            return max(timeout, thresholds.stall_floor_seconds)  # Until the second delivery.
        max_delay = max(self._delays, default=0)
        is_batched = max_delay > timeout / 2
        return max(timeout, thresholds.stall_factor * max_delay) if is_batched else timeout


def _is_copy_of_live_log(log: Segment, heartbeat_interval: float, timeout: float) -> bool:
    """Return whether `log` was copied here while its job ran. No copy preserves a ctime."""
    copy_delay = log.file.ctime - (log.job_write_time or 0)
    was_live = _MIN_COPY_DELAY_SECONDS <= copy_delay <= _MIN_HEARTBEAT_COUNT * heartbeat_interval
    return was_live and log.end_time - log.start_time > timeout
