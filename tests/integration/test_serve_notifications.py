"""Notifications and `--on-critical` commands from the installed `serve` command."""

import itertools
import json
import time

import pytest

from tests.support.daemon import EXECUTABLE_PATH, require_executable, run_checked, wait_until
from tests.support.files import make_healthy_rows, make_nan_rows, make_rows, write_checkpoint
from tests.support.release import build_command, extract_release
from tests.support.servers import WebhookServer

NOTIFICATION_COUNTER = "watcher_notifications_total"


@pytest.fixture
def webhook(stack):
    return stack.enter_context(WebhookServer())


@pytest.fixture
def notify_option(webhook):
    return f"--notify=json://{webhook.address}"


@pytest.mark.slow
def test_blocked_receiver_does_not_delay_others(root, serve, stack, webhook):
    blocked_webhook = stack.enter_context(WebhookServer())
    blocked_webhook.can_respond.clear()
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    daemon = serve(
        root, *(f"--notify=json://{hook.address}" for hook in (blocked_webhook, webhook))
    )
    wait_until(lambda: blocked_webhook.request_count)

    write_checkpoint(root / "b", make_nan_rows(20, 5))
    daemon.wait_for_metric(NOTIFICATION_COUNTER, 2, receiver="2-json", result="sent")
    blocked_webhook.can_respond.set()
    daemon.wait_for_metric(NOTIFICATION_COUNTER, 2, receiver="1-json", result="sent")


@pytest.mark.slow
def test_restart_does_not_repeat_notification(root, serve, webhook, notify_option):
    for run_name in ("a", "b"):
        write_checkpoint(root / run_name, make_nan_rows(20, 5))
        daemon = serve(root, notify_option)
        daemon.wait_for_metric(NOTIFICATION_COUNTER, 1, result="sent")
        daemon.stop()
    assert webhook.titles == ["a is broken: nonfinite", "b is broken: nonfinite"]


def test_receiver_credentials_are_not_exposed(root, serve, webhook):
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    daemon = serve(root, f"--notify=json://u:s3cret@{webhook.address}/t0ken")
    daemon.wait_for_metric(NOTIFICATION_COUNTER, 1, result="sent")
    output = daemon.log.encode() + daemon.get("/metrics")[1] + daemon.get("/api/runs")[1]
    assert b"s3cret" not in output
    assert b"t0ken" not in output


def test_pending_notification_is_retried_at_exit(root, serve, webhook, notify_option):
    webhook.response_status = 500
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    daemon = serve(root, notify_option)
    daemon.wait_for_log("could not notify")
    webhook.response_status = 200
    daemon.stop()
    assert webhook.titles == ["a is broken: nonfinite"]


def test_every_url_in_environment_is_notified(root, serve, stack):
    webhooks = [stack.enter_context(WebhookServer()) for _ in range(3)]
    urls = "json://{}/a, json://{}/b,json://{}/c ;".format(*(hook.address for hook in webhooks))
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    serve(root, env={"TRAINER_WATCHER_NOTIFY": urls})
    wait_until(lambda: all(hook.titles == ["a is broken: nonfinite"] for hook in webhooks))


def test_every_hook_is_started(root, serve, tmp_path):
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    serve(root, "--on-critical", "touch first", "--on-critical", "touch second")
    wait_until((tmp_path / "first").exists)
    wait_until((tmp_path / "second").exists)


def test_hook_in_environment_is_one_command(root, serve, tmp_path):
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    serve(root, env={"TRAINER_WATCHER_ON_CRITICAL": "touch 'marker file'"})
    wait_until((tmp_path / "marker file").exists)


def test_warning_is_sent_with_link(root, serve, webhook, notify_option):
    write_checkpoint(root / "a", make_rows([2.0, 2.01] * 30), mtime=time.time() - 60)
    serve(root, notify_option, "--notify-warnings", "--external-url", "https://watch.example")
    (notification,) = wait_until(lambda: webhook.bodies)
    assert "no_learning" in notification["title"]
    assert "https://watch.example/?run=a&" in notification["message"]


@pytest.mark.slow
def test_clone_and_healthy_rerun_start_no_hook(root, serve, tmp_path):
    old_mtime = time.time() - 10 * 86400
    write_checkpoint(root / "rerun", make_nan_rows(20, 10), mtime=old_mtime)
    archive = tmp_path / "archive"
    for seed, nan_count in itertools.product(range(10), (50, 100, 150)):
        rows = make_nan_rows(20, nan_count, seed=seed)
        write_checkpoint(archive / str(seed), rows, mtime=old_mtime + nan_count)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    git = [require_executable("git"), "-C", archive, *identity]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Old runs"]):
        run_checked(*git, *arguments)
    daemon = serve(root, "--on-critical", "sh -c 'echo $TRAINER_WATCHER_RUN >> started'")

    run_checked(*git, "clone", archive, root / "clone")
    write_checkpoint(root / "rerun", make_healthy_rows(10))
    daemon.wait_for_metric("watcher_runs", 11)
    daemon.wait_for_metric("trainer_global_step", 100, run="rerun")
    write_checkpoint(root / "new", make_nan_rows(20, 5, seed=99), mtime=time.time() - 9)
    wait_until((tmp_path / "started").exists)
    daemon.stop()  # Delivers every pending notification.

    assert (tmp_path / "started").read_text() == "new\n"
    assert f"{root / 'new'}: nonfinite" in daemon.log


@pytest.mark.slow
def test_concurrent_daemons_notify_once(root, serve, webhook, notify_option):
    webhook.can_respond.clear()
    daemons = [serve(root, notify_option) for _ in range(2)]
    write_checkpoint(root / "a", make_nan_rows(20, 5), mtime=time.time() - 9)
    for daemon in daemons:
        daemon.wait_for_metric("trainer_diverged", 1)
    wait_until(lambda: webhook.request_count)
    time.sleep(1)  # Lets the other daemon's dispatcher run while the first delivery is blocked.
    webhook.can_respond.set()
    for daemon in daemons:
        daemon.stop()
    assert webhook.titles == ["a is broken: nonfinite"]


@pytest.mark.slow
def test_every_fast_replay_is_notified(root, serve, webhook, notify_option, tmp_path):
    serve(root, notify_option)
    arguments = ["replay", "--into", root / "replay", "--keep", "20", "--duration", "0.01"]
    run_checked(EXECUTABLE_PATH, *arguments, cwd=tmp_path)
    wait_until(lambda: webhook.titles.count("replay is broken: nonfinite") == 1)
    run_checked(EXECUTABLE_PATH, *arguments, cwd=tmp_path)
    wait_until(lambda: webhook.titles.count("replay is broken: nonfinite") == 2)


@pytest.mark.slow
@pytest.mark.parametrize(("release_version", "format_version"), [("0.1.0", 1), ("0.2.0", 2)])
def test_upgrade_does_not_repeat_notification(
    root, serve, webhook, notify_option, tmp_path, release_version, format_version
):
    def read_format_versions():
        paths = tmp_path.glob("state/**/*.json")
        return [json.loads(path.read_text())["version"] for path in paths]

    arguments = [root, notify_option, "--on-critical=true"]
    write_checkpoint(root / "a", make_nan_rows(20, 5), mtime=time.time() - 60)
    release_tree = extract_release(tmp_path / "release", release_version)
    release_daemon = serve(*arguments, command=build_command(release_tree))
    release_daemon.wait_for_metric(NOTIFICATION_COUNTER, 1, receiver="1-json", result="sent")
    release_daemon.stop()
    assert read_format_versions() == [format_version] * 2

    current_daemon = serve(*arguments)
    current_daemon.stop()
    assert read_format_versions() == [2] * 2
    assert len(webhook.titles) == 1
    assert "notified" not in current_daemon.log
