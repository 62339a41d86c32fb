"""Generate runs of any size in the Trainer's format."""

import json
import math
import random
import shutil
import textwrap
import time

from tests.support.files import STATE_FILE, make_state_json, write_file

_EVALUATION_INTERVAL_ROWS = 200
_FIRST_EVALUATION_ROW = 90  # Within the rows from which polars infers the baseline's schema.
_BASE_KEY_COUNT = 5
_MAX_DISTINCT_RUN_COUNT = 20
_CHECKPOINT_INTERVAL_SECONDS = 600


class SyntheticRun:
    """A healthy run that can be saved at any length. Each row is serialized once."""

    def __init__(self, row_count, seed=0, key_count=_BASE_KEY_COUNT):
        rng = random.Random(seed)
        self.steps = []
        self._serialized_rows = []
        step = 0
        for row_index in range(row_count):
            mean_loss = 1 + 3 * math.exp(-step / (row_count / 8))
            if row_index % _EVALUATION_INTERVAL_ROWS == _FIRST_EVALUATION_ROW:
                timings = {"eval_runtime": 12.5, "eval_samples_per_second": 80.0}
                row = {"eval_loss": mean_loss, **timings}
            else:
                step += 1
                row = {
                    "grad_norm": rng.lognormvariate(0, 0.2),
                    "learning_rate": 1e-4 * (1 - step / (2 * row_count)),
                    "loss": round(mean_loss * rng.gauss(1, 0.05), 4),
                }
                for index in range(key_count - _BASE_KEY_COUNT):
                    row[f"rewards/part {index}"] = rng.random()
            row |= {"epoch": step / row_count, "step": step}
            self.steps.append(step)
            row_json = json.dumps(row, indent=2, sort_keys=True)
            self._serialized_rows.append(textwrap.indent(row_json, "    "))

    def serialize_state(self, row_count=None):
        """Return the state file, as bytes, after `row_count` rows or else after all of them."""
        row_count = row_count or len(self.steps)
        template = make_state_json(
            [], global_step=self.steps[row_count - 1], max_steps=10**7, epoch=row_count / 7
        )
        rows_json = ",\n".join(self._serialized_rows[:row_count])
        return template.replace("[]", f"[\n{rows_json}\n  ]").encode()

    def get_state_path(self, output_directory, row_count=None):
        step = self.steps[(row_count or len(self.steps)) - 1]
        return output_directory / f"checkpoint-{step}" / STATE_FILE

    def write_checkpoint(self, output_directory, row_count=None):
        path = self.get_state_path(output_directory, row_count)
        return write_file(path, self.serialize_state(row_count))


def generate_runs(
    root,
    run_count,
    row_count,
    checkpoint_count=1,
    key_count=_BASE_KEY_COUNT,
    shuffle_mtimes=False,
    age_seconds=600,
):
    """Write `run_count` runs under `root`, unless it exists, and return it.

    `shuffle_mtimes` puts the mtimes of each run's checkpoints in random order, as a copy does.
    """
    if root.exists():
        return root
    lengths = [row_count * (index + 1) // checkpoint_count for index in range(checkpoint_count)]
    seeds = range(min(run_count, _MAX_DISTINCT_RUN_COUNT))
    runs = [SyntheticRun(row_count, seed, key_count) for seed in seeds]
    states = [{length: run.serialize_state(length) for length in lengths} for run in runs]
    first_mtime = time.time() - age_seconds - _CHECKPOINT_INTERVAL_SECONDS * (checkpoint_count - 1)
    for run_index in range(run_count):
        output_directory = root / f"team{run_index % 10}" / f"run{run_index}"
        write_order = random.sample(lengths, len(lengths)) if shuffle_mtimes else lengths
        for index, length in enumerate(write_order):
            write_file(
                runs[0].get_state_path(output_directory, length),
                states[run_index % len(runs)][length],
                mtime=first_mtime + _CHECKPOINT_INTERVAL_SECONDS * index,
            )
    return root


def generate_standard_runs(context):
    """Return a root of 1,000 runs of 2,000 rows that benchmarks share, and its description."""
    run_count = context.scale_count(1000)
    root = generate_runs(context.directory / "standard", run_count, 2000)
    return root, f"{run_count:,} runs of 2,000 rows"


def add_empty_weight_files(root):
    """Add ten empty files to each checkpoint. Only their number affects the cost of polling."""
    for state_path in list(root.rglob(STATE_FILE)):
        for index in range(10):
            state_path.with_name(f"part-{index}.bin").touch()
    return root


def remove_directories(*directories):
    for directory in directories:
        shutil.rmtree(directory)
