"""Helpers for the tests of `watcher.runs`."""

from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scanner import ScanHarness

MINUTE, HOUR, DAY = 60, 3600, 86400
# The `stateful_callbacks` of a state file that was saved after a stop request.
STOP_REQUESTED = {"TrainerControl": {"args": {"should_training_stop": True}}}


def write_checkpoints(output_directory, last_mtime, interval_seconds, count=4, **metadata):
    """Write `count` checkpoints of a healthy run, 100 steps and `interval_seconds` apart."""
    for number in range(1, count + 1):
        mtime = last_mtime - interval_seconds * (count - number)
        write_checkpoint(output_directory, make_healthy_rows(10 * number), mtime, **metadata)


def scan_state(scanner, advance_seconds=0):
    """Advance the clock of `scanner`, and return the state of its only run."""
    return scanner.scan_run(advance_seconds).timing.state


def scan_incremental_and_fresh(scanner, root, advance_seconds=0):
    """Return the only run under `root` as `scanner` sees it, and as a new scanner does."""
    return scanner.scan_run(advance_seconds), ScanHarness(root, now=scanner.now).scan_run()


def get_error_reasons(snapshot):
    return [error.reason for error in snapshot.errors]
