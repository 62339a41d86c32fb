"""The notifications last sent to one receiver about each run.

Each run has a small JSON file, and daemons that share a state directory synchronize through a lock
file. A missing or corrupt file causes at most a repeated message. docs/notifications.md describes
the format.
"""

import hashlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
lazy from filelock import FileLock

from watcher.incidents.fingerprint import CheckpointMtime, Fingerprint, KeyStepValue
from watcher.incidents.incident import RunKey
from watcher.storage.local import atomic_write

logger = logging.getLogger(__name__)

_RETENTION_SECONDS = 30 * 24 * 3600
# Longer than a delivery, but finite, so that a suspended daemon cannot block the others.
_LOCK_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class SentNotification:
    """The latest notification about one incident name in one run."""

    fingerprint: Fingerprint
    send_times: tuple[float, ...] = ()  # The Unix times of the last few messages.
    resolved_at: float | None = None  # The time of the write that resolved the incident.
    alert_key: str | None = field(default=None, compare=False)  # Its ID in an incident service.


@dataclass(frozen=True)
class _StateEntry:
    """The content of one state file."""

    updated_at: float
    notifications: Mapping[str, SentNotification] = frozendict()  # By `Incident.name`.
    is_deleted: bool = False  # The run no longer has this key, but may reappear under another.

    @property
    def index_keys(self) -> set[Hashable]:
        return {
            index_key
            for notification in self.notifications.values()
            for index_key in notification.fingerprint.index_keys
        }


class NotificationStateStore:
    """The persistent notification state of one receiver, with an in-memory cache."""

    def __init__(self, state_directory: Path, receiver_identity: str) -> None:
        self._directory = state_directory / "sent" / _hash_text(receiver_identity)
        self._lock_path = self._directory / "lock"
        self._entries: dict[RunKey, _StateEntry] = {}
        self._file_versions: dict[str, tuple[int, int]] = {}  # File name to (inode, mtime_ns).
        self._fingerprint_index: dict[Hashable, set[RunKey]] = defaultdict(set)
        self.created_at = time.time()  # When any daemon first used this receiver.
        with suppress(OSError):  # The first write logs the error.
            self._create_directory()
            self.created_at = self._lock_path.stat().st_mtime
        self._load_changed_files()

    def get_notifications(self, key: RunKey) -> Mapping[str, SentNotification]:
        """Return the notifications sent about the run `key`, by incident name."""
        entry = self._entries.get(key)
        return entry.notifications if entry and not entry.is_deleted else {}

    def find_similar_notifications(
        self, name: str, fingerprint: Fingerprint
    ) -> Iterator[tuple[SentNotification, bool]]:
        """Yield the notifications called `name`, of any run, that may match `fingerprint`.

        Each is paired with whether its run is deleted.
        """
        keys = {
            key
            for index_key in fingerprint.index_keys
            for key in self._fingerprint_index.get(index_key, ())
        }
        for key in keys:
            if name in (entry := self._entries[key]).notifications:
                yield entry.notifications[name], entry.is_deleted

    def update_notifications(self, key: RunKey, updates: Mapping[str, SentNotification]) -> None:
        """Merge `updates` into the notifications of the run `key`, and write its state file."""
        notifications = {**self.get_notifications(key), **updates}
        self._write_entry(key, _StateEntry(time.time(), notifications))

    def mark_deleted(self, key: RunKey) -> None:
        """Detach the notifications from `key`. `find_similar_notifications` still returns them."""
        if self.get_notifications(key):
            self._write_entry(key, replace(self._entries[key], is_deleted=True))

    def prune_entries(self, root_names: Collection[str], active_keys: Collection[RunKey]) -> None:
        """Delete the expired entries under `root_names`, except for `active_keys`.

        Entries under other roots may belong to another daemon.
        """
        cutoff_time = time.time() - _RETENTION_SECONDS
        for key, entry in list(self._entries.items()):
            if entry.updated_at < cutoff_time and key[0] in root_names and key not in active_keys:
                self._evict_entry(key)
                with suppress(OSError):
                    self._get_entry_path(key).unlink()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other daemons and load their updates. If locking fails, continue unlocked."""
        with ExitStack() as stack:
            with suppress(OSError):  # Includes `filelock.Timeout`.
                self._create_directory()
                # The lock file must never be replaced, since its mtime is `created_at`.
                lock = FileLock(
                    self._lock_path,
                    timeout=_LOCK_TIMEOUT_SECONDS,
                    fallback_to_soft=False,
                    preserve_lock_file=True,
                )
                stack.enter_context(lock)
            self._load_changed_files()
            yield

    def _create_directory(self) -> None:
        self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            self._lock_path.touch(exist_ok=False)

    def _get_entry_path(self, key: RunKey) -> Path:
        return self._directory / f"{_hash_text(json.dumps(key))}.json"

    def _write_entry(self, key: RunKey, entry: _StateEntry) -> None:
        self._cache_entry(key, entry)
        try:
            with atomic_write(self._get_entry_path(key)) as stream:
                stream.write(_encode_entry(key, entry))
        except OSError as error:
            logger.warning("cannot record a notification, so a restart will repeat it: %s", error)

    def _cache_entry(self, key: RunKey, entry: _StateEntry) -> None:
        self._evict_entry(key)
        self._entries[key] = entry
        for index_key in entry.index_keys:
            self._fingerprint_index[index_key].add(key)

    def _evict_entry(self, key: RunKey) -> None:
        if (entry := self._entries.pop(key, None)) is None:
            return
        for index_key in entry.index_keys:
            self._fingerprint_index[index_key].remove(key)
            if not self._fingerprint_index[index_key]:
                del self._fingerprint_index[index_key]

    def _load_changed_files(self) -> None:
        with suppress(OSError), os.scandir(self._directory) as files:
            for file in files:
                if file.name.endswith(".json"):
                    self._load_file(file)

    def _load_file(self, file: os.DirEntry[str]) -> None:
        try:
            version = file.inode(), file.stat().st_mtime_ns
            if self._file_versions.get(file.name) != version:
                self._file_versions[file.name] = version
                self._cache_entry(*_decode_entry(Path(file).read_bytes()))
        except OSError, ValueError, msgspec.ValidationError:
            logger.warning(
                "%s is corrupt or has a newer format; a notification may be repeated", file.path
            )


# The stored formats. Their keys are released, so each one that differs from its field is explicit.


class _StoredFingerprint(msgspec.Struct):
    timestamp: float = msgspec.field(name="taken")
    step: int
    last_write_time: float = msgspec.field(name="written")
    metric_samples: tuple[KeyStepValue, ...] = msgspec.field(name="marks")
    checkpoint_mtimes: tuple[CheckpointMtime, ...] = msgspec.field(name="saves", default=())
    attempt_id: str | None = msgspec.field(name="attempt", default=None)
    resume_steps: tuple[int, ...] | None = msgspec.field(name="resumes", default=None)
    inode: int | None = None


class _StoredNotification(msgspec.Struct, omit_defaults=True):
    fingerprint: _StoredFingerprint
    send_times: tuple[float, ...] = msgspec.field(name="times")
    resolved_at: float | None = msgspec.field(name="over")
    alert_key: str | None = None  # Set only if the alert was triggered under another run key.


class _StateFileV2(msgspec.Struct, tag_field="version", tag=2):
    root: str
    run: str
    updated_at: float = msgspec.field(name="time")
    notifications: dict[str, _StoredNotification] = msgspec.field(name="sent")
    is_deleted: bool = msgspec.field(name="gone")


class _StateFileV1(msgspec.Struct, tag_field="version", tag=1):
    """Written by release 0.1.0, which stored only the latest message."""

    root: str
    run: str
    sent_at: float = msgspec.field(name="time")
    event: str
    step: int
    last_write_time: float = msgspec.field(name="written")
    metric_samples: tuple[KeyStepValue, ...] = msgspec.field(name="marks")


def _encode_entry(key: RunKey, entry: _StateEntry) -> bytes:
    notifications = {
        str(name): _StoredNotification(
            _encode_fingerprint(notification.fingerprint),
            notification.send_times,
            notification.resolved_at,
            None
            if notification.alert_key == derive_alert_key(key, name)
            else notification.alert_key,
        )
        for name, notification in entry.notifications.items()
    }
    state_file = _StateFileV2(*key, entry.updated_at, notifications, entry.is_deleted)
    # msgspec's own JSON codec rejects the lone surrogates of a path that is not UTF-8.
    return json.dumps(msgspec.to_builtins(state_file, enc_hook=float)).encode()


def _decode_entry(content: bytes) -> tuple[RunKey, _StateEntry]:
    state_file: _StateFileV1 | _StateFileV2 = msgspec.convert(
        json.loads(content), _StateFileV1 | _StateFileV2
    )
    key = state_file.root, state_file.run
    if isinstance(state_file, _StateFileV1):
        return key, _migrate_v1_entry(state_file)
    notifications = {
        name: SentNotification(
            _decode_fingerprint(stored.fingerprint),
            stored.send_times,
            stored.resolved_at,
            stored.alert_key or derive_alert_key(key, name),
        )
        for name, stored in state_file.notifications.items()
    }
    return key, _StateEntry(state_file.updated_at, notifications, state_file.is_deleted)


def _migrate_v1_entry(state_file: _StateFileV1) -> _StateEntry:
    sent_at = state_file.sent_at
    if state_file.event == "recovered":
        return _StateEntry(sent_at)
    fingerprint = Fingerprint(
        timestamp=sent_at,
        step=state_file.step,
        last_write_time=state_file.last_write_time,
        metric_samples=state_file.metric_samples,
    )
    return _StateEntry(sent_at, {state_file.event: SentNotification(fingerprint, (sent_at,))})


def _encode_fingerprint(fingerprint: Fingerprint) -> _StoredFingerprint:
    return _StoredFingerprint(
        timestamp=fingerprint.timestamp,
        step=fingerprint.step,
        last_write_time=fingerprint.last_write_time,
        metric_samples=fingerprint.metric_samples,
        checkpoint_mtimes=fingerprint.checkpoint_mtimes,
        attempt_id=fingerprint.attempt_id,
        resume_steps=fingerprint.resume_steps,
        inode=fingerprint.inode,
    )


def _decode_fingerprint(stored: _StoredFingerprint) -> Fingerprint:
    return Fingerprint(
        timestamp=stored.timestamp,
        step=stored.step,
        last_write_time=stored.last_write_time,
        metric_samples=stored.metric_samples,
        checkpoint_mtimes=stored.checkpoint_mtimes,
        attempt_id=stored.attempt_id,
        resume_steps=stored.resume_steps,
        inode=stored.inode,
    )


def derive_alert_key(key: RunKey, name: str) -> str:
    """Return the ID in an incident service for a new incident `name` of the run `key`."""
    return _hash_text("\0".join([*key, name]))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
