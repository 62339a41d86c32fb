"""What the callback records between the end of `train()` and the exit of the process."""

import subprocess

import pytest

from tests.support.daemon import REPOSITORY_ROOT, ChildProcess, run_checked, run_process, wait_until
from tests.support.jobs import build_python_command, read_log_events, read_outcomes

pytestmark = pytest.mark.slow

# The Trainer plays no part after training, so a stub avoids the cost of importing it.
SCRIPT_HEADER = f"""
import atexit, multiprocessing, os, subprocess, sys, time, types
stub = sys.modules["transformers"] = types.ModuleType("transformers")
stub.TrainerCallback = stub.TrainerState = stub.TrainingArguments = object
sys.path.insert(0, {str(REPOSITORY_ROOT)!r})
from watcher import agent, callback
agent.writer.HEARTBEAT_SECONDS, agent.exit_monitor._STACK_SAMPLE_SECONDS = 0.2, 0.05
multiprocessing.set_start_method("fork")

def train(is_interrupted=False):
    args = types.SimpleNamespace(output_dir=sys.argv[1])
    state = types.SimpleNamespace(
        global_step=0, max_steps=1, is_hyper_param_search=False, is_world_process_zero=True
    )
    instance = callback.WatcherCallback()
    instance.on_train_begin(args, state, None)
    state.log_history = [dict(step=0, loss=1.0)]
    instance.on_log(args, state, None)
    while '"alive"' not in open(instance._writer.log_path).read().rpartition('"begin"')[2]:
        time.sleep(0.05)
    if is_interrupted:
        return instance.on_train_error(args, state, KeyboardInterrupt())
    state.global_step = 1
    instance.on_train_end(args, state, None)
"""
SLOW_UPLOAD_SCRIPT = """
import os, time
for _ in range(80):
    os.write(os.open(os.devnull, os.O_WRONLY), bytes(99999))
    time.sleep(0.1)
"""


def run_script(root, source):
    run_process(*build_python_command(SCRIPT_HEADER + source, root))


@pytest.mark.parametrize(
    ("source", "expected_outcomes"),
    [
        ("train()", ["finished"]),
        ("train(); sys.exit()", ["finished"]),
        ("train(); raise OSError", ["failed"]),
        ("train(); raise KeyboardInterrupt", ["finished"]),
        ("train(); os.kill(os.getpid(), 9)", ["failed"]),
        ("train(); train(); raise OSError", ["finished", "failed"]),
        ("train()\ntry: sys.exit(1)\nexcept SystemExit: pass", ["finished"]),
        ("sys.ps1 = ''; train(); raise OSError", ["finished"]),
        ("multiprocessing.Process(target=train).start()", ["finished"]),
        ("with multiprocessing.Pool(1) as pool: pool.apply(train)", ["finished"]),
        ("train(is_interrupted=True)", ["stopped"]),
        ("train(is_interrupted=True); sys.exit(1)", ["stopped"]),
        ("train(is_interrupted=True); os.kill(os.getpid(), 15)", ["stopped"]),
        ("train(is_interrupted=True); raise OSError", ["failed"]),
        ("train(is_interrupted=True); train(); raise OSError", ["stopped", "failed"]),
    ],
)
def test_outcome_is_that_of_process(root, source, expected_outcomes):
    run_script(root, source)
    wait_until(lambda: len(read_outcomes(root)) >= len(expected_outcomes))
    assert read_outcomes(root) == expected_outcomes


@pytest.mark.parametrize(
    ("source", "expected_failure"),
    [
        ("sys.exit(train() or 2)", "exited with status 2"),
        ("train(); raise SystemExit(1)", "exited with status 1"),
        ("train(); os._exit(0)", None),
    ],
)
def test_exit_status_is_recorded(root, source, expected_failure):
    # An unreaped process keeps its status in /proc on any kernel.
    with subprocess.Popen(build_python_command(SCRIPT_HEADER + source, root)):
        (end_event,) = wait_until(lambda: read_log_events(root, "end"))
    assert end_event["failure"] == expected_failure


def test_exit_functions_are_not_replaced(root):
    source = "functions = sys.exit, os._exit; train(); assert functions == (sys.exit, os._exit)"
    run_checked(*build_python_command(SCRIPT_HEADER + source, root))


def test_run_is_finished_if_heartbeat_dies_with_process(root, scanner):
    """A container or a Slurm step kills the heartbeat when the main process exits."""
    run_script(root, "train(); agent.exit_monitor.exit_monitor._writer.stop_heartbeat()")
    assert not read_outcomes(root)
    assert scanner.scan_run().timing.state == "finished"


def test_renamed_directory_gets_outcome(root):
    (root / "partial").mkdir()
    source = f"train(); os.rename(sys.argv[1], {str(root / 'final')!r})"
    with subprocess.Popen(build_python_command(SCRIPT_HEADER + source, root / "partial")):
        assert wait_until(lambda: read_outcomes(root / "final")) == ["finished"]


def test_deleted_log_is_not_created_again(root):
    run_script(root, "train(); os.remove(sys.argv[1] + '/trainer_watcher.jsonl')")
    assert not list(root.iterdir())


def test_script_can_terminate_and_wait_for_its_children(root, scanner):
    source = "import psutil; train(); (child,) = psutil.Process().children(); child.terminate()"
    run_checked(*build_python_command(f"{SCRIPT_HEADER}{source}; child.wait(30)", root))
    assert scanner.scan_run().timing.state == "finished"


def test_exit_status_overrides_shutdown(root, scanner):
    with subprocess.Popen(build_python_command(SCRIPT_HEADER + "train(); sys.exit(1)", root)):
        wait_until(lambda: read_outcomes(root))
    assert scanner.scan_run().timing.failure_message == "exited with status 1"


@pytest.mark.parametrize(
    ("source", "is_idle"),
    [
        ("time.sleep(600)", True),
        ("while True: sum(range(9999)); sum(range(9999))", False),
        ("subprocess.run(['sh', '-c', 'while kill -0 $PPID; do :; done'])", False),
        (f"subprocess.run([sys.executable, '-c', {SLOW_UPLOAD_SCRIPT!r}])", False),
    ],
    ids=["blocked", "computing", "waiting-for-child", "uploading-in-child"],
)
def test_only_blocked_process_is_idle(root, tmp_path, source, is_idle):
    def has_expected_heartbeat():
        events = read_log_events(root, "alive")[4:]
        return any((event["idle"] > 0.5) == is_idle for event in events)

    with ChildProcess(tmp_path, build_python_command(f"{SCRIPT_HEADER}train()\n{source}", root)):
        wait_until(has_expected_heartbeat)
