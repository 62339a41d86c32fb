"""The `--keep-good` directory: its links, its permissions and its manifest."""

import errno
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.support.checkpoints import (
    MODEL_FILE,
    make_fsdp_files,
    make_trainer_files,
    make_weights,
    write_files,
    write_full_checkpoint,
)
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    make_swift_lines,
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.checkpoints.models import CopyKey
from watcher.checkpoints.store import (
    RetentionStore,
    RunIdentity,
    find_runs_by_inode,
    prepare_retention_directory,
    warn_if_different_device,
)
from watcher.errors import UserError
from watcher.storage.local import LocalStorage

NOBODY_ID = 65534
# Written by release 0.2.0. Never regenerate it.
GOLDEN_MANIFEST_PATH = Path(__file__).parents[1] / "golden/kept-0.2.0.json"
GOLDEN_MANIFEST = json.loads(GOLDEN_MANIFEST_PATH.read_text())
GOLDEN_RUN = RunIdentity("team/a", GOLDEN_MANIFEST["run_path"], GOLDEN_MANIFEST["inode"])

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="chown requires root")


def write_golden_checkpoints(directory):
    """Write the files that the golden manifest lists, with their sizes and mtimes."""
    for step, entries in GOLDEN_MANIFEST["held"].items():
        for relative_path, (_, size, mtime_ns, _, _) in entries.items():
            path = write_file(directory / f"checkpoint-{step}" / relative_path, bytes(size))
            os.utime(path, ns=(mtime_ns, mtime_ns))


def list_files(path):
    with LocalStorage().open_directory(str(path)) as directory:
        return directory.files


@pytest.fixture
def golden_directory(tmp_path):
    """A retention directory as release 0.2.0 left it."""
    write_golden_checkpoints(tmp_path / "team/a")
    shutil.copy(GOLDEN_MANIFEST_PATH, tmp_path / "team/a/.kept.json")
    return tmp_path


@pytest.fixture
def other_device_directory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def test_released_manifest_loads_every_field(golden_directory):
    store = RetentionStore(golden_directory, GOLDEN_RUN)

    actual = {
        key.label: {
            path: [file.inode, file.size, file.mtime_ns, file.owner_id, file.is_regular]
            for path, file in files.items()
        }
        for key, files in store.retained_files.items()
    }
    assert list(actual) == ["100", "200"]
    assert actual == GOLDEN_MANIFEST["held"]
    assert list(find_runs_by_inode(golden_directory, GOLDEN_RUN.inode)) == [GOLDEN_RUN]


def test_released_copies_verify_and_release(golden_directory):
    store = RetentionStore(golden_directory, GOLDEN_RUN)

    for key in (CopyKey(100), CopyKey(200)):
        assert store.is_copy_unchanged(key, list_files(store.get_copy_path(key)))
        with store.acquire_lock():
            store.release_copy(key)

    assert os.listdir(golden_directory / "team") == []


def test_written_manifest_matches_released_format(root, tmp_path):
    write_golden_checkpoints(root)
    retention_directory = tmp_path / "retained"
    retention_directory.mkdir()

    store = RetentionStore(retention_directory, GOLDEN_RUN)
    for step in (100, 200):
        original = root / f"checkpoint-{step}"
        with store.acquire_lock(create=True):
            store.create_copy(step, str(original), list_files(original))

    # Only inodes and owners depend on the machine.
    expected = json.loads(GOLDEN_MANIFEST_PATH.read_text())
    for step, entries in expected["held"].items():
        for relative_path, fields in entries.items():
            status = (root / f"checkpoint-{step}" / relative_path).stat()
            fields[0], fields[3] = status.st_ino, status.st_uid
    actual = json.loads((retention_directory / "team/a/.kept.json").read_text())
    # Compared as text, because `True == 1`.
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)
    assert list(actual) == list(expected)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        json.dumps(GOLDEN_MANIFEST | {"version": 3}),
        json.dumps(GOLDEN_MANIFEST | {"held": {"100": {MODEL_FILE: [1]}}}),
    ],
)
def test_unreadable_manifest_protects_its_files(golden_directory, content):
    (golden_directory / "team/a/.kept.json").write_text(content)

    store = RetentionStore(golden_directory, GOLDEN_RUN)
    with store.acquire_lock():
        store.release_copy(CopyKey(100))

    assert "team/a~" in store.get_copy_path(CopyKey(100))
    assert (golden_directory / "team/a/checkpoint-100" / MODEL_FILE).exists()


def test_only_linked_files_are_deleted(job, tmp_path):
    user_files = [write_file(job.get_copy_path(step) / "notes", "user") for step in (5, 200)]
    job.save_checkpoint(make_healthy_rows(10), max_steps=300)
    copy = job.get_copy_path(100)
    (copy / "link").symlink_to(tmp_path / "outside")
    (copy / "config.json").rename(tmp_path / "config.json")
    for path in (copy / "extra", copy / "config.json", tmp_path / "outside/file"):
        user_files.append(write_file(path, "user"))

    job.save_checkpoint(make_healthy_rows(20), max_steps=300)
    assert (
        "checkpoint-200 contains files that it did not create" in job.scan_and_get_error().message
    )
    job.save_checkpoint(make_healthy_rows(30), max_steps=300)

    assert [path.read_text() for path in user_files] == ["user"] * 5
    assert not list(job.retention_directory.rglob(MODEL_FILE))


def test_copies_are_not_discovered_as_runs(root, make_job):
    job = make_job(root / "retained")

    job.save_checkpoint(make_healthy_rows(10))

    assert job.retained_steps == [100]
    assert job.scanner.scan_run_names(advance_seconds=10) == ["team/a"]


def test_root_is_rejected_as_retention_directory(root, make_job):
    job = make_job(root)

    job.save_checkpoint(make_healthy_rows(10))

    assert "the run's output directory" in job.scan_and_get_error().message
    assert os.listdir(job.output_directory) == ["checkpoint-100"]


def test_same_run_names_use_separate_directories(tmp_path):
    roots = [tmp_path / "first", tmp_path / "second"]
    options = {"retention_directory": tmp_path / "retained"}
    scanner = ScanHarness(*roots, **options)
    for seed, root in enumerate(roots):
        append_lines(root / "a" / SWIFT_LOG, make_swift_lines(make_healthy_rows(5, seed)))
    scanner.scan()
    for seed, root in enumerate(roots):
        write_full_checkpoint(root / "a", make_healthy_rows(10, seed), make_trainer_files(seed))
        scanner.scan(advance_seconds=2)
    for seed, root in enumerate(roots):
        write_full_checkpoint(root / "a", make_nan_rows(10, 10, seed), make_trainer_files(NAN))
        shutil.rmtree(root / "a/checkpoint-100")

    weights_by_root = {
        Path(run.root): Path(run.last_good_checkpoint.path, MODEL_FILE).read_bytes()
        for run in ScanHarness(*roots, **options).scan().runs
    }
    assert weights_by_root == {root: make_weights(seed) for seed, root in enumerate(roots)}

    shutil.rmtree(tmp_path / "retained/a")
    assert ScanHarness(roots[1], **options).scan_run().last_good_checkpoint.is_retained


def test_deleted_retention_directory_is_recreated(job):
    for row_count in (10, 20):
        job.save_checkpoint(make_healthy_rows(row_count))
    shutil.rmtree(job.retention_directory)

    run = job.save_checkpoint(make_healthy_rows(30))

    assert job.retained_steps == [300]
    assert run.retained_bytes == run.checkpoint_bytes


def test_different_device_fails_before_first_checkpoint(make_job, other_device_directory):
    job = make_job(other_device_directory)
    lines = [make_begin_line(0), *make_callback_lines(make_healthy_rows(3))]
    append_lines(job.output_directory / CALLBACK_LOG, lines)

    error = job.scan_and_get_error()

    assert error.reason == "not_kept"
    assert "another file system" in error.message


def test_different_device_logs_warning(root, tmp_path, other_device_directory, caplog):
    warn_if_different_device(tmp_path, str(root))
    assert not caplog.messages

    warn_if_different_device(other_device_directory, str(root))
    assert "another file system" in caplog.text


def reject_links():
    return mock.patch("os.link", side_effect=PermissionError(errno.EPERM, "not permitted"))


def test_failed_link_is_reported_and_retried(job):
    with reject_links():
        job.save_checkpoint(make_healthy_rows(10))
        assert "the files' owner or root" in job.scan_and_get_error().message
    assert not (job.retention_directory / "team/a").exists()

    assert job.scanner.scan(advance_seconds=31).errors == ()
    assert job.retained_steps == [100]


def test_directory_without_link_support_is_rejected(tmp_path):
    with reject_links(), pytest.raises(UserError, match="require file system support"):
        prepare_retention_directory(tmp_path / "retained")


def test_symlinked_subdirectory_is_not_followed(job, tmp_path):
    (tmp_path / "outside").mkdir()
    job.retention_directory.mkdir()
    (job.retention_directory / "team").symlink_to(tmp_path / "outside")

    job.save_checkpoint(make_healthy_rows(10))

    assert job.scan_and_get_error().reason == "not_kept"
    assert os.listdir(tmp_path / "outside") == []


def test_file_replaced_by_symlink_is_not_linked(job, tmp_path):
    private_file, create_link = write_file(tmp_path / "private", "{}"), os.link

    def replace_and_link(name, *args, **kwargs):
        if name == "config.json":
            (job.get_original_path(100) / name).unlink()
            (job.get_original_path(100) / name).symlink_to(private_file)
        create_link(name, *args, **kwargs)

    with mock.patch("os.link", replace_and_link):
        job.save_checkpoint(make_healthy_rows(10))

    assert job.retained_steps == []
    assert private_file.stat().st_nlink == 1


@pytest.fixture
def unprivileged_checkpoint(job):
    """A checkpoint whose files and directories belong to an unprivileged user."""
    original = write_full_checkpoint(job.output_directory, make_healthy_rows(10), make_fsdp_files())
    for path in [original, *original.rglob("*")]:
        os.chown(path, NOBODY_ID, NOBODY_ID)
    return original


@pytest.mark.integration
@requires_root
def test_copy_exposes_only_owner_files(job, unprivileged_checkpoint, tmp_path):
    write_files(unprivileged_checkpoint, {"root_file": "private", "root_directory/file": "private"})
    os.chown(unprivileged_checkpoint / "root_directory/file", NOBODY_ID, NOBODY_ID)
    (unprivileged_checkpoint / "link").symlink_to(write_file(tmp_path / "private", "private"))

    job.scanner.scan()

    copy = job.get_copy_path(100)
    assert set(list_files(copy)) == {*make_fsdp_files(), STATE_FILE}
    for directory in (copy, copy / "optimizer_0"):
        assert directory.stat().st_uid == NOBODY_ID
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@pytest.mark.integration
@requires_root
def test_weights_of_another_user_are_rejected(job, unprivileged_checkpoint):
    job.scanner.scan()

    write_file(unprivileged_checkpoint / MODEL_FILE, make_weights())

    error = job.scan_and_get_error(advance_seconds=5)
    assert f"{MODEL_FILE} is a symbolic link, or another user's" in error.message
    assert not (job.get_copy_path(100) / MODEL_FILE).exists()


@pytest.mark.integration
@requires_root
def test_subdirectory_of_another_user_is_rejected(job):
    (job.retention_directory / "team").mkdir(parents=True)
    os.chown(job.retention_directory / "team", NOBODY_ID, NOBODY_ID)

    job.save_checkpoint(make_healthy_rows(10))

    assert "another user can modify" in job.scan_and_get_error().message
    assert job.retained_steps == []


def test_lock_excludes_second_store(golden_directory, monkeypatch):
    monkeypatch.setattr("watcher.checkpoints.manifest._LOCK_TIMEOUT_SECONDS", 0)
    first, second = (RetentionStore(golden_directory, GOLDEN_RUN) for _ in range(2))

    with first.acquire_lock():
        first.release_copy(CopyKey(100))
        with pytest.raises(BlockingIOError), second.acquire_lock():
            pass

    with second.acquire_lock():
        assert list(second.retained_files) == [CopyKey(200)]
