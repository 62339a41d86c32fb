"""Load the `--config` file, with the checks that need the detection package."""

from dataclasses import replace
from pathlib import Path
lazy from concurrent.futures import ProcessPoolExecutor
lazy from multiprocessing import get_context

from watcher.config import Config, NotificationOptions, reject_unknown_keys
from watcher.errors import UserError
lazy from watcher.detection import FindingKind
lazy from watcher.detection.expression import ExpressionError, RowExpression
lazy from watcher.incidents.incident import IncidentType

# Besides the kinds and the incident types, these name a notification or a filter of the web UI.
_OTHER_RESERVED_RULE_NAMES = ("ended", "none", "not_kept", "recovered")


def load_config(path: Path | None) -> Config:
    """Load and validate the file at `path`. Raise `UserError` if it is invalid."""
    config = Config.load(path)
    if config.custom_rules or any(table.disabled_kinds for table in config.run_tables):
        # Polars starts threads. `check` and `run` must have none, since they fork later.
        with ProcessPoolExecutor(1, get_context("fork")) as executor:
            try:
                executor.submit(_validate_rules, config).result()
            except ValueError as error:
                raise UserError(f"{path}: {error}") from None
    return config


def add_configured_receivers(options: NotificationOptions, config: Config) -> NotificationOptions:
    """Return `options` with the `notify` URLs of the `[runs."PATTERN"]` tables."""
    pairs = [(table.pattern, url) for table in config.run_tables for url in table.notify_urls]
    return replace(options, urls_by_pattern=pairs)


def _validate_rules(config: Config) -> None:
    reserved_names = {*FindingKind, *IncidentType, *_OTHER_RESERVED_RULE_NAMES}
    for rule in config.custom_rules:
        if rule.name in reserved_names:
            raise ValueError(f"rule {rule.name}: the name is reserved for a built-in finding")
        try:
            RowExpression(rule.when).validate()
        except ExpressionError as error:
            raise ValueError(f"rule {rule.name}: `when` {error}") from None
    kinds = [*map(str, FindingKind), *(rule.name for rule in config.custom_rules)]
    for table in config.run_tables:
        prefix = f'finding kind in runs."{table.pattern}".disable: '
        reject_unknown_keys(table.disabled_kinds, kinds, prefix)
