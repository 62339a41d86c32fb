"""Diffing two histories, and classifying the change between two states."""

import json
import math
import subprocess
import sys
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.daemon import REPOSITORY_ROOT
from tests.support.files import make_healthy_rows, make_state_json, write_file
from tests.support.release import extract_release
from watcher.history import History, diff
from watcher.history.diff import ChangeType, HistoryDiff, classify_change, diff_histories
from watcher.sources.trainer_state import read_state
from watcher.storage.base import FileVersion
from watcher.storage.local import LocalStorage

ROWS = make_healthy_rows(20)
OTHER_ROWS = make_healthy_rows(30, seed=1)

# Reads the arguments of one diff from each line of its input, and prints the result.
RELEASE_DIFF_SCRIPT = """
import json, sys
from watcher.history import History
from watcher.history.comparison import compare
for line in sys.stdin:
    left_rows, right_rows, after_step = json.loads(line)
    result = compare(History().extended(left_rows), History().extended(right_rows), after_step)
    print(json.dumps(result), flush=True)
"""

# Some are equal within the absolute or the relative tolerance, and 1e39 overflows float32.
metric_values = st.sampled_from(
    [0.0, 5e-9, 3e-8, 1.0, 1 + 1e-7, 1 + 1e-6, 1e39, math.inf, -math.inf, math.nan]
)
metrics = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(["loss", "eval_loss", "epoch", "custom"], metric_values)
)
after_steps = st.just(-(2**62)) | st.integers(-1, 8)


@st.composite
def draw_related_row_lists(draw):
    """Return two mutated copies of one list of rows, so that most steps are aligned."""
    step, rows = 0, []
    for increment in draw(st.lists(st.sampled_from([1, 1, 1, 1, 1, 2, 0, -1]), max_size=10)):
        step += increment
        rows.append({"step": step, **draw(metrics)})

    def draw_mutated_copy():
        mutated_rows = []
        for row in rows:
            match draw(st.sampled_from(["keep"] * 12 + ["edit", "edit", "delete", "repeat"])):
                case "keep":
                    mutated_rows.append(row)
                case "edit":
                    mutated_rows.append({key: draw(metric_values) for key in row})
                    mutated_rows[-1]["step"] = row["step"]
                case "repeat":
                    mutated_rows += [row, row | draw(metrics)]
        return mutated_rows[: draw(st.none() | st.integers(0, 10))]

    return draw_mutated_copy(), draw_mutated_copy()


def diff_rows(left_rows, right_rows, after_step=-1):
    return diff_histories(
        History().with_rows(left_rows), History().with_rows(right_rows), after_step
    )


def compute_expected_diff(left_rows, right_rows, after_step):
    """Compute the diff in plain Python."""

    def group_values(rows):
        values_by_key_and_step = defaultdict(list)
        for row in rows:
            for key in row.keys() - {"step", "epoch"}:
                with np.errstate(over="ignore"):
                    values_by_key_and_step[key, row["step"]].append(float(np.float32(row[key])))
        return values_by_key_and_step

    def are_close(left_value, right_value):
        are_both_nan = math.isnan(left_value) and math.isnan(right_value)
        return are_both_nan or math.isclose(left_value, right_value, rel_tol=2**-22, abs_tol=1e-8)

    left, right = group_values(left_rows), group_values(right_rows)
    shared_keys = {key for key, _ in left} & {key for key, _ in right}
    compared_keys = shared_keys - {"custom"} or shared_keys
    matching_steps, conflict_steps = [], []
    for key, step in left.keys() & right.keys():
        if key in compared_keys and step > after_step:
            is_match = any(
                are_close(left[key, step][left_index], right[key, step][right_index])
                for left_index, right_index in [(-1, -1), (0, -1), (-1, 0)]
            )
            (matching_steps if is_match else conflict_steps).append(step)
    first_conflict_step = min(conflict_steps, default=math.inf)
    common_steps = [step for step in matching_steps if step < first_conflict_step]
    return HistoryDiff(max(common_steps, default=None), min(conflict_steps, default=None))


def write_and_read_state(path, rows, base_state=None, **metadata):
    write_file(path, make_state_json(rows, **metadata))
    return read_state(LocalStorage(), FileVersion(str(path)), base_state)


@pytest.fixture(scope="module")
def release_diff(tmp_path_factory):
    """A function like `diff_rows` that runs in release 0.2.0."""
    with subprocess.Popen(
        [sys.executable, "-c", RELEASE_DIFF_SCRIPT],
        cwd=extract_release(tmp_path_factory.mktemp("diff") / "release"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def request_diff(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return HistoryDiff(*json.loads(process.stdout.readline()))

        yield request_diff


@given(draw_related_row_lists(), after_steps)
def test_diff_matches_plain_computation(row_lists, after_step):
    assert diff_rows(*row_lists, after_step) == compute_expected_diff(*row_lists, after_step)


@pytest.mark.slow
@given(draw_related_row_lists(), after_steps)
def test_diff_matches_release(release_diff, row_lists, after_step):
    assert diff_rows(*row_lists, after_step) == release_diff(*row_lists, after_step)


@pytest.mark.parametrize(
    ("right_rows", "expected"),
    [
        pytest.param(ROWS[:10] + OTHER_ROWS[10:20], HistoryDiff(100, 110), id="same-length"),
        pytest.param(ROWS[:5], HistoryDiff(50, None), id="prefix"),
        pytest.param(ROWS[15:] + OTHER_ROWS[20:], HistoryDiff(200, None), id="overlap"),
    ],
)
def test_aligned_steps_skip_join(right_rows, expected):
    with mock.patch.object(diff, "_compare_by_join", autospec=True) as compare_by_join:
        assert diff_rows(ROWS, right_rows) == expected
    compare_by_join.assert_not_called()


@pytest.mark.parametrize("eval_loss", [1.0, 2.0])
def test_repeated_step_matches_either_value(eval_loss):
    left_rows = [*ROWS, {"step": 200, "eval_loss": 1.0}, {"step": 200, "eval_loss": 2.0}]
    right_rows = [*ROWS, {"step": 200, "eval_loss": eval_loss}]
    assert diff_rows(left_rows, right_rows) == HistoryDiff(200, None)


@pytest.mark.parametrize("use_hash", [True, False], ids=["hash", "no-hash"])
@pytest.mark.parametrize(
    ("new_rows", "expected"),
    [
        pytest.param(ROWS, None, id="unchanged"),
        pytest.param(ROWS + OTHER_ROWS[20:], ChangeType.APPEND, id="append"),
        pytest.param(ROWS[:10], ChangeType.REWIND, id="truncation"),
        pytest.param(ROWS[:10] + OTHER_ROWS[10:], ChangeType.REWIND, id="resume"),
        pytest.param(OTHER_ROWS, ChangeType.REPLACEMENT, id="restart"),
        pytest.param(OTHER_ROWS[20:], ChangeType.REPLACEMENT, id="disjoint"),
    ],
)
def test_change_classification(tmp_path, new_rows, expected, use_hash):
    previous = write_and_read_state(tmp_path / "previous", ROWS)
    current = write_and_read_state(tmp_path / "current", new_rows, previous if use_hash else None)
    assert classify_change(previous, current) is expected


@pytest.mark.parametrize(
    ("global_step", "expected"), [(5, ChangeType.APPEND), (10, ChangeType.REPLACEMENT)]
)
def test_change_from_empty_state(tmp_path, global_step, expected):
    previous = write_and_read_state(tmp_path / "previous", [], global_step=global_step)
    current = write_and_read_state(tmp_path / "current", ROWS)
    assert classify_change(previous, current) is expected


def test_append_only_run_does_not_import_polars(root):
    script = """
import sys
from pathlib import Path
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.scanner import ScanHarness

root = Path(sys.argv[1])
scanner = ScanHarness(root)
for row_count in (10, 20, 30):
    write_checkpoint(root, make_healthy_rows(row_count))
    assert len(scanner.scan_run().history) == row_count
print("polars" in sys.modules)
write_checkpoint(root, make_healthy_rows(40, seed=1))
scanner.scan()
print("polars" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, root], cwd=REPOSITORY_ROOT)
    imported_by_appends, imported_by_replacement = output.split()
    assert imported_by_appends == b"False"
    assert imported_by_replacement == b"True"
