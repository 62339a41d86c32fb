"""Validate a checkpoint from its listing and under 1 MB of its files, and cache the result."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from watcher.checkpoints.formats import (
    EMPTY_TENSORS_MESSAGE,
    NO_TENSORS_MESSAGE,
    CorruptFileError,
    UnknownFormatError,
    read_json_object,
    sample_safetensors,
    validate_zip,
)
from watcher.checkpoints.layouts import (
    DEEPSPEED_STATE_PATTERN,
    MEGATRON_PATTERN,
    OPTIMIZER_PATTERN,
    REPORT_FILE_PATTERN,
    RESUME_FILE_PATTERN,
    SCHEDULER_PATTERN,
    SHARD_INDEX_PATTERN,
    WEIGHTS_PATTERN,
    get_missing_files,
    lacks_zero3_optimizer,
)
from watcher.checkpoints.models import CheckpointInfo
from watcher.errors import ReadError
from watcher.sources.trainer_state import STATE_FILE_NAME
from watcher.storage.base import FileVersion, OpenDirectory, Storage
from watcher.text import escape_unprintable

# With the tails of the archives, these limits add up to at most 836 KiB.
_MAX_WEIGHTS_BYTES = 512 << 10
_MAX_JSON_BYTES = 128 << 10  # For the shard index, and again for Megatron-SWIFT's arguments.
_MAX_SAFETENSORS_FILES = 256
_MAX_ARCHIVES = 512
_MAX_ARCHIVES_PER_GROUP = 16
_MAX_SAMPLED_TENSORS = 128
_MAX_REPORTED_PATH_LENGTH = 200
_NUMBER_PATTERN = re.compile("[0-9]+")

# A checkpoint counts as in progress until its files are unchanged for this long. Other ranks may
# still write after the state file appears. Before it appears, gathering shards can take minutes.
_STABLE_SECONDS = 60
_STABLE_WITHOUT_STATE_SECONDS = 300
_WRITE_PAUSE_SECONDS = 5  # With no state file to mark completion, validation waits for this pause.


@dataclass(frozen=True)
class ValidationResult:
    """The fields of `CheckpointInfo` that depend only on the checkpoint's files."""

    corruption: str | None = None
    has_weights: bool = False
    weights_are_finite: bool | None = None
    is_resumable: bool | None = None


def validate_checkpoint(directory: OpenDirectory) -> ValidationResult:
    """Check the files in `directory` for corruption, non-finite weights and optimizer state."""
    return _CheckpointValidator(directory).validate()


class CheckpointCacheEntry:
    """The cached listing and validation of the checkpoint at `path`.

    The directory is listed again when its version changes, and validated again if the listing
    differs. An in-place rewrite changes no version, so it is also listed at doubling intervals.
    With `name_pattern`, entries whose names do not match are ignored.
    """

    def __init__(
        self, storage: Storage, path: str, name_pattern: re.Pattern[str] | None = None
    ) -> None:
        self.path = path
        self.files: Mapping[str, FileVersion] = {}
        self.is_listed = False
        self.is_deleted = False
        self.is_stable = False  # Whether the writer is presumed to have finished.
        self.size_bytes = 0
        self.last_write_time = -math.inf
        self.validation: ValidationResult | None = None  # None until `files` have been validated.
        self.next_check_time = -math.inf
        self._storage = storage
        self._name_pattern = name_pattern
        self._version: object = None
        self._was_validation_requested = False

    @property
    def has_state_file(self) -> bool:
        return STATE_FILE_NAME in self.files

    @property
    def required_files(self) -> set[str]:
        """The relative paths of the regular files, except logs and evaluation reports."""
        return {
            path
            for path, file in self.files.items()
            if file.is_regular and not REPORT_FILE_PATTERN.fullmatch(path)
        }

    def to_checkpoint_info(self, step: int, is_retained: bool = False) -> CheckpointInfo | None:
        """Return the checkpoint as of the last refresh, or None if it is not validated yet."""
        if (validation := self.validation) is None:
            return None
        return CheckpointInfo(
            self.path,
            step,
            is_retained=is_retained,
            is_resumable=validation.is_resumable,
            corruption=validation.corruption,
            has_weights=validation.has_weights,
            weights_are_finite=validation.weights_are_finite,
        )

    def clone_for_links(self, path: str) -> CheckpointCacheEntry:
        """Return an entry for hard links to the same files at `path`, reusing the validation."""
        clone = CheckpointCacheEntry(self._storage, path)
        clone.files, clone.validation = self.files, self.validation
        return clone

    def is_partial_copy_of(self, other: CheckpointCacheEntry) -> bool:
        """Return whether this has only some of the files of `other`, none of them rewritten."""
        remaining_paths = self.required_files
        return remaining_paths < other.required_files and all(
            self.files[path].has_same_content(other.files[path]) for path in remaining_paths
        )

    def shares_files_with(self, other: CheckpointCacheEntry) -> bool:
        """Return whether a file of this entry may be a hard link to the same path in `other`."""
        return not self.is_listed or any(
            file.is_same_file(other.files[path]) or file.has_same_content(other.files[path])
            for path, file in self.files.items()
            if path in other.files
        )

    def refresh(self, version: object, now: float, should_validate: bool = True) -> None:
        """List the directory if `version` changed or a check is due at Unix time `now`."""
        is_first_request = should_validate and not self._was_validation_requested
        self._was_validation_requested |= should_validate
        is_pending = should_validate and self.validation is None
        is_validation_due = is_pending and (is_first_request or self._is_ready_to_validate(now))
        if version == self._version and now < self.next_check_time and not is_validation_due:
            return
        self._version = version
        try:
            with self._storage.open_directory(self.path, self._name_pattern) as directory:
                self._update_listing(directory, now)
                if (
                    should_validate
                    and self.validation is None
                    and (is_first_request or self._is_ready_to_validate(now))
                ):
                    self.validation = validate_checkpoint(directory)
        except OSError as error:
            self.files, self.validation, self.size_bytes = {}, ValidationResult(), 0
            self.is_listed = self.is_stable = False
            self.is_deleted = isinstance(error, FileNotFoundError | NotADirectoryError)
            self.next_check_time = now + _STABLE_SECONDS
        else:
            self._schedule_next_check(now, should_validate)

    def _update_listing(self, directory: OpenDirectory, now: float) -> None:
        if directory.files != self.files:
            self.files, self.validation, self.is_listed = directory.files, None, False
        if not self.is_listed:
            self.size_bytes = sum(file.size for file in self.files.values())
            # The file server's clock may be ahead of the local one.
            self.last_write_time = min(directory.last_write_time, now)
        self.is_listed, self.is_deleted = True, False

    def _is_ready_to_validate(self, now: float) -> bool:
        return (
            self.has_state_file
            or self._name_pattern is not None
            or now - self.last_write_time >= _WRITE_PAUSE_SECONDS
        )

    def _schedule_next_check(self, now: float, should_validate: bool) -> None:
        is_past_gathering = self.has_state_file or self._name_pattern is not None
        stable_age = _STABLE_SECONDS if is_past_gathering else _STABLE_WITHOUT_STATE_SECONDS
        age = now - self.last_write_time
        self.is_stable = age >= stable_age
        # If it is corrupt or not validated yet, the writer may still complete it.
        is_pending = bool(self.validation.corruption) if self.validation else should_validate
        delay = min(max(age, 1), _STABLE_SECONDS) if is_pending else max(age, stable_age)
        self.next_check_time = now + (delay if self.is_stable else min(delay, stable_age - age))


class _CheckpointValidator:
    """The state of one call to `validate_checkpoint`. All paths are relative to the directory."""

    def __init__(self, directory: OpenDirectory) -> None:
        self._directory = directory
        self._files = files = directory.files
        # A truncated file is smaller than others of its type, so the smallest are opened first.
        self._resume_paths = sorted(
            filter(RESUME_FILE_PATTERN.fullmatch, files), key=lambda path: (files[path].size, path)
        )
        self._corruption_by_path: dict[str, str] = {}
        # Files that could not be read or have an unknown format, such as Git LFS pointers.
        self._unvalidated_paths: set[str] = set()

    def validate(self) -> ValidationResult:
        has_weights = self._has_match(WEIGHTS_PATTERN)
        weights_are_finite = self._validate_safetensors()
        self._validate_archives()
        if has_weights and self._directory.is_complete:  # A Git clone may have only the index.
            missing_paths = [*get_missing_files(self._files), *self._get_missing_index_shards()]
            self._corruption_by_path |= dict.fromkeys(missing_paths, "is missing")
        return ValidationResult(
            corruption=self._format_first_corruption(),
            has_weights=has_weights,
            weights_are_finite=weights_are_finite,
            is_resumable=self._is_resumable(has_weights),
        )

    def _has_match(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, self._resume_paths))

    def _read_file[T](self, path: str, parser: Callable[..., T], *limits: int) -> T | None:
        """Return `parser(read_range, size, *limits)`, or record the failure and return None."""
        file = self._files[path]
        try:
            if file.is_regular and not file.size:
                raise CorruptFileError("is empty")
            with self._directory.open_ranges(path) as read_range:
                return parser(read_range, file.size, *limits)
        except CorruptFileError as error:
            self._corruption_by_path[path] = str(error)
        except PermissionError:
            pass  # A file without read permission still counts as present.
        except UnknownFormatError, OSError, ReadError:
            self._unvalidated_paths.add(path)
        return None

    def _read_json_field(self, path: str, key: str) -> object:
        return (self._read_file(path, read_json_object, _MAX_JSON_BYTES) or {}).get(key)

    def _validate_safetensors(self) -> bool | None:
        """Return whether all sampled weights are finite, or None if none could be sampled."""
        paths = [path for path in self._resume_paths if path.endswith(".safetensors")]
        paths = paths[:_MAX_SAFETENSORS_FILES]
        if not paths:
            return None
        max_bytes = _MAX_WEIGHTS_BYTES // len(paths)
        max_tensor_count = max(_MAX_SAMPLED_TENSORS // len(paths), 2)
        results = {
            self._read_file(path, sample_safetensors, max_bytes, max_tensor_count) for path in paths
        }
        if self._corruption_by_path and self._has_match(DEEPSPEED_STATE_PATTERN):
            # Unless it gathers the weights, ZeRO-3 writes an empty adapter beside its own files.
            self._corruption_by_path = {
                path: message
                for path, message in self._corruption_by_path.items()
                if message not in (NO_TENSORS_MESSAGE, EMPTY_TENSORS_MESSAGE)
            }
        results.discard(None)
        return all(results) if results else None

    def _validate_archives(self) -> None:
        """Validate a sample from each group of archives whose names differ only in the rank."""
        groups: dict[str, list[str]] = {}
        for path in self._resume_paths:
            # A rank with no data writes an empty shard.
            is_empty_shard = path.endswith(".distcp") and not self._files[path].size
            if not path.endswith(".safetensors") and not is_empty_shard:
                groups.setdefault(_NUMBER_PATTERN.sub("", path), []).append(path)
        sampled_paths = [*group[:_MAX_ARCHIVES_PER_GROUP] for group in groups.values()]
        for path in sampled_paths[:_MAX_ARCHIVES]:
            self._read_file(path, validate_zip)

    def _get_missing_index_shards(self) -> Iterable[str]:
        # The Trainer prefers safetensors, whose index also sorts first.
        index_path = min(filter(SHARD_INDEX_PATTERN.fullmatch, self._files), default=None)
        # It also prefers an unsharded file, and then ignores a stale index beside it.
        if index_path is None or index_path.removesuffix(".index.json") in self._files:
            return ()
        weight_map = self._read_json_field(index_path, "weight_map")
        shard_paths = weight_map.values() if isinstance(weight_map, dict) else ()
        if all(path in self._files for path in shard_paths if isinstance(path, str)):
            return ()
        return [f"a shard that {index_path} lists"]  # No message quotes a file's contents.

    def _format_first_corruption(self) -> str | None:
        for path, message in self._corruption_by_path.items():
            return f"{escape_unprintable(path)[:_MAX_REPORTED_PATH_LENGTH]} {message}"
        return None

    def _is_resumable(self, has_weights: bool) -> bool | None:
        if self._has_match(MEGATRON_PATTERN):
            return self._has_megatron_optimizer()
        if self._directory.is_complete and lacks_zero3_optimizer(self._resume_paths):
            return False
        if self._has_match(DEEPSPEED_STATE_PATTERN) or (
            self._has_match(OPTIMIZER_PATTERN) and self._has_match(SCHEDULER_PATTERN)
        ):
            is_state_unvalidated = any(
                DEEPSPEED_STATE_PATTERN.fullmatch(path) or OPTIMIZER_PATTERN.fullmatch(path)
                for path in self._unvalidated_paths
            )
            return None if is_state_unvalidated else True
        # Files beside the state file, but no weights, indicate a copy without the large files.
        is_partial_copy = not has_weights and len(self._files) > 1
        return None if is_partial_copy or not self._directory.is_complete else False

    def _has_megatron_optimizer(self) -> bool | None:
        """Consult Megatron's arguments, since its shards mix weights with optimizer state."""
        if "args.json" not in self._files:
            return None
        is_omitted = self._read_json_field("args.json", "no_save_optim")
        return not is_omitted if isinstance(is_omitted, bool) else None
