"""Curves through remote read and Prometheus, beside TensorBoard's scalar route."""

import json
import shutil
import sys
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

from benchmarks.harness import Comparison, measure_alternately, time_call
from benchmarks.inputs import remove_directories
from tests.support.daemon import ChildProcess, DaemonProcess, http_get, wait_until
from tests.support.events import EventWriter
from tests.support.files import make_decreasing_losses, write_checkpoint
from tests.support.remote_read import compress_request, encode_query, post_request
from tests.support.servers import PrometheusServer, get_free_port

RUN_COUNT = 10
MAX_CPU_SECONDS = 0.025
MAX_POINTS = "2000"
REPEAT_COUNT = 20
WARM_REPEAT_COUNT = 5


def write_runs(event_root, state_root, row_count):
    """Write the same rows as event files, which both tools read, and as state files."""
    for index in range(RUN_COUNT):
        losses = make_decreasing_losses(row_count, seed=index)
        rows = [
            {"step": step, "loss": loss, "epoch": step / row_count}
            for step, loss in enumerate(losses, start=1)
        ]
        write_checkpoint(state_root / f"run{index}", rows)
        with EventWriter(event_root / f"run{index}", time.time() - 3600, "runs/log") as writer:
            writer.write_rows(rows)


def measure_cpu_seconds(daemon, **labels):
    query = encode_query(__name__="trainer_history", key="loss", max_points=MAX_POINTS, **labels)
    send_request = partial(post_request, daemon.url, compress_request(query))
    assert send_request()[0] == 200
    start_seconds = daemon.cpu_seconds
    time_call(send_request, REPEAT_COUNT)
    return (daemon.cpu_seconds - start_seconds) / REPEAT_COUNT


def time_curves(start_server, get_last_steps, row_count):
    """Return the seconds from a cold start to one complete curve, and to fetch all when warm."""
    start_time = time.perf_counter()
    with start_server():
        wait_until(lambda: row_count in get_last_steps(), timeout=300)
        cold_seconds = time.perf_counter() - start_time
        wait_until(lambda: get_last_steps() == [row_count] * RUN_COUNT, timeout=300)
        return cold_seconds, time_call(get_last_steps, WARM_REPEAT_COUNT)


def time_prometheus(context, root, row_count):
    """Prometheus is already running, as it is where it monitors anything else."""
    port = get_free_port()
    labels = f'source="history", axis="step", key="loss", max_points="{MAX_POINTS}"'
    command = context.current.build_command()
    start_daemon = partial(
        DaemonProcess, root.parent, "serve", root, command=command, port=port, ready=False
    )
    with PrometheusServer(root.parent, SimpleNamespace(port=port)) as prometheus:

        def get_last_steps():
            curves = prometheus.query_series(f"trainer_history{{{labels}}}[100y]")
            return [curve["values"][-1][0] for curve in curves]

        return time_curves(start_daemon, get_last_steps, row_count)


def time_tensorboard(root, row_count):
    port = get_free_port()
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={root}", f"--port={port}"]
    command += ["--host=127.0.0.1", f"--samples_per_plugin=scalars={MAX_POINTS}"]
    url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?tag=train/loss"

    def get_last_steps():
        last_steps = []
        for index in range(RUN_COUNT):
            with suppress(OSError, IndexError, ValueError):  # The server or the run is not ready.
                last_steps.append(json.loads(http_get(f"{url}&run=run{index}/runs/log")[1])[-1][1])
        return last_steps

    return time_curves(partial(ChildProcess, root.parent, command), get_last_steps, row_count)


def benchmark_remote_read(context):
    root, row_count = context.directory / "curves/runs", context.scale_count(100_000)
    state_root = context.directory / "state-curves/runs"
    write_runs(root, state_root, row_count)
    size = f"{RUN_COUNT} x {row_count:,} rows"
    with context.current.serve(root) as daemon:
        daemon.wait_until_idle()
        for description, labels, target_ratio in [
            ("by step", {"axis": "step"}, 1),
            ("by step, smoothed", {"axis": "step", "smoothing": "0.9"}, None),
            ("by time", {"axis": "time"}, None),
        ]:
            yield Comparison(
                f"CPU of a remote read {description}, {size}",
                measure_cpu_seconds(daemon, **labels),
                MAX_CPU_SECONDS,
                baseline_name="Limit",
                target_ratio=target_ratio,
            )
    if find_spec("tensorboard") and shutil.which("prometheus"):
        durations = measure_alternately(
            partial(time_prometheus, context, state_root, row_count),
            partial(time_prometheus, context, root, row_count),
            partial(time_tensorboard, root, row_count),
            round_count=context.scale_count(3),
        )
        (state_cold, _), (event_cold, warm), (peer_cold, peer_warm) = durations
        compare = partial(Comparison, baseline_name="TensorBoard")
        for source, cold in [("state files", state_cold), ("event files", event_cold)]:
            description = f"First curve through Prometheus, cold, {size} in {source}"
            yield compare(description, cold, peer_cold, target_ratio=2)
        yield compare(f"All curves through Prometheus, warm, {size}", warm, peer_warm)
    remove_directories(root, state_root)


BENCHMARKS = [benchmark_remote_read]
