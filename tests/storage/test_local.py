import os

import pytest

from watcher.errors import ErrorReason, ReadError
from watcher.storage.base import FileType, get_file_version
from watcher.storage.local import LocalStorage, atomic_write

STORAGE = LocalStorage()


@pytest.fixture
def file_path(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    return tmp_path / "file"


def test_version_changes_on_write(file_path):
    version = STORAGE.stat(str(file_path))
    assert STORAGE.is_current(version)
    file_path.write_bytes(b"shorter")
    assert not STORAGE.is_current(version)


def test_missing_file_has_no_version(tmp_path):
    assert get_file_version(STORAGE, str(tmp_path / "missing"), now=0) is None


def test_stat_does_not_follow_symlink(file_path):
    (link_path := file_path.with_name("link")).symlink_to(file_path)
    assert STORAGE.stat(str(link_path)).file_type is FileType.SYMLINK


@pytest.mark.parametrize(
    "create_entry", [os.mkfifo, os.mkdir, lambda path: os.symlink("file", path)]
)
def test_open_rejects_irregular_file(file_path, create_entry):
    create_entry(path := file_path.with_name("entry"))
    with pytest.raises(ReadError) as raised:
        STORAGE.open_file(str(path))
    assert raised.value.reason is ErrorReason.NOT_A_FILE


def test_open_rejects_symlinked_parent(file_path, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path)
    with pytest.raises(FileNotFoundError):
        STORAGE.open_file(str(tmp_path / "alias/file"))


@pytest.mark.parametrize("path", ["link", "link/child"])
def test_listing_rejects_symlink(tmp_path, path):
    (tmp_path / "target/child").mkdir(parents=True)
    (tmp_path / "link").symlink_to("target")
    expected_errors = FileNotFoundError, NotADirectoryError
    with pytest.raises(expected_errors), LocalStorage().open_directory(str(tmp_path / path)):
        pass


def test_range_read(file_path, tmp_path):
    with STORAGE.open_directory(str(tmp_path)) as directory, directory.open_ranges("file") as read:
        assert read(3, 4) == b"3456"


def test_hard_link_does_not_change_listing(file_path, tmp_path_factory):
    with STORAGE.open_directory(str(file_path.parent)) as before:
        os.link(file_path, tmp_path_factory.mktemp("links") / "link")
        with STORAGE.open_directory(str(file_path.parent)) as after:
            assert after.files == before.files


def test_failed_atomic_write_keeps_old_content(file_path):
    def write_and_fail():
        with atomic_write(file_path) as stream:
            stream.write(b"partial")
            raise RuntimeError

    with pytest.raises(RuntimeError):
        write_and_fail()
    assert file_path.read_bytes() == b"0123456789"
    assert os.listdir(file_path.parent) == ["file"]
