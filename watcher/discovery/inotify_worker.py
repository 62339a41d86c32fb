"""The inotify instance and its threads. Commands that scan once never import this module.

Watchdog's observers take a thread and descriptors for each root, and watch every directory below
it. This module uses the layer under them: one instance, with watches on listed directories only.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from watchdog.observers.inotify_c import InotifyConstants, InotifyFD, Mask

logger = logging.getLogger(__name__)

# Above this rate, events are read in batches, because a wake-up costs more than handling an event.
_BATCHING_EVENTS_PER_SECOND = 50
_BATCH_DELAY_SECONDS = 0.05
_MAX_BATCH_SIZE = 500  # After a larger batch there is no delay, or the queue could overflow.
# IN_MODIFY is omitted, because writing weights would flood the queue.
DEFAULT_MASK = Mask(
    InotifyConstants.IN_ATTRIB  # Permissions determine who may see a run.
    | InotifyConstants.IN_CLOSE_WRITE
    | InotifyConstants.IN_CREATE
    | InotifyConstants.IN_DELETE
    | InotifyConstants.IN_MOVED_FROM
    | InotifyConstants.IN_MOVED_TO
    | InotifyConstants.IN_DONT_FOLLOW
    | InotifyConstants.IN_ONLYDIR
)
# A job keeps its event file open, so only IN_MODIFY signals a new row.
EVENT_FILE_MASK = Mask(DEFAULT_MASK | InotifyConstants.IN_MODIFY)


class _BatchingInotifyFD(InotifyFD):
    def run(self) -> None:
        event_times: deque[float] = deque(maxlen=_BATCHING_EVENTS_PER_SECOND)
        while self.should_keep_running():
            events = self.read_events()
            for event in events:
                self.handle_event(event)
            event_times.extend([time.monotonic()] * len(events))
            is_full = len(event_times) == event_times.maxlen
            if is_full and event_times[-1] - event_times[0] < 1 and len(events) < _MAX_BATCH_SIZE:
                time.sleep(_BATCH_DELAY_SECONDS)


class InotifyWorker:
    """The inotify instance of all roots, and the thread that adds and removes its watches.

    Adding a watch can hang on a stale mount while holding watchdog's lock, so scans delegate it.
    """

    def __init__(self) -> None:
        self._instance: InotifyFD | None = None
        self._operations: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._run_operations, name="watches", daemon=True).start()

    def submit(self, operation: Callable[[], None]) -> None:
        """Queue `operation` to run on the worker thread."""
        self._operations.put(operation)

    def close(self) -> None:
        self._operations.put(None)

    def get_instance(self) -> InotifyFD:
        """Return a running instance, replacing one that has stopped. Worker thread only."""
        if self._instance is None or not self._instance.is_alive():
            if self._instance:
                self._instance.close()
            self._instance = _BatchingInotifyFD()
            self._instance.start()
        return self._instance

    def _run_operations(self) -> None:
        for operation in iter(self._operations.get, None):
            try:
                operation()
            except Exception:  # A failed operation must not end the thread.
                logger.exception("unexpected error while updating inotify watches")
        if self._instance:
            self._instance.stop()
