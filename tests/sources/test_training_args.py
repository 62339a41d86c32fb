"""The hyperparameter allow-list, and reading `training_args.bin` without unpickling it."""

import enum
import json
import os
import pickle
import zipfile
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watcher.sources.training_args import (
    MAX_HYPERPARAMETER_LENGTH,
    MAX_TRAINING_ARGS_BYTES,
    filter_hyperparameters,
    read_training_args,
)
from watcher.storage.local import LocalStorage

FILE_NAME = "training_args.bin"


class SchedulerType(str, enum.Enum):  # noqa: UP042 - transformers declares it like this.
    COSINE = "cosine"


class PickledCall:
    """An object that calls `function(*arguments)` when it is unpickled."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


def read_file(path):
    return read_training_args(LocalStorage(), str(path))


def read_pickle(directory, pickle_bytes, compression=zipfile.ZIP_STORED):
    """Write `pickle_bytes` in the layout of `torch.save`, and return its hyperparameters."""
    with zipfile.ZipFile(directory / FILE_NAME, "w", compression) as archive:
        archive.writestr("training_args/data.pkl", pickle_bytes)
    return read_file(directory / FILE_NAME)


def test_real_file_matches_training_arguments(tiny_job, root):
    trainer = tiny_job.create_trainer(
        root,
        sample_count=16,
        hub_token="hf_secret",
        metric_for_best_model="accuracy",
        run_name="été",
    )
    trainer.save_model()
    actual = read_file(root / FILE_NAME)
    assert actual == filter_hyperparameters(vars(trainer.args))
    assert actual == filter_hyperparameters(json.loads(trainer.args.to_json_string()))
    assert actual["learning_rate"] == 3e-3
    assert actual["lr_scheduler_type"] == "cosine"
    assert actual["greater_is_better"] is True
    assert "hf_secret" not in repr(actual)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_nested_attributes_are_ignored(root, protocol):
    nested = SimpleNamespace(seed=1, fp16=True, learning_rate=9.0)
    arguments = SimpleNamespace(
        before=nested, seed=2**40, lr_scheduler_type=SchedulerType.COSINE, after=[nested]
    )
    actual = read_pickle(root, pickle.dumps(arguments, protocol))
    assert actual == {"seed": 2**40, "lr_scheduler_type": "cosine"}


def test_enum_pickled_by_name_is_read(root):
    arguments = SimpleNamespace(lr_scheduler_type=PickledCall(getattr, SchedulerType, "COSINE"))
    assert read_pickle(root, pickle.dumps(arguments, 2)) == {"lr_scheduler_type": "cosine"}


def test_pickled_call_is_not_executed(root):
    marker_path = root / "marker"
    arguments = SimpleNamespace(seed=7, payload=PickledCall(os.mkdir, str(marker_path)))
    pickle_bytes = pickle.dumps(arguments, 2)
    assert read_pickle(root, pickle_bytes) == {"seed": 7}
    assert not marker_path.exists()
    pickle.loads(pickle_bytes)
    assert marker_path.exists(), "unpickling must execute the call, or this test is vacuous"


@pytest.mark.parametrize(
    "values",
    [
        {"learning_rate": float("nan")},
        {"seed": 10**400},
        {"fp16": 1},
        {"weight_decay": "0.1"},
        {"warmup_steps": True},
        {"optim": ["adamw"]},
        {"hub_token": "hf_secret"},
    ],
    ids=lambda values: next(iter(values)),
)
def test_invalid_value_is_dropped(values):
    assert filter_hyperparameters(values) == {}


def test_sampling_strategy_sets_group_by_length():
    actual = filter_hyperparameters({"train_sampling_strategy": "group_by_length"})
    assert actual == {"group_by_length": True}


def test_string_is_escaped_and_truncated():
    actual = filter_hyperparameters({"run_name": "\ud800" + "x" * 999})
    assert actual == {"run_name": "?".ljust(MAX_HYPERPARAMETER_LENGTH, "x")}


def test_oversized_file_is_ignored(root):
    arguments = SimpleNamespace(seed=1, padding="x" * MAX_TRAINING_ARGS_BYTES)
    assert read_pickle(root, pickle.dumps(arguments)) == {}


def test_compressed_file_is_ignored(root):
    assert read_pickle(root, pickle.dumps(SimpleNamespace(seed=1)), zipfile.ZIP_BZIP2) == {}


def test_missing_file_is_ignored(root):
    assert read_file(root / FILE_NAME) == {}


def test_fifo_is_ignored(root):
    os.mkfifo(root / FILE_NAME)
    assert read_file(root / FILE_NAME) == {}


@given(st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=4)), max_size=4))
def test_corrupt_pickle_yields_only_allowed_values(tmp_path, edits):
    arguments = SimpleNamespace(seed=1, optim=SchedulerType.COSINE, nested=(1, {2: [3]}))
    pickle_bytes = bytearray(pickle.dumps(arguments, 2))
    for offset, replacement in edits:
        offset %= len(pickle_bytes)
        pickle_bytes[offset : offset + 1] = replacement
    actual = read_pickle(tmp_path, bytes(pickle_bytes))
    assert actual == filter_hyperparameters(actual)


@pytest.mark.parametrize(
    "pickle_bytes",
    [
        b"N" + b"\x85" * 100_000 + b".",
        b"\x8d" + bytes([255] * 7 + [0]),
        b"L" + b"9" * 99_999 + b"\n.",
    ],
    ids=["deep-nesting", "huge-string-length", "huge-integer"],
)
def test_pathological_pickle_is_ignored(root, pickle_bytes):
    assert read_pickle(root, pickle_bytes) == {}
