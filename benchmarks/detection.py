"""Score the critical alerts of this project and its peers on labeled runs.

Usage: python -m benchmarks.detection DIRECTORY... [--part PART] [--no-peers]

A directory contains `<id>.json` state files and a `manifest.jsonl`. Each line of the manifest has
an `id`, a `verdict` (broken, healthy, flat or unclear), `kinds`, an `onset_step`, and the run's
origin: a `repo`, `scenario` or `how`. A run with `needs_initial_loss` is not scored, because its
log cannot show its fault. docs/findings.md describes the method.
"""

import argparse
import contextlib
import hashlib
import io
import json
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points, version
from pathlib import Path
from unittest import mock

lazy from trainpulse import Monitor

from benchmarks.tables import print_table
from watcher.detection import TrainingType, evaluate_rules
from watcher.history import History, StateMetadata
from watcher.thresholds import Thresholds

EARLY_DETECTION_ROWS = 20
# These fields describe the complete run, so they are unknown in a truncated state.
_BEST_MODEL_FIELDS = dict.fromkeys(["best_metric", "best_model_checkpoint", "best_global_step"])


@dataclass
class LabeledRun:
    """A line of a manifest, and the parsed state file that it labels."""

    label: dict
    state: dict

    @property
    def rows(self):
        return self.state["log_history"]

    @property
    def split(self):
        """The data split. A third of the origins is "held-out": no rule is tuned on those."""
        origin = self.label.get("repo") or self.label.get("scenario") or self.label["how"]
        is_held_out = int(hashlib.sha256(origin.encode()).hexdigest(), 16) % 3 == 0
        return "held-out" if is_held_out else "tuning"

    @property
    def training_type(self):
        return self.label.get("family") or evaluate_state(self.state).training_type

    def truncate_state(self, row_count):
        """Return the state as if it had been written after `row_count` rows."""
        if row_count == len(self.rows):
            return self.state
        rows = self.rows[:row_count]
        step = next((row["step"] for row in reversed(rows) if "step" in row), 0)
        return self.state | _BEST_MODEL_FIELDS | {"log_history": rows, "global_step": step}

    def get_decile_states(self):
        """Return the state after each tenth of the rows."""
        row_counts = {math.ceil(len(self.rows) * decile / 10) for decile in range(1, 11)}
        return [self.truncate_state(row_count) for row_count in sorted(row_counts)]

    def get_row_counts_from_onset(self):
        """Return the row count at each loss row from the labeled onset, and the total row count."""
        row_counts = [
            row_count
            for row_count, row in enumerate(self.rows, start=1)
            if "loss" in row and row["step"] >= self.label["onset_step"]
        ]
        return [*row_counts, len(self.rows)]


@dataclass
class DetectionScore:
    broken_count: int
    healthy_count: int
    detected_count: int
    early_count: int
    false_alert_count: int


def load_labeled_runs(directories):
    return [
        LabeledRun(label, json.loads((directory / f"{label['id']}.json").read_text()))
        for directory in directories
        for label in map(json.loads, (directory / "manifest.jsonl").read_text().splitlines())
    ]


def filter_by_verdict(runs, verdict):
    return [run for run in runs if run.label["verdict"] == verdict]


def evaluate_state(state):
    """Return the `DetectionResult` for a parsed state file, with the default thresholds."""
    history = History().with_rows(state["log_history"])
    metadata = StateMetadata.from_document(state, history.last_step)
    return evaluate_rules(history, metadata, Thresholds())


def get_finding_kinds(state):
    return {finding.kind for finding in evaluate_state(state).findings}


def has_critical_finding(state):
    return evaluate_state(state).critical_finding is not None


def compute_score(runs, has_alert=has_critical_finding):
    """Score a tool. `has_alert(state)` returns whether it raises a critical alert for `state`."""

    def is_detected(run):
        onset_step, states = run.label["onset_step"], run.get_decile_states()
        return any(has_alert(state) for state in states if state["global_step"] >= onset_step)

    def is_detected_early(run):
        row_count = run.get_row_counts_from_onset()[:EARLY_DETECTION_ROWS][-1]
        return has_alert(run.truncate_state(row_count))

    broken_runs = filter_by_verdict(runs, "broken")
    healthy_runs = filter_by_verdict(runs, "healthy")
    return DetectionScore(
        broken_count=len(broken_runs),
        healthy_count=len(healthy_runs),
        detected_count=sum(map(is_detected, broken_runs)),
        early_count=sum(map(is_detected_early, broken_runs)),
        false_alert_count=sum(any(map(has_alert, run.get_decile_states())) for run in healthy_runs),
    )


def has_transient_warning(run):
    """Return whether a warning at some decile is absent from the complete run."""
    warning_kinds = {
        finding.kind
        for state in run.get_decile_states()
        for finding in evaluate_state(state).findings
        if not finding.is_critical
    }
    return bool(warning_kinds - get_finding_kinds(run.state))


def measure_detection_delay(run):
    """Return the number of loss rows from the onset to the first critical finding, or inf."""
    for delay, row_count in enumerate(run.get_row_counts_from_onset(), start=1):
        if has_critical_finding(run.truncate_state(row_count)):
            return delay
    return math.inf


@cache
def load_command(name):
    return entry_points(group="console_scripts")[name].load()


def has_cli_alert(name, arguments, state):
    """Return whether a peer's CLI exits with 1, which `arguments` restrict to its top severity."""
    run_cli = load_command(name)
    discarded_output = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.redirect_stdout(discarded_output),
        contextlib.redirect_stderr(discarded_output),
    ):
        path = Path(directory, "trainer_state.json")
        path.write_text(json.dumps(state))
        try:
            with mock.patch.object(sys, "argv", [name, *arguments, str(path)]):
                sys.exit(run_cli())
        except SystemExit as exit_request:
            return exit_request.code == 1
        except Exception:  # A crash is not an alert.
            return False


def has_trainpulse_alert(state):
    monitor = Monitor()
    for row in state["log_history"]:
        for key in ("loss", "grad_norm", "learning_rate"):
            if isinstance(row.get(key), int | float):
                monitor.log(key, row.get("step", 0), row[key])
    return any(alert.severity == "critical" for alert in monitor.alerts)


PEERS = {
    "runmedic": partial(has_cli_alert, "runmedic", ["diagnose", "--fail-on", "critical"]),
    "losslint": partial(has_cli_alert, "losslint", ["check", "--fail-severity", "error"]),
    "trainspotter": partial(has_cli_alert, "trainspotter", ["analyze", "--fail-on", "error"]),
    "finetune-doctor": partial(
        has_cli_alert, "finetune-doctor", ["diagnose", "--fail-on", "critical"]
    ),
    "rldoctor": partial(has_cli_alert, "rldoctor", ["diagnose", "--fail-on", "critical"]),
    "trainproof": partial(has_cli_alert, "trainproof", ["doctor"]),
    "trainpulse": has_trainpulse_alert,
}


def print_scores(scores_by_name):
    rows = [
        [
            name,
            f"{score.detected_count} of {score.broken_count}",
            score.early_count,
            f"{score.false_alert_count} of {score.healthy_count}",
        ]
        for name, score in scores_by_name.items()
    ]
    print_table(["", "Caught", "Early", "False alerts"], rows)


def print_delay_and_warnings(runs):
    def format_count(selected_runs, predicate):
        return f"{sum(map(predicate, selected_runs))} of {len(selected_runs)}"

    def format_kind_count(selected_runs, kind):
        return format_count(selected_runs, lambda run: kind in get_finding_kinds(run.state))

    healthy_runs, flat_runs = filter_by_verdict(runs, "healthy"), filter_by_verdict(runs, "flat")
    overfit_runs = [run for run in runs if "overfit" in run.label["kinds"]]
    delays = list(map(measure_detection_delay, filter_by_verdict(runs, "broken"))) or [math.nan]
    figures = {
        "Median loss rows from the onset to the alert": f"{statistics.median(delays):g}",
        "`no_learning` on flat runs": format_kind_count(flat_runs, "no_learning"),
        "`no_learning` on healthy runs": format_kind_count(healthy_runs, "no_learning"),
        "`overfit` on runs so marked": format_kind_count(overfit_runs, "overfit"),
        "Healthy runs that end with a warning": format_count(
            healthy_runs, lambda run: bool(get_finding_kinds(run.state))
        ),
        "Healthy runs with a transient warning": format_count(healthy_runs, has_transient_warning),
    }
    print_table(["trainer-watcher", ""], figures.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--part", choices=["tuning", "held-out", "all"], default="tuning")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    runs = load_labeled_runs(arguments.directories)
    runs = [run for run in runs if arguments.part in (run.split, "all")]
    runs = [run for run in runs if not run.label.get("needs_initial_loss")]
    tools = {"trainer-watcher": has_critical_finding, **({} if arguments.no_peers else PEERS)}
    print_scores(
        {
            f"{name} {version(name)}": compute_score(runs, has_alert)
            for name, has_alert in tools.items()
        }
    )
    print_scores(
        {
            training_type: compute_score(
                [run for run in runs if run.training_type == training_type]
            )
            for training_type in TrainingType
        }
    )
    print_delay_and_warnings(runs)


if __name__ == "__main__":
    main()
