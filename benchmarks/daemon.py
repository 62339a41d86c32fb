"""The CPU time, latency and memory of `serve`."""

import json
import statistics
import time
from functools import partial

import polars as pl
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from watchdog.utils.dirsnapshot import DirectorySnapshot, DirectorySnapshotDiff

from benchmarks.harness import Comparison, format_count, format_megabytes, run_script, time_call
from benchmarks.inputs import (
    SyntheticRun,
    add_empty_weight_files,
    generate_runs,
    generate_standard_runs,
    remove_directories,
)
from tests.support.files import write_file
from tests.support.scanner import MetricSamples

UPDATE_COUNT = 20
ROWS_PER_UPDATE = 50
DEFAULT_POLL_INTERVAL_SECONDS = 10

PARSED_DICTS_SCRIPT = """
import json, pathlib, psutil, sys
initial_bytes = psutil.Process().memory_info().rss
documents = [json.loads(path.read_bytes()) for path in pathlib.Path(sys.argv[1]).rglob("*.json")]
print(psutil.Process().memory_info().rss - initial_bytes)
"""

# Adds 2 ms to each call that would go to a file server, and prints the maximum concurrency.
SLOW_FILE_SYSTEM_PRELUDE = """
import atexit, os, time
import watcher.daemon
pending_calls, max_pending_count = set(), 0

def add_latency(function):
    def wrapper(*arguments, **options):
        global max_pending_count
        if not (arguments and "site-packages" in str(arguments[0])):
            pending_calls.add(token := object())
            max_pending_count = max(max_pending_count, len(pending_calls))
            time.sleep(0.002)
            pending_calls.remove(token)
        return function(*arguments, **options)
    return wrapper

for name in ("lstat", "stat", "scandir", "listdir", "open", "statvfs"):
    setattr(os, name, add_latency(getattr(os, name)))
atexit.register(lambda: print("concurrent calls:", max_pending_count, flush=True))
"""

SCANNER_IMPORTS = """
from tests.support.scanner import ScanHarness
scan_roots = ScanHarness.scan
"""
RELEASE_SCANNER_IMPORTS = """
from tests.support.watch import Watch as ScanHarness
scan_roots = ScanHarness.look
"""
CALL_COUNT_SCRIPT = """
import os, sys
from unittest import mock

scanner, idle_seconds = ScanHarness(sys.argv[1]), int(sys.argv[2])
for _ in range(3):
    scan_roots(scanner, 10 + idle_seconds)
names = ("lstat", "stat", "scandir", "listdir", "open", "statvfs")
spies = [mock.patch.object(os, name, wraps=getattr(os, name)).start() for name in names]
for _ in range(10):
    run_count = len(scan_roots(scanner, 10).runs)
print(sum(spy.call_count for spy in spies) / 10 / run_count)
"""


def format_step_sample(run_name, step):
    """Return the end of the `/metrics` line that reports `step` for the run."""
    return f'run="{run_name}"}} {float(step)}\n'.encode()


def parse_into_frame(path):
    with path.open() as file:
        return pl.DataFrame(json.load(file)["log_history"])


def measure_updates(tree, root, run, initial_row_count):
    """Write the remaining rows of `run` in checkpoints. Return the median CPU time and latency."""
    output_directory = root / "run"
    paths = [run.write_checkpoint(output_directory, initial_row_count)]
    row_counts = range(initial_row_count + ROWS_PER_UPDATE, len(run.steps) + 1, ROWS_PER_UPDATE)
    cpu_times, latencies = [], []
    with tree.serve(root) as daemon:
        daemon.wait_until_idle()
        daemon.fetch_body()
        for index, row_count in enumerate(row_counts):
            path = run.get_state_path(output_directory, row_count)
            content = run.serialize_state(row_count)
            expected_sample = format_step_sample("run", run.steps[row_count - 1])
            if len(paths) > 1:
                remove_directories(paths.pop(0).parent)
            time.sleep(0.1)
            initial_cpu_seconds = daemon.cpu_seconds
            path.parent.mkdir()
            time.sleep(0.15)  # The Trainer writes the weights first.
            paths.append(write_file(path, content))
            close_time = time.perf_counter()
            # Polling for the latency costs the daemon CPU time, so the two measurements alternate.
            measures_latency = index % 2 == 0
            if measures_latency:
                while expected_sample not in daemon.fetch_body():
                    pass
                latencies.append(time.perf_counter() - close_time)
            time.sleep(0.25)
            assert expected_sample in daemon.fetch_body()
            if not measures_latency:
                cpu_times.append(daemon.cpu_seconds - initial_cpu_seconds)
    remove_directories(root)
    return statistics.median(cpu_times), statistics.median(latencies)


def benchmark_update(context):
    row_count, root = context.scale_count(100_000, minimum=100), context.directory / "update"
    run = SyntheticRun(row_count + 2 * ROWS_PER_UPDATE * context.scale_count(UPDATE_COUNT))
    measure = partial(measure_updates, root=root, run=run, initial_row_count=row_count)
    cpu_times, latencies = zip(*context.measure_versions(measure, round_count=1), strict=True)
    path = run.write_checkpoint(root)
    parse_duration = time_call(partial(parse_into_frame, path), repeat_count=9)
    remove_directories(root)
    for description, (value, release_value) in [
        (f"{ROWS_PER_UPDATE} rows added to {row_count:,}: CPU, with a scrape", cpu_times),
        (f"{ROWS_PER_UPDATE} rows added to {row_count:,}: from close to `/metrics`", latencies),
    ]:
        yield Comparison(description, value, release_value)
        yield Comparison(
            description, value, parse_duration, baseline_name="`json.load` and a frame"
        )


def time_prometheus_client(samples):
    """Return the time that prometheus_client's own gauges take to render `samples`."""
    registry, gauges = CollectorRegistry(), {}
    for sample in samples:
        if sample.name not in gauges:
            gauges[sample.name] = Gauge(sample.name, "", sample.labels, registry=registry)
        gauges[sample.name].labels(**sample.labels).set(sample.value)
    return time_call(partial(generate_latest, registry), repeat_count=5)


def benchmark_scrape(context):
    run_count, changing_run = context.scale_count(1000), SyntheticRun(99, key_count=28)
    run_samples = []

    def measure(tree):
        root = generate_runs(context.directory / "scrape", run_count, 20, key_count=28)
        durations = []
        with tree.serve(root) as daemon:
            daemon.wait_until_idle()
            samples = MetricSamples(daemon.fetch_body().decode()).samples
            run_samples[:] = [sample for sample in samples if "run" in sample.labels]
            for row_count in range(30, 30 + context.scale_count(UPDATE_COUNT)):
                changing_run.write_checkpoint(root / "team0/run0", row_count)
                time.sleep(0.25)
                durations.append(time_call(daemon.fetch_body))
        remove_directories(root)
        return statistics.median(durations)

    duration, release_duration = context.measure_versions(measure, round_count=1)
    series_count = len(run_samples) // run_count
    description = f"Scrape of {run_count:,} runs of {series_count} series, one run changed"
    yield Comparison(description, duration, release_duration)
    client_duration = time_prometheus_client(run_samples)
    yield Comparison(description, duration, client_duration, baseline_name="prometheus_client")


def benchmark_idle_scan(context):
    run_count = context.scale_count(1000)
    root = generate_runs(context.directory / "idle", run_count, 20, checkpoint_count=10)
    add_empty_weight_files(root)

    def measure(tree):
        with tree.serve(root, "--poll-interval", "1") as daemon:
            time.sleep(context.scale_count(5))
            initial_scan_count = daemon.get_metrics()("watcher_scans_total")
            initial_cpu_seconds = daemon.cpu_seconds
            time.sleep(context.scale_count(20, minimum=3))
            cpu_seconds = daemon.cpu_seconds - initial_cpu_seconds
            return cpu_seconds / (daemon.get_metrics()("watcher_scans_total") - initial_scan_count)

    cpu_seconds, release_cpu_seconds = context.measure_versions(measure, round_count=1)
    snapshot = DirectorySnapshot(root)
    polling_duration = time_call(
        lambda: DirectorySnapshotDiff(snapshot, DirectorySnapshot(root)), 3
    )
    remove_directories(root)
    load = cpu_seconds / DEFAULT_POLL_INTERVAL_SECONDS
    description = f"Idle scan, {run_count:,} runs of 10 checkpoints: CPU ({load:.2%} of a core)"
    yield Comparison(description, cpu_seconds, release_cpu_seconds)
    yield Comparison(description, cpu_seconds, polling_duration, baseline_name="`PollingObserver`")


def count_file_system_calls(tree, root, idle_seconds):
    imports = {"imports": SCANNER_IMPORTS, "release_imports": RELEASE_SCANNER_IMPORTS}
    return tree.run_script(CALL_COUNT_SCRIPT, root, idle_seconds, **imports)


def benchmark_file_system_calls(context):
    run_count = context.scale_count(100)
    root = generate_runs(context.directory / "calls", run_count, 20, checkpoint_count=10)
    for activity, idle_seconds in [("an active run", 0), ("an inactive run", 86400)]:
        measure = partial(count_file_system_calls, root=root, idle_seconds=idle_seconds)
        yield Comparison(
            f"File system calls per idle scan, for {activity} of 10 checkpoints",
            *context.measure_versions(measure, round_count=1),
            format_count,
        )


def measure_slow_scans(tree, root):
    """Return the time until ready, the median later scan time, and the maximum concurrent calls."""
    options = ("--poll-interval", "1", "--no-events")
    with tree.serve(root, *options, prelude=SLOW_FILE_SYSTEM_PRELUDE, ready=False) as daemon:
        startup_duration = time_call(partial(daemon.wait_for_log, "INFO ready"))
        durations_by_scan_number = {}
        while len(durations_by_scan_number) < 4:
            metrics = daemon.get_metrics()
            scan_number = metrics("watcher_scans_total")
            durations_by_scan_number[scan_number] = metrics("watcher_scan_duration_seconds")
            time.sleep(1)
    _, *scan_durations = durations_by_scan_number.values()
    return startup_duration, statistics.median(scan_durations), int(daemon.log.split()[-1])


def benchmark_slow_file_system(context):
    run_count = context.scale_count(200)
    root = generate_runs(
        context.directory / "slow", run_count, 200, checkpoint_count=10, age_seconds=60
    )
    add_empty_weight_files(root)
    time.sleep(3)  # A directory that changed within the last 2 seconds is listed at every scan.
    results = context.measure_versions(partial(measure_slow_scans, root=root), round_count=1)
    startup_durations, scan_durations, (call_count, _) = zip(*results, strict=True)
    size = f"{run_count} runs of 10 checkpoints, 2 ms per call"
    yield Comparison(f"{size}: from listening to ready", *startup_durations)
    yield Comparison(f"{size}: one scan, up to {call_count} concurrent calls", *scan_durations)


def measure_cold_start(tree, root):
    """Return the time from process start to the first full scrape, and the memory at that time."""
    start_time = time.perf_counter()
    with tree.serve(root) as daemon:
        daemon.fetch_body()
        return time.perf_counter() - start_time, daemon.resident_bytes


def compare_cold_start(context, root, size):
    results = context.measure_versions(partial(measure_cold_start, root=root))
    durations, resident_sizes = zip(*results, strict=True)
    return [
        Comparison(f"{size}: from start to first scrape", *durations),
        Comparison(f"{size}: resident memory", *resident_sizes, format_megabytes),
    ]


def benchmark_memory(context):
    root, size = generate_standard_runs(context)
    duration, memory = compare_cold_start(context, root, size)
    yield from (duration, memory)
    parsed_bytes = run_script(PARSED_DICTS_SCRIPT, root)
    yield memory._replace(baseline_name="parsed dicts", baseline_value=parsed_bytes)


def benchmark_scaling(context):
    """Compare a large input with the release, and with one that is a tenth in one dimension."""
    run_count = context.scale_count(10_000, minimum=10)
    row_count = context.scale_count(1_000_000, minimum=100)
    for size, dimension, counts in [
        (
            f"{run_count:,} runs of 200 rows",
            "run_count",
            {"run_count": run_count, "row_count": 200},
        ),
        (f"One run of {row_count:,} rows", "row_count", {"run_count": 1, "row_count": row_count}),
        (
            f"One run of {row_count // 50:,} rows and 200 keys",
            "key_count",
            {"run_count": 1, "row_count": row_count // 50, "key_count": 200},
        ),
    ]:
        root = generate_runs(context.directory / "large", **counts)
        small_counts = counts | {dimension: counts[dimension] // 10}
        small_root = generate_runs(context.directory / "tenth", **small_counts)
        comparisons = compare_cold_start(context, root, size)
        small_values = measure_cold_start(context.current, small_root)
        remove_directories(root, small_root)
        for comparison, small_value in zip(comparisons, small_values, strict=True):
            yield comparison
            yield comparison._replace(baseline_name="one tenth", baseline_value=small_value)


def measure_scrapes_during_startup(tree, root):
    """Return the maximum scrape time before the daemon is ready."""
    durations = [0]
    with tree.serve(root, ready=False) as daemon:
        while b"\nwatcher_ready 1" not in daemon.fetch_body():
            time.sleep(0.2)
            durations.append(time_call(daemon.fetch_body))
    return max(durations)


def measure_responses_during_parse(tree, root, large_run):
    """Return the maximum scrape time and update latency of a small run while `large_run` loads."""
    small_run, row_count = SyntheticRun(999), 10
    small_run.write_checkpoint(root / "small", row_count)
    large_run_sample = b'trainer_loss{root="%s",run="large"}' % bytes(root)
    scrape_durations, latencies = [0], [0]
    with tree.serve(root) as daemon:
        daemon.wait_until_idle()
        large_run.write_checkpoint(root / "large")
        while large_run_sample not in daemon.fetch_body():
            row_count += 1
            small_run.write_checkpoint(root / "small", row_count)
            close_time = time.perf_counter()
            expected_sample = format_step_sample("small", small_run.steps[row_count - 1])
            while expected_sample not in daemon.fetch_body():
                scrape_durations.append(time_call(daemon.fetch_body))
            latencies.append(time.perf_counter() - close_time)
    remove_directories(root)
    return max(scrape_durations), max(latencies)


def benchmark_responsiveness(context):
    root, size = generate_standard_runs(context)
    durations = context.measure_versions(
        partial(measure_scrapes_during_startup, root=root), round_count=1
    )
    yield Comparison(f"Slowest scrape during a cold start of {size}", *durations)

    row_count = context.scale_count(1_000_000)
    measure = partial(
        measure_responses_during_parse,
        root=context.directory / "responsiveness",
        large_run=SyntheticRun(row_count),
    )
    scrape_durations, latencies = zip(
        *context.measure_versions(measure, round_count=1), strict=True
    )
    condition = f"while {row_count:,} rows are parsed"
    yield Comparison(f"Slowest scrape {condition}", *scrape_durations)
    yield Comparison(f"Slowest update of another run {condition}", *latencies)


BENCHMARKS = [
    benchmark_update,
    benchmark_scrape,
    benchmark_idle_scan,
    benchmark_file_system_calls,
    benchmark_slow_file_system,
    benchmark_memory,
    benchmark_scaling,
    benchmark_responsiveness,
]
