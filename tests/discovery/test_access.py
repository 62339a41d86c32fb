"""A user's snapshot has the runs that the user could read from the file system."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import wait_until
from tests.support.events import EventWriter
from tests.support.files import make_healthy_rows, write_checkpoint, write_file
from tests.support.scanner import ScanHarness
from tests.support.scheduler import NO_POLLING, SchedulerHarness
from watcher.storage.permissions import User

OTHER_USER = User(4001)


@pytest.fixture
def root(stack):
    """A root that everyone can reach, unlike `tmp_path`, with the run "team/a"."""
    stack.callback(os.umask, os.umask(0o022))
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
    directory.chmod(0o755)
    write_checkpoint(directory / "data/team/a", make_healthy_rows(3))
    return directory / "data"


def scan_as(user, scanner):
    scanner.registry.executor.records_permissions = True
    scanner.scan(10)
    return scanner.registry.get_snapshot(user=user)


def test_public_run_is_visible(scanner):
    snapshot = scan_as(OTHER_USER, scanner)
    assert [run.name for run in snapshot.runs] == ["team/a"]
    assert snapshot.denied_run_count == 0


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        ("..", 0o700),
        (".", 0o700),
        ("team", 0o711),
        ("team/a", 0o744),
        ("team/a/checkpoint-30/trainer_state.json", 0o600),
    ],
)
def test_private_run_is_denied(root, scanner, path, mode):
    scan_as(OTHER_USER, scanner)
    (root / path).chmod(mode)
    snapshot = scan_as(OTHER_USER, scanner)
    assert not snapshot.runs
    assert not snapshot.free_bytes
    assert snapshot.denied_run_count == 1


def test_private_checkpoint_is_denied_by_full_scan(root, scanner):
    scan_as(OTHER_USER, scanner)
    (root / "team/a/checkpoint-30").chmod(0o700)
    for _ in range(10):
        snapshot = scan_as(OTHER_USER, scanner)
    assert not snapshot.runs


def test_search_permission_suffices_above_root(root, scanner):
    root.parent.chmod(0o711)
    assert scan_as(OTHER_USER, scanner).runs


def test_group_member_sees_run(root, scanner):
    (root / "team").chmod(0o750)
    assert scan_as(User(4001, frozenset({os.getegid()})), scanner).runs


def test_private_root_is_omitted(root, scanner):
    root.chmod(0o700)
    assert not scan_as(OTHER_USER, scanner).roots


def test_missing_root_is_reported(root):
    (root_snapshot,) = scan_as(OTHER_USER, ScanHarness(root / "missing")).roots
    assert root_snapshot.error_message


def test_errors_of_private_directory_are_omitted(root, scanner):
    for name in ("public", "private"):
        write_file(root / name / "b/trainer_state.json", "oops", mtime=scanner.now - 100)
        (root / name / "link").symlink_to("missing")
    (root / "private").chmod(0o700)
    errors = scan_as(OTHER_USER, scanner).errors
    assert {error.run for error in errors} == {"public/b", "public/link"}


@pytest.mark.parametrize("link_name", ["link", "b/checkpoint-30"])
def test_link_into_private_directory_is_denied(root, scanner, link_name):
    write_checkpoint(root.parent / "private/b", make_healthy_rows(3))
    (root.parent / "private").chmod(0o700)
    (root / "b").mkdir()
    (root / link_name).symlink_to(root.parent / "private/b/checkpoint-30")
    assert scan_as(OTHER_USER, scanner).denied_run_count == 1


def test_private_log_directory_is_denied(root, scanner):
    EventWriter(root / "team/a").write_rows(make_healthy_rows(5))
    (root / "team/a/runs").chmod(0o700)
    assert not scan_as(OTHER_USER, scanner).runs


@pytest.mark.parametrize(("mode", "expected_count"), [(0o644, 1), (0o600, 0)])
def test_single_file_root(root, mode, expected_count):
    path = root / "team/a/checkpoint-30/trainer_state.json"
    path.chmod(mode)
    assert len(scan_as(OTHER_USER, ScanHarness(path)).runs) == expected_count


def test_deleted_run_stays_private(root, scanner):
    path = root / "team/a/checkpoint-30/trainer_state.json"
    path.chmod(0o600)
    scan_as(OTHER_USER, scanner)
    path.unlink()
    assert scan_as(OTHER_USER, scanner).denied_run_count == 1


@pytest.mark.parametrize("path", [".", "team", "team/a/checkpoint-30"])
def test_chmod_applies_without_polling(root, stack, path):
    harness = SchedulerHarness(stack, root, NO_POLLING)
    harness.wait_for_metric("watcher_scans_total", 2)
    wait_until(lambda: harness.registry.get_snapshot(user=OTHER_USER).runs)
    (root / path).chmod(0o700)
    wait_until(lambda: not harness.registry.get_snapshot(user=OTHER_USER).runs)
