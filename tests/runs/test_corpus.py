"""Files and output directories that real jobs wrote."""

import json
import re

import pytest

from tests.support.files import STATE_FILE, write_file
from tests.support.oracle import compute_expected_cells, get_history_cells
from tests.support.runs import DAY, get_error_reasons, scan_state
from tests.support.scanner import ScanHarness


def parse_state_file(path):
    """Parse `path` with `json`, after removing the table markup of text pasted from a web page."""
    return json.loads(re.sub(r"(?m)^\| | \| \|$", "", path.read_text()))


def assert_run_matches_file(run, path):
    document = parse_state_file(path)
    assert get_history_cells(run.history) == compute_expected_cells(document["log_history"]), path
    assert run.metadata.global_step == document["global_step"], path


def replay_scenario(trees, write_order, scenario, output_directory):
    """Write the files of `scenario` in order, and return a scanner that scanned after each one."""
    output_directory.mkdir()
    scanner = ScanHarness(output_directory)
    mtime = scanner.now - 99
    for phase in (f"{scenario}.before", scenario):
        for relative_path in write_order.get(phase, []):
            mtime += 1
            content = (trees / phase / relative_path).read_bytes()
            write_file(output_directory / relative_path, content, mtime)
            scanner.scan()
    for path in list(output_directory.rglob(STATE_FILE)):
        if str(path.relative_to(output_directory)) not in write_order[scenario]:
            path.unlink()
    return scanner


@pytest.mark.slow
def test_every_file_matches_reference_parser(corpus):
    paths = [path for path in corpus.rglob("*.json") if path.name != "write-order.json"]
    assert len(paths) > 700
    for path in paths:
        snapshot = ScanHarness(path).scan()
        if "lfs-pointers" in path.parts:
            assert get_error_reasons(snapshot) == ["lfs_pointer"]
        else:
            assert_run_matches_file(snapshot.runs[0], path)


def test_scenarios_show_last_written_state(corpus, tmp_path):
    trees = corpus / "scenarios/trees"
    write_order = json.loads((corpus / "scenarios/write-order.json").read_text())
    scenarios = [name for name in write_order if not name.endswith(".before")]
    assert scenarios
    for scenario in scenarios:
        scanner = replay_scenario(trees, write_order, scenario, tmp_path / scenario)
        for snapshot in (scanner.scan(), ScanHarness(tmp_path / scenario).scan()):
            assert snapshot.runs
            for run in snapshot.runs:
                run_paths = [
                    path
                    for path in write_order[scenario]
                    if run.name in (scenario, path.split("/")[0])
                ]
                assert_run_matches_file(run, trees / scenario / run_paths[-1])


@pytest.mark.parametrize(
    ("scenario", "expected_state"),
    [
        ("rotation", "finished"),
        ("early_stop", "stopped"),
        ("early_stop@4.46.3", "stopped"),
        ("jit_sigterm", "stopped"),
        ("stop_from_on_log", "stopped"),
        ("rotation@4.37.2", "finished"),
        ("ddp_rank0", "abandoned"),
    ],
)
def test_scenario_final_state(corpus, scenario, expected_state):
    scanner = ScanHarness(corpus / "scenarios/trees" / scenario)

    assert scan_state(scanner, 30 * DAY) == expected_state


def test_live_logs_merge_into_state_history(corpus, tmp_path):
    layouts = [*corpus.glob("layouts/llama-factory-*"), *corpus.glob("layouts/ms-swift-*")]
    assert len(layouts) == 6
    for layout in layouts:
        (log_path,) = layout.glob("*.jsonl")
        state_paths = sorted(
            layout.rglob(STATE_FILE), key=lambda path: len(parse_state_file(path)["log_history"])
        )
        final_rows = parse_state_file(state_paths[-1])["log_history"]
        expected_losses = [
            (row["step"], round(row["loss"], 6)) for row in final_rows if "loss" in row
        ]
        output_directory = tmp_path / layout.name
        output_directory.mkdir()
        scanner = ScanHarness(output_directory)
        for path in [log_path, *state_paths]:
            write_file(output_directory / path.relative_to(layout), path.read_bytes())
            history = scanner.scan_run().history
            series = history.head(len(final_rows)).get_series("loss")
            losses = list(zip(series.steps, series.values.round(6), strict=True))
            assert losses == expected_losses, path
        saved_history = history.head(len(final_rows))
        assert get_history_cells(saved_history) == compute_expected_cells(final_rows)
        # Where the log continues past the last state file, no value is added twice.
        logged = [(step, key) for _, step, key, _ in get_history_cells(history) if key != "epoch"]
        assert len(logged) == len(set(logged))
