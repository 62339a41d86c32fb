"""The command-line interface."""

from watcher.cli.main import main

__all__ = ["main"]
