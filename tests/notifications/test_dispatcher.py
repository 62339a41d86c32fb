"""Ordering, batching and retries."""

import logging

import pytest

from tests.support.files import (
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
)
from tests.support.notifications import HOUR, NONFINITE_TITLE, RECOVERED_TITLE, NotifierHarness
from watcher.config import NotificationOptions
from watcher.notifications.receivers import AppriseReceiver, CommandReceiver, create_receivers


def write_stalled_run(root, index, now):
    write_checkpoint(root / f"s{index}", make_healthy_rows(3, seed=index), mtime=now - 13 * HOUR)


@pytest.fixture
def multi_target_notifier(selective_webhook, scanner, tmp_path):
    """A notifier whose URL has the targets "team" and "revoked", which the webhook rejects."""
    notifier = NotifierHarness(scanner, tmp_path, selective_webhook)
    url = f"ntfy://{selective_webhook.address}/team/revoked?mode=private"
    notifier.restart(AppriseReceiver(url, 1))
    return notifier


def test_critical_incident_precedes_batched_stalls(notifier, root, scanner):
    for index in range(300):
        write_stalled_run(root, index, scanner.now)
    write_checkpoint(root / "z", make_nan_rows(20, 5), mtime=scanner.now)

    assert notifier.dispatch_pending() == ["z is broken: nonfinite", "300 runs have stalled"]
    assert all(f"• s{index} has stalled" in notifier.last_body for index in range(300))

    notifier.restart()
    assert notifier.dispatch_pending() == []


def test_consecutive_stalls_are_batched(notifier, root, scanner):
    for index in range(20):
        write_stalled_run(root, index, scanner.now)
        notifier.dispatch_pending()

    assert len(notifier.webhook.titles) == 5
    assert notifier.dispatch_pending(30) == ["15 runs have stalled"]


def test_retries_use_exponential_backoff(notifier, write_run):
    notifier.webhook.response_status = 500
    write_run(make_nan_rows(20, 5))
    for _ in range(60):
        notifier.dispatch_pending()
    assert notifier.webhook.request_count == 5

    notifier.webhook.response_status = 200

    assert notifier.dispatch_pending(600) == [NONFINITE_TITLE]
    assert notifier.dispatcher.delivery_counts == {("1-json", "sent"): 1, ("1-json", "failed"): 5}


def test_logs_and_state_contain_no_secrets(notifier, write_run, caplog):
    caplog.set_level(logging.DEBUG)
    write_run(make_nan_rows(20, 5))
    for status in (500, 200):
        notifier.webhook.response_status = status
        notifier.dispatch_pending(60)

    (state_path,) = notifier.state_directory.rglob("*.json")
    log_text = "\n".join(
        record.getMessage() for record in caplog.records if record.name.startswith("watcher")
    )
    assert f"could not notify 1-json: {NONFINITE_TITLE}; retrying in 2 s" in log_text
    assert f"notified 1-json: {NONFINITE_TITLE}" in log_text
    for secret in ("s3cret", "t0ken"):
        assert secret not in log_text
        assert secret not in f"{state_path}{state_path.read_text()}"


def test_backoff_applies_to_whole_receiver(notifier, write_run, root, scanner):
    notifier.webhook.response_status = 429
    for index in range(3):
        write_stalled_run(root, index, scanner.now)
    for _ in range(20):
        notifier.dispatch_pending()
    assert notifier.webhook.request_count == 4

    notifier.webhook.response_status = 200
    write_run(make_nan_rows(20, 5))

    stall_titles = [f"s{index} has stalled" for index in range(3)]
    assert notifier.dispatch_pending(60) == [NONFINITE_TITLE, *stall_titles]


@pytest.mark.parametrize(
    ("header", "expected_delay"), [("300", 300), ("86400", 900), ("soon", 2), ("0", 2)]
)
def test_retry_after_is_honored_and_capped(
    selective_webhook, scanner, root, tmp_path, header, expected_delay
):
    notifier = NotifierHarness(scanner, tmp_path, selective_webhook)
    selective_webhook.retry_after = header
    write_checkpoint(root / "revoked", make_nan_rows(20, 5), mtime=scanner.now)
    assert notifier.dispatch_pending() == []

    selective_webhook.rejected_content = None

    assert notifier.dispatch_pending(expected_delay - 1) == []
    assert notifier.dispatch_pending(1.5) == ["revoked is broken: nonfinite"]


def test_rejected_message_blocks_no_other(selective_webhook, scanner, root, tmp_path):
    notifier = NotifierHarness(scanner, tmp_path, selective_webhook)
    for name in ("revoked", "valid"):
        write_checkpoint(root / name, make_nan_rows(20, 5), mtime=scanner.now)

    for _ in range(9):
        notifier.dispatch_pending(120)

    assert selective_webhook.titles == ["valid is broken: nonfinite"]


def test_partial_retry_skips_delivered_targets(multi_target_notifier, write_run):
    notifier = multi_target_notifier
    write_run(make_nan_rows(20, 5))
    for _ in range(5):
        notifier.dispatch_pending(600)
    assert [body["topic"] for body in notifier.webhook.bodies] == ["team"]
    assert notifier.dispatcher.delivery_counts == {("1-ntfy", "sent"): 1, ("1-ntfy", "failed"): 5}

    notifier.dispatch_pending(HOUR)  # The partial delivery has expired.
    assert notifier.dispatcher.delivery_counts["1-ntfy", "failed"] == 5


def test_partial_retry_drops_superseded_messages(multi_target_notifier, write_run, root, scanner):
    notifier = multi_target_notifier
    for name in "ab":
        write_checkpoint(root / name, make_nan_rows(20, 5), mtime=scanner.now)
    assert notifier.dispatch_pending() == [NONFINITE_TITLE, "b is broken: nonfinite"]

    notifier.webhook.rejected_content = None
    write_run(make_healthy_rows(30))

    assert notifier.dispatch_pending(60) == [RECOVERED_TITLE] * 2 + ["b is broken: nonfinite"]
    assert notifier.webhook.bodies[-1]["topic"] == "revoked"
    assert notifier.dispatch_pending(600) == []


def test_job_failure_starts_no_command(notifier, log_event):
    notifier.restart(CommandReceiver("true"))
    log_event("end", outcome="failed", failure="OSError")

    notifier.dispatch_pending(HOUR)

    assert notifier.scanner.scan_run().timing.state == "failed"
    assert notifier.dispatcher.delivery_counts["on-critical", "sent"] == 0


def test_pattern_receiver_gets_only_its_runs(root, scanner, notifier):
    for seed, name in enumerate(["speech/a", "text/b", "vision/c"]):
        write_checkpoint(root / name, make_nan_rows(20, 5, seed), mtime=scanner.now)
    url = f"json://{notifier.webhook.address}"
    options = NotificationOptions(urls_by_pattern=[("speech/*", url), ("*/b", url)])
    notifier.restart(*create_receivers(options))
    assert notifier.dispatch_pending() == [
        "speech/a is broken: nonfinite",
        "text/b is broken: nonfinite",
    ]


def test_global_url_is_not_limited_by_pattern():
    url = "json://127.0.0.1:1"
    (receiver,) = create_receivers(NotificationOptions([url], urls_by_pattern=[("a", url)]))
    assert not receiver.run_patterns
