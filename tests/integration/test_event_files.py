"""`serve` following a real Trainer through its TensorBoard event files."""

import pytest


def test_trainer_is_followed_through_resume(tiny_job, root, serve):
    from transformers import TrainerCallback

    daemon = serve(root, "--poll-interval", "1d")

    class WaitForDaemonCallback(TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            if state.global_step in (15, 25):
                daemon.wait_for_metric("trainer_global_step", state.global_step, run="job")

    options = {"sample_count": 256, "eval_steps": 10, "save_steps": 20, "report_to": "tensorboard"}
    callbacks = [tiny_job.FaultInjector(nan_at=27), WaitForDaemonCallback()]
    tiny_job.create_trainer(root / "job", callbacks, max_steps=45, **options).train()
    daemon.wait_for_metric("trainer_diverged", 1)

    resumed_trainer = tiny_job.create_trainer(
        root / "job", [WaitForDaemonCallback()], max_steps=35, save_strategy="no", **options
    )
    resumed_trainer.train(resume_from_checkpoint=str(root / "job/checkpoint-20"))
    daemon.wait_for_metric("trainer_run_state", 1, state="finished")

    (run,) = daemon.get_json("/api/runs")["runs"]
    assert run["findings"] == []
    assert run["hyperparameters"]["learning_rate"] == 3e-3
    points = daemon.get_json("/api/history", run="job", key="loss")
    loss_rows = [row for row in resumed_trainer.state.log_history if "loss" in row]
    assert [point["step"] for point in points] == [row["step"] for row in loss_rows]
    assert [point["value"] for point in points] == pytest.approx([row["loss"] for row in loss_rows])
