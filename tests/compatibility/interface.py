"""Capture what programs depend on: options, JSON, metrics and the exported table.

`python -m tests.compatibility.interface VERSION` writes the golden files of a release.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import REPOSITORY_ROOT, DaemonProcess, run_checked, run_process
from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.release import build_command, extract_release

# Sentences may be reworded, and times and sizes differ between captures. Only types are compared.
VARIABLE_FIELDS = {"message", "why", "remedies", "caveat", "unchecked", "owner"}
VARIABLE_FIELDS |= {"last_update", "estimated_finish"}
VARIABLE_METRICS = re.compile(r".*(_timestamp_seconds|_bytes|_duration_seconds|_total|_active)")
VARIABLE_LABELS = {"owner", "version"}

PRINT_COMMANDS = """
import click, json
from watcher.cli import main
commands = {
    name: command.to_info_dict(click.Context(command)) for name, command in main.commands.items()
}
for name, command in main.commands.items():
    commands[name]["prefix"] = command.context_settings.get("auto_envvar_prefix")
print(json.dumps(commands, default=lambda value: None))
sys.exit()
"""


def get_golden_path(version, part):
    return REPOSITORY_ROOT / "tests/golden" / f"interface-{version}" / f"{part}.json"


def write_example_runs(root):
    """Write a run in each state, with every field of the JSON document set in at least one."""
    now = int(time.time())
    eval_row = {"step": 100, "eval_loss": 2.0, "eval_f1": 0.5}
    for row_count in (20, 25):
        rows = [*make_healthy_rows(10), eval_row, *make_nan_rows(20, 5)[10:row_count]]
        write_checkpoint(root / "nan", rows, now - 2000 + 60 * row_count, best_metric=2.0)
    write_checkpoint(root / "team/finished", make_healthy_rows(30), now - 60, max_steps=300)
    write_checkpoint(root / "stalled", make_healthy_rows(8), now - 13 * 3600)
    write_checkpoint(root / "abandoned", make_healthy_rows(8), now - 5 * 86400)
    policy_rows = make_rows([0.0] * 8, reward=[index / 8 for index in range(8)], reward_std=0.3)
    write_checkpoint(root / "policy", policy_rows, now - 60)
    write_file(root / "truncated/checkpoint-10" / STATE_FILE, "{", now - 60)
    job = {"host": "node1", "pid": 77, "slurm_job": "12", "hyperparameters": {"seed": 42}}
    events = [
        {"event": "begin", "version": 2, "step": 0, "max_steps": 900, **job},
        *({"event": "log", "row": row} for row in make_healthy_rows(6)),
        {"event": "end", "step": 60, "outcome": "failed", "failure": "killed by SIGKILL"},
    ]
    lines = [
        {**event, "attempt": "a1", "time": now - 200 + 10 * index}
        for index, event in enumerate(events)
    ]
    append_lines(root / "failed" / CALLBACK_LOG, lines, now - 130)


def capture_options(tree):
    """Return each command's options by flag, with their defaults and environment variables."""
    commands = json.loads(run_checked(*build_command(tree, PRINT_COMMANDS)))
    return {
        name: {
            flag: {
                "variable": parameter["envvar"]
                or f"{command['prefix']}_{parameter['name'].upper()}",
                "default": parameter["default"] or None,
                "is_flag": parameter["is_flag"],
                "multiple": parameter["multiple"],
            }
            for parameter in command["params"]
            if parameter["param_type_name"] == "option" and "--help" not in parameter["opts"]
            for flag in parameter["opts"]
        }
        for name, command in commands.items()
    }


def capture_outputs(tree, directory):
    """Return the JSON, metrics and exported table that the source in `tree` gives, by part."""
    root, command = directory / "runs", build_command(tree)
    write_example_runs(root)
    check = run_process(*command, "check", "--json", "--sort", "eval_f1", root)
    run_process(*command, "export", root, "-o", directory / "history.parquet")
    table = pl.read_parquet(directory / "history.parquet")
    with DaemonProcess(directory, "serve", root, command=command) as daemon:
        series_query = {"run": "nan", "key": ["loss", "grad_norm"]}
        routes = {
            "/api/runs": daemon.get_json("/api/runs", key="loss"),
            "/api/keys": daemon.get_json("/api/keys", run="nan"),
            "/api/outlines": daemon.get_json("/api/outlines", run="nan", axis="epoch"),
            "/api/history": daemon.get_json(
                "/api/history", **series_query, max_points=8, smoothed=0.5, from_step=30
            ),
        }
        scrape = daemon.get("/metrics")[1].decode()
    outputs = {
        "check": {"exit_status": check.returncode, "document": json.loads(check.stdout)},
        "routes": routes,
        "metrics": parse_metrics(scrape),
        "export": {
            "schema": {name: str(data_type) for name, data_type in table.schema.items()},
            "row_count": table.height,
            "first_rows": table.head(12).rows(),
        },
    }
    return mask_variable_fields(json.loads(json.dumps(outputs).replace(str(root), "ROOT")))


def parse_metrics(scrape):
    """Return the type and the series of each metric family, by name."""

    def format_labels(labels):
        masked = labels | dict.fromkeys(VARIABLE_LABELS & labels.keys(), "*")
        return ",".join(f"{name}={value}" for name, value in sorted(masked.items()))

    def format_value(sample):
        return "*" if VARIABLE_METRICS.fullmatch(sample.name) else f"{sample.value:.6g}"

    return {
        family.name: {
            "type": family.type,
            "series": {
                format_labels(sample.labels): format_value(sample) for sample in family.samples
            },
        }
        for family in text_string_to_metric_families(scrape)
        if family.name.startswith(("trainer_", "watcher_"))
    }


def mask_variable_fields(value):
    if isinstance(value, list):
        return list(map(mask_variable_fields, value))
    if not isinstance(value, dict):
        return value
    return {
        key: type(item).__name__ if key in VARIABLE_FIELDS else mask_variable_fields(item)
        for key, item in value.items()
    }


def write_golden_files(version):
    with tempfile.TemporaryDirectory() as directory:
        tree = extract_release(Path(directory, "release"), version)
        parts = {"options": capture_options(tree), **capture_outputs(tree, Path(directory))}
    for part, content in parts.items():
        write_file(get_golden_path(version, part), json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    write_golden_files(sys.argv[1])
