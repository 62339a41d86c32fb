"""A user's condition on a log row, written in polars SQL."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

_TOKEN_PATTERN = re.compile(
    r"""(?P<literal>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|'[\w.+-]*'|<=|>=|<>|!=|==|::|[-+*/%<>=(),])
    |"(?P<quoted_key>(?:[^"]|"")+)"
    |(?P<word>[^\W\d]\w*)(?P<call>(?=\s*\())?
    |(?P<invalid>\S)""",
    re.VERBOSE,
)
_KEYWORDS = frozenset(
    {"AND", "OR", "NOT", "BETWEEN", "IN", "IS", "NULL", "TRUE", "FALSE"}
    | {"CASE", "WHEN", "THEN", "ELSE", "END", "AS", "DOUBLE", "FLOAT", "INT", "INTEGER", "BIGINT"}
)
# Each depends on one row only, so that the result for a row never changes.
_FUNCTIONS = (
    *("ABS", "CAST", "CEIL", "COALESCE", "EXP", "FLOOR", "GREATEST", "IF", "LEAST", "LN", "LOG"),
    *("LOG10", "LOG1P", "LOG2", "MOD", "NULLIF", "POW", "POWER", "ROUND", "SIGN", "SQRT"),
)
_MAX_LENGTH = 2000


class ExpressionError(ValueError):
    """An expression is invalid, or cannot be evaluated on the given rows."""


class RowExpression:
    """A Boolean expression over the keys of one row.

    Polars SQL can read files. So the query is rebuilt from allowed tokens, and every other name
    becomes a generated column name.
    """

    def __init__(self, text: str) -> None:
        """Parse `text` without loading polars. Raise `ExpressionError` for a forbidden token."""
        if len(text) > _MAX_LENGTH:
            raise ExpressionError(f"is longer than the limit of {_MAX_LENGTH:,} characters")
        self._columns_by_key: dict[str, str] = {}
        tokens = [self._translate_token(token) for token in _TOKEN_PATTERN.finditer(text)]
        depths = list(accumulate(((token == "(") - (token == ")") for token in tokens), initial=0))
        if min(depths) < 0 or depths[-1]:
            raise ExpressionError("has unbalanced parentheses")
        self._query = f"SELECT ({' '.join(tokens)}) AS result FROM self"
        self.keys = tuple(self._columns_by_key)  # Includes `step`, if it is used.
        if not self.keys:
            raise ExpressionError("names no log key")

    def validate(self) -> None:
        """Raise `ExpressionError` if the syntax is invalid or the result is not Boolean."""
        self.evaluate({key: np.ones(1, np.int64 if key == "step" else float) for key in self.keys})

    def evaluate(self, values_by_key: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
        """Return the result for each row. A null result is false."""
        columns = {column: values_by_key[key] for key, column in self._columns_by_key.items()}
        try:
            result = pl.LazyFrame(columns).sql(self._query).collect()["result"]
        except pl.exceptions.PolarsError as error:
            raise ExpressionError(self._describe_error(error)) from None
        if result.dtype != pl.Boolean:
            raise ExpressionError("must be a condition, such as `loss > 5`")
        return result.fill_null(False).to_numpy()

    def _translate_token(self, token: re.Match[str]) -> str:
        word = token["word"]
        if token["invalid"]:
            raise ExpressionError(
                f"has an unexpected {token[0]!r} at character {token.start() + 1}; "
                "put a key with special characters in double quotes"
            )
        if token["literal"] or (word and word.upper() in _KEYWORDS):
            return token[0]
        if token["call"] is not None:
            if word.upper() not in _FUNCTIONS:
                raise ExpressionError(f"calls {word}; allowed functions: {', '.join(_FUNCTIONS)}")
            return word
        key = word or token["quoted_key"].replace('""', '"')
        return self._columns_by_key.setdefault(key, f"_key{len(self._columns_by_key)}_")

    def _describe_error(self, error: Exception) -> str:
        """Return the first line of `error` in terms of the user's text, not of the query."""
        message = re.sub(r" at Line: .*", "", str(error).partition("\n")[0])
        for key, column in self._columns_by_key.items():
            message = message.replace(column, key)
        return f"is not valid: {message}"
