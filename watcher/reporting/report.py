"""The human-readable report that `check` and `run` print."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
lazy from rich.console import Console
lazy from rich.progress import track

from watcher.detection import Severity
from watcher.incidents.incident import sort_by_severity
from watcher.incidents.messages import (
    UNREADABLE_ERROR_KIND,
    format_duration,
    format_finding,
    format_resume_lines,
    format_state_cause,
    get_error_kind,
    get_remedies,
    group_errors_by_run,
    select_resume_checkpoint,
)
from watcher.reporting.ranking import (
    MetricSummary,
    get_differing_hyperparameters,
    get_majority_direction,
)
from watcher.reporting.serialization import get_error_messages
from watcher.runs.models import RunSnapshot, RunState, Snapshot
lazy from watcher.reporting.terminal import TableColumn, Terminal, TerminalLine

_UNICODE_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=*#"
_SPARKLINE_WIDTH = 12
_MIN_PROGRESS_BAR_ITEMS = 100
_STATE_STYLES = {
    RunState.FAILED: "bold red",
    RunState.STALLED: "yellow",
    RunState.RUNNING: "green",
    RunState.ABANDONED: "dim",
}
_SEVERITY_STYLES = {Severity.CRITICAL: "bold red", Severity.WARNING: "yellow"}


class TextReport:
    """Renders the details of `runs`, and a summary of all the runs in `snapshot`."""

    def __init__(self, snapshot: Snapshot, runs: Sequence[RunSnapshot], terminal: Terminal) -> None:
        self._snapshot = snapshot
        self._runs = runs
        self._terminal = terminal
        self._make_segment = terminal.make_segment
        self._error_kinds = {
            run: sorted(set(map(get_error_kind, errors)))
            for run, errors in group_errors_by_run(snapshot).items()
        }
        self._name_counts = Counter(run.name for run in snapshot.runs)
        self._bars = _UNICODE_BARS if terminal.can_encode(_UNICODE_BARS) else _ASCII_BARS

    def render_body(self, sort_key: str | None) -> list[TerminalLine]:
        """Render the table, followed by a description of each failure, stall and finding.

        With `sort_key`, the table includes that key's values and the differing hyperparameters.
        """
        if not self._runs:
            return []
        table = self._terminal.render_table(self._build_columns(sort_key))
        details = (line for run in self._runs for line in self._render_details(run))
        return [*table, *details, *self._render_skipped_rules(), []]

    def render_summary(self) -> TerminalLine:
        """Render one line that counts the runs by severity, state and error kind."""
        runs = self._snapshot.runs
        critical_count = sum(run.critical_finding is not None for run in runs)
        warning_count = sum(bool(run.findings) for run in runs) - critical_count
        state_counts = Counter(run.timing.state for run in runs)
        error_counts = Counter(kind for kinds in self._error_kinds.values() for kind in kinds)
        summary_fields = [f"{critical_count:,} broken", f"{warning_count:,} with warnings"]
        summary_fields += [
            f"{state_counts[state]:,} {state}"
            for state in (RunState.FAILED, RunState.STALLED, RunState.ABANDONED)
            if state_counts[state]
        ]
        summary_fields += [f"{count:,} {kind}" for kind, count in error_counts.items()]
        total = "1 run" if len(runs) == 1 else f"{len(runs):,} runs"
        return [self._make_segment(f"{total}: {', '.join(summary_fields)}")]

    def _build_columns(self, sort_key: str | None) -> list[TableColumn]:
        is_loss_only = all(run.detection.primary_metric_keys[0] == "loss" for run in self._runs)
        return [
            self._build_column("Run", self._get_run_label),
            TableColumn("State", [self._render_state(run) for run in self._runs]),
            TableColumn("Findings", [self._render_findings(run) for run in self._runs]),
            *(self._build_comparison_columns(sort_key) if sort_key else ()),
            self._build_numeric_column("Progress", _format_step_and_percent),
            self._build_numeric_column(
                "Loss" if is_loss_only else "Latest",
                lambda run: _format_primary_metrics(run, include_keys=not is_loss_only),
            ),
            self._build_column("Trend", self._format_trend),
            self._build_numeric_column("Best eval loss", _format_best_eval_loss),
            self._build_column("Other best", _format_best_metric),
            self._build_numeric_column("Last write", self._format_last_write),
            self._build_numeric_column("Finishes", self._format_finish_time),
        ]

    def _build_comparison_columns(self, key: str) -> Iterator[TableColumn]:
        higher_is_better = get_majority_direction(self._runs, key)
        summaries = {run: MetricSummary.from_run(run, key) for run in self._runs}
        if higher_is_better is not None:
            yield self._build_numeric_column(
                f"{'Highest' if higher_is_better else 'Lowest'} {key}",
                lambda run: _format_number(summaries[run].get_best_value(higher_is_better)),
            )
        yield self._build_numeric_column(
            f"Last {key}" if higher_is_better is None else "Last",
            lambda run: _format_number(summaries[run].last),
        )
        for name in get_differing_hyperparameters(self._runs):
            values = [str(run.hyperparameters.get(name, "")) for run in self._runs]
            cells = [[self._make_segment(value)] for value in values]
            yield TableColumn(name, cells, is_right_aligned=True)

    def _build_column(self, title: str, format_cell: Callable[[RunSnapshot], str]) -> TableColumn:
        return TableColumn(title, [[self._make_segment(format_cell(run))] for run in self._runs])

    def _build_numeric_column(
        self, title: str, format_cell: Callable[[RunSnapshot], str]
    ) -> TableColumn:
        return self._build_column(title, format_cell)._replace(is_right_aligned=True)

    def _is_unreadable(self, run: RunSnapshot) -> bool:
        return UNREADABLE_ERROR_KIND in self._error_kinds.get(run, ())

    def _get_run_label(self, run: RunSnapshot) -> str:
        """Return the name of `run`, or its path if the name is ambiguous."""
        return run.name if self._name_counts[run.name] == 1 else run.path

    def _render_state(self, run: RunSnapshot) -> TerminalLine:
        state = run.timing.state
        if state is RunState.RUNNING and self._is_unreadable(run):
            return [self._make_segment("unknown", "yellow")]
        if state is RunState.RUNNING and run.critical_finding:
            return [self._make_segment(state)]  # Green would suggest that the run is healthy.
        return [self._make_segment(state, _STATE_STYLES.get(state, ""))]

    def _render_findings(self, run: RunSnapshot) -> TerminalLine:
        make_segment = self._make_segment
        labels = [
            make_segment(finding.kind, _SEVERITY_STYLES[finding.severity])
            for finding in run.findings
        ]
        labels += [make_segment(kind, "yellow") for kind in self._error_kinds.get(run, ())]
        return [segment for label in labels for segment in (make_segment(", "), label)][1:]

    def _format_trend(self, run: RunSnapshot) -> str:
        series = run.history.get_series(run.detection.primary_metric_keys[0])
        return render_sparkline(series.values, self._bars)

    def _format_last_write(self, run: RunSnapshot) -> str:
        return f"{format_duration(self._snapshot.timestamp - run.timing.last_write_time)} ago"

    def _format_finish_time(self, run: RunSnapshot) -> str:
        if run.timing.finish_time is None or self._is_unreadable(run):
            return ""
        remaining_seconds = run.timing.finish_time - self._snapshot.timestamp
        return f"in {format_duration(remaining_seconds)}" if remaining_seconds >= 1 else "overdue"

    def _render_details(self, run: RunSnapshot) -> list[TerminalLine]:
        """Render a section for a failure or stall and for each finding, and then the remedies."""
        lines: list[TerminalLine] = []
        if (state := run.timing.state) in (RunState.FAILED, RunState.STALLED):
            step, last_write = run.metadata.global_step, self._format_last_write(run)
            title = f"{state} at step {step:,}, last write {last_write}"
            cause = format_state_cause(run) or ""
            lines += self._render_section(run, title, _STATE_STYLES[state], cause)
        for finding in run.findings:
            style = _SEVERITY_STYLES[finding.severity]
            lines += self._render_section(run, finding.kind, style, format_finding(finding))
        return [[], *lines, *self._render_remedies(run)] if lines else []

    def _render_skipped_rules(self) -> Iterator[TerminalLine]:
        """Render each skipped custom rule once, since a misspelled key would never match."""
        run_counts = Counter(
            message for run in self._runs for message in run.detection.skipped_custom_checks
        )
        if run_counts:
            yield []
        for message, run_count in run_counts.items():
            scope = "1 run" if run_count == 1 else f"{run_count:,} runs"
            yield [self._make_segment(f"{scope}: {message}", "yellow")]

    def _render_section(
        self, run: RunSnapshot, title: str, style: str, message: str
    ) -> list[TerminalLine]:
        heading = [
            self._make_segment(self._get_run_label(run), "bold"),
            self._make_segment(": "),
            self._make_segment(title, style),
        ]
        return [heading, *self._terminal.wrap_paragraph(message)]

    def _render_remedies(self, run: RunSnapshot) -> Iterator[TerminalLine]:
        yield from self._terminal.wrap_paragraph(" ".join(get_remedies(run)))
        if checkpoint := select_resume_checkpoint(run):
            instruction, *caveats = format_resume_lines(checkpoint)
            yield [self._make_segment(f"  {instruction}")]  # Not wrapped: paths can contain spaces.
            for caveat in caveats:
                yield from self._terminal.wrap_paragraph(caveat)


def print_report(
    snapshot: Snapshot, runs: Sequence[RunSnapshot] | None = None, sort_key: str | None = None
) -> None:
    """Print the report of `runs` to stdout, and the errors of `snapshot` to stderr.

    `runs` defaults to all runs of `snapshot`, most severe first.
    """
    if snapshot.runs:
        if runs is None:
            runs = sort_by_severity(snapshot.runs)
        terminal = Terminal(sys.stdout)
        report = TextReport(snapshot, runs, terminal)
        terminal.print_lines([*report.render_body(sort_key), report.render_summary()])
    print_errors(snapshot)


def print_errors(snapshot: Snapshot) -> None:
    """Print the errors of `snapshot` to stderr."""
    terminal = Terminal(sys.stderr)
    terminal.print_lines(render_errors(snapshot, terminal))


def render_errors(snapshot: Snapshot, terminal: Terminal) -> list[TerminalLine]:
    """Render a line for each error, or a hint if `snapshot` has neither errors nor runs."""
    errors = get_error_messages(snapshot)
    if errors or snapshot.runs:
        return [render_error_line(f"{path}: {message}", terminal) for path, message in errors]
    root_names = ", ".join(root.name for root in snapshot.roots)
    hint = "A run is an output directory with a trainer_state.json, a live log or event files."
    return [[terminal.make_segment(text)] for text in (f"No runs found in {root_names}", hint)]


def render_error_line(message: str, terminal: Terminal) -> TerminalLine:
    return [terminal.make_segment("error: ", "bold red"), terminal.make_segment(message)]


def track_progress[Item](items: Sequence[Item]) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar if there are many and stderr is a terminal."""
    if len(items) < _MIN_PROGRESS_BAR_ITEMS or not sys.stderr.isatty():
        return items
    return track(items, "Reading runs", console=Console(stderr=True), transient=True)


def render_sparkline(values: NDArray[np.float64], bars: str = _UNICODE_BARS) -> str:
    """Draw the mean of each bucket of `values` as one of `bars`, or as "!" if it is not finite."""
    if not len(values):
        return ""
    bucket_count = min(_SPARKLINE_WIDTH, len(values))
    edges = np.arange(bucket_count + 1) * len(values) // bucket_count
    with np.errstate(all="ignore"):
        means = (np.add.reduceat(values, edges[:-1]) / (edges[1:] - edges[:-1])).tolist()
    heights = [mean / 2 for mean in means]  # Halved, so that their range cannot overflow.
    finite_heights = list(filter(math.isfinite, heights)) or [0]
    minimum, maximum = min(finite_heights), max(finite_heights)
    # A range that is only rounding error is drawn flat.
    span = math.inf if math.isclose(minimum, maximum) else maximum - minimum
    return "".join(
        bars[round((height - minimum) / span * (len(bars) - 1))] if math.isfinite(height) else "!"
        for height in heights
    )


def _format_step_and_percent(run: RunSnapshot) -> str:
    fraction = run.metadata.progress
    percent = "" if fraction is None else f" {int(fraction * 100):3}%"
    return f"{run.metadata.global_step:,}{percent}"


def _format_primary_metrics(run: RunSnapshot, include_keys: bool) -> str:
    """Format the latest loss or reward, or the margin and accuracy of a preference run."""
    latest_values = run.history.latest_values
    metric_texts = []
    for key in run.detection.primary_metric_keys[:2]:
        if key in latest_values:
            value = _format_number(latest_values[key])
            metric_texts.append(
                f"{key.removeprefix('rewards/')} {value}" if include_keys else value
            )
    return ", ".join(metric_texts)


def _format_best_eval_loss(run: RunSnapshot) -> str:
    return _format_number(MetricSummary.from_run(run, "eval_loss").minimum)


def _format_best_metric(run: RunSnapshot) -> str:
    """Format the run's best metric, unless it is `eval_loss`, which has its own column."""
    best_metric = run.detection.best_metric
    if best_metric is None or best_metric.key == "eval_loss":
        return ""
    return f"{best_metric.key.removeprefix('eval_')} {_format_number(best_metric.value)}"


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
