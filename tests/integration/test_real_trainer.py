"""From a real Trainer, through the installed daemon, to a real Prometheus and Alertmanager."""

import json
import re
from typing import NamedTuple

import pytest
import yaml

from tests.support.daemon import REPOSITORY_ROOT, DaemonProcess, wait_until
from tests.support.files import STATE_FILE, write_file
from tests.support.servers import AlertmanagerServer, PrometheusServer, WebhookServer

pytestmark = pytest.mark.integration


class AlertPipeline(NamedTuple):
    daemon: DaemonProcess
    prometheus: PrometheusServer
    webhook: WebhookServer


def read_config_with_short_delays(relative_path):
    """Return a file under deploy/, with each `for` and grouping delay set to one second."""
    text = (REPOSITORY_ROOT / "deploy" / relative_path).read_text()
    return re.sub(r"(?m)^( +(?:for|group_wait|group_interval)): \w+$", r"\1: 1s", text)


def assert_checkpoint_scraped(prometheus, run_directory, step):
    state = json.loads((run_directory / f"checkpoint-{step}" / STATE_FILE).read_text())
    latest_values = {key: value for row in state["log_history"] for key, value in row.items()}
    selector = f'{{run="{run_directory.name}"}}'
    wait_until(lambda: prometheus.query_values(f"trainer_global_step{selector}") == [step])
    for key in ("loss", "learning_rate", "eval_loss"):
        assert prometheus.query_values(f"trainer_{key}{selector}") == [latest_values[key]]
    accuracy_values = prometheus.query_values('trainer_eval_metric{metric="accuracy"}')
    assert accuracy_values == [latest_values["eval_accuracy"]]


def get_single_critical_alert(webhook):
    """Assert that `webhook` received exactly one TrainerDiverged alert, and return it."""
    (notification,) = webhook.bodies
    (alert,) = notification["alerts"]
    assert notification["receiver"] == "pager"
    assert notification["status"] == "firing"
    assert alert["labels"]["alertname"] == "TrainerDiverged"
    return alert


@pytest.fixture
def pipeline(root, serve, stack, tmp_path):
    """A daemon, connected to a webhook by the alert rules and routes in deploy/."""
    webhook = stack.enter_context(WebhookServer())
    routing = yaml.safe_load(read_config_with_short_delays("alertmanager/alertmanager.yml"))
    for receiver in routing["receivers"]:
        receiver["webhook_configs"] = [{"url": f"http://{webhook.address}"}]
    alertmanager = stack.enter_context(AlertmanagerServer(tmp_path, routing))
    daemon = serve(root)
    rules = read_config_with_short_delays("prometheus/rules.yml")
    # The alert for an unreachable daemon keeps its delay, so that a restart does not fire it.
    rules = re.sub(r"(watcher_shards\)\n +for:) 1s", r"\1 10m", rules)
    prometheus = PrometheusServer(
        tmp_path,
        daemon,
        rule_files=[str(write_file(tmp_path / "rules.yml", rules))],
        alerting={"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]},
    )
    return AlertPipeline(daemon, stack.enter_context(prometheus), webhook)


def test_prometheus_returns_logged_values(tiny_job, root, serve, stack, tmp_path):
    prometheus = stack.enter_context(PrometheusServer(tmp_path, serve(root)))
    run_directory = root / "job"
    arguments = {"eval_steps": 10, "save_steps": 10, "save_total_limit": 3, "sample_count": 256}

    tiny_job.create_trainer(run_directory, max_steps=60, **arguments).train()
    assert len(list(run_directory.glob("checkpoint-*"))) == 3
    assert_checkpoint_scraped(prometheus, run_directory, step=60)
    assert prometheus.query_values("trainer_checkpoint_size_bytes")[0] > 100_000

    resumed_trainer = tiny_job.create_trainer(run_directory, max_steps=50, **arguments)
    resumed_trainer.train(resume_from_checkpoint=str(run_directory / "checkpoint-40"))
    assert (run_directory / "checkpoint-60").exists(), "the earlier attempt must still be on disk"
    assert_checkpoint_scraped(prometheus, run_directory, step=50)
    assert prometheus.query_values("watcher_rewinds_total") == [1]


def test_nan_alerts_once_across_daemon_restart(tiny_job, root, serve, pipeline):
    def wait_for_scrapes(is_up):
        expression = f"count_over_time((up == {is_up:d})[4s:250ms])"
        wait_until(lambda: pipeline.prometheus.query_values(expression) >= [14])

    run_name = 'nan "quoted"'
    arguments = {"max_steps": 80, "save_steps": 20, "logging_steps": 2, "sample_count": 2000}
    fault_injector = tiny_job.FaultInjector(nan_at=45)
    tiny_job.create_trainer(root / "healthy", **arguments).train()
    tiny_job.create_trainer(root / run_name, [fault_injector], **arguments).train()
    wait_until(lambda: pipeline.webhook.bodies)

    pipeline.daemon.stop()
    wait_for_scrapes(is_up=False)
    serve(root, port=pipeline.daemon.port)
    wait_for_scrapes(is_up=True)

    alert = get_single_critical_alert(pipeline.webhook)
    assert alert["labels"]["run"] == run_name
    assert alert["annotations"]["description"].splitlines()[0] == (
        f"{run_name} in {root} (owner {root.owner()}) has had a critical finding since step 46: "
        f"nonfinite. Resume from {root / run_name}/checkpoint-40"
    )


def test_failed_reward_function_alerts_once(root, pipeline):
    pytest.importorskip("trl", reason="the `trainer` dependency group is not installed")
    from examples import tiny_grpo

    tiny_grpo.create_trainer(root / "grpo", tiny_grpo.EvenDigitReward(fails_at=45)).train()
    wait_until(lambda: pipeline.webhook.bodies)
    is_finished = 'count_over_time(trainer_run_state{state="finished"}[1m]) >= 12'
    wait_until(lambda: pipeline.prometheus.query_series(is_finished))

    description = get_single_critical_alert(pipeline.webhook)["annotations"]["description"]
    assert re.search(r": (frozen|reward_collapse)\. ", description)
    assert description.splitlines()[0].endswith(f"Resume from {root}/grpo/checkpoint-40")
    assert pipeline.prometheus.query_values("trainer_reward") == [0]


def test_repeated_fault_after_resume_restarts_hook(tiny_job, root, serve):
    # Without the callback, only the files' mtimes distinguish the two attempts.
    daemon = serve(root, "--on-critical", "true")
    arguments = {"max_steps": 100, "save_steps": 20, "logging_steps": 2, "sample_count": 2000}
    for attempt_count, checkpoint in enumerate([None, str(root / "job/checkpoint-40")], start=1):
        fault_injector = tiny_job.FaultInjector(nan_at=45, step_seconds=0.04)
        trainer = tiny_job.create_trainer(root / "job", [fault_injector], **arguments)
        trainer.train(resume_from_checkpoint=checkpoint)
        daemon.wait_for_metric("watcher_notifications_total", attempt_count, result="sent")
    daemon.stop()
    assert daemon.log.count("notified on-critical") == 2


@pytest.mark.parametrize("logging_steps", [1, 5])
def test_callback_exposes_nan_without_checkpoint(tiny_job, root, serve, logging_steps):
    from transformers import TrainerCallback

    from watcher.callback import WatcherCallback

    daemon = serve(root)
    diverged_by_step = {}

    class ScrapingCallback(TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            if state.global_step >= 20:
                daemon.wait_for_metric("trainer_global_step", state.global_step)
                diverged_by_step[state.global_step] = daemon.get_metrics()("trainer_diverged")

    tiny_job.create_trainer(
        root,
        [tiny_job.FaultInjector(nan_at=21), WatcherCallback(), ScrapingCallback()],
        sample_count=256,
        max_steps=20 + 3 * logging_steps,
        logging_steps=logging_steps,
        save_strategy="no",
        eval_strategy="no",
    ).train()
    assert not list(root.rglob(STATE_FILE))
    assert diverged_by_step[20] == 0
    assert diverged_by_step[20 + 2 * logging_steps] == 1
