"""Run states during operations without callbacks, and after `train()` has returned."""

import pytest

from tests.support.callback_log import AttemptWriter
from tests.support.runs import HOUR, MINUTE
from watcher.history import History, StateMetadata
from watcher.runs.liveness import Liveness, compute_stall_timeout
from watcher.sources.base import AttemptOutcome, JobMetadata
from watcher.thresholds import Thresholds

FAILED, FINISHED = AttemptOutcome.FAILED, AttemptOutcome.FINISHED


def get_state(global_step=100, age_seconds=0, has_summary=True, **job_fields):
    """Return the state of a job of 100 steps that has saved on a stop request at `global_step`."""
    job = JobMetadata(heartbeat_interval=10, **job_fields)
    liveness = Liveness(
        metadata=StateMetadata(global_step, max_steps=100, has_ended=True),
        has_summary=has_summary,
        job_metadata=job,
        step_rate=None,
        logging_interval=1,
        stall_timeout=compute_stall_timeout(History(), None, job, Thresholds()),
        last_write_time=0,
        thresholds=Thresholds(),
        job_start_time=0,
    )
    return liveness.compute_timing(age_seconds).state


@pytest.mark.parametrize(
    ("fields", "expected_state"),
    [
        ({"idle_seconds": 50 * MINUTE}, "running"),
        ({"idle_seconds": 70 * MINUTE}, "stalled"),
        ({"age_seconds": 5 * MINUTE}, "failed"),
        ({"outcome": FAILED, "failure_message": "killed by SIGKILL"}, "failed"),
        ({"outcome": FINISHED}, "finished"),
        ({"global_step": 50, "outcome": FAILED, "failure_message": "OSError: full"}, "failed"),
        ({"global_step": 50, "outcome": FAILED, "failure_message": "killed by SIGKILL"}, "stopped"),
        ({"global_step": 50, "age_seconds": 5 * MINUTE}, "stopped"),
    ],
    ids=["saving", "hung", "node_lost", "killed", "exited", "crashed", "preempted", "reclaimed"],
)
def test_state_after_training(fields, expected_state):
    assert get_state(has_training_ended=True, **fields) == expected_state


@pytest.mark.parametrize(
    ("idle_seconds", "expected_state"), [(0, "finished"), (70 * MINUTE, "stalled")]
)
def test_state_during_interpreter_shutdown(idle_seconds, expected_state):
    fields = {"has_training_ended": True, "outcome": FINISHED, "is_outcome_provisional": True}
    assert get_state(idle_seconds=idle_seconds, **fields) == expected_state


@pytest.mark.parametrize(("inode_offset", "expected_state"), [(0, "failed"), (1, "finished")])
def test_copy_after_training_needs_no_heartbeat(root, scanner, inode_offset, expected_state):
    writer = AttemptWriter(root, scanner, max_steps=20).write_rows([{"step": 20, "loss": 1.0}])
    inode = writer.path.stat().st_ino + inode_offset
    writer.write_event("train_end", outcome="finished", inode=inode)
    scanner.now += HOUR
    assert scanner.scan_run().timing.state == expected_state


@pytest.mark.parametrize(
    ("fields", "expected_state"),
    [
        ({}, "running"),
        ({"idle_seconds": 20 * MINUTE}, "stalled"),
        ({"age_seconds": 5 * MINUTE}, "failed"),
        ({"outcome": FAILED}, "failed"),
    ],
    ids=["evaluating", "hung", "node_lost", "crashed"],
)
def test_state_between_last_step_and_summary(fields, expected_state):
    assert get_state(has_summary=False, **fields) == expected_state


@pytest.mark.parametrize(
    ("longest_seconds", "thresholds", "expected_timeout"),
    [
        (None, Thresholds(), HOUR),
        (None, Thresholds(silent_work_seconds=2 * HOUR), 2 * HOUR),
        (5, Thresholds(), 15 * MINUTE),
        (50 * MINUTE, Thresholds(), 150 * MINUTE),
    ],
    ids=["first_save", "configured", "fast_saves", "slow_saves"],
)
def test_silent_work_timeout(longest_seconds, thresholds, expected_timeout):
    job = JobMetadata(
        heartbeat_interval=10, is_in_silent_work=True, longest_silent_seconds=longest_seconds
    )

    assert compute_stall_timeout(History(), None, job, thresholds) == expected_timeout
