"""Keep an attempt open after `train()`, because the final save or an upload can still fail."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from signal import SIGINT

from .heartbeat import ACTIVITY_TIME
from .redaction import format_error
from .writer import AttemptWriter

_STACK_SAMPLE_SECONDS = 1.0
# Below these modules, `train()` is one task of a process that then waits, or does unrelated work.
_TASK_RUNNER_MODULES = (
    "_pytest.runner",
    "billiard.pool",  # Celery.
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
    "multiprocess.pool",
    "multiprocessing.pool",
)


class _ExitMonitor:
    """Holds the open attempt until the process exits, or starts to train again.

    Python does not pass the exit status to exit handlers, so the heartbeat or `run` writes the
    `end` event, unless an exception is uncaught.
    """

    def __init__(self) -> None:
        self._writer: AttemptWriter | None = None
        self._outcome = ""
        self._earlier_error: BaseException | None = None
        self._handler_pid: int | None = None

    def start_monitoring(self, writer: AttemptWriter, outcome: str) -> None:
        self.end_attempt()
        self._writer, self._outcome = writer, outcome
        self._earlier_error = getattr(sys, "last_value", None)
        if self._handler_pid != os.getpid():
            self._handler_pid = os.getpid()
            if multiprocessing.parent_process():  # A forked child can exit without `atexit`.
                multiprocessing.util.Finalize(None, self._handle_exit, exitpriority=0)
            else:
                atexit.register(self._handle_exit)
        writer.end_training(outcome)
        threading.Thread(target=self._sample_main_thread, args=(writer,), daemon=True).start()

    def end_attempt(self, failure: str | None = None) -> None:
        """End the open attempt, if any, with `failure` or else the outcome of `train()`."""
        writer, self._writer = self._writer, None
        with suppress(Exception):
            if writer:
                writer.end_attempt("failed" if failure else self._outcome, failure)

    def _handle_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # Python sets it for an uncaught exception.
        if error is not None and error is not self._earlier_error:
            self.end_attempt(None if is_deliberate_exit(error) else format_error(error))
        elif self._writer:
            with suppress(Exception):
                self._writer.record_shutdown(self._outcome)

    def _sample_main_thread(self, writer: AttemptWriter) -> None:
        """Record activity while the main thread executes Python, rather than waits in one call."""
        position = None
        while self._writer is writer:
            previous_position, position = position, _get_main_thread_position()
            if position != previous_position:
                writer.progress[ACTIVITY_TIME] = time.monotonic()
            time.sleep(_STACK_SAMPLE_SECONDS)


exit_monitor = _ExitMonitor()


def is_script() -> bool:
    """Return whether the process exits when it has no more work, unlike a notebook or a worker."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect or (get_shell and get_shell())
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    is_task = "RAY_RAYLET_PID" in os.environ or not callers.isdisjoint(_TASK_RUNNER_MODULES)
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and not is_interactive and not is_task


def is_deliberate_exit(error: BaseException) -> bool:
    is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0, 128 + SIGINT)
    is_pruned_trial = type(error).__name__ == "TrialPruned"  # Optuna's way to stop early.
    return is_clean_exit or is_pruned_trial or isinstance(error, KeyboardInterrupt)


def _get_main_thread_position() -> tuple[int, int] | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (id(frame.f_code), frame.f_lasti) if frame else None
