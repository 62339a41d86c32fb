"""A recovery resolves the alert that its incident triggered. Every request goes to loopback."""

import json

import pytest
import requests

from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint
from watcher.notifications.receivers import (
    AppriseReceiver,
    NotificationMessage,
    install_retry_after_hook,
)

PAGERDUTY_URL = "pagerduty://routing@token"


@pytest.fixture
def sent_requests(notifier, monkeypatch):
    """Redirects each plugin's requests to the webhook, and records their URLs and bodies."""
    install_retry_after_hook()  # Otherwise the first receiver would wrap the temporary patch.
    records, original_send = [], requests.Session.send

    def send_to_webhook(session, request, **options):
        records.append((request.url, json.loads(request.body)))
        request.url = f"http://{notifier.webhook.address}/"
        response = original_send(session, request, **options | {"proxies": {}})
        response._content = b'{"requestId": "1", "result": "success"}'
        return response

    monkeypatch.setattr(requests.Session, "send", send_to_webhook)
    return records


@pytest.fixture
def dispatch_events(notifier, sent_requests):
    """A function that restarts and dispatches, and returns PagerDuty's new actions and keys."""

    def restart_and_dispatch(url=PAGERDUTY_URL, **options):
        sent_requests.clear()
        notifier.restart(AppriseReceiver(url, 1), **options)
        notifier.scanner.now += 1
        notifier.dispatcher.dispatch_pending(is_final=True)
        return [(body["event_action"], body["dedup_key"]) for _, body in sent_requests]

    return restart_and_dispatch


def test_recovery_resolves_alert_after_rename(root, scanner, write_run, dispatch_events):
    write_run(make_nan_rows(20, 5))
    ((action, alert_key),) = dispatch_events()
    assert action == "trigger"

    (root / "a").rename(root / "b")
    assert dispatch_events() == []
    write_checkpoint(root / "b", make_healthy_rows(30), mtime=scanner.now)
    assert dispatch_events() == [("resolve", alert_key)]


def test_each_run_has_its_own_alert(root, scanner, dispatch_events):
    for index in range(6):
        write_checkpoint(root / f"a{index}", make_nan_rows(20, 5, index), mtime=scanner.now)
    assert len(set(dispatch_events())) == 6


def test_finished_run_triggers_nothing(write_run, dispatch_events):
    write_run(make_healthy_rows(20), max_steps=200)
    assert dispatch_events(notify_on_end=True) == []


def test_url_options_take_precedence(sent_requests):
    receiver = AppriseReceiver(f"{PAGERDUTY_URL}?action=trigger&dedup=fixed", 1)
    receiver.deliver(NotificationMessage("title", ["line"], "success", alert_keys=["key"]))
    ((_, body),) = sent_requests
    assert (body["event_action"], body["dedup_key"]) == ("trigger", "fixed")


@pytest.mark.parametrize(
    ("url", "expected_text"),
    [
        (PAGERDUTY_URL, "resolve"),
        ("pagertree://int_xxxxxxxxxxx", "resolve"),
        ("signl4://secret", "resolved"),
        ("splunk://routing@token", "RECOVERY"),
        ("ilert://" + "k" * 32, "RESOLVE"),
        ("squadcast://" + "a" * 40, "resolve"),
        ("opsgenie://token", "/close"),
        ("jira://token", "/close"),
    ],
)
def test_service_triggers_and_resolves(sent_requests, tmp_path, url, expected_text):
    for notify_type in ("failure", "success"):
        receiver = AppriseReceiver(url, 1, state_directory=tmp_path)  # As after a restart.
        receiver.deliver(NotificationMessage("title", ["line"], notify_type, alert_keys=["key-1"]))
    trigger, resolution = map(str, sent_requests)
    assert "key-1" in trigger
    assert expected_text not in trigger
    assert expected_text in resolution
