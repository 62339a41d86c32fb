"""Unmodified training scripts under `run`."""

import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import REPOSITORY_ROOT, run_checked, run_process, wait_until
from tests.support.files import CALLBACK_LOG, STATE_FILE, make_nan_rows, make_state_json, write_file
from tests.support.jobs import (
    ENDLESS_TRAINING,
    build_python_command,
    build_training_command,
    read_log_events,
    read_outcomes,
    require_old_python,
    run_job,
    start_job,
)
from tests.support.servers import HubServer

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("tiny_job")]

BIN_DIRECTORY = Path(sys.executable).parent
ACCELERATE = [BIN_DIRECTORY / "accelerate", "launch", "--cpu"]
TORCHRUN = [
    BIN_DIRECTORY / "torchrun",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
PERSISTENT_WORKER = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
MULTIPLE_TRAINERS_SCRIPT = """
import copy, pickle, sys, transformers.trainer
from examples import tiny_job

def create_trainer(name, **arguments):
    output_directory = f"{sys.argv[1]}/{name}"
    return tiny_job.create_trainer(
        output_directory, sample_count=64, max_steps=3, save_strategy="no", **arguments
    )

assert b"watcher" not in pickle.dumps(create_trainer("pickled").callback_handler.callbacks)
copy.deepcopy(create_trainer("copied")).train()
create_trainer("workers", dataloader_num_workers=1, dataloader_persistent_workers=True).train()
transformers.trainer.DEFAULT_CALLBACKS = [transformers.DefaultFlowCallback]  # As ms-swift does.
create_trainer("patched").train()
"""


def assert_run_state(scanner, expected_state, expected_failure=None):
    timing = scanner.scan_run().timing
    assert timing.state == expected_state
    assert timing.failure_message == expected_failure


def assert_logged_once(output_directory, row_count):
    assert len(read_log_events(output_directory, "begin")) == 1
    assert len(read_log_events(output_directory, "log")) == row_count
    assert read_outcomes(output_directory) == ["finished"]


@pytest.fixture
def start_training(stack, root, tmp_path):
    """A function that starts an endless job, and returns its supervisor after the first row."""

    def start_training(launcher=(sys.executable,)):
        command = build_training_command(root, launcher, **ENDLESS_TRAINING)
        supervisor = stack.enter_context(start_job(tmp_path, command))
        wait_until(lambda: read_log_events(root, "log"))
        return supervisor.process

    return start_training


def test_healthy_job_is_unchanged_and_logged_once(root, tmp_path, scanner):
    expected_output = run_checked(*build_training_command(tmp_path / "unmonitored"))
    result = run_job(build_training_command(root, add_callback=True, hub_token="hf_secret"))
    assert result.returncode == 0
    assert result.stdout == expected_output
    assert "finished" in result.stderr
    assert_logged_once(root, row_count=21)
    assert scanner.scan_run().hyperparameters["lr_scheduler_type"] == "cosine"
    assert "hf_secret" not in (root / CALLBACK_LOG).read_text()


def test_every_trainer_in_process_is_logged(root):
    result = run_job(build_python_command(MULTIPLE_TRAINERS_SCRIPT, root), cwd=REPOSITORY_ROOT)
    assert result.returncode == 0, result.stderr
    for name in ("copied", "workers", "patched"):
        assert read_outcomes(root / name) == ["finished"]


def test_nan_is_printed_and_starts_hook(root, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    hook = shlex.join(["sh", "-c", f"exec >/dev/null 2>&1; sleep 5; env > {tmp_path}/hook.env"])
    command = build_training_command("runs", fault="nan", max_steps=40, step_seconds=0.1)
    result = run_job(command, "--on-critical", hook, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.index(f"{root}: nonfinite") < result.stderr.index("the verdict:")
    hook_environment = (tmp_path / "hook.env").read_text()
    assert "TRAINER_WATCHER_KIND=nonfinite" in hook_environment
    assert "OPENBLAS_NUM_THREADS" not in hook_environment


@pytest.mark.parametrize(
    ("fault", "exit_status", "failure"),
    [("exception", 1, "RuntimeError: CUDA out of memory"), ("sigkill", 137, "killed by SIGKILL")],
)
def test_crash_is_recorded_and_notified(root, scanner, webhook, fault, exit_status, failure):
    command = build_training_command(root, fault=fault)
    result = run_job(command, "--notify", f"json://{webhook.address}")
    assert result.returncode == exit_status
    assert failure in result.stderr.partition("the verdict:")[2]
    assert_run_state(scanner, "failed", failure)
    (notification,) = webhook.bodies
    assert failure in notification["message"]


def test_restart_clears_failure(root, scanner):
    run_job(build_training_command(root, fault="sigkill"))
    assert_run_state(scanner, "failed", "killed by SIGKILL")
    assert run_job(build_training_command(root)).returncode == 0
    assert_run_state(scanner, "finished")


def test_ctrl_c_is_recorded_as_stopped(start_training, scanner):
    supervisor = start_training()
    os.killpg(supervisor.pid, signal.SIGINT)
    assert supervisor.wait(60) == 128 + signal.SIGINT
    assert_run_state(scanner, "stopped")


def test_ctrl_c_under_accelerate_is_recorded_as_stopped(start_training, scanner):
    supervisor = start_training(ACCELERATE)  # It responds to SIGINT by sending SIGTERM.
    supervisor.send_signal(signal.SIGINT)
    assert supervisor.wait(60) == 128 + signal.SIGINT
    assert_run_state(scanner, "stopped")


def test_sigterm_is_recorded_as_failed(start_training, scanner):
    supervisor = start_training()
    supervisor.terminate()
    assert supervisor.wait(60) == 128 + signal.SIGTERM
    assert_run_state(scanner, "failed", "killed by SIGTERM")


def test_failure_is_recorded_without_heartbeat(start_training, root, scanner):
    supervisor = start_training()
    trainer_process = psutil.Process(read_log_events(root, "begin")[0]["pid"])
    trainer_process.suspend()
    for process in [*trainer_process.children(), trainer_process]:
        process.kill()
    assert supervisor.wait(60) == 128 + signal.SIGKILL
    assert_run_state(scanner, "failed", "killed by SIGKILL")


def test_hang_with_gil_is_stalled_and_alive(root, tmp_path):
    config_path = write_file(tmp_path / "config.toml", "[thresholds]\nstall_floor_seconds = 3")
    command = build_training_command(root, fault="hang", step_seconds=0.05)
    with start_job(tmp_path, command, "--config", config_path) as supervisor:
        supervisor.wait_for_log("stalled: .* process is alive")


@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE], ids=["torchrun", "accelerate"])
def test_callback_is_loaded_through_launcher(root, scanner, launcher):
    result = run_job(build_training_command(root, launcher, max_steps=5))
    assert result.returncode == 0, result.stderr
    assert_run_state(scanner, "finished")
    assert_logged_once(root, row_count=6)


@pytest.mark.parametrize(
    ("fault", "rank", "failure"),
    [("exception", 1, "RuntimeError: CUDA out of memory (rank 1)"), ("sigkill", 0, "kill")],
)
def test_first_failing_rank_is_reported(root, scanner, fault, rank, failure):
    command = build_training_command(root, TORCHRUN, fault=fault, fault_rank=rank)
    assert run_job(command).returncode == 1
    assert failure in scanner.scan_run().timing.failure_message


@pytest.mark.parametrize("use_old_python", [False, True], ids=["current", "3.9"])
def test_push_to_hub_excludes_log(stack, root, use_old_python):
    launcher = [require_old_python() if use_old_python else sys.executable]
    hub = stack.enter_context(HubServer())
    command = build_training_command(
        root, launcher, push_to_hub=True, save_strategy="steps", save_steps=10
    )
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_TOKEN": "none",
    }
    result = run_job(command, env=environment)
    assert result.returncode == 0, result.stderr
    assert len(read_log_events(root, "begin")) == 1
    assert "model.safetensors" in hub.uploaded_paths
    assert CALLBACK_LOG not in hub.uploaded_paths


def test_python_3_9_with_transformers_4(root, tmp_path, scanner):
    old_python = require_old_python()
    script = "import importlib.metadata; print(importlib.metadata.version('transformers'))"
    assert run_checked(old_python, "--version").startswith("Python 3.9.")
    assert run_checked(old_python, "-c", script).startswith("4.")
    assert run_process(old_python, "-c", "import watcher", cwd=tmp_path).returncode == 1

    result = run_job(build_training_command(root, [old_python], fault="sigkill"), cwd=tmp_path)
    assert result.returncode == 137
    assert_run_state(scanner, "failed", "killed by SIGKILL")
    assert read_log_events(root, "begin")[0]["heartbeat"] == 10
    assert scanner.scan_run().metadata.global_step == 7


def test_grpo_job_is_logged(root, scanner):
    pytest.importorskip("trl", reason="the `trainer` dependency group is not installed")
    result = run_job(
        [sys.executable, REPOSITORY_ROOT / "examples/tiny_grpo.py", root, "--steps", 4]
    )
    assert result.returncode == 0, result.stderr
    run = scanner.scan_run()
    assert run.timing.state == "finished"
    assert run.detection.training_type == "policy"
    assert run.detection.reward is not None


def test_stop_on_critical_terminates_script_gracefully(root, scanner, webhook):
    training_command = build_training_command(
        root, fault="nan_with_sigterm_handler", **PERSISTENT_WORKER, **ENDLESS_TRAINING
    )
    command = ["sh", "-c", '"$@"; echo next', "sh", *training_command]
    result = run_job(command, "--stop-on-critical", "--notify", f"json://{webhook.address}")
    assert result.returncode == 128 + signal.SIGTERM
    assert result.stdout == "saved\n"
    assert_run_state(scanner, "stopped")
    (notification,) = webhook.bodies
    assert "NaN" in notification["message"]


def test_rows_of_other_jobs_are_ignored(root, tmp_path):
    checkpointing = {"save_strategy": "steps", "save_steps": 5}
    run_checked(*build_training_command(root, fault="nan", add_callback=True, **checkpointing))
    write_file(root / "other-job" / STATE_FILE, make_state_json(make_nan_rows(20, 5)))
    command = build_training_command(
        root, resume_checkpoint=str(root / "checkpoint-5"), step_seconds=0.1, **checkpointing
    )
    marker_path = tmp_path / "hook-started"
    options = ["--stop-on-critical", "--output-dir", root, "--on-critical", f"touch {marker_path}"]
    result = run_job(command, *options)
    assert result.returncode == 0, result.stderr
    assert not marker_path.exists()
    assert "nonfinite" not in result.stderr


def test_resume_from_nan_weights_is_stopped(root):
    run_checked(*build_training_command(root, fault="nan", save_strategy="steps"))
    checkpoint_path = str(root / "checkpoint-20")
    command = build_training_command(root, resume_checkpoint=checkpoint_path, **ENDLESS_TRAINING)
    assert run_job(command, "--stop-on-critical").returncode == 128 + signal.SIGTERM


def test_stop_with_jit_checkpoint_keeps_good_checkpoint(root):
    checkpointing = {"save_strategy": "steps", "save_steps": 100, "save_total_limit": 1}
    command = build_training_command(
        root,
        fault="nan",
        fault_step=102,
        enable_jit_checkpoint=True,
        max_steps=100_000,
        step_seconds=0.08,
        **checkpointing,
    )
    result = run_job(command, "--stop-on-critical")
    assert result.returncode == 128 + signal.SIGTERM
    assert [path.name for path in root.glob("checkpoint-*")] == ["checkpoint-100"]
    assert result.stdout == ""
