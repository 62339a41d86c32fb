"""Compare the results of the dashboards' queries with the files of the runs.

Prometheus has an old block and an external label, and reads from two shards. No Grafana runs.
"""

import json
import math
import re
import socket
import time
from contextlib import ExitStack
from operator import itemgetter
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.daemon import (
    REPOSITORY_ROOT,
    DaemonProcess,
    http_get,
    require_executable,
    run_checked,
    wait_until,
)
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
from tests.support.grafana import DashboardClient
from tests.support.promtool import RULES_PATH
from tests.support.servers import PrometheusServer

pytestmark = pytest.mark.integration

DAY = 24 * 3600
QUOTED_RUN = 'speech/it\'s "v1.2" (lr=3e-4|wd+1) & \\é'
EVAL_ROWS = [{"step": 100 * number, "eval_f1 (macro)": number / 4} for number in (1, 2, 3)]
POLICY_ROWS = [
    row | {"reward": index / 50, "reward_std": 0.3, "kl": 0.01}
    for index, row in enumerate(make_healthy_rows(40))
]
HEALTHY_ROWS = make_healthy_rows(40)
SYNTHETIC_ROWS = {
    QUOTED_RUN: sorted(POLICY_ROWS + EVAL_ROWS, key=itemgetter("step")),
    "old": HEALTHY_ROWS,
    "infinite": [*HEALTHY_ROWS[:-1], HEALTHY_ROWS[-1] | {"grad_norm": math.inf}],
    "nonfinite": make_nan_rows(20, 5),
    "stalled": HEALTHY_ROWS[:3],
    "failed": HEALTHY_ROWS[:2],
}
RUN_NAMES = sorted([*SYNTHETIC_ROWS, "resumed"])
CONFIG = """
label_patterns = ['^(?P<team>[^/]+)/']

[runs.failed]
labels = { project = "asr" }
"""
GPU_VALUES = {"GPU_UTIL": 75, "FB_USED": 1024, "FB_FREE": 1024}
COUNTS = {
    "Broken": "1",
    "Failed": "1",
    "Stalled": "1",
    "Unreadable": "1",
    "Warnings": "0",
    "Running": "3",
    "Finished": "1",
}


class Deployment:
    """Two shards that watch `root`, and a Prometheus with the rules in deploy/."""

    def __init__(self, directory, stack):
        self.root, self._directory, self._stack = directory / "runs", directory, stack
        self.rows = dict(SYNTHETIC_ROWS)
        write_synthetic_runs(self.root)
        write_file(directory / "config.toml", CONFIG)
        write_old_block(directory)
        self.shards = [self.start_shard(index) for index in range(2)]
        self.prometheus = stack.enter_context(
            PrometheusServer(
                directory,
                *self.shards,
                external_labels={"cluster": "test"},
                rule_files=[str(RULES_PATH), str(write_mock_gpu_rules(directory))],
            )
        )
        self.wait_for_shards(2)
        self.start_time = time.time()

    def start_shard(self, index, port=0):
        options = [f"--shard={index}/2", "--config=config.toml"]
        daemon = DaemonProcess(self._directory, "serve", self.root, *options, port=port)
        return self._stack.enter_context(daemon)

    def wait_for_shards(self, count):
        wait_until(lambda: self.prometheus.query_values("sum(watcher_ready)") == [count])

    def open_dashboard(self, name, **selections):
        return DashboardClient(self.prometheus, name, self.start_time, **selections)

    def get_points(self, key):
        """Return the [step, value] pairs of `key` in the files, by run. Each step occurs once."""
        values_by_run = {
            run: {row["step"]: format_value(row[key]) for row in rows if key in row}
            for run, rows in self.rows.items()
        }
        return {
            run: [*map(list, values.items())] for run, values in values_by_run.items() if values
        }

    def get_latest_values(self, key):
        return {run: points[-1][1] for run, points in self.get_points(key).items()}


def write_synthetic_runs(root):
    now = time.time()
    write_checkpoint(root / QUOTED_RUN, SYNTHETIC_ROWS[QUOTED_RUN][:11], mtime=now - 600)
    for name in (QUOTED_RUN, "infinite", "nonfinite"):
        write_checkpoint(root / name, SYNTHETIC_ROWS[name], mtime=now)
    write_checkpoint(root / "old", HEALTHY_ROWS, mtime=now - 40 * DAY, max_steps=400)
    write_checkpoint(root / "stalled", SYNTHETIC_ROWS["stalled"], mtime=now - 13 * 3600)
    end_line = {"event": "end", "outcome": "failed", "failure": "OSError", "step": 20, "time": now}
    log_lines = make_callback_lines(SYNTHETIC_ROWS["failed"], now - 20, seconds_per_step=1)
    append_lines(
        root / "failed" / CALLBACK_LOG, [make_begin_line(0, now - 20), *log_lines, end_line]
    )
    write_file(root / "unreadable" / STATE_FILE, "<html>")


def write_old_block(directory):
    """Write a local block, with which Prometheus needs `read_recent` to read recent rows."""
    samples = write_file(
        directory / "old.txt", f"old_metric 1 {time.time() - 2 * DAY:.0f}\n# EOF\n"
    )
    arguments = ["tsdb", "create-blocks-from", "openmetrics", samples, directory / "tsdb"]
    run_checked(require_executable("promtool"), *arguments)


def write_mock_gpu_rules(directory):
    """Write rules that record the series of a dcgm-exporter on this host, and return their path."""
    labels = {"Hostname": socket.gethostname(), "gpu": "0"}
    rules = [
        {"record": f"DCGM_FI_DEV_{name}", "expr": f"vector({value})", "labels": labels}
        for name, value in GPU_VALUES.items()
    ]
    document = {"groups": [{"name": "dcgm", "rules": rules}]}
    return write_file(directory / "dcgm.yml", yaml.safe_dump(document))


def train_and_resume(deployment):
    """Train to step 30, then resume from step 10 to step 40 with other batches."""
    transformers = pytest.importorskip("transformers")
    from examples import tiny_job
    from watcher.callback import WatcherCallback

    def wait_for_scrapes(step):
        expression = f'count_over_time((trainer_global_step{{run="resumed"}} == {step})[2s:250ms])'
        wait_until(lambda: deployment.prometheus.query_values(expression) >= [6])

    class ScrapeBarrier(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            wait_for_scrapes(state.global_step)

        on_train_begin = on_save

    def train(checkpoint=None, **arguments):
        callbacks = [WatcherCallback(), ScrapeBarrier()]
        arguments |= {"eval_steps": 10, "save_steps": 10, "include_num_input_tokens_seen": True}
        trainer = tiny_job.create_trainer(output_directory, callbacks, 640, **arguments)
        trainer.train(checkpoint)
        return trainer

    output_directory = deployment.root / "resumed"
    train(max_steps=30)
    train(str(output_directory / "checkpoint-10"), max_steps=40, data_seed=1).save_state()
    state = json.loads((output_directory / STATE_FILE).read_text())
    deployment.rows["resumed"] = state["log_history"]
    is_finished = 'trainer_run_state{run="resumed", state="finished"}'
    wait_until(lambda: deployment.prometheus.query_series(is_finished))


def format_value(value):
    """Return a number, or Prometheus's text for one, in a form in which NaN equals NaN."""
    return repr(float(value))


def get_values(all_series, label="run"):
    return {series["metric"].get(label): format_value(series["value"][1]) for series in all_series}


def get_curves(all_series, label="run"):
    return {
        series["metric"][label]: [[at, format_value(value)] for at, value in series["values"]]
        for series in all_series
    }


def get_labels(all_series, label):
    return {series["metric"].get("run"): series["metric"].get(label) for series in all_series}


def query_scraped_points(dashboard, key, run):
    """Return the value at each step, pairing the two queries by time as the panel does."""
    steps, values = (
        dict(
            get_curves(dashboard.query_panel("$scraped_key", ref_id, scraped_key=key)).get(run, [])
        )
        for ref_id in "AB"
    )
    return {(int(float(steps[at])), value) for at, value in values.items() if at in steps}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        deployment = Deployment(tmp_path_factory.mktemp("deployment"), stack)
        train_and_resume(deployment)
        yield deployment


@pytest.fixture
def overview(deployment):
    return deployment.open_dashboard("fleet")


@pytest.fixture
def comparison(deployment):
    return deployment.open_dashboard("run", run=RUN_NAMES)


@pytest.fixture
def stopped_shard_runs(deployment):
    """The names of the runs of a shard that is down during the test."""
    shard = deployment.shards[1]
    names = {sample.labels["run"] for sample in shard.get_metrics().get_samples("trainer_loss")}
    assert set() < names < set(RUN_NAMES)
    shard.stop()
    deployment.wait_for_shards(1)
    yield names
    deployment.shards[1] = deployment.start_shard(1, shard.port)
    deployment.wait_for_shards(2)


def test_every_query_returns_series(overview, comparison):
    for dashboard in (overview, comparison):
        for panel in dashboard.panels:
            name = panel.get("repeat")
            repeats = [{name: value} for value in dashboard.options[name]] if name else [{}]
            for target in panel["targets"]:
                title = panel["title"] or panel["type"]
                results = [
                    dashboard.query_panel(title, target["refId"], **each) for each in repeats
                ]
                assert any(results), target["expr"]


def test_variable_options(deployment, overview, comparison):
    assert overview.options == {
        "root": [str(deployment.root)],
        "owner": [deployment.root.owner()],
        "labels": ['project="asr"', 'team="speech"'],
    }
    assert comparison.options["run"] == RUN_NAMES
    main_keys = {"loss", "learning_rate", "grad_norm", "reward", "kl"}
    main_keys |= {"eval_loss", "eval_accuracy", "eval_f1 (macro)"}
    assert set(comparison.options["key"]) == main_keys
    assert set(comparison.options["scraped_key"]) == main_keys
    assert {"epoch", "reward_std", "eval_runtime"} <= set(comparison.options["other_key"])
    assert len(comparison.options["system"]) == 4


def test_history_equals_files(deployment, comparison):
    for variable in ("key", "other_key"):
        for key in comparison.options[variable]:
            curves = get_curves(comparison.query_panel(f"${variable}", **{variable: key}))
            placeholders = {run: [[0, "nan"]] for run in RUN_NAMES}
            assert curves == placeholders | deployment.get_points(key), key


def test_history_step_range(deployment):
    dashboard = deployment.open_dashboard("run", run=["old"], min_step="20", max_step="40")
    curves = get_curves(dashboard.query_panel("$key", key="loss"))
    assert curves == {"old": deployment.get_points("loss")["old"][1:4]}


def test_history_smoothing(deployment):
    dashboard = deployment.open_dashboard("run", run=["old"], smoothing="0.6")
    _, value = get_curves(dashboard.query_panel("$key", key="loss"))["old"][1]
    first, second = (row["loss"] for row in HEALTHY_ROWS[:2])
    assert float(value) == pytest.approx((0.6 * first + second) / 1.6)


def test_onset_is_last_finite_point(comparison):
    onsets = get_curves(comparison.query_panel("$key", "B", key="grad_norm"))
    assert onsets == {"nonfinite": [[200, "1.0"]]}


def test_recent_rows_by_time(deployment):
    guide = (REPOSITORY_ROOT / "docs/grafana.md").read_text()
    selector = re.search("```promql\n(.*)", guide)[1].replace("$__range", "1h")
    curve = get_curves(deployment.prometheus.query_series(selector))["failed"]
    expected = [format_value(row["loss"]) for row in SYNTHETIC_ROWS["failed"]]
    assert [value for _, value in curve] == expected


def test_scraped_evaluations_follow_resume(deployment, comparison):
    points = query_scraped_points(comparison, "eval_loss", "resumed")
    assert points == set(map(tuple, deployment.get_points("eval_loss")["resumed"]))


def test_scraped_losses_follow_resume(deployment, comparison):
    logged_points = deployment.get_points("loss")["resumed"]
    points = query_scraped_points(comparison, "loss", "resumed")
    assert points >= {(step, value) for step, value in logged_points if step % 10 == 0}
    assert {value for _, value in points} <= {value for _, value in logged_points}


def test_scraped_values_omit_infinity(comparison):
    assert query_scraped_points(comparison, "grad_norm", "infinite") == set()
    assert query_scraped_points(comparison, "grad_norm", "old") == {(400, "1.0")}


def test_scraped_evaluation_is_at_its_step(comparison):
    assert query_scraped_points(comparison, "eval_f1 (macro)", QUOTED_RUN) == {(300, "0.75")}


@pytest.mark.parametrize(
    ("system", "expected"),
    [("trainer:gpu_utilization_ratio", 0.75), ("trainer:gpu_memory_used_bytes", 1 << 30)],
)
def test_gpu_panels(comparison, system, expected):
    curves = get_curves(comparison.query_panel("${system:text}", system=system), "series_name")
    assert len(curves) == len(RUN_NAMES)
    assert {value for _, value in curves["resumed (whole host)"]} == {"nan", format_value(expected)}


def test_summary_table(comparison):
    assert get_values(comparison.query_column("table", "Onset")) == {"nonfinite": "210.0"}
    assert get_values(comparison.query_column("table", "Resume from"))["resumed"] == "40.0"
    hostnames = get_labels(comparison.query_column("table", "Job info"), "hostname")
    assert hostnames == {"resumed": socket.gethostname()}
    assert comparison.query_stat("stat").startswith("All logged rows")


def test_hyperparameter_table(deployment):
    dashboard = deployment.open_dashboard("run", run=["resumed"])
    values = get_values(dashboard.query_panel("Differing values first"), "name")
    assert values["learning_rate"] == "0.003"


def test_counts(overview):
    assert overview.query_stat("Watcher") == "Up"
    assert {title: overview.query_stat(title) for title in COUNTS} == COUNTS


def test_incident_table(overview):
    incidents = overview.query_panel("Incidents")
    causes = {"nonfinite": "nonfinite", "failed": "failed", "stalled": "stalled"}
    assert get_labels(incidents, "cause") == causes | {"unreadable": "invalid"}
    steps = {"nonfinite": "210.0", "failed": "20.0", "stalled": "30.0", "unreadable": "0.0"}
    assert get_values(incidents) == steps


@pytest.mark.parametrize(
    ("column", "key"),
    [("Step", "step"), ("Loss", "loss"), ("Eval loss", "eval_loss"), ("Reward", "reward")],
)
def test_run_table_equals_files(deployment, overview, column, key):
    assert get_values(overview.query_column("Runs", column)) == deployment.get_latest_values(key)


def test_old_run_is_listed(overview):
    write_ages = overview.query_column("Runs", "Write age")
    assert get_labels(write_ages, "state")["old"] == "finished"
    assert float(get_values(write_ages)["old"]) // DAY == 40


def test_label_filter(deployment):
    overview = deployment.open_dashboard("fleet", labels=['team="speech"'])
    assert get_values(overview.query_column("Runs", "Step")) == {QUOTED_RUN: "400.0"}
    assert overview.query_stat("Broken") == "0"


def test_empty_selection(deployment):
    overview = deployment.open_dashboard("fleet", root=["/absent"])
    assert get_labels(overview.query_panel("Incidents"), "trouble") == {None: "none"}
    assert get_labels(overview.query_column("Runs", "Write age"), "state") == {None: "no runs"}


def test_alert_has_label_cause_and_link(deployment):
    alerts = deployment.prometheus.call_api("alerts")["alerts"]
    (alert,) = (alert for alert in alerts if alert["labels"]["alertname"] == "TrainerFailed")
    _, cause, link = alert["annotations"]["description"].splitlines()

    assert alert["labels"]["project"] == "asr"
    assert re.fullmatch("Cause: .*OSError", cause)
    assert link.endswith(f"/?{urlencode({'root': deployment.root, 'run': 'failed'})}")
    assert http_get(link)[0] == 200


def test_shard_down(deployment, stopped_shard_runs, overview, comparison):
    assert overview.query_stat("Watcher") == "Shard down"
    assert {overview.query_stat(title) for title in COUNTS} == {"unknown"}
    assert get_labels(overview.query_panel("Incidents"), "trouble")[None] == "unknown"
    assert comparison.query_stat("stat").startswith("A shard is down")
    expected = {
        run: points
        for run, points in deployment.get_points("loss").items()
        if run not in stopped_shard_runs
    }
    assert get_curves(comparison.query_panel("$key", key="loss")) == expected
