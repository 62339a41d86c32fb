"""The JSON Lines formats of the callback, LLaMA-Factory and ms-swift."""

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    LLAMA_FACTORY_LOG,
    SWIFT_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_llama_factory_lines,
    make_swift_lines,
    write_file,
)
from tests.support.oracle import get_history_cells
from tests.support.sources import LogReader

ROWS = make_healthy_rows(3)


def write_and_read_log(path, lines):
    append_lines(path, lines)
    return LogReader(path).read_checked()


@pytest.mark.parametrize(
    ("file_name", "make_lines"),
    [
        (CALLBACK_LOG, make_callback_lines),
        (LLAMA_FACTORY_LOG, make_llama_factory_lines),
        (SWIFT_LOG, make_swift_lines),
    ],
)
def test_only_trainer_keys_are_returned(tmp_path, file_name, make_lines):
    history = write_and_read_log(tmp_path / file_name, make_lines(ROWS)).history
    assert history.keys >= {"loss", "learning_rate", "epoch"}
    assert history.keys <= ROWS[0].keys()
    assert history.latest_values["loss"] == pytest.approx(ROWS[-1]["loss"])


def test_callback_format_version_1(tmp_path):
    content = (
        '\n{"event": "begin", "version": 1, "step": 0, "max_steps": 9, "time": 1.5}\n'
        '{"event": "log", "row": {"loss": NaN, "epoch": 0.5, "step": 5}, "time": 4.0}\n'
    )
    segment = LogReader(write_file(tmp_path / CALLBACK_LOG, content)).read_checked().segment
    assert get_history_cells(segment.history) == [(0, 5, "epoch", "0.5"), (0, 5, "loss", "nan")]
    assert segment.metadata.max_steps == 9
    assert segment.end_time - segment.start_time == 2.5


def test_unsupported_callback_version_is_reported(tmp_path):
    append_lines(tmp_path / CALLBACK_LOG, [make_begin_line(0) | {"version": 3}])
    assert "upgrade" in str(LogReader(tmp_path / CALLBACK_LOG).read().error)


def test_llama_factory_evaluation_does_not_rewind(tmp_path):
    evaluation_progress = {"current_steps": 5, "total_steps": 8, "percentage": 62.5, "loss": None}
    evaluation_job_result = {"current_steps": 0, "total_steps": 8, "eval_loss": 1.0}
    lines = [*make_llama_factory_lines(ROWS), evaluation_progress, evaluation_job_result]
    segment = write_and_read_log(tmp_path / LLAMA_FACTORY_LOG, lines).segment
    assert segment.metadata.global_step == 30
    assert segment.metadata.max_steps == 100_000
    assert len(segment.history) == 3


def test_llama_factory_summary_updates_step(tmp_path):
    summary = {"current_steps": 36, "total_steps": 36, "epoch": 1.0}
    lines = [*make_llama_factory_lines(ROWS), summary]
    segment = write_and_read_log(tmp_path / LLAMA_FACTORY_LOG, lines).segment
    assert segment.metadata.global_step == 36
    assert segment.metadata.max_steps == 36
    assert len(segment.history) == 3


def test_swift_final_line_is_skipped(tmp_path):
    final_line = {"global_step": 30, "best_metric": 1.0, "log_history": ROWS}
    lines = [*make_swift_lines(ROWS), final_line]
    assert len(write_and_read_log(tmp_path / SWIFT_LOG, lines).history) == 3


@pytest.mark.parametrize(("text", "expected"), [("1 day, 2:03:04", 93784), ("1h 2m 3s", 3723)])
def test_elapsed_time_formats(tmp_path, text, expected):
    line = make_swift_lines(ROWS)[0] | {"elapsed_time": text}
    segment = write_and_read_log(tmp_path / SWIFT_LOG, [line]).segment
    assert segment.step_timestamps.seconds.tolist() == [expected]
