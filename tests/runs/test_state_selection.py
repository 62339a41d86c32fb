"""Which state file is current, how it changed, and which of two concurrent writers is shown."""

import shutil

import pytest

from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.runs import (
    DAY,
    HOUR,
    get_error_reasons,
    scan_incremental_and_fresh,
    scan_state,
)


def scrape_change_counts(scanner):
    """Return the nonzero change counters by kind."""
    metrics = scanner.scrape_metrics()
    kinds = ("appends", "rewinds", "replacements")
    counts = {kind: metrics(f"watcher_{kind}_total") for kind in kinds}
    return {kind: count for kind, count in counts.items() if count != 0}


def test_changes_are_classified_by_content(root, scanner):
    forked_rows = make_healthy_rows(3) + make_healthy_rows(9, seed=1)[3:]
    changes = [
        (make_healthy_rows(4), {}),
        (make_healthy_rows(6), {"appends": 1}),
        (forked_rows, {"appends": 1, "rewinds": 1}),
        (make_healthy_rows(12, seed=2), {"appends": 1, "rewinds": 1, "replacements": 1}),
    ]
    for index, (rows, expected_counts) in enumerate(changes):
        write_checkpoint(root, rows, mtime=scanner.now + index)
        assert scrape_change_counts(scanner) == expected_counts
        assert get_history_cells(scanner.scan_run().history) == compute_expected_cells(rows)
    assert scanner.scrape_metrics()("watcher_rows_parsed_total") == 4 + 2 + 9 + 12


def test_latest_mtime_outranks_highest_step(root, scanner):
    write_checkpoint(root, make_healthy_rows(9), mtime=scanner.now - 9)
    write_checkpoint(root, make_healthy_rows(2, seed=1), mtime=scanner.now - 1)

    assert scanner.scan_run().metadata.global_step == 20


def test_equal_mtimes_select_highest_step(root, scanner):
    write_checkpoint(root, make_healthy_rows(2, seed=1), mtime=scanner.now)
    write_checkpoint(root, make_healthy_rows(9, seed=2), mtime=scanner.now)
    write_file(root / STATE_FILE, make_state_json(make_healthy_rows(5, seed=3)), mtime=scanner.now)

    assert scanner.scan_run().metadata.global_step == 90


def test_later_prefix_only_updates_write_time(root, scanner):
    write_checkpoint(root, make_healthy_rows(9), mtime=scanner.now - 900)
    prefix_json = make_state_json(make_healthy_rows(2)).replace("\n", "\r\n")
    write_file(root / STATE_FILE, prefix_json, mtime=scanner.now - 1)

    run = scanner.scan_run()

    assert run.metadata.global_step == 90
    assert run.timing.last_write_time == pytest.approx(scanner.now - 1, abs=0.01)


def test_equal_histories_select_highest_step(root, scanner):
    write_checkpoint(root, make_healthy_rows(5), mtime=scanner.now - 9, global_step=53)
    write_checkpoint(root, make_healthy_rows(5), mtime=scanner.now)

    assert scanner.scan_run().metadata.global_step == 53


def test_future_mtime_does_not_outrank_later_write(root, scanner):
    write_checkpoint(root, make_healthy_rows(9), mtime=scanner.now + 10**6)
    assert scanner.scan_run().timing.last_write_time <= scanner.now

    write_checkpoint(root, make_healthy_rows(2, seed=1), mtime=scanner.now + 5)

    assert scanner.scan_run(advance_seconds=5).metadata.global_step == 20
    assert scan_state(scanner, 13 * HOUR) == "stalled"


def test_deletion_does_not_rewind_immediately(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(2))
    write_checkpoint(root / "a", make_healthy_rows(4))
    scanner.scan()

    shutil.rmtree(root / "a/checkpoint-40")
    run = scanner.scan_run()
    assert run.metadata.global_step == 40
    assert run.last_good_checkpoint.step == 20

    shutil.rmtree(root / "a/checkpoint-20")
    assert scanner.scan_run().metadata.global_step == 40

    write_checkpoint(root / "a", make_healthy_rows(3))
    assert scanner.scan_run().metadata.global_step == 30


def test_deleting_bad_checkpoints_clears_finding(root, scanner):
    nan_rows = make_nan_rows(25, 15)
    for row_count in (10, 20, 30, 40):
        write_checkpoint(root / "a", nan_rows[:row_count], mtime=scanner.now - 99 + row_count)
    assert scanner.scan_run().critical_finding

    for step in (300, 400):
        shutil.rmtree(root / f"a/checkpoint-{step}")
    scanner.scan()

    for run in scan_incremental_and_fresh(scanner, root, advance_seconds=10):
        assert run.metadata.global_step == 200
        assert run.critical_finding is None


def test_keeping_only_best_checkpoint_does_not_rewind(root, scanner):
    metadata = {"best_model_checkpoint": "out/checkpoint-200", "max_steps": 400}
    for row_count in (20, 40):
        mtime = scanner.now - 99 + row_count
        write_checkpoint(root, make_healthy_rows(row_count), mtime=mtime, **metadata)
    scanner.scan()

    shutil.rmtree(root / "checkpoint-400")

    for advance_seconds in (0, 60, DAY):
        assert scan_state(scanner, advance_seconds) == "finished"


def test_rotation_below_old_steps_does_not_rewind(root, scanner):
    write_checkpoint(root, make_nan_rows(80, 10), mtime=scanner.now - HOUR)
    write_checkpoint(root, make_healthy_rows(10, seed=1), mtime=scanner.now)
    scanner.scan()

    shutil.rmtree(root / "checkpoint-100")

    for advance_seconds in (0, 60):
        assert scanner.scan_run(advance_seconds).metadata.global_step == 100


@pytest.mark.parametrize("is_nan_job_first", [True, False])
def test_alternating_writers_do_not_flap(root, scanner, caplog, is_nan_job_first):
    nan_rows, healthy_rows = make_nan_rows(11, 99), make_healthy_rows(99, seed=1)
    jobs = [nan_rows, healthy_rows] if is_nan_job_first else [healthy_rows, nan_rows]
    critical_findings = []
    for row_count in range(20, 70, 10):
        for rows in jobs:
            write_checkpoint(root, rows[:row_count], mtime=scanner.now + 1)
            critical_findings.append(scanner.scan_run(advance_seconds=1).critical_finding)

    assert None not in critical_findings[3:]
    assert caplog.text.count("two jobs") == 1
    assert not scanner.scan(advance_seconds=HOUR).errors


def test_late_checkpoint_does_not_hide_new_finding(root, scanner):
    for rows in (make_healthy_rows(300), make_nan_rows(11, 9, seed=1), make_healthy_rows(310)):
        write_checkpoint(root, rows, mtime=scanner.now + 1)
        snapshot = scanner.scan(advance_seconds=1)

    assert snapshot.runs[0].critical_finding
    assert get_error_reasons(snapshot) == ["two_jobs"]
