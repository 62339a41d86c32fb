"""The callback's log is a released format.

tests/golden/callback has the logs that the callbacks of 0.1.0 (version 1) and 0.2.0 (version 2)
wrote for the same job. Its first attempt paused long enough for an `alive` event, and was killed
after step 37. Its second resumed from step 20, and finished at step 40. `log_history.json` is the
Trainer's own history after the second attempt. Never regenerate these files.
"""

import json
import shutil
import signal

import pytest

from tests.support.daemon import REPOSITORY_ROOT, ChildProcess, run_checked, wait_until
from tests.support.files import CALLBACK_LOG, write_file
from tests.support.jobs import build_training_command, read_log_events, read_outcomes
from tests.support.oracle import compute_expected_cells, get_history_cells

GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests/golden/callback"


def describe_events(output_directory, event):
    """Return the keys of `event` lines, each with the type of its value."""
    return {
        (key, type(value).__name__)
        for record in read_log_events(output_directory, event)
        for key, value in record.items()
    }


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_golden_log_is_read_completely(root, scanner, version):
    shutil.copy(GOLDEN_DIRECTORY / version / CALLBACK_LOG, root)
    expected_rows = json.loads((GOLDEN_DIRECTORY / version / "log_history.json").read_text())
    snapshot = scanner.scan()
    (run,) = snapshot.runs
    assert not snapshot.errors
    assert get_history_cells(run.history) == compute_expected_cells(expected_rows)
    assert run.metadata.max_steps == 40
    assert run.attempt.resume_step == 20
    assert run.timing.state == "finished"


def test_version_2_metadata_is_read(root, scanner):
    shutil.copy(GOLDEN_DIRECTORY / "version-2" / CALLBACK_LOG, root)
    _, begin_event = read_log_events(root, "begin")
    run = scanner.scan_run()
    assert run.attempt.id == begin_event["attempt"]
    assert run.attempt.job_location.host == "node1"
    assert run.attempt.job_location.pid == begin_event["pid"]
    assert run.attempt.job_location.slurm_job == "77"
    assert run.hyperparameters == begin_event["hyperparameters"]


def test_version_2_failure_is_read(root, scanner):
    log_text = (GOLDEN_DIRECTORY / "version-2" / CALLBACK_LOG).read_text()
    first_attempt_text, _, _ = log_text.rpartition('{"event": "begin"')
    write_file(root / CALLBACK_LOG, first_attempt_text)
    timing = scanner.scan_run().timing
    assert timing.state == "failed"
    assert timing.failure_message == "the process vanished, as it does when it is killed"


@pytest.mark.usefixtures("tiny_job")
def test_current_callback_writes_version_2_schema(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with ChildProcess(
        tmp_path, build_training_command(root, add_callback=True, fault="hang")
    ) as job:
        wait_until(lambda: read_log_events(root, "alive"), timeout=180)
        job.process.send_signal(signal.SIGKILL)
        wait_until(lambda: read_outcomes(root))
    run_checked(*build_training_command(root, add_callback=True))

    golden_directory = GOLDEN_DIRECTORY / "version-2"
    for event in ("begin", "log", "alive", "end"):
        assert describe_events(root, event) >= describe_events(golden_directory, event)
    assert read_outcomes(root) == read_outcomes(golden_directory)
    actual_begin = read_log_events(root, "begin")[0]
    golden_begin = read_log_events(golden_directory, "begin")[0]
    assert actual_begin["version"] == golden_begin["version"]
    assert actual_begin["heartbeat"] == golden_begin["heartbeat"]
    assert actual_begin["hyperparameters"].keys() >= golden_begin["hyperparameters"].keys()
