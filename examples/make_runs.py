"""Train the runs that `trainer-watcher demo` replays: python -m examples.make_runs [NAME...]

For each run, NAME.json is its latest state file, and NAME.jsonl contains the "begin" and "end"
records of its callback log.
"""

import json
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import transformers

from examples import tiny_grpo
from examples.tiny_job import FaultInjector, create_trainer
from watcher.callback import WatcherCallback
from watcher.replay.replay import EXAMPLES_DIRECTORY
from watcher.sources.jsonl import CALLBACK_LOG_FILE_NAME
from watcher.sources.trainer_state import STATE_FILE_NAME


class MissingDataInjector(transformers.TrainerCallback):
    """Raises the `FileNotFoundError` of a data loader whose shard was deleted."""

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 304:
            Path("data/shard-00017.arrow").read_bytes()


# The GRPO run uses the other runs' schedule, so that all are comparable in one table.
SCHEDULE = {"max_steps": 600, "logging_steps": 5, "lr_scheduler_type": "cosine", "warmup_steps": 20}
TRAINER_FACTORIES = {
    "baseline": create_trainer,
    "lower-lr": partial(create_trainer, learning_rate=6e-4, seed=1),
    "lr-jump": partial(create_trainer, callbacks=[FaultInjector(lr_jump_at=163)], seed=2),
    "nan-weights": partial(
        create_trainer, callbacks=[FaultInjector(nan_at=233)], learning_rate=1.5e-3, seed=3
    ),
    "small-dataset": partial(create_trainer, sample_count=64, seed=4),
    "lost-data": partial(
        create_trainer, callbacks=[MissingDataInjector()], learning_rate=2e-3, seed=5
    ),
    "grpo-dead-grader": partial(
        tiny_grpo.create_trainer,
        reward_function=tiny_grpo.EvenDigitReward(fails_at=270),
        learning_rate=2e-4,
        **SCHEDULE,
    ),
}


def record_example(name, output_directory):
    """Train the example `name` in `output_directory`, and write its two files into the package."""
    trainer = TRAINER_FACTORIES[name](output_directory, save_steps=100)
    trainer.add_callback(WatcherCallback())
    with suppress(FileNotFoundError):
        trainer.train()
        trainer.save_state()
    state_paths = output_directory.rglob(STATE_FILE_NAME)
    latest_state_path = max(state_paths, key=lambda path: path.stat().st_mtime_ns)
    (EXAMPLES_DIRECTORY / f"{name}.json").write_bytes(latest_state_path.read_bytes())

    log_lines = (output_directory / CALLBACK_LOG_FILE_NAME).read_text().split("\n")
    records = [json.loads(line) for line in log_lines if line]
    begin_record = next(record for record in records if record["event"] == "begin")
    end_record = next(record for record in records if record["event"] == "end")
    # A replay has no process, and therefore no heartbeat.
    begin_record |= {"host": None, "pid": None, "slurm_job": None, "heartbeat": None}
    del begin_record["time"], end_record["time"]
    (EXAMPLES_DIRECTORY / f"{name}.jsonl").write_text(
        f"{json.dumps(begin_record)}\n{json.dumps(end_record)}\n"
    )


def main():
    for name in sys.argv[1:] or TRAINER_FACTORIES:
        with tempfile.TemporaryDirectory() as output_directory:
            record_example(name, Path(output_directory))


if __name__ == "__main__":
    main()
