"""Describe the job: its hyperparameters, and where it runs."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from .heartbeat import START_TICKS_INDEX, read_stat_fields
from .initial_loss import is_grouped_by_length
from .redaction import redact_job_secrets

# An allow-list, because the training arguments also contain the Hub token.
HYPERPARAMETERS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "weight_decay",
    "max_grad_norm",
    "fp16",
    "bf16",
    "optim",
    "seed",
    "run_name",
    "metric_for_best_model",
    "greater_is_better",
    "enable_jit_checkpoint",
    "group_by_length",
    "model_name",
    "lora_rank",
)


def get_hyperparameters(args: Any, model: Any) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in HYPERPARAMETERS}
    values["enable_jit_checkpoint"] = values["enable_jit_checkpoint"] or None
    values["group_by_length"] = is_grouped_by_length(args) or None
    values["model_name"] = values["lora_rank"] = None
    with suppress(Exception):
        values["model_name"] = redact_job_secrets(model.config.name_or_path) or None
    with suppress(Exception):  # Only a model with a PEFT adapter has this attribute.
        values["lora_rank"] = next(iter(model.peft_config.values())).r
    # The Trainer's enums are subclasses of `str`, and are encoded as their values.
    return {name: value for name, value in values.items() if isinstance(value, (int, float, str))}


def get_process_identity() -> dict[str, Any] | None:
    """Return what distinguishes this process from any other with the same PID."""
    with suppress(OSError, ValueError, IndexError):
        start_ticks = int(read_stat_fields("self")[START_TICKS_INDEX])
        with open("/proc/sys/kernel/random/boot_id") as boot_file:
            return {
                "boot_id": boot_file.read().strip(),
                "pid_namespace": os.stat("/proc/self/ns/pid").st_ino,
                "start_ticks": start_ticks,
            }
    return None


def get_pod_name(hostname: str) -> str | None:
    return os.getenv("POD_NAME", hostname) if "KUBERNETES_SERVICE_HOST" in os.environ else None


def get_slurm_job_id() -> str | None:
    return _join_slurm_ids("ARRAY_JOB", "_", "ARRAY_TASK") or os.getenv("SLURM_JOB_ID")


def get_slurm_step_id() -> str | None:
    return _join_slurm_ids("JOB", ".", "STEP")


def _join_slurm_ids(first_name: str, separator: str, second_name: str) -> str | None:
    """Join two `SLURM_{name}_ID` variables with `separator`. Return None if either is unset."""
    slurm_ids = [os.getenv(f"SLURM_{name}_ID", "") for name in (first_name, second_name)]
    return separator.join(slurm_ids) if all(slurm_ids) else None
