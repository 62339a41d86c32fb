"""A real training script that is independent of `run`: training_script.py OUTPUT_DIR [JSON].

The JSON object contains `TrainingArguments` fields, and these keys:

- `fault`: a key of `FAULTS`, injected at `fault_step` in the process with rank `fault_rank`.
- `step_seconds`: a delay in each step.
- `resume_checkpoint`: the path of a checkpoint.
- `add_callback`: whether the script adds `WatcherCallback` itself.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import tiny_job

DEFAULT_ARGUMENTS = {
    "max_steps": 20,
    "logging_steps": 1,
    "eval_strategy": "no",
    "save_strategy": "no",
}


def set_nan_weights(model):
    next(model.parameters()).data.fill_(float("nan"))


def raise_out_of_memory(model):
    raise RuntimeError("CUDA out of memory\nand a second line")


def kill_process(model):
    os.kill(os.getpid(), signal.SIGKILL)


def block_with_gil(model):
    ctypes.PyDLL(None).sleep(600)


def set_nan_weights_and_handle_sigterm(model):
    def simulate_slow_checkpoint(*_):
        time.sleep(1)
        print("saved", flush=True)
        sys.exit(0)

    signal.signal(signal.SIGTERM, simulate_slow_checkpoint)
    set_nan_weights(model)


FAULTS = {
    "nan": set_nan_weights,
    "exception": raise_out_of_memory,
    "sigkill": kill_process,
    "hang": block_with_gil,
    "nan_with_sigterm_handler": set_nan_weights_and_handle_sigterm,
}


class FaultInjector(transformers.TrainerCallback):
    def __init__(self, fault, fault_step, fault_rank, step_seconds):
        self.fault = fault
        self.fault_step = fault_step
        self.fault_rank = fault_rank
        self.step_seconds = step_seconds

    def on_step_begin(self, args, state, control, model, **kwargs):
        time.sleep(self.step_seconds)
        is_fault_step = state.global_step + 1 == self.fault_step
        if self.fault and is_fault_step and args.process_index == self.fault_rank:
            FAULTS[self.fault](model)


def train(
    output_directory,
    fault=None,
    fault_step=8,
    fault_rank=0,
    step_seconds=0,
    resume_checkpoint=None,
    add_callback=False,
    **training_arguments,
):
    callbacks = [FaultInjector(fault, fault_step, fault_rank, step_seconds)]
    if add_callback:
        from watcher.callback import WatcherCallback

        callbacks.append(WatcherCallback())
    arguments = {**DEFAULT_ARGUMENTS, **training_arguments}
    trainer = tiny_job.create_trainer(output_directory, callbacks, 256, **arguments)
    trainer.train(resume_from_checkpoint=resume_checkpoint)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    if trainer.is_world_process_zero():
        print("losses", [row["loss"].hex() for row in trainer.state.log_history if "loss" in row])


if __name__ == "__main__":
    train(sys.argv[1], **(json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}))
