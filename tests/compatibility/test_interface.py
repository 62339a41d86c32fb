"""The interface of release 0.2.0 may gain options, fields and series, but must lose none."""

import json

import pytest

from tests.compatibility.interface import capture_options, capture_outputs, get_golden_path
from tests.support.daemon import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return capture_outputs(REPOSITORY_ROOT, tmp_path_factory.mktemp("interface"))


def load_golden(part):
    return json.loads(get_golden_path("0.2.0", part).read_text())


def drop_added_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {
            key: drop_added_keys(actual[key], expected[key]) for key in expected if key in actual
        }
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_added_keys, actual, expected, strict=True))
    return actual


def test_options_match_release():
    expected = load_golden("options")
    assert drop_added_keys(capture_options(REPOSITORY_ROOT), expected) == expected


@pytest.mark.parametrize("part", ["check", "routes", "metrics", "export"])
def test_output_matches_release(outputs, part):
    expected = load_golden(part)
    assert drop_added_keys(outputs[part], expected) == expected
