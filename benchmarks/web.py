"""The web UI and its API."""

import shutil
import time
import urllib.request
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, format_megabytes, measure_alternately, time_call
from benchmarks.inputs import generate_runs, remove_directories
from tests.support.browser import open_browser

HISTORY_ROUTE = "/api/history?run=team0/run0&key=loss"
ROUTES = {
    "`/api/runs`": "/api/runs",
    "a full series": HISTORY_ROUTE,
    "a downsampled series": f"{HISTORY_ROUTE}&max_points=1500",
}
FIRST_CHART_SCRIPT = """
window.firstChartTime = new Promise((resolve) => {
  const pollChart = () => document.querySelector(".plot .line")
    ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(pollChart);
  pollChart();
})
"""


def iter_roots(context):
    """Yield a small root, one with many runs and one with a long run, each with a description."""
    sizes = [(5, 200), (context.scale_count(5000), 200), (1, context.scale_count(1_000_000))]
    for run_count, row_count in sizes:
        root = generate_runs(context.directory / "web", run_count, row_count)
        yield root, f"{run_count:,} x {row_count:,} rows"
        remove_directories(root)


def measure_routes(tree, root):
    with tree.serve(root) as daemon:
        daemon.wait_until_idle()
        return [time_call(partial(daemon.fetch_body, route), 5) for route in ROUTES.values()]


def benchmark_routes(context):
    for root, size in iter_roots(context):
        results = context.measure_versions(partial(measure_routes, root=root))
        for route_name, *durations in zip(ROUTES, *results, strict=True):
            yield Comparison(f"{size}: {route_name}", *durations)


def measure_first_chart(browser, daemon):
    """Return the time from requesting a run's page, with an empty cache, to its first chart."""
    page = browser.new_page()
    page.add_init_script(FIRST_CHART_SCRIPT)
    page.goto(f"{daemon.url}/?run=team0/run0", wait_until="commit")
    milliseconds = page.evaluate("() => window.firstChartTime")
    page.close()
    return milliseconds / 1000


def benchmark_first_chart(context):
    for root, size in iter_roots(context):
        with (
            context.current.serve(root) as daemon,
            context.release.serve(root) as release_daemon,
            open_browser(shutil.which("chromium")) as browser,
        ):
            durations = measure_alternately(
                partial(measure_first_chart, browser, daemon),
                partial(measure_first_chart, browser, release_daemon),
                round_count=context.scale_count(7),
            )
        yield Comparison(f"{size}: the web UI's first chart", *durations)


def read_status_bytes(pid, field):
    """Return a memory field of `/proc/PID/status`, in bytes."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def measure_large_response(tree, root):
    """Return the additional peak memory and the time for a request of four full series."""
    route = f"{HISTORY_ROUTE}&key=epoch&key=grad_norm&key=learning_rate"
    with tree.serve(root) as daemon:
        pid = daemon.process.pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak from parsing the file.
        initial_bytes, start_time = read_status_bytes(pid, "VmRSS"), time.perf_counter()
        with urllib.request.urlopen(daemon.url + route) as response:
            while response.read(1 << 20):
                pass
        return read_status_bytes(pid, "VmHWM") - initial_bytes, time.perf_counter() - start_time


def benchmark_large_response(context):
    row_count = context.scale_count(1_000_000)
    root = generate_runs(context.directory / "large-response", 1, row_count)
    results = context.measure_versions(partial(measure_large_response, root=root))
    remove_directories(root)
    memory_increases, durations = zip(*results, strict=True)
    description = f"`/api/history`, four full series of {row_count:,} rows"
    yield Comparison(f"{description}: additional memory", *memory_increases, format_megabytes)
    yield Comparison(f"{description}: time", *durations)


BENCHMARKS = [benchmark_routes, benchmark_first_chart, benchmark_large_response]
