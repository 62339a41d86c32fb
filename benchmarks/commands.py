"""The wall time of one-shot commands, including the start of the process."""

import json
import os
from functools import partial
from pathlib import Path

from benchmarks.harness import (
    Comparison,
    measure_alternately,
    run_script,
    time_call,
    time_process,
)
from benchmarks.inputs import (
    SyntheticRun,
    generate_runs,
    generate_standard_runs,
    remove_directories,
)
from tests.support.daemon import EXECUTABLE_PATH
from tests.support.events import EventWriter
from tests.support.files import STATE_FILE, write_file
from watcher.replay.replay import EXAMPLES_DIRECTORY

EVENT_ACCUMULATOR_SCRIPT = """
import sys, time
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
start_time = time.perf_counter()
EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
print(time.perf_counter() - start_time)
"""


def benchmark_startup(context):
    root = generate_runs(context.directory / "small", 1, 200)
    for description, arguments in [
        ("`--help`", ["--help"]),
        ("`--version`", ["--version"]),
        ("`check`, one file of 145 rows", ["check", EXAMPLES_DIRECTORY / "baseline.json"]),
        ("`check`, one run of 200 rows", ["check", root]),
    ]:
        yield context.compare_command(description, *arguments, round_count=7)


def benchmark_check(context):
    root, size = generate_standard_runs(context)
    duration, release_duration, losslint_duration = measure_alternately(
        partial(context.current.time_command, "check", "--json", root),
        partial(context.release.time_command, "check", "--json", root),
        partial(
            time_process, EXECUTABLE_PATH.with_name("losslint"), "check", root, "--format=json"
        ),
        round_count=context.scale_count(3),
    )
    description = f"`check --json`, {size}"
    yield Comparison(description, duration, release_duration)
    yield Comparison(description, duration, losslint_duration, baseline_name="losslint")
    yield context.compare_command(f"`check` as a table, {size}", "check", root)

    for shuffle_mtimes in (False, True):
        large_root = generate_runs(
            context.directory / "ten-checkpoints",
            context.scale_count(1000),
            row_count=2000,
            checkpoint_count=10,
            shuffle_mtimes=shuffle_mtimes,
        )
        os.sync()  # Otherwise the kernel's writeback would be timed too.
        variant = ", shuffled mtimes" if shuffle_mtimes else ""
        yield context.compare_command(
            f"{description}, 10 checkpoints each{variant}", "check", "--json", large_root
        )
        remove_directories(large_root)


def benchmark_event_file(context):
    root, row_count = context.directory / "events", context.scale_count(100_000)
    with EventWriter(root / "run") as writer:
        writer.write_rows(json.loads(SyntheticRun(row_count).serialize_state())["log_history"])
    duration, release_duration, accumulator_duration = measure_alternately(
        partial(context.current.time_command, "check", "--json", root),
        partial(context.release.time_command, "check", "--json", root),
        partial(run_script, EVENT_ACCUMULATOR_SCRIPT, writer.path),
        round_count=context.scale_count(3),
    )
    description = f"`check`, an event file of {row_count:,} rows"
    yield Comparison(description, duration, release_duration)
    baseline_name = "`EventAccumulator`, without its imports"
    yield Comparison(description, duration, accumulator_duration, baseline_name=baseline_name)


def benchmark_real_runs(context):
    """Use the public runs of the corpus in the directory `CORPUS`, if that variable is set."""
    if not (corpus := os.environ.get("CORPUS")):
        return
    root, paths = context.directory / "real", sorted(Path(corpus, "public").glob("*.json"))
    paths = paths[: context.scale_count(len(paths))]
    for path in paths:
        write_file(root / path.name / STATE_FILE, path.read_bytes())

    def measure_scrape(tree):
        with tree.serve(root) as daemon:
            daemon.wait_until_idle()
            return time_call(daemon.fetch_body, repeat_count=5)

    size, output_path = f"{len(paths)} real runs", context.directory / "real.parquet"
    yield context.compare_command(f"`check` of {size}", "check", "--json", root)
    yield context.compare_command(f"`export` of {size}", "export", root, "-o", output_path)
    yield Comparison(
        f"`/metrics` of {size}", *context.measure_versions(measure_scrape, round_count=1)
    )


BENCHMARKS = [benchmark_startup, benchmark_check, benchmark_event_file, benchmark_real_runs]
