"""Parsing of options, from the command line and from the environment."""

import pytest

from tests.support.cli import invoke_cli
from watcher.cli.commands import serve
from watcher.cli.options import parse_address, parse_duration


def parse_serve_options(*arguments):
    return serve.make_context("serve", ["runs", *arguments]).params


@pytest.mark.parametrize(
    ("text", "expected_seconds"), [("30", 30), (".5s", 0.5), ("15m", 900), ("2w", 1_209_600)]
)
def test_parse_duration(text, expected_seconds):
    assert parse_duration(text) == expected_seconds


@pytest.mark.parametrize(
    ("text", "expected_address"), [("node1:80", ("node1", 80)), ("[::1]:0", ("::1", 0))]
)
def test_parse_address(text, expected_address):
    assert parse_address(text) == expected_address


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--listen", "10722"], "is not HOST:PORT"),
        (["--shard", "2/2"], "is not I/N"),
        (["--poll-interval", "0"], "above 0"),
        (["json://u:s3cret@127.0.0.1:1"], "PATH 2 is a URL"),
        ([""], "PATH 2 is empty"),
        (["--external-url", "https://u:s3cret@host"], "no password"),
    ],
)
def test_invalid_value_is_rejected(root, arguments, expected_message):
    result = invoke_cli("serve", root, *arguments)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "s3cret" not in result.stderr


def test_variable_is_named_after_flag(monkeypatch):
    monkeypatch.setenv("TRAINER_WATCHER_HUNG_AFTER", "2m")
    assert parse_serve_options()["read_timeout"] == 120


def test_flag_overrides_variable(monkeypatch):
    monkeypatch.setenv("TRAINER_WATCHER_HUNG_AFTER", "2m")
    assert parse_serve_options("--hung-after", "5")["read_timeout"] == 5


def test_notify_variable_splits_only_between_urls(monkeypatch):
    monkeypatch.setenv("TRAINER_WATCHER_NOTIFY", "json://a/1,2, json://b,json://c ;")
    assert parse_serve_options()["urls"] == ("json://a/1,2", "json://b", "json://c")
