"""Lay out text for a terminal or a pipe, of any width and encoding.

Rich's table takes about half a millisecond for each row and truncates cells, so this module lays
out the columns, and uses Rich only to measure and color them.
"""

import math
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TextIO

lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.segment import Segment, Segments
lazy from rich.style import Style

from watcher.text import escape_unprintable

type TerminalLine = list[Segment]
type _ColumnGroup = list[tuple[TableColumn, int]]  # The columns of one line, with their widths.

_COLUMN_GAP = 2
_INDENT_WIDTH = 2


class TableColumn(NamedTuple):
    title: str
    cells: Sequence[TerminalLine]
    is_right_aligned: bool = False


class Terminal:
    """Formats lines for `stream`, and writes them to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = Console(file=stream)
        # Output to a pipe is never wrapped, so that it works with grep.
        self.width = self._console.width if self._console.is_terminal else sys.maxsize

    def can_encode(self, text: str) -> bool:
        return self._escape_unencodable(text) == text

    def make_segment(self, text: str, style: str = "") -> Segment:
        """Apply the Rich `style` to `text`, escaping control and unencodable characters."""
        printable_text = text if text.isprintable() else escape_unprintable(text)
        return Segment(
            self._escape_unencodable(printable_text), Style.parse(style) if style else None
        )

    def wrap_paragraph(self, text: str) -> list[TerminalLine]:
        """Indent `text` and wrap it, at spaces only, so that its paths can be copied."""
        indent = " " * _INDENT_WIDTH
        indented_text = indent + self.make_segment(text).text
        if len(indented_text) <= self.width:
            return [[Segment(indented_text)]]
        lines = textwrap.wrap(
            indented_text,
            self.width,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        return [[Segment(line)] for line in lines]

    def render_table(self, columns: Iterable[TableColumn]) -> Iterator[TerminalLine]:
        """Yield the lines of a table, omitting empty `columns`.

        No cell is truncated: columns that do not fit wrap onto continuation lines of each row.
        """
        visible_columns = [
            column._replace(cells=[[self.make_segment(column.title, "bold")], *column.cells])
            for column in columns
            if any(map(_measure_line, column.cells))
        ]
        # Continuation lines start at the second column, unless that wastes much of the width.
        first_width = max(map(_measure_line, visible_columns[0].cells)) + _COLUMN_GAP
        indent_width = first_width if first_width <= self.width // 4 else _INDENT_WIDTH
        groups = self._group_columns(visible_columns, indent_width)
        for row_index in range(len(visible_columns[0].cells)):
            for group_index, group in enumerate(groups):
                if line := _align_cells(group, row_index, indent_width if group_index else 0):
                    yield line
            if row_index == 0:
                yield self._render_separator(groups)

    def print_lines(self, lines: Iterable[TerminalLine]) -> None:
        segments = [segment for line in lines for segment in (*line, Segment.line())]
        # Rich exits with status 1 on a closed pipe, so it must not write to the stream itself.
        with self._console.capture() as capture:
            self._console.print(Segments(segments), crop=False)
        self._stream.write(capture.get())
        self._stream.flush()

    def replace_screen(self, lines: Sequence[TerminalLine]) -> None:
        """Clear the screen, and print as many `lines` as fit. A pipe receives all of them."""
        if self._console.is_terminal:
            max_height = max(self._console.height - 2, 1)
            heights = (max(math.ceil(_measure_line(line) / self.width), 1) for line in lines)
            visible_count = sum(total <= max_height for total in accumulate(heights))
            if hidden_count := len(lines) - visible_count:
                footer = self.make_segment(f"... and {hidden_count:,} more lines", "dim")
                lines = [*lines[:visible_count], [footer]]
            self._console.clear()
        self.print_lines(lines)

    def _group_columns(self, columns: list[TableColumn], indent_width: int) -> list[_ColumnGroup]:
        """Split `columns` into groups that each fit on one line."""
        groups: list[_ColumnGroup] = [[]]
        offset = 0
        for column in columns:
            width = max(map(_measure_line, column.cells))
            if groups[-1] and offset + width > self.width:
                groups.append([])
                offset = indent_width
            groups[-1].append((column, width))
            offset += width + _COLUMN_GAP
        return groups

    def _render_separator(self, groups: list[_ColumnGroup]) -> TerminalLine:
        table_width = sum(width + _COLUMN_GAP for group in groups for _, width in group)
        character = "─" if self.can_encode("─") else "-"
        return [self.make_segment(character * min(table_width - _COLUMN_GAP, self.width), "dim")]

    def _escape_unencodable(self, text: str) -> str:
        if text.isascii():
            return text
        encoding = self._console.encoding
        return text.encode(encoding, "backslashreplace").decode(encoding)


def _align_cells(group: _ColumnGroup, row_index: int, indent_width: int) -> TerminalLine:
    """Pad the cells of one row, without trailing spaces. The result is empty if all cells are."""
    line: TerminalLine = []
    space_count = indent_width
    for column, width in group:
        cell = column.cells[row_index]
        padding = width - _measure_line(cell)
        if padding < width:
            left_padding = padding if column.is_right_aligned else 0
            line += [Segment(" " * (space_count + left_padding)), *cell]
            space_count = padding - left_padding + _COLUMN_GAP
        else:
            space_count += width + _COLUMN_GAP
    return line


def _measure_line(line: TerminalLine) -> int:
    """Return the width of `line` in terminal cells."""
    return sum(cell_len(segment.text) for segment in line)
