"""Finding runs by scanning, without inotify."""

import errno
import os
import shutil
from unittest import mock

import pytest

from tests.support.files import (
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_healthy_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.storage.local import LocalStorage

DAY = 86400


def test_runs_added_and_removed_at_any_depth(root, scanner):
    rows = make_healthy_rows(3)
    for name in ("a", "a/run-0", "team/x/y", ".snapshot/a"):
        write_checkpoint(root / name, rows)
    for name in ("b/last-checkpoint", "c", "d/tmp-checkpoint-30"):
        write_file(root / name / STATE_FILE, make_state_json(rows))
    assert scanner.scan_run_names() == ["a", "a/run-0", "b", "c", "team/x/y"]

    (root / "d/tmp-checkpoint-30").rename(root / "d/checkpoint-30")
    shutil.rmtree(root / "a")
    (root / "team").rename(root / "group")
    assert scanner.scan_run_names() == ["b", "c", "d", "group/x/y"]


@pytest.mark.parametrize(
    ("path", "expected_name", "expected_step"),
    [
        ("out", "out", 50),
        ("out/checkpoint-30", "out", 30),
        (f"out/checkpoint-30/{STATE_FILE}", "out", 30),
        ("state.txt", "state.txt", 70),
    ],
)
def test_root_is_run_checkpoint_or_file(root, path, expected_name, expected_step):
    write_checkpoint(root / "out", make_healthy_rows(3))
    write_checkpoint(root / "out", make_healthy_rows(5))
    write_file(root / "state.txt", make_state_json(make_healthy_rows(7)))

    run = ScanHarness(root / path).scan_run()

    assert run.root == str(root / path)
    assert run.name == expected_name
    assert run.metadata.global_step == expected_step


def test_run_without_files_expires(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.scan()
    shutil.rmtree(root / "a/checkpoint-30")

    assert scanner.scan_run(advance_seconds=3600).metadata.global_step == 30
    assert scanner.scan_run_names(advance_seconds=601) == []


def test_replaced_directory_is_new_run(root, scanner, tmp_path):
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.scan()
    (root / "a").rename(tmp_path / "moved")
    append_lines(root / "a/trainer_watcher.jsonl", [make_begin_line(0)], mtime=scanner.now - 9)

    assert scanner.scan_run(advance_seconds=3600).metadata.global_step == 0
    assert scanner.scan_run_names(advance_seconds=601) == ["a"]


def test_unmounted_root_keeps_runs(root, scanner, tmp_path):
    (tmp_path / "mount point").mkdir()
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.scan()
    root.rename(tmp_path / "moved")
    (tmp_path / "mount point").rename(root)

    snapshot = scanner.scan(advance_seconds=60)
    assert "unmounted" in snapshot.roots[0].error_message
    assert len(snapshot.runs) == 1

    root.rmdir()
    (tmp_path / "moved").rename(root)
    assert scanner.scan().roots[0].error_message is None


def test_recreated_empty_root_accepted_after_grace_period(root, scanner, tmp_path):
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.scan()
    root.rename(tmp_path / "moved")
    root.mkdir()

    assert scanner.scan_run_names() == ["a"]
    assert scanner.scan_run_names(advance_seconds=600) == []


def test_unmounted_subdirectory_keeps_runs(root, tmp_path):
    storage = LocalStorage()
    original_stat = storage.stat

    def stat_on_other_device(path):
        version = original_stat(path)
        return version._replace(device=version.device + 1) if path.endswith("/nfs") else version

    write_checkpoint(root / "nfs/a", make_healthy_rows(3))
    scanner = ScanHarness(root, storage=storage)
    scanner.scan()
    (root / "nfs/a").rename(tmp_path / "moved")

    with mock.patch.object(storage, "stat", stat_on_other_device):
        snapshot = scanner.scan()
    assert [run.name for run in snapshot.runs] == ["nfs/a"]
    assert "empty mount point" in snapshot.errors[0].message

    (tmp_path / "moved").rename(root / "nfs/a")
    assert scanner.scan().errors == ()


def test_unrelated_logs_are_ignored(root, scanner):
    append_lines(root / "app/logging.jsonl", [{"level": "info", "global_step": 3}, "plain text\n"])
    append_lines(root / "app/trainer_log.jsonl", [{"step": 1, "message": "hi"}])

    snapshot = scanner.scan()

    assert snapshot.runs == ()
    assert snapshot.errors == ()


def test_special_files_are_reported(root, scanner):
    write_checkpoint(root / "valid", make_healthy_rows(3))
    (root / "directory" / STATE_FILE).mkdir(parents=True)
    for name in (f"pipe/{STATE_FILE}", f"log/{SWIFT_LOG}"):
        (root / name).parent.mkdir()
        os.mkfifo(root / name)

    snapshot = scanner.scan()

    assert [run.name for run in snapshot.runs] == ["valid"]
    assert {error.run for error in snapshot.errors} == {"directory", "pipe", "log"}
    assert {error.reason for error in snapshot.errors} == {"not_a_file"}


def test_conflicting_names_get_unique_labels(root, scanner):
    labels_by_name = {
        "bad\udcff": "./bad\\udcff",
        "bad\\udcff": "bad\\udcff",
        ".": root.name,
        root.name: f"./{root.name}",
        'a"b\nc\\d\re': 'a"b\nc\\d\re',
    }
    for name in labels_by_name:
        write_checkpoint(root / name, make_healthy_rows(3))

    samples = scanner.scrape_metrics().get_samples("trainer_loss")

    assert sorted(sample.labels["run"] for sample in samples) == sorted(labels_by_name.values())


@pytest.mark.parametrize(
    "pattern", ["data*", "team/datasets", "./team/datasets/", "*/runs/team/d*"]
)
def test_excluded_directory_is_not_listed(root, pattern):
    for name in ("team/a", "team/datasets/b"):
        write_checkpoint(root / name, make_healthy_rows(3))
    storage = mock.Mock(wraps=LocalStorage())

    assert ScanHarness(root, storage=storage, exclude_patterns=[pattern]).scan_run_names() == [
        "team/a"
    ]
    listed_paths = {call.args[0] for call in storage.list_directory.call_args_list}
    assert str(root / "team") in listed_paths
    assert str(root / "team/datasets") not in listed_paths


def test_discovery_reads_only_through_storage(root, tmp_path):
    """A storage that rewrites paths finds runs below a root that does not exist on disk."""

    class RemappedStorage(LocalStorage):
        def stat(self, path):
            return super().stat(to_local_path(path))._replace(path=path)

        def list_directory(self, path):
            for entry in super().list_directory(to_local_path(path)):
                remapped = mock.Mock(wraps=entry, path=f"{path}/{entry.name}")
                remapped.name = entry.name
                yield remapped

        def open_file(self, path):
            return super().open_file(to_local_path(path))

        def resolve_path(self, path, *, strict=True):
            return path

    def to_local_path(path):
        return path.replace(virtual_root, str(root))

    virtual_root = str(tmp_path / "virtual")
    write_checkpoint(root / "a", make_healthy_rows(3))

    run = ScanHarness(virtual_root, storage=RemappedStorage(), history_only=True).scan_run()

    assert run.path == f"{virtual_root}/a"
    assert run.metadata.global_step == 30


@pytest.fixture
def idle_scanner(root):
    """A scanner of the run `a`, which has ten checkpoints and has been idle for two days."""
    for row_count in range(1, 11):
        write_checkpoint(root / "a", make_healthy_rows(row_count))
    scanner = ScanHarness(root)
    scanner.scan(advance_seconds=2 * DAY)
    scanner.scan(advance_seconds=10)
    return scanner


def test_idle_run_costs_two_system_calls(idle_scanner):
    with mock.patch("os.lstat", wraps=os.lstat) as lstat, mock.patch("os.scandir") as scandir:
        idle_scanner.scan(advance_seconds=10)

    assert sum("/runs/a" in str(call.args[0]) for call in lstat.call_args_list) == 2
    scandir.assert_not_called()


def test_idle_run_detects_new_checkpoint_immediately(root, idle_scanner):
    write_checkpoint(root / "a", make_healthy_rows(11))

    assert idle_scanner.scan_run().metadata.global_step == 110


def test_full_scan_detects_overwritten_checkpoint(root, idle_scanner):
    mtime = idle_scanner.now - 2 * DAY + 60
    write_checkpoint(root / "a", make_healthy_rows(4, seed=1), mtime=mtime)

    runs = [idle_scanner.scan_run() for _ in range(10)]

    assert runs[-1].metadata.global_step == 40


@pytest.mark.parametrize("method_name", ["stat", "list_directory"])
def test_transient_listing_error_clears_at_next_scan(root, method_name):
    write_checkpoint(root / "a", make_healthy_rows(3))
    storage = LocalStorage()
    scanner = ScanHarness(root, storage=storage)
    original_method = getattr(storage, method_name)

    def fail_for_run(path):
        if path == str(root / "a"):
            raise OSError(errno.EIO, "Input/output error")
        return original_method(path)

    for _ in range(9):  # The tenth scan lists every directory.
        scanner.scan(10)
    with mock.patch.object(storage, method_name, fail_for_run):
        assert scanner.scan(10).errors
    assert not scanner.scan(10).errors
