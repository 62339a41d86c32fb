"""Incremental reading of append-only JSON Lines files."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_healthy_rows,
    make_llama_factory_lines,
    make_swift_lines,
    write_file,
)
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.sources import LogReader
from watcher.sources import tail

invalid_lines = st.sampled_from(["", "[]", "{}", "null", "oops", '{"step": 1}', "\0\0"])


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / SWIFT_LOG


def test_partial_line_is_read_once_complete(log_path):
    *lines, last_line = make_swift_lines(make_healthy_rows(101))
    last_text = json.dumps(last_line) + "\n"
    append_lines(log_path, [*lines, last_text[:30]])
    reader = LogReader(log_path).read_checked()
    assert len(reader.history) == 100

    append_lines(log_path, [last_text[30:]])
    reader.read_checked()
    assert reader.parsed_row_count == 1
    assert len(reader.history) == 101


def test_resume_after_partial_line_discards_later_rows(tmp_path):
    path = tmp_path / LLAMA_FACTORY_LOG
    first_rows, resumed_rows = make_healthy_rows(6), make_healthy_rows(4, seed=1)[2:]
    append_lines(path, [*make_llama_factory_lines(first_rows), '{"current_steps": 7'])
    reader = LogReader(path).read_checked()

    append_lines(path, make_llama_factory_lines(resumed_rows))
    losses = reader.read_checked().history.get_series("loss").values.tolist()
    assert losses == [row["loss"] for row in first_rows[:2] + resumed_rows]


def test_rewritten_log_is_parsed_from_start(log_path):
    append_lines(log_path, make_swift_lines(make_healthy_rows(6)))
    reader = LogReader(log_path).read_checked()

    log_path.write_text("")
    append_lines(log_path, make_swift_lines(make_healthy_rows(9, seed=1)[1:]))
    assert reader.read_checked().loss_steps == list(range(20, 100, 10))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"])
def test_windows_encoding_without_final_newline(log_path, encoding):
    text = "\r\n".join(map(json.dumps, make_swift_lines(make_healthy_rows(3))))
    write_file(log_path, text.encode(encoding))
    assert LogReader(log_path).read_checked().loss_steps == [10, 20, 30]


def test_oversized_line_preserves_earlier_rows(log_path):
    append_lines(log_path, [*make_swift_lines(make_healthy_rows(3)), "x" * 2000])
    with mock.patch.object(tail, "MAX_CHUNK_BYTES", 1000):
        reader = LogReader(log_path).read()
    assert "a line is larger than the limit" in str(reader.error)
    assert reader.loss_steps == [10, 20, 30]


def test_deeply_nested_line_preserves_earlier_rows(log_path):
    *lines, last_line = make_swift_lines(make_healthy_rows(4))
    append_lines(log_path, [*lines, last_line | {"deep": json.loads("[" * 40 + "]" * 40)}])
    reader = LogReader(log_path).read()
    assert "nested" in str(reader.error)
    assert reader.loss_steps == [10, 20, 30]


@pytest.mark.parametrize("prefix", ["\n\0", "\n\0\0\0", "{\0\0\0\n", "\0", "\0" * 4096])
def test_zero_bytes_are_not_an_encoding(log_path, prefix):
    append_lines(log_path, [prefix, *make_swift_lines(make_healthy_rows(2))])
    assert LogReader(log_path).read_checked().loss_steps == [10, 20]


@pytest.mark.parametrize(
    ("lines", "expected_reason"),
    [
        (["not json\n"], "invalid"),
        ([{"other": "format"}] * 200, "invalid"),
        ([make_begin_line(0), "not json\n"], "invalid"),
        (["\n" + "\0" * 99], "incomplete"),
        (['{"event": "beg'], "incomplete"),
        ([make_begin_line(0)], None),
        ([make_begin_line(0), '{"event": "lo'], None),
        (["not json\n", make_begin_line(0)], None),
        ([""], "incomplete"),
        (["\n\n"], "incomplete"),
    ],
)
def test_callback_log_without_rows(tmp_path, lines, expected_reason):
    append_lines(tmp_path / CALLBACK_LOG, lines)
    error = LogReader(tmp_path / CALLBACK_LOG).read().error
    assert (error and error.reason) == expected_reason


@example(["\0\0", 1], [])
@given(
    st.lists(st.integers(1, 9) | invalid_lines, max_size=25),
    st.lists(st.floats(0, 1), max_size=6),
)
def test_incremental_reads_match_fresh_reads(steps_and_invalid_lines, size_fractions):
    text, expected_rows = "", []
    for index, item in enumerate(steps_and_invalid_lines):
        if isinstance(item, str):
            text += item + "\n"
        else:
            new_row = {"step": item, "loss": index / 8}
            expected_rows = [row for row in expected_rows if row["step"] < item] + [new_row]
            text += json.dumps(make_swift_lines([new_row])[0]) + "\n"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, SWIFT_LOG)
        reader = LogReader(path)
        for fraction in [*sorted(size_fractions), 1]:
            write_file(path, text[: int(fraction * len(text))])
            incremental_cells = get_history_cells(reader.read_checked().history)
            assert incremental_cells == get_history_cells(LogReader(path).read_checked().history)
    assert incremental_cells == compute_expected_cells(expected_rows)
