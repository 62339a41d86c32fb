"""The state of one root: reachability, sharding and the age limit."""

import shutil
from unittest import mock

from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scanner import ScanHarness
from watcher.config import Shard
from watcher.storage.local import LocalStorage

DAY = 86400


def test_root_link_is_resolved_every_scan(root, tmp_path):
    write_checkpoint(root / "old/a", make_healthy_rows(3))
    write_checkpoint(root / "new/b", make_healthy_rows(3))
    link = tmp_path / "latest"
    link.symlink_to(root / "old")
    scanner = ScanHarness(link)
    assert scanner.scan_run_names() == ["a"]

    link.unlink()
    assert scanner.scan_run_names() == ["a"]

    link.symlink_to(root / "new")
    assert scanner.scan_run_names() == ["b"]


def test_cyclic_root_link_is_unreachable(root):
    (root / "self").symlink_to(root / "self")

    assert "too many levels" in ScanHarness(root / "self").scan().roots[0].error_message


def test_root_is_reachable_once_created(root, scanner):
    root.rmdir()
    assert scanner.scrape_metrics()("watcher_root_reachable") == 0

    write_checkpoint(root / "a", make_healthy_rows(3))
    assert scanner.scrape_metrics()("watcher_root_reachable") == 1


def test_missing_root_keeps_runs(root, scanner, caplog):
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.scan()
    shutil.rmtree(root)

    metrics = scanner.scrape_metrics(advance_seconds=2 * DAY)
    assert metrics("watcher_root_reachable") == 0
    assert metrics("trainer_global_step", run="a") == 30
    assert metrics("trainer_run_state", state="running") == 1, "an unreachable run cannot stall"
    assert "no such file or directory" in caplog.text

    write_checkpoint(root / "b", make_healthy_rows(3))
    assert scanner.scan_run_names() == ["b"]


def test_shards_open_only_their_runs(root):
    names = [f"run{index:02}" for index in range(30)]
    for name in names:
        write_checkpoint(root / name, make_healthy_rows(3))

    scanned_names = []
    for index in range(3):
        storage = mock.Mock(wraps=LocalStorage())
        shard_names = ScanHarness(root, storage=storage, shard=Shard(index, 3)).scan_run_names()
        calls = storage.open_file.call_args_list + storage.open_directory.call_args_list
        opened_names = {call.args[0].removeprefix(f"{root}/").split("/")[0] for call in calls}
        assert shard_names
        assert opened_names == set(shard_names)
        scanned_names += shard_names

    assert sorted(scanned_names) == names


def test_shard_assignment_is_stable():
    indices = [index for name in "abcd" for index in range(5) if Shard(index, 5).owns_run(name)]

    assert indices == [0, 0, 4, 0]


def test_max_age_hides_idle_runs(root):
    scanner = ScanHarness(root, max_age_seconds=30 * DAY)
    write_checkpoint(root / "old", make_healthy_rows(3), mtime=scanner.now - 31 * DAY)
    write_checkpoint(root / "new", make_healthy_rows(3), mtime=scanner.now - 29 * DAY)
    assert scanner.scan_run_names() == ["new"]

    write_checkpoint(root / "old", make_healthy_rows(4))
    assert scanner.scan_run_names(advance_seconds=2 * DAY) == ["old"]


def test_snapshot_changes_no_state(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(3))
    scanner.registry.scan_roots()
    (watched_root,) = scanner.registry.roots
    previous_attributes = dict(vars(watched_root))

    assert watched_root.get_snapshot({}).is_loaded
    assert vars(watched_root) == previous_attributes
