"""The requests of Apprise's own plugins, received on loopback, and the command receiver."""

import json
import shlex
import sys

import pytest
import requests
from apprise.plugins.discord import NotifyDiscord

from tests.support.daemon import run_checked, wait_until
from tests.support.files import make_nan_rows, write_checkpoint
from tests.support.notifications import NotifierHarness
from watcher.notifications.receivers import (
    AppriseReceiver,
    CommandReceiver,
    DeliveryResult,
    NotificationMessage,
    install_retry_after_hook,
)

MARKUP_TEXT = "@all <!channel> <@123> _@here [x](y) *b* `c`"
LINK = "https://watch.example/?run=a_b"


@pytest.fixture
def discord(selective_webhook, monkeypatch):
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://{selective_webhook.address}")
    return AppriseReceiver(f"discord://{'1' * 18}/{'t' * 64}", 1)


@pytest.fixture
def mattermost(selective_webhook):
    return AppriseReceiver(f"mmost://{selective_webhook.address}/token", 1)


def test_mentions_are_disabled(selective_webhook):
    receiver = AppriseReceiver(f"json://{selective_webhook.address}", 1)

    receiver.deliver(NotificationMessage(MARKUP_TEXT, ["/home/kim@lab/a_b"]))

    (body,) = selective_webhook.bodies
    for mention in ("@all", "<!", "<@", "@here"):
        assert mention not in body["title"]
    assert body["title"].replace("\u200b", "") == MARKUP_TEXT
    assert body["message"] == "/home/kim@lab/a_b"


@pytest.mark.parametrize(("service", "field"), [("discord", "content"), ("mattermost", "text")])
def test_markdown_is_escaped(selective_webhook, request, service, field):
    receiver = request.getfixturevalue(service)

    result = receiver.deliver(NotificationMessage(MARKUP_TEXT, [MARKUP_TEXT], link=LINK))

    assert result is DeliveryResult.SENT
    text = selective_webhook.bodies[0][field]
    assert text.count(r"\[x\](y) \*b\* \`c\`") == 2
    assert "@all" not in text
    assert text.endswith(LINK)


def test_batch_fits_service_length_limit(selective_webhook, discord, scanner, root, tmp_path):
    notifier = NotifierHarness(scanner, tmp_path, selective_webhook)
    notifier.restart(discord)
    for seed in range(60):
        write_checkpoint(root / f"sweep_{seed}", make_nan_rows(20, 5, seed), mtime=scanner.now - 9)
    scanner.now += 9

    notifier.dispatcher.dispatch_pending()

    (text,) = [body["content"] for body in selective_webhook.bodies]
    assert len(text) <= 2000
    assert text.splitlines()[0] == "60 runs are broken"
    assert text.endswith(" more.")


def test_import_does_not_patch_requests():
    script = (
        "import requests; original_send = requests.Session.send\n"
        "import watcher.notifications.dispatcher\n"
        "assert requests.Session.send is original_send"
    )
    run_checked(sys.executable, "-c", script)


def test_retry_after_hook_installs_once():
    install_retry_after_hook()
    patched_send = requests.Session.send

    install_retry_after_hook()

    assert requests.Session.send is patched_send


def test_command_runs_once_per_incident(notifier, root, scanner, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_WATCHER_NOTIFY", "json://secret")
    output_path, run_name = tmp_path / "calls", "a; echo $(id)"
    script = (
        "import json, os, sys; print(json.dumps(dict(os.environ)), file=open(sys.argv[1], 'a'))"
    )
    notifier.restart(CommandReceiver(shlex.join([sys.executable, "-c", script, str(output_path)])))

    for valid_count, nan_count in [(20, 0), (20, 5), (20, 9), (30, 0), (30, 5)]:
        write_checkpoint(root / run_name, make_nan_rows(valid_count, nan_count), mtime=scanner.now)
        notifier.dispatch_pending()

    assert notifier.dispatcher.delivery_counts["on-critical", "sent"] == 2
    wait_until(lambda: output_path.exists() and output_path.read_text().count("\n") == 2)
    environments_by_step = {
        environment["TRAINER_WATCHER_STEP"]: environment
        for environment in map(json.loads, output_path.read_text().splitlines())
    }
    assert environments_by_step.keys() == {"210", "310"}
    environment = environments_by_step["210"]
    assert environment["TRAINER_WATCHER_RUN"] == run_name
    assert environment["TRAINER_WATCHER_CHECKPOINT"] == str(root / run_name / "checkpoint-200")
    assert "TRAINER_WATCHER_NOTIFY" not in environment
