"""The incidents of a run, and the order of runs by severity."""

from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint, write_file
from tests.support.notifications import DAY, HOUR
from tests.support.reporting import FLAT_ROWS
from tests.support.scanner import ScanHarness
from watcher.config import Config
from watcher.incidents.incident import (
    IncidentType,
    get_run_incidents,
    has_training_incident,
    sort_by_severity,
)


def get_incident_types(run):
    return [incident.type for incident in get_run_incidents(run)]


def test_runs_sort_by_severity_then_recency(root, scanner, log_event):
    log_event("end", outcome="failed", failure="OSError")
    write_checkpoint(root / "critical-old", make_nan_rows(9, 5), mtime=scanner.now - 9 * DAY)
    write_checkpoint(root / "critical-recent", make_nan_rows(9, 5), mtime=scanner.now)
    write_checkpoint(root / "finished", make_healthy_rows(9), mtime=scanner.now, max_steps=90)
    write_checkpoint(root / "running", make_healthy_rows(9), mtime=scanner.now)
    write_checkpoint(root / "stalled", make_healthy_rows(9), mtime=scanner.now - 13 * HOUR)
    write_checkpoint(root / "warning", FLAT_ROWS, mtime=scanner.now)

    names = [run.name for run in sort_by_severity(scanner.scan().runs)]

    expected = ["critical-recent", "critical-old", "a", "stalled", "warning", "running", "finished"]
    assert names == expected


def test_stall_precedes_warning(write_run, scanner):
    write_run(FLAT_ROWS)

    run = scanner.scan_run(13 * HOUR)

    assert get_incident_types(run) == [IncidentType.STALLED, IncidentType.WARNING]


def test_critical_finding_subsumes_stall(write_run, scanner):
    write_run(make_nan_rows(20, 5))

    run = scanner.scan_run(13 * HOUR)

    assert run.timing.state == "stalled"
    assert get_incident_types(run) == [IncidentType.CRITICAL_FINDING]


def test_old_finding_only_affects_check(write_run, scanner):
    write_run(make_nan_rows(20, 5))

    run = scanner.scan_run(9 * DAY)

    assert get_run_incidents(run) == []
    assert has_training_incident(run, include_warnings=False)


def test_critical_findings_are_one_incident(root, tmp_path):
    rule = '[[rules]]\nname = "no_loss"\nwhen = "loss = 0"\nseverity = "critical"\n'
    config = Config.load(write_file(tmp_path / "config.toml", rule))
    write_checkpoint(root, make_nan_rows(9, 5))

    run = ScanHarness(root, config=config).scan_run()

    assert len(run.findings) == 2
    assert get_incident_types(run) == [IncidentType.CRITICAL_FINDING]
