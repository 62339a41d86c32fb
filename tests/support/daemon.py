"""Start real processes, and query them over loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import pytest

lazy from tests.support.scanner import MetricSamples

REPOSITORY_ROOT = Path(__file__).parents[2]
EXECUTABLE_PATH = Path(sys.executable).with_name("trainer-watcher")

_POLL_INTERVAL_SECONDS = 0.05


def require_executable(name):
    """Return the path of the executable `name`, or skip the test."""
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def run_process(*arguments, **options):
    """Run a command, and return its `CompletedProcess` with text output."""
    return subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, timeout=300, **options
    )


def run_checked(*arguments, **options):
    """Run a command, assert that it exits with 0, and return its standard output."""
    result = run_process(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(predicate, timeout=60):
    """Poll `predicate`, and return its first true result. Fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate!r} returned {result!r} for {timeout} s"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result


def http_get(url, headers=None, context=None):
    """Return the status, body and headers of the response. `context` is an `ssl.SSLContext`."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        response = opener.open(urllib.request.Request(url, headers=headers or {}), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read(), response.headers


class ChildProcess:
    """A process that logs to a file in `log_directory`, and is stopped when the context exits."""

    def __init__(self, log_directory, arguments, **options):
        descriptor, self._log_path = tempfile.mkstemp(suffix=".log", dir=log_directory)
        self.process = subprocess.Popen(
            list(map(str, arguments)), stdout=descriptor, stderr=descriptor, **options
        )
        os.close(descriptor)

    @property
    def log(self):
        """The standard output and standard error so far."""
        return Path(self._log_path).read_text()

    def wait_for_log(self, pattern):
        """Return the first match of `pattern` in the log. Fails if the process exits."""

        def search_log():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(search_log)

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class DaemonProcess(ChildProcess):
    """A command that serves HTTP on loopback, with `directory` as its working directory.

    The constructor returns when the port is open and, if `ready` is true, the first scan is loaded.
    """

    def __init__(
        self, directory, *arguments, command=(EXECUTABLE_PATH,), port=0, env=None, ready=True
    ):
        environment = {**os.environ, "XDG_STATE_HOME": str(directory / "state"), **(env or {})}
        command_line = [*command, *arguments, "--listen", f"127.0.0.1:{port}"]
        super().__init__(directory, command_line, env=environment, cwd=directory)
        try:
            self.url, self.port = self.wait_for_log(r"https?://127\.0\.0\.1:(\d+)").group(0, 1)
            if ready:
                self.wait_for_log("INFO ready")
        except BaseException:
            self.stop()
            raise

    def get(self, route, headers=None, **query):
        """Send a GET request, and return the status, body and headers of the response."""
        return http_get(f"{self.url}{route}?{urlencode(query, doseq=True)}", headers)

    def get_json(self, route, **query):
        """Return the parsed body. Fails on a status other than 200, or on a bare NaN."""
        status, body, _ = self.get(route, **query)
        assert status == 200, body
        return json.loads(body, parse_constant=pytest.fail)

    def get_metrics(self):
        status, body, _ = self.get("/metrics")
        assert status == 200
        return MetricSamples(body.decode())

    def wait_for_metric(self, name, value, **labels):
        wait_until(lambda: self.get_metrics()(name, **labels) == value)
