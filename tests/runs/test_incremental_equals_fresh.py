"""After any sequence of file operations, an incremental scan equals a fresh one."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.events import EventWriter
from tests.support.files import (
    CALLBACK_LOG,
    NAN,
    STATE_FILE,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_state_json,
    make_swift_lines,
    write_checkpoint,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.runs import DAY
from tests.support.scanner import ScanHarness
from watcher.config import Shard

pytestmark = pytest.mark.slow


def assert_runs_equal(incremental_run, fresh_run):
    assert get_history_cells(incremental_run.history) == get_history_cells(fresh_run.history)
    assert incremental_run.metadata == fresh_run.metadata
    assert incremental_run.findings == fresh_run.findings
    assert incremental_run.last_good_checkpoint == fresh_run.last_good_checkpoint


def is_strict_prefix(rows, other_rows):
    """Compare by JSON text, in which NaN equals NaN."""
    prefix_json = json.dumps(other_rows[: len(rows)], sort_keys=True)
    return len(other_rows) > len(rows) and prefix_json == json.dumps(rows, sort_keys=True)


class JobMachine(RuleBasedStateMachine):
    """A simulated job under `root`. `rows` is the history of its current attempt."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.job_time = time.time() - 5000
        self.scanner = ScanHarness(self.root)
        self.rows = []
        self.rows_by_checkpoint_step = {}
        self.total_row_count = 0  # Of all attempts.

    def teardown(self):
        shutil.rmtree(self.root)

    @property
    def step(self):
        return self.rows[-1]["step"] if self.rows else 0

    def advance_time(self):
        self.job_time += 1
        return self.job_time

    def generate_rows(self, row_count, is_nan):
        """Extend `rows` and return the new ones. No two are equal, as in a nondeterministic job."""
        start_index = len(self.rows)
        for _ in range(row_count):
            self.total_row_count += 1
            step, unique_value = self.step + 10, 1 / self.total_row_count
            grad_norm = NAN if is_nan else 1.0
            self.rows.append({"step": step, "loss": 2 + unique_value, "grad_norm": grad_norm})
            if step % 30 == 0:
                self.rows.append({"step": step, "eval_loss": unique_value})
        return self.rows[start_index:]

    def restore_checkpoint(self, resume_step):
        """Rewind `rows` to `resume_step`, and stop offering the later checkpoints for a resume."""
        self.rows_by_checkpoint_step = {
            step: rows for step, rows in self.rows_by_checkpoint_step.items() if step <= resume_step
        }
        self.rows = list(self.rows_by_checkpoint_step.get(resume_step, []))

    def assert_history_equals(self, expected_rows, compare_fresh=True):
        run = self.scanner.scan_run()
        assert get_history_cells(run.history) == compute_expected_cells(expected_rows)
        if compare_fresh:
            assert_runs_equal(run, ScanHarness(self.root).scan_run())


class CheckpointMachine(JobMachine):
    """A job that writes only state files, which are also deleted and truncated."""

    expected_rows = None
    is_expected_state_on_disk = True

    @rule(
        row_count=st.integers(0, 6),
        is_nan=st.booleans(),
        destination=st.sampled_from(["checkpoint", "renamed", "", "last-checkpoint"]),
    )
    def write_state(self, row_count, is_nan, destination):
        self.generate_rows(row_count, is_nan)
        content = make_state_json(self.rows, epoch=1 / (1 + self.total_row_count))
        checkpoint_name = f"checkpoint-{self.step}"
        if destination == "renamed" and not (self.root / checkpoint_name).exists():
            staging_directory = self.root / f"tmp-{checkpoint_name}"
            write_file(staging_directory / STATE_FILE, content, self.advance_time())
            self.scanner.scan()
            staging_directory.rename(self.root / checkpoint_name)
        else:
            name = checkpoint_name if destination in ("checkpoint", "renamed") else destination
            write_file(self.root / name / STATE_FILE, content, self.advance_time())
        histories = self.read_valid_histories()
        self.expected_rows = next(
            rows
            for rows in histories
            if not any(is_strict_prefix(rows, other_rows) for other_rows in histories)
        )
        self.is_expected_state_on_disk = True

    @rule(fraction=st.floats(0, 1))
    def rewind_history(self, fraction):
        self.rows = self.rows[: int(fraction * len(self.rows))]

    @precondition(lambda self: any(self.root.rglob(STATE_FILE)))
    @rule(data=st.data(), remaining_fraction=st.none() | st.floats(0, 0.9))
    def delete_or_truncate_state(self, data, remaining_fraction):
        paths = sorted(self.root.rglob(STATE_FILE))
        path = paths[data.draw(st.integers(0, len(paths) - 1))]
        if remaining_fraction is None:
            path.unlink()
        else:
            length = int(remaining_fraction * path.stat().st_size)
            write_file(path, path.read_text()[:length], self.advance_time())
        self.is_expected_state_on_disk = False

    @invariant()
    def check_current_state(self):
        if self.expected_rows is not None:
            self.assert_history_equals(self.expected_rows, self.is_expected_state_on_disk)

    def read_valid_histories(self):
        """Return the rows of each state file that is valid JSON, latest first."""
        paths = self.root.rglob(STATE_FILE)
        histories = []
        for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
            try:
                histories.append(json.loads(path.read_text())["log_history"])
            except ValueError:
                continue
        return histories


class CallbackLogMachine(JobMachine):
    """A job with the callback, whose history must always equal that of its current attempt."""

    def __init__(self):
        super().__init__()
        self.append_to_log([make_begin_line(0, self.advance_time())])

    def append_to_log(self, lines):
        append_lines(self.root / CALLBACK_LOG, lines, mtime=self.job_time)

    @rule(row_count=st.integers(1, 5), is_nan=st.booleans())
    def log_rows(self, row_count, is_nan):
        new_rows = self.generate_rows(row_count, is_nan)
        self.append_to_log(make_callback_lines(new_rows, self.advance_time()))

    @precondition(lambda self: self.rows)
    @rule()
    def write_state(self):
        write_checkpoint(self.root, self.rows, mtime=self.advance_time())
        self.rows_by_checkpoint_step[self.step] = list(self.rows)

    @rule(data=st.data(), has_partial_line=st.booleans())
    def resume_job(self, data, has_partial_line):
        step = data.draw(st.sampled_from([0, *self.rows_by_checkpoint_step]))
        self.restore_checkpoint(step)
        last_line = '{"event": "lo\n' if has_partial_line else "\n"
        self.append_to_log([last_line, make_begin_line(step, self.advance_time())])

    @invariant()
    def check_current_attempt(self):
        self.assert_history_equals(self.rows)


class MultiSourceMachine(JobMachine):
    """A job with any set of live logs, scanned incrementally, freshly, in shards and as a copy."""

    @initialize(
        log_formats=st.sets(st.sampled_from(["callback", "swift", "events"])),
        name_template=st.sampled_from(["checkpoint-{}", "global_step{}"]),
    )
    def start_job(self, log_formats, name_template):
        self.log_formats = log_formats
        self.name_template = name_template
        self.output_directory = self.root / "job"
        self.job_time -= 40 * DAY
        self.are_rows_on_disk = False
        self.begin_attempt()

    def begin_attempt(self):
        self.job_time += 2000
        if "callback" in self.log_formats:
            begin_line = make_begin_line(self.step, self.job_time)
            append_lines(self.output_directory / CALLBACK_LOG, [begin_line], self.job_time)
        if "events" in self.log_formats:
            self.event_writer = EventWriter(self.output_directory, start_time=self.job_time)
        self.log_rows(1, is_nan=False)

    @rule(row_count=st.integers(1, 4), is_nan=st.booleans())
    def log_rows(self, row_count, is_nan):
        new_rows, mtime = self.generate_rows(row_count, is_nan), self.advance_time()
        for row in new_rows:
            row["epoch"] = row["step"] / 100
        if "callback" in self.log_formats:
            lines = make_callback_lines(new_rows, mtime)
            append_lines(self.output_directory / CALLBACK_LOG, lines, mtime)
        if "swift" in self.log_formats:
            append_lines(self.output_directory / SWIFT_LOG, make_swift_lines(new_rows), mtime)
        if "events" in self.log_formats:
            self.event_writer.wall_time = mtime
            os.utime(self.event_writer.write_rows(new_rows).path, (mtime, mtime))
        self.are_rows_on_disk = bool(self.log_formats)

    @rule()
    def write_state(self):
        path = self.output_directory / self.name_template.format(self.step) / STATE_FILE
        write_file(path, make_state_json(self.rows), self.advance_time())
        self.rows_by_checkpoint_step[self.step] = list(self.rows)
        self.are_rows_on_disk = True

    @rule(data=st.data())
    def resume_job(self, data):
        steps = list(self.rows_by_checkpoint_step)
        # A directory with any other name belongs to the run only if it shares the run's history.
        steps = [0, *steps] if self.name_template.startswith("checkpoint") else steps[1:]
        if steps:
            self.restore_checkpoint(data.draw(st.sampled_from(steps)))
            self.begin_attempt()

    @precondition(lambda self: self.are_rows_on_disk)
    @rule()
    def check_copy(self):
        with tempfile.TemporaryDirectory() as copy_root:
            shutil.copytree(self.output_directory, Path(copy_root, "job"))
            self.assert_history_is_close(ScanHarness(copy_root).scan_run())

    @precondition(lambda self: self.are_rows_on_disk)
    @invariant()
    def check_latest_attempt(self):
        incremental_run = self.scanner.scan_run()
        shard_scanners = [ScanHarness(self.root, shard=Shard(index, 2)) for index in range(2)]
        (fresh_run,) = [run for scanner in shard_scanners for run in scanner.scan().runs]
        self.assert_history_is_close(incremental_run)
        assert_runs_equal(incremental_run, fresh_run)

    def assert_history_is_close(self, run):
        """Compare values approximately, since ms-swift logs and event files round them."""
        actual, expected = get_history_cells(run.history), compute_expected_cells(self.rows)
        assert [cell[:3] for cell in actual] == [cell[:3] for cell in expected]
        expected_values = pytest.approx([float(cell[3]) for cell in expected], nan_ok=True)
        assert [float(cell[3]) for cell in actual] == expected_values


TestCheckpoints = CheckpointMachine.TestCase
TestCallbackLog = CallbackLogMachine.TestCase
TestMultipleSources = MultiSourceMachine.TestCase
TestCheckpoints.settings = TestCallbackLog.settings = TestMultipleSources.settings = settings(
    max_examples=settings().max_examples // 3, stateful_step_count=20
)
