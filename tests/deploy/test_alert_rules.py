"""The inactive, firing and resolved states of each alert, through `promtool test rules`."""

import re
from typing import NamedTuple

import pytest

from tests.support.daemon import REPOSITORY_ROOT
from tests.support.promtool import (
    ROOT_LABELS,
    RULE_GROUPS,
    RUN_LABELS,
    TARGET_LABELS,
    make_gpu_series,
    make_series,
    run_rule_test,
)

RULES = [rule for group in RULE_GROUPS for rule in group["rules"]]
ALERT_RULES = {rule["alert"]: rule for rule in RULES if "alert" in rule}

USER_LABELS = {"team": "speech"}
RUN_QUERY_STRING = "root=%2Fruns&run=a+%22b%22"
RUN_URL = f"http://w:1/?{RUN_QUERY_STRING}"
NO_CHECKPOINT_LABELS = {"checkpoint": "", "resumable": ""}

# In promtool's notation, with one sample per minute.
CONSTANT_VALUES = "1x400"
INCIDENT_VALUES = "_x10 610x59 stale"  # From minute 10 to minute 70.


class Alert(NamedTuple):
    labels: dict[str, str]
    description: str


def make_ready_series(values=CONSTANT_VALUES, **labels):
    return make_series("watcher_ready", values, TARGET_LABELS, **labels)


def make_incident_series(incident_type, kind="", values=INCIDENT_VALUES, **labels):
    """Return `trainer_incident` as scraped, that is, without its empty labels."""
    defaults = {"owner": "kim", "state": "running", "checkpoint": "/copy/c-5", "resumable": "yes"}
    labels = {"trouble": incident_type, "kind": kind, **defaults, **USER_LABELS, **labels}
    nonempty_labels = {name: value for name, value in labels.items() if value}
    return make_series("trainer_incident", values, **nonempty_labels)


def make_running_series():
    return [
        make_series("trainer_run_info", CONSTANT_VALUES, owner="kim", **USER_LABELS),
        make_series("trainer_run_state", CONSTANT_VALUES, state="running"),
    ]


def make_run_alert(message, url=RUN_URL, **labels):
    all_labels = {**RUN_LABELS, **USER_LABELS, "owner": "kim", **labels}
    return Alert(all_labels, f'a "b" in /runs (owner kim) {message}\n{url}')


def make_critical_alert(kind="nonfinite", checkpoint="/copy/c-5", **labels):
    message = f"has had a critical finding since step 610: {kind}. Resume from {checkpoint}"
    return make_run_alert(message, **labels)


def make_warning_case(kind, message_suffix=""):
    message = f"has had a warning since step 610: {kind}.{message_suffix}"
    alert = make_run_alert(message, trouble="warning", kind=kind)
    return [make_incident_series("warning", kind)], alert


# The input series and the expected alert, by alert name.
ALERT_CASES = {
    "TrainerDiverged": ([make_incident_series("broken", "nonfinite")], make_critical_alert()),
    "TrainerFailed": (
        [make_incident_series("failed", state="failed", **NO_CHECKPOINT_LABELS)],
        make_run_alert(
            "failed at step 610. No checkpoint to resume from is known.",
            trouble="failed",
        ),
    ),
    "TrainerStalled": (
        [make_incident_series("stalled", state="stalled", resumable="no")],
        make_run_alert(
            "has made no progress since step 610. Resume from /copy/c-5 "
            "(weights only: the optimizer and the schedule will restart)",
            trouble="stalled",
        ),
    ),
    "TrainerNotLearning": make_warning_case("no_learning"),
    "TrainerOverfitting": make_warning_case("overfit", " The checkpoint to keep is /copy/c-5"),
    "TrainerRepeatedSpikes": (
        [make_series("trainer_spikes", "7x3 9x6 10x390"), *make_running_series()],
        make_run_alert("has repeated spikes.", trouble="spikes"),
    ),
    "TrainerGpusIdle": (
        [
            make_series("trainer_job_info", CONSTANT_VALUES, hostname="n1"),
            make_gpu_series("GPU_UTIL", "90x9 2x59 90x330", Hostname="n1"),
            *make_running_series(),
        ],
        make_run_alert(
            "is running, but all GPUs of host n1 are idle.\nHost: n1", trouble="idle_gpus"
        ),
    ),
    "TrainerCheckpointWillNotFit": make_warning_case("disk_full"),
    "TrainerBadCheckpoint": make_warning_case("bad_checkpoint", " Resume from /copy/c-5"),
    "TrainerRunWarning": make_warning_case("slowdown"),
    "TrainerTwoJobs": (
        [make_incident_series("two_jobs", **NO_CHECKPOINT_LABELS)],
        Alert(
            {**RUN_LABELS, **USER_LABELS, "trouble": "two_jobs"},
            f'a "b" in /runs has two jobs writing to its output directory.\n{RUN_URL}',
        ),
    ),
    "TrainerStateUnreadable": (
        [make_incident_series("unreadable", "invalid", **NO_CHECKPOINT_LABELS)],
        make_run_alert(
            "has a file that cannot be read (invalid).",
            trouble="unreadable",
            kind="invalid",
            reason="invalid",
        ),
    ),
    "TrainerRootUnreachable": (
        [make_series("trainer_incident", "_x10 0x59 stale", ROOT_LABELS, trouble="unreachable")],
        Alert(ROOT_LABELS, "w:1 cannot list /runs: its runs are not monitored."),
    ),
    "TrainerWatcherAccessDenied": (
        [make_series("watcher_denied_runs", "0x9 3x59 0x330", TARGET_LABELS)],
        Alert(
            TARGET_LABELS,
            "w:1 withholds 3 of its runs, so they are not monitored. Start trainer-watcher with "
            "--allow-user prometheus, give that user read access to the runs, or use --token-file.",
        ),
    ),
    "TrainerWatcherDown": (
        [make_series("up", "1x9 0x59 1x330", TARGET_LABELS)],
        Alert(TARGET_LABELS, "w:1 cannot be scraped: its runs are not monitored."),
    ),
}


def assert_alerts(directory, alert_name, input_series, expected_by_minute, **test_fields):
    """Assert that exactly the listed alerts of `alert_name` fire at each given minute."""
    rule = ALERT_RULES[alert_name]
    static_labels = {name: value for name, value in rule["labels"].items() if "{" not in value}
    alert_tests = [
        {
            "alertname": alert_name,
            "eval_time": f"{minute}m",
            "exp_alerts": [
                {
                    "exp_labels": alert.labels | static_labels,
                    "exp_annotations": rule["annotations"] | {"description": alert.description},
                }
                for alert in alerts
            ],
        }
        for minute, alerts in expected_by_minute.items()
    ]
    run_rule_test(directory, input_series, alert_rule_test=alert_tests, **test_fields)


@pytest.mark.integration
@pytest.mark.parametrize("alert_name", ALERT_RULES)
def test_alert_fires_and_resolves(tmp_path, alert_name):
    input_series, alert = ALERT_CASES[alert_name]
    expected = {9: [], 60: [alert], 300: []}
    assert_alerts(tmp_path, alert_name, [make_ready_series(), *input_series], expected)


@pytest.mark.integration
def test_retention_failure_description(tmp_path):
    incident = make_incident_series("warning", "not_kept", **NO_CHECKPOINT_LABELS)
    alert = make_run_alert(
        "is not protected from checkpoint rotation: --keep-good failed.",
        trouble="warning",
        kind="not_kept",
    )
    assert_alerts(tmp_path, "TrainerRunWarning", [make_ready_series(), incident], {60: [alert]})


@pytest.mark.integration
def test_alert_persists_across_restart_until_recovery(tmp_path):
    # The daemon is down from minute 10, loading from 40 and ready from 45. The run recovers at 50.
    input_series = [
        make_ready_series("1x9 stale _x29 0x4 1x30"),
        make_incident_series("broken", "nonfinite", "610x9 stale _x34 610x4 stale"),
    ]
    expected = {minute: [make_critical_alert()] for minute in range(50)} | {50: []}
    assert_alerts(tmp_path, "TrainerDiverged", input_series, expected)


@pytest.mark.integration
def test_alert_persists_while_root_is_unreachable(tmp_path):
    input_series = [
        make_ready_series(),
        make_series("watcher_root_reachable", "1x9 0x19 1x30", ROOT_LABELS),
        make_incident_series("broken", "nonfinite", "610x9 stale"),
    ]
    assert_alerts(tmp_path, "TrainerDiverged", input_series, {29: [make_critical_alert()], 30: []})


@pytest.mark.integration
def test_kind_change_keeps_alert_labels(tmp_path):
    input_series = [
        make_ready_series(),
        make_incident_series("broken", "divergence", "610x9 stale", checkpoint="/runs/c-5"),
        make_incident_series("broken", "nonfinite", "_x10 610x9", state="finished"),
    ]
    expected = {9: [make_critical_alert("divergence", "/runs/c-5")], 10: [make_critical_alert()]}
    assert_alerts(tmp_path, "TrainerDiverged", input_series, expected)


@pytest.mark.integration
def test_namespaces_alert_independently(tmp_path):
    input_series = [
        make_ready_series(namespace="up"),
        make_incident_series("broken", "nonfinite", "610x60", namespace="up"),
        make_ready_series("1x9 stale", namespace="down"),
        make_incident_series("broken", "frozen", "610x9 stale", namespace="down"),
    ]
    alerts = [make_critical_alert(namespace="up"), make_critical_alert("frozen", namespace="down")]
    assert_alerts(tmp_path, "TrainerDiverged", input_series, {30: alerts})


@pytest.mark.integration
@pytest.mark.parametrize(
    "input_series",
    [
        [],
        [
            make_series("up", CONSTANT_VALUES, TARGET_LABELS),
            make_series("watcher_shards", "2x400", TARGET_LABELS),
        ],
    ],
    ids=["no_target", "missing_shard"],
)
def test_absent_target_fires_watcher_down(tmp_path, input_series):
    description = "A daemon cannot be scraped: its runs are not monitored."
    alert = Alert({"job": "trainer-watcher"}, description)
    assert_alerts(tmp_path, "TrainerWatcherDown", input_series, {11: [alert]})


@pytest.mark.integration
def test_description_has_cause_and_job(tmp_path):
    job_labels = {"hostname": "n1", "slurm_job_id": "77", "pod_name": "sft-0"}
    input_series = [
        make_ready_series(),
        make_incident_series("failed"),
        make_series(
            "trainer_incident_info", CONSTANT_VALUES, trouble="failed", cause='KeyError "x"'
        ),
        make_series(
            "trainer_incident_info", "2x400", trouble="warning", kind="spike", cause="other"
        ),
        make_series("trainer_job_info", CONSTANT_VALUES, **job_labels),
    ]
    message = (
        "failed at step 610. Resume from /copy/c-5\n"
        'Cause: KeyError "x"\nHost: n1\nSlurm job: 77\nPod: sft-0'
    )
    expected = {20: [make_run_alert(message, trouble="failed")]}
    assert_alerts(tmp_path, "TrainerFailed", input_series, expected)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("external_labels", "url"),
    [
        ({}, f"https://watcher.test/?{RUN_QUERY_STRING}"),
        (
            {"grafana_url": "https://grafana.test/"},
            "https://grafana.test/d/trainer-watcher-run?var-root=%2Fruns&var-run=a+%22b%22",
        ),
    ],
    ids=["web_ui", "grafana"],
)
def test_description_links_to_run(tmp_path, external_labels, url):
    input_series = [
        make_incident_series("broken", "nonfinite"),
        make_series("watcher_web_info", CONSTANT_VALUES, TARGET_LABELS, url="https://watcher.test"),
    ]
    expected = {20: [make_critical_alert(url=url)]}
    assert_alerts(
        tmp_path, "TrainerDiverged", input_series, expected, external_labels=external_labels
    )


@pytest.mark.integration
def test_one_busy_gpu_prevents_idle_alert(tmp_path):
    input_series = [
        make_series("trainer_job_info", CONSTANT_VALUES, hostname="n1"),
        make_gpu_series("GPU_UTIL", "20x60", Hostname="n1"),
        *(make_gpu_series("GPU_UTIL", "0x60", str(gpu), Hostname="n1") for gpu in range(1, 8)),
        *make_running_series(),
    ]
    assert_alerts(tmp_path, "TrainerGpusIdle", input_series, {50: []})


def test_every_alert_has_runbook():
    runbooks = (REPOSITORY_ROOT / "docs/runbooks.md").read_text()
    assert sorted(re.findall(r"(?m)^## (Trainer\w+)$", runbooks)) == sorted(ALERT_RULES)
    for name, rule in ALERT_RULES.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbooks.md#{name.lower()}"
