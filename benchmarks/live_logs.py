"""The cost of following the callback's log as it grows."""

import itertools
import json
import statistics
import threading
import time
from functools import partial

from benchmarks.harness import Comparison, format_core_fraction
from benchmarks.inputs import remove_directories
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_decreasing_losses,
    make_rows,
)

ROWS_PER_SECOND = 2  # Of each log.
# Noisy values around 1, which rows sample with prime strides so that no short period appears.
NOISE_SAMPLES = make_decreasing_losses(4096)[96:]


class LiveLogWriter:
    """Writes version 1 of the callback's log, starting with `row_count` rows, one per second."""

    def __init__(self, output_directory, row_count):
        self.run_name = output_directory.name
        self.step = 0
        self._path = output_directory / CALLBACK_LOG
        begin_line = make_begin_line(0, time.time() - row_count) | {"max_steps": 10**7}
        append_lines(self._path, [begin_line])
        self.append_rows(row_count)

    def append_rows(self, row_count=1):
        steps = range(self.step + 1, self.step + row_count + 1)
        losses = [NOISE_SAMPLES[step * 7919 % 4000] + 30 / (step + 10) for step in steps]
        grad_norms = [NOISE_SAMPLES[step % 3989] for step in steps]
        rows = make_rows(losses, logging_steps=1, first_row_number=steps[0], grad_norm=grad_norms)
        self.step = steps[-1]
        start_time = time.time() - self.step
        lines = ({"event": "log", "row": row, "time": start_time + row["step"]} for row in rows)
        append_lines(self._path, lines)


def fetch_runs(daemon):
    return json.loads(daemon.fetch_body("/api/runs"))["runs"]


def measure_row_cpu_time(context, tree, row_count):
    """Return the daemon's median CPU time for one more row on a log of `row_count` rows."""
    root = context.directory / "live"
    writer = LiveLogWriter(root / "run", row_count)
    cpu_times = []
    with tree.serve(root, "--poll-interval", "1d") as daemon:
        daemon.wait_until_idle()
        for _ in range(context.scale_count(12)):
            initial_cpu_seconds = daemon.cpu_seconds
            writer.append_rows()
            time.sleep(1.1)
            cpu_times.append(daemon.cpu_seconds - initial_cpu_seconds)
        assert fetch_runs(daemon)[0]["global_step"] == writer.step
    remove_directories(root)
    return statistics.median(cpu_times)


def benchmark_live_row(context):
    row_count, small_row_count = context.scale_count(500_000), context.scale_count(5000)
    measure = partial(measure_row_cpu_time, context, row_count=row_count)
    description = f"One row added to a live log of {row_count:,}: CPU"
    yield (comparison := Comparison(description, *context.measure_versions(measure, round_count=1)))
    yield comparison._replace(
        baseline_name=f"a log of {small_row_count:,}",
        baseline_value=measure_row_cpu_time(context, context.current, small_row_count),
    )


def measure_concurrent_logs(context, tree, log_count):
    """Return the daemon's CPU load, and the maximum time until a row appears in `/api/runs`."""
    root = context.directory / "concurrent"
    writers = [LiveLogWriter(root / f"run{index}", 2000) for index in range(log_count)]
    write_times, stop_event = {}, threading.Event()

    def write_rows():
        start_time = time.monotonic()
        for index, writer in enumerate(itertools.cycle(writers)):
            due_time = start_time + index / (ROWS_PER_SECOND * log_count)
            if stop_event.wait(due_time - time.monotonic()):
                return
            writer.append_rows()
            write_times[writer.run_name, writer.step] = time.monotonic()

    with tree.serve(root) as daemon:
        daemon.wait_until_idle()
        thread = threading.Thread(target=write_rows)
        thread.start()
        try:
            time.sleep(context.scale_count(3))
            duration, initial_cpu_seconds = context.scale_count(20), daemon.cpu_seconds
            time.sleep(duration)
            cpu_load = (daemon.cpu_seconds - initial_cpu_seconds) / duration
            latencies = [0]
            for _ in range(context.scale_count(40)):
                request_time = time.monotonic()
                for run in fetch_runs(daemon):
                    next_row = run["run"], run["global_step"] + 1
                    latencies.append(request_time - write_times.get(next_row, request_time))
                time.sleep(0.13)
        finally:
            stop_event.set()
            thread.join()
    remove_directories(root)
    return cpu_load, max(latencies)


def benchmark_concurrent_logs(context):
    log_count = context.scale_count(300)
    measure = partial(measure_concurrent_logs, context, log_count=log_count)
    cpu_loads, latencies = zip(*context.measure_versions(measure, round_count=1), strict=True)
    size = f"{log_count} live logs at {ROWS_PER_SECOND} rows per second"
    yield Comparison(f"{size}: CPU", *cpu_loads, format_core_fraction)
    yield Comparison(f"{size}: maximum latency of a row", *latencies)


BENCHMARKS = [benchmark_live_row, benchmark_concurrent_logs]
