"""The callback in a real Trainer."""

import copy
import pickle
import signal
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from tests.support.daemon import ChildProcess, run_checked, wait_until
from tests.support.files import CALLBACK_LOG
from tests.support.jobs import (
    ENDLESS_TRAINING,
    build_training_command,
    read_log_events,
    read_outcomes,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from watcher.agent import metadata, writer
from watcher.sources.jsonl import CALLBACK_LOG_FILE_NAME, CALLBACK_LOG_FORMAT_VERSIONS
from watcher.sources.training_args import HYPERPARAMETER_TYPES

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("tiny_job")]


@pytest.fixture
def callback(tiny_job):
    from watcher.callback import WatcherCallback

    return WatcherCallback()


@pytest.fixture
def create_trainer(tiny_job, callback, root):
    """A function that creates a Trainer with `callback` and any `extra_callbacks`."""

    def create_trainer(*extra_callbacks, output_directory=root, **arguments):
        arguments = {"sample_count": 256, "eval_steps": 10, "save_steps": 20, **arguments}
        return tiny_job.create_trainer(output_directory, [callback, *extra_callbacks], **arguments)

    return create_trainer


def find_heartbeats(parent_pid=None):
    children = psutil.Process(parent_pid).children()
    return [child for child in children if "heartbeat.py" in str(child.as_dict(["cmdline"]))]


def create_step_hook(step, action, event="on_step_begin"):
    """Return a Trainer callback that calls `action` on `event` at `step`."""
    from transformers import TrainerCallback

    def handle_event(self, args, state, control, **kwargs):
        if state.global_step == step:
            action()

    return type("StepHook", (TrainerCallback,), {event: handle_event})()


def simulate_training(callback, output_directory, row, **state_fields):
    """Call the hooks of a training run that logs only `row`."""
    from transformers import TrainerState

    state = TrainerState(log_history=[row], **state_fields)
    for hook in (callback.on_train_begin, callback.on_log, callback.on_train_end):
        hook(SimpleNamespace(output_dir=output_directory), state, None)


def assert_history_matches(scanner, trainer):
    expected_cells = compute_expected_cells(trainer.state.log_history)
    assert get_history_cells(scanner.scan_run().history) == expected_cells


def test_constants_match_log_reader():
    assert writer.FILE_NAME == CALLBACK_LOG_FILE_NAME
    assert CALLBACK_LOG_FORMAT_VERSIONS[-1] == writer.FORMAT_VERSION
    assert tuple(HYPERPARAMETER_TYPES) == metadata.HYPERPARAMETERS


def test_history_matches_trainer_after_resume(create_trainer, root, scanner):
    trainer = create_trainer(max_steps=45)
    trainer.train()
    assert_history_matches(scanner, trainer)

    resumed_trainer = create_trainer(max_steps=35, save_strategy="no")
    resumed_trainer.train(resume_from_checkpoint=str(root / "checkpoint-20"))
    assert_history_matches(scanner, resumed_trainer)
    run = scanner.scan_run()
    assert run.timing.state == "finished"
    assert run.last_good_checkpoint.step == 20
    assert len(read_log_events(root, "initial_loss")) == 1


def test_full_disk_warns_once(create_trainer, root):
    (root / CALLBACK_LOG).symlink_to("/dev/full")
    trainer = create_trainer(max_steps=20)
    with pytest.warns(UserWarning, match="No space left") as recorded_warnings:
        trainer.train()
    assert sum(CALLBACK_LOG in str(warning.message) for warning in recorded_warnings) == 1
    assert trainer.state.global_step == 20


def test_does_not_raise_when_warnings_are_errors(callback, root):
    with warnings.catch_warnings(action="error"):
        simulate_training(callback, root / "missing", {"step": 1})
    assert not list(root.iterdir())


@pytest.mark.parametrize(
    "state_fields",
    [{"is_world_process_zero": False}, {"is_hyper_param_search": True}],
    ids=["secondary-rank", "search-trial"],
)
def test_other_ranks_and_trials_write_nothing(callback, root, state_fields):
    simulate_training(callback, root, {"step": 1}, **state_fields)
    assert not list(root.iterdir())


def test_silent_operations_are_marked(create_trainer, root, scanner, monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT_SECONDS", 0.1)
    is_silent_by_phase = {}

    def create_pause(phase):
        def wait_for_heartbeats(*_):
            initial_count = len(read_log_events(root, "alive"))
            wait_until(lambda: len(read_log_events(root, "alive")) >= initial_count + 2)
            is_silent_by_phase[phase] = read_log_events(root, "alive")[-1]["silent"]
            return {}

        return wait_for_heartbeats

    batch_actions = iter([create_pause("evaluation batch"), lambda: None])
    trainer = create_trainer(
        create_step_hook(0, create_pause("compilation")),
        create_step_hook(3, create_pause("training step")),
        create_step_hook(10, create_pause("checkpoint"), "on_save"),
        create_step_hook(10, lambda: next(batch_actions)(), "on_prediction_step"),
        max_steps=10,
        save_steps=10,
        per_device_eval_batch_size=64,
    )
    trainer.compute_metrics = create_pause("metrics")
    trainer.train()

    assert is_silent_by_phase == {
        "compilation": True,
        "training step": False,
        "evaluation batch": False,
        "metrics": True,
        "checkpoint": True,
    }
    assert_history_matches(scanner, trainer)


@pytest.mark.parametrize(
    ("error", "expected_state", "expected_failure"),
    [
        (ValueError("\nfirst line\nsecond"), "failed", "ValueError: first line"),
        (OSError("https://kim:pw@host/x"), "failed", "OSError: https://***@host/x"),
        (OSError("word " * 99), "failed", "OSError:" + " word" * 58 + "…"),
        (MemoryError(), "failed", "MemoryError"),
        (SystemExit(3), "failed", "SystemExit: 3"),
        (SystemExit(0), "stopped", None),
        (SystemExit(130), "stopped", None),
        (KeyboardInterrupt(), "stopped", None),
        (type("TrialPruned", (Exception,), {})(), "stopped", None),
    ],
)
def test_exception_ends_attempt(create_trainer, scanner, error, expected_state, expected_failure):
    trainer = create_trainer(create_step_hook(7, Mock(side_effect=error)))
    with pytest.raises(type(error)) as exception_info:
        trainer.train()
    assert exception_info.value is error
    timing = scanner.scan_run().timing
    assert timing.state == expected_state
    assert timing.failure_message == expected_failure
    assert not find_heartbeats()


def test_batch_size_retry_is_not_a_failure(create_trainer, root):
    raise_once = Mock(side_effect=[RuntimeError("CUDA out of memory."), None])
    create_trainer(create_step_hook(2, raise_once), max_steps=5, auto_find_batch_size=True).train()
    assert len(read_log_events(root, "begin")) == 2
    assert read_outcomes(root) == ["finished"]
    assert not find_heartbeats()


def test_evaluation_after_training_is_logged(create_trainer, scanner):
    trainer = create_trainer(max_steps=5, save_strategy="no")
    trainer.train()
    trainer.evaluate(metric_key_prefix="eval_final")
    assert_history_matches(scanner, trainer)
    assert scanner.scan_run().timing.state == "finished"


def test_changed_output_directory_is_created(create_trainer, root):
    trainer = create_trainer(output_directory=root / "initial", max_steps=2, save_strategy="no")
    trainer.args.output_dir = str(root / "fold-1")
    trainer.train()
    assert read_outcomes(root / "fold-1") == ["finished"]


def test_can_be_pickled_during_training(create_trainer, callback, root):
    hook = create_step_hook(1, lambda: pickle.loads(pickle.dumps(copy.deepcopy(callback))))
    create_trainer(hook, max_steps=2).train()
    assert read_outcomes(root) == ["finished"]


def test_duplicate_without_error_hook_is_removed(create_trainer, root):
    from transformers import TrainerCallback

    members = {"__module__": "watcher.callback", "on_log": Mock()}
    duplicate = type("WatcherCallback", (TrainerCallback,), members)()
    create_trainer(duplicate, max_steps=2).train()
    duplicate.on_log.assert_not_called()
    assert read_outcomes(root) == ["finished"]


def test_restarted_heartbeat_records_signal(stack, root, tmp_path, scanner):
    command = build_training_command(root, add_callback=True, **ENDLESS_TRAINING)
    process = stack.enter_context(ChildProcess(tmp_path, command)).process
    wait_until(lambda: read_log_events(root, "log"))
    (first_heartbeat,) = find_heartbeats(process.pid)
    first_heartbeat.kill()
    wait_until(lambda: set(find_heartbeats(process.pid)) - {first_heartbeat})
    row_count = len(read_log_events(root, "log"))
    wait_until(lambda: len(read_log_events(root, "log")) > row_count + 5)

    process.terminate()
    wait_until(lambda: read_outcomes(root))
    assert process.wait() == -signal.SIGTERM
    timing = scanner.scan_run().timing
    assert timing.state == "failed"
    assert timing.failure_message == "killed by SIGTERM"


def test_tensors_are_logged_as_numbers(callback, root):
    import torch

    row = {"step": 1, "scalar": torch.tensor(2.5), "matrix": torch.ones(2, 2)}
    simulate_training(callback, root, row)
    expected_row = {"step": 1, "scalar": 2.5, "matrix": [[1, 1], [1, 1]]}
    assert read_log_events(root, "log")[-1]["row"] == expected_row


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_initial_loss_equals_first_logged_loss(create_trainer, root, accumulation_steps):
    trainer = create_trainer(
        max_steps=2, logging_steps=1, gradient_accumulation_steps=accumulation_steps
    )
    trainer.train()
    (event,) = read_log_events(root, "initial_loss")
    assert event["loss"] == pytest.approx(trainer.state.log_history[0]["loss"])
    assert event["samples"] == trainer.args.train_batch_size * accumulation_steps
    assert "training_step" not in vars(trainer)


def test_lora_rank_is_recorded(create_trainer, root, scanner):
    peft = pytest.importorskip("peft")
    trainer = create_trainer(max_steps=1, save_strategy="no")
    trainer.model.add_adapter(peft.LoraConfig(r=3, target_modules="all-linear"))
    trainer.train()
    assert scanner.scan_run().hyperparameters["lora_rank"] == 3


def test_imports_no_other_module_of_package():
    script = "import sys, watcher.callback; print(*sys.modules)"
    module_names = set(run_checked(sys.executable, "-c", script).split())
    subpackage_names = {name.split(".")[1] for name in module_names if name.startswith("watcher.")}
    assert subpackage_names == {"agent", "callback"}
    assert not module_names & {"polars", "prometheus_client", "watchdog"}
