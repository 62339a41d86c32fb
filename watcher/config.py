"""Input limits, option dataclasses and the loader of the `--config` file.

The CLI and the job supervisor import this module at start-up, so its heavier imports are lazy.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
lazy import difflib
lazy import tomllib
lazy from fnmatch import fnmatchcase

lazy import msgspec
lazy import xxhash

from watcher.errors import UserError
from watcher.thresholds import THRESHOLD_FIELDS, Thresholds

# Input limits. Each is far above what real runs produce.
MAX_FILE_BYTES = 2 << 30
# The largest unit that is parsed at once: a row, a log line, or a file that needs transcoding.
MAX_CHUNK_BYTES = 64 << 20
MAX_NESTING_DEPTH = 32
MAX_KEY_COUNT = 1000
MAX_KEY_LENGTH = 256
# A longer list is treated as data, such as one score per sample, and not as separate metrics.
MAX_LIST_LENGTH = 100

# The labels that our metrics and alerts, or Prometheus itself, already use.
RESERVED_LABEL_NAMES = frozenset(
    {"root", "run", "owner", "trouble", "kind", "state", "attempt", "checkpoint", "resumable"}
    | {"severity", "reason", "cause", "scope", "url", "grafana_url", "family", "metric", "name"}
    | {"hostname", "slurm_job_id", "pod_name", "model_name", "source", "axis", "key"}
    | {"job", "instance", "namespace", "pod", "container", "service", "endpoint"}
    | {"alertname", "alertstate", "le", "quantile"}
)
_RUN_TABLE_KEYS = ("labels", "disable", "notify", "data_switch_steps")
_MAX_LISTED_KEY_COUNT = 8


@dataclass(frozen=True)
class CustomRule:
    """A `[[rules]]` table. The attribute names are its keys."""

    name: str
    when: str
    min_rows: int = 1
    severity: Literal["warning", "critical"] = "warning"
    runs: str = "*"


@dataclass(frozen=True)
class RunTable:
    """A `[runs."PATTERN"]` table. `thresholds` has values by `Thresholds` attribute name."""

    pattern: str
    thresholds: frozendict[str, Any]
    labels: frozendict[str, str]
    disabled_kinds: tuple[str, ...]
    notify_urls: tuple[str, ...]
    data_switch_steps: tuple[int, ...]


@dataclass(frozen=True)
class RunConfig:
    """The settings that apply to one run."""

    thresholds: Thresholds = field(default_factory=Thresholds)
    labels: frozendict[str, str] = frozendict()
    disabled_kinds: frozenset[str] = frozenset()
    data_switch_steps: tuple[int, ...] = ()
    custom_rules: tuple[CustomRule, ...] = ()


@dataclass(frozen=True)
class Config:
    """The contents of a configuration file. Sequences are in file order."""

    default_thresholds: Thresholds = field(default_factory=Thresholds)
    run_tables: tuple[RunTable, ...] = ()
    label_patterns: tuple[re.Pattern[str], ...] = ()
    custom_rules: tuple[CustomRule, ...] = ()

    @classmethod
    def load(cls, path: Path | None) -> Self:
        """Load the TOML file at `path`, or return the defaults if `path` is None.

        Raises:
            UserError: The file is unreadable, or has invalid syntax, keys or values.
        """
        if path is None:
            return cls()
        try:
            return cls._from_document(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: {error}") from None

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        reject_unknown_keys(document, ["thresholds", "runs", "label_patterns", "rules"], "key ")
        threshold_table = _require_table(document.get("thresholds", {}), "thresholds")
        reject_unknown_keys(threshold_table, THRESHOLD_FIELDS, "key thresholds.")
        run_tables = _require_table(document.get("runs", {}), "runs")
        label_patterns = _convert_value(
            document.get("label_patterns", []), list[str], "label_patterns"
        )
        return cls(
            Thresholds(**_parse_thresholds(threshold_table, "thresholds")),
            tuple(_parse_run_table(pattern, table) for pattern, table in run_tables.items()),
            tuple(map(_parse_label_pattern, label_patterns)),
            _parse_custom_rules(document.get("rules", [])),
        )

    def get_run_config(self, run_name: str) -> RunConfig:
        """Return the settings for `run_name`. Every matching pattern applies, in file order."""
        thresholds, labels = self.default_thresholds, dict[str, str]()
        for pattern in self.label_patterns:
            if match := pattern.search(run_name):
                labels |= {name: value for name, value in match.groupdict().items() if value}
        tables = [table for table in self.run_tables if fnmatchcase(run_name, table.pattern)]
        for table in tables:
            thresholds = replace(thresholds, **table.thresholds)
            labels |= table.labels
        disabled_kinds = frozenset(kind for table in tables for kind in table.disabled_kinds)
        return RunConfig(
            thresholds,
            frozendict({name: value for name, value in labels.items() if value}),
            disabled_kinds,
            tuple(sorted({step for table in tables for step in table.data_switch_steps})),
            tuple(
                rule
                for rule in self.custom_rules
                if fnmatchcase(run_name, rule.runs) and rule.name not in disabled_kinds
            ),
        )


class Shard(NamedTuple):
    """One of `shard_count` disjoint partitions of the runs. `shard_index` starts at 0."""

    shard_index: int = 0
    shard_count: int = 1

    def owns_run(self, run_name: str) -> bool:
        """Return whether `run_name` belongs to this shard.

        Only the name is hashed, so the assignment is equal on every host and in every release.
        """
        if self.shard_count == 1:
            return True
        return xxhash.xxh64_intdigest(os.fsencode(run_name)) % self.shard_count == self.shard_index


@dataclass(frozen=True)
class ScanOptions:
    """The options of a `RunRegistry`, other than its paths.

    Attributes:
        config: The settings for each run.
        shard: The partition of the runs to read.
        max_age_seconds: Runs whose latest write is older than this are ignored.
        read_timeout: Seconds after which a file system call is reported as hung.
        job_start_time: Unix time before which idle time does not count toward a stall.
        exclude_patterns: Glob patterns of directories that are neither listed nor watched.
        retention_directory: Where good checkpoints are retained (`--keep-good`), if anywhere.
        clock: Returns the current Unix time.
        is_retention_writable: If false, retained checkpoints are reported but never modified.
        history_only: If true, no rules are evaluated and no checkpoints are validated.
    """

    config: Config = field(default_factory=Config)
    shard: Shard = field(default_factory=Shard)
    max_age_seconds: float = math.inf
    read_timeout: float = 60
    job_start_time: float = 0
    exclude_patterns: Sequence[str] = ()
    retention_directory: Path | None = None
    clock: Callable[[], float] = time.time
    is_retention_writable: bool = True
    history_only: bool = False


@dataclass(frozen=True)
class NotificationOptions:
    """The receivers of notifications, and the events that they receive.

    Attributes:
        urls: Apprise URLs (`--notify`).
        notify_on_end: Whether to notify when a run ends.
        commands: Shell commands to run for a critical incident (`--on-critical`).
        state_directory: Where sent notifications are recorded, if not in the default directory.
        notify_on_warning: Whether to notify of warnings too.
        external_url: The base URL of the web UI, for links in notifications.
        urls_by_pattern: Pairs of a run name pattern and an Apprise URL for only those runs.
    """

    urls: Sequence[str] = ()
    notify_on_end: bool = False
    commands: Sequence[str] = ()
    state_directory: Path | None = None
    notify_on_warning: bool = False
    external_url: str | None = None
    urls_by_pattern: Sequence[tuple[str, str]] = ()


def _parse_run_table(pattern: str, value: object) -> RunTable:
    name = f'runs."{pattern}"'
    table = _require_table(value, name)
    reject_unknown_keys(table, [*_RUN_TABLE_KEYS, *THRESHOLD_FIELDS], f"key {name}.")
    labels = _convert_value(table.get("labels", {}), dict[str, str], f"{name}.labels")
    _validate_label_names(labels, f"{name}.labels")
    return RunTable(
        pattern,
        _parse_thresholds(table, name),
        frozendict(labels),
        _convert_value(table.get("disable", []), tuple[str, ...], f"{name}.disable"),
        _convert_value(table.get("notify", []), tuple[str, ...], f"{name}.notify"),
        _convert_value(
            table.get("data_switch_steps", []), tuple[int, ...], f"{name}.data_switch_steps"
        ),
    )


def _parse_label_pattern(text: str) -> re.Pattern[str]:
    name = f"label_patterns entry {text!r}"
    try:
        pattern = re.compile(text)
    except re.PatternError as error:
        raise ValueError(f"{name} is not a regular expression: {error}") from None
    if not pattern.groupindex:
        raise ValueError(f"{name} has no named group, such as (?P<team>[^/]+)")
    _validate_label_names(pattern.groupindex, name)
    return pattern


def _validate_label_names(label_names: Iterable[str], key_path: str) -> None:
    for name in label_names:
        if name in RESERVED_LABEL_NAMES or name.startswith(("__", "exported_")):
            raise ValueError(f"{key_path}: the label name {name!r} is reserved")
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(
                f"{key_path}: the label name {name!r} must consist of ASCII letters, digits and "
                "underscores, and not start with a digit"
            )


def _parse_custom_rules(value: object) -> tuple[CustomRule, ...]:
    if not isinstance(value, list):
        raise ValueError("rules must be an array of tables, each of which starts with [[rules]]")
    rules: dict[str, CustomRule] = {}
    for position, item in enumerate(value, start=1):
        table = _require_table(item, "[rules]")
        name = f"rule {table.get('name', position)}"
        reject_unknown_keys(table, [key.name for key in fields(CustomRule)], f"key in {name}: ")
        rule = _convert_value(table, CustomRule, name)
        _parse_positive_number(rule.min_rows, f"{name}: min_rows", is_integer=True)
        if not re.fullmatch(r"[a-zA-Z][\w-]{0,63}", rule.name, re.ASCII):
            raise ValueError(
                f"{name}: the name must start with a letter, and have at most 64 ASCII letters, "
                "digits, underscores and hyphens"
            )
        if rules.setdefault(rule.name, rule) is not rule:
            raise ValueError(f"{name}: another rule has the same name")
    return tuple(rules.values())


def _parse_thresholds(table: dict[str, Any], table_name: str) -> frozendict[str, Any]:
    """Return the thresholds in the TOML `table`, by `Thresholds` attribute name."""
    return frozendict(
        (
            threshold.name,
            _parse_positive_number(value, f"{table_name}.{key}", is_integer=threshold.type is int),
        )
        for key, value in table.items()
        if (threshold := THRESHOLD_FIELDS.get(key))
    )


def _convert_value[ValueT](value: object, value_type: type[ValueT], key_path: str) -> ValueT:
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key_path}: {str(error).replace('$.', '')}") from None


def _parse_positive_number(value: object, key_path: str, *, is_integer: bool) -> float:
    """Return `value` as a positive, finite number, or raise a ValueError that names `key_path`."""
    number_type: Any
    if is_integer:
        number_type, expected = Annotated[int, msgspec.Meta(gt=0)], "an integer"
    else:  # The upper bound rejects TOML's `inf`.
        number_type = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
        expected = "a finite number"
    try:
        number: float = msgspec.convert(value, number_type)
    except msgspec.ValidationError:
        raise ValueError(f"{key_path} must be {expected} above 0, not {value!r}") from None
    return number


def _require_table(value: object, table_name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{table_name} must be a table, such as [{table_name}]")
    return value


def reject_unknown_keys(keys: Iterable[str], valid_keys: Collection[str], prefix: str) -> None:
    """Raise a ValueError for the first of `keys` outside `valid_keys`, naming the nearest one."""
    for key in keys:
        if key not in valid_keys:
            # A long list would bury the hint, so its nearest key is named however far it is.
            cutoff = 0 if len(valid_keys) > _MAX_LISTED_KEY_COUNT else 0.6
            if nearest_keys := difflib.get_close_matches(key, valid_keys, n=1, cutoff=cutoff):
                raise ValueError(f"unknown {prefix}{key}; did you mean {nearest_keys[0]}?")
            raise ValueError(f"unknown {prefix}{key}; valid keys: {', '.join(valid_keys)}")
