"""New incidents and errors between two snapshots, and their log lines."""

import logging

from tests.support.files import (
    STATE_FILE,
    make_nan_rows,
    write_file,
)
from tests.support.reporting import FLAT_ROWS
from watcher.incidents.transitions import diff_errors, diff_incidents


def get_new_kinds(previous, current):
    return [incident.kind for incident in diff_incidents(previous, current)]


def test_all_incidents_are_new_initially(write_run, scanner):
    write_run(make_nan_rows(20, 5))

    assert get_new_kinds(None, scanner.scan_run()) == ["nonfinite"]


def test_continuing_incident_is_not_new(write_run, scanner):
    write_run(make_nan_rows(20, 5))
    previous = scanner.scan_run(60)

    write_run(make_nan_rows(20, 9))

    assert get_new_kinds(previous, scanner.scan_run(60)) == []


def test_rerun_incident_is_new(write_run, scanner):
    write_run(make_nan_rows(20, 5))
    previous = scanner.scan_run(60)

    write_run(make_nan_rows(20, 5, seed=1))

    assert get_new_kinds(previous, scanner.scan_run(60)) == ["nonfinite"]


def test_only_new_errors_are_returned(root, scanner):
    write_file(root / "a" / STATE_FILE, "<html>", mtime=scanner.now)
    previous_errors = scanner.scan(60).errors
    path = write_file(root / "b" / STATE_FILE, "<html>", mtime=scanner.now)

    new_errors = diff_errors(previous_errors, scanner.scan(60).errors)

    assert [error.path for error in new_errors] == [str(path)]


def test_each_transition_is_logged_once(write_run, scanner, root, caplog):
    caplog.set_level(logging.INFO, logger="watcher")

    for valid_count, nan_count in [(20, 0), (20, 5), (20, 9), (30, 0)]:
        write_run(make_nan_rows(valid_count, nan_count))
        scanner.scan(60)

    incident_record, recovery_record = [
        record for record in caplog.records if record.name == "watcher"
    ]
    assert incident_record.levelno == logging.WARNING
    assert incident_record.getMessage().startswith(f"{root}/a: nonfinite: ")
    assert recovery_record.getMessage() == f"{root}/a has recovered"


def test_first_read_omits_warnings(write_run, scanner, caplog):
    caplog.set_level(logging.INFO, logger="watcher")
    write_run(FLAT_ROWS)

    run = scanner.scan_run()

    assert run.findings
    assert run.path not in caplog.text
