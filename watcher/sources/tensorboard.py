"""The TensorBoard event files of the Trainer. Those of other programs yield no segments."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, override

from watcher.errors import ReadError
from watcher.history import LogRow, parse_integer, parse_number
from watcher.history.history import TRAIN_SUMMARY_KEYS, parse_max_steps
from watcher.sources.base import JobLocation, SourcePrecedence
from watcher.sources.segmentation import JobMetadataUpdate, LogEntry
from watcher.sources.tail import AppendOnlyLogSource
from watcher.sources.tfrecord import ScalarEvents, TextEvent, decode_events, read_records
from watcher.storage.base import Storage
from watcher.storage.decoding import open_run_file
from watcher.text import escape_unprintable
lazy from watcher.sources.training_args import filter_hyperparameters

_FILE_NAME_PATTERN = re.compile(r"events\.out\.tfevents\.\d+\.(?P<host>.+?)(\.(?P<pid>\d+)\.\d+)?")
_ARGUMENTS_TAG = b"args/text_summary"
_ARGUMENTS_SEARCH_BYTES = 1 << 15  # The arguments come first, and take about 5 kB.
_KEY_PREFIXES_BY_SECTION = frozendict(train="", eval="eval_", test="test_")
# The Trainer adds `epoch` to a row last, and then these keys if it counts tokens.
_TOKEN_COUNT_KEY = "num_input_tokens_seen"
_TOKEN_RATE_KEYS = ("train_runtime", "train_tokens_per_second")
_MAX_PROBE_RECORDS = 5000  # A file with no Trainer data in this many belongs to another program.
# With gradient accumulation, the last step can be slightly before the end of the last epoch.
_MIN_FINISHED_EPOCH_FRACTION = 0.98


class EventFileSource(AppendOnlyLogSource):
    """Reads one event file. Each scalar is a separate event, so consecutive ones form a row."""

    precedence = SourcePrecedence.FLOAT32
    is_text = False
    has_unix_times = True
    # Each attempt opens a new file, and after a copy the mtimes no longer order those files.
    prefers_log_times = True

    @override
    def _reset_parser(self) -> None:
        super()._reset_parser()
        self._record_count = 0
        self._arguments: dict[str, Any] | None = None
        self._is_awaiting_first_row = False  # True from a start of training until its first row.
        self._row: LogRow = {}
        self._row_time = 0.0
        self._emitted_key_count = 0  # Of `_row`. A read can end in the middle of a row.

    @override
    def _parse_new_entries(self, stream: BinaryIO) -> None:
        if self._is_foreign_file:
            return
        try:
            for records, offset in read_records(stream):
                for events in decode_events(records):
                    if isinstance(events, ScalarEvents):
                        self._add_scalars(events)
                    elif (arguments := _parse_arguments(events)) is not None:
                        self._start_attempt(arguments)
                self._offset = offset
                self._record_count += len(records)
                if self._is_foreign_file:
                    return
        except ReadError:
            if self._is_trainer_file:  # Corruption in other programs' files is not reported.
                raise
        finally:
            if "epoch" in self._row or "eval_runtime" in self._row:
                self._emit_row()

    @property
    def _is_trainer_file(self) -> bool:
        return bool(self._arguments) or self._segmenter.has_attempts

    @property
    def _is_foreign_file(self) -> bool:
        return not self._is_trainer_file and self._record_count > _MAX_PROBE_RECORDS

    def _start_attempt(self, arguments: dict[str, Any]) -> None:
        self._emit_row()
        self._segmenter.has_unattributed_write = True
        self._arguments, self._is_awaiting_first_row = arguments, True
        self._row, self._emitted_key_count = {}, 0

    def _add_scalars(self, events: ScalarEvents) -> None:
        row = self._row
        keys = map(_convert_tag_to_key, events.tags)
        for wall_time, step, key, value in zip(
            events.wall_times, events.steps, keys, events.values, strict=True
        ):
            if key is None:
                continue
            if (
                step != row.get("step")
                or key in row
                or ("epoch" in row and not _can_follow_epoch(key, row))
            ):
                self._emit_row()
                row = self._row = {"step": step}
                self._row_time, self._emitted_key_count = wall_time, 0
            row[key] = value

    def _emit_row(self) -> None:
        """Pass `_row` to the segmenter, unless it has no new key."""
        row, was_emitted = self._row, self._emitted_key_count > 0
        if len(row) == self._emitted_key_count:
            return
        is_training_row = "loss" in row or "learning_rate" in row or _is_train_summary(row)
        # Before the arguments, only an evaluation row identifies the file as the Trainer's.
        if self._arguments is None and (is_training_row or "eval_runtime" not in row):
            return
        if self._is_awaiting_first_row and not is_training_row:
            return  # An evaluation before training does not determine the resume step.
        self._emitted_key_count = len(row)
        self._parsed_row_count += not was_emitted
        entry = LogEntry(
            row["step"], row, self._row_time, is_training_row, replaces_last_row=was_emitted
        )
        if self._is_awaiting_first_row:
            self._emit_first_row(entry)
        elif "train_runtime" in row:
            self._segmenter.add_entry(entry._replace(max_steps=self._infer_max_steps(row)))
        else:
            self._segmenter.add_entry(entry)

    def _emit_first_row(self, entry: LogEntry) -> None:
        arguments, self._is_awaiting_first_row = self._arguments or {}, False
        update = JobMetadataUpdate(
            attempt_id=f"{entry.step}@{entry.seconds}",
            job=_parse_job_location(os.path.basename(self._file.path if self._file else "")),
            hyperparameters=filter_hyperparameters(arguments),
        )
        max_steps = parse_max_steps(arguments.get("max_steps")) or self._infer_max_steps(self._row)
        entry = entry._replace(max_steps=max_steps, metadata_update=update)
        if entry.step <= (parse_integer(arguments.get("logging_steps")) or 0):
            self._segmenter.add_entry(LogEntry(0, seconds=entry.seconds, is_attempt_start=True))
            self._segmenter.add_entry(entry)
        else:
            self._segmenter.add_entry(entry, force_new_attempt=True)

    def _infer_max_steps(self, row: LogRow) -> int | None:
        """Return the step of `row` if it is the summary of a job that completed its epochs.

        Most jobs set only `num_train_epochs`, so `max_steps` is unknown until they finish.
        """
        arguments = self._arguments or {}
        if not _is_train_summary(row) or parse_max_steps(arguments.get("max_steps")):
            return None
        epoch_count = parse_number(arguments.get("num_train_epochs")) or 0
        is_finished = row.get("epoch", 0) >= _MIN_FINISHED_EPOCH_FRACTION * epoch_count > 0
        return row["step"] if is_finished else None


def read_initial_arguments(storage: Storage, path: str) -> dict[str, Any] | None:
    """Return the training arguments at the start of the event file at `path`, if it has any."""
    with suppress(ReadError), open_run_file(storage, path, is_text=False) as stream:
        for records, offset in read_records(stream, _ARGUMENTS_SEARCH_BYTES):
            for events in decode_events(records[:2]):
                if isinstance(events, TextEvent):
                    return _parse_arguments(events)
            if offset >= _ARGUMENTS_SEARCH_BYTES:
                break
    return None


def _parse_arguments(event: TextEvent) -> dict[str, Any] | None:
    if event.tag == _ARGUMENTS_TAG:
        with suppress(ValueError, RecursionError):
            match json.loads(event.text):
                case {"output_dir": _} as arguments:
                    return dict(arguments)
    return None


@lru_cache(maxsize=4096)
def _convert_tag_to_key(tag: bytes) -> str | None:
    """Return the log key from which the Trainer derived `tag`, or None for any other tag."""
    section, _, name = tag.decode(errors="replace").partition("/")
    if section not in _KEY_PREFIXES_BY_SECTION or not name:
        return None
    key = _KEY_PREFIXES_BY_SECTION[section] + name
    return None if key == "step" else key


def _parse_job_location(file_name: str) -> JobLocation | None:
    if match := _FILE_NAME_PATTERN.fullmatch(file_name):
        return JobLocation(escape_unprintable(match["host"]), parse_integer(match["pid"]))
    return None


def _is_train_summary(row: LogRow) -> bool:
    return "train_runtime" in row and not row.keys().isdisjoint(TRAIN_SUMMARY_KEYS)


def _can_follow_epoch(key: str, row: LogRow) -> bool:
    """Return whether `key` still belongs to `row`, which already has its `epoch`."""
    return key == _TOKEN_COUNT_KEY or (key in _TOKEN_RATE_KEYS and _TOKEN_COUNT_KEY in row)
