"""Validate the Compose, Kubernetes and systemd files, with no container engine or cluster."""

import json
import os
import re

import pytest
import yaml

from deploy.generate import DEPLOY_DIRECTORY
from tests.support.daemon import EXECUTABLE_PATH, require_executable, run_checked, run_process
from tests.support.files import make_healthy_rows, write_checkpoint, write_file
from tests.support.servers import PROMETHEUS_CONFIG_PATH
from watcher.config import MAX_FILE_BYTES

pytestmark = pytest.mark.integration

SYSTEMD_UNIT = (DEPLOY_DIRECTORY / "systemd/trainer-watcher.service").read_text()


@pytest.fixture
def compose_command():
    compose_path = DEPLOY_DIRECTORY / "compose.yml"
    return [require_executable("docker-compose"), "-f", compose_path, "config", "--format", "json"]


@pytest.fixture
def resources():
    """The Kubernetes resources that kustomize builds, by kind."""
    output = run_checked(require_executable("kustomize"), "build", DEPLOY_DIRECTORY / "kubernetes")
    return {resource["kind"]: resource for resource in yaml.safe_load_all(output)}


@pytest.fixture
def container(resources):
    (container,) = resources["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    return container


def test_compose_requires_grafana_password(compose_command):
    result = run_process(*compose_command, env=os.environ | {"RUNS": "/runs"})
    assert result.returncode != 0
    assert "password" in result.stderr


def test_compose_is_read_only_on_loopback(compose_command):
    environment = os.environ | {"RUNS": "/runs", "GRAFANA_PASSWORD": "dummy"}
    services = json.loads(run_checked(*compose_command, env=environment))["services"]

    assert services.keys() == {"watcher", "prometheus", "alertmanager", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(mount["read_only"] for mount in service["volumes"] if mount["type"] == "bind")
    assert services["watcher"]["volumes"][0]["bind"]["propagation"] == "rslave"


def test_prometheus_config_is_valid():
    promtool = require_executable("promtool")
    assert "SUCCESS" in run_checked(promtool, "check", "config", PROMETHEUS_CONFIG_PATH)


def test_documented_prometheus_config(tmp_path):
    guide = (DEPLOY_DIRECTORY.parent / "docs/grafana.md").read_text()
    text = re.search("(?s)```yaml\n(.*?)```", guide)[1]
    path = write_file(tmp_path / "prometheus.yml", text)
    (tmp_path / "rules.yml").symlink_to(DEPLOY_DIRECTORY / "prometheus/rules.yml")

    assert "SUCCESS" in run_checked(require_executable("promtool"), "check", "config", path)
    documented = yaml.safe_load(text.replace("127.0.0.1", "watcher"))
    shipped = yaml.safe_load(PROMETHEUS_CONFIG_PATH.read_text())
    for section in ("scrape_configs", "remote_read"):
        assert documented[section] == shipped[section]


def test_alertmanager_separates_installations():
    config = yaml.safe_load((DEPLOY_DIRECTORY / "alertmanager/alertmanager.yml").read_text())
    routes = [config["route"], *config["route"]["routes"]]
    label_lists = [route["group_by"] for route in routes if "group_by" in route]
    for labels in label_lists + [rule["equal"] for rule in config["inhibit_rules"]]:
        assert {"cluster", "namespace", "job"} <= set(labels)


def test_alertmanager_config_is_valid():
    path = DEPLOY_DIRECTORY / "alertmanager/alertmanager.yml"
    assert "SUCCESS" in run_checked(require_executable("amtool"), "check-config", path)


@pytest.mark.parametrize("kind", ["StatefulSet", "Service"])
def test_kubernetes_resource_matches_schema(resources, kind):
    validator = pytest.importorskip("kubernetes_validate")
    assert validator.validate(resources[kind], "1.37", strict=True)


def test_prometheus_rule_matches_rules_file(resources):
    rules = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text())
    assert resources["PrometheusRule"]["spec"] == rules


def test_service_monitor_selects_service(resources):
    match_labels = resources["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert match_labels == resources["Service"]["metadata"]["labels"]


def test_operator_reads_each_pod(resources):
    prometheus_config = yaml.safe_load(PROMETHEUS_CONFIG_PATH.read_text())
    settings = {
        re.sub("_(.)", lambda match: match[1].upper(), name): value
        for name, value in prometheus_config["remote_read"][0].items()
    }
    stateful_set = resources["StatefulSet"]
    name, service = stateful_set["metadata"]["name"], stateful_set["spec"]["serviceName"]
    patch = yaml.safe_load((DEPLOY_DIRECTORY / "kubernetes/prometheus-patch.yaml").read_text())

    assert patch["spec"]["remoteRead"] == [
        settings | {"url": f"http://{name}-{index}.{service}.default.svc:10722/api/v1/read"}
        for index in range(stateful_set["spec"]["replicas"])
    ]


def test_pods_export_each_run_once(resources, container, root, serve):
    run_names = sorted(f"team/run{index}" for index in range(20))
    for name in run_names:
        write_checkpoint(root / name, make_healthy_rows(3))
    shard_count = container["env"][0]["value"]

    exported_names = []
    for pod_index in range(resources["StatefulSet"]["spec"]["replicas"]):
        options = [
            option.replace("$(POD_INDEX)", str(pod_index)).replace("$(SHARD_COUNT)", shard_count)
            for option in container["args"][2:]
        ]
        metrics = serve(root, *options).get_metrics()
        shard_names = [sample.labels["run"] for sample in metrics.get_samples("trainer_loss")]
        assert shard_names
        assert metrics("watcher_rows_parsed_total") == 3 * len(shard_names)
        exported_names += shard_names

    assert sorted(exported_names) == run_names


def test_systemd_unit_is_valid_and_hardened(tmp_path):
    analyzer = require_executable("systemd-analyze")
    unit = SYSTEMD_UNIT.replace("/opt/trainer-watcher/bin/trainer-watcher", str(EXECUTABLE_PATH))
    unit_path = write_file(tmp_path / "trainer-watcher.service", unit)

    result = run_process(analyzer, "verify", unit_path)

    assert result.returncode == 0
    assert unit_path.name not in result.stderr
    assert "OK" in run_checked(analyzer, "security", "--offline=yes", "--threshold=25", unit_path)


def test_memory_limits_fit_largest_file(container):
    systemd_limit = re.search("MemoryMax=(.*)", SYSTEMD_UNIT)[1]
    for limit in (container["resources"]["limits"]["memory"], systemd_limit):
        limit_bytes = int(re.fullmatch(r"(\d+)Gi?", limit)[1]) << 30
        assert limit_bytes >= 2 * MAX_FILE_BYTES
