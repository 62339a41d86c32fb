"""The subcommands. Their imports are lazy, so that each loads only what it uses."""

import gc
import math
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from watcher.cli.options import (
    DIRECTORY,
    EXISTING_FILE,
    WatcherCommand,
    add_notification_options,
    config_option,
    create_duration_option,
    exclude_option,
    listen_option,
    parse_address,
    parse_shard,
    paths_argument,
    read_timeout_option,
    retention_option,
    token_file_option,
)
from watcher.text import escape_unprintable
lazy from watcher.cli.config_file import add_configured_receivers, load_config
lazy from watcher.config import NotificationOptions, ScanOptions, Shard
lazy from watcher.daemon import serve_forever
lazy from watcher.job.callback_files import copy_callback_files
lazy from watcher.job.ipc import JobOptions
lazy from watcher.job.supervisor import supervise_job
lazy from watcher.notifications.receivers import create_receivers
lazy from watcher.replay.replay import CheckpointReplayer, replay_examples, resolve_replay_source
lazy from watcher.reporting.check import CheckOptions
lazy from watcher.reporting.export import (
    build_history_table,
    validate_export_path,
    write_history_table,
)
lazy from watcher.reporting.report import print_errors, track_progress
lazy from watcher.reporting.serialization import get_error_messages
lazy from watcher.scheduling.registry import RunRegistry
lazy from watcher.web.server import ServerOptions

_POLL_INTERVAL_HELP = "Interval between scans, in seconds unless a unit is given."


@click.command(cls=WatcherCommand)
@paths_argument
@listen_option
@create_duration_option("--poll-interval", default="10", help=_POLL_INTERVAL_HELP)
@config_option
@exclude_option
@retention_option
@add_notification_options
@create_duration_option(
    "--max-age", "max_age_seconds", help="Ignore runs that have been idle for longer, such as 30d."
)
@click.option(
    "--shard",
    type=parse_shard,
    default="0/1",
    metavar="I/N",
    help="Watch only shard I of N, counted from 0.",
)
@click.option("--no-events", is_flag=True, help="Only poll; do not use file system events.")
@click.option(
    "--job-starting",
    "is_job_starting",
    is_flag=True,
    help="Measure idle time from now, for a daemon that starts together with a job.",
)
@read_timeout_option
@click.option("--tls-cert", type=EXISTING_FILE, help="PEM certificate. Requires --tls-key.")
@click.option("--tls-key", type=EXISTING_FILE, help="PEM private key for --tls-cert.")
@token_file_option
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Accept requests with this Host header. Repeatable.",
)
@click.option(
    "--allow-user",
    "allowed_users",
    multiple=True,
    metavar="NAME",
    help="Show every run to this local user, whatever its file permissions. Repeatable.",
)
def serve(
    paths: tuple[str, ...],
    listen_address: tuple[str, int],
    poll_interval: float,
    config_file: Path | None,
    exclude_patterns: tuple[str, ...],
    retention_directory: Path | None,
    notification_options: NotificationOptions,
    max_age_seconds: float | None,
    shard: tuple[int, int],
    no_events: bool,
    is_job_starting: bool,
    read_timeout: float,
    tls_cert: Path | None,
    tls_key: Path | None,
    token_file: Path | None,
    allowed_hosts: tuple[str, ...],
    allowed_users: tuple[str, ...],
) -> None:
    """Watch runs, and serve their metrics and the web UI."""
    config = load_config(config_file)
    scan_options = ScanOptions(
        config=config,
        shard=Shard(*shard),
        max_age_seconds=max_age_seconds or math.inf,
        read_timeout=read_timeout,
        job_start_time=time.time() if is_job_starting else 0,
        exclude_patterns=exclude_patterns,
        retention_directory=retention_directory,
    )
    serve_forever(
        RunRegistry(paths, scan_options),
        ServerOptions(
            *listen_address,
            tls_cert,
            tls_key,
            token_file,
            allowed_hosts,
            allowed_users,
            external_url=notification_options.external_url,
        ),
        add_configured_receivers(notification_options, config),
        poll_interval,
        use_events=not no_events,
    )


# Option parsing ends at the first word of COMMAND, so that the job's options are passed through.
@click.command(cls=WatcherCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--stop-on-critical", is_flag=True, help="Terminate the job on a critical finding.")
@create_duration_option(
    "--stop-grace",
    "stop_grace_seconds",
    default="30",
    help="Time from SIGTERM to SIGKILL, for --stop-on-critical.",
)
@add_notification_options
@retention_option
@config_option
@click.option(
    "--output-dir",
    "output_directory",
    type=click.Path(readable=False),
    metavar="DIR",
    help="The job's output directory, in case the callback cannot be loaded.",
)
@create_duration_option("--poll-interval", default="2", help=_POLL_INTERVAL_HELP)
@click.option(
    "--listen",
    "listen_address",
    type=parse_address,
    metavar="HOST:PORT",
    help="Serve the metrics and the web UI at this address.",
)
@token_file_option
def run(
    command: tuple[str, ...],
    stop_on_critical: bool,
    stop_grace_seconds: float,
    notification_options: NotificationOptions,
    retention_directory: Path | None,
    config_file: Path | None,
    output_directory: str | None,
    poll_interval: float,
    listen_address: tuple[str, int] | None,
    token_file: Path | None,
) -> None:
    """Run a training command unmodified, and monitor it.

    Exits with the job's status. If that is 0 and a critical finding is active, exits with 1.
    """
    config = load_config(config_file)
    notification_options = add_configured_receivers(notification_options, config)
    create_receivers(notification_options)  # Rejects an invalid receiver before the job starts.
    job_options = JobOptions(
        config=config,
        notification_options=notification_options,
        poll_interval=poll_interval,
        output_directory=output_directory,
        stop_grace_seconds=stop_grace_seconds if stop_on_critical else None,
        retention_directory=retention_directory,
        listen_address=listen_address,
        token_file=token_file,
    )
    sys.exit(supervise_job(command, job_options))


@click.command(cls=WatcherCommand)
@paths_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--sort",
    "sort_key",
    metavar="KEY",
    help="Sort by a log key, best first, and show the hyperparameters that differ.",
)
@click.option(
    "--trouble",
    "incidents_only",
    is_flag=True,
    help="List only the runs that have a finding, have failed, are stalled, or have an error.",
)
@click.option(
    "--fail-on",
    "min_severity",
    type=click.Choice(["critical", "warning"]),
    default="critical",
    help="Minimum severity for exit status 1. A failed job is critical; a stall is a warning.",
)
@click.option("--watch", "is_watching", is_flag=True, help="Refresh the output until Ctrl-C.")
@create_duration_option("--poll-interval", default="2", help="Interval between scans, for --watch.")
@click.option(
    "--keep-good",
    "retention_directory",
    type=DIRECTORY,
    metavar="DIR",
    help="Also report the checkpoints that run or serve retained in DIR. Writes nothing.",
)
@config_option
@exclude_option
@read_timeout_option
def check(
    paths: tuple[str, ...],
    as_json: bool,
    sort_key: str | None,
    incidents_only: bool,
    min_severity: str,
    is_watching: bool,
    poll_interval: float,
    retention_directory: Path | None,
    config_file: Path | None,
    exclude_patterns: tuple[str, ...],
    read_timeout: float,
) -> None:
    """Scan once, and report each run's state and findings.

    Exits with 1 on a critical finding or a failed job. Otherwise exits with 2 if a file was
    unreadable or no run was found.
    """
    if not is_watching:
        _disable_garbage_collection()
    check_options = CheckOptions(
        as_json=as_json,
        sort_key=sort_key,
        incidents_only=incidents_only,
        fail_on_warning=min_severity == "warning",
        is_watching=is_watching,
    )
    scan_options = ScanOptions(
        config=load_config(config_file),
        read_timeout=read_timeout,
        exclude_patterns=exclude_patterns,
        retention_directory=retention_directory,
        is_retention_writable=False,
    )
    registry = RunRegistry(paths, scan_options)
    snapshot = registry.read_once(track_progress, allow_fork=not is_watching)
    if not is_watching:
        gc.freeze()  # Avoids a garbage collection over every run at exit.
        check_options.print_snapshot(snapshot)
        sys.exit(check_options.get_exit_status(snapshot))
    with suppress(KeyboardInterrupt):
        while True:
            check_options.print_snapshot(snapshot)
            time.sleep(poll_interval)
            snapshot = registry.read_once()


@click.command(cls=WatcherCommand)
@paths_argument
@click.option(
    "-o",
    "--output",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="Output file: .parquet, .csv or .jsonl.",
)
@exclude_option
def export(paths: tuple[str, ...], output_path: Path, exclude_patterns: tuple[str, ...]) -> None:
    """Write the complete history of every run to one table.

    Exits with 2 if a file was unreadable or no run was found. Readable runs are still written.
    """
    _disable_garbage_collection()
    validate_export_path(output_path)
    scan_options = ScanOptions(exclude_patterns=exclude_patterns, history_only=True)
    snapshot = RunRegistry(paths, scan_options).read_once(track_progress, allow_fork=True)
    if snapshot.runs:
        table = build_history_table(snapshot.runs)
        write_history_table(table, output_path)
        escaped_path = escape_unprintable(str(output_path))
        click.echo(f"Wrote {table.height:,} values to {escaped_path}", err=True)
    print_errors(snapshot)
    sys.exit(2 if get_error_messages(snapshot) or not snapshot.runs else 0)


@click.command(cls=WatcherCommand)
@click.argument("file", default="nan-weights", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--into",
    "output_directory",
    type=DIRECTORY,
    required=True,
    help="Output directory. It must be new, empty, or written by an earlier replay.",
)
@create_duration_option(
    "--duration", "duration_seconds", default="60", help="Duration of the replay."
)
@click.option(
    "--save-steps",
    type=click.IntRange(1),
    help="Steps between checkpoints.  [default: 1/20 of the run]",
)
@click.option(
    "--keep",
    "max_checkpoint_count",
    type=click.IntRange(1),
    default=5,
    help="Number of checkpoints that rotation retains.",
)
def replay(
    file: Path,
    output_directory: Path,
    duration_seconds: float,
    save_steps: int | None,
    max_checkpoint_count: int,
) -> None:
    """Replay a state file as a live run, to test alerts.

    FILE can also be the name of a bundled example. The default, nan-weights, has a critical
    finding in its first half.
    """
    source = resolve_replay_source(file)
    replayer = CheckpointReplayer(source, output_directory, save_steps, max_checkpoint_count)
    for checkpoint_path in replayer.write_checkpoints(duration_seconds):
        click.echo(escape_unprintable(str(checkpoint_path)))


@click.command(cls=WatcherCommand)
@listen_option
@create_duration_option(
    "--duration", "duration_seconds", default="100", help="Duration of the runs."
)
def demo(listen_address: tuple[str, int], duration_seconds: float) -> None:
    """Replay and serve example runs, some of which fail."""
    with replay_examples(duration_seconds) as root_directory:
        registry = RunRegistry([root_directory], ScanOptions())
        server_options = ServerOptions(*listen_address)
        serve_forever(registry, server_options, NotificationOptions(), poll_interval=2)


@click.command("copy-callback", cls=WatcherCommand)
@click.argument("directory", type=DIRECTORY, metavar="DIR")
def copy_callback(directory: Path) -> None:
    """Copy the callback for a job on Python 3.9 or later.

    Writes DIR/watcher/callback.py and DIR/watcher/agent/, and replaces an earlier copy.
    If DIR contains the training script or is on PYTHONPATH, the job can then use
    `from watcher.callback import WatcherCallback` without installing trainer-watcher.
    """
    for path in copy_callback_files(directory):
        click.echo(escape_unprintable(str(path)))


def _disable_garbage_collection() -> None:
    """Disable it until the command ends. One scan creates many objects, and almost no cycles."""
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
