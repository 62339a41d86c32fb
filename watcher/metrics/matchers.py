"""Prometheus's label matchers, with a bounded cost for each pattern."""

import functools
import re
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

lazy import re2  # type: ignore[import-untyped]

from watcher.metrics.curves import QueryError

type LabelPredicate = Callable[[str], bool]

# RE2 matches in linear time without the GIL, but holds the GIL while it compiles.
MAX_PATTERN_BYTES = 1024
MAX_UNICODE_CLASS_COUNT = 8  # Each has hundreds of ranges.
_MAX_PROGRAM_BYTES = 1 << 18

# Grafana sends a multi-value variable as `(a|b\.c)`, which can list thousands of runs.
_LITERAL_PATTERN = re.compile(r"(?:[^\\.+*?()|\[\]{}^$]|\\[ -/:-@\[-`{-~])*+")
_ESCAPE_PATTERN = re.compile(r"\\(.)")


class MatcherType(IntEnum):
    """The values are those of the wire format."""

    EQUAL = 0
    NOT_EQUAL = 1
    REGEX = 2
    NOT_REGEX = 3


class Matcher(NamedTuple):
    type: MatcherType
    name: str
    value: str

    def compile_predicate(self) -> LabelPredicate:
        """Return the test for a label's value, which is "" if the label is absent.

        Raise `QueryError` if the pattern is invalid or too large.
        """
        is_regex = self.type in (MatcherType.REGEX, MatcherType.NOT_REGEX)
        matches = _compile_pattern(self.value) if is_regex else self.value.__eq__
        is_negated = self.type in (MatcherType.NOT_EQUAL, MatcherType.NOT_REGEX)
        return lambda value: matches(value) != is_negated


def _compile_pattern(pattern: str) -> LabelPredicate:
    if (literals := _parse_literal_alternation(pattern)) is not None:
        return literals.__contains__
    if len(pattern.encode()) > MAX_PATTERN_BYTES:
        raise QueryError(
            f"the pattern {pattern!r:.100} exceeds {MAX_PATTERN_BYTES:,} bytes, "
            "and is not an alternation of literals"
        )
    if pattern.lower().count(r"\p") > MAX_UNICODE_CLASS_COUNT:
        raise QueryError(
            f"the pattern {pattern!r:.100} has more than {MAX_UNICODE_CLASS_COUNT} Unicode classes"
        )
    options = re2.Options()
    options.max_mem, options.log_errors, options.never_capture = _MAX_PROGRAM_BYTES, False, True
    options.dot_nl = True  # As in Prometheus 3, so that `.*` selects every run.
    try:
        regex = re2.compile(pattern.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise QueryError(f"invalid pattern {pattern!r:.100}: {cause:.100}") from None
    return functools.cache(lambda value: regex.fullmatch(value.encode()) is not None)


def _parse_literal_alternation(pattern: str) -> set[str] | None:
    """Return the strings that `pattern` lists, or None if it has any other operator."""
    if pattern.startswith("(") and pattern.endswith(")"):
        pattern = pattern[1:-1]
    literals, index = set(), 0
    while match := _LITERAL_PATTERN.match(pattern, index):
        literals.add(_ESCAPE_PATTERN.sub(lambda escape: escape[1], match[0]))
        if match.end() == len(pattern):
            return literals
        if pattern[match.end()] != "|":
            break
        index = match.end() + 1
    return None
