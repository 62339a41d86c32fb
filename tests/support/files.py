"""Build log rows, and write them in the formats of the Trainer and related frameworks."""

import json
import math
import os
import random
from pathlib import Path

NAN = math.nan
STATE_FILE = "trainer_state.json"
CALLBACK_LOG = "trainer_watcher.jsonl"
LLAMA_FACTORY_LOG = "trainer_log.jsonl"
SWIFT_LOG = "logging.jsonl"


def make_rows(losses, logging_steps=10, first_row_number=1, **metrics):
    """Return one training row for each of `losses`.

    Each of `metrics` is a list with one value per row, a constant, or None to omit a default key.
    """
    columns = {"learning_rate": 1e-4, "grad_norm": 1.0, **metrics, "loss": list(losses)}
    return [
        {
            "step": (first_row_number + index) * logging_steps,
            "epoch": (first_row_number + index) / 100,
            **{
                key: values[index] if isinstance(values, list) else values
                for key, values in columns.items()
                if values is not None
            },
        }
        for index in range(len(columns["loss"]))
    ]


def make_decreasing_losses(row_count, seed=0, noise=0.02):
    """Return losses that decay from 4 to 1. For one `seed`, a shorter list is a prefix."""
    rng = random.Random(seed)
    return [
        (1 + 3 * math.exp(-index / 15)) * (1 + rng.gauss(0, noise)) for index in range(row_count)
    ]


def make_healthy_rows(row_count, seed=0):
    return make_rows(make_decreasing_losses(row_count, seed))


def make_nan_rows(valid_count, nan_count, seed=0):
    """Return healthy rows, then rows as the Trainer logs NaN weights: loss 0 and grad_norm NaN."""
    nan_rows = make_rows([0.0] * nan_count, first_row_number=valid_count + 1, grad_norm=NAN)
    return make_healthy_rows(valid_count, seed) + nan_rows


def make_state_json(rows, **metadata):
    """Return the text of a state file. `stateful_callbacks=None` omits that key."""
    step = next((row["step"] for row in reversed(rows) if "step" in row), 0)
    defaults = {"global_step": step, "max_steps": 100_000, "stateful_callbacks": {}}
    document = {**defaults, **metadata, "log_history": rows}
    if document["stateful_callbacks"] is None:
        del document["stateful_callbacks"]
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def write_file(path, content, mtime=None):
    """Write text or bytes to `path`, creating its parent directories, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    if mtime is not None:
        os.utime(path, (mtime, mtime))
    return path


def write_checkpoint(output_directory, rows, mtime=None, **metadata):
    """Write `checkpoint-N/trainer_state.json` for the last step of `rows`, and return its path."""
    step = metadata.get("global_step") or rows[-1]["step"]
    path = Path(output_directory, f"checkpoint-{step}", STATE_FILE)
    return write_file(path, make_state_json(rows, **metadata), mtime)


def append_lines(path, lines, mtime=None):
    """Append each of `lines` to `path`: a string verbatim, and any other value as a JSON line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(
            line if isinstance(line, str) else json.dumps(line) + "\n" for line in lines
        )
    if mtime is not None:
        os.utime(path, (mtime, mtime))


def make_begin_line(step, time=0.0):
    """Return the callback's `begin` event for an attempt that starts at `step`."""
    return {"event": "begin", "version": 1, "step": step, "max_steps": 100_000, "time": time}


def make_callback_lines(rows, time=0.0, seconds_per_step=0.0):
    """Return the callback's `log` event for each of `rows`. `time` is that of step 0."""
    return [
        {"event": "log", "row": row, "time": time + row["step"] * seconds_per_step} for row in rows
    ]


def make_llama_factory_lines(rows):
    renamed_keys = {"step": "current_steps", "learning_rate": "lr"}
    return [
        {renamed_keys.get(key, key): value for key, value in row.items() if key != "grad_norm"}
        | {"total_steps": 100_000, "percentage": 1.0, "elapsed_time": f"0:00:{row['step'] % 60:02}"}
        for row in rows
    ]


def make_swift_lines(rows):
    return [
        {key: round(value, 8) for key, value in row.items() if key != "step"}
        | {"global_step/max_steps": f"{row['step']}/100000", "memory(GiB)": 3.5}
        for row in rows
    ]
