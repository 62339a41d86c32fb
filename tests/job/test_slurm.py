"""The batch script under a real Slurm cluster."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.daemon import REPOSITORY_ROOT, http_get, wait_until
from tests.support.jobs import (
    ENDLESS_TRAINING,
    build_python_command,
    build_training_command,
    read_log_events,
    read_outcomes,
)
from tests.support.slurm import start_slurm_cluster

pytestmark = pytest.mark.integration

SLOW_CHECKPOINT_SCRIPT = """
import signal, sys, time
def simulate_slow_checkpoint(signal_number, frame):
    time.sleep(1)
    print("saved after", signal.Signals(signal_number).name, flush=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, simulate_slow_checkpoint)
print("training started", flush=True)
time.sleep(600)
"""
# Executes the command in the JSON list whose index is the array task's ID.
ARRAY_DISPATCH_SCRIPT = """
import json, os, sys
command = json.loads(sys.argv[1])[int(os.environ["SLURM_ARRAY_TASK_ID"])]
os.execv(command[0], command)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with start_slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.mark.usefixtures("tiny_job")
def test_stop_on_critical_ends_only_one_array_task(slurm, root):
    # The last task has the array's own job ID, so canceling that ID would cancel every task.
    task_commands = [
        build_training_command(root / "0", **ENDLESS_TRAINING),
        build_training_command(root / "1", fault="nan_with_sigterm_handler", **ENDLESS_TRAINING),
    ]
    command = build_python_command(ARRAY_DISPATCH_SCRIPT, json.dumps(task_commands, default=str))
    array_id = slurm.submit_job(
        ["--array=0-1"], root, "srun", *command, TRAINER_WATCHER_STOP_ON_CRITICAL="1"
    )

    state, exit_status = slurm.wait_for_job(f"{array_id}_1")
    assert state == "FAILED"
    assert exit_status == 1
    assert "saved\n" in slurm.read_log(array_id)
    assert "nonfinite" in slurm.read_log(array_id)
    assert read_log_events(root / "1", "begin")[0]["slurm_job"] == f"{array_id}_1"

    row_count = len(read_log_events(root / "0", "log"))
    wait_until(lambda: len(read_log_events(root / "0", "log")) > row_count + 20)
    assert slurm.run_command("squeue", "--noheader", "--format=%i %T") == f"{array_id}_0 RUNNING"
    slurm.run_command("scancel", array_id)
    assert wait_until(lambda: read_outcomes(root / "0"))[0] == "failed"


@pytest.mark.usefixtures("tiny_job")
@pytest.mark.parametrize(
    ("option", "launcher", "worker_count"),
    [("--signal=B:TERM@300", [], 1), ("--signal=TERM@300", ["srun"], 0)],
    ids=["direct", "srun"],
)
def test_checkpoint_before_time_limit(slurm, root, option, launcher, worker_count):
    assert f"`{option}`" in (REPOSITORY_ROOT / "docs/run.md").read_text()
    command = build_training_command(
        root,
        [*launcher, sys.executable],
        enable_jit_checkpoint=True,
        dataloader_num_workers=worker_count,
        dataloader_persistent_workers=bool(worker_count),
        **ENDLESS_TRAINING,
    )
    job_id = slurm.submit_job(["--time=20", option], root, *command)
    wait_until(lambda: read_log_events(root, "log"))
    slurm.run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=5")
    state, _ = slurm.wait_for_job(job_id)
    assert state == "COMPLETED"
    assert len(list(root.glob("checkpoint-*/trainer_state.json"))) == 1


@pytest.mark.parametrize("launcher", [[], ["srun"]], ids=["direct", "srun"])
def test_canceled_job_completes_checkpoint(slurm, root, launcher):
    job_id = slurm.submit_job([], root, *launcher, *build_python_command(SLOW_CHECKPOINT_SCRIPT))
    wait_until(lambda: "training started" in slurm.read_log(job_id))
    slurm.run_command("scancel", job_id)
    state, _ = slurm.wait_for_job(job_id)
    assert state == "CANCELLED"
    assert slurm.read_log(job_id).count("saved after SIGTERM") == 1


@pytest.mark.usefixtures("tiny_job")
def test_final_report_includes_exception(slurm, root):
    command = build_training_command(root, ["srun", sys.executable], fault="exception")
    job_id = slurm.submit_job([], root, *command)
    state, exit_status = slurm.wait_for_job(job_id)
    assert state == "FAILED"
    assert exit_status == 1
    _, _, final_report = slurm.read_log(job_id).partition("the verdict:")
    assert "failed" in final_report
    assert "RuntimeError: CUDA out of memory" in final_report


def test_server_requires_logged_token_file(slurm, root):
    job_id = slurm.submit_job([], root, "sleep", "600")
    pattern = r"(?s)password is in (\S+).*(http://\S+)"
    token_path, url = wait_until(lambda: re.search(pattern, slurm.read_log(job_id))).groups()
    headers = {"Authorization": f"Bearer {Path(token_path).read_text()}"}
    assert http_get(f"{url}/api/runs")[0] == 401
    assert http_get(f"{url}/api/runs", headers)[0] == 200
    slurm.run_command("scancel", job_id)
