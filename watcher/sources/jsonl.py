"""The JSON Lines logs of `WatcherCallback`, LLaMA-Factory and ms-swift."""

import math
import re
from typing import override

from watcher.errors import ErrorReason, ReadError
from watcher.history import LogRow, parse_integer, parse_number
from watcher.history.history import parse_max_steps
from watcher.sources.base import AttemptOutcome, JobLocation, ProcessIdentity, SourcePrecedence
from watcher.sources.segmentation import JobMetadataUpdate, LogEntry
from watcher.sources.tail import JsonLinesSource
from watcher.text import escape_unprintable, redact_secrets, truncate_text
lazy from watcher.sources.training_args import filter_hyperparameters

CALLBACK_LOG_FILE_NAME = "trainer_watcher.jsonl"
LLAMA_FACTORY_LOG_FILE_NAME = "trainer_log.jsonl"
SWIFT_LOG_FILE_NAME = "logging.jsonl"

CALLBACK_LOG_FORMAT_VERSIONS = (1, 2)

_MAX_TEXT_LENGTH = 300
_MAX_REDACTION_LENGTH = 4096
_NOT_IDLE_UPDATE = JobMetadataUpdate(idle_seconds=0, is_in_silent_work=False)

_LLAMA_FACTORY_KEY_ALIASES = frozendict(lr="learning_rate", accuracy="rewards/accuracies")
# These tools add keys for their progress bars, which no checkpoint contains.
_LLAMA_FACTORY_PROGRESS_KEY_PATTERN = re.compile(
    r"(current|total)_steps|percentage|(elapsed|remaining)_time|throughput|total_tokens|vram_.*"
)
_SWIFT_PROGRESS_KEY_PATTERN = re.compile(
    r"global_step(/max_steps)?|iteration|percentage|(elapsed|remaining)_time"
    r"|memory\(GiB\)|train_speed\(.*"
)

_MAX_DURATION_LENGTH = 64
_DURATION_COMPONENT_PATTERN = re.compile(r"(\d{1,9}) ?([dhms])")
_HOURS_MINUTES_SECONDS_PATTERN = re.compile(r"(\d{1,9}):(\d\d):(\d\d)")
_SECONDS_PER_UNIT = frozendict(d=86400, h=3600, m=60, s=1)


class CallbackLogSource(JsonLinesSource):
    """Reads the log of `WatcherCallback`. docs/live-logs.md describes each format version."""

    precedence = SourcePrecedence.EXACT
    has_unix_times = True
    has_exclusive_name = True

    @override
    def _parse_entry(self, record: LogRow) -> LogEntry | None:
        event, row = record.get("event"), record.get("row")
        if event == "begin":
            _check_format_version(record)
        step = parse_integer((row if isinstance(row, dict) else record).get("step"))
        if step is None:
            return None
        seconds, attempt_id = _parse_seconds(record.get("time")), _parse_text(record.get("attempt"))
        if event == "log" and isinstance(row, dict):
            row["step"] = step
            return LogEntry(
                step,
                row,
                seconds,
                is_training_row="loss" in row,
                attempt_id=attempt_id,
                metadata_update=_NOT_IDLE_UPDATE,
            )
        entry = LogEntry(step, seconds=seconds, attempt_id=attempt_id)
        match event, record.get("outcome"):
            case "begin", _:
                # Version 1 has no attempt ID, so the first step and time serve as one.
                update = _parse_begin_record(record, attempt_id or f"{step}@{seconds}")
                max_steps = parse_max_steps(record.get("max_steps"))
                entry = entry._replace(is_attempt_start=True, max_steps=max_steps)
            case "alive", _:
                update = JobMetadataUpdate(
                    idle_seconds=_parse_seconds(record.get("idle")) or 0,
                    is_in_silent_work=record.get("silent") is True,
                    longest_silent_seconds=_parse_seconds(record.get("longest_silent")),
                )
            case "initial_loss", _:
                loss = parse_number(record.get("loss"))
                sample_count = parse_integer(record.get("samples")) or 0
                update = JobMetadataUpdate(
                    initial_loss=loss if loss is not None and math.isfinite(loss) else None,
                    initial_loss_sample_count=sample_count if sample_count > 0 else None,
                )
            case "train_end", _:
                inode = record.get("inode")
                update = JobMetadataUpdate(
                    has_training_ended=True,
                    idle_seconds=0,
                    original_inode=inode if isinstance(inode, int) else None,
                )
            case "shutdown", outcome if outcome in list(AttemptOutcome):
                update = JobMetadataUpdate(
                    outcome=AttemptOutcome(outcome), is_outcome_provisional=True, idle_seconds=0
                )
            case "end", outcome if outcome in list(AttemptOutcome):
                update = JobMetadataUpdate(
                    outcome=AttemptOutcome(outcome),
                    is_outcome_provisional=False,
                    failure_message=_parse_failure(record.get("failure")),
                )
            case _:
                return None
        return entry._replace(metadata_update=update)


class LlamaFactoryLogSource(JsonLinesSource):
    """Reads the log of LLaMA-Factory."""

    precedence = SourcePrecedence.KEY_SUBSET

    @override
    def _parse_entry(self, record: LogRow) -> LogEntry | None:
        step = parse_integer(record.get("current_steps", record.get("step")))
        if step is None or parse_integer(record.get("total_steps")) is None:
            return None
        max_steps = parse_max_steps(record["total_steps"])
        # Older versions write every key on every line, with null for those that do not apply.
        row = {
            _LLAMA_FACTORY_KEY_ALIASES.get(key, key): value
            for key, value in record.items()
            if value is not None and not _LLAMA_FACTORY_PROGRESS_KEY_PATTERN.fullmatch(key)
        }
        if row.keys() - {"step", "epoch"}:
            return _create_timed_entry(step, row, max_steps, record)
        # A line with no metrics, such as the summary, still provides the step. With no epoch
        # either, it counts the batches of an evaluation job, which has not trained.
        return LogEntry(step, max_steps=max_steps) if "epoch" in row else LogEntry(0)


class SwiftLogSource(JsonLinesSource):
    """Reads the log of ms-swift and Megatron-SWIFT."""

    precedence = SourcePrecedence.EIGHT_DECIMALS

    @override
    def _parse_entry(self, record: LogRow) -> LogEntry | None:
        progress = record.get("global_step/max_steps", record.get("iteration"))
        if isinstance(progress, str) and "/" in progress:
            raw_step, _, raw_max_steps = progress.partition("/")
        elif "epoch" in record and (
            record.keys() & {"learning_rate", "eval_runtime", "train_runtime"}
        ):
            raw_step, raw_max_steps = record.get("global_step", ""), ""
        else:  # For example the final line, which is also written after a crash.
            return None
        if (step := parse_integer(raw_step)) is None:
            return None
        # Megatron-SWIFT writes neither a summary nor a row for the steps after its last interval.
        self._segmenter.may_skip_last_row = "iteration" in record
        row = {
            key: value
            for key, value in record.items()
            if not _SWIFT_PROGRESS_KEY_PATTERN.fullmatch(key)
        }
        return _create_timed_entry(step, row, parse_max_steps(raw_max_steps), record)


def _check_format_version(record: LogRow) -> None:
    if parse_integer(record.get("version", 1)) not in CALLBACK_LOG_FORMAT_VERSIONS:
        message = "has an unsupported format version: upgrade trainer-watcher"
        raise ReadError(ErrorReason.INVALID, message)


def _parse_begin_record(record: LogRow, attempt_id: str) -> JobMetadataUpdate:
    location = JobLocation(
        host=_parse_text(record.get("host")),
        pid=parse_integer(record.get("pid")),
        slurm_job=_parse_text(record.get("slurm_job")),
        pod=_parse_text(record.get("pod")),
    )
    arguments = record.get("hyperparameters")
    return JobMetadataUpdate(
        attempt_id=attempt_id,
        job=location if any(location) else None,
        process=_parse_process(record.get("process")),
        heartbeat_interval=_parse_seconds(record.get("heartbeat")),
        hyperparameters=filter_hyperparameters(arguments if isinstance(arguments, dict) else {}),
    )


def _parse_process(value: object) -> ProcessIdentity | None:
    match value:
        case {"boot_id": str(boot_id), "pid_namespace": int(inode), "start_ticks": int(ticks)}:
            return ProcessIdentity(boot_id, inode, ticks)
    return None


def _parse_failure(value: object) -> str | None:
    """Parse a failure message, which releases up to 0.2.0 wrote without redaction."""
    if not isinstance(value, str):
        return None
    return _parse_text(redact_secrets(value[:_MAX_REDACTION_LENGTH]))


def _parse_seconds(value: object) -> float | None:
    """Return `value` if it is a finite, non-negative number."""
    seconds = parse_number(value)
    return seconds if seconds is not None and 0 <= seconds < math.inf else None


def _parse_text(value: object) -> str | None:
    """Return `value`, truncated and escaped, if it is a non-empty string."""
    if isinstance(value, str) and value:
        return escape_unprintable(truncate_text(value, _MAX_TEXT_LENGTH))
    return None


def _create_timed_entry(step: int, row: LogRow, max_steps: int | None, record: LogRow) -> LogEntry:
    """Return the entry for a tool that writes `elapsed_time`, and logs each step's loss once."""
    has_loss, seconds = "loss" in row, _parse_duration(record.get("elapsed_time"))
    return LogEntry(
        step,
        {**row, "step": step},
        seconds,
        is_training_row=has_loss,
        max_steps=max_steps,
        replaces_step_rows=has_loss,
    )


def _parse_duration(value: object) -> float | None:
    """Return the seconds in a duration like `1 day, 2:03:04` or `1d 2h 3m 4s`."""
    text = _HOURS_MINUTES_SECONDS_PATTERN.sub(r"\1h \2m \3s", str(value)[:_MAX_DURATION_LENGTH])
    components = _DURATION_COMPONENT_PATTERN.findall(text)
    if not components:
        return None
    return sum(int(count) * _SECONDS_PER_UNIT[unit] for count, unit in components)
