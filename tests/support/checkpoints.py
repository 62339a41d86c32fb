"""Write small checkpoints in the layouts of the Trainer and related frameworks, without torch.

The `make_*_files` functions return the contents of a checkpoint, by relative path.
"""

import io
import json
import os
import struct
import zipfile
from pathlib import Path

import numpy as np

from tests.support.files import STATE_FILE, make_state_json, write_file
from watcher.checkpoints.validation import validate_checkpoint
from watcher.storage.local import LocalStorage

MODEL_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)
_ITEM_SIZES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}


def encode_floats(values, dtype):
    values = np.asarray(values, "<f4")
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F32": "<f4", "F16": "<f2", "F64": "<f8"}[dtype]).tobytes()


def make_safetensors_header(sizes, dtype="F32"):
    """Return the length field and header for tensors with `sizes`, in bytes by name."""
    entries, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, size in sizes.items():
        shape = [size // _ITEM_SIZES.get(dtype, 1)]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries, separators=(",", ":")).encode()
    return struct.pack("<Q", len(header)) + header


def make_safetensors(dtype="F32", **tensors):
    encoded_tensors = {name: encode_floats(values, dtype) for name, values in tensors.items()}
    sizes = {name: len(data) for name, data in encoded_tensors.items()}
    return make_safetensors_header(sizes, dtype) + b"".join(encoded_tensors.values())


def make_weights(value=0.5, dtype="F32"):
    return make_safetensors(dtype, embedding=[value] * 64, head=[value] * 8)


def make_archive(text="state"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), text * 50)
    return buffer.getvalue()


def make_trainer_files(value=0.5):
    """Return a resumable checkpoint in which every weight is `value`."""
    archive_names = ["optimizer.pt", "scheduler.pt", "rng_state.pth"]
    archives = dict.fromkeys(archive_names, make_archive(str(value)))
    return {"config.json": "{}", MODEL_FILE: make_weights(value), **archives}


def make_sharded_files(shard_count=3):
    names = [
        f"model-{index + 1:05}-of-{shard_count:05}.safetensors" for index in range(shard_count)
    ]
    weight_map = {f"layer.{index}": name for index, name in enumerate(names)}
    return {
        **omit_files(make_trainer_files(), MODEL_FILE),
        **dict.fromkeys(names, make_weights()),
        INDEX_FILE: json.dumps({"weight_map": weight_map}),
    }


def make_deepspeed_files(rank_count=3, step=100):
    tag, ranks = f"global_step{step}", range(rank_count)
    paths = [f"{tag}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in ranks]
    paths += [f"{tag}/zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in ranks]
    return dict.fromkeys(paths, make_archive()) | {"latest": tag}


def make_fsdp_files():
    directories = ["pytorch_model_fsdp_0", "optimizer_0"]
    shards = [f"{directory}/__{rank}_0.distcp" for directory in directories for rank in (0, 1)]
    metadata = {f"{directory}/.metadata": "pickle" for directory in directories}
    return dict.fromkeys([*shards, "scheduler.pt"], make_archive()) | metadata


def make_megatron_files(step=100, value=0.5, **arguments):
    return {
        "args.json": json.dumps({"no_save_optim": False} | arguments),
        MODEL_FILE: make_weights(value),
        f"iter_{step:07}/common.pt": make_archive(),
        f"iter_{step:07}/__0_0.distcp": make_archive(),
        f"iter_{step:07}/.metadata": "pickle",
        "latest_checkpointed_iteration.txt": str(step),
    }


def omit_files(contents, *names):
    assert set(names) <= contents.keys()
    return {name: content for name, content in contents.items() if name not in names}


def truncate_entry(contents, name):
    """Return `contents` with the last 30 bytes of the file `name` removed."""
    return contents | {name: contents[name][:-30]}


def write_files(directory, contents, mtime=None):
    for name, content in contents.items():
        write_file(Path(directory, name), content, mtime)
    if mtime is not None:
        os.utime(directory, (mtime, mtime))
    return Path(directory)


def write_full_checkpoint(output_directory, rows, contents=None, mtime=None, **metadata):
    """Write a checkpoint at the last step of `rows`, state file last, and return its path."""
    contents = make_trainer_files() if contents is None else contents
    directory = Path(output_directory, f"checkpoint-{rows[-1]['step']}")
    return write_files(directory, contents | {STATE_FILE: make_state_json(rows, **metadata)}, mtime)


def validate_directory(path):
    with LocalStorage().open_directory(str(path)) as directory:
        return validate_checkpoint(directory)
