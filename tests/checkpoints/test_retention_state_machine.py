"""Random attempts, rotation, kills and disk pressure, monitored by two daemons."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.checkpoints import (
    MODEL_FILE,
    make_trainer_files,
    make_weights,
    omit_files,
    truncate_entry,
    write_files,
    write_full_checkpoint,
)
from tests.support.files import NAN, STATE_FILE, make_healthy_rows, make_nan_rows
from tests.support.scanner import ScanHarness
from watcher.checkpoints.manifest import iter_manifests
from watcher.storage.local import LocalStorage

DAEMON_INDEXES = st.sampled_from([0, 1])


class DaemonKilled(BaseException):
    pass


class RetentionMachine(RuleBasedStateMachine):
    """A job with `save_total_limit=1`. A checkpoint's weights identify its attempt and step."""

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp()).resolve()
        self.output_directory = self.directory / "runs/a"
        self.output_directory.mkdir(parents=True)
        self.retention_directory = self.directory / "retained"
        self.now = time.time()
        self.is_disk_full = False
        self.scanners = [self.create_scanner(), self.create_scanner()]
        self.seed = self.row_count = self.nan_count = 0
        self.good_steps = {}  # The last good step of each attempt, by seed.

    def teardown(self):
        shutil.rmtree(self.directory)

    def create_scanner(self):
        return ScanHarness(
            self.output_directory.parent, retention_directory=self.retention_directory
        )

    def scan_with(self, index):
        scanner = self.scanners[index]
        scanner.now = self.now = self.now + 10
        free_bytes = 0 if self.is_disk_full else 10**12
        with mock.patch.object(LocalStorage, "get_free_bytes", return_value=free_bytes):
            snapshot = scanner.scan()
        assert [
            error for error in snapshot.errors if error.reason in ("not_kept", "internal")
        ] == []
        runs = snapshot.runs if self.row_count else ()  # An emptied run keeps its last snapshot.
        for checkpoint in filter(None, (run.last_good_checkpoint for run in runs)):
            path = Path(checkpoint.path)
            assert {*make_trainer_files(), STATE_FILE} <= set(os.listdir(path))
            expected = {make_weights(seed * 10_000 + checkpoint.step) for seed in self.good_steps}
            assert (path / MODEL_FILE).read_bytes() in expected
        return snapshot

    def write_next_checkpoint(self, contents):
        self.now += 100
        if self.nan_count:
            rows = make_nan_rows(self.row_count, self.nan_count, self.seed)
        else:
            rows = make_healthy_rows(self.row_count, self.seed)
        return write_full_checkpoint(self.output_directory, rows, contents, self.now)

    def rotate_checkpoints(self, latest):
        for path in set(self.output_directory.iterdir()) - {latest}:
            shutil.rmtree(path)

    @precondition(lambda self: not self.nan_count)
    @rule(
        index=DAEMON_INDEXES, killed_call=st.sampled_from([None, None, "link", "rename", "unlink"])
    )
    def save_good_checkpoint(self, index, killed_call):
        self.row_count += 10
        step = self.good_steps[self.seed] = self.row_count * 10
        latest = self.write_next_checkpoint(make_trainer_files(self.seed * 10_000 + step))
        if killed_call:
            with mock.patch.object(os, killed_call, side_effect=DaemonKilled):
                self.scanners[index].now = self.now
                self.scanners[index].scan()
            self.scanners[index] = self.create_scanner()
        self.rotate_checkpoints(latest)

        assert self.scan_with(index).runs[0].last_good_checkpoint.step == step
        if self.is_disk_full:  # An earlier attempt's copy is released once this one reaches it.
            self.good_steps = {
                seed: other for seed, other in self.good_steps.items() if other > step
            } | {self.seed: step}

    @precondition(lambda self: self.row_count)
    @rule(index=DAEMON_INDEXES)
    def save_nan_checkpoint(self, index):
        self.nan_count += 7
        self.rotate_checkpoints(self.write_next_checkpoint(make_trainer_files(NAN)))

        assert self.scan_with(index).runs[0].last_good_checkpoint.step == self.row_count * 10

    @precondition(lambda self: self.row_count and not self.nan_count)
    @rule(index=DAEMON_INDEXES, damage=st.sampled_from([omit_files, truncate_entry, None]))
    def kill_job_during_save(self, index, damage):
        rows, files = make_healthy_rows(self.row_count + 3, self.seed), make_trainer_files(-1)
        self.now += 100
        path = self.output_directory / f"checkpoint-{rows[-1]['step']}"
        shutil.rmtree(path, ignore_errors=True)
        if damage:
            write_full_checkpoint(self.output_directory, rows, damage(files, MODEL_FILE), self.now)
        else:
            write_files(path, files, self.now)

        assert self.scan_with(index).runs[0].last_good_checkpoint.step == self.row_count * 10

    @precondition(lambda self: self.row_count)
    @rule()
    def start_new_attempt(self):
        self.rotate_checkpoints(None)
        self.seed, self.row_count, self.nan_count = self.seed + 1, 0, 0
        self.now += 3600

    @rule(index=DAEMON_INDEXES, should_restart=st.booleans())
    def scan_again(self, index, should_restart):
        if should_restart:
            self.scanners[index] = self.create_scanner()
        self.scan_with(index)

    @rule()
    def toggle_full_disk(self):
        self.is_disk_full = not self.is_disk_full
        if self.is_disk_full and self.row_count:
            step = self.row_count * 10
            self.good_steps = {
                seed: other for seed, other in self.good_steps.items() if other > step
            } | {self.seed: step}

    @invariant()
    def check_last_good_checkpoints_exist(self):
        paths = self.retention_directory.glob(f"a/checkpoint-*/{MODEL_FILE}")
        retained_weights = {path.read_bytes() for path in paths}
        for seed, step in self.good_steps.items():
            assert make_weights(seed * 10_000 + step) in retained_weights

    @invariant()
    def check_manifest_lists_every_copy(self):
        labels = {
            f"checkpoint-{label}"
            for _, manifest, _ in iter_manifests(self.retention_directory)
            for label in manifest.entries_by_label
        }
        assert {path.name for path in self.retention_directory.glob("a/checkpoint-*")} <= labels


@pytest.mark.slow
def test_last_good_checkpoint_is_never_lost():
    max_examples = int(os.environ.get("EXAMPLES", "20"))
    options = settings(
        max_examples=max_examples,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(RetentionMachine, settings=options)
