"""Label matchers agree with RE2, and reject costly patterns."""

import pytest
import re2
from hypothesis import given
from hypothesis import strategies as st

from watcher.metrics.curves import QueryError
from watcher.metrics.matchers import Matcher, MatcherType


def compile_regex(pattern):
    return Matcher(MatcherType.REGEX, "run", pattern).compile_predicate()


@given(st.text("ab|()\\.d", max_size=6), st.text("ab|().1", max_size=2))
def test_pattern_agrees_with_re2(pattern, value):
    options = re2.Options()
    options.log_errors = False
    try:
        expected = re2.fullmatch(pattern, value, options) is not None
    except re2.error:
        with pytest.raises(QueryError, match="invalid pattern"):
            compile_regex(pattern)
    else:
        assert compile_regex(pattern)(value) == expected


def test_dot_matches_newline():
    assert compile_regex(".*")("a\nb")


def test_nested_repetition_terminates():
    assert not compile_regex("(a+)+b")("a" * 200)


def test_literal_alternation_has_no_size_limit():
    matches = compile_regex("(" + "|".join(rf"sweep\/lr=0\.{n}" for n in range(5000)) + ")")

    assert matches("sweep/lr=0.4999")
    assert not matches("sweep/lr=0x4999")


@pytest.mark.parametrize(
    ("pattern", "expected_error"),
    [
        ("a." * 513, "exceeds 1,024 bytes"),
        (r"\pL{1000}", "too large"),
        ("(?=a)", "invalid"),
        (r"\PL" * 9, "Unicode classes"),
    ],
    ids=["length", "program", "syntax", "classes"],
)
def test_pattern_is_rejected(pattern, expected_error):
    with pytest.raises(QueryError, match=expected_error):
        compile_regex(pattern)
