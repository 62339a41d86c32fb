"""The job, evaluation, token and cause metrics, and user labels."""

import time
from dataclasses import replace

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)
from tests.support.reporting import write_job
from tests.support.scanner import MetricSamples, ScanHarness
from watcher.config import Config
from watcher.incidents.incident import Incident, IncidentType
from watcher.metrics.exposition import MetricsRenderer
from watcher.metrics.run_values import estimate_tokens_per_second, format_incident_cause


def test_job_info_names_host(root, scanner):
    write_job(root, {})

    assert scanner.scrape_metrics()("trainer_job_info", hostname="node7", slurm_job_id="") == 1


def test_job_info_names_pod_and_model(root, scanner):
    job = {"version": 2, "host": "node7", "pod": "job-0", "hyperparameters": {"model_name": "gpt2"}}
    lines = [make_begin_line(0) | job, *make_callback_lines(make_healthy_rows(3))]
    append_lines(root / "run" / CALLBACK_LOG, lines)

    assert scanner.scrape_metrics()("trainer_job_info", pod_name="job-0", model_name="gpt2") == 1


def test_eval_step_rewinds_on_resume(root, scanner):
    rows = [*make_healthy_rows(2), {"step": 20, "eval_wer": 9.0}]
    write_checkpoint(root, [*rows, {"step": 40, "eval_loss": 1.0}], mtime=scanner.now - 5000)
    assert scanner.scrape_metrics()("trainer_eval_step") == 40

    write_checkpoint(root, [*rows, {"step": 30, "loss": 7.0}], mtime=scanner.now)

    assert scanner.scrape_metrics(60)("trainer_eval_step") == 20


@pytest.mark.parametrize(
    ("key", "values", "expected_rate"),
    [
        ("train_tokens_per_second", [5, 6, 7, 8], 8),
        ("num_tokens", [1000, 2000, 3000, 1000], 200),
        ("other", [1, 2, 3, 4], None),
    ],
)
def test_token_rate(root, scanner, key, values, expected_rate):
    rows = [row | {key: value} for row, value in zip(make_healthy_rows(4), values, strict=True)]
    write_checkpoint(root, rows)
    run = scanner.scan_run()

    run = replace(run, timing=replace(run.timing, steps_per_second=2))

    assert estimate_tokens_per_second(run) == expected_rate


def test_token_rate_ignores_inflated_rate_after_resume(root, scanner):
    rows = make_healthy_rows(4)
    for row, runtime in zip(rows, [5, 10, 15, 5], strict=True):
        token_count = 100 * row["step"]
        row |= {"num_input_tokens_seen": token_count, "train_runtime": runtime}
        row["train_tokens_per_second"] = token_count / runtime
    write_checkpoint(root, rows)
    run = scanner.scan_run()

    run = replace(run, timing=replace(run.timing, steps_per_second=2))

    assert estimate_tokens_per_second(run) == 200


@pytest.mark.parametrize(
    ("message", "expected_cause"),
    [
        (
            "Loss has been exactly 0 since step 9 (3 rows): likely NaN, which is logged as 0.",
            "Loss has been exactly 0: likely NaN, which is logged as 0.",
        ),
        (
            "Loss has been NaN since step 9 (3 rows): likely fp16; it had risen since step 5.",
            "Loss has been NaN: likely fp16.",
        ),
        (
            "eval_wer > 0.3 has been true since step 9 (3 rows), last with eval_wer = 0.5.",
            "eval_wer > 0.3 has been true.",
        ),
        (
            "Loss spiked to 6.6: likely a bad batch. The last good checkpoint is checkpoint-5.",
            "likely a bad batch.",
        ),
    ],
)
def test_finding_cause_omits_only_changing_numbers(message, expected_cause):
    assert format_incident_cause(Incident(IncidentType.WARNING, "", message)) == expected_cause


def test_failure_cause_has_exception(root, scanner):
    write_job(root, {}, {"event": "end", "step": 90, "outcome": "failed", "failure": "OSError: 28"})

    (sample,) = scanner.scrape_metrics().get_samples("trainer_incident_info", trouble="failed")

    assert sample.labels["cause"].endswith("OSError: 28")


def test_finding_cause_is_constant(root, scanner):
    causes = set()
    for nan_count in (5, 9):
        write_checkpoint(root, make_nan_rows(20, nan_count))
        (sample,) = scanner.scrape_metrics(5).get_samples("trainer_incident_info", trouble="broken")
        causes.add(sample.labels["cause"])

    assert len(causes) == 1
    assert causes != {""}


def test_user_labels_and_url_are_exported(root, scanner):
    write_checkpoint(root, make_nan_rows(20, 5))
    snapshot = scanner.scan()
    run = replace(snapshot.runs[0], labels=frozendict(team='a "b"'))

    body, _ = MetricsRenderer("https://w.example").render(replace(snapshot, runs=(run,)), {})

    metrics = MetricSamples(body.decode())
    assert metrics("trainer_run_info", team='a "b"') == 1
    assert metrics("trainer_incident", trouble="broken", team='a "b"') == 210
    assert metrics("watcher_web_info", url="https://w.example") == 1


def test_unreadable_run_has_user_labels(root, tmp_path):
    write_file(root / "speech/a" / STATE_FILE, "<html>", mtime=time.time() - 60)
    config_path = write_file(tmp_path / "config.toml", "label_patterns = ['^(?P<team>[^/]+)/']")

    metrics = ScanHarness(root, config=Config.load(config_path)).scrape_metrics()

    assert metrics.get_samples("trainer_incident", trouble="unreadable", team="speech")
