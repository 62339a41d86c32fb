"""A synchronous notification dispatcher, its fixtures, and a webhook that rejects some requests."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_healthy_rows,
    write_checkpoint,
)
from tests.support.servers import WebhookServer
from watcher.config import NotificationOptions
from watcher.notifications.dispatcher import NotificationDispatcher
from watcher.notifications.receivers import AppriseReceiver
from watcher.notifications.state import NotificationStateStore

HOUR = 3600
DAY = 24 * HOUR
NONFINITE_TITLE = "a is broken: nonfinite"
RECOVERED_TITLE = "a has recovered"


class NotifierHarness:
    """Delivers through Apprise to the HTTP server `webhook`, on the clock of `scanner`."""

    def __init__(self, scanner, directory, webhook):
        self.scanner = scanner
        self.state_directory = directory / "state"
        self.webhook = webhook
        self.restart()

    def restart(self, receiver=None, identity=None, **options):
        """Replace the dispatcher, as a restart does. `options` are `NotificationOptions`."""
        receiver = receiver or AppriseReceiver(f"json://u:s3cret@{self.webhook.address}/t0ken", 1)
        store = NotificationStateStore(self.state_directory, identity or receiver.identity)
        self.dispatcher = NotificationDispatcher(
            receiver, store, self.scanner.scan, NotificationOptions(**options)
        )

    def dispatch_pending(self, advance_seconds=1):
        """Advance the clock, scan and dispatch. Return the titles of the new messages."""
        self.scanner.now += advance_seconds
        previous_count = len(self.webhook.bodies)
        self.dispatcher.dispatch_pending()
        return self.webhook.titles[previous_count:]

    @property
    def last_body(self):
        return self.webhook.bodies[-1]["message"]


class SelectiveWebhook(WebhookServer):
    """Responds with 403 to a request that contains `rejected_content`, unless that is None."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _SelectiveHandler
        self.rejected_content = b"revoked"
        self.retry_after = None


class _SelectiveHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        rejected_content = self.server.rejected_content
        if is_accepted := rejected_content is None or rejected_content not in body:
            self.server.bodies.append(json.loads(body))
        self.send_response(200 if is_accepted else 403)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def notifier(scanner, tmp_path):
    """A `NotifierHarness`. Its clock is in the past, so that no test produces a future mtime."""
    scanner.now -= 9 * DAY
    with WebhookServer() as webhook:
        yield NotifierHarness(scanner, tmp_path, webhook)


@pytest.fixture
def selective_webhook():
    with SelectiveWebhook() as webhook:
        yield webhook


@pytest.fixture
def write_run(root, scanner):
    """A function that writes a checkpoint of the run "a" at the scanner's current time."""
    return lambda rows, **metadata: write_checkpoint(
        root / "a", rows, mtime=scanner.now, **metadata
    )


@pytest.fixture
def log_event(root, scanner):
    """A function that appends to the callback log of the run "a", which is at step 200 of 900."""

    def append_event(event, attempt="first", **fields):
        line = {"event": event, "attempt": attempt, "step": 200, "time": scanner.now, **fields}
        append_lines(root / "a" / CALLBACK_LOG, [line], mtime=scanner.now)

    location = {"host": "gpu-07", "pid": 41, "slurm_job": "9_3"}
    append_event("begin", step=0, version=2, max_steps=900, heartbeat=10, **location)
    for row in make_healthy_rows(20):
        append_event("log", row=row)
    write_checkpoint(root / "a", make_healthy_rows(20), mtime=scanner.now, max_steps=900)
    return append_event
