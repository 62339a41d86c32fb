import shutil

import pytest

from tests.support.checkpoints import write_full_checkpoint
from tests.support.scanner import ScanHarness


class RotatingJob:
    """A job with `save_total_limit=1`, and a scanner with `--keep-good` that monitors it."""

    def __init__(self, root, retention_directory):
        self.root = root
        self.retention_directory = retention_directory
        self.output_directory = root / "team/a"
        self.restart_scanner()

    @property
    def retained_steps(self):
        copies = self.retention_directory.glob("team/a/checkpoint-*")
        return sorted(int(path.name.removeprefix("checkpoint-").split("~")[0]) for path in copies)

    def restart_scanner(self, **options):
        directory = self.retention_directory
        self.scanner = ScanHarness(self.root, retention_directory=directory, **options)

    def save_checkpoint(self, rows, contents=None, **metadata):
        """Write a checkpoint, delete all others, and return the run after a scan."""
        self.scanner.now += 10
        latest = write_full_checkpoint(
            self.output_directory, rows, contents, self.scanner.now, **metadata
        )
        for path in set(self.output_directory.glob("checkpoint-*")) - {latest}:
            shutil.rmtree(path)
        return self.scanner.scan_run()

    def get_original_path(self, step):
        return self.output_directory / f"checkpoint-{step}"

    def get_copy_path(self, step):
        return self.retention_directory / f"team/a/checkpoint-{step}"

    def scan_and_get_error(self, advance_seconds=0):
        """Scan, and return the only error."""
        (error,) = self.scanner.scan(advance_seconds).errors
        return error


@pytest.fixture
def make_job(root):
    return lambda retention_directory: RotatingJob(root, retention_directory)


@pytest.fixture
def job(make_job, tmp_path):
    return make_job(tmp_path / "retained")
