"""The overhead that `run` and the callback add to a job."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Comparison, format_core_fraction, format_megabytes
from tests.support.daemon import ChildProcess, run_checked, wait_until
from tests.support.jobs import build_training_command, read_log_events

PRINT_TIME_COMMAND = ("date", "+%s.%N")

IMPORTS = "from examples.tiny_job import create_trainer"
RELEASE_IMPORTS = "from examples.tiny_job import trainer as create_trainer"
CALLBACK_SCRIPT = """
import json, sys, time
from watcher.callback import WatcherCallback

output_directory, step_count = sys.argv[1], int(sys.argv[2])
hook_durations = []

def add_timer(hook):
    def wrapper(*arguments, **options):
        start_time = time.perf_counter()
        hook(*arguments, **options)
        hook_durations.append(time.perf_counter() - start_time)
    return wrapper

callback = WatcherCallback()
for name in dir(callback):
    if name.startswith("on_"):
        setattr(callback, name, add_timer(getattr(callback, name)))
arguments = {"eval_strategy": "no", "save_strategy": "no", "logging_steps": 1}
trainer = create_trainer(output_directory, [callback], max_steps=step_count, **arguments)
start_time = time.perf_counter()
trainer.train()
training_duration = time.perf_counter() - start_time
print(json.dumps([sum(hook_durations) / step_count, training_duration / step_count]))
"""


def build_process_options(context, tree):
    """Return the `Popen` options with which `run` and its children import the code in `tree`."""
    variables = {"PYTHONPATH": str(tree.path), "XDG_STATE_HOME": str(context.directory / "state")}
    return {"cwd": context.directory, "env": os.environ | variables}


def measure_start_delay(context, tree, options):
    """Return how much later a command starts under `run` than on its own, in seconds."""

    def time_start(*launcher):
        start_time = time.time()
        output = run_checked(*launcher, *PRINT_TIME_COMMAND, **build_process_options(context, tree))
        return float(output) - start_time

    return time_start(*tree.build_command(), "run", *options, "--") - time_start()


def benchmark_run_startup(context):
    for description, options in [
        ("`run`: delay of the job's start", []),
        ("`run --notify`: delay of the job's start", ["--notify", "json://127.0.0.1:9"]),
    ]:
        measure = partial(measure_start_delay, context, options=options)
        yield Comparison(description, *context.measure_versions(measure, round_count=9))


def sum_cpu_seconds(processes):
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def measure_run_overhead(context, tree):
    """Return the memory and CPU load of every process of `run` except the job itself."""
    output_directory = Path(tempfile.mkdtemp(dir=context.directory))
    job_command = build_training_command(output_directory, max_steps=100_000, step_seconds=0.1)
    command = [*tree.build_command(), "run", "--", *job_command]
    options = build_process_options(context, tree)
    with ChildProcess(context.directory, command, start_new_session=True, **options) as job:
        warm_up_row_count = context.scale_count(50)
        wait_until(lambda: len(read_log_events(output_directory, "log")) > warm_up_row_count, 120)
        supervisor = psutil.Process(job.process.pid)
        job_pid = read_log_events(output_directory, "begin")[0]["pid"]
        processes = [
            process
            for process in [supervisor, *supervisor.children(recursive=True)]
            if process.pid != job_pid
        ]
        duration, initial_cpu_seconds = context.scale_count(20), sum_cpu_seconds(processes)
        time.sleep(duration)
        cpu_load = (sum_cpu_seconds(processes) - initial_cpu_seconds) / duration
        return sum(process.memory_full_info().pss for process in processes), cpu_load


def benchmark_run_overhead(context):
    results = context.measure_versions(partial(measure_run_overhead, context), round_count=1)
    memory_sizes, cpu_loads = zip(*results, strict=True)
    description = "`run` and the heartbeat, for a job that logs 8 rows per second"
    yield Comparison(f"{description}: memory", *memory_sizes, format_megabytes)
    yield Comparison(f"{description}: CPU", *cpu_loads, format_core_fraction)


def benchmark_callback(context):
    def measure(tree):
        arguments = tempfile.mkdtemp(dir=context.directory), context.scale_count(1000)
        return tree.run_script(
            CALLBACK_SCRIPT, *arguments, imports=IMPORTS, release_imports=RELEASE_IMPORTS
        )

    hook_durations, (step_duration, _) = zip(
        *context.measure_versions(measure, round_count=1), strict=True
    )
    overhead = f"{hook_durations[0] / step_duration:.2%} of a {step_duration * 1000:.3g} ms step"
    yield Comparison(f"All callback hooks of a step that logs ({overhead})", *hook_durations)


BENCHMARKS = [benchmark_run_startup, benchmark_run_overhead, benchmark_callback]
