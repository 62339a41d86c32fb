"""Building the export table, and the whole `export` command."""

from benchmarks.harness import Comparison
from benchmarks.inputs import generate_standard_runs
from watcher.replay.replay import EXAMPLES_DIRECTORY

TARGET_RATIO = 2

IMPORTS = """
from watcher.config import ScanOptions
from watcher.reporting.export import build_history_table
from watcher.scheduling.registry import RunRegistry
"""
RELEASE_IMPORTS = """
from watcher.outputs.export import history_table as build_history_table
from watcher.runs.settings import Settings as ScanOptions
from watcher.watch.fleet import Fleet as RunRegistry
"""
# A command builds the table once, so one call is timed. A call on another run loads polars first.
TIMING_SCRIPT = """
import json, sys, time, zlib

root, warm_up_path = sys.argv[1:]
build_history_table(RunRegistry([warm_up_path], ScanOptions()).read_once().runs)
runs = RunRegistry([root], ScanOptions()).read_once().runs
start_time, start_cpu_time = time.perf_counter(), time.process_time()
table = build_history_table(runs)
durations = [time.process_time() - start_cpu_time, time.perf_counter() - start_time]
checksum = zlib.crc32(table.hash_rows().to_numpy().tobytes())
print(json.dumps([*durations, checksum]))
"""


def benchmark_export_table(context):
    root, size = generate_standard_runs(context)

    def measure(tree):
        warm_up_path = EXAMPLES_DIRECTORY / "baseline.json"
        return tree.run_script(
            TIMING_SCRIPT, root, warm_up_path, imports=IMPORTS, release_imports=RELEASE_IMPORTS
        )

    cpu_times, wall_times, checksums = zip(*context.measure_versions(measure), strict=True)
    assert checksums[0] == checksums[1], "the table differs from that of the release"
    yield Comparison(f"Export table, {size}: CPU", *cpu_times, target_ratio=TARGET_RATIO)
    yield Comparison(f"Export table, {size}: wall time", *wall_times)


def benchmark_export(context):
    inputs = [(EXAMPLES_DIRECTORY / "baseline.json", "145 rows"), generate_standard_runs(context)]
    for root, size in inputs:
        for suffix in ("parquet", "csv", "jsonl"):
            output_path = context.directory / f"export.{suffix}"
            yield context.compare_command(
                f"`export` of {size} to .{suffix}", "export", root, "-o", output_path
            )


BENCHMARKS = [benchmark_export_table, benchmark_export]
