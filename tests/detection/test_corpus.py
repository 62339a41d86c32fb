"""The rules on the labeled corpora of real runs."""

import json
import os
from pathlib import Path

import pytest
import xxhash

from benchmarks.detection import compute_score, get_finding_kinds, load_labeled_runs
from tests.support.scanner import ScanHarness
from watcher.detection import evaluate_rules
from watcher.history import History, StateMetadata
from watcher.thresholds import Thresholds

pytestmark = [pytest.mark.corpus, pytest.mark.slow]

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden/findings"
CORPUS_NAMES = ["induced", "induced-2", "induced-3", "public", "public-2", "public-3"]


def replay_run(run):
    """Evaluate the rules after each row of `run`, and return its record for the golden file.

    `findings` maps each row count at which the findings change to their kind, severity, onset step
    and last valid step. `DetectionResult.last_valid_step` changes at almost every row, so only a
    hash of its sequence is recorded.
    """
    history, thresholds = History(), Thresholds()
    changes, previous_findings, last_valid_steps = {}, [], []
    for row_count, row in enumerate(run.rows, start=1):
        history = history.with_rows([row])
        metadata = StateMetadata.from_document(run.truncate_state(row_count), history.last_step)
        result = evaluate_rules(history, metadata, thresholds)
        findings = [
            f"{finding.kind} {finding.severity} {finding.onset_step} {finding.last_valid_step}"
            for finding in result.findings
        ]
        if findings != previous_findings:
            changes[str(row_count)] = previous_findings = findings
        last_valid_steps.append(result.last_valid_step)
    return {
        "id": run.label["id"],
        "last_valid_steps": xxhash.xxh32_hexdigest(json.dumps(last_valid_steps).encode()),
        "findings": changes,
    }


@pytest.mark.parametrize("corpus_name", CORPUS_NAMES)
def test_findings_match_golden_file(corpus, corpus_name):
    """Set UPDATE_GOLDEN=1 to rewrite the golden files after an intended change of the rules."""
    golden_path = GOLDEN_DIRECTORY / f"{corpus_name}.jsonl"

    actual = [replay_run(run) for run in load_labeled_runs([corpus / corpus_name])]

    if os.environ.get("UPDATE_GOLDEN"):
        lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in actual)
        golden_path.write_text("".join(lines))
    expected = [json.loads(line) for line in golden_path.read_text().splitlines()]
    for actual_record, expected_record in zip(actual, expected, strict=True):
        assert actual_record == expected_record


def test_critical_finding_accuracy(corpus):
    score = compute_score(load_labeled_runs([corpus / "public", corpus / "induced"]))

    assert score.broken_count == 28
    assert score.detected_count == 28
    assert score.early_count >= 26
    assert score.healthy_count == 361
    assert score.false_alert_count == 0


@pytest.mark.parametrize(
    ("corpus_name", "min_detected_count", "max_false_alert_count"),
    [("public-2", 22, 0), ("public-3", 34, 1), ("induced-2", 29, 0), ("induced-3", 16, 0)],
)
def test_accuracy_on_later_corpora(corpus, corpus_name, min_detected_count, max_false_alert_count):
    score = compute_score(load_labeled_runs([corpus / corpus_name]))

    assert score.detected_count >= min_detected_count
    assert score.false_alert_count <= max_false_alert_count


def test_warning_accuracy(corpus):
    runs = load_labeled_runs([corpus / "public", corpus / "induced"])

    def get_warning_rate(kind, is_selected):
        selected_runs = [run for run in runs if is_selected(run.label)]
        warning_count = sum(kind in get_finding_kinds(run.state) for run in selected_runs)
        return warning_count / len(selected_runs)

    assert get_warning_rate("no_learning", lambda label: label["verdict"] == "flat") >= 0.8
    assert get_warning_rate("no_learning", lambda label: label["verdict"] == "healthy") <= 0.03
    assert get_warning_rate("overfit", lambda label: "overfit" in label["kinds"]) >= 0.8


@pytest.mark.parametrize("name", ["cosine-midrun", "llama2-every-step", "pasted-from-web"])
def test_healthy_sample_has_no_findings(corpus, name):
    assert ScanHarness(corpus / f"samples/{name}.json").scan_run().findings == ()


@pytest.mark.parametrize("name", ["whisper-cer", "whisper-wer"])
def test_whisper_sample_overfits(corpus, name):
    (finding,) = ScanHarness(corpus / f"samples/{name}.json").scan_run().findings

    assert finding.kind == "overfit"
    assert "went on improving" in finding.message
