"""A real job with `save_total_limit=1` produces NaN, is stopped, and resumes from its copy."""

import json
import re
import shlex
import sys

import pytest

from tests.support.checkpoints import validate_directory
from tests.support.daemon import EXECUTABLE_PATH, REPOSITORY_ROOT, run_checked, run_process

pytestmark = pytest.mark.integration

TRAINING_SCRIPT = """
import os
from examples import tiny_job

checkpoint = os.environ.get("CHECKPOINT")
injector = tiny_job.FaultInjector(nan_at=None if checkpoint else 48, step_seconds=0.05)
arguments = {"max_steps": 100, "save_steps": 10, "save_total_limit": 1, "eval_strategy": "no"}
trainer = tiny_job.create_trainer("out", [injector], 1000, **arguments)
trainer.train(resume_from_checkpoint=checkpoint)
"""


def read_documented_command():
    """Return the `--keep-good` example in docs/checkpoints.md, with this environment's programs."""
    page = (REPOSITORY_ROOT / "docs/checkpoints.md").read_text()
    (example,) = re.findall(r"(?s)```sh\n(.*?)\n```", page)
    executables = {"trainer-watcher": EXECUTABLE_PATH, "python": sys.executable}
    return [executables.get(argument, argument) for argument in shlex.split(example)]


def test_resume_from_retained_checkpoint(tmp_path, tiny_job, monkeypatch):
    command = read_documented_command()
    retention_directory = tmp_path / command[command.index("--keep-good") + 1]
    copy_path = retention_directory / "out/checkpoint-40"
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))

    result = run_process(*command)

    assert result.returncode != 0
    assert f"Resume from {copy_path}\n" in result.stdout + result.stderr
    (remaining_checkpoint,) = tmp_path.glob("out/checkpoint-*")
    assert remaining_checkpoint.name != "checkpoint-100"
    assert validate_directory(remaining_checkpoint).weights_are_finite is False

    monkeypatch.setenv("CHECKPOINT", str(copy_path))
    run_checked(*command)

    (run,) = json.loads(run_checked(EXECUTABLE_PATH, "check", "--json", "out"))["runs"]
    assert run["state"] == "finished"
    assert run["findings"] == []
    assert run["resumable"] is True
    assert run["last_good_checkpoint"] == str(tmp_path / "out/checkpoint-100")
    assert list(retention_directory.iterdir()) == []
