"""Appending to, truncating and querying a history."""

import math
import pickle
from itertools import product

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.files import make_healthy_rows
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.strategies import arbitrary_rows
from watcher.config import MAX_KEY_COUNT
from watcher.history import History
from watcher.history.history import build_long_frame

short_row_lists = st.lists(
    st.fixed_dictionaries(
        {"step": st.integers(0, 4)},
        optional=dict.fromkeys(["loss", "epoch"], st.sampled_from([0.0, 1.0, math.nan, None])),
    ),
    max_size=4,
)


def count_loss_buffers(histories):
    """Return the number of distinct buffers that store the losses of `histories`."""
    return len({history.get_series("loss").values.ctypes.data for history in histories})


def assert_history_matches(history, rows):
    """Compare every query of `history` with a direct computation on `rows`."""
    assert get_history_cells(history) == compute_expected_cells(rows)
    nonzero_indices = [index for index, row in enumerate(rows) if row.get("loss") == 1]
    assert (
        history.get_series("loss").filter_finite_nonzero().row_indices.tolist() == nonzero_indices
    )
    for step in range(-1, 6):
        later_indices = [index for index, row in enumerate(rows) if row["step"] > step]
        assert history.count_rows_through(step) == min(later_indices, default=len(rows))
        equal_indices = [index for index, row in enumerate(rows) if row["step"] == step]
        assert list(history.get_rows_at_step(step)) == equal_indices


@pytest.mark.parametrize(("key", "expected"), [("^a.*$", 1), ("*", 2), ("row", 4)])
def test_keys_are_matched_literally(key, expected):
    history = History().with_rows([{"^a.*$": 1.0, "*": 2.0, "ab": 3.0, "row": 4.0}])
    assert history.get_series(key).values.tolist() == [expected]


def test_key_limit_exempts_essential_keys():
    excess_rows = [{"step": index, f"key{index}": 1.0} for index in range(3 * MAX_KEY_COUNT)]
    essential_row = {"loss": 1, "learning_rate": 2, "eval_loss": 3}
    history = History().with_rows([*excess_rows, essential_row])
    assert len(history.keys) == MAX_KEY_COUNT + len(essential_row)
    assert history.latest_values.items() >= essential_row.items()
    assert history.overflow_row_index == MAX_KEY_COUNT
    assert history.head(MAX_KEY_COUNT).overflow_row_index is None


LETTER_TRIPLES = ["".join(letters) for letters in product("abcdefghijklmno", repeat=3)]


@pytest.mark.parametrize(
    "bulk_values",
    [
        pytest.param({"eval_matrix": [[1] * 40] * 40}, id="matrix"),
        pytest.param({f"eval_matrix_{name}": [[1] * 30] * 30 for name in "abcd"}, id="matrices"),
        pytest.param({f"eval_cell_{index}_0": 1 for index in range(5000)}, id="numbered-keys"),
        pytest.param({"eval_report": dict.fromkeys(LETTER_TRIPLES, 1)}, id="dict"),
        pytest.param({f"eval_{name}": [1] * 5 for name in LETTER_TRIPLES}, id="short-lists"),
    ],
)
def test_bulk_values_displace_no_scalar(bulk_values):
    history = History().with_rows([bulk_values | {"eval_f1": 0.5}]).with_rows([{"wer": 9}])
    assert history.latest_values.items() >= {"eval_f1": 0.5, "wer": 9}.items()
    assert len(history.keys) <= 2 * MAX_KEY_COUNT


def test_key_limit_exempts_essential_patterns():
    excess_row = {f"eval_f1_class{index}": 1.0 for index in range(MAX_KEY_COUNT + 50)}
    essential_keys = ["eval_runtime", "eval_wiki_runtime", "eval_wiki_loss", "train_runtime"]
    essential_keys += ["reward", "rewards/judge/mean", "rewards/judge/std", "rewards/margins"]
    essential_row = dict.fromkeys([*essential_keys, "embedding_loss"], 2.0)
    history = History().with_rows([excess_row | essential_row])
    assert history.latest_values.items() >= essential_row.items()


@pytest.mark.parametrize(("row_count", "expected"), list(enumerate([None, 0.5, None, None, 0.7])))
def test_null_clears_latest_value(row_count, expected):
    rows = [{"reward": 0.5}, {"reward": None}, {"loss": 1}, {"reward": 0.7}]
    truncated = History().with_rows(rows).head(row_count)
    prefix = History().with_rows(rows[: min(row_count, 1)])
    for history in (
        truncated,
        prefix.with_rows(rows[1:row_count]),
        prefix.with_rows_from(truncated, len(prefix)),
    ):
        assert history.latest_values.get("reward") == expected
        assert len(history.get_null_series("reward")) == (1 if row_count >= 2 else 0)


def test_null_is_counted_but_has_no_value():
    history = History().with_rows([{"reward": 0.5}, {"reward": None}, {"reward": 0.7}])
    assert history.get_series("reward").values.tolist() == [0.5, 0.7]
    assert history.count_rows_with_key("reward") == 3


def test_append_rarely_reallocates():
    versions = [History().with_rows(make_healthy_rows(1000))]
    for row in make_healthy_rows(1200)[1000:]:
        versions.append(versions[-1].with_rows([row]))
    assert count_loss_buffers(versions) <= 3
    assert get_history_cells(versions[0]) == compute_expected_cells(make_healthy_rows(1000))


def test_repeated_merge_reuses_one_buffer():
    saved = History().with_rows(make_healthy_rows(1000))
    live = History().with_rows(make_healthy_rows(1100))
    merged = [saved.with_rows_from(live.head(row_count), 1000) for row_count in range(1001, 1100)]
    assert count_loss_buffers(merged) == 1


def test_pickle_omits_spare_capacity():
    history = History().with_rows(make_healthy_rows(1000)).with_rows([{"loss": None}])
    bytes_per_row = 5 * 8 + 4  # The step, four values and one shared row index.
    assert len(pickle.dumps(history)) < 1000 * bytes_per_row + 2000


def test_unpickled_history_accepts_new_rows():
    history = History().with_rows(make_healthy_rows(1000)).with_rows([{"loss": None}])
    restored = pickle.loads(pickle.dumps(history)).with_rows([{"epoch": 99.0}])
    assert get_history_cells(restored) == get_history_cells(history.with_rows([{"epoch": 99.0}]))
    assert len(restored.get_null_series("loss")) == 1
    assert "loss" not in restored.latest_values


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 12), short_row_lists), max_size=12))
def test_forked_versions_are_independent(forks):
    versions = [(History(), [])]
    for parent_index, row_count, new_rows in forks:
        parent, parent_rows = versions[parent_index % len(versions)]
        fork = parent.head(row_count).with_rows(new_rows)
        versions.append((fork, parent_rows[:row_count] + new_rows))
        for history, rows in versions:
            assert_history_matches(history, rows)


@given(arbitrary_rows, arbitrary_rows)
def test_append_and_head_match_list_operations(first_rows, second_rows):
    prefix = History().with_rows(first_rows)
    complete = History().with_rows(first_rows + second_rows)
    expected = compute_expected_cells(first_rows + second_rows)
    assert get_history_cells(complete) == expected
    assert get_history_cells(prefix.with_rows(second_rows)) == expected
    assert get_history_cells(prefix.with_rows_from(complete, len(first_rows))) == expected

    truncated = complete.head(len(first_rows))
    assert get_history_cells(truncated) == compute_expected_cells(first_rows)
    assert truncated.latest_values == pytest.approx(prefix.latest_values, 0, 0, nan_ok=True)


@given(st.lists(arbitrary_rows, max_size=3))
def test_long_frame_has_every_value_in_order(row_lists):
    frame = build_long_frame([History().with_rows(rows) for rows in row_lists])
    expected = [
        (history_index, *cell)
        for history_index, rows in enumerate(row_lists)
        for cell in compute_expected_cells(rows)
    ]
    assert [(*line[:-1], repr(line[-1])) for line in frame.rows()] == expected


@pytest.mark.parametrize("row_count", [0, 3])
def test_frame_schema(row_count):
    frame = History().with_rows(make_healthy_rows(row_count)).to_frame()
    assert frame.schema == {
        "row": pl.UInt32,
        "step": pl.Int64,
        "key": pl.String,
        "value": pl.Float64,
    }
