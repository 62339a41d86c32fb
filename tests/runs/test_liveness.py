"""Run states and the stall timeout, on an injected clock."""

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.runs import (
    DAY,
    HOUR,
    MINUTE,
    STOP_REQUESTED,
    scan_incremental_and_fresh,
    scan_state,
    write_checkpoints,
)
from tests.support.scanner import ScanHarness
from watcher.sources.base import JobLocation

SUMMARY_ROW = {"step": 30, "train_loss": 1.0, "train_runtime": 9.0}


class HeartbeatJob:
    """Writes version 2 of the callback's log, and scans after each event."""

    def __init__(self, root, scanner):
        self._path = root / CALLBACK_LOG
        self._scanner = scanner
        self._attempt_count = 0
        self.begin_attempt()

    def begin_attempt(self):
        self._attempt_count += 1
        fields = {"version": 2, "heartbeat": 20, "host": "n1", "pid": 7}
        return self.write_event(make_begin_line(0) | fields)

    def write_event(self, event, mtime_lag=0):
        """Append `event`, with an mtime `mtime_lag` seconds behind, and return the run's timing."""
        now = self._scanner.now
        line = {"step": 0, **event, "attempt": str(self._attempt_count), "time": now}
        append_lines(self._path, [line], mtime=now - mtime_lag)
        return self._scanner.scan_run().timing


def test_idle_run_stalls_expires_and_recovers(root, scanner):
    scanner.now -= 2 * DAY
    write_checkpoints(root, scanner.now, 10 * MINUTE)
    assert scanner.scan_run().timing.stall_timeout == pytest.approx(30 * MINUTE)

    assert scan_state(scanner, 29 * MINUTE) == "running"
    assert scan_state(scanner, 2 * MINUTE) == "stalled"
    assert scan_state(scanner, DAY) == "abandoned"
    assert not scanner.scan_run().timing.is_recent

    write_checkpoint(root, make_healthy_rows(50), mtime=scanner.now)
    assert scan_state(scanner) == "running"


def test_stall_timeout_scales_with_checkpoint_interval(root, scanner):
    write_checkpoints(root, scanner.now, 8 * HOUR)

    assert scan_state(scanner, 23 * HOUR) == "running"
    assert scan_state(scanner, 2 * HOUR) == "stalled"


@pytest.mark.parametrize(
    ("interval_seconds", "checkpoint_count", "expected_timeout"),
    [(5, 4, 15 * MINUTE), (5, 1, 12 * HOUR), (0.001, 4, 12 * HOUR)],
    ids=["fast", "unknown_rate", "copied"],
)
def test_stall_timeout_minimum_and_default(
    root, scanner, interval_seconds, checkpoint_count, expected_timeout
):
    write_checkpoints(root, scanner.now, interval_seconds, checkpoint_count)

    assert scanner.scan_run().timing.stall_timeout == expected_timeout


def test_live_log_timeout_includes_evaluation_time(root, scanner):
    write_checkpoints(root, scanner.now, 8 * HOUR, count=2)
    lines = make_callback_lines(make_healthy_rows(30), seconds_per_step=1)
    append_lines(root / CALLBACK_LOG, [make_begin_line(0), *lines], mtime=scanner.now)
    assert scanner.scan_run().timing.stall_timeout == 15 * MINUTE

    evaluation_lines = make_callback_lines([{"step": 300, "eval_runtime": HOUR}], time=300)
    append_lines(root / CALLBACK_LOG, evaluation_lines, mtime=scanner.now)

    assert scanner.scan_run().timing.stall_timeout == 3 * (HOUR + 10)


def test_evaluation_time_survives_key_limit(root, scanner):
    class_scores = {f"eval_f1_{index}": 0.5 for index in range(1200)}
    for row_count in (10, 20):
        evaluation_row = {"step": 10 * row_count, **class_scores, "eval_runtime": HOUR}
        rows = [*make_healthy_rows(row_count), evaluation_row]
        write_checkpoint(root, rows, mtime=scanner.now - 600 + 30 * row_count)

    assert scanner.scan_run().timing.stall_timeout == pytest.approx(3 * (HOUR + 300))


def test_stall_timeout_starts_at_job_start(root, scanner):
    write_checkpoints(root, scanner.now - 2 * HOUR, 10 * MINUTE)
    job_scanner = ScanHarness(root, job_start_time=scanner.now)

    assert scan_state(scanner) == "stalled"
    assert scan_state(job_scanner) == "running"
    assert scan_state(job_scanner, 31 * MINUTE) == "stalled"


# Without `stateful_callbacks`, the state is from a version that may skip the last checkpoint.
@pytest.mark.parametrize(
    ("metadata", "initial_state", "state_after_timeout"),
    [
        ({"max_steps": 400}, "finished", "finished"),
        ({"stateful_callbacks": STOP_REQUESTED}, "stopped", "stopped"),
        ({"max_steps": 450, "save_steps": 100}, "running", "stalled"),
        ({"max_steps": 450, "save_steps": 100, "stateful_callbacks": None}, "running", "finished"),
        ({"max_steps": 450, "stateful_callbacks": None}, "running", "finished"),
        ({"max_steps": 600, "save_steps": 500, "stateful_callbacks": None}, "running", "stalled"),
        ({"max_steps": 550, "stateful_callbacks": None}, "running", "stalled"),
    ],
)
def test_state_after_last_checkpoint(root, scanner, metadata, initial_state, state_after_timeout):
    write_checkpoints(root, scanner.now, MINUTE, **metadata)

    assert scan_state(scanner) == initial_state
    assert scan_state(scanner, HOUR) == state_after_timeout


@pytest.mark.parametrize(
    ("rows", "expected_state"),
    [
        ([*make_healthy_rows(3), SUMMARY_ROW, {"step": 30, "eval_loss": 1}], "stopped"),
        (make_rows([3, 2, 1], train_loss=1.0), "running"),
        ([*make_healthy_rows(3), SUMMARY_ROW, *make_healthy_rows(5)[3:]], "running"),
    ],
    ids=["summary", "train_loss_in_every_row", "rows_after_summary"],
)
def test_only_final_summary_stops_run(root, scanner, rows, expected_state):
    write_file(root / STATE_FILE, make_state_json(rows))

    assert scan_state(scanner) == expected_state


def test_daemon_restart_preserves_timing(root, scanner):
    write_checkpoints(root, scanner.now, 10 * MINUTE)

    for advance_seconds in (0, 20 * MINUTE, 20 * MINUTE, DAY):
        incremental_run, fresh_run = scan_incremental_and_fresh(scanner, root, advance_seconds)
        assert incremental_run.timing == fresh_run.timing


def test_later_trial_marks_idle_trial_stopped(root, scanner):
    def scan_states(advance_seconds=0):
        return {run.name: run.timing.state for run in scanner.scan(advance_seconds).runs}

    write_checkpoints(root / "run-0", scanner.now - HOUR, MINUTE, is_hyper_param_search=True)
    assert scan_states() == {"run-0": "stalled"}

    write_checkpoints(root / "run-1", scanner.now, MINUTE, is_hyper_param_search=True)
    assert scan_states(2 * MINUTE) == {"run-0": "stopped", "run-1": "running"}
    assert scan_states(HOUR) == {"run-0": "stopped", "run-1": "stalled"}


@pytest.mark.parametrize(("max_steps", "expected_state"), [(104, "finished"), (105, "stalled")])
def test_megatron_may_skip_last_row(root, scanner, max_steps, expected_state):
    lines = [
        {"loss": 1 / step, "iteration": f"{step}/{max_steps}", "elapsed_time": f"{step}s"}
        for step in range(5, 101, 5)
    ]
    append_lines(root / SWIFT_LOG, lines, mtime=scanner.now)

    assert scan_state(scanner) == "running"
    assert scan_state(scanner, HOUR) == expected_state


def test_negative_max_steps_is_unknown(root, scanner):
    write_checkpoint(root, make_healthy_rows(10), mtime=scanner.now - 13 * HOUR, max_steps=-1)

    run = scanner.scan_run()

    assert run.timing.state == "stalled"
    assert run.metadata.max_steps is None


def test_missing_heartbeat_fails_run_until_restart(root, scanner):
    job = HeartbeatJob(root, scanner)
    assert scan_state(scanner, 85) == "running"
    assert scan_state(scanner, 10) == "failed"

    run = scanner.scan_run(advance_seconds=2 * DAY)
    assert run.timing.state == "failed"
    assert "heartbeat" in run.timing.failure_message
    assert not run.timing.is_recent
    assert run.attempt.job_location == JobLocation("n1", 7, None)

    timing = job.begin_attempt()
    assert timing.state == "running"
    assert timing.failure_message is None


def test_idle_heartbeat_is_stalled_and_alive(root, scanner):
    job = HeartbeatJob(root, scanner)
    assert job.write_event({"event": "alive", "idle": 14 * MINUTE}).state == "running"

    timing = job.write_event({"event": "alive", "idle": 16 * MINUTE})
    assert timing.state == "stalled"
    assert timing.is_alive

    assert job.write_event({"event": "log", "row": make_healthy_rows(1)[0]}).state == "running"


def test_heartbeat_time_overrides_lagging_mtime(root, scanner):
    HeartbeatJob(root, scanner).write_event({"event": "alive"}, mtime_lag=20 * MINUTE)

    assert scan_state(ScanHarness(root, now=scanner.now + 30)) == "running"


@pytest.mark.parametrize(
    ("outcome", "expected_message"), [("failed", "OSError: full\\x1b"), ("stopped", None)]
)
def test_first_end_event_sets_outcome(root, scanner, outcome, expected_message):
    job = HeartbeatJob(root, scanner)
    job.write_event({"event": "end", "outcome": outcome, "failure": "OSError: full\x1b"})

    timing = job.write_event({"event": "end", "outcome": "failed", "failure": "exit status 1"})

    assert timing.state == outcome
    assert timing.failure_message == expected_message
