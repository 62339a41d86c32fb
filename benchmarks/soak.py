"""Run a daemon under load and injected faults, then check its results.

Writers truncate, rotate, resume, diverge, crash, copy, rename and delete runs, some of which have
event files or the callback's log. Fast and slow clients scrape the daemon, which has `--keep-good`.
It is killed at random in the first half. The second half shows whether its resource usage grows.
"""

import argparse
import hashlib
import random
import re
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.soak_writer import RunWriter
from benchmarks.tables import print_table
from tests.support.daemon import DaemonProcess, http_get, wait_until
from tests.support.servers import WebhookServer, get_free_port

# Runs the daemon, and logs every attempt to modify anything under the watched path.
AUDITED_DAEMON_SCRIPT = """
import os, sys
root = sys.argv[2]
WRITE_EVENTS = {
    "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime", "os.chmod", "os.truncate"
}

def log_writes(event, arguments):
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if (opens_for_writing or event in WRITE_EVENTS) and root in str(arguments):
        print("WRITE_UNDER_ROOT", event, arguments, file=sys.stderr)

sys.addaudithook(log_writes)
from watcher.cli import main
main()
"""
FAILED_SCRAPES = "Failed scrapes of a live daemon"


class ResourceUsage(NamedTuple):
    resident_megabytes: int
    thread_count: int
    descriptor_count: int

    def has_grown_since(self, earlier):
        return (
            self.resident_megabytes > 1.1 * earlier.resident_megabytes
            or self.thread_count > earlier.thread_count + 8
            or self.descriptor_count > earlier.descriptor_count + 8
        )


class SoakTest:
    """A daemon, its clients and `writer_count` writers, all in `directory`."""

    def __init__(self, directory, webhook, writer_count):
        self.counters = Counter()
        self.incident_jobs = []  # The name of each job that was made to diverge or crash.
        self._directory = directory
        self._root = directory / "runs"
        self._retention_directory = directory / "retained"
        self._webhook = webhook
        self._port = get_free_port()
        self._stop_event = threading.Event()
        self._lock = threading.Lock()
        self._killed_daemon_logs = []
        self._root.mkdir()
        self._writers = [RunWriter(self._root, index, self) for index in range(writer_count)]
        self._daemon = self._start_daemon()

    def increment_counter(self, name):
        with self._lock:
            self.counters[name] += 1

    def count_notifications(self):
        """Return how often each job was notified as broken or failed, singly or in a batch."""
        texts = (
            body["title"] + body["message"]
            for body in self._webhook.bodies
            if re.search("broken|failed", body["title"])
        )
        return Counter(job for text in texts for job in set(re.findall(r"job\d+-\d+", text)))

    def run_workload(self, duration_seconds):
        """Return the daemon's resource usage early and late in the second half."""
        threads = [self._start_loop(writer.perform_action, 4) for writer in self._writers]
        threads += [self._start_loop(self._scrape_metrics, 0.5) for _ in range(3)]
        threads += [self._start_loop(self._send_slow_request, 0.1) for _ in range(10)]
        try:
            midpoint_time = time.monotonic() + duration_seconds / 2
            while time.monotonic() < midpoint_time:
                time.sleep(random.uniform(2, 20))
                self._kill_and_restart_daemon()
            time.sleep(duration_seconds / 6)
            early_usage = self._measure_usage()
            time.sleep(duration_seconds / 3)
            return early_usage, self._measure_usage()
        finally:
            self._stop_event.set()
            for thread in threads:
                thread.join()

    def count_failures(self):
        """Return the number of failures of each kind, and print the affected runs."""
        initial_hash = hash_directory_tree(self._root)
        with suppress(AssertionError):
            wait_until(self._is_daemon_up_to_date, timeout=20)
        wrong_gauges, unresumable_runs = (
            self._find_mismatched_gauges(),
            self._find_unresumable_runs(),
        )
        expected, notified = Counter(self.incident_jobs), self.count_notifications()
        mismatched_jobs = (expected - notified) + (notified - expected)
        for mismatch in [*wrong_gauges, *unresumable_runs, *mismatched_jobs]:
            print("Mismatch:", mismatch, file=sys.stderr)
        retained_counts = [
            writer.count_own_copies(self._retention_directory) for writer in self._writers
        ]
        self.stop_daemon()
        log = "".join([*self._killed_daemon_logs, self._daemon.log])
        is_root_modified = hash_directory_tree(self._root) != initial_hash
        return {
            "Gauges that differ from the last row": len(wrong_gauges),
            "Diverged runs without a valid checkpoint to resume from": len(unresumable_runs),
            "Runs with over two copies from their current history": sum(
                count > 2 for count in retained_counts
            ),
            FAILED_SCRAPES: self.counters.pop(FAILED_SCRAPES, 0),
            "Incidents without a notification": len(expected.keys() - notified.keys()),
            "Notifications without an incident": len(notified.keys() - expected.keys()),
            "Tracebacks in the log": log.count("Traceback"),
            "Writes under the watched path": log.count("WRITE_UNDER_ROOT") + is_root_modified,
        }

    def stop_daemon(self):
        if self._daemon:
            self._daemon.stop()

    def _start_daemon(self):
        options = ["--poll-interval", "2", "--notify", f"json://{self._webhook.address}"]
        options += ["--keep-good", self._retention_directory]
        command = [sys.executable, "-c", AUDITED_DAEMON_SCRIPT]
        arguments = ["serve", self._root, *options]
        return DaemonProcess(
            self._directory, *arguments, command=command, port=self._port, ready=False
        )

    def _kill_and_restart_daemon(self):
        daemon, self._daemon = self._daemon, None
        daemon.process.kill()
        daemon.process.wait()
        self._killed_daemon_logs.append(daemon.log)
        self.increment_counter("Kills")
        self._daemon = self._start_daemon()

    def _start_loop(self, action, mean_interval_seconds):
        def run_loop():
            while not self._stop_event.wait(random.uniform(0, 2 * mean_interval_seconds)):
                action()

        thread = threading.Thread(target=run_loop)
        thread.start()
        return thread

    def _scrape_metrics(self):
        if daemon := self._daemon:
            try:
                status, _, _ = http_get(f"{daemon.url}/metrics")
            except Exception:
                status = None
            if daemon is self._daemon:  # Otherwise it was killed during the request.
                self.increment_counter("Scrapes" if status == 200 else FAILED_SCRAPES)

    def _send_slow_request(self):
        """Send a partial request, or a complete one whose response is never read."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as client:
            client.sendall(random.choice([b"GET /metr", b"GET /metrics HTTP/1.0\r\n\r\n"]))
            self._stop_event.wait(5)

    def _measure_usage(self):
        process = psutil.Process(self._daemon.process.pid)
        resident_megabytes = round(process.memory_info().rss / 1e6)
        return ResourceUsage(resident_megabytes, process.num_threads(), process.num_fds())

    def _is_daemon_up_to_date(self):
        are_all_notified = set(self.incident_jobs) <= self.count_notifications().keys()
        return are_all_notified and not self._find_mismatched_gauges()

    def _find_mismatched_gauges(self):
        """Return the symmetric difference between a scrape and the last row of each writer."""
        expected = set()
        for writer in self._writers:
            if not writer.rows:
                continue
            values = dict(writer.rows[-1])
            values |= {"global_step": values.pop("step"), "diverged": writer.has_diverged}
            expected |= {
                (writer.run_name, f"trainer_{key}", format_float32(value))
                for key, value in values.items()
            }
        metric_names = {metric_name for _, metric_name, _ in expected}
        actual = {
            (sample.labels["run"], sample.name, format_float32(sample.value))
            for sample in self._daemon.get_metrics().samples
            if sample.name in metric_names and not sample.labels["run"].startswith("copies/")
        }
        return expected ^ actual

    def _find_unresumable_runs(self):
        """Return the diverged runs whose last good checkpoint is absent or invalid."""
        runs = self._daemon.get_json("/api/runs")["runs"]
        checkpoint_paths = {run["run"]: run["last_good_checkpoint"] for run in runs}
        return [
            writer.run_name
            for writer in self._writers
            if writer.has_diverged
            and not writer.can_resume_from(checkpoint_paths.get(writer.run_name))
        ]


def format_float32(value):
    """Return `value` with the precision of an event file, as text in which NaN equals NaN."""
    return repr(np.float32(value))


def hash_directory_tree(root):
    entries = [
        (str(path), path.stat().st_mtime_ns, path.stat().st_size)
        for path in sorted(root.rglob("*"))
    ]
    return hashlib.sha256(repr(entries).encode()).digest()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=5, help="default: %(default)s")
    parser.add_argument("--writer-count", type=int, default=200, help="default: %(default)s")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as directory, WebhookServer() as webhook:
        soak_test = SoakTest(Path(directory), webhook, arguments.writer_count)
        try:
            early_usage, late_usage = soak_test.run_workload(60 * arguments.minutes)
            failure_counts = soak_test.count_failures()
        finally:
            soak_test.stop_daemon()
    notification_counts = soak_test.count_notifications()
    duplicate_count = notification_counts.total() - len(notification_counts)
    usages = zip(["Resident MB", "Threads", "Descriptors"], early_usage, late_usage, strict=True)
    rows = [
        *sorted(soak_test.counters.items()),
        ("Incidents", len(soak_test.incident_jobs)),
        *failure_counts.items(),
        ("Duplicate notifications", duplicate_count),
        *((f"{name}, early and late", f"{early}, {late}") for name, early, late in usages),
    ]
    print_table([f"{arguments.writer_count} writers for {arguments.minutes:g} minutes", ""], rows)
    # A daemon can be killed between sending a notification and recording it.
    has_excess_duplicates = duplicate_count > soak_test.counters["Kills"]
    has_leak = late_usage.has_grown_since(early_usage)
    return any(failure_counts.values()) or has_excess_duplicates or has_leak


if __name__ == "__main__":
    sys.exit(main())
