"""Unreadable files, unusual names and oversized input affect only their own run."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import REPOSITORY_ROOT, run_checked, run_process
from tests.support.files import (
    STATE_FILE,
    SWIFT_LOG,
    make_healthy_rows,
    write_checkpoint,
    write_file,
)
from watcher.config import MAX_FILE_BYTES

# Permissions do not apply to root, so this script runs as `nobody` in a separate process.
PERMISSION_SCRIPT = """
import os, sys
from tests.support.files import STATE_FILE, make_healthy_rows, write_checkpoint
from tests.support.scanner import ScanHarness

NOBODY_UID = 65534
root = sys.argv[1]
for row_count in (3, 4):  # Triggers the lazy imports while their files are readable.
    rows = make_healthy_rows(row_count, seed=row_count)
    write_checkpoint(f"{root}/../warm_up", rows, mtime=9 - row_count)
ScanHarness(f"{root}/../warm_up").scrape_text()
if os.geteuid() == 0:
    os.chown(root, NOBODY_UID, NOBODY_UID)
    os.setuid(NOBODY_UID)
for name in "ab":
    write_checkpoint(f"{root}/{name}", make_healthy_rows(3))
scanner = ScanHarness(root)
scanner.scan()

denied_paths = [f"a/checkpoint-40/{STATE_FILE}", "a/checkpoint-50", "a", ""]
for row_count, denied_path in enumerate(denied_paths, start=4):
    step = 10 * row_count
    for name in "ab":
        write_checkpoint(f"{root}/{name}", make_healthy_rows(row_count))
    os.chmod(f"{root}/{denied_path}", 0)
    metrics = scanner.scrape_metrics()
    assert metrics("trainer_global_step", run="a") == step - 10
    if denied_path:
        assert metrics("trainer_global_step", run="b") == step
        assert metrics("watcher_unreadable", run="a", reason="permission") == 1
    else:
        assert metrics("trainer_global_step", run="b") == step - 10
        assert metrics("watcher_root_reachable") == 0
    os.chmod(f"{root}/{denied_path}", 0o700)
    snapshot = scanner.scan()
    assert snapshot.errors == ()
    assert {run.metadata.global_step for run in snapshot.runs} == {step}
print("recovered")
"""

# Polars reserves far more address space than it uses, so the limits are on data and CPU seconds.
RESOURCE_LIMIT_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from watcher.cli import main
main()
"""


def test_permission_errors_are_reported_and_cleared():
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        root = Path(directory, "runs")
        root.mkdir()

        output = run_checked(sys.executable, "-c", PERMISSION_SCRIPT, root, cwd=REPOSITORY_ROOT)

    assert output == "recovered\n"


def test_unusual_run_names_are_escaped(root, serve):
    for name in ("bad\udcff", 'new\nline "q"'):
        write_checkpoint(root / name, make_healthy_rows(3))
        write_file(root / name / STATE_FILE, "<html>")
    daemon = serve(root)

    runs = daemon.get_json("/api/runs")["runs"]

    assert len(runs) == 2
    assert len(daemon.get_metrics().get_samples("trainer_loss")) == 2
    for run in runs:
        assert len(daemon.get_json("/api/history", run=run["run"], key="loss")) == 3
    assert all(line.startswith("20") for line in daemon.log.splitlines()), "a line has no date"


@pytest.mark.slow
def test_oversized_input_is_rejected_within_limits(root):
    write_checkpoint(root / "valid", make_healthy_rows(3))
    os.truncate(write_file(root / "size" / STATE_FILE, "{"), MAX_FILE_BYTES + 1)
    os.truncate(write_file(root / "row" / STATE_FILE, '{"log_history": [{"a": "'), MAX_FILE_BYTES)
    os.truncate(write_file(root / "line" / SWIFT_LOG, "{"), MAX_FILE_BYTES)
    write_file(root / "nesting" / STATE_FILE, '{"log_history": [' + '{"a":' * 10**6)
    write_checkpoint(root / "keys", [{"step": step, f"key{step}": 1} for step in range(1, 200_000)])

    process = run_process(sys.executable, "-c", RESOURCE_LIMIT_SCRIPT, "check", root)

    assert process.returncode == 2, process.stderr
    assert "valid" in process.stdout
    limit_errors = [line for line in process.stderr.splitlines() if "limit of" in line]
    for name in ("size", "row", "line", "nesting", "keys"):
        assert any(f"{root}/{name}" in line for line in limit_errors), name
