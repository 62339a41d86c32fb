"""An output directory's update: read errors, internal errors, deletion and `history_only`."""

import shutil
from unittest import mock

from tests.support.checkpoints import make_trainer_files, write_full_checkpoint
from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.runs import DAY, HOUR, get_error_reasons, scan_state
from tests.support.scanner import ScanHarness
from watcher.sources import trainer_state
from watcher.storage.local import LocalStorage


class PanicException(BaseException):
    """Like a polars panic, this is not a subclass of `Exception`."""


def test_truncated_file_keeps_last_values(root, scanner, caplog):
    rows = make_healthy_rows(4)
    write_checkpoint(root / "a", rows[:2], mtime=scanner.now - 9)
    write_checkpoint(root / "b", rows[:2])
    path = write_checkpoint(root / "a", rows, mtime=scanner.now - 5)
    scanner.scan()

    write_file(path, make_state_json(rows)[:300], mtime=scanner.now)
    assert not scanner.scan().errors
    for _ in range(3):
        metrics = scanner.scrape_metrics(advance_seconds=10)
        assert metrics("watcher_unreadable", run="a", reason="incomplete") == 1
        assert metrics("trainer_global_step", run="a") == 40
        assert metrics("trainer_global_step", run="b") == 20
    assert caplog.text.count(f"{path}: is truncated") == 1

    write_checkpoint(root / "a", rows)
    assert not scanner.scan().errors


def test_checkpoint_deleted_between_scan_and_read(root, scanner):
    write_checkpoint(root, make_healthy_rows(2))
    write_checkpoint(root, make_healthy_rows(4))

    snapshot = scanner.scan_with_concurrent_change(lambda: shutil.rmtree(root / "checkpoint-40"))

    assert snapshot.runs[0].metadata.global_step == 20
    assert not snapshot.errors


def test_deleting_all_checkpoints_removes_critical_run(root, scanner):
    write_checkpoint(root / "a", make_nan_rows(25, 15))
    assert scanner.scan_run().critical_finding

    shutil.rmtree(root / "a/checkpoint-400")
    scanner.scan()

    assert scanner.scan_run_names(advance_seconds=10) == []


def test_last_good_checkpoint_is_valid_ancestor(root, scanner):
    nan_rows = make_nan_rows(30, 10)
    write_checkpoint(root, nan_rows[:10], mtime=scanner.now - 9)
    write_checkpoint(root, nan_rows[:20], mtime=scanner.now - 7)
    # The later ones are of another attempt, truncated, or after the onset.
    write_checkpoint(root, make_healthy_rows(25, seed=7), mtime=scanner.now - 99)
    write_file(root / "checkpoint-280" / STATE_FILE, "", mtime=scanner.now - 8)
    write_checkpoint(root, nan_rows[:35], mtime=scanner.now - 6)
    write_checkpoint(root, nan_rows, mtime=scanner.now - 5)

    checkpoint = scanner.scan_run().last_good_checkpoint
    assert checkpoint.path == str(root / "checkpoint-200")
    assert checkpoint.step == 200
    assert ScanHarness(root / "checkpoint-400").scan_run().last_good_checkpoint.step == 200

    for step in (100, 200):
        shutil.rmtree(root / f"checkpoint-{step}")
    assert scanner.scan_run().last_good_checkpoint is None


def test_internal_error_affects_one_run(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(2))
    write_checkpoint(root / "b", make_healthy_rows(2))
    read_state = trainer_state.read_state

    def fail_for_run_a(storage, file, base_state):
        if file.path.startswith(f"{root}/a/"):
            raise ZeroDivisionError
        return read_state(storage, file, base_state)

    with mock.patch.object(trainer_state, "read_state", fail_for_run_a):
        assert scanner.scan_run_names() == ["b"]
        assert scanner.scrape_metrics()("watcher_unreadable", run="a", reason="internal") == 1

    assert scanner.scan_run_names(advance_seconds=600) == ["a", "b"]


def test_run_stalls_during_persistent_internal_error(root, scanner):
    write_checkpoint(root, make_healthy_rows(2))
    scanner.scan()
    write_checkpoint(root, make_healthy_rows(3))

    with mock.patch.object(trainer_state, "read_state", side_effect=PanicException):
        assert scan_state(scanner) == "running"
        assert scan_state(scanner, 13 * HOUR) == "stalled"
        assert scan_state(scanner, 30 * DAY) == "abandoned"
        assert get_error_reasons(scanner.scan()) == ["internal"]

    assert scanner.scan_run(advance_seconds=600).metadata.global_step == 30


def test_history_only_skips_rules_and_checkpoints(root):
    nan_rows = make_nan_rows(20, 10)
    write_full_checkpoint(root, nan_rows, make_trainer_files())
    storage = mock.Mock(wraps=LocalStorage())

    with mock.patch("watcher.detection.custom.evaluate_rules") as evaluate_rules:
        run = ScanHarness(root, storage=storage, history_only=True).scan_run()

    assert get_history_cells(run.history) == compute_expected_cells(nan_rows)
    assert run.findings == ()
    evaluate_rules.assert_not_called()
    storage.open_directory.assert_not_called()
