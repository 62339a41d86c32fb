"""Notification receivers: a service that Apprise supports, or a command.

`run` creates receivers before it starts the job, to reject invalid options early, so this module
must stay cheap to import.
"""

import functools
import logging
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, Protocol

lazy import apprise
lazy import platformdirs
lazy import requests
lazy from urllib3.exceptions import InvalidHeader
lazy from urllib3.util import Retry

from watcher.config import NotificationOptions
from watcher.environment import get_child_environment
from watcher.errors import UserError
from watcher.notifications.incident_services import STATEFUL_URL_PREFIXES, IncidentService
from watcher.text import escape_unprintable

logger = logging.getLogger(__name__)

type NotifyType = Literal["failure", "warning", "success", "info"]  # As in `apprise.NotifyType`.

# Slack's <!channel> and <@id>, and the @name of other services, but not an address such as a@b.
_MENTION_PATTERN = re.compile(r"<(?=[@!#])|(?<![^\W_])@|@(?=everyone|here|channel|all)")
_MARKDOWN_PATTERN = re.compile(r"[\\`*_~|\[\]<>#$]")
# Apprise treats these services as plain text, but they render Markdown in every message.
_MARKDOWN_SERVICES = {"Discord", "Guilded", "Mattermost", "Revolt", "Zulip"}

_retry_after_values: ContextVar[list[float]] = ContextVar("retry_after_values")


@dataclass(frozen=True)
class NotificationMessage:
    """The content of one notification, before any escaping."""

    title: str
    lines: Sequence[str]
    notify_type: NotifyType = "failure"
    link: str | None = None
    # Variables for a `CommandReceiver`, without their TRAINER_WATCHER_ prefix.
    environment: Mapping[str, str] = frozendict()
    alert_keys: Sequence[
        str
    ] = ()  # The alerts that it triggers or resolves in an incident service.


class DeliveryResult(Enum):
    SENT = auto()
    PARTIALLY_SENT = auto()  # Some targets of the URL accepted the message, and others did not.
    FAILED = auto()


class Receiver(Protocol):
    """A destination of notifications."""

    name: str  # Appears in logs and metrics, so it contains no secret.
    identity: str  # Identifies the receiver across restarts. May contain secrets; never shown.
    is_critical_only: bool  # Whether it receives only the incidents of critical findings.
    is_rate_limited: bool  # Whether its messages are batched, throttled and paused while flapping.
    is_incident_service: bool  # Whether it tracks each alert, and so takes no batch of several.
    run_patterns: Sequence[str]  # Glob patterns of the runs that it is limited to, if any.
    max_body_length: int  # In characters.
    retry_after_seconds: float  # The Retry-After of the latest delivery, or 0.

    def deliver(
        self, message: NotificationMessage, delivered_targets: set[str] | None = None
    ) -> DeliveryResult:
        """Send `message` to the targets not in `delivered_targets`, and add those that accept."""


class AppriseReceiver:
    """Sends messages to one Apprise URL. `position` is its 1-based position among the URLs."""

    is_critical_only = False
    is_rate_limited = True

    def __init__(
        self,
        url: str,
        position: int,
        run_patterns: Sequence[str] = (),
        state_directory: Path | None = None,
    ) -> None:
        description = f"--notify URL {position}"
        if run_patterns:
            description = f'URL {position}, in runs."{run_patterns[0]}".notify,'
        # These libraries log URLs, including their secrets.
        for library in ("apprise", "urllib3"):
            logging.getLogger(library).propagate = False
        asset = None
        if state_directory and url.lower().startswith(STATEFUL_URL_PREFIXES):
            storage_path = str(state_directory / "apprise")
            asset = apprise.AppriseAsset(
                storage_path=storage_path, storage_mode=apprise.PersistentStoreMode.FLUSH
            )
        self._apprise = apprise.Apprise(asset=asset)
        scheme = re.match(r"\w+(?=://)", url)
        if not scheme or not self._apprise.add(url):
            raise UserError(f"{description} is not a valid Apprise URL")
        if len(self._apprise) > 1:
            raise UserError(f"{description} contains several URLs; pass each separately")
        install_retry_after_hook()

        plugin: Any = self._apprise[0]
        if plugin.overflow_mode == "upstream":  # The service would reject a long message forever.
            plugin.overflow_mode = apprise.OverflowMode.TRUNCATE
        self.name = f"{position}-{scheme[0].lower()}"
        self.identity = url
        self.run_patterns = run_patterns
        self._incident_service = IncidentService.from_plugin(plugin, url)
        self.is_incident_service = self._incident_service is not None
        self.max_body_length: int = plugin.body_maxlen
        self.retry_after_seconds = 0.0
        self._is_markdown = (
            plugin.resolve_format("text") == "markdown"
            or str(plugin.service_name) in _MARKDOWN_SERVICES
        )
        self._target_tracker = _TargetTracker(plugin)

    def deliver(
        self, message: NotificationMessage, delivered_targets: set[str] | None = None
    ) -> DeliveryResult:
        lines = [*map(self._escape_text, message.lines), *filter(None, [message.link])]
        tracker = self._target_tracker
        tracker.begin_delivery(set() if delivered_targets is None else delivered_targets)
        with _capture_retry_after() as retry_after_values:
            is_sent = all(
                self._apprise.notify(
                    "\n".join(lines),
                    self._escape_text(message.title),
                    message.notify_type,
                    body_format="markdown" if self._is_markdown else "text",
                )
                for _ in self._select_alerts(message.alert_keys)
            )
        self.retry_after_seconds = max(retry_after_values, default=0)
        if is_sent:
            return DeliveryResult.SENT
        return DeliveryResult.PARTIALLY_SENT if tracker.is_partial else DeliveryResult.FAILED

    def _select_alerts(self, alert_keys: Sequence[str]) -> Iterator[None]:
        """Yield once for each alert of an incident service, or once for any other service."""
        if self._incident_service and alert_keys:
            yield from map(self._incident_service.set_alert_key, alert_keys)
        else:
            yield

    def _escape_text(self, line: str) -> str:
        """Disable mentions and markup in `line`, which can contain user-supplied text."""
        text = _MENTION_PATTERN.sub("\\g<0>\u200b", escape_unprintable(line))
        return _MARKDOWN_PATTERN.sub(r"\\\g<0>", text) if self._is_markdown else text


class _TargetTracker:
    """Records which targets of an Apprise `plugin` accepted a message.

    Apprise returns one result for a URL, but its plugin marks each delivered target and skips the
    marked ones. The plugin clears the marks when a call ends; this class preserves them for a
    later retry of the same message.
    """

    def __init__(self, plugin: Any) -> None:
        self._has_multiple_targets = len(plugin) > 1 + plugin.retry
        self._original_mark_delivered = plugin.mark_delivered
        self._original_is_delivered = plugin.is_delivered
        plugin.mark_delivered = self._mark_delivered
        plugin.is_delivered = self._is_delivered
        self.begin_delivery(set())

    def begin_delivery(self, delivered_targets: set[str]) -> None:
        self._delivered_targets = delivered_targets
        self._skipped_targets = frozenset(delivered_targets)

    @property
    def is_partial(self) -> bool:
        """Whether a failed delivery succeeded for some of the targets."""
        return self._has_multiple_targets and bool(self._delivered_targets)

    def _mark_delivered(self, key: object, per_message: bool = False) -> None:
        if not per_message:  # Per-message marks are for attachments such as icons.
            self._delivered_targets.add(repr(key))
        self._original_mark_delivered(key, per_message)

    def _is_delivered(self, key: object, per_message: bool = False) -> bool:
        return repr(key) in self._skipped_targets or self._original_is_delivered(key, per_message)


class CommandReceiver:
    """Starts `command` once for each incident, without waiting: it may be copying a checkpoint."""

    is_critical_only = True
    is_rate_limited = False  # The command may have to stop a job, however often that happens.
    is_incident_service = False
    run_patterns: Sequence[str] = ()
    max_body_length = sys.maxsize
    retry_after_seconds = 0.0

    def __init__(self, command: str, position: int = 1) -> None:
        self.name = "on-critical" if position == 1 else f"on-critical-{position}"
        self.identity = command
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise UserError(f"--on-critical: {str(error).lower()}") from None
        if not self._arguments or not shutil.which(self._arguments[0]):
            raise UserError("--on-critical must start with an executable program")

    def deliver(
        self, message: NotificationMessage, delivered_targets: set[str] | None = None
    ) -> DeliveryResult:
        environment = get_child_environment()
        environment.pop("TRAINER_WATCHER_NOTIFY", None)
        environment |= {
            f"TRAINER_WATCHER_{name}": value.replace("\0", "")
            for name, value in message.environment.items()
        }
        process = subprocess.Popen(self._arguments, env=environment, stdin=subprocess.DEVNULL)
        threading.Thread(
            target=self._reap_process, args=[process, message.title], daemon=True
        ).start()
        return DeliveryResult.SENT

    def _reap_process(self, process: subprocess.Popen[bytes], title: str) -> None:
        if exit_status := process.wait():
            logger.warning("%s: --%s exited with status %d", title, self.name, exit_status)


def create_receivers(options: NotificationOptions) -> list[Receiver]:
    """Create a receiver for each distinct URL and command. Raise `UserError` if one is invalid."""
    patterns_by_url: dict[str, list[str]] = {url: [] for url in options.urls}
    for pattern, url in options.urls_by_pattern:
        if url not in options.urls:  # Otherwise it receives every run anyway.
            patterns_by_url.setdefault(url, []).append(pattern)
    commands = dict.fromkeys(options.commands)
    return [
        *(
            AppriseReceiver(url, position, patterns, get_state_directory(options))
            for position, (url, patterns) in enumerate(patterns_by_url.items(), start=1)
        ),
        *(CommandReceiver(command, position) for position, command in enumerate(commands, start=1)),
    ]


def get_state_directory(options: NotificationOptions) -> Path:
    """Return the real path of `--state-dir`, or of its default."""
    return (options.state_directory or platformdirs.user_state_path("trainer-watcher")).resolve()


@functools.cache
def install_retry_after_hook() -> None:
    """Wrap `requests.Session.send` for the whole process, once, to read Retry-After headers.

    Apprise does not expose that header, and its plugins offer no hook. The wrapper has no effect
    on requests made outside a delivery.
    """
    original_send = requests.Session.send

    def send_request(session: requests.Session, *args: Any, **kwargs: Any) -> requests.Response:
        response = original_send(session, *args, **kwargs)
        with suppress(LookupError, ValueError, InvalidHeader):
            header = response.headers["Retry-After"]
            _retry_after_values.get().append(Retry().parse_retry_after(header))
        return response

    requests.Session.send = send_request  # type: ignore[assignment, method-assign]


@contextmanager
def _capture_retry_after() -> Iterator[list[float]]:
    """Collect the value, in seconds, of each Retry-After header received within the block."""
    with _retry_after_values.set([]):
        yield _retry_after_values.get()
