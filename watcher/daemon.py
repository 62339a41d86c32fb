"""Connect the scheduler, the notification dispatchers and the HTTP server."""

import ctypes
import gc
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import override

from watcher import __version__
from watcher.checkpoints.inventory import OrphanMonitor
from watcher.checkpoints.store import prepare_retention_directory
from watcher.config import NotificationOptions
from watcher.notifications.dispatcher import create_dispatchers
from watcher.runs.models import Snapshot
from watcher.scheduling.registry import RunRegistry
from watcher.scheduling.scheduler import Scheduler
from watcher.storage.permissions import User
from watcher.text import escape_unprintable
from watcher.web.server import ServerOptions, serve_http

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 5  # For a delivery in progress to complete and be recorded.
_MAX_LOGGED_PATH_COUNT = 10
_M_ARENA_MAX = -8  # From malloc.h.


def serve_forever(
    registry: RunRegistry,
    server_options: ServerOptions,
    notification_options: NotificationOptions,
    poll_interval: float,
    use_events: bool = True,
) -> None:
    """Run the daemon until SIGINT, SIGTERM or SIGHUP, and log to standard error."""
    _configure_logging()
    stop_event = threading.Event()
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` ignores it.
        stop_signals.append(signal.SIGHUP)
    for signal_number in stop_signals:
        signal.signal(signal_number, lambda *_: stop_event.set())
    with run_daemon(registry, server_options, notification_options, poll_interval, use_events):
        # Python runs signal handlers only in the main thread, but any thread can receive a signal,
        # so the wait needs a timeout.
        while not stop_event.wait(0.5):
            pass
        logger.info("stopping")


@contextmanager
def run_daemon(
    registry: RunRegistry,
    server_options: ServerOptions | None,
    notification_options: NotificationOptions,
    poll_interval: float,
    use_events: bool = True,
    on_change: Callable[[], None] = lambda: None,
) -> Iterator[Scheduler]:
    """Scan, notify and serve in background threads until the context exits.

    No port is opened if `server_options` is None. `poll_interval` is in seconds, and `use_events`
    enables inotify. Those threads call `on_change` whenever the snapshot may have changed.
    """
    # Each system call releases the GIL to a parsing thread; this bounds the wait to reacquire it.
    sys.setswitchinterval(0.0005)
    _configure_memory()

    def handle_change() -> None:
        for dispatcher in dispatchers:
            dispatcher.wake()
        on_change()

    def get_snapshot(*, user: User | None = None) -> Snapshot:
        snapshot = registry.get_snapshot(user=user)
        return replace(snapshot, orphaned_bytes=orphan_monitor.orphaned_bytes)

    def get_delivery_counts() -> dict[tuple[str, str], int]:
        return {
            labels: count
            for dispatcher in dispatchers
            for labels, count in dispatcher.delivery_counts.items()
        }

    if registry.options.retention_directory:
        prepare_retention_directory(registry.options.retention_directory)
    orphan_monitor = OrphanMonitor(registry.options.retention_directory)
    scheduler = Scheduler(registry, poll_interval, use_events, handle_change)
    dispatchers = create_dispatchers(notification_options, registry)
    with ExitStack() as exit_stack:
        if server_options:
            exit_stack.enter_context(orphan_monitor.run_in_background(poll_interval))
            url = exit_stack.enter_context(
                serve_http(server_options, get_snapshot, get_delivery_counts)
            )
            root_names = _format_root_names(registry)
            logger.info("trainer-watcher %s is watching %s on %s", __version__, root_names, url)
        scheduler.start()
        for dispatcher in dispatchers:
            dispatcher.start()
        try:
            yield scheduler
        finally:
            scheduler.stop()
            for dispatcher in dispatchers:
                dispatcher.stop()
            deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
            for dispatcher in dispatchers:
                dispatcher.join(deadline - time.monotonic())


def _format_root_names(registry: RunRegistry) -> str:
    names = [root.name for root in registry.roots]
    return ", ".join(names) if len(names) <= _MAX_LOGGED_PATH_COUNT else f"{len(names):,} paths"


def _configure_memory() -> None:
    """Tune the garbage collector and malloc to limit the resident size of a long-lived process."""
    gc.freeze()
    # By default a full collection follows 100 young collections, which are rare in this process.
    gc.set_threshold(20_000, 1, 1)
    # glibc creates an arena for each thread, and every arena retains the memory freed in it.
    with suppress(AttributeError):  # Other C libraries have no `mallopt`.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class _SingleLineFormatter(logging.Formatter):
    """Escapes control characters, because run names and file contents appear in messages."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _SingleLineFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
