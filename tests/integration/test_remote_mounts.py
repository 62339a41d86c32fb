"""`serve` on file systems that send no events, or that hang."""

import os
import subprocess
import sys

import pytest

from tests.support.daemon import require_executable, run_checked, wait_until
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)

# Runs the CLI with one function of `os` blocking on paths that contain "stale", while a flag
# file exists.
STALE_MOUNT_SCRIPT = """
import os, sys, time
function_name, flag_path = sys.argv.pop(1), sys.argv.pop(1)
original_function = getattr(os, function_name)

def block_and_call(path, *arguments, **options):
    while "stale" in str(path) and os.access(flag_path, os.F_OK):
        time.sleep(0.02)
    return original_function(path, *arguments, **options)

setattr(os, function_name, block_and_call)
from watcher.cli import main
main()
"""


def get_status_code(daemon, route):
    return daemon.get(route)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function_name", "paths", "metric_name", "expected_value", "expected_message"),
    [
        ("lstat", ["stale", "valid"], "watcher_root_reachable", 0, "does not respond"),
        ("open", ["."], "watcher_unreadable", 1, "a read has not returned"),
    ],
    ids=["root", "read"],
)
def test_hung_call_is_isolated_and_reported(
    root, serve, tmp_path, function_name, paths, metric_name, expected_value, expected_message
):
    def write_checkpoints(row_count):
        for name in ("stale", "valid"):
            write_checkpoint(root / name, make_healthy_rows(row_count))

    write_checkpoints(3)
    flag_path = tmp_path / "is_blocking"
    command = [sys.executable, "-c", STALE_MOUNT_SCRIPT, function_name, flag_path]
    options = ["--poll-interval", "0.1", "--hung-after", "1"]
    daemon = serve(*(root / path for path in paths), *options, command=command)

    flag_path.touch()
    write_checkpoints(4)
    daemon.wait_for_log(expected_message)
    write_checkpoints(5)
    daemon.wait_for_metric("trainer_global_step", 50, run="valid")
    metrics = daemon.get_metrics()
    assert expected_value in [sample.value for sample in metrics.get_samples(metric_name)]
    assert metrics("trainer_global_step", run="stale") == 30
    assert get_status_code(daemon, "/-/healthy") == 503

    flag_path.unlink()
    daemon.wait_for_metric("trainer_global_step", 50, run="stale")
    wait_until(lambda: get_status_code(daemon, "/-/healthy") == 200)

    flag_path.touch()
    write_checkpoints(6)
    wait_until(lambda: get_status_code(daemon, "/-/healthy") == 503)
    assert daemon.stop() == 0, "a hung call must not block the exit"


def test_not_ready_until_first_read_completes(root, serve, tmp_path):
    write_checkpoint(root / "stale", make_healthy_rows(3))
    flag_path = write_file(tmp_path / "is_blocking", "")
    command = [sys.executable, "-c", STALE_MOUNT_SCRIPT, "open", flag_path]
    daemon = serve(root, command=command, ready=False)
    daemon.wait_for_metric("watcher_events_active", 1)
    assert get_status_code(daemon, "/-/ready") == 503
    assert daemon.get_metrics()("watcher_ready") == 0

    flag_path.unlink()

    wait_until(lambda: get_status_code(daemon, "/-/ready") == 200)
    assert daemon.get_metrics()("trainer_global_step") == 30


@pytest.mark.integration
def test_polling_detects_changes_behind_fuse_mount(root, serve, stack, tmp_path):
    """No event reaches the mount, as when the writer is on another machine."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse is not accessible")
    mount_point = tmp_path / "mount"
    mount_point.mkdir()
    run_checked(require_executable("bindfs"), "--no-allow-other", root, mount_point)
    stack.callback(subprocess.run, [require_executable("fusermount3"), "-uz", mount_point])
    write_checkpoint(root / "a", make_healthy_rows(3))
    daemon = serve(mount_point, "--poll-interval", "0.2")

    write_checkpoint(root / "a", make_healthy_rows(4))
    daemon.wait_for_metric("trainer_global_step", 40)
    write_checkpoint(root / "a", make_healthy_rows(3, seed=1))
    daemon.wait_for_metric("trainer_global_step", 30)

    log_path = root / "b" / CALLBACK_LOG
    append_lines(log_path, [make_begin_line(0), *make_callback_lines(make_healthy_rows(20))])
    daemon.wait_for_metric("trainer_global_step", 200, run="b")
    append_lines(log_path, make_callback_lines(make_nan_rows(20, 5)[20:]))
    daemon.wait_for_metric("trainer_diverged", 1, run="b")

    (root / "a").rename(root / "c")
    wait_until(lambda: {run["run"] for run in daemon.get_json("/api/runs")["runs"]} == {"b", "c"})
