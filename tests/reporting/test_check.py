"""The exit status of `check`, and its selection of runs."""

import os
import signal
import subprocess
import time
from unittest import mock

import pytest

from tests.support.cli import invoke_cli
from tests.support.daemon import EXECUTABLE_PATH, ChildProcess, run_process
from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.notifications import HOUR
from tests.support.reporting import FLAT_ROWS, list_run_names, write_job
from watcher.scheduling.registry import RunRegistry

HEALTHY_STATE = make_state_json(make_healthy_rows(9))


@pytest.mark.parametrize(
    ("state_texts", "options", "expected_status"),
    [
        pytest.param([HEALTHY_STATE], [], 0, id="healthy"),
        pytest.param([make_state_json(FLAT_ROWS)], [], 0, id="warning"),
        pytest.param([make_state_json(FLAT_ROWS)], ["--fail-on", "warning"], 1, id="fail-on"),
        pytest.param([make_state_json(make_nan_rows(9, 5)), "invalid"], [], 1, id="critical"),
        pytest.param([HEALTHY_STATE, "invalid"], [], 2, id="unreadable"),
        pytest.param([""], [], 2, id="empty-file"),
        pytest.param([], [], 2, id="no-runs"),
    ],
)
def test_exit_status(root, state_texts, options, expected_status):
    for index, text in enumerate(state_texts):
        write_file(root / str(index) / STATE_FILE, text)

    assert invoke_cli("check", root, *options).exit_code == expected_status


def test_stall_counts_as_warning(root):
    write_checkpoint(root / "a", make_healthy_rows(9), mtime=time.time() - 12 * HOUR)

    assert invoke_cli("check", root).exit_code == 0
    assert invoke_cli("check", root, "--fail-on", "warning").exit_code == 1


def test_failed_job_exits_with_1(root):
    write_job(
        root / "a", {}, {"event": "end", "step": 93, "outcome": "failed", "failure": "OSError"}
    )

    assert invoke_cli("check", root).exit_code == 1


@pytest.mark.parametrize(
    ("error_type", "expected_status"), [(ZeroDivisionError, 2), (KeyboardInterrupt, 130)]
)
def test_exception_never_exits_with_1(root, monkeypatch, error_type, expected_status):
    monkeypatch.setattr(RunRegistry, "read_once", mock.Mock(side_effect=error_type))

    assert invoke_cli("check", root).exit_code == expected_status


@pytest.mark.parametrize("arguments", [["--help"], ["check", "."], ["check", ".", "--json"]])
def test_closed_pipe_exits_without_error_output(root, arguments):
    write_checkpoint(root / "a", make_healthy_rows(3))
    read_fd, write_fd = os.pipe()
    os.close(read_fd)

    result = subprocess.run(
        [EXECUTABLE_PATH, *arguments], stdout=write_fd, stderr=subprocess.PIPE, cwd=root
    )
    os.close(write_fd)

    assert result.returncode == 128 + signal.SIGPIPE
    assert result.stderr == b""


@pytest.mark.parametrize("redirection", [">&-", "2>&-"])
def test_closed_stream_preserves_exit_status(root, redirection):
    write_checkpoint(root / "a", make_healthy_rows(3))

    result = run_process("sh", "-c", f'"$0" check "$1" {redirection}', EXECUTABLE_PATH, root)

    assert result.returncode == 0


def test_incident_filter_still_counts_all_runs(root):
    write_checkpoint(root / "healthy", make_healthy_rows(9))
    write_checkpoint(root / "flat", FLAT_ROWS)
    write_checkpoint(root / "nan", make_nan_rows(9, 5))
    write_checkpoint(root / "stalled", make_healthy_rows(9), mtime=time.time() - 12 * HOUR)
    write_checkpoint(root / "corrupt", make_healthy_rows(9), mtime=time.time() - 60)
    write_file(root / "corrupt/checkpoint-100" / STATE_FILE, "<html>")

    output = invoke_cli("check", root, "--trouble").stdout

    assert list_run_names(root, "--trouble") == ["nan", "stalled", "flat", "corrupt"]
    assert output.endswith("5 runs: 1 broken, 1 with warnings, 1 stalled, 1 unreadable\n")
    assert output.splitlines()[5].split()[:3] == ["corrupt", "unknown", "unreadable"]


def test_empty_selection_prints_only_summary(root):
    write_checkpoint(root / "a", make_healthy_rows(9))

    assert invoke_cli("check", root, "--trouble").stdout == "1 run: 0 broken, 0 with warnings\n"


def test_unknown_sort_key_suggests_matches(root):
    write_checkpoint(root / "a", make_healthy_rows(3))

    result = invoke_cli("check", root, "--sort", "los")

    assert result.exit_code == 2
    assert "closest keys are: loss" in result.stderr


def test_watch_mode_redraws_until_interrupted(root, tmp_path):
    for index in range(30):
        write_checkpoint(root / f"run{index:02}", make_healthy_rows(9))
    environment = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120", "LINES": "20"}
    arguments = [EXECUTABLE_PATH, "check", root, "--watch", "--poll-interval", "0.1"]

    with ChildProcess(tmp_path, arguments, env=environment) as child:
        child.wait_for_log("30 runs: 0 broken")
        write_checkpoint(root / "run29", make_nan_rows(9, 5))
        child.wait_for_log(r"(?s)1 broken.*more lines")
        child.process.send_signal(signal.SIGINT)

        assert child.process.wait(20) == 0
        assert max(screen.count("\n") for screen in child.log.split("\x1b[2J")) < 20
