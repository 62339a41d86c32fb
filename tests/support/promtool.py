"""Evaluate the rules in deploy/ on synthetic series, with `promtool test rules`."""

import yaml

from tests.support.daemon import REPOSITORY_ROOT, require_executable, run_checked

RULES_PATH = REPOSITORY_ROOT / "deploy/prometheus/rules.yml"
RULE_GROUPS = yaml.safe_load(RULES_PATH.read_text())["groups"]

TARGET_LABELS = {"job": "trainer-watcher", "instance": "w:1"}
ROOT_LABELS = {**TARGET_LABELS, "root": "/runs"}
RUN_LABELS = {**ROOT_LABELS, "run": 'a "b"'}


def make_series(name, values, base_labels=RUN_LABELS, **labels):
    matchers = ",".join(f"{key}={value!r}" for key, value in (base_labels | labels).items())
    return {"series": f"{name}{{{matchers}}}", "values": values}


def make_gpu_series(name, values, gpu="0", **labels):
    return make_series(f"DCGM_FI_DEV_{name}", values, {"job": "dcgm", "gpu": gpu}, **labels)


def run_rule_test(directory, input_series, **test_fields):
    """Run one `promtool` test case, which has one sample and one evaluation per minute."""
    document = {
        "rule_files": [str(RULES_PATH)],
        "group_eval_order": [group["name"] for group in RULE_GROUPS],
        "tests": [{"interval": "1m", "input_series": input_series, **test_fields}],
    }
    path = directory / "test.yml"
    path.write_text(yaml.safe_dump(document))
    assert "SUCCESS" in run_checked(require_executable("promtool"), "test", "rules", path)
