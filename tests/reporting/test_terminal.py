"""Escaping, color, width and encoding of the text report."""

import pytest

from tests.support.cli import invoke_cli
from tests.support.daemon import EXECUTABLE_PATH, run_process
from tests.support.files import (
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
)
from tests.support.reporting import read_terminal

NARROW_TERMINAL = {"TTY_COMPATIBLE": "1", "TERM": "dumb", "COLUMNS": "80"}


@pytest.fixture
def control_character_run(root):
    """A run with a critical finding, whose name has Rich markup and an escape sequence."""
    output_directory = root / "[red]x\x1b[2J"
    write_checkpoint(output_directory, make_healthy_rows(9))
    write_checkpoint(output_directory, make_nan_rows(9, 5))
    return output_directory


def test_pipe_output_is_plain_text(control_character_run):
    output = run_process(EXECUTABLE_PATH, "check", control_character_run.parent).stdout

    assert "\x1b" not in output
    for expected in (r"[red]x\x1b[2J", "running", "140", "█", "nonfinite", "checkpoint-90"):
        assert expected in output


def test_terminal_output_is_colored_and_escaped(control_character_run):
    output = read_terminal("stdout", control_character_run.parent)

    assert b"\x1b[1;31mnonfinite" in output
    assert b"\x1b[2J" not in output


@pytest.mark.parametrize("name_length", [10, 45, 79])
def test_narrow_table_truncates_nothing(root, name_length):
    healthy_name, nan_name = "a" * name_length, "b" * name_length
    write_checkpoint(root / healthy_name, make_healthy_rows(9))
    rows = make_rows(make_decreasing_losses(9), eval_loss=1.5) + make_nan_rows(9, 5)[9:]
    write_checkpoint(root / nan_name, rows)

    table = invoke_cli("check", root, env=NARROW_TERMINAL).stdout.split("\n\n")[0]

    assert {healthy_name, nan_name, "nonfinite", "1.5", "ago"} <= set(table.split())
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize(
    ("encoding", "expected_name"), [("ascii", r"\xe9\u4e2d"), ("latin-1", r"é\u4e2d")]
)
def test_unencodable_characters_are_escaped(root, encoding, expected_name):
    write_checkpoint(root / "é中", make_healthy_rows(9))

    result = run_process(
        EXECUTABLE_PATH, "check", root, env={"PYTHONIOENCODING": encoding}, encoding=encoding
    )

    assert result.returncode == 0
    assert result.stdout.splitlines()[2].split()[0] == expected_name
