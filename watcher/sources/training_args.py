"""The allowlist of hyperparameters, and a reader for `training_args.bin`.

That file is a pickle in a zip archive, and contains the Hub token in plain text. Names are
therefore selected by an allowlist, and the pickle's opcodes are only simulated: nothing that it
references is imported or called.
"""

import io
import json
import os
import pickletools
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from watcher.errors import ReadError
from watcher.sources.model_config import MAX_MODEL_CONFIG_BYTES
from watcher.storage.base import Storage
from watcher.text import redact_secrets

type HyperparameterValue = float | int | bool | str

# The Trainer writes 4 to 10 KB. A chat template or a DeepSpeed configuration adds a few more.
MAX_TRAINING_ARGS_BYTES = 256 << 10
MAX_HYPERPARAMETER_LENGTH = 256
_MAX_MAGNITUDE = 2**64

_NUMBER_TYPES = (int, float)
# `agent/metadata.py` repeats these names, because it must not import this package.
HYPERPARAMETER_TYPES: Mapping[str, tuple[type, ...]] = frozendict(
    learning_rate=_NUMBER_TYPES,
    lr_scheduler_type=(str,),
    warmup_steps=_NUMBER_TYPES,
    warmup_ratio=_NUMBER_TYPES,
    per_device_train_batch_size=_NUMBER_TYPES,
    gradient_accumulation_steps=_NUMBER_TYPES,
    num_train_epochs=_NUMBER_TYPES,
    weight_decay=_NUMBER_TYPES,
    max_grad_norm=_NUMBER_TYPES,
    fp16=(bool,),
    bf16=(bool,),
    optim=(str,),
    seed=_NUMBER_TYPES,
    run_name=(str,),
    metric_for_best_model=(str,),
    greater_is_better=(bool,),
    enable_jit_checkpoint=(bool,),
    group_by_length=(bool,),
    model_name=(str,),
    lora_rank=(int,),
)
# The key of each hyperparameter in the files that are saved with a model. Later files override.
_MODEL_KEYS_BY_FILE_NAME = {
    "config.json": {"model_name": "_name_or_path"},
    "adapter_config.json": {"model_name": "base_model_name_or_path", "lora_rank": "r"},
}

_OPAQUE = sentinel("_OPAQUE")  # Represents every class, function, list and set on the stack.
_CONSTANTS_BY_OPCODE = frozendict(NEWTRUE=True, NEWFALSE=False)
_LITERAL_TYPES = (
    pickletools.pyunicode,
    pickletools.pyint,
    pickletools.pyinteger_or_bool,
    pickletools.pyfloat,
)
_LITERAL_OPCODES = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.stack_after and opcode.stack_after[0] in _LITERAL_TYPES
)


def filter_hyperparameters(arguments: Mapping[str, object]) -> dict[str, HyperparameterValue]:
    """Return the allowlisted `arguments` that have the expected type, with strings truncated."""
    if arguments.get("train_sampling_strategy") == "group_by_length":  # As of transformers 5.
        arguments = {**arguments, "group_by_length": True}
    hyperparameters: dict[str, HyperparameterValue] = {}
    for name, expected_types in HYPERPARAMETER_TYPES.items():
        value: Any = arguments.get(name)
        if isinstance(value, Enum):
            value = value.value
        if type(value) not in expected_types:
            continue
        if name in ("enable_jit_checkpoint", "group_by_length") and not value:
            continue
        if isinstance(value, str):  # A lone surrogate could not be encoded as UTF-8 later.
            text = value[:MAX_HYPERPARAMETER_LENGTH]
            text = redact_secrets(text)[:MAX_HYPERPARAMETER_LENGTH]
            hyperparameters[name] = text.encode(errors="replace").decode()
        elif abs(value) <= _MAX_MAGNITUDE:  # Also excludes NaN.
            hyperparameters[name] = value
    return hyperparameters


def read_training_args(storage: Storage, path: str) -> dict[str, HyperparameterValue]:
    """Return the hyperparameters in the `training_args.bin` at `path`, and in its model's files.

    A file that cannot be read contributes none.
    """
    return _read_archive(storage, path) | _read_model_files(storage, os.path.dirname(path))


def _read_model_files(storage: Storage, directory: str) -> dict[str, HyperparameterValue]:
    values: dict[str, object] = {}
    for file_name, keys in _MODEL_KEYS_BY_FILE_NAME.items():
        with (
            suppress(OSError, ReadError, ValueError, RecursionError, AttributeError),
            storage.open_file(os.path.join(directory, file_name)) as stream,
        ):
            document = json.loads(stream.read(MAX_MODEL_CONFIG_BYTES))
            values |= {name: document[key] for name, key in keys.items() if document.get(key)}
    return filter_hyperparameters(values)


def _read_archive(storage: Storage, path: str) -> dict[str, HyperparameterValue]:
    try:
        with storage.open_file(path) as stream:
            content = stream.read(MAX_TRAINING_ARGS_BYTES + 1)
        if len(content) > MAX_TRAINING_ARGS_BYTES:
            return {}
        return filter_hyperparameters(_trace_pickle(_extract_pickle(content)))
    except Exception:  # zipfile and pickletools raise a dozen error types for a corrupt file.
        return {}


def _extract_pickle(archive_bytes: bytes) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(archive_bytes))
    member = next(info for info in archive.infolist() if info.filename.endswith("/data.pkl"))
    # Torch never compresses, and zipfile cannot limit the output of every compression method.
    return archive.read(member) if member.compress_type == zipfile.ZIP_STORED else b""


def _trace_pickle(pickle_bytes: bytes) -> Any:
    """Simulate the unpickler's stack, and return the attributes of the object it would build."""
    stack: list[Any] = []
    mark_indices: list[int] = []
    memo: dict[str, Any] = {}  # String keys, because integers can be chosen to collide in a dict.
    for opcode, argument, _ in pickletools.genops(pickle_bytes):
        opcode_name = opcode.name
        if opcode_name in _LITERAL_OPCODES:
            stack.append(argument)
        elif opcode_name.endswith("PUT"):
            memo[str(argument)] = stack[-1]
        elif opcode_name == "MEMOIZE":
            memo[str(len(memo))] = stack[-1]
        elif opcode_name.endswith("GET"):
            stack.append(memo[str(argument)])
        elif opcode_name == "MARK":
            mark_indices.append(len(stack))
        else:
            operands = _pop_operands(opcode, stack, mark_indices)
            if opcode_name == "STOP":
                return operands[0]
            if opcode.stack_after:
                stack.append(_simulate_opcode(opcode_name, operands))
    return {}


def _pop_operands(
    opcode: pickletools.OpcodeInfo, stack: list[Any], mark_indices: list[int]
) -> list[Any]:
    """Remove from `stack`, and return, the values that `opcode` consumes."""
    operand_types = opcode.stack_before
    if pickletools.markobject in operand_types:
        start_index = mark_indices.pop() - operand_types.index(pickletools.markobject)
    else:
        start_index = len(stack) - len(operand_types)
    operands = stack[start_index:]
    del stack[start_index:]
    return operands


def _simulate_opcode(opcode_name: str, operands: list[Any]) -> Any:
    """Return the value that the opcode pushes. An object is represented by its attributes."""
    match opcode_name, operands:
        case "EMPTY_DICT", _:
            return {}
        case "SETITEM" | "SETITEMS", [dict(target), *keys_and_values]:
            items = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
            target.update((key, value) for key, value in items if isinstance(key, str))
            return target
        case "BUILD", [_, state]:
            return state
        case "TUPLE1" | "TUPLE2", _:
            return operands
        case "REDUCE", [_, [str(value)]]:  # An enum member: its class, called with its value.
            return value
        case "REDUCE", [_, [_, str(member_name)]]:  # Early Python 3.11 releases stored its name.
            return member_name[:MAX_HYPERPARAMETER_LENGTH].lower()
    return _CONSTANTS_BY_OPCODE.get(opcode_name, _OPAQUE)
