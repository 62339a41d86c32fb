"""Build log rows for the detection rules, and evaluate the rules on them."""

import math
import random
from dataclasses import replace

import numpy as np

from tests.support.files import make_rows
from watcher.checkpoints.models import CheckpointInfo
from watcher.detection import BUILTIN_RULES, AuxiliaryInputs, evaluate_rules
from watcher.history import History, StateMetadata
from watcher.history.series import StepTimestamps
from watcher.thresholds import Thresholds


def evaluate_rows(rows, inputs=None, rules=BUILTIN_RULES, **metadata_fields):
    """Return the `DetectionResult` for `rows`. By default, `max_steps` is 100,000."""
    history = History().with_rows(rows)
    metadata = replace(StateMetadata(history.last_step, 100_000), **metadata_fields)
    return evaluate_rules(history, metadata, Thresholds(), inputs, rules)


def get_onsets(rows, inputs=None, rules=BUILTIN_RULES, **metadata_fields):
    """Return the onset step of each finding for `rows`, by kind."""
    findings = evaluate_rows(rows, inputs, rules, **metadata_fields).findings
    return {finding.kind: finding.onset_step for finding in findings}


def get_only_finding(rows, inputs=None, rules=BUILTIN_RULES, **metadata_fields):
    """Return the finding for `rows`. Fail unless there is exactly one."""
    findings = evaluate_rows(rows, inputs, rules, **metadata_fields).findings
    assert len(findings) == 1, findings
    return findings[0]


def add_eval_rows(train_rows, **eval_columns):
    """Return `train_rows` with evenly spaced eval rows, one for each value of `eval_columns`."""
    eval_count = len(next(iter(eval_columns.values())))
    rows, stride = [], len(train_rows) // eval_count
    for index in range(eval_count):
        rows += train_rows[index * stride : (index + 1) * stride]
        eval_row = {key: values[index] for key, values in eval_columns.items()}
        rows.append({"step": rows[-1]["step"], **eval_row})
    return rows


def add_noise(values, std=0.02, seed=0):
    rng = random.Random(seed)
    return [value + rng.gauss(0, std) for value in values]


def make_ramp(first_value, last_value, row_count):
    return np.linspace(first_value, last_value, row_count).tolist()


def make_step_change(value_before, value_after):
    """Return 40 times `value_before`, then 20 times `value_after`.

    In `make_policy_rows`, the change is at step 205.
    """
    return [value_before] * 40 + [value_after] * 20


def make_cosine_restarts(row_count):
    """Return the learning rates of a cosine schedule that restarts every 60 rows."""
    return [1e-4 * (1 + math.cos(math.pi * (index % 60) / 60)) for index in range(row_count)]


def make_increasing_rewards(row_count):
    """Return the rewards of a healthy run, from 0.2 toward 0.9."""
    return add_noise([0.9 - 0.7 * math.exp(-index / 10) for index in range(row_count)])


def make_policy_rows(
    rewards,
    logging_steps=5,
    reward_std=0.3,
    zero_std_fraction=0.1,
    completion_length=200,
    truncated_fraction=0.05,
    **other_columns,
):
    """Return GRPO rows with TRL's keys. Columns are as in `make_rows`; None in a list is null."""
    columns = {
        "reward": list(rewards),
        "reward_std": reward_std,
        "frac_reward_zero_std": zero_std_fraction,
        "entropy": 1.0,
        "completions/mean_length": completion_length,
        "completions/clipped_ratio": truncated_fraction,
    }
    losses = add_noise([0] * len(rewards), seed=1)
    return make_rows(losses, logging_steps, **(columns | other_columns))


def make_reward_function_columns(means, stds):
    """Return the columns of a reward function, as keyword arguments for `make_policy_rows`."""
    return {"rewards/judge/mean": means, "rewards/judge/std": stds}


def make_timestamp_inputs(step_durations, interval_steps=10):
    """Return inputs with an interval of `interval_steps` per duration (in seconds per step)."""
    seconds = np.cumsum([0, *step_durations]) * float(interval_steps)
    steps = np.arange(len(seconds)) * interval_steps
    return AuxiliaryInputs(step_timestamps=StepTimestamps(steps, seconds))


def make_checkpoint_inputs(step=600, **checkpoint_fields):
    """Return inputs with a latest checkpoint at `step`, and finite weights at step 400."""
    checkpoint = CheckpointInfo(f"/run/checkpoint-{step}", step, **checkpoint_fields)
    return AuxiliaryInputs(latest_checkpoint=checkpoint, last_finite_weights_step=400)
