"""Reading `trainer_state.json`, completely and incrementally."""

import json
import math
import os
import tempfile
from pathlib import Path
from unittest import mock

import jiter
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.files import STATE_FILE, make_healthy_rows, make_state_json, write_file
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.strategies import arbitrary_rows, arbitrary_values
from watcher.config import MAX_FILE_BYTES
from watcher.errors import ErrorReason, ReadError
from watcher.sources import trainer_state
from watcher.sources.trainer_state import read_state, read_state_tail
from watcher.storage.base import FileVersion
from watcher.storage.local import LocalStorage

ROWS = [*make_healthy_rows(40), {"step": 400, "eval_loss": math.nan, "note": "é"}]
STATE_JSON = make_state_json(ROWS)
DOCUMENT = json.loads(STATE_JSON)

dump_options = st.sampled_from([{"indent": 2}, {"indent": 0}, {}, {"separators": (",", ":")}])
# The relative position of one character, and its replacement.
corruptions = st.tuples(st.floats(0, 1), st.sampled_from(["", ",", "]", "}", "{", '"', "7"]))


def read_path(path, base_state=None):
    return read_state(LocalStorage(), FileVersion(str(path)), base_state)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(STATE_JSON, id="original"),
        pytest.param(STATE_JSON.encode("utf-8-sig"), id="bom"),
        pytest.param(STATE_JSON.replace("\n", "\r\n"), id="crlf"),
        pytest.param(STATE_JSON.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(STATE_JSON.encode("utf-16-be"), id="utf-16-without-bom"),
        pytest.param(json.dumps(DOCUMENT, ensure_ascii=False).encode("cp1252"), id="ansi"),
        pytest.param(json.dumps(DOCUMENT, separators=(",", ":")), id="minified"),
        pytest.param(json.dumps(DOCUMENT, indent="\t"), id="tabs"),
        pytest.param(json.dumps(dict(reversed(DOCUMENT.items()))), id="reordered"),
        pytest.param(json.dumps({"a": "x" * 99_999, **DOCUMENT}), id="long-header"),
        pytest.param(json.dumps({"a": {"log_history": [{}]}, **DOCUMENT}), id="nested-history-key"),
        pytest.param(make_state_json(ROWS, best_model_checkpoint="\udcff"), id="path-not-utf-8"),
        pytest.param(
            "\n".join(f"| {line.strip()} | |" for line in STATE_JSON.splitlines()),
            id="markdown-table",
        ),
    ],
)
def test_encoding_and_formatting_variants(tmp_path, content):
    state = read_path(write_file(tmp_path / STATE_FILE, content))
    assert get_history_cells(state.history) == compute_expected_cells(ROWS)
    assert state.metadata.global_step == 400
    assert state.metadata.max_steps == 100_000


@pytest.mark.parametrize(
    ("content", "expected_reason", "expected_message"),
    [
        ("", "incomplete", "is empty"),
        (STATE_JSON[:-40], "incomplete", "truncated"),
        ("\0" * 4096, "incomplete", "zero bytes"),
        (STATE_JSON[:2000] + "\0" * 999, "incomplete", "zero bytes"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "lfs_pointer", "Git LFS"),
        (STATE_JSON.replace('  "max', '<<<<<<< HEAD\n  "max'), "invalid", "merge conflict"),
        ("<!DOCTYPE html><html></html>", "invalid", "HTML"),
        ("[1, 2]", "invalid", "no log_history list"),
        ('{"log_history": 3}', "invalid", "no log_history list"),
        ('{"log_history": [1, 2]}', "invalid", "not a list of objects"),
        (STATE_JSON.replace('"loss":', '"loss"', 1), "invalid", "at line 8"),
        (STATE_JSON + STATE_JSON, "invalid", "extra data"),
        ("password=hunter2", "invalid", "not valid JSON"),
        ('{"log_history": [{"a": %s}]}' % ("[" * 99 + "]" * 99), "limit", "nested deeper"),
        ("[" * 10**6, "limit", "nested deeper"),
        ('{"log_history": [{"a": %s}]}' % ("9" * 10**5), "limit", "digits"),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_invalid_file_reports_cause(tmp_path, content, expected_reason, expected_message):
    with pytest.raises(ReadError, match=expected_message) as exc_info:
        read_path(write_file(tmp_path / STATE_FILE, content))
    assert exc_info.value.reason == expected_reason


def test_error_message_omits_file_content(tmp_path):
    with pytest.raises(ReadError) as exc_info:
        read_path(write_file(tmp_path / STATE_FILE, "password=hunter2"))
    assert "hunter2" not in str(exc_info.value)


def test_truncation_at_any_byte_is_incomplete(tmp_path):
    row = {"a": [-1e-9, -math.inf, None, True, 'é"\\']}
    text = make_state_json([*make_healthy_rows(2), row]).rstrip()
    for length in range(len(text)):
        with pytest.raises(ReadError) as exc_info:
            read_path(write_file(tmp_path / STATE_FILE, text[:length]))
        assert exc_info.value.reason is ErrorReason.INCOMPLETE, text[:length]


def test_oversized_file_is_rejected(tmp_path):
    path = write_file(tmp_path / STATE_FILE, STATE_JSON)
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(ReadError, match="larger than the limit of 2,048 MiB"):
        read_path(path)


def test_only_new_rows_are_parsed(tmp_path):
    rows = make_healthy_rows(20_050)
    base_state = read_path(write_file(tmp_path / "old", make_state_json(rows[:20_000], epoch=1)))
    # The longer `epoch` shifts the offset of every row.
    path = write_file(tmp_path / "new", make_state_json(rows, epoch=1.23456789))
    with mock.patch.object(jiter, "from_json", wraps=jiter.from_json) as from_json:
        state = read_path(path, base_state)
    parsed_bytes = sum(len(call.args[0]) for call in from_json.call_args_list)
    assert 0 < parsed_bytes < 200 * 50
    assert get_history_cells(state.history) == compute_expected_cells(rows)


def test_changed_digit_invalidates_prefix_hash(tmp_path):
    rows = make_healthy_rows(9050)
    base_state = read_path(write_file(tmp_path / "old", make_state_json(rows[:9000])))
    rows[4000]["grad_norm"] = 2.0
    state = read_path(write_file(tmp_path / "new", make_state_json(rows)), base_state)
    assert state.history.get_series("grad_norm").values[4000] == 2.0
    assert not state.extends(base_state)


def test_tail_read_parses_only_last_row(tmp_path):
    path = write_file(tmp_path / STATE_FILE, make_state_json(make_healthy_rows(5000)))
    metadata, history = read_state_tail(LocalStorage(), FileVersion(str(path)))
    assert metadata.global_step == 50_000
    assert len(history) == 1


@example([{}], [], {"log_history": []}, None, {"indent": 2}, None, 1)
@given(
    arbitrary_rows,
    arbitrary_rows,
    arbitrary_values,
    arbitrary_values,
    dump_options,
    st.none() | corruptions,
    st.integers(1, 300),
)
def test_incremental_read_matches_json_loads(
    old_rows, new_rows, header_value, footer_value, options, corruption, batch_bytes
):
    def dump_state(rows):
        return json.dumps({"a": header_value, "log_history": rows, "z": footer_value}, **options)

    text = dump_state(old_rows + new_rows)
    if corruption:
        position, replacement = corruption
        index = int(position * len(text))
        text = text[:index] + replacement + text[index + 1 :]
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(trainer_state, "_BATCH_BYTES", batch_bytes),
    ):
        base_state = read_path(write_file(Path(directory, "old"), dump_state(old_rows)))
        path = write_file(Path(directory, "new"), text)
        try:
            expected = compute_expected_cells(json.loads(text)["log_history"])
        except ValueError, KeyError, TypeError:
            with pytest.raises(ReadError):
                read_path(path, base_state)
        else:
            state = read_path(path, base_state)
            assert get_history_cells(state.history) == expected
            assert state.prefix_hash == read_path(path).prefix_hash
            if old_rows and not corruption:
                assert state.matched_prefix_hash is not None
