"""The recording rules that join dcgm-exporter to runs."""

import pytest

from tests.support.promtool import make_gpu_series, make_series, run_rule_test

pytestmark = pytest.mark.integration

OLD_METRICS = {"GPU_UTIL": 50, "FB_USED": 1024, "FB_FREE": 3072}
NEW_METRICS = {"GPU_UTIL_RATIO": 0.5, "FB_USED_BYTES": 1 << 30, "FB_FREE_BYTES": 3 << 30}


def make_job_series(run, state="running", **job_labels):
    return [
        make_series("trainer_job_info", "1x2", run=run, **job_labels),
        make_series("trainer_run_state", "1x2", run=run, state=state),
    ]


def make_utilization_series(percent, gpu="0", hostname="n1", **labels):
    return make_gpu_series("GPU_UTIL", f"{percent}x2", gpu, Hostname=hostname, **labels)


def assert_recorded(directory, input_series, expected, name="utilization_ratio"):
    """Assert the values of one rule. `expected` maps (run, scope) to a value."""
    samples = [
        {"labels": f'{{run="{run}", scope="{scope}"}}', "value": value}
        for (run, scope), value in expected.items()
    ]
    expression = f"max by (run, scope) (trainer:gpu_{name})"
    query_test = {"expr": expression, "eval_time": "1m", "exp_samples": samples}
    run_rule_test(directory, input_series, promql_expr_test=[query_test])


@pytest.mark.parametrize(
    ("metrics", "host_label"),
    [(OLD_METRICS, "Hostname"), (OLD_METRICS, "hostname"), (NEW_METRICS, "hostname")],
    ids=["4.8.2", "4.8.3", "4.9.0"],
)
def test_exporter_versions_agree(tmp_path, metrics, host_label):
    input_series = make_job_series("a", hostname="n1") + [
        make_gpu_series(name, f"{value}x2", **{host_label: "n1"}) for name, value in metrics.items()
    ]
    expected = {
        "utilization_ratio": 0.5,
        "memory_used_bytes": 1 << 30,
        "memory_total_bytes": 4 << 30,
    }
    for name, value in expected.items():
        assert_recorded(tmp_path, input_series, {("a", "host n1"): value}, name)


def test_shared_host_has_host_scope(tmp_path):
    input_series = [
        *make_job_series("a", hostname="n1.example.org"),
        *make_job_series("b", hostname="n1", slurm_job_id="77_3"),
        *make_job_series("ended", "finished", hostname="n1"),
        make_utilization_series(100, hpc_job="80"),
        make_utilization_series(0, gpu="1"),
    ]
    assert_recorded(tmp_path, input_series, {("a", "host n1"): 0.5, ("b", "host n1"): 0.5})


def test_ip_addresses_stay_distinct(tmp_path):
    input_series = [
        *make_job_series("a", hostname="10.0.0.1"),
        make_utilization_series(100, hostname="10.0.0.1"),
        make_utilization_series(0, hostname="10.0.0.2"),
    ]
    assert_recorded(tmp_path, input_series, {("a", "host 10.0.0.1"): 1})


def test_slurm_job_spans_hosts(tmp_path):
    input_series = [
        *make_job_series("a", hostname="n1", slurm_job_id="7"),
        make_utilization_series(100, hpc_job="7"),
        make_utilization_series(50, hostname="n2", hpc_job="7"),
        make_utilization_series(0, gpu="1", hpc_job="8"),
    ]
    assert_recorded(tmp_path, input_series, {("a", "Slurm job 7"): 0.75})


@pytest.mark.parametrize("pod_label", ["pod", "pod_name", "exported_pod"])
def test_pods_on_one_host_stay_distinct(tmp_path, pod_label):
    input_series = [
        *make_job_series("a", hostname="n1", pod_name="a-0"),
        *make_job_series("b", hostname="b-0"),
        make_utilization_series(100, **{"pod": "exporter", pod_label: "a-0"}),
        make_utilization_series(25, gpu="1", **{"pod": "exporter", pod_label: "b-0"}),
    ]
    assert_recorded(tmp_path, input_series, {("a", "pod a-0"): 1, ("b", "pod b-0"): 0.25})


def test_ambiguous_pod_has_no_series(tmp_path):
    input_series = [
        *make_job_series("a", hostname="a-0", pod_name="a-0"),
        make_utilization_series(100, exported_pod="a-0", exported_namespace="speech"),
        make_utilization_series(0, gpu="1", exported_pod="a-0", exported_namespace="vision"),
    ]
    assert_recorded(tmp_path, input_series, {})


def test_duplicate_targets_do_not_change_mean(tmp_path):
    input_series = [
        *make_job_series("a", hostname="n1"),
        *make_job_series("a", hostname="n1", instance="w:2"),
        make_utilization_series(100, instance="d:1"),
        make_utilization_series(100, instance="d:2"),
        make_utilization_series(0, gpu="1"),
    ]
    assert_recorded(tmp_path, input_series, {("a", "host n1"): 0.5})
