"""Deliver notifications to each receiver from its own thread, with batching and retries.

There is no queue of notifications. The pending ones are the difference between the snapshot and
the state store, which is recomputed after every message, so the most severe is always sent first.
"""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from watcher.config import NotificationOptions
from watcher.errors import UserError
from watcher.incidents.incident import (
    URGENT_INCIDENT_TYPES,
    IncidentTarget,
    IncidentType,
    RunKey,
    iter_incident_targets,
)
from watcher.notifications.planner import (
    EVENTS_BY_SEVERITY,
    Debouncer,
    NotificationEvent,
    PendingNotification,
    ResolutionType,
    plan_notifications,
)
from watcher.notifications.receivers import (
    DeliveryResult,
    NotificationMessage,
    Receiver,
    create_receivers,
    get_state_directory,
)
from watcher.notifications.state import NotificationStateStore
from watcher.notifications.templates import build_batch_message, build_message
from watcher.runs.models import RunSnapshot, Snapshot
from watcher.scheduling.registry import RunRegistry

logger = logging.getLogger(__name__)

_MIN_INTERVAL_SECONDS = 0.5
_MAX_INTERVAL_SECONDS = 60  # A hung root never calls `wake`.

# This many notifications of one event, pending or sent within the window, are sent as a batch.
_BATCH_THRESHOLD = 5
_BATCH_WINDOW_SECONDS = 60
_BATCH_INTERVAL_SECONDS = 30  # Between messages, once the threshold is reached.
_URGENT_BATCH_INTERVAL_SECONDS = 3

# After this many failures the send order rotates, so that a rejected message blocks no other.
_FAILURES_BEFORE_ROTATION = 6
_MAX_BACKOFF_SECONDS = 120
_MAX_RETRY_AFTER_SECONDS = 900  # An incorrect header must not disable a receiver for a day.
_PARTIAL_DELIVERY_TTL_SECONDS = 3600  # The target may have been revoked permanently.
_MAX_PARTIAL_DELIVERY_COUNT = 100


class Backoff:
    """An exponential backoff, which doubles with each consecutive failure."""

    def __init__(self) -> None:
        self.failure_count = 0
        self.retry_at = 0.0
        self._failed_at = 0.0

    def record_failure(self, now: float, retry_after_seconds: float) -> None:
        self.failure_count += 1
        delay_seconds = max(
            min(2**self.failure_count, _MAX_BACKOFF_SECONDS),
            min(retry_after_seconds, _MAX_RETRY_AFTER_SECONDS),
        )
        self._failed_at, self.retry_at = now, now + delay_seconds

    def is_waiting(self, now: float) -> bool:
        return self._failed_at <= now < self.retry_at  # Setting the clock back ends the wait.


@dataclass
class PartialDelivery:
    """A message that only some targets of a URL accepted."""

    message: NotificationMessage
    sent_at: float
    delivered_targets: set[str]
    topics: set[Hashable]  # The (run key, incident name) pairs that no later message supersedes.


class PartialDeliveryQueue:
    """An in-memory retry queue. It has its own backoff, so that it delays no new notification."""

    def __init__(self) -> None:
        self.backoff = Backoff()
        self._queue: deque[PartialDelivery] = deque(maxlen=_MAX_PARTIAL_DELIVERY_COUNT)

    def add(self, delivery: PartialDelivery, retry_after_seconds: float) -> None:
        if not self._queue:
            self.backoff = Backoff()
            self.backoff.record_failure(delivery.sent_at, retry_after_seconds)
        self._queue.append(delivery)

    def supersede_topics(self, topics: set[Hashable]) -> None:
        """Drop `topics` from the queue, so that no old message arrives after a newer one."""
        for delivery in self._queue:
            delivery.topics -= topics

    def peek(self, now: float) -> PartialDelivery | None:
        """Return the first delivery, after discarding superseded and expired ones."""
        while self._queue:
            delivery = self._queue[0]
            if delivery.topics and now - delivery.sent_at < _PARTIAL_DELIVERY_TTL_SECONDS:
                return delivery
            self._queue.popleft()
        return None

    def record_success(self) -> None:
        """Remove the first delivery, and reset the backoff."""
        self._queue.popleft()
        self.backoff = Backoff()

    def record_failure(self, now: float, retry_after_seconds: float) -> None:
        """Move the first delivery to the end, and extend the backoff."""
        self._queue.rotate(-1)
        self.backoff.record_failure(now, retry_after_seconds)


class NotificationDispatcher(threading.Thread):
    """The thread that sends the notifications of one `receiver`."""

    def __init__(
        self,
        receiver: Receiver,
        store: NotificationStateStore,
        get_snapshot: Callable[[], Snapshot],
        options: NotificationOptions,
    ) -> None:
        super().__init__(name=f"notify {receiver.name}", daemon=True)
        self.delivery_counts = {(receiver.name, "sent"): 0, (receiver.name, "failed"): 0}
        self._receiver = receiver
        self._store = store
        self._get_snapshot = get_snapshot
        self._external_url = options.external_url
        self._enabled_events = _get_enabled_events(receiver, options)
        self._is_batching = receiver.is_rate_limited and not receiver.is_incident_service
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._debouncer = Debouncer()
        self._run_keys: set[RunKey] = set()
        self._processed_runs: set[RunSnapshot] = set()  # These need no further notification.
        self._send_times: dict[NotificationEvent | None, deque[float]] = defaultdict(
            lambda: deque(maxlen=_BATCH_THRESHOLD)
        )
        self._backoff = Backoff()
        self._partial_deliveries = PartialDeliveryQueue()
        self._next_due_time = math.inf  # Of the earliest deferred notification or retry.

    def wake(self) -> None:
        """Signal that the snapshot has changed."""
        if not self._wake_event.is_set():  # This is called for every row, and `set` takes a lock.
            self._wake_event.set()

    def stop(self) -> None:
        """Request a final dispatch, after which the thread exits."""
        self._stop_event.set()
        self._wake_event.set()

    def run(self) -> None:
        while not self._stop_event.is_set():
            self._wake_event.clear()
            self._run_once()
            if not self._stop_event.wait(_MIN_INTERVAL_SECONDS):
                self._wake_event.wait(min(self._next_due_time - time.time(), _MAX_INTERVAL_SECONDS))
        # An --on-critical command may have caused the shutdown, and its cause must still be sent.
        self._run_once(is_final=True)

    def dispatch_pending(self, is_final: bool = False) -> None:
        """Send and record all due notifications, stopping at the first failure.

        With `is_final`, the backoff is ignored, and only storage incidents are debounced.
        """
        while self._dispatch_next(is_final):
            pass

    def _run_once(self, is_final: bool = False) -> None:
        try:
            self.dispatch_pending(is_final)
        except Exception:  # A bug must not end the thread, and with it all notifications.
            logger.exception("%s: unexpected error", self._receiver.name)

    def _dispatch_next(self, is_final: bool) -> bool:
        """Send the next message, and return whether more may be due."""
        snapshot = self._get_snapshot()
        now = snapshot.timestamp
        self._update_run_keys(snapshot)
        if self._backoff.is_waiting(now) and not is_final:
            self._next_due_time = self._backoff.retry_at
            return False
        self._next_due_time = math.inf
        targets = iter_incident_targets(snapshot, self._processed_runs)
        if self._receiver.run_patterns:
            targets = (target for target in targets if self._is_subscribed(target, snapshot))
        if not (due_notifications := self._get_due_notifications(targets, now, is_final)):
            return self._retry_partial_delivery(now, is_final)
        due_targets = {pending.target.key: pending.target for pending in due_notifications}
        with self._store.acquire_lock():
            # Plan again, since another daemon may have sent some of them in the meantime.
            due_notifications = self._get_due_notifications(due_targets.values(), now, is_final)
            for pending in due_notifications:
                if pending.event is None:
                    self._store.update_notifications(pending.target.key, pending.state_updates)
            batches = self._group_into_batches(due_notifications, now)
            if self._receiver.is_rate_limited:  # Delivery is slow, so plan again after each.
                batches = batches[:1]
            return bool(batches) and all(self._send_batch(batch, now) for batch in batches)

    def _is_subscribed(self, target: IncidentTarget, snapshot: Snapshot) -> bool:
        """Return whether `target` is one of the receiver's runs, or a root that contains one."""
        root_name, run_name = target.key
        if run_name:
            return self._matches_run_patterns(run_name)
        return not target.incidents or any(
            run.root == root_name and self._matches_run_patterns(run.name) for run in snapshot.runs
        )

    def _matches_run_patterns(self, run_name: str) -> bool:
        return any(fnmatchcase(run_name, pattern) for pattern in self._receiver.run_patterns)

    def _update_run_keys(self, snapshot: Snapshot) -> None:
        """Track which runs exist, and update the state of those that no longer do."""
        root_names = {root.name for root in snapshot.roots}
        run_keys = {(root_name, "") for root_name in root_names}
        run_keys |= {(run.root, run.name) for run in snapshot.runs}
        run_keys |= {(error.root, error.run or ".") for error in snapshot.errors}
        self._debouncer.observe_snapshot(snapshot, run_keys)
        self._processed_runs.intersection_update(snapshot.runs)
        if deleted_keys := list(filter(self._store.get_notifications, self._run_keys - run_keys)):
            with self._store.acquire_lock():  # A new run with the same name inherits no state.
                for key in deleted_keys:
                    self._store.mark_deleted(key)
        self._run_keys = run_keys
        if snapshot.is_ready:
            self._store.prune_entries(root_names, active_keys=run_keys)

    def _get_due_notifications(
        self, targets: Iterable[IncidentTarget], now: float, is_final: bool
    ) -> list[PendingNotification]:
        """Return what is due for `targets`, and lower `_next_due_time` for what is deferred."""
        due_notifications = []
        for target in targets:
            notifications = plan_notifications(target, self._store, self._enabled_events, now)
            if target.run:
                if notifications or any(
                    incident.is_storage_incident for incident in target.incidents
                ):
                    self._processed_runs.discard(target.run)
                else:
                    self._processed_runs.add(target.run)
            for pending in notifications:
                if (due_time := self._get_due_time(pending, now, is_final)) <= now:
                    due_notifications.append(pending)
                else:
                    self._next_due_time = min(self._next_due_time, due_time)
        return due_notifications

    def _get_due_time(self, pending: PendingNotification, now: float, is_final: bool) -> float:
        event, incident = pending.event, pending.incident
        if event is None:
            return 0
        # At exit, only storage incidents are delayed: an unreadable file may still be completed.
        is_immediate = is_final and not (incident and incident.is_storage_incident)
        due_time = 0 if is_immediate else self._debouncer.get_earliest_send_time(pending)
        if not self._receiver.is_rate_limited:
            return due_time
        if (
            self._is_batching
            and not is_immediate
            and self._count_recent_sends(event, now) >= _BATCH_THRESHOLD
        ):
            is_urgent = event in URGENT_INCIDENT_TYPES
            interval = _URGENT_BATCH_INTERVAL_SECONDS if is_urgent else _BATCH_INTERVAL_SECONDS
            due_time = max(due_time, self._send_times[event][-1] + interval)
        return max(due_time, pending.not_before)

    def _count_recent_sends(self, event: NotificationEvent, now: float) -> int:
        return sum(
            0 <= now - sent_at < _BATCH_WINDOW_SECONDS for sent_at in self._send_times[event]
        )

    def _group_into_batches(
        self, notifications: list[PendingNotification], now: float
    ) -> list[list[PendingNotification]]:
        """Return one batch for each message, in send order. State-only updates are omitted."""
        batches: list[list[PendingNotification]] = []
        for event in EVENTS_BY_SEVERITY:
            group = [pending for pending in notifications if pending.event is event]
            group.sort(key=lambda pending: pending.target.key)
            recent_count = len(group) + self._count_recent_sends(event, now)
            if group and recent_count >= _BATCH_THRESHOLD and self._is_batching:
                batches.append(group)
            else:
                batches += [[pending] for pending in group]
        rotation_count = max(self._backoff.failure_count - _FAILURES_BEFORE_ROTATION, 0)
        start_index = rotation_count % max(len(batches), 1)
        return batches[start_index:] + batches[:start_index]

    def _send_batch(self, batch: list[PendingNotification], now: float) -> bool:
        """Send `batch` as one message, and return whether any target accepted it."""
        receiver = self._receiver
        if len(batch) > 1:
            message = build_batch_message(batch, self._external_url, now, receiver.max_body_length)
        else:
            message = build_message(batch[0], self._external_url, now)
        delivered_targets: set[str] = set()
        result = self._deliver_message(message, delivered_targets)
        if result is DeliveryResult.FAILED:
            self._backoff.record_failure(now, receiver.retry_after_seconds)
            self._next_due_time = self._backoff.retry_at
            logger.warning(
                "could not notify %s: %s; retrying in %d s",
                receiver.name,
                message.title,
                round(self._backoff.retry_at - now),
            )
            return False
        topics: set[Hashable] = set()
        for pending in batch:
            self._store.update_notifications(pending.target.key, pending.state_updates)
            self._send_times[pending.event].append(now)
            topics.update((pending.target.key, name) for name in pending.state_updates)
        self._backoff = Backoff()
        self.delivery_counts[receiver.name, "sent"] += 1
        logger.info("notified %s: %s", receiver.name, message.title)
        self._partial_deliveries.supersede_topics(topics)
        if result is DeliveryResult.PARTIALLY_SENT:
            logger.warning("%s: some targets rejected the message; retrying them", receiver.name)
            delivery = PartialDelivery(message, now, delivered_targets, topics)
            self._partial_deliveries.add(delivery, receiver.retry_after_seconds)
        return True

    def _retry_partial_delivery(self, now: float, is_final: bool) -> bool:
        """Resend one message to the targets that rejected it, and return whether all accepted."""
        queue, receiver = self._partial_deliveries, self._receiver
        if not (delivery := queue.peek(now)):
            return False
        if is_final or not queue.backoff.is_waiting(now):
            message = delivery.message
            if self._deliver_message(message, delivery.delivered_targets) is DeliveryResult.SENT:
                queue.record_success()
                logger.info(
                    "notified the remaining targets of %s: %s", receiver.name, message.title
                )
                return True
            queue.record_failure(now, receiver.retry_after_seconds)
        self._next_due_time = min(self._next_due_time, queue.backoff.retry_at)
        return False

    def _deliver_message(
        self, message: NotificationMessage, delivered_targets: set[str]
    ) -> DeliveryResult:
        try:
            result = self._receiver.deliver(message, delivered_targets)
        except Exception:  # Not logged, since its text could contain the URL.
            result = DeliveryResult.FAILED
        if result is not DeliveryResult.SENT:
            self.delivery_counts[self._receiver.name, "failed"] += 1
        return result


def create_dispatchers(
    options: NotificationOptions, registry: RunRegistry
) -> list[NotificationDispatcher]:
    """Create an unstarted dispatcher for each receiver in `options`.

    Raises `UserError` if a receiver is invalid, or the state directory is under a watched path.
    """
    if not (receivers := create_receivers(options)):
        return []
    directory = get_state_directory(options)
    for root in registry.roots:
        if directory.is_relative_to(root.real_path or root.path):
            raise UserError(
                f"state directory {directory} is under the watched path {root.name}, "
                "which is never written to; pass another --state-dir"
            )
    return [
        NotificationDispatcher(
            receiver,
            NotificationStateStore(directory, receiver.identity),
            registry.get_snapshot,
            options,
        )
        for receiver in receivers
    ]


def _get_enabled_events(receiver: Receiver, options: NotificationOptions) -> set[NotificationEvent]:
    if receiver.is_critical_only:
        return {IncidentType.CRITICAL_FINDING}
    events = set(EVENTS_BY_SEVERITY)
    if not options.notify_on_warning:
        events.remove(IncidentType.WARNING)
    if not options.notify_on_end or receiver.is_incident_service:  # It would trigger an alert.
        events.remove(ResolutionType.ENDED)
    return events
