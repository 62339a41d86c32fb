"""The top-level command group, and the mapping of exceptions to exit statuses."""

import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, override
lazy import traceback

import click

from watcher import __version__
from watcher.cli.commands import check, copy_callback, demo, export, replay, run, serve
from watcher.environment import limit_thread_pools
from watcher.text import escape_unprintable
lazy from watcher.errors import UserError


@contextmanager
def _convert_errors_to_exit_status() -> Iterator[None]:
    """Reserve status 1 for critical findings. Python and click would use it for any error."""
    try:
        yield
    except click.exceptions.Exit, click.UsageError:
        raise
    except BrokenPipeError:  # As with `| head`. Python must not flush to the pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt, click.Abort:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if isinstance(error, UserError | OSError | click.ClickException):
            message = f"Error: {escape_unprintable(str(error))}"
        else:
            message = traceback.format_exc()
        with suppress(OSError):
            click.echo(message, err=True)
        sys.exit(2)


def _configure_streams() -> None:
    """Handle a closed stream (`2>&-`), and run names that the output encoding cannot represent."""
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _ErrorHandlingGroup(click.Group):
    @override
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _convert_errors_to_exit_status():
            return super().make_context(*args, **kwargs)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        with _convert_errors_to_exit_status():
            return super().invoke(ctx)


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[serve, run, check, export, replay, demo, copy_callback],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="trainer-watcher")
def main() -> None:
    """Monitor Hugging Face training runs through the files that they already write.

    A PATH is a directory that contains runs at any depth, one run, one checkpoint or one state
    file. Each option has an environment variable: TRAINER_WATCHER_POLL_INTERVAL sets
    --poll-interval.
    """
    limit_thread_pools()
    _configure_streams()
    # Parsing allocates thousands of rows and no reference cycles, so collect garbage less often.
    gc.set_threshold(50_000)
