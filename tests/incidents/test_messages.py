"""The text of run states and checkpoints."""

import pytest

from tests.support.files import make_healthy_rows
from tests.support.notifications import DAY, HOUR
from watcher.checkpoints.models import CheckpointInfo
from watcher.incidents.incident import get_run_incidents
from watcher.incidents.messages import (
    format_checkpoint_label,
    format_duration,
    format_resume_lines,
    format_state_cause,
    select_resume_checkpoint,
)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(-5, "0 s"), (119, "119 s"), (120, "2 min"), (2 * HOUR, "2 h"), (1000 * DAY, "1,000 d")],
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "checkpoint-5"),
        ({"is_resumable": False}, "checkpoint-5 (weights only)"),
        ({"is_retained": True}, "/a/checkpoint-5"),
    ],
)
def test_format_checkpoint_label(fields, expected):
    assert format_checkpoint_label(CheckpointInfo("/a/checkpoint-5", 5, **fields)) == expected


def test_resumable_checkpoint_has_no_caveat():
    checkpoint = CheckpointInfo("/a/checkpoint-5", 5, is_resumable=True)

    assert format_resume_lines(checkpoint) == ["Resume from /a/checkpoint-5"]


@pytest.mark.parametrize(
    ("is_resumable", "expected"), [(False, "weights only"), (None, "not known")]
)
def test_resume_lines_include_caveat(is_resumable, expected):
    _, caveat = format_resume_lines(CheckpointInfo("/a/checkpoint-5", 5, is_resumable=is_resumable))

    assert expected in caveat


def test_running_job_has_no_state_cause(write_run, scanner):
    write_run(make_healthy_rows(20))

    assert format_state_cause(scanner.scan_run()) is None


def test_failure_cause_names_job_location(log_event, scanner):
    log_event("end", outcome="failed", failure="OSError")

    expected = "The job failed at step 200 of 900 (host gpu-07, pid 41, Slurm job 9_3): OSError"
    assert format_state_cause(scanner.scan_run()) == expected


def test_stall_incident_uses_state_cause(write_run, scanner):
    write_run(make_healthy_rows(20))

    run = scanner.scan_run(13 * HOUR)

    (incident,) = get_run_incidents(run)
    assert incident.message == format_state_cause(run)
    assert incident.message.endswith("at step 200 of 100,000. The job has exited or hung.")


def test_resume_is_offered_only_after_interruption(write_run, scanner):
    write_run(make_healthy_rows(20))

    assert select_resume_checkpoint(scanner.scan_run()) is None
    assert select_resume_checkpoint(scanner.scan_run(13 * HOUR)).step == 200
