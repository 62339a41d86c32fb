"""The heartbeat timeout of a directory that is synchronized periodically."""

import pytest

from tests.support.callback_log import AttemptWriter
from tests.support.runs import DAY, MINUTE, scan_state


@pytest.fixture
def writer(root, scanner):
    scanner.now -= DAY
    return AttemptWriter(root, scanner)


def deliver_heartbeats(writer, scanner, seconds):
    """Write the heartbeats of `seconds`, and scan only after the last."""
    for _ in range(seconds // 10):
        scanner.now += 9
        writer.write_event("alive")
    scanner.scan()


def test_delivery_interval_is_learned(scanner, writer):
    for _ in range(2):
        deliver_heartbeats(writer, scanner, 3 * MINUTE)

    assert scan_state(scanner, 8 * MINUTE) == "running"
    assert scan_state(scanner, 2 * MINUTE) == "failed"


def test_prompt_deliveries_restore_timeout(scanner, writer):
    for seconds in [3 * MINUTE] * 2 + [10] * 8:
        deliver_heartbeats(writer, scanner, seconds)

    assert scan_state(scanner, 95) == "failed"


def test_first_copy_of_live_log_has_longer_timeout(scanner, writer):
    scanner.now = writer.path.stat().st_ctime - 3  # The line is 2 s older than the new ctime.
    writer.write_event("alive")

    assert scan_state(scanner, 14 * MINUTE) == "running"
    assert scan_state(scanner, 2 * MINUTE) == "failed"


def test_late_copy_of_dead_job_is_failed(scanner, writer):
    scanner.now += DAY - 5 * MINUTE
    writer.write_event("alive")

    assert scan_state(scanner, 5 * MINUTE) == "failed"
