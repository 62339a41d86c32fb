"""Invoke the command-line interface in the test process."""

from click.testing import CliRunner

from watcher.cli import main


def invoke_cli(*arguments, **options):
    """Return click's `Result` for `arguments`. `options` are passed to `CliRunner.invoke`."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
