"""Start commands under `trainer-watcher run`, and read the callback's log."""

import json
import os
import sys

import pytest

from tests.support.daemon import EXECUTABLE_PATH, REPOSITORY_ROOT, ChildProcess, run_process
from tests.support.files import CALLBACK_LOG

TRAINING_SCRIPT = REPOSITORY_ROOT / "tests/support/training_script.py"
# Arguments of the training script for a job that runs until it is stopped.
ENDLESS_TRAINING = frozendict(max_steps=100_000, step_seconds=0.05)


def require_old_python():
    """Return the path of a Python 3.9 that has transformers 4, or skip the test."""
    return os.environ.get("OLD_PYTHON") or pytest.skip("OLD_PYTHON is not set; see .ci/run")


def build_training_command(output_directory, launcher=(sys.executable,), **arguments):
    """Return the command for training_script.py, whose docstring lists the `arguments`."""
    return [*launcher, TRAINING_SCRIPT, output_directory, json.dumps(arguments)]


def build_python_command(script, *arguments):
    return [sys.executable, "-c", script, *arguments]


def build_run_command(command, *options):
    return [EXECUTABLE_PATH, "run", *options, "--", *command]


def run_job(command, *options, env=None, **process_options):
    """Run `command` under `run`, and return the `CompletedProcess`. `env` extends `os.environ`."""
    environment = {**os.environ, **(env or {})}
    return run_process(*build_run_command(command, *options), env=environment, **process_options)


def start_job(log_directory, command, *options):
    """Start `command` under `run` in a new process group, as a shell does."""
    run_command = build_run_command(command, *options)
    return ChildProcess(log_directory, run_command, start_new_session=True)


def read_log_events(output_directory, event):
    """Return the events of type `event` in the callback's log, without a partial last line."""
    path = output_directory / CALLBACK_LOG
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    records = (json.loads(line) for line in complete_lines if line)
    return [record for record in records if record["event"] == event]


def read_outcomes(output_directory):
    """Return the `outcome` of each `end` event in the callback's log."""
    return [record["outcome"] for record in read_log_events(output_directory, "end")]
