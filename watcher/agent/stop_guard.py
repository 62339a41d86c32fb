"""Prevent a job that `--stop-on-critical` is stopping from saving or publishing its weights.

Many jobs treat SIGTERM as a preemption: they save a checkpoint, which rotates the good one away,
and `train()` returns normally. Before the monitor sends SIGTERM, it appends `STOP_LINE` to the
status file. Every rank checks for that line, so any other SIGTERM keeps its usual effect.
"""

from __future__ import annotations

import functools
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from .heartbeat import STATUS_FILE_VARIABLE

STOP_LINE = b"stopping\n"

_READ_TIMEOUT_SECONDS = 2  # A hung state directory must not block a checkpoint.


def add_stop_guard(trainer_module: Any) -> None:
    """Guard the Trainer in `trainer_module`, the imported `transformers.trainer`."""
    for method_name in ("train", "_save_checkpoint", "push_to_hub"):
        _guard_method(trainer_module.Trainer, method_name)
    # This handler would create an empty checkpoint directory before it called `_save_checkpoint`.
    with suppress(ImportError, AttributeError):  # transformers 4 has no `enable_jit_checkpoint`.
        jit_module = importlib.import_module("transformers.trainer_jit_checkpoint")
        _guard_method(jit_module.CheckpointManager, "_sigterm_handler")


def _guard_method(cls: type, method_name: str) -> None:
    """Make the method, if `cls` has it, check for a stop when it is called and when it returns."""
    method = getattr(cls, method_name, None)
    if method is None:
        return

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _exit_if_stopping()
        result = method(*args, **kwargs)
        _exit_if_stopping()
        return result

    setattr(cls, method_name, wrapper)


def _exit_if_stopping() -> None:
    if _is_stopping():
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        # `SystemExit` would run the script's `finally` blocks and exit handlers, which may save.
        os._exit(128 + signal.SIGTERM)


def _is_stopping() -> bool:
    lines: list[bytes] = []

    def read_lines() -> None:
        with suppress(KeyError, OSError), open(os.environ[STATUS_FILE_VARIABLE], "rb") as file:
            lines.extend(file)

    with suppress(RuntimeError):  # No thread can be started.
        reader = threading.Thread(target=read_lines, daemon=True)
        reader.start()
        reader.join(_READ_TIMEOUT_SECONDS)
    return STOP_LINE in lines
