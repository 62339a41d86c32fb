"""Which symbolic links are followed, and which path names a directory that several reach."""

import os
import shutil

import pytest

from tests.support.cli import invoke_cli
from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.config import Shard
from watcher.reporting.serialization import serialize_runs

OWNER_UID, OTHER_UID = 61001, 61002
PRIVATE_KEY = "private_metric"
PRIVATE_ROWS = [{"step": 7, PRIVATE_KEY: 1.0}]


@pytest.fixture
def scratch(tmp_path):
    """A directory outside the root. Its run `job` has a critical finding."""
    write_checkpoint(tmp_path / "scratch/job", make_nan_rows(20, 5))
    return tmp_path / "scratch"


def create_link(path, target, owner_uid=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    if owner_uid:
        if os.geteuid() != 0:
            pytest.skip("only root can create a link that belongs to another user")
        os.lchown(path, owner_uid, owner_uid)


def get_error_reasons(snapshot):
    return [(error.run, error.reason) for error in snapshot.errors]


def test_linked_run_is_named_after_link(root, scanner, scratch):
    create_link(root / "team/linked", scratch / "job")

    run = scanner.scan_run()
    assert run.name == "team/linked"
    assert run.path == str(scratch / "job")
    assert run.critical_finding

    (root / "team/linked").unlink()
    assert scanner.scan_run_names() == []


@pytest.mark.parametrize(("target", "expected_status"), [("job", 1), ("unmounted", 2)])
def test_check_reports_linked_run(root, scratch, target, expected_status):
    write_checkpoint(root / "a", make_healthy_rows(10))
    create_link(root / "linked", scratch / target)

    result = invoke_cli("check", root)

    assert result.exit_code == expected_status
    assert "linked" in result.output


def test_linked_checkpoint_belongs_to_run(root, scanner, scratch):
    write_checkpoint(root / "a", make_healthy_rows(10), mtime=scanner.now - 99)
    create_link(root / "a/checkpoint-250", "../../scratch/job/checkpoint-250")

    run = scanner.scan_run()

    assert run.critical_finding
    assert run.last_good_checkpoint.step == 100


@pytest.mark.integration
@pytest.mark.parametrize(
    ("link_uid", "expected_run_count", "expected_errors"),
    [(OWNER_UID, 1, []), (OTHER_UID, 0, [("linked", "link")])],
)
def test_link_owner_must_own_target(
    root, scanner, scratch, link_uid, expected_run_count, expected_errors
):
    create_link(root / "linked", scratch / "job", link_uid)
    os.chown(scratch / "job", OWNER_UID, OWNER_UID)

    snapshot = scanner.scan()

    assert len(snapshot.runs) == expected_run_count
    assert get_error_reasons(snapshot) == expected_errors


@pytest.mark.integration
def test_intermediate_link_owner_is_checked(root, scanner, scratch, tmp_path):
    create_link(tmp_path / "home/run", scratch, OTHER_UID)
    create_link(root / "linked", tmp_path / "home/run/job")

    snapshot = scanner.scan()

    assert snapshot.runs == ()
    assert get_error_reasons(snapshot) == [("linked", "link")]


@pytest.mark.integration
def test_rejected_link_exposes_no_data(root, scanner, tmp_path, caplog):
    private = tmp_path / "private"
    state_path = write_checkpoint(private, PRIVATE_ROWS)
    append_lines(private / CALLBACK_LOG, make_callback_lines(PRIVATE_ROWS))
    write_checkpoint(root / "a", make_healthy_rows(3), mtime=scanner.now - 9)
    create_link(root / "a" / STATE_FILE, state_path)
    create_link(root / "a" / CALLBACK_LOG, private / CALLBACK_LOG)
    create_link(root / "a/checkpoint-7", state_path.parent, OTHER_UID)
    create_link(root / "a/nested", private, OTHER_UID)

    assert PRIVATE_KEY not in scanner.scrape_text()
    assert PRIVATE_KEY not in serialize_runs(scanner.scan())
    assert PRIVATE_KEY not in caplog.text
    assert "symbolic link" in caplog.text
    assert scanner.scan_run().metadata.global_step == 30


def test_link_created_after_scan_is_not_followed(root, scanner, tmp_path):
    write_file(tmp_path / "private" / STATE_FILE, make_state_json(PRIVATE_ROWS))
    write_checkpoint(root / "a", make_healthy_rows(3))

    def replace_checkpoint_with_link():
        shutil.rmtree(root / "a/checkpoint-30")
        create_link(root / "a/checkpoint-30", tmp_path / "private")

    assert scanner.scan_with_concurrent_change(replace_checkpoint_with_link).runs == ()


@pytest.mark.parametrize("shard_count", [1, 3])
def test_target_of_several_links_appears_once(root, scratch, shard_count):
    write_checkpoint(root / "local", make_healthy_rows(3))
    write_checkpoint(scratch / "other", make_healthy_rows(3))
    for name in ("latest", "run", "same"):
        create_link(root / name, scratch / "job")
    create_link(root / "all", scratch)
    create_link(root / "alias", root / "local")

    names = [
        name
        for index in range(shard_count)
        for name in ScanHarness(root, shard=Shard(index, shard_count)).scan_run_names()
    ]

    assert sorted(names) == ["all/other", "local", "run"]


def test_link_cycles_terminate(root, scanner, scratch, tmp_path):
    write_checkpoint(tmp_path / "external/b", make_healthy_rows(3))
    create_link(root / "linked", scratch)
    create_link(root / "ancestor", tmp_path)
    create_link(scratch / "root", root)
    create_link(scratch / "job/parent", scratch)
    create_link(scratch / "external", tmp_path / "external")
    create_link(tmp_path / "external/scratch", scratch)

    snapshot = scanner.scan()

    assert sorted(run.name for run in snapshot.runs) == ["linked/external/b", "linked/job"]
    assert get_error_reasons(snapshot) == [("ancestor", "link")]


def test_links_to_root_and_self_are_ignored(root, scanner):
    write_checkpoint(root / "a", make_healthy_rows(3))
    create_link(root / "a/parent", root)
    create_link(root / "self", root / "self")

    snapshot = scanner.scan()

    assert [run.name for run in snapshot.runs] == ["a"]
    assert snapshot.errors == ()


def test_missing_target_keeps_runs(root, scanner, scratch, tmp_path):
    create_link(root / "linked", scratch)
    scanner.scan()
    scratch.rename(tmp_path / "moved")

    for _ in range(11):  # Includes a full scan.
        snapshot = scanner.scan(advance_seconds=9)
        assert [run.name for run in snapshot.runs] == ["linked/job"]
        assert len(snapshot.errors) == 1
    assert get_error_reasons(ScanHarness(root).scan()) == [("linked", "link")]

    (tmp_path / "moved").rename(scratch)
    assert scanner.scan().errors == ()


def test_link_error_keeps_start_time(root, scanner, tmp_path):
    create_link(root / "linked", tmp_path / "missing")
    start_time = scanner.now

    for _ in range(11):  # Includes a full scan, which resolves the link again.
        (error,) = scanner.scan().errors
        scanner.now += 9
        assert error.since == start_time


def test_routine_dangling_links_are_not_reported(root, scanner, tmp_path):
    write_file(root / "a" / STATE_FILE, make_state_json(make_healthy_rows(3)))
    for name in ("a/best", "a/wandb/latest-run", "debug.log"):
        create_link(root / name, tmp_path / "missing")

    assert scanner.scan_run_names() == ["a"]
    assert scanner.scan().errors == ()


def test_link_into_excluded_tree_is_followed(root):
    write_checkpoint(root / "store/job", make_healthy_rows(3))
    create_link(root / "a", "store/job")

    assert ScanHarness(root, exclude_patterns=["store"]).scan_run_names() == ["a"]
