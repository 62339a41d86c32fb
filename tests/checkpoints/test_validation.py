"""The validation of one checkpoint directory."""

import json
import math
import os
from contextlib import nullcontext

import psutil
import pytest

from tests.support.checkpoints import (
    INDEX_FILE,
    LFS_POINTER,
    MODEL_FILE,
    make_archive,
    make_deepspeed_files,
    make_fsdp_files,
    make_megatron_files,
    make_safetensors,
    make_safetensors_header,
    make_sharded_files,
    make_trainer_files,
    make_weights,
    omit_files,
    truncate_entry,
    validate_directory,
    write_files,
)
from tests.support.files import NAN, STATE_FILE
from watcher.checkpoints.validation import ValidationResult, validate_checkpoint
from watcher.storage.base import FileVersion

TRAINER_FILES = make_trainer_files()
SHARDED_FILES = make_sharded_files()
DEEPSPEED_FILES = make_deepspeed_files()
FSDP_FILES = make_fsdp_files()
NON_WEIGHT_FILES = omit_files(TRAINER_FILES, MODEL_FILE)
WEIGHTS = make_weights()
ARCHIVE = make_archive()

ADAPTER_FILE = "adapter_model.safetensors"
SHARD_FILE = "model-00002-of-00003.safetensors"
ZERO_SHARD_FILE = "global_step100/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
FSDP_SHARD_FILE = "optimizer_0/__1_0.distcp"
MEGATRON_MARKER_FILE = "latest_checkpointed_iteration.txt"

VALID_RESULT = ValidationResult(has_weights=True, weights_are_finite=True, is_resumable=True)


class InMemoryDirectory:
    """An `OpenDirectory` with no file system behind it."""

    is_complete = True

    def __init__(self, contents):
        self._contents = contents
        self.files = {path: FileVersion(path, len(data)) for path, data in contents.items()}

    def open_ranges(self, relative_path):
        data = self._contents[relative_path]
        return nullcontext(lambda offset, length: data[offset : offset + length])


@pytest.fixture
def validate_files(tmp_path):
    return lambda contents: validate_directory(write_files(tmp_path, contents | {STATE_FILE: "{}"}))


@pytest.mark.parametrize(
    ("contents", "weights_are_finite", "is_resumable"),
    [
        (TRAINER_FILES, True, True),
        (SHARDED_FILES, True, True),
        (omit_files(TRAINER_FILES, "optimizer.pt", "scheduler.pt"), True, False),
        (omit_files(TRAINER_FILES, "scheduler.pt"), True, False),
        (NON_WEIGHT_FILES | {"pytorch_model.bin": ARCHIVE}, None, True),
        (NON_WEIGHT_FILES | {ADAPTER_FILE: WEIGHTS}, True, True),
        (NON_WEIGHT_FILES | {f"reference/{ADAPTER_FILE}": WEIGHTS}, True, True),
        (DEEPSPEED_FILES, None, True),
        (DEEPSPEED_FILES | {ADAPTER_FILE: make_safetensors()}, None, True),
        (FSDP_FILES, None, True),
        (FSDP_FILES | {"optimizer_0/__2_0.distcp": b""}, None, True),
        (
            dict.fromkeys(["pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt"], ARCHIVE),
            None,
            True,
        ),
        (make_megatron_files(), True, True),
        (make_megatron_files(no_save_optim=True), True, False),
        (TRAINER_FILES | {INDEX_FILE: SHARDED_FILES[INDEX_FILE], SHARD_FILE: WEIGHTS}, True, True),
        (TRAINER_FILES | {"training_args.bin": b"", "notes.pt": b"PK"}, True, True),
    ],
)
def test_valid_layouts(validate_files, contents, weights_are_finite, is_resumable):
    assert validate_files(contents) == ValidationResult(
        has_weights=True, weights_are_finite=weights_are_finite, is_resumable=is_resumable
    )


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        (truncate_entry(TRAINER_FILES, MODEL_FILE), MODEL_FILE),
        (TRAINER_FILES | {MODEL_FILE: WEIGHTS[:20]}, MODEL_FILE),
        (TRAINER_FILES | {MODEL_FILE: WEIGHTS[:5]}, MODEL_FILE),
        (truncate_entry(TRAINER_FILES, "optimizer.pt"), "optimizer.pt"),
        (TRAINER_FILES | {"scheduler.pt": b"PK"}, "scheduler.pt"),
        (NON_WEIGHT_FILES | {"pytorch_model.bin": ARCHIVE[:-1]}, "pytorch_model.bin"),
        (truncate_entry(SHARDED_FILES, SHARD_FILE), SHARD_FILE),
        (truncate_entry(SHARDED_FILES, INDEX_FILE), INDEX_FILE),
        (truncate_entry(make_deepspeed_files(40), ZERO_SHARD_FILE), ZERO_SHARD_FILE),
        (truncate_entry(FSDP_FILES, FSDP_SHARD_FILE), FSDP_SHARD_FILE),
    ],
)
def test_truncated_file(validate_files, contents, name):
    assert validate_files(contents).corruption == f"{name} is truncated"


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        (SHARDED_FILES, SHARD_FILE),
        (SHARDED_FILES, INDEX_FILE),
        (DEEPSPEED_FILES, ZERO_SHARD_FILE),
        (DEEPSPEED_FILES, "latest"),
        (FSDP_FILES, "optimizer_0/.metadata"),
        (make_megatron_files(), MEGATRON_MARKER_FILE),
    ],
)
def test_missing_file_is_reported(validate_files, contents, name):
    assert validate_files(omit_files(contents, name)).corruption == f"{name} is missing"


def test_index_lists_missing_shard(validate_files):
    contents = SHARDED_FILES | {INDEX_FILE: json.dumps({"weight_map": {"a": "b"}})}
    assert validate_files(contents).corruption == f"a shard that {INDEX_FILE} lists is missing"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (MODEL_FILE, b"", "is empty"),
        (MODEL_FILE, bytes(1000), "begins with zeros"),
        (MODEL_FILE, WEIGHTS + b"more", "is longer than its header specifies"),
        (MODEL_FILE, WEIGHTS.replace(b"dtype", b"\0" * 5), "has a corrupt header"),
        (MODEL_FILE, make_safetensors(partitioned=[]), "contains no tensors"),
        (ADAPTER_FILE, make_safetensors(), "contains no tensors"),
        ("rng_state.pth", b"", "is empty"),
    ],
    ids=lambda value: "content" if isinstance(value, bytes) else None,
)
def test_corrupt_content(validate_files, name, content, message):
    assert validate_files(NON_WEIGHT_FILES | {name: content}).corruption == f"{name} {message}"


@pytest.mark.parametrize(
    "contents",
    [
        {"config.json": "{}"},
        {"config.json": "{}", INDEX_FILE: SHARDED_FILES[INDEX_FILE]},
        dict.fromkeys(TRAINER_FILES, LFS_POINTER),
        dict.fromkeys(SHARDED_FILES, LFS_POINTER),
        {"flax_model.msgpack": b"\x82"},
    ],
)
def test_unknown_format_is_not_corrupt(validate_files, contents):
    result = validate_files(contents)
    assert result.corruption is None
    assert result.weights_are_finite is None
    assert result.is_resumable is None


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0, -1.0, 65504.0, 1e-7], True),
        ([0, -math.inf, -math.inf, 0], True),
        ([NAN] * 5, False),
        ([1, -NAN, 1], False),
        ([math.inf] * 4, False),
    ],
)
def test_nonfinite_value_detection(validate_files, dtype, values, expected):
    content = make_safetensors(dtype, first=[1] * 3, middle=values, last=[1] * 9)
    assert validate_files({MODEL_FILE: content}).weights_are_finite is expected


def test_quantization_tensors_are_not_sampled(validate_files):
    tensors = {"packed": [NAN], "packed.absmax": [1], "observer.min_val": [math.inf]}
    assert validate_files({MODEL_FILE: make_safetensors(**tensors)}).weights_are_finite


def test_unsupported_dtype_is_not_sampled(validate_files):
    content = make_safetensors("F64", weight=[NAN])
    assert validate_files({MODEL_FILE: content}).weights_are_finite is None


def test_last_tensor_is_always_sampled(validate_files):
    frozen_layers = {f"layer.{index}": [0.1] * 2000 for index in range(500)}
    content = make_safetensors(**frozen_layers, score=[NAN] * 4)
    assert validate_files({MODEL_FILE: content}).weights_are_finite is False


def test_validation_needs_only_range_reads():
    directory = InMemoryDirectory(omit_files(TRAINER_FILES, "config.json"))
    assert validate_checkpoint(directory) == VALID_RESULT


def test_symlinks_and_pipes_are_not_opened(tmp_path):
    target = write_files(tmp_path / "target", make_trainer_files(NAN))
    directory = write_files(tmp_path / "checkpoint", omit_files(NON_WEIGHT_FILES, "optimizer.pt"))
    (directory / MODEL_FILE).symlink_to(target / MODEL_FILE)
    (directory / "adapter").symlink_to(target)
    os.mkfifo(directory / "optimizer.pt")

    assert validate_directory(directory) == ValidationResult(has_weights=True)


@pytest.mark.parametrize(
    ("shard_count", "tensor_count"), [(1, 300), (1, 30_000), (40, 700), (600, 30)]
)
def test_reads_under_one_megabyte(tmp_path, shard_count, tensor_count):
    write_files(tmp_path, make_sharded_files(shard_count) | make_deepspeed_files(300))
    sizes = {f"model.layers.{index}.weight": 1 << 20 for index in range(tensor_count)}
    header = make_safetensors_header(sizes, "BF16")
    shard_paths = sorted(tmp_path.glob("*.safetensors"))
    for path in shard_paths:
        path.write_bytes(header)
        os.truncate(path, len(header) + sum(sizes.values()))

    initial_read_bytes = psutil.Process().io_counters().read_chars
    assert validate_directory(tmp_path) == VALID_RESULT
    assert psutil.Process().io_counters().read_chars - initial_read_bytes < 1_000_000

    last_shard = shard_paths[-1]
    os.truncate(last_shard, last_shard.stat().st_size - 1)
    assert validate_directory(tmp_path).corruption == f"{last_shard.name} is truncated"


def test_entry_limit_reports_no_missing_file(tmp_path, monkeypatch):
    write_files(tmp_path, omit_files(SHARDED_FILES, SHARD_FILE, "config.json"))
    monkeypatch.setattr("watcher.storage.local._MAX_ENTRY_COUNT", 5)

    result = validate_directory(tmp_path)

    assert result.has_weights
    assert result.corruption is None


def test_subdirectory_limit_reports_no_missing_file(tmp_path):
    write_files(tmp_path, omit_files(SHARDED_FILES, SHARD_FILE) | {"deep/" * 200 + "file": ""})
    initial_descriptor_count = psutil.Process().num_fds()

    assert validate_directory(tmp_path).corruption is None
    assert psutil.Process().num_fds() == initial_descriptor_count


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("layer.scale", [math.inf], True),
        ("layer.output_max", [math.inf] * 4, True),
        ("layer.output_max", [NAN], False),
        ("head.weight", [math.inf], False),
    ],
)
def test_only_buffers_may_be_infinite(validate_files, name, values, expected):
    content = make_safetensors(first=[1] * 3, **{name: values})
    assert validate_files({MODEL_FILE: content}).weights_are_finite is expected


@pytest.mark.parametrize(("name", "is_corrupt"), [("norm.weight", True), ("placeholder", False)])
def test_empty_weight_is_corrupt(validate_files, name, is_corrupt):
    content = make_safetensors(first=[1] * 3, **{name: []})
    assert bool(validate_files({MODEL_FILE: content}).corruption) is is_corrupt


def test_last_rank_is_missing(validate_files):
    name = ZERO_SHARD_FILE.replace("pp_rank_1", "pp_rank_2")
    assert validate_files(omit_files(DEEPSPEED_FILES, name)).corruption == f"{name} is missing"


@pytest.mark.parametrize(
    ("weights", "corruption"),
    [({}, "every *_optim_states.pt is missing"), ({MODEL_FILE: make_weights()}, None)],
)
def test_zero3_without_optimizer_shards(tmp_path, weights, corruption):
    contents = make_deepspeed_files()
    contents = omit_files(contents, *(path for path in contents if "optim" in path))

    result = validate_directory(write_files(tmp_path, contents | weights))

    assert result.corruption == corruption
    assert result.is_resumable is False


def test_empty_observer_bounds_are_valid(tmp_path):
    tensors = {"layer.weight": [0.5], "observer.min_val": [], "observer.max_val": []}
    contents = {MODEL_FILE: make_safetensors(**tensors)}
    assert validate_directory(write_files(tmp_path, contents)).corruption is None
