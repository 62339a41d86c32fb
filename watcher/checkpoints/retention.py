"""Decide which checkpoints of a run `--keep-good` retains, and when it releases them."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from watcher.checkpoints.archivers import is_being_archived
from watcher.checkpoints.models import CheckpointInfo, CopyKey
from watcher.checkpoints.retainer import CheckpointRetainer, SelectedCheckpoint
from watcher.checkpoints.selection import CheckpointSelector, is_valid_checkpoint
from watcher.checkpoints.space import SPACE_CHECK_SECONDS, SpaceMonitor
from watcher.checkpoints.store import RunIdentity
from watcher.checkpoints.validation import CheckpointCacheEntry
from watcher.storage.base import Storage
from watcher.text import escape_unprintable

logger = logging.getLogger(__name__)

_ARCHIVER_RETRY_SECONDS = 1


class RetentionPolicy:
    """Selects the checkpoints of `run` to retain under `retention_directory`.

    A finding appears some rows after its onset, so the latest checkpoint may still prove invalid.
    It is therefore retained with an earlier one, which the history already confirms as valid.
    The copies of another attempt stay, because this history proves nothing about them.
    Unless `is_writable`, existing copies are only read.
    """

    def __init__(
        self,
        storage: Storage,
        retention_directory: Path,
        run: RunIdentity,
        selector: CheckpointSelector,
        *,
        is_writable: bool,
    ) -> None:
        self._retainer = CheckpointRetainer(storage, retention_directory, run, is_writable)
        self._selector = selector
        self._space = SpaceMonitor(storage, retention_directory, run.path)
        self._run_path = run.path
        self._measured_checkpoints: object = None
        self._renamed_retainers: list[CheckpointRetainer] | None = None
        self._previous_inputs: object = None

    @property
    def copies(self) -> Mapping[CopyKey, CheckpointCacheEntry]:
        """Every selectable copy, including those from before the run was renamed.

        Those are matched by the directory's inode, which another run may have reused. They count
        only if they have a state file to compare with the run's history.
        """
        renamed_copies = {
            key: copy
            for retainer in self._renamed_retainers or ()
            for key, copy in retainer.copies.items()
            if copy.has_state_file
        }
        return renamed_copies | self._retainer.copies

    @property
    def retained_bytes(self) -> int:
        return self._retainer.retained_bytes

    @property
    def next_check_time(self) -> float:
        return min(self._retainer.next_check_time, self._space.next_check_time)

    @property
    def error_message(self) -> str | None:
        return self._retainer.error_message

    def update(
        self,
        *,
        is_finished: bool,
        is_recent: bool,
        critical_last_valid_step: int | None,
        get_last_valid_step: Callable[[], int],
        now: float,
        is_active: bool,
        best_step: int | None,
        get_last_undamaged_step: Callable[[], float],
    ) -> None:
        """Verify, create and release copies. Call it after the selector's `update`.

        Args:
            is_finished: Whether training has finished, or was stopped on purpose.
            is_recent: Whether the run is recent enough for new links.
            critical_last_valid_step: The last step before the critical finding, if there is one.
            get_last_valid_step: Returns the last step that stays valid whatever rows follow.
            now: The Unix time.
            is_active: Whether the job may write another checkpoint.
            best_step: The step of the Trainer's best checkpoint.
            get_last_undamaged_step: Returns the last step that is valid if no row follows.
        """
        retainer, selector = self._retainer, self._selector
        has_critical_finding = critical_last_valid_step is not None
        max_step = math.inf if critical_last_valid_step is None else critical_last_valid_step

        last_good = self._refresh_and_select(critical_last_valid_step, is_recent, now)
        if not retainer.is_writable:
            return

        is_complete = is_finished and not has_critical_finding and self._is_complete(is_recent)
        is_writing = is_active or (is_finished and not is_complete and not has_critical_finding)
        self._measure_space(is_recent, is_writing, now)
        latest = self._attach_entry(last_good) if last_good else None
        needs_space = latest is not None and self._space.is_low
        may_release_others = (
            needs_space
            and is_active
            and not has_critical_finding
            and self._is_between_checkpoints(now)
        )
        inputs = (
            (latest, latest and latest.entry.files, selector.checkpoints),
            (max_step, is_complete, is_recent),
            (needs_space, self._space.is_exhausted, may_release_others),
        )
        if (inputs, tuple(retainer.copies)) == self._previous_inputs and now < retainer.retry_time:
            return

        own_keys = {
            key
            for key, copy in (retainer.copies | retainer.modified_copies).items()
            if selector.is_from_current_attempt(key.step, copy)
        }
        to_retain: list[SelectedCheckpoint] = []
        to_release: set[CopyKey] = set()
        if last_good is None or latest is None:
            pass  # Nothing is proved good, so nothing is released.
        elif has_critical_finding:
            to_retain = [latest] if is_recent else []
            to_release = self._find_invalid_copies(own_keys, max_step)
        elif (is_complete or not is_recent) and last_good.step <= get_last_undamaged_step():
            to_release = {key for key in own_keys if key.step < last_good.step}
            if is_complete and self._has_final_original(last_good, best_step):
                to_release = own_keys
        elif is_recent:  # New links would only pin the space of an old run.
            fallback = self._select_fallback(last_good, get_last_valid_step())
            to_retain = [self._attach_entry(fallback), latest] if fallback else [latest]
            to_release = {key for key in own_keys if key.step <= last_good.step}
        # If the last rows indicate damage, the fallback may be the only good checkpoint.
        if (
            latest
            and needs_space
            and (
                self._space.is_exhausted
                or has_critical_finding
                or latest.step <= get_last_undamaged_step()
            )
        ):
            to_retain, to_release = to_retain[-1:], to_release if has_critical_finding else set()
            self._free_space(latest, own_keys, may_release_others, now)
        if not self._try_apply_changes(to_retain, to_release, now):
            retainer.retry_time = now + _ARCHIVER_RETRY_SECONDS
        self._previous_inputs = inputs, tuple(retainer.copies)
        if is_recent and len(retainer.copies) > 1:
            self._space.schedule_check(now)

    def _refresh_and_select(
        self, critical_last_valid_step: int | None, is_recent: bool, now: float
    ) -> CheckpointInfo | None:
        """Verify the copies, and return the last good checkpoint, which may be one of them."""
        retainer, selector = self._retainer, self._selector
        self._verify_copies([retainer], now)
        selector.set_reference_copies(retainer.copies)
        max_step = math.inf if critical_last_valid_step is None else critical_last_valid_step
        last_good = selector.select_last_good_checkpoint(max_step, retainer.copies)
        # The search is slow, so a daemon runs it only once, and only when the result is needed.
        lacks_checkpoint = critical_last_valid_step is not None and last_good is None
        may_search = self._renamed_retainers is None and (is_recent or not retainer.is_writable)
        if lacks_checkpoint and may_search:
            self._renamed_retainers = retainer.find_renamed_retainers()
        if self._renamed_retainers:
            self._verify_copies(self._renamed_retainers, now)
        return last_good

    def _verify_copies(self, retainers: Iterable[CheckpointRetainer], now: float) -> None:
        checkpoints = self._selector.checkpoints
        original_steps = {checkpoint.step for checkpoint in checkpoints if checkpoint.state_file}
        for retainer in retainers:
            retainer.verify_copies(checkpoints, original_steps, now)

    def _attach_entry(self, checkpoint: CheckpointInfo) -> SelectedCheckpoint:
        if checkpoint.is_retained:
            copies = self._retainer.copies.values()
            entry = next(copy for copy in copies if copy.path == checkpoint.path)
        else:
            entry = self._selector.get_cache_entry(checkpoint)
        return SelectedCheckpoint(checkpoint.step, entry)

    def _try_apply_changes(
        self, to_retain: list[SelectedCheckpoint], to_release: set[CopyKey], now: float
    ) -> bool:
        """Apply the changes and return True, or return False to defer them while `tar` runs."""
        retained_keys = list(map(self._retainer.find_copy, to_retain))
        to_release = to_release.difference(retained_keys)
        has_changes = to_release or None in retained_keys
        is_urgent = None in retained_keys and self._is_rotation_imminent(to_retain[-1].step)
        if has_changes and not is_urgent and is_being_archived(self._run_path):
            return False
        self._retainer.apply_changes(to_retain, to_release, now)
        return True

    def _is_rotation_imminent(self, step: int) -> bool:
        """Return whether the checkpoint after `step` has begun, or is half an interval away."""
        steps = [checkpoint.step or 0 for checkpoint in self._selector.checkpoints]
        steps += [key.step for key in self._retainer.copies]
        interval = step - max((other for other in steps if other < step), default=0)
        is_half_way = self._selector.attempt.global_step > step + interval / 2
        return is_half_way or self._has_later_directory(step)

    def _has_later_directory(self, step: int) -> bool:
        checkpoints = self._selector.checkpoints
        change_time = max((ref.change_time for ref in checkpoints if ref.step == step), default=0)
        return any((ref.step or 0) > step and ref.change_time >= change_time for ref in checkpoints)

    def _is_between_checkpoints(self, now: float) -> bool:
        """Return whether neither a write nor a pending rotation lowers the free space."""
        latest = self._selector.latest_original
        if latest is None or self._has_later_directory(latest.step):
            return False
        age = now - self._selector.get_cache_entry(latest).last_write_time
        return len(self._selector.checkpoints) == 1 or age >= SPACE_CHECK_SECONDS

    def _measure_space(self, is_recent: bool, is_writing: bool, now: float) -> None:
        """Measure the free space, if a check is due or the checkpoints have changed."""
        space, selector = self._space, self._selector
        if now < space.next_check_time and selector.checkpoints is self._measured_checkpoints:
            return
        self._measured_checkpoints = selector.checkpoints
        space.reset()
        if is_recent and self._retainer.copies:
            space.measure((selector.checkpoint_bytes or 0) if is_writing else 0, now)
            if len(self._retainer.copies) > 1:
                space.schedule_check(now)

    def _free_space(
        self,
        last_good: SelectedCheckpoint,
        own_keys: set[CopyKey],
        may_release_others: bool,
        now: float,
    ) -> None:
        """Release the copies that precede `last_good`, so that the next checkpoint fits.

        With `may_release_others`, another attempt's copy is released too, if the job has reached
        its step and would otherwise fail for lack of space.
        """
        retainer = self._retainer
        retainer.apply_changes([], [key for key in own_keys if key.step < last_good.step], now)
        other_keys = [
            key for key in retainer.copies if key not in own_keys and key.step <= last_good.step
        ]
        for key in sorted(other_keys if may_release_others else ()):
            if self._space.has_free_bytes(last_good.entry.size_bytes):
                break
            if copy := retainer.copies.get(key):
                message = "releasing %s of an earlier attempt: the next checkpoint would not fit"
                logger.warning(message, escape_unprintable(copy.path))
                retainer.apply_changes([], [key], now)

    def _find_invalid_copies(self, own_keys: set[CopyKey], max_step: float) -> set[CopyKey]:
        """Return those of `own_keys` that are invalid or after `max_step`.

        `max_step` is from the finding, not from the last good checkpoint: a valid copy may be
        skipped while its original is being deleted.
        """
        entries = self._retainer.copies
        copies = {
            key: entries[key].to_checkpoint_info(key.step) for key in own_keys & entries.keys()
        }
        return {
            key
            for key, copy in copies.items()
            if key.step > max_step or (copy and not is_valid_checkpoint(copy))
        }

    def _has_final_original(self, last_good: CheckpointInfo, best_step: int | None) -> bool:
        """Return whether `last_good` is an original, or the Trainer kept only its best instead."""
        original = self._selector.latest_original
        return not last_good.is_retained or (original is not None and original.step == best_step)

    def _select_fallback(
        self, latest: CheckpointInfo, last_valid_step: int
    ) -> CheckpointInfo | None:
        """Return the last checkpoint before `latest` that is at or before `last_valid_step`.

        If there is none, return the oldest copy, which is the most likely to precede an anomaly.
        """
        copies = self._retainer.copies
        for max_step in (last_valid_step, *sorted(key.step for key in copies)):
            fallback = self._selector.select_last_good_checkpoint(
                min(max_step, latest.step - 1), copies
            )
            while fallback and self._is_being_deleted(fallback, latest):
                fallback = self._selector.select_last_good_checkpoint(fallback.step - 1, copies)
            if fallback:
                return fallback
        return None

    def _is_being_deleted(self, checkpoint: CheckpointInfo, latest: CheckpointInfo) -> bool:
        """Return whether rotation is deleting `checkpoint`: it has fewer files than `latest`."""
        if checkpoint.is_retained:
            return False
        file_count = len(self._attach_entry(checkpoint).entry.required_files)
        return file_count < len(self._attach_entry(latest).entry.required_files)

    def _is_complete(self, is_recent: bool) -> bool:
        """Return whether the copies of a finished run can be released.

        A live log reaches the last step before the last checkpoint is written, and that checkpoint
        may still have NaN weights. So reaching the last step is not sufficient.
        """
        latest, attempt = self._selector.latest_original, self._selector.attempt
        if latest and (not is_valid_checkpoint(latest) or self._has_later_directory(latest.step)):
            return False
        has_final_checkpoint = latest is not None and latest.step >= attempt.global_step
        is_log_active = bool(attempt.log_start_times) and not attempt.has_log_ended and is_recent
        return has_final_checkpoint or not is_log_active
