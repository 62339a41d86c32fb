"""Decide which notifications a receiver needs, and how long to debounce each."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from watcher.errors import ErrorReason
from watcher.incidents.fingerprint import Fingerprint
from watcher.incidents.incident import (
    URGENT_INCIDENT_TYPES,
    Incident,
    IncidentTarget,
    IncidentType,
    RunKey,
)
from watcher.notifications.state import NotificationStateStore, SentNotification, derive_alert_key
from watcher.runs.models import RunSnapshot, RunState, Snapshot
from watcher.runs.timestamps import (
    MAX_COPY_WAIT_SECONDS,
    count_copied_checkpoints,
    estimate_copy_end_time,
    is_copied_run,
)


class ResolutionType(StrEnum):
    """The events that are not incidents. "ended" appears in the notification state."""

    REACHABLE = "reachable"
    READABLE = "readable"
    RECOVERED = "recovered"
    ENDED = "ended"


type NotificationEvent = IncidentType | ResolutionType

EVENTS_BY_SEVERITY: list[NotificationEvent] = [*IncidentType, *ResolutionType]
# A run is flapping after this many messages about one incident name within the flap window.
FLAP_MESSAGE_COUNT = 3

_URGENT_FLAP_WINDOW_SECONDS = 3600
_FLAP_WINDOW_SECONDS = 6 * 3600
_JOB_INCIDENT_TYPES = (*URGENT_INCIDENT_TYPES, IncidentType.STALLED)
_STORAGE_RESOLUTIONS = {
    IncidentType.UNREACHABLE: ResolutionType.REACHABLE,
    IncidentType.UNREADABLE: ResolutionType.READABLE,
    IncidentType.CONCURRENT_WRITERS: None,
}

# A root's first scan may list a run twice, or without all of its files.
_FIRST_SCAN_DELAY_SECONDS = 5
# A quick recurrence may come from two jobs that write alternately, which is soon detected.
_RECURRENCE_DELAY_SECONDS = 30
_MIN_DURATION_SECONDS = {IncidentType.UNREACHABLE: 600, IncidentType.UNREADABLE: 60}
# These errors can affect an old file, so its mtime does not show when they began.
_TRANSIENT_REASONS = (ErrorReason.IO, ErrorReason.HUNG)


@dataclass(frozen=True)
class PendingNotification:
    """A message that has yet to be sent, with the state to store after its delivery."""

    target: IncidentTarget
    state_updates: Mapping[str, SentNotification]
    event: NotificationEvent | None = None  # None to update the state without sending a message.
    incident: Incident | None = None
    not_before: float = 0  # A Unix time, which is in the future while the run is flapping.
    flapping_until: float = 0  # The `not_before` of the messages after this one.
    previously_resolved_at: float | None = None  # Set if the same incident has recurred.


def plan_notifications(
    target: IncidentTarget,
    store: NotificationStateStore,
    enabled_events: Collection[NotificationEvent],
    now: float,
) -> list[PendingNotification]:
    """Return the difference between the incidents of `target` and what `store` records as sent."""
    if target.run and is_copied_run(target.run, since=store.created_at):
        return []
    return list(_NotificationPlanner(target, store, enabled_events, now).iter_notifications())


class _NotificationPlanner:
    """One comparison of a target with its notification state."""

    def __init__(
        self,
        target: IncidentTarget,
        store: NotificationStateStore,
        enabled_events: Collection[NotificationEvent],
        now: float,
    ) -> None:
        self._target = target
        self._store = store
        self._enabled_events = enabled_events
        self._now = now
        self._sent_by_name = store.get_notifications(target.key)
        self._unresolved_by_name = {
            name: notification
            for name, notification in self._sent_by_name.items()
            if notification.resolved_at is None
        }
        self._active_names = {incident.name for incident in target.incidents}

    def iter_notifications(self) -> Iterator[PendingNotification]:
        run = self._target.run
        for incident in self._target.incidents:
            if incident.type not in self._enabled_events:
                continue
            if incident.is_storage_incident:
                yield from self._plan_storage_incident(incident)
            elif run:
                yield from self._plan_run_incident(incident, run)
        for name, event in _STORAGE_RESOLUTIONS.items():
            if name in self._unresolved_by_name and name not in self._active_names:
                yield self._build_resolution([name], event, self._now)
        if run and run.timing.is_recent and self._active_names.isdisjoint(_JOB_INCIDENT_TYPES):
            yield from self._plan_healthy_run(run)

    def _plan_storage_incident(self, incident: Incident) -> Iterator[PendingNotification]:
        name = incident.name
        if name in self._unresolved_by_name or incident.is_stale(self._now):
            return
        fingerprint = Fingerprint(self._now, last_write_time=incident.since)
        for candidate, is_deleted in self._store.find_similar_notifications(name, fingerprint):
            if is_deleted:  # The run was renamed, so its state moves to the new key.
                yield PendingNotification(self._target, {name: candidate})
                return
        yield self._build_notification(name, incident.type, incident, fingerprint)

    def _plan_run_incident(
        self, incident: Incident, run: RunSnapshot
    ) -> Iterator[PendingNotification]:
        is_stall = incident.type is IncidentType.STALLED
        if is_stall and self._is_idle_since_notification(run, URGENT_INCIDENT_TYPES):
            return  # The cause was already reported, even if the affected files were deleted.
        name = incident.name
        previous = self._sent_by_name.get(name)
        if previous and self._is_duplicate(previous, incident, run):
            if previous.resolved_at is None and previous.fingerprint.needs_refresh(run):
                yield self._build_state_update(name, previous, Fingerprint.from_run(run, self._now))
            return
        fingerprint = Fingerprint.from_run(run, self._now)
        for origin in self._find_origins(name, fingerprint, run):
            if origin is not previous and self._is_duplicate(origin, incident, run):
                yield self._build_state_update(name, origin, fingerprint)
                return
        pending = self._build_notification(name, incident.type, incident, fingerprint)
        if (
            previous
            and previous.resolved_at
            and previous.fingerprint.matches_incident(incident, run)
        ):
            pending = replace(pending, previously_resolved_at=previous.resolved_at)
        yield pending

    def _plan_healthy_run(self, run: RunSnapshot) -> Iterator[PendingNotification]:
        names = [name for name in _JOB_INCIDENT_TYPES if name in self._unresolved_by_name]
        state, write_time = run.timing.state, run.timing.last_write_time
        if not names:
            has_ended = state in (RunState.FINISHED, RunState.STOPPED)
            if has_ended and ResolutionType.ENDED in self._enabled_events:
                yield from self._plan_run_end(run)
            return
        # Deleting the affected checkpoints is not a recovery, nor is starting or canceling a job.
        if self._is_alternating(run) or self._is_idle_since_notification(run, names):
            return
        incident_steps = {self._unresolved_by_name[name].fingerprint.step for name in names}
        if state is RunState.STOPPED and run.metadata.global_step in incident_steps:
            yield self._build_resolution(names, None, write_time)
        elif run.attempt.has_own_rows:
            yield self._build_resolution(names, ResolutionType.RECOVERED, write_time)

    def _plan_run_end(self, run: RunSnapshot) -> Iterator[PendingNotification]:
        name, fingerprint = ResolutionType.ENDED, Fingerprint.from_run(run, self._now)
        candidates = [self._sent_by_name[name]] if name in self._sent_by_name else []
        candidates += self._find_origins(name, fingerprint, run)
        # A stopped job can log one step after its last checkpoint, which is not a second end.
        is_duplicate = any(
            run.metadata.global_step <= candidate.fingerprint.step + 1
            and candidate.fingerprint.matches_attempt(run, onset_step=0)
            for candidate in candidates
        )
        if not is_duplicate:
            yield self._build_notification(name, ResolutionType.ENDED, None, fingerprint)

    def _find_origins(
        self, name: str, fingerprint: Fingerprint, run: RunSnapshot
    ) -> Iterator[SentNotification]:
        """Yield what was sent about `run` under another key, or about the run that it copies."""
        # The runs of a sweep can have equal values, so search by those only for a likely copy.
        is_likely_copy = count_copied_checkpoints(run) > 0
        query = fingerprint if is_likely_copy else replace(fingerprint, metric_samples=())
        for candidate, _ in self._store.find_similar_notifications(name, query):
            notified_at = max(candidate.send_times, default=0)
            if candidate.fingerprint.is_origin_of(fingerprint, run, notified_at):
                yield candidate

    def _is_duplicate(
        self, previous: SentNotification, incident: Incident, run: RunSnapshot
    ) -> bool:
        """Return whether the notification `previous` already reported `incident`."""
        resolved_at = previous.resolved_at
        if self._is_alternating(run):
            return resolved_at is None or incident.step <= previous.fingerprint.step
        # Another daemon may have recorded the resolution before this one's snapshot shows it.
        has_recurred = resolved_at is not None and run.timing.last_write_time >= resolved_at
        return not has_recurred and previous.fingerprint.matches_incident(incident, run)

    def _is_alternating(self, run: RunSnapshot) -> bool:
        """Return whether `run` switches between concurrent writers. An attempt ID prevents that."""
        return IncidentType.CONCURRENT_WRITERS in self._active_names and run.attempt.id is None

    def _is_idle_since_notification(self, run: RunSnapshot, names: Collection[str]) -> bool:
        """Return whether `run` has written nothing since one of the incidents `names` was sent."""
        return any(
            run.timing.last_write_time <= notification.fingerprint.last_write_time
            for name in names
            if (notification := self._unresolved_by_name.get(name))
        )

    def _is_resolved_under_alias(self, name: str) -> bool:
        """Return whether a daemon with another key for this directory recorded the resolution."""
        notification = self._unresolved_by_name[name]
        if not (inode := notification.fingerprint.inode):
            return False
        query = replace(notification.fingerprint, metric_samples=())
        return any(
            candidate.resolved_at
            and candidate.send_times == notification.send_times
            and candidate.fingerprint.inode == inode
            for candidate, _ in self._store.find_similar_notifications(name, query)
        )

    def _get_alert_key(self, name: str) -> str:
        """Return the key of the unresolved alert `name`, which survives a rename, or a new key."""
        unresolved = self._unresolved_by_name.get(name)
        return (unresolved and unresolved.alert_key) or derive_alert_key(self._target.key, name)

    def _build_state_update(
        self, name: str, notification: SentNotification, fingerprint: Fingerprint
    ) -> PendingNotification:
        state_updates = {name: replace(notification, fingerprint=fingerprint)}
        return PendingNotification(self._target, state_updates)

    def _build_notification(
        self,
        name: str,
        event: NotificationEvent,
        incident: Incident | None,
        fingerprint: Fingerprint,
    ) -> PendingNotification:
        previous_times = self._sent_by_name[name].send_times if name in self._sent_by_name else ()
        send_times = (*previous_times, self._now)[-FLAP_MESSAGE_COUNT:]
        return PendingNotification(
            self._target,
            {name: SentNotification(fingerprint, send_times, alert_key=self._get_alert_key(name))},
            event,
            incident,
            not_before=_get_flap_end_time(name, previous_times),
            flapping_until=_get_flap_end_time(name, send_times),
        )

    def _build_resolution(
        self, names: Collection[str], event: NotificationEvent | None, resolved_at: float
    ) -> PendingNotification:
        """Resolve the incidents `names`.

        This is deferred while the run is flapping, so that its latest message is the incident.
        """
        run, state_updates = self._target.run, {}
        for name in names:
            notification = self._unresolved_by_name[name]
            fingerprint = notification.fingerprint
            if run:
                fingerprint = fingerprint.with_current_mtimes(run)
            state_updates[name] = SentNotification(
                fingerprint, notification.send_times, resolved_at, self._get_alert_key(name)
            )
        not_before = max(_get_flap_end_time(name, state_updates[name].send_times) for name in names)
        if event not in self._enabled_events or all(map(self._is_resolved_under_alias, names)):
            event = None
        return PendingNotification(self._target, state_updates, event, not_before=not_before)


class Debouncer:
    """Delays notifications about conditions that may be transient."""

    def __init__(self) -> None:
        self._first_seen_times: dict[Hashable, float] = {}
        self._loading_roots: set[str] = set()

    def observe_snapshot(self, snapshot: Snapshot, run_keys: set[RunKey]) -> None:
        """Record when each of `run_keys`, and each run's scan errors, first appeared."""
        error_keys = {("error", error.root, error.run) for error in snapshot.errors}
        keys = run_keys | error_keys
        if keys != self._first_seen_times.keys():
            self._first_seen_times = {
                key: self._first_seen_times.get(key, snapshot.timestamp) for key in keys
            }
        self._loading_roots = {root.name for root in snapshot.roots if not root.is_loaded}

    def get_earliest_send_time(self, pending: PendingNotification) -> float:
        """Return the Unix time from which `pending` may be sent."""
        (key, run, _), incident = pending.target, pending.incident
        if incident and incident.type in _MIN_DURATION_SECONDS:
            first_seen_time = self._first_seen_times.get(("error", *key), incident.since)
            start_time = first_seen_time
            if incident.kind not in _TRANSIENT_REASONS:
                start_time = min(first_seen_time, incident.since)
            return max(
                start_time + _MIN_DURATION_SECONDS[incident.type],
                first_seen_time + MAX_COPY_WAIT_SECONDS,  # A file being copied looks truncated.
            )
        if pending.previously_resolved_at:
            return pending.previously_resolved_at + _RECURRENCE_DELAY_SECONDS
        if (root_name := key[0]) in self._loading_roots:
            return self._first_seen_times[root_name, ""] + _FIRST_SCAN_DELAY_SECONDS
        return estimate_copy_end_time(run, self._first_seen_times[key]) if run else 0


def _get_flap_end_time(name: str, send_times: tuple[float, ...]) -> float:
    """Return the Unix time at which the incident `name` stops flapping, or 0 if it never did."""
    if len(send_times) < FLAP_MESSAGE_COUNT:
        return 0
    is_urgent = name in URGENT_INCIDENT_TYPES
    window_seconds = _URGENT_FLAP_WINDOW_SECONDS if is_urgent else _FLAP_WINDOW_SECONDS
    return send_times[-FLAP_MESSAGE_COUNT] + window_seconds
