"""Parameter types, and the options that several commands share."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, override

import click

lazy from watcher.config import NotificationOptions

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)

_ENVIRONMENT_PREFIX = "TRAINER_WATCHER_"
_SECONDS_PER_UNIT = frozendict({"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400})


class WatcherCommand(click.Command):
    """A command that shows defaults in its help, and reads each option from the environment.

    A variable is named after the option's flag: `--max-age` is TRAINER_WATCHER_MAX_AGE. Click's
    `auto_envvar_prefix` would name it after the Python parameter.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(show_default=True, max_content_width=100)
        for parameter in self.params:
            if isinstance(parameter, click.Option):
                flag_name = max(parameter.opts, key=len).removeprefix("--")
                parameter.envvar = _ENVIRONMENT_PREFIX + flag_name.upper().replace("-", "_")


class _UrlType(click.types.StringParamType):
    @override
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """Split at whitespace, and at a comma or semicolon only before whitespace or a scheme."""
        return [url for url in re.split(r"[\s,;]*(?:\s|$|[,;](?=\w+://))", rv) if url]


class _CommandLineType(click.types.StringParamType):
    @override
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """Treat the variable as one command line, although the option is repeatable."""
        return [rv]


def validate_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Return `paths` unchanged. Raises `click.BadParameter` if one is empty or is a URL."""
    for position, path in enumerate(paths, start=1):
        if not path:  # An unset shell variable must not select the working directory.
            raise click.BadParameter(f"PATH {position} is empty")
        if "://" in path:  # The message omits the URL, which can contain credentials.
            raise click.BadParameter(f"PATH {position} is a URL; each URL needs its own --notify")
    return paths


def parse_address(text: str) -> tuple[str, int]:
    """Parse `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:10722 or [::1]:10722")
    return match[1] or match[2], int(match[3])


def parse_duration(text: str) -> float:
    """Parse a positive number with an optional unit, and return seconds."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)([smhdw]?)", text)
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"{text!r} is not a duration above 0, such as 30, 90s, 15m, 12h or 30d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N`, and return the shard index and the shard count."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


def parse_external_url(text: str) -> str:
    """Validate a base URL, and return it without a trailing slash."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text):
        # The message omits `text`, which can contain a password.
        raise ValueError("expected http(s)://HOST[/PATH], with no password, query or fragment")
    return text.rstrip("/")


def create_duration_option[CommandT: Callable[..., Any]](
    *declarations: str, default: str | None = None, help: str
) -> Callable[[CommandT], CommandT]:
    """Like `click.option`, for a value that `parse_duration` converts to seconds."""
    return click.option(
        *declarations, type=parse_duration, default=default, metavar="DURATION", help=help
    )


paths_argument = click.argument(
    "paths",
    nargs=-1,
    required=True,
    metavar="PATH...",
    type=click.Path(readable=False),
    envvar=f"{_ENVIRONMENT_PREFIX}PATHS",
    callback=lambda context, parameter, paths: validate_paths(paths),
)
config_option = click.option(
    "--config", "config_file", type=EXISTING_FILE, help="TOML file of thresholds, labels and rules."
)
exclude_option = click.option(
    "--exclude",
    "exclude_patterns",
    multiple=True,
    metavar="PATTERN",
    help="Skip the directories that match PATTERN. Repeatable.",
)
listen_option = click.option(
    "--listen",
    "listen_address",
    type=parse_address,
    default="127.0.0.1:10722",
    metavar="HOST:PORT",
    help="Address of the HTTP server.",
)
read_timeout_option = create_duration_option(
    "--hung-after",
    "read_timeout",
    default="60",
    help="Timeout after which a blocked file system call is reported as hung.",
)
retention_option = click.option(
    "--keep-good",
    "retention_directory",
    type=DIRECTORY,
    metavar="DIR",
    help="Retain each run's last good checkpoint in DIR as hard links, unaffected by rotation.",
)
token_file_option = click.option(
    "--token-file", type=EXISTING_FILE, help="Require this file's content as a bearer token."
)


def add_notification_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the notification options to `command`, which receives them as `notification_options`."""

    @click.option(
        "--notify",
        "urls",
        type=_UrlType(),
        multiple=True,
        metavar="URL",
        help="Send notifications to this Apprise URL. Repeatable.",
    )
    @click.option(
        "--notify-warnings", "notify_on_warning", is_flag=True, help="Also notify on warnings."
    )
    @click.option(
        "--notify-finished", "notify_on_end", is_flag=True, help="Also notify when a run ends."
    )
    @click.option(
        "--external-url",
        type=parse_external_url,
        metavar="URL",
        help="Base URL of the web UI, for links in notifications.",
    )
    @click.option(
        "--on-critical",
        "hook_commands",
        type=_CommandLineType(),
        multiple=True,
        metavar="COMMAND",
        help="Start COMMAND once for each run with a critical finding. Repeatable.",
    )
    @click.option(
        "--state-dir",
        "state_directory",
        type=DIRECTORY,
        help="Directory that records sent notifications.  [default: the user's state directory]",
    )
    @functools.wraps(command)
    def wrapper(
        urls: tuple[str, ...],
        notify_on_warning: bool,
        notify_on_end: bool,
        external_url: str | None,
        hook_commands: tuple[str, ...],
        state_directory: Path | None,
        **kwargs: Any,
    ) -> None:
        notification_options = NotificationOptions(
            urls=urls,
            notify_on_end=notify_on_end,
            notify_on_warning=notify_on_warning,
            commands=hook_commands,
            state_directory=state_directory,
            external_url=external_url,
        )
        command(notification_options=notification_options, **kwargs)

    return wrapper
