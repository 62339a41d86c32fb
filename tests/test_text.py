"""Redaction and truncation."""

import pytest

from watcher.text import redact_secrets, truncate_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://kim:p@ss@host/x", "at https://***@host/x"),
        ("truncated https://kim:pass", "truncated https://***"),
        ("invalid hf_" + "a" * 34, "invalid ***"),
        ("['up', '--token', 'abc']", "['up', '--token', '***']"),
        ("/x?a=1&X-Amz-Signature=abc&b=2", "/x?a=1&X-Amz-Signature=***&b=2"),
        ("s3://id:ab/c+d@bucket/x", "s3://***@bucket/x"),
        ("token%3Dhf_" + "a" * 34, "token%3D***"),
        ("['wandb', 'login', 'abc']", "['wandb', 'login', '***']"),
        ("['curl', '-u', 'kim:abc']", "['curl', '-u', 'kim:***']"),
        ("/v1?key=abc SECRET_KEY=abc", "/v1?key=*** SECRET_KEY=***"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ("{'password': 'abc'}", "{'password': '***'}"),
    ],
)
def test_secret_is_redacted(text, expected):
    assert redact_secrets(text) == expected
    assert redact_secrets(expected) == expected


@pytest.mark.parametrize(
    "text", ["no pad token is set", "max_tokens=5", "at http://host:8000", "http://host:80/a@b"]
)
def test_other_text_is_unchanged(text):
    assert redact_secrets(text) == text


def test_truncation_keeps_whole_words():
    assert truncate_text("one two three", 10) == "one two…"
