"""Extracting numbers from log rows."""

import math
import tracemalloc

import pytest

from watcher.history import History


def test_non_numeric_values_are_skipped():
    row = {"loss": 1, "note": "hi", "none": None, "flag": True}
    assert History().with_rows([row]).latest_values == {"loss": 1}


def test_strings_and_huge_integers_are_converted():
    row = {"huge": 10**400, "text": "1e-3"}
    assert History().with_rows([row]).latest_values == {"huge": math.inf, "text": 0.001}


def test_nested_values_are_flattened():
    row = {"eval_f1": {"a b": 0.5}, "bleu": [1, 2]}
    assert History().with_rows([row]).latest_values == {
        "eval_f1/a b": 0.5,
        "bleu/0": 1,
        "bleu/1": 2,
    }


def test_long_list_is_skipped():
    row = {"loss": 1.5, "per_sample": [0.5] * 500}
    assert History().with_rows([row]).latest_values == {"loss": 1.5}


def test_large_matrix_is_skipped():
    history = History().with_rows([{"loss": 1.5, "eval_matrix": [[1] * 32] * 32}])
    assert history.latest_values == {"loss": 1.5}
    assert history.overflow_row_index is None


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([{"k" * 3000: [[[1] * 100] * 100] * 10}], id="nested-lists"),
        pytest.param([{"k" * 100_000: dict.fromkeys(map(str, range(900)), 1)}], id="long-key"),
        pytest.param([{f"{index:200}": [1] * 100 for index in range(1000)}], id="many-lists"),
        pytest.param([{f"{index:200}": [[1] * 30] * 30} for index in range(90)], id="many-rows"),
    ],
)
def test_flattening_takes_bounded_memory(stack, rows):
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    history = History().with_rows([*rows, {"step": 7, "loss": 1}])
    _, peak_bytes = tracemalloc.get_traced_memory()
    assert peak_bytes < 40 << 20
    assert history.get_series("loss").row_indices.tolist() == [len(rows)]


def test_missing_step_is_forward_filled():
    history = History().with_rows([{"step": 5, "loss": 1}, {"loss": 1.5}])
    assert history.get_series("loss").steps.tolist() == [5, 5]
