"""The monitor of a command in which no callback registers an attempt."""

import pytest

from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_file,
)
from tests.support.jobs import run_job


def test_stop_on_critical_escalates_to_sigkill(root, tmp_path):
    state_path = write_file(tmp_path / "nan.json", make_state_json(make_nan_rows(20, 5)))
    command = ["sh", "-c", f"trap '' TERM; cp {state_path} {root / STATE_FILE}; sleep 600"]
    result = run_job(command, "--stop-on-critical", "--stop-grace", "0.2", "--output-dir", root)
    assert result.returncode == 137
    assert result.stderr.count(f"{root}: nonfinite") == 1


@pytest.mark.slow
def test_earlier_finding_does_not_stop_job(root):
    write_file(root / STATE_FILE, make_state_json(make_nan_rows(20, 5)))
    assert run_job(["sleep", "2"], "--stop-on-critical", "--output-dir", root).returncode == 0


def test_crash_is_reported_and_notified(root, tmp_path, webhook):
    state_json = make_state_json(make_healthy_rows(20), max_steps=9999)
    state_path = write_file(tmp_path / "healthy.json", state_json)
    command = ["sh", "-c", f"cp {state_path} {root / STATE_FILE}; exit 7"]
    result = run_job(command, "--output-dir", root, "--notify", f"json://{webhook.address}")
    assert result.returncode == 7
    assert "1 failed" in result.stderr
    (notification,) = webhook.bodies
    assert "exited with status 7" in notification["message"]


def test_failure_before_training_is_notified_without_arguments(webhook):
    run_job(["sh", "-c", "exit 3", "--token=secret"], "--notify", f"json://{webhook.address}")
    (notification,) = webhook.bodies
    assert "exited with status 3" in notification["message"]
    assert "secret" not in str(notification)


@pytest.mark.parametrize("script", ["exit 0", "kill -INT $$"])
def test_deliberate_exit_is_not_notified(webhook, script):
    run_job(["sh", "-c", script], "--notify", f"json://{webhook.address}")
    assert not webhook.bodies
