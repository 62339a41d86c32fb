"""The JSON document of `check --json`."""

import json

import pytest

from tests.support.cli import invoke_cli
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.reporting import write_job
from watcher.reporting.serialization import serialize_runs


def test_document_is_strict_json(root):
    write_checkpoint(root / "a", make_healthy_rows(9))
    write_checkpoint(root / "z", make_healthy_rows(9))
    write_checkpoint(root / "z", make_healthy_rows(9) + make_rows([NAN] * 4, first_row_number=10))

    output = invoke_cli("check", root, env={"TRAINER_WATCHER_JSON": "1"}).stdout

    nan_run, healthy_run = json.loads(output, parse_constant=pytest.fail)["runs"]
    assert nan_run["run"] == "z"
    assert nan_run["loss"] == "NaN"
    assert nan_run["state"] == "running"
    assert nan_run["last_good_checkpoint"] == f"{root}/z/checkpoint-90"
    (finding,) = nan_run["findings"]
    assert finding["kind"] == "nonfinite"
    assert finding["severity"] == "critical"
    assert finding["step"] == 100
    assert healthy_run["findings"] == []


def test_root_errors_precede_file_errors(root):
    path = write_file(root / "a" / STATE_FILE, "[]")

    document = json.loads(invoke_cli("check", root, root / "missing", "--json").stdout)

    assert [error["path"] for error in document["errors"]] == [f"{root}/missing", str(path)]


def test_failed_run_includes_job_location(root, scanner):
    write_job(
        root / "a", {}, {"event": "end", "step": 93, "outcome": "failed", "failure": "OSError"}
    )

    (run,) = json.loads(serialize_runs(scanner.scan()))["runs"]

    assert run["state"] == "failed"
    assert run["job"] == {"host": "node7", "pid": 123, "slurm_job": None}


def test_requested_keys_are_summarized(root, scanner):
    write_checkpoint(root, make_rows([3, 2, NAN]))

    (run,) = json.loads(serialize_runs(scanner.scan(), keys=["loss", "missing"]))["runs"]

    assert run["values"] == {"loss": {"last": "NaN", "lowest": 2, "highest": 3}}


def test_unreachable_root_is_run_error(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(3))
    serialize_runs(scanner.scan())  # Caches the run's JSON without the error.
    root.rename(root.with_name("moved"))

    snapshot = scanner.scan(1)

    (run,) = json.loads(serialize_runs(snapshot))["runs"]
    expected_message = f"{root}: {snapshot.roots[0].error_message}"
    assert run["faults"] == [{"kind": "unreadable", "message": expected_message}]


def test_concurrent_writers_are_not_unreadable(root, scanner):
    first_lines = make_callback_lines(make_healthy_rows(31))
    second_lines = make_callback_lines(make_healthy_rows(20, seed=1))
    for attempt_id, lines in [
        ("a", [make_begin_line(0), *first_lines[:-1]]),
        ("b", [make_begin_line(0)]),
        ("a", first_lines[-1:]),
        ("b", second_lines),
    ]:
        fields = {"attempt": attempt_id, "time": scanner.now}
        append_lines(root / CALLBACK_LOG, [line | fields for line in lines], mtime=scanner.now)
        snapshot = scanner.scan(1)

    (run,) = json.loads(serialize_runs(snapshot))["runs"]

    assert [error["kind"] for error in run["faults"]] == ["two_jobs"]
