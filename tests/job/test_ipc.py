"""The exit status and the status file."""

import resource
import signal
from pathlib import Path

import pytest

from tests.support.jobs import run_job
from watcher.job.ipc import ExitStatus, create_status_file


@pytest.mark.parametrize(
    ("exit_status", "is_launcher_stopping", "expected"),
    [
        (ExitStatus(1), False, "exited with status 1"),
        (ExitStatus(1, seconds_since_interrupt=2), False, None),
        (ExitStatus(1, seconds_since_interrupt=12), False, "exited with status 1"),
        (ExitStatus(1, seconds_since_interrupt=31), True, None),
        (ExitStatus(130, seconds_since_interrupt=600), False, None),
        (ExitStatus(-signal.SIGKILL, seconds_since_interrupt=2), False, "killed by SIGKILL"),
    ],
)
def test_failure_after_interrupt(exit_status, is_launcher_stopping, expected):
    assert exit_status.get_failure_message(is_launcher_stopping) == expected


def test_unwritable_state_directory_falls_back(tmp_path, capfd):
    (tmp_path / "file").touch()
    with create_status_file(tmp_path / "file/state") as status_file:
        assert Path(status_file.build_job_environment()["TRAINER_WATCHER_REPORT_FILE"]).is_file()
    assert f"cannot write in {tmp_path}/file/state: Not a directory" in capfd.readouterr().err


def test_failed_write_is_diagnosed(state_home):
    # As on a full disk, a file can be created but not written.
    result = run_job(["true"], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert result.returncode == 0
    assert "are full or not writable" in result.stderr
    assert not list((state_home / "trainer-watcher").iterdir())
