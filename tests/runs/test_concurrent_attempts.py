"""Several attempts in one log: duplicates, folds and restarts."""

import pytest

from tests.support.callback_log import AttemptWriter
from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint
from tests.support.runs import HOUR, get_error_reasons, scan_incremental_and_fresh
from tests.support.scanner import ScanHarness

NAN_ROWS = make_nan_rows(20, 10)


def get_finding_kinds(run):
    return [finding.kind for finding in run.findings]


@pytest.mark.parametrize("outcome", ["stopped", "failed", "finished", None])
def test_ended_duplicate_does_not_hide_live_job(root, scanner, outcome):
    first = AttemptWriter(root, scanner).write_rows(NAN_ROWS[:10])
    duplicate = AttemptWriter(root, scanner, "duplicate", pid=8)
    duplicate.write_rows(make_healthy_rows(2, seed=1))
    if outcome:
        duplicate.write_event("end", outcome=outcome)
    scanner.scan()
    scanner.now += 100
    first.write_rows(NAN_ROWS[10:])

    for run in scan_incremental_and_fresh(scanner, root):
        assert run.timing.state == "running"
        assert get_finding_kinds(run) == ["nonfinite"]

    first.write_event("end", outcome="stopped")
    assert scanner.scan_run().attempt.id == "first"


def test_heartbeat_outlives_duplicate(root, scanner):
    first = AttemptWriter(root, scanner).write_rows(NAN_ROWS[:10])
    AttemptWriter(root, scanner, "duplicate", pid=8).write_event("end", outcome="stopped")
    first.write_event("alive", idle=5)

    assert scanner.scan_run().attempt.id == "first"


@pytest.mark.parametrize("has_outcome", [True, False])
def test_replacement_outlives_first_job(root, scanner, has_outcome):
    first = AttemptWriter(root, scanner).write_rows(NAN_ROWS[:10])
    second = AttemptWriter(root, scanner, "second", pid=8)
    first.write_rows(NAN_ROWS[10:])
    if has_outcome:
        first.write_event("end", outcome="failed")
    scanner.now += HOUR
    second.write_rows(make_healthy_rows(5, seed=1)).write_event("end", outcome="stopped")

    assert scanner.scan_run().attempt.id == "second"


def test_late_evaluation_is_not_concurrent_job(root, scanner):
    first = AttemptWriter(root, scanner).write_rows(make_healthy_rows(5))
    first.write_event("end", outcome="stopped")
    second = AttemptWriter(root, scanner, "second").write_rows(make_healthy_rows(5, seed=1))
    second.write_event("end", outcome="stopped")
    first.write_rows([{"step": 50, "eval_loss": 1.0}])

    snapshot = scanner.scan()

    assert get_error_reasons(snapshot) == []
    assert snapshot.runs[0].attempt.id == "second"


@pytest.mark.parametrize(
    ("outcome", "begin_fields", "expected_kinds"),
    [
        (None, {}, ["restart"]),
        ("failed", {}, ["restart"]),
        ("finished", {}, []),
        ("stopped", {}, []),
        (None, {"pid": 8}, []),
        (None, {"step": 10}, []),
    ],
    ids=["no_outcome", "retry", "next_fold", "early_stop", "other_process", "resume"],
)
def test_restart_in_one_process(root, scanner, outcome, begin_fields, expected_kinds):
    first = AttemptWriter(root, scanner).write_rows(make_healthy_rows(30))
    if outcome:
        first.write_event("end", outcome=outcome)
    AttemptWriter(root, scanner, "second", **begin_fields).write_rows(make_healthy_rows(5)[1:])

    assert get_finding_kinds(scanner.scan_run()) == expected_kinds


def test_repeated_restart_reports_largest_loss(root, scanner):
    AttemptWriter(root, scanner).write_rows(make_healthy_rows(30))
    AttemptWriter(root, scanner, "second")
    AttemptWriter(root, scanner, "third").write_rows(make_healthy_rows(2))

    assert "300" in scanner.scan_run().findings[0].message


def test_earlier_folds_keep_their_findings(root, scanner):
    AttemptWriter(root, scanner, "previous_job").write_rows(NAN_ROWS)
    job_scanner = ScanHarness(root, now=scanner.now + HOUR, job_start_time=scanner.now + HOUR)
    for fold in range(20):
        writer = AttemptWriter(root, job_scanner, f"fold{fold}", pid=8)
        writer.write_rows(make_healthy_rows(3, fold) if fold else NAN_ROWS)
        writer.write_event("end", outcome="finished")
        run = job_scanner.scan_run()

    assert len(run.earlier_attempts) == 19
    assert [attempt.id for attempt in run.earlier_attempts if attempt.critical_finding] == ["fold0"]
    assert run.findings == ()


@pytest.mark.parametrize(("age_seconds", "is_ancestor"), [(HOUR, False), (0, True)])
def test_checkpoint_without_rows_needs_later_mtime(root, scanner, age_seconds, is_ancestor):
    AttemptWriter(root, scanner).write_rows(make_healthy_rows(5))
    write_checkpoint(root, [], mtime=scanner.now - age_seconds, global_step=5)

    assert (scanner.scan_run().last_good_checkpoint is not None) is is_ancestor
