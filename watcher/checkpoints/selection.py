"""Select the latest and the last good checkpoint of a run's current attempt."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from watcher.checkpoints.layouts import (
    FINAL_MODEL_PATTERN,
    RESUME_FILE_PATTERN,
    is_interrupted_write,
)
from watcher.checkpoints.models import CheckpointInfo, CheckpointRef, CopyKey
from watcher.checkpoints.siblings import (
    STAGING_PREFIX,
    describe_missing_files,
    get_rank_file_sizes,
    iter_staged_shards,
)
from watcher.checkpoints.validation import CheckpointCacheEntry
from watcher.discovery.directory import DirectoryInfo
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import FileVersion, Storage, path_exists

_CLOCK_SKEW_SECONDS = 60
_MAX_SIBLING_COUNT = 3  # Bounds the listings for a run that has no weights at all.


class AttemptProgress(NamedTuple):
    """The properties of the current attempt that determine which checkpoints belong to it."""

    global_step: int
    resumed_from_step: int
    log_start_times: tuple[float, ...]  # The Unix time at which each of its live logs started.
    has_log_ended: bool
    state_file: FileVersion | None
    state_step: int | None  # The `global_step` in `state_file`.


def is_valid_checkpoint(checkpoint: CheckpointInfo) -> bool:
    """Return whether validation found neither corruption nor non-finite weights."""
    return checkpoint.corruption is None and checkpoint.weights_are_finite is not False


class CheckpointSelector:
    """The checkpoints of one run. Storage is accessed only if one changed or a check is due.

    `get_state_step` returns the step of a state file whose history is a prefix of the current
    attempt's, and None for any other file. Call `update` before any other method.
    """

    def __init__(
        self, storage: Storage, get_state_step: Callable[[FileVersion], int | None]
    ) -> None:
        self.checkpoints: Sequence[CheckpointRef] = ()
        self.attempt: AttemptProgress
        self.latest_original: CheckpointInfo | None = None  # Valid or not; never a retained copy.
        self.latest_checkpoint: CheckpointInfo | None = None  # The input of the detection rules.
        self.checkpoint_bytes: int | None = None
        self.next_check_time = math.inf
        self._storage = storage
        self._get_state_step = get_state_step
        self._sorted_checkpoints: list[CheckpointRef] = []  # Latest first.
        self._has_state_files = False
        self._cache: dict[str, CheckpointCacheEntry] = {}  # By path.
        self._previous_cache: dict[str, CheckpointCacheEntry] = {}
        self._now = 0.0
        self._output_directory: DirectoryInfo
        self._reference_copies: Mapping[CopyKey, CheckpointCacheEntry] = {}
        self._staged_shards: set[tuple[int, str]] | None = None
        self._missing_files: dict[str, tuple[object, str | None]] = {}  # By path, with a cache key.

    @property
    def last_finite_weights_step(self) -> int:
        """The highest step at which the weights may be finite, if `latest_checkpoint`'s are not."""
        latest = self.latest_checkpoint
        return max(latest.step - 1, 0) if latest and not latest.corruption else 0

    def update(
        self,
        checkpoints: Sequence[CheckpointRef],
        output_directory: DirectoryInfo,
        attempt: AttemptProgress,
        now: float,
    ) -> None:
        """Recompute the public attributes from `checkpoints`, which may be of any attempt."""
        if checkpoints != self.checkpoints:
            self.checkpoints = checkpoints
            # `last-checkpoint` sorts last: its name has no step, and its contents change.
            self._sorted_checkpoints = sorted(checkpoints, key=_get_sort_key, reverse=True)
            self._has_state_files = any(checkpoint.state_file for checkpoint in checkpoints)
            # An entry that is not used before the next change is evicted.
            self._previous_cache, self._cache = self._cache, {}
            self._staged_shards, self._missing_files = None, {}
        self.attempt, self._now, self.next_check_time = attempt, now, math.inf
        self._output_directory = output_directory
        self._update_latest_attributes()

    def set_reference_copies(self, copies: Mapping[CopyKey, CheckpointCacheEntry]) -> None:
        """Compare the originals with the retained `copies` too, whose originals may be deleted."""
        if copies != self._reference_copies:
            self._reference_copies, self._missing_files = dict(copies), {}
            self._update_latest_attributes()

    def _update_latest_attributes(self) -> None:
        originals = self._iter_originals(math.inf)
        self.latest_original = intact = next(originals, None)
        while intact and intact.corruption:
            intact = next(originals, None)
        self.checkpoint_bytes = (
            self.get_cache_entry(intact).size_bytes if intact else self._estimate_size()
        )
        self.latest_checkpoint = self._select_latest_checkpoint(
            self._select_sampled_weights(intact)
        )

    def _select_sampled_weights(self, intact: CheckpointInfo | None) -> CheckpointInfo | None:
        """Return the final model or `intact`. Corruption of the former must not hide NaN."""
        model = self._find_final_model(self._output_directory)
        has_nonfinite_weights = intact and intact.weights_are_finite is False
        return intact if not model or (model.corruption and has_nonfinite_weights) else model

    def select_last_good_checkpoint(
        self,
        max_step: float = math.inf,
        copies: Mapping[CopyKey, CheckpointCacheEntry] = frozendict(),
    ) -> CheckpointInfo | None:
        """Return the last valid checkpoint at or before `max_step`.

        It is an original, or one of the retained `copies`.
        """
        original = next(filter(is_valid_checkpoint, self._iter_originals(max_step)), None)
        min_step = original.step if original else 0
        for key in sorted(
            (key for key in copies if min_step <= key.step <= max_step), reverse=True
        ):
            copy = copies[key].to_checkpoint_info(key.step, is_retained=True)
            if (
                copy
                and is_valid_checkpoint(copy)
                and self._can_replace_original(key.step, copies[key], original)
            ):
                return copy
        return original

    def get_cache_entry(self, original: CheckpointInfo) -> CheckpointCacheEntry:
        """Return the entry of an `original` that was selected since the last `update`."""
        return self._cache[original.path]

    def is_from_current_attempt(self, step: int, copy: CheckpointCacheEntry) -> bool:
        """Return whether the retained `copy` of `step` is in the current attempt's history."""
        state_file = copy.files.get(STATE_FILE_NAME)
        if state_file is None:
            return self._has_reached_step(step, copy.last_write_time)
        path = os.path.join(copy.path, STATE_FILE_NAME)
        return self._get_state_step(state_file._replace(path=path)) is not None

    def _can_replace_original(
        self, step: int, copy: CheckpointCacheEntry, selected: CheckpointInfo | None
    ) -> bool:
        """Return whether the retained `copy` may be selected instead of its original.

        The original must be deleted, at least partially. Until then, the job could be rewriting the
        files that the two share. `selected` is the last valid original.
        """
        if selected and selected.step == step:
            entry = self.get_cache_entry(selected)
            if not entry.is_partial_copy_of(copy):
                return False
        originals = (
            self._refresh_checkpoint(checkpoint, should_validate=False)
            for checkpoint in self.checkpoints
            if checkpoint.step == step and not self._is_state_file_deleted(checkpoint)
        )
        is_deleted = all(
            original.is_partial_copy_of(copy) or not original.shares_files_with(copy)
            for original in originals
        )
        return is_deleted and self.is_from_current_attempt(step, copy)

    def _is_state_file_deleted(self, checkpoint: CheckpointRef) -> bool:
        """Return whether rotation has deleted the state file since the directory was scanned."""
        state_file = checkpoint.state_file
        return (
            state_file is not None
            and self._get_state_step(state_file) is None
            and not path_exists(self._storage, state_file.path)
        )

    def _iter_originals(self, max_step: float) -> Iterator[CheckpointInfo]:
        """Yield the attempt's checkpoints up to `max_step`, latest first, validating lazily."""
        for checkpoint in self._sorted_checkpoints:
            if (checkpoint.step or 0) > max_step:
                continue
            step = self._get_attempt_step(checkpoint)
            if step is None or step > max_step:
                continue
            entry = self._refresh_checkpoint(checkpoint)
            if entry.is_deleted or (not checkpoint.state_file and _is_interrupted(entry)):
                continue
            if original := entry.to_checkpoint_info(step):
                corruption = original.corruption or self._get_missing_files(original, entry)
                yield replace(original, corruption=corruption) if corruption else original

    def _get_missing_files(
        self, original: CheckpointInfo, entry: CheckpointCacheEntry
    ) -> str | None:
        """Return the cached result of `_find_missing_files`."""
        cache_key = entry.validation, entry.size_bytes, self.attempt.resumed_from_step
        cached = self._missing_files.get(entry.path)
        if cached is None or cached[0] != cache_key:
            cached = cache_key, self._find_missing_files(original, entry)
            self._missing_files[entry.path] = cached
        return cached[1]

    def _find_missing_files(
        self, original: CheckpointInfo, entry: CheckpointCacheEntry
    ) -> str | None:
        """Describe the weights or shards that other directories prove `original` to lack."""
        has_shards = bool(get_rank_file_sizes(entry.files))
        if not entry.is_listed or (original.has_weights and not has_shards):
            return None
        if has_shards:
            if self._staged_shards is None:
                self._staged_shards = set(
                    iter_staged_shards(self._storage, self._output_directory.path)
                )
            if any(
                step == original.step and path not in entry.files
                for step, path in self._staged_shards
            ):
                return f"the shards of some ranks were left in {STAGING_PREFIX}*"

        def compare_with(step: int, sibling: CheckpointCacheEntry) -> str | None:
            # A resume may change the number of ranks.
            resume_step = self.attempt.resumed_from_step
            is_same_job = (step > resume_step) == (original.step > resume_step)
            return describe_missing_files(entry.files, sibling.files, compare_ranks=is_same_job)

        for (step, _), copy in self._reference_copies.items():
            if (message := compare_with(step, copy)) and self.is_from_current_attempt(step, copy):
                return message
        siblings = [other for other in self.checkpoints if other.path != original.path]
        siblings.sort(key=lambda other: abs((other.step or 0) - original.step))
        if has_shards or not any(map(RESUME_FILE_PATTERN.fullmatch, entry.files)):
            del siblings[_MAX_SIBLING_COUNT - 1 : -1]  # Keep the nearest and the farthest.
        for sibling in siblings:
            sibling_entry = self._refresh_checkpoint(sibling, should_validate=False)
            message = compare_with(sibling.step or 0, sibling_entry)
            if message and self._get_attempt_step(sibling) is not None:
                return message
        return None

    def _get_attempt_step(self, checkpoint: CheckpointRef) -> int | None:
        """Return the step of `checkpoint`, or None if it is not in the attempt's history."""
        if checkpoint.state_file:
            return self._get_state_step(checkpoint.state_file)
        step = checkpoint.step
        if self._has_state_files or step is None:
            return None
        return step if self._has_reached_step(step, checkpoint.change_time) else None

    def _has_reached_step(self, step: int, write_time: float) -> bool:
        """Return whether a checkpoint with no state file can belong to the attempt.

        After the resume step, `write_time` must be after the start of the attempt: an earlier
        attempt, such as another fold, may have reached the same step.
        """
        attempt = self.attempt
        return (
            step <= attempt.resumed_from_step
            or write_time >= min(attempt.log_start_times, default=0) - _CLOCK_SKEW_SECONDS
        )

    def _refresh_checkpoint(
        self, checkpoint: CheckpointRef, should_validate: bool = True
    ) -> CheckpointCacheEntry:
        return self._refresh_entry(checkpoint.path, checkpoint, should_validate)

    def _refresh_entry(
        self,
        path: str,
        version: object,
        should_validate: bool = True,
        name_pattern: re.Pattern[str] | None = None,
    ) -> CheckpointCacheEntry:
        if (entry := self._cache.get(path)) is None:
            entry = self._previous_cache.get(path)
            entry = self._cache[path] = entry or CheckpointCacheEntry(
                self._storage, path, name_pattern
            )
        entry.refresh(version, self._now, should_validate)
        self.next_check_time = min(self.next_check_time, entry.next_check_time)
        return entry

    def _estimate_size(self) -> int | None:
        """Return the size of any attempt's checkpoint, for use until this attempt writes one."""
        for checkpoint in self._sorted_checkpoints:
            if checkpoint.state_file:
                return self._refresh_checkpoint(checkpoint, should_validate=False).size_bytes
        return None

    def _find_final_model(self, output_directory: DirectoryInfo) -> CheckpointInfo | None:
        """Return the weights in `output_directory` or `last-checkpoint`, if they are the latest."""
        attempt, latest = self.attempt, self.latest_original
        # A job that calls only `save_model` writes no state file, but its log records its end.
        has_ended = bool(attempt.log_start_times) and attempt.has_log_ended
        step = (
            attempt.global_step if has_ended or attempt.state_step is None else attempt.state_step
        )
        if latest and latest.step > step:
            return None
        entry = self._refresh_final_model(output_directory, has_ended)
        if entry is None or self._is_stale_model(entry, has_ended):
            return None
        model = entry.to_checkpoint_info(step)
        if model is None or not model.has_weights:
            return None
        model = replace(model, is_final_model=model.path == output_directory.path)
        if model.corruption:
            return model if entry.is_stable and model.is_final_model else None
        # If its weights cannot be sampled, those of the latest checkpoint may be.
        return (
            None if latest and (latest.step == step or model.weights_are_finite is None) else model
        )

    def _refresh_final_model(
        self, output_directory: DirectoryInfo, has_ended: bool
    ) -> CheckpointCacheEntry | None:
        """Return the entry of the directory that would contain the attempt's final weights."""
        state_file = self.attempt.state_file
        if has_ended or (state_file and state_file == output_directory.state_file):
            version = output_directory.state_file, output_directory.mtime
            return self._refresh_entry(
                output_directory.path, version, name_pattern=FINAL_MODEL_PATTERN
            )
        for checkpoint in self.checkpoints if state_file else ():
            if checkpoint.state_file == state_file:
                return self._refresh_checkpoint(checkpoint)
        return None

    def _is_stale_model(self, entry: CheckpointCacheEntry, has_ended: bool) -> bool:
        """Return whether `entry` predates the attempt's logs or its latest checkpoint."""
        min_write_time = max(self.attempt.log_start_times, default=-math.inf)
        if latest := self.latest_original:
            min_write_time = max(min_write_time, self.get_cache_entry(latest).last_write_time)
        # Without a state file, allow no skew: an earlier job may have ended just before this one.
        tolerance = 0 if has_ended and self.attempt.state_step is None else _CLOCK_SKEW_SECONDS
        return entry.last_write_time < min_write_time - tolerance

    def _select_latest_checkpoint(self, sampled: CheckpointInfo | None) -> CheckpointInfo | None:
        """Return a later unloadable checkpoint, unless `sampled` has non-finite weights."""
        if not (sampled and sampled.weights_are_finite is False) and (
            unloadable := self._find_incomplete_checkpoint() or self._find_corrupt_checkpoint()
        ):
            return unloadable
        return sampled

    def _find_incomplete_checkpoint(self) -> CheckpointInfo | None:
        """Return the checkpoint that `resume_from_checkpoint=True` loads, if it has no state."""
        latest = self._sorted_checkpoints[0] if self._sorted_checkpoints else None
        if latest is None or latest.state_file or latest.step is None:
            return None
        entry = self._refresh_checkpoint(latest, should_validate=False)
        if entry.is_stable and (self._has_state_files or _is_interrupted(entry)):
            corruption = "it was not completely written"
            return CheckpointInfo(latest.path, latest.step, corruption=corruption)
        return None

    def _find_corrupt_checkpoint(self) -> CheckpointInfo | None:
        """Return the latest original if it is corrupt and no longer being written."""
        latest = self.latest_original
        if latest and latest.corruption and self.get_cache_entry(latest).is_stable:
            return CheckpointInfo(latest.path, latest.step, corruption=latest.corruption)
        return None


def _get_sort_key(checkpoint: CheckpointRef) -> tuple[int, bool]:
    """Order by step. At the same step, `checkpoint-N` outranks an alias such as `best`."""
    return checkpoint.step or -1, checkpoint.path.endswith(f"/checkpoint-{checkpoint.step}")


def _is_interrupted(entry: CheckpointCacheEntry) -> bool:
    return entry.is_listed and is_interrupted_write(entry.files)
