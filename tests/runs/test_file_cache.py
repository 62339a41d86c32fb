"""Each version of a file is parsed once, and no version is missed."""

from unittest import mock

from tests.support.files import (
    STATE_FILE,
    make_healthy_rows,
    make_state_json,
    write_checkpoint,
    write_file,
)
from tests.support.scanner import ScanHarness
from watcher.sources import trainer_state
from watcher.storage.local import LocalStorage


class FrozenTimestampStorage(LocalStorage):
    """A file system with whole-second timestamps, on which everything happens in one second."""

    def __init__(self, timestamp):
        self._timestamp_ns = int(timestamp) * 10**9

    def stat(self, path):
        version = super().stat(path)
        return version._replace(mtime_ns=self._timestamp_ns, ctime_ns=self._timestamp_ns)

    def is_current(self, version):
        return self.stat(version.path) == version


def test_update_reads_only_new_state_file(root, scanner):
    for row_count in range(20, 30):
        write_checkpoint(root, make_healthy_rows(row_count, seed=1), mtime=scanner.now - 99)
    write_checkpoint(root, make_healthy_rows(2), mtime=scanner.now - 9)
    scanner.scan()
    write_checkpoint(root, make_healthy_rows(3), mtime=scanner.now)

    with mock.patch.object(trainer_state, "read_state", wraps=trainer_state.read_state) as spy:
        assert scanner.scan_run().metadata.global_step == 30

    assert spy.call_count == 1


def test_rewrite_with_same_size_and_mtime(root, scanner):
    path = write_file(root / STATE_FILE, make_state_json([{"loss": 1.5}]), mtime=1e9)
    first_ctime_ns = path.stat().st_ctime_ns
    scanner.scan()

    while path.stat().st_ctime_ns == first_ctime_ns:
        write_file(path, make_state_json([{"loss": 2.5}]), mtime=1e9)

    assert scanner.scan_run().history.latest_values["loss"] == 2.5


def test_rewrite_within_timestamp_resolution(root):
    now = 1_800_000_000.5
    scanner = ScanHarness(root, now=now, storage=FrozenTimestampStorage(now))
    write_file(root / STATE_FILE, make_state_json([{"loss": 1.5}]))
    assert scanner.scan_run().history.latest_values["loss"] == 1.5

    write_file(root / STATE_FILE, make_state_json([{"loss": 2.5}]))

    assert scanner.scan_run(advance_seconds=3).history.latest_values["loss"] == 2.5
