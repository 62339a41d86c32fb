"""Keep the copies of one run verified, and apply the decisions of the retention policy."""

import errno
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from watcher.checkpoints.models import CopyKey
from watcher.checkpoints.store import (
    RetentionStore,
    RunIdentity,
    describe_link_error,
    find_runs_by_inode,
)
from watcher.checkpoints.validation import CheckpointCacheEntry
from watcher.storage.base import Storage
from watcher.text import escape_unprintable

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 30
_RACE_RETRY_SECONDS = 1


class SelectedCheckpoint(NamedTuple):
    """An original or a copy."""

    step: int
    entry: CheckpointCacheEntry


class CheckpointRetainer:
    """Creates and releases the copies of one run, and detects when a copy is modified.

    No method raises `OSError`: a failure sets `error_message` and `retry_time`.
    """

    def __init__(
        self, storage: Storage, retention_directory: Path, run: RunIdentity, is_writable: bool
    ) -> None:
        self.is_writable = is_writable
        self.copies: dict[CopyKey, CheckpointCacheEntry] = {}  # The unmodified copies.
        self.modified_copies: dict[CopyKey, CheckpointCacheEntry] = {}
        self.error_message: str | None = None
        self.retry_time = math.inf
        self._storage = storage
        self._retention_directory = retention_directory
        self._run = run
        self._store: RetentionStore | None = None
        self._version: object = None
        self._original_steps: Collection[int | None] = ()

    @property
    def retained_bytes(self) -> int:
        return self._store.retained_bytes if self._store else 0

    @property
    def next_check_time(self) -> float:
        return min([self.retry_time, *(copy.next_check_time for copy in self.copies.values())])

    def find_renamed_retainers(self) -> list[CheckpointRetainer]:
        """Return read-only retainers of the copies that were created before the run was renamed.

        Those copies are not moved, because a notification may contain their paths.
        """
        return [
            CheckpointRetainer(self._storage, self._retention_directory, run, is_writable=False)
            for run in find_runs_by_inode(self._retention_directory, self._run.inode)
            if run != self._run
        ]

    def verify_copies(
        self, version: object, original_steps: Collection[int | None], now: float
    ) -> None:
        """Reload `copies`, omitting the modified ones.

        `version` changes when the run's checkpoints do, and `original_steps` are their steps.
        """
        if version == self._version and now < self.next_check_time:
            return
        self._version, self._original_steps = version, original_steps
        if not self.is_writable:
            self._store, self.retry_time = None, math.inf
        with self._record_errors(now):
            store = self._store or RetentionStore(self._retention_directory, self._run)
            self._store = store
            if self.is_writable:
                with store.acquire_lock():
                    self._refresh_copies(store, now)
            else:
                self._refresh_copies(store, now)

    def find_copy(self, checkpoint: SelectedCheckpoint) -> CopyKey | None:
        """Return the complete copy of `checkpoint`. Another rank may have added a file since."""
        step, entry = checkpoint
        for key, copy in self.copies.items():
            if (
                self._store
                and key.step == step
                and self._store.is_copy_unchanged(key, entry.files)
                and entry.required_files <= copy.required_files
            ):
                return key
        return None

    def apply_changes(
        self, to_retain: Sequence[SelectedCheckpoint], to_release: Collection[CopyKey], now: float
    ) -> None:
        """Copy `to_retain` in order, and release `to_release` only if all of that succeeded."""
        if (store := self._store) is None:
            return
        self.error_message, self.retry_time = None, math.inf
        with self._record_errors(now):
            store.check_same_device()
            if not to_release and all(map(self.find_copy, to_retain)):
                return
            expected_files = {key: store.retained_files.get(key) for key in to_release}
            with store.acquire_lock(create=True):
                self._refresh_copies(store, now)
                retained_keys = {
                    self.find_copy(checkpoint) or self._create_copy(store, checkpoint, now)
                    for checkpoint in to_retain
                }
                for key, files in expected_files.items():
                    # Another daemon may have reused the key since the decision.
                    if key not in retained_keys and store.retained_files.get(key) == files:
                        self.copies.pop(key, None)
                        self.modified_copies.pop(key, None)
                        store.release_copy(key)

    def _refresh_copies(self, store: RetentionStore, now: float) -> None:
        copies, modified_copies = {}, {}
        for key, files in store.retained_files.items():
            copy = self.copies.get(key) or CheckpointCacheEntry(
                self._storage, store.get_copy_path(key)
            )
            copy.refresh((self._version, files), now)
            if store.is_copy_unchanged(key, copy.files):
                copies[key] = copy
            # If the original of a modified copy exists, the job has rewritten both. Otherwise a
            # user may have edited the copy for a resume, so it stays until it is superseded.
            elif self.is_writable and (
                copy.is_deleted or (copy.is_listed and key.step in self._original_steps)
            ):
                store.release_copy(key)
            else:
                modified_copies[key] = copy
        self.copies, self.modified_copies = copies, modified_copies

    def _create_copy(
        self, store: RetentionStore, checkpoint: SelectedCheckpoint, now: float
    ) -> CopyKey:
        step, original = checkpoint
        try:
            key = store.create_copy(step, original.path, original.files)
        except OSError:
            original.next_check_time = now  # Its cached listing may be stale.
            raise
        self.copies[key] = copy = original.clone_for_links(store.get_copy_path(key))
        copy.refresh((self._version, store.retained_files[key]), now)
        logger.debug(
            "retained %s as %s", escape_unprintable(original.path), escape_unprintable(copy.path)
        )
        return key

    @contextmanager
    def _record_errors(self, now: float) -> Iterator[None]:
        """Suppress an `OSError`, and set `retry_time` and `error_message` from it."""
        try:
            yield
        except OSError as error:
            if not self.is_writable:  # An unreadable copy is ignored, and is not an error.
                self.retry_time = now + _RETRY_SECONDS
            elif error.errno in (errno.EAGAIN, errno.ENOENT):
                # The job changed the checkpoint meanwhile, or another daemon holds the lock.
                self.retry_time = now + _RACE_RETRY_SECONDS
            else:
                self.error_message = (
                    f"--keep-good cannot retain checkpoints in {self._retention_directory}: "
                    f"{describe_link_error(error)}"
                )
                self.retry_time = now + _RETRY_SECONDS
