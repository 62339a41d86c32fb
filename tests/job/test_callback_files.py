"""`copy-callback`, for jobs that cannot install the package."""

import os
import shutil
import signal

import pytest

from tests.support.cli import invoke_cli
from tests.support.daemon import (
    EXECUTABLE_PATH,
    REPOSITORY_ROOT,
    ChildProcess,
    run_checked,
    run_process,
    wait_until,
)
from tests.support.files import write_file
from tests.support.jobs import (
    ENDLESS_TRAINING,
    TRAINING_SCRIPT,
    build_training_command,
    read_log_events,
    read_outcomes,
    require_old_python,
    run_job,
)

AGENT_PATHS = sorted(REPOSITORY_ROOT.glob("watcher/agent/*.py"))
RELATIVE_PATHS = [
    "watcher/callback.py",
    *(path.relative_to(REPOSITORY_ROOT) for path in AGENT_PATHS),
]


@pytest.fixture
def copy_directory(tmp_path):
    assert invoke_cli("copy-callback", tmp_path / "project").exit_code == 0
    return tmp_path / "project"


def test_copies_callback_and_agent(tmp_path):
    result = invoke_cli("copy-callback", tmp_path)
    assert result.stdout.splitlines() == [str(tmp_path / path) for path in RELATIVE_PATHS]
    for path in RELATIVE_PATHS:
        header, _, source = (tmp_path / path).read_text().partition("\n")
        assert header.startswith("# Written by")
        assert source == (REPOSITORY_ROOT / path).read_text()


def test_replaces_earlier_copy(copy_directory):
    callback_path = copy_directory / "watcher/callback.py"
    expected = callback_path.read_text()
    callback_path.write_text("# Written by `trainer-watcher copy-callback` 0.0.1.\n")
    assert invoke_cli("copy-callback", copy_directory).exit_code == 0
    assert callback_path.read_text() == expected


@pytest.mark.parametrize(
    "relative_path", ["watcher/callback.py", "watcher/agent/writer.py", "watcher.py"]
)
def test_rejects_conflicting_file(root, relative_path):
    existing_path = write_file(root / relative_path, "unrelated = True\n")
    result = invoke_cli("copy-callback", root)
    assert result.exit_code == 2
    assert str(existing_path) in result.stderr
    assert list(root.rglob("*.py")) == [existing_path]
    assert existing_path.read_text() == "unrelated = True\n"


def test_copy_does_not_shadow_installed_package(copy_directory):
    environment = {**os.environ, "PYTHONPATH": str(copy_directory)}
    assert "Usage" in run_checked(EXECUTABLE_PATH, "--help", env=environment)


@pytest.mark.integration
def test_copy_logs_heartbeat_and_signal_on_python_3_9(copy_directory, root, tmp_path, scanner):
    old_python = require_old_python()
    assert run_process(old_python, "-c", "import watcher", cwd=tmp_path).returncode == 1
    # The script's directory is the only entry of `sys.path` that contains `watcher`.
    shutil.copy(REPOSITORY_ROOT / "examples/tiny_job.py", copy_directory)
    script_path = shutil.copy(TRAINING_SCRIPT, copy_directory)
    _, _, *arguments = build_training_command(
        root, add_callback=True, fault="hang", **ENDLESS_TRAINING
    )
    with ChildProcess(tmp_path, [old_python, script_path, *arguments], cwd=tmp_path) as job:
        alive_event, *_ = wait_until(lambda: read_log_events(root, "alive"), timeout=180)
        job.process.send_signal(signal.SIGKILL)
        wait_until(lambda: read_outcomes(root))
    assert alive_event["step"] == 7
    run = scanner.scan_run()
    assert run.metadata.global_step == 7
    assert run.timing.failure_message == "killed by SIGKILL"


@pytest.mark.integration
def test_copy_under_run_logs_each_row_once(copy_directory, root, tmp_path):
    command = build_training_command(root, [require_old_python()], add_callback=True, max_steps=5)
    result = run_job(command, env={"PYTHONPATH": str(copy_directory)}, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "the verdict:" in result.stderr
    assert len(read_log_events(root, "log")) == 6
    assert read_outcomes(root) == ["finished"]
