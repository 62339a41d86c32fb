"""Run one measurement on the current source tree and on the last release, alternately.

A benchmark is a generator function that takes a `BenchmarkContext` and yields `Comparison`s.
"""

import compileall
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.daemon import REPOSITORY_ROOT, DaemonProcess
from tests.support.release import build_command, extract_release

RELEASE_VERSION = "0.2.0"


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_megabytes(byte_count):
    return f"{byte_count / 1e6:,.0f} MB"


def format_kilobytes(byte_count):
    return f"{byte_count / 1e3:,.0f} KB"


def format_core_fraction(fraction):
    return f"{fraction:.1%} of a core"


def format_count(count):
    return f"{count:,.1f}"


class Comparison(NamedTuple):
    """One row of the results. For every value, lower is better."""

    description: str
    value: float
    baseline_value: float
    format_value: Callable[[float], str] = format_duration
    baseline_name: str = RELEASE_VERSION
    target_ratio: float | None = None  # The minimum of `baseline_value / value`.

    @property
    def misses_target(self):
        return bool(self.target_ratio) and self.baseline_value < self.target_ratio * self.value

    def format_cells(self):
        baseline = f"{self.baseline_name}: {self.format_value(self.baseline_value)}"
        return [self.description, self.format_value(self.value), baseline, self._format_ratio()]

    def _format_ratio(self):
        if min(self.value, self.baseline_value) <= 0:
            return "-"
        ratio = self.baseline_value / self.value
        text = f"{ratio:.2f}x less" if ratio > 1 else f"{1 / ratio:.2f}x as much"
        if self.target_ratio is None:
            return text
        return f"{text} (target {self.target_ratio}x: {'MISSED' if self.misses_target else 'met'})"


class SourceTree(NamedTuple):
    """One version of trainer-watcher, which runs from its source directory."""

    path: Path
    is_release: bool

    def build_command(self, prelude=""):
        return build_command(self.path, prelude)

    def time_command(self, *arguments):
        """Return the wall time of one `trainer-watcher` command, in seconds."""
        return time_process(*self.build_command(), *arguments)

    def run_script(self, script, *arguments, imports, release_imports):
        """Run `script` on this version's modules, and return the JSON value that it prints.

        `imports` and `release_imports` bind the names that `script` uses in the two versions.
        """
        prelude = release_imports if self.is_release else imports
        return run_script(prelude + script, *arguments, cwd=self.path)

    def serve(self, root, *options, prelude="", ready=True):
        return MeasuredDaemon(root, *options, command=self.build_command(prelude), ready=ready)


class BenchmarkContext:
    """A scratch `directory` and the two source trees. `scale` multiplies sizes and durations."""

    def __init__(self, directory, scale=1.0):
        self.directory = directory
        self.scale = scale
        self.current = SourceTree(REPOSITORY_ROOT, is_release=False)
        self.release = SourceTree(extract_release(directory / "release", RELEASE_VERSION), True)
        compileall.compile_dir(REPOSITORY_ROOT / "watcher", quiet=1)  # As an installation does.

    def scale_count(self, count, minimum=1):
        return max(round(count * self.scale), minimum)

    def measure_versions(self, measure, round_count=3):
        """Return the median of `measure(tree)` for the current tree and for the release."""
        measurements = (partial(measure, self.current), partial(measure, self.release))
        return measure_alternately(*measurements, round_count=self.scale_count(round_count))

    def compare_command(self, description, *arguments, round_count=3):
        """Compare the wall time of `trainer-watcher ARGUMENTS` with the release's."""
        durations = self.measure_versions(lambda tree: tree.time_command(*arguments), round_count)
        return Comparison(description, *durations)


class MeasuredDaemon(DaemonProcess):
    """`trainer-watcher serve`, with access to its CPU time and memory."""

    def __init__(self, root, *options, command, ready=True):
        super().__init__(root.parent, "serve", root, *options, ready=ready, command=command)
        self._connection = http.client.HTTPConnection("127.0.0.1", int(self.port))

    @property
    def cpu_seconds(self):
        """The CPU time of all threads, with nanosecond resolution."""
        clock_id = ~self.process.pid << 3 | 2  # Linux's ID for the CPU clock of another process.
        return time.clock_gettime(clock_id)

    @property
    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def fetch_body(self, route="/metrics"):
        """Return the response body, reusing one connection as Prometheus does."""
        self._connection.request("GET", route)
        return self._connection.getresponse().read()

    def wait_until_idle(self):
        previous_cpu_seconds = -1
        while (cpu_seconds := self.cpu_seconds) - previous_cpu_seconds > 0.01:
            previous_cpu_seconds = cpu_seconds
            time.sleep(0.5)


def time_call(function, repeat_count=1):
    """Return the median wall time of `function()`, in seconds."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def time_process(*command):
    """Return the wall time of `command`, which may exit with 1 as `check` does for a finding."""
    start_time = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    duration = time.perf_counter() - start_time
    assert result.returncode in (0, 1), result.stderr
    assert b"Traceback" not in result.stderr, result.stderr
    return duration


def run_script(script, *arguments, cwd=None):
    """Run `script` in a new Python process, and return the JSON value on its last output line."""
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], cwd=cwd)
    return json.loads(output.splitlines()[-1])


def measure_alternately(*measurements, round_count=3):
    """Return the median result of each of `measurements`, which gives a number or a sequence.

    They run alternately, so that other load on the machine affects all of them equally.
    """
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [_compute_median(samples) for samples in zip(*rounds, strict=True)]


def _compute_median(samples):
    if isinstance(samples[0], tuple | list):
        return [statistics.median(column) for column in zip(*samples, strict=True)]
    return statistics.median(samples)
