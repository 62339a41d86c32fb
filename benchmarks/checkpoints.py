"""Validating and retaining checkpoints."""

import os
from functools import partial
from typing import NamedTuple

from benchmarks.harness import Comparison, format_kilobytes
from benchmarks.inputs import generate_runs, remove_directories
from tests.support.checkpoints import (
    MODEL_FILE,
    make_deepspeed_files,
    make_safetensors,
    make_safetensors_header,
    make_sharded_files,
    make_trainer_files,
    write_files,
    write_full_checkpoint,
)
from tests.support.files import STATE_FILE, make_healthy_rows


class CheckpointShape(NamedTuple):
    shard_count: int
    tensors_per_shard: int
    total_bytes: int
    deepspeed_rank_count: int = 0


SHAPES = {
    "A 40 MB adapter": CheckpointShape(1, 450, 40 * 10**6),
    "16 GB in 4 shards": CheckpointShape(4, 75, 16 * 10**9),
    "1.3 TB in 163 shards, 1,024 DeepSpeed ranks": CheckpointShape(163, 560, 1300 * 10**9, 1024),
}

IMPORTS = """
from tests.support.checkpoints import validate_directory
from tests.support.scanner import ScanHarness

def scan_with_retention(root, directory):
    return ScanHarness(root, retention_directory=directory).scan_run().retained_bytes
"""
RELEASE_IMPORTS = """
from tests.support.checkpoints import inspected as validate_directory
from tests.support.watch import Watch

def scan_with_retention(root, directory):
    return Watch(root, keep_good=directory).run().kept_bytes
"""
TIMING_SCRIPT = """
import json, pathlib, psutil, shutil, statistics, sys, time, timeit

checkpoint, retention_directory = map(pathlib.Path, sys.argv[1:])
initial_read_bytes = psutil.Process().io_counters().read_chars
assert validate_directory(checkpoint).weights_are_finite
read_bytes = psutil.Process().io_counters().read_chars - initial_read_bytes
durations = timeit.repeat(lambda: validate_directory(checkpoint), number=1, repeat=5)
start_time = time.perf_counter()
assert scan_with_retention(checkpoint.parent, retention_directory)
retention_duration = time.perf_counter() - start_time
shutil.rmtree(retention_directory)
print(json.dumps([statistics.median(durations), read_bytes, retention_duration]))
"""


def write_sparse_checkpoint(output_directory, shape):
    """Write a checkpoint whose weights are sparse files, which need no disk space or disk reads."""
    is_sharded = shape.shard_count > 1
    contents = make_sharded_files(shape.shard_count) if is_sharded else make_trainer_files()
    if shape.deepspeed_rank_count:
        contents |= make_deepspeed_files(shape.deepspeed_rank_count)
    checkpoint = write_full_checkpoint(output_directory, make_healthy_rows(10), contents)
    tensor_bytes = shape.total_bytes // shape.shard_count // shape.tensors_per_shard // 4 * 4
    names = (f"model.layers.{index}.mlp.weight" for index in range(shape.tensors_per_shard))
    header = make_safetensors_header(dict.fromkeys(names, tensor_bytes), "BF16")
    for path in checkpoint.glob("*.safetensors"):
        path.write_bytes(header)
        os.truncate(path, len(header) + tensor_bytes * shape.tensors_per_shard)
    return checkpoint


def measure_checkpoint(tree, checkpoint, retention_directory):
    imports = {"imports": IMPORTS, "release_imports": RELEASE_IMPORTS}
    return tree.run_script(TIMING_SCRIPT, checkpoint, retention_directory, **imports)


def benchmark_checkpoint_validation(context):
    output_directory = context.directory / "sparse"
    for name, shape in SHAPES.items():
        measure = partial(
            measure_checkpoint,
            checkpoint=write_sparse_checkpoint(output_directory, shape),
            retention_directory=context.directory / "retained",
        )
        results = context.measure_versions(measure)
        remove_directories(output_directory)
        validation_durations, read_sizes, retention_durations = zip(*results, strict=True)
        yield Comparison(f"{name}: validation", *validation_durations)
        yield Comparison(f"{name}: bytes read", *read_sizes, format_kilobytes)
        yield Comparison(f"{name}: first scan with `--keep-good`", *retention_durations)


def benchmark_many_checkpoints(context):
    run_count = context.scale_count(1000)
    root = generate_runs(context.directory / "checkpoints", run_count, 200, checkpoint_count=3)
    description = f"`check`, {run_count:,} runs of 3 checkpoints"
    yield context.compare_command(f"{description}, state files only", "check", "--json", root)

    tensors = {f"layer.{index}": [0.5] * 100 for index in range(100)}
    contents = make_trainer_files() | {MODEL_FILE: make_safetensors(**tensors)}
    for state_path in list(root.rglob(STATE_FILE)):
        write_files(state_path.parent, contents, mtime=state_path.stat().st_mtime)
    yield context.compare_command(f"{description}, 100 tensors each", "check", "--json", root)
    remove_directories(root)


BENCHMARKS = [benchmark_checkpoint_validation, benchmark_many_checkpoints]
