"""Everything that reads a run goes through `Storage`."""

from dataclasses import dataclass

from tests.support.checkpoints import write_full_checkpoint
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
)
from tests.support.scanner import ScanHarness
from watcher.reporting.serialization import serialize_runs
from watcher.storage.local import LocalStorage

VIRTUAL_ROOT = "/virtual/runs"


@dataclass
class VirtualEntry:
    name: str
    path: str
    is_directory: bool

    def is_dir(self, *, follow_symlinks):
        return self.is_directory

    def is_symlink(self):
        return False


class VirtualStorage:
    """Shows `root` at `VIRTUAL_ROOT`, where a direct call to the file system finds nothing."""

    def __init__(self, root):
        self._root, self._local = str(root), LocalStorage()
        self.get_owner_name = self._local.get_owner_name

    def _to_local_path(self, path):
        return path.replace(VIRTUAL_ROOT, self._root, 1)

    def stat(self, path):
        return self._local.stat(self._to_local_path(path))._replace(path=path)

    def is_current(self, version):
        return self._local.is_current(version._replace(path=self._to_local_path(version.path)))

    def list_directory(self, path):
        for entry in self._local.list_directory(self._to_local_path(path)):
            yield VirtualEntry(entry.name, f"{path}/{entry.name}", entry.is_dir())

    def open_file(self, path):
        return self._local.open_file(self._to_local_path(path))

    def open_directory(self, path, name_pattern=None):
        return self._local.open_directory(self._to_local_path(path), name_pattern)

    def resolve_path(self, path, *, strict=True):
        return path

    def get_free_bytes(self, path):
        return None


def test_other_storage_gives_same_result(root):
    write_full_checkpoint(root / "nan", make_healthy_rows(20))
    write_full_checkpoint(root / "nan", make_nan_rows(20, 5))
    lines = [make_begin_line(0), *make_callback_lines(make_healthy_rows(8))]
    append_lines(root / "team/live" / CALLBACK_LOG, lines)
    local = ScanHarness(root)
    virtual = ScanHarness(VIRTUAL_ROOT, now=local.now, storage=VirtualStorage(root))

    expected = serialize_runs(local.scan()).replace(str(root), VIRTUAL_ROOT)

    assert f"{VIRTUAL_ROOT}/nan/checkpoint-200" in expected
    assert serialize_runs(virtual.scan()) == expected
