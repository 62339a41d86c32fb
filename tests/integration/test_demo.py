"""The `demo` command."""

import pytest

from tests.support.daemon import DaemonProcess, wait_until


@pytest.mark.slow
def test_demo_replays_examples_and_cleans_up(tmp_path):
    with DaemonProcess(tmp_path, "demo", "--duration", "1", env={"TMPDIR": str(tmp_path)}) as demo:

        def get_runs_if_ended():
            runs = demo.get_json("/api/runs")["runs"]
            states = sorted(run["state"] for run in runs)
            return states == ["failed", *["finished"] * 6] and {run["run"]: run for run in runs}

        runs_by_name = wait_until(get_runs_if_ended)
        assert list(tmp_path.glob("trainer-watcher-demo*"))

    finding_kinds = {
        name: [finding["kind"] for finding in run["findings"]] for name, run in runs_by_name.items()
    }
    assert finding_kinds == {
        "baseline": [],
        "grpo-dead-grader": ["reward_collapse"],
        "lost-data": [],
        "lower-lr": [],
        "lr-jump": ["divergence"],
        "nan-weights": ["nonfinite"],
        "small-dataset": ["overfit"],
    }
    assert runs_by_name["lost-data"]["failure"].startswith("FileNotFoundError")
    assert runs_by_name["lost-data"]["resume"]["path"].endswith("lost-data/checkpoint-300")
    assert runs_by_name["lower-lr"]["hyperparameters"]["learning_rate"] == 6e-4
    assert not list(tmp_path.glob("trainer-watcher-demo*"))
