"""The output of `check`: which runs it lists, in which format, and its exit status."""

import json
import sys
import time
from dataclasses import dataclass
lazy import difflib

from watcher.incidents.incident import has_training_incident, sort_by_severity
from watcher.incidents.messages import group_errors_by_run
from watcher.reporting.ranking import get_logged_keys, sort_by_metric
from watcher.reporting.report import TextReport, print_report, render_error_line, render_errors
from watcher.reporting.serialization import get_error_messages, serialize_runs
from watcher.runs.models import RunSnapshot, Snapshot
lazy from watcher.reporting.terminal import Terminal, TerminalLine


@dataclass(frozen=True)
class CheckOptions:
    """The options of `check` that determine its output and exit status."""

    as_json: bool = False
    sort_key: str | None = None
    incidents_only: bool = False
    fail_on_warning: bool = False
    is_watching: bool = False  # Whether each snapshot replaces the previous one on the screen.

    def print_snapshot(self, snapshot: Snapshot) -> None:
        """Print the selected runs of `snapshot`, and any errors."""
        runs = self._select_runs(snapshot)
        if self.as_json:
            self._print_json(snapshot, runs)
        elif self.is_watching:
            self._replace_screen(snapshot, runs)
            return
        else:
            print_report(snapshot, runs, self.sort_key)
        if not self._is_sort_key_valid(snapshot):  # A terminal imports rich, which is slow.
            terminal = Terminal(sys.stderr)
            terminal.print_lines(self._render_sort_key_error(snapshot, terminal))

    def get_exit_status(self, snapshot: Snapshot) -> int:
        """Return 1 for a training incident, else 2 for an error or no runs, else 0."""
        if any(has_training_incident(run, self.fail_on_warning) for run in snapshot.runs):
            return 1
        has_errors = get_error_messages(snapshot) or not self._is_sort_key_valid(snapshot)
        return 2 if has_errors or not snapshot.runs else 0

    def _select_runs(self, snapshot: Snapshot) -> list[RunSnapshot]:
        runs = sort_by_severity(snapshot.runs)
        if self.incidents_only:
            errors_by_run = group_errors_by_run(snapshot)
            runs = [
                run
                for run in runs
                if run in errors_by_run or has_training_incident(run, include_warnings=True)
            ]
        return sort_by_metric(runs, self.sort_key) if self.sort_key else runs

    def _print_json(self, snapshot: Snapshot, runs: list[RunSnapshot]) -> None:
        text = serialize_runs(snapshot, runs, [self.sort_key] if self.sort_key else [])
        if sys.stdout.isatty():
            text = json.dumps(json.loads(text), indent=2)
        print(text, flush=True)

    def _replace_screen(self, snapshot: Snapshot, runs: list[RunSnapshot]) -> None:
        terminal = Terminal(sys.stdout)
        report = TextReport(snapshot, runs, terminal)
        timestamp = terminal.make_segment(time.strftime("%H:%M:%S  "), "dim")
        # The summary and the errors come first, since the end may not fit on the screen.
        terminal.replace_screen(
            [
                [timestamp, *report.render_summary()],
                *render_errors(snapshot, terminal),
                *self._render_sort_key_error(snapshot, terminal),
                [],
                *report.render_body(self.sort_key),
            ]
        )

    def _is_sort_key_valid(self, snapshot: Snapshot) -> bool:
        return not self.sort_key or any(self.sort_key in run.history.keys for run in snapshot.runs)

    def _render_sort_key_error(self, snapshot: Snapshot, terminal: Terminal) -> list[TerminalLine]:
        if self._is_sort_key_valid(snapshot) or not snapshot.runs:
            return []
        logged_keys = get_logged_keys(snapshot.runs)
        matches = ", ".join(difflib.get_close_matches(str(self.sort_key), logged_keys, cutoff=0))
        message = f"--sort: no run has logged {self.sort_key}. The closest keys are: {matches}"
        return [render_error_line(message, terminal)]
