import numpy as np
import pytest

from watcher.detection.expression import ExpressionError, RowExpression


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("loss > 1.5e0 AND step > 10", [False, True, True]),
        ('"loss" between .5 and 2', [True, True, False]),
        ("step NOT IN (10, 30)", [False, True, False]),
        ("ABS(loss - 2) < LN(2)", [False, True, False]),
        ("loss = CAST('NaN' AS DOUBLE)", [False, False, True]),
        ("CASE WHEN step < 15 THEN loss > 0 END", [True, False, False]),
    ],
)
def test_condition_is_evaluated_by_row(text, expected):
    columns = {"step": np.array([10, 20, 30]), "loss": np.array([1, 2, np.nan])}
    assert RowExpression(text).evaluate(columns).tolist() == expected


def test_quoted_keys_stay_text():
    expression = RowExpression('"rewards/margins" < "a ""b"" FROM" + "^.*$"')
    expression.validate()
    assert expression.keys == ("rewards/margins", 'a "b" FROM', "^.*$")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loss IN (SELECT a FROM read_csv('data.csv'))", "calls read_csv"),
        ("loss IN (SELECT a FROM 'data.csv')", "is not valid"),
        ("loss > AVG(loss)", "calls AVG"),
        ("loss > 1; DROP TABLE self", "unexpected ';'"),
        ("loss > 1) AS result, (loss", "unbalanced"),
        ("loss >", "is not valid"),
        ("loss + 1", "must be a condition"),
        ("1 > 0", "names no log key"),
        ("loss > " + "1" * 2000, "limit of 2,000 characters"),
    ],
)
def test_invalid_condition_is_rejected(text, message):
    with pytest.raises(ExpressionError, match=message):
        RowExpression(text).validate()
