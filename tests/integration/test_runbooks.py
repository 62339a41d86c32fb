"""Execute each code example in docs/runbooks.md verbatim, on the real Trainer where it uses one."""

import os
import re
from unittest.mock import Mock

import pytest

from tests.support.checkpoints import write_files, write_full_checkpoint
from tests.support.daemon import REPOSITORY_ROOT, run_checked
from tests.support.files import make_healthy_rows, make_nan_rows
from tests.support.scanner import ScanHarness

RUNBOOKS = (REPOSITORY_ROOT / "docs/runbooks.md").read_text()
# A new example makes this unpacking fail, until it has a test.
RESUME_EXAMPLE, MOVE_CHECKPOINTS_EXAMPLE, LOWER_LEARNING_RATE_EXAMPLE = re.findall(
    r"(?s)```\w+\n(.*?)```", RUNBOOKS
)
REQUIRED_SCHEDULER_ARGUMENTS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 15},
}


def move_later_checkpoints(output_directory, checkpoint):
    environment = os.environ | {"RUN": str(output_directory), "CHECKPOINT": str(checkpoint)}
    run_checked("sh", "-ec", MOVE_CHECKPOINTS_EXAMPLE, env=environment)


def get_learning_rates(trainer):
    rows = trainer.state.log_history
    return {row["step"]: row["learning_rate"] for row in rows if "learning_rate" in row}


@pytest.fixture
def create_trainer(tiny_job, root):
    defaults = {"max_steps": 30, "save_steps": 10, "warmup_steps": 2, "eval_strategy": "no"}
    return lambda *callbacks, **arguments: tiny_job.create_trainer(
        root, callbacks, 500, **defaults | arguments
    )


def test_move_later_checkpoints(root, scanner):
    output_directory = root / "my-run 2"
    for rows in (make_healthy_rows(9), make_healthy_rows(10), make_nan_rows(10, 5)):
        write_full_checkpoint(output_directory, rows)
    write_files(output_directory / "checkpoint-1000", {"config.json": "{}"})
    write_files(output_directory / "checkpoint-notes", {"todo": ""})

    # Tab completion appends the slash.
    move_later_checkpoints(output_directory, f"{output_directory}/checkpoint-100/")

    remaining_names = sorted(path.name for path in output_directory.glob("checkpoint-*"))
    assert remaining_names == ["checkpoint-100", "checkpoint-90", "checkpoint-notes"]
    run = scanner.scan_run()
    assert run.metadata.global_step == 100
    assert run.findings == ()


def test_resume_after_critical_finding(root, create_trainer, tiny_job):
    create_trainer(tiny_job.FaultInjector(nan_at=19)).train()
    checkpoint = ScanHarness(root).scan_run().critical_finding.checkpoint.path
    assert checkpoint == str(root / "checkpoint-10")

    move_later_checkpoints(root, checkpoint)
    exec(RESUME_EXAMPLE, {"trainer": create_trainer(), "checkpoint": checkpoint})

    run = ScanHarness(root).scan_run()
    assert run.timing.state == "finished"
    assert run.critical_finding is None
    assert run.last_good_checkpoint.step == 30


def create_schedule(transformers, schedule, learning_rate):
    """Return an optimizer whose first parameter group has a rate of 0, and its scheduler."""
    torch = pytest.importorskip("torch")
    groups = [{"params": [torch.zeros(1)], "lr": 0.0}, {"params": [torch.zeros(1)]}]
    optimizer = torch.optim.SGD(groups, lr=learning_rate)
    arguments = REQUIRED_SCHEDULER_ARGUMENTS.get(schedule, {})
    return optimizer, transformers.get_scheduler(schedule, optimizer, 2, 30, dict(arguments))


def advance_schedule(optimizer, scheduler):
    """Return the rates of the next ten steps. The evaluation loss is constant."""
    rates = []
    for _ in range(10):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step(*([] if hasattr(scheduler, "base_lrs") else [1.0]))
    return rates


def test_lower_learning_rate_with_every_scheduler(tiny_job):
    transformers = pytest.importorskip("transformers")
    trainer = Mock()
    exec(LOWER_LEARNING_RATE_EXAMPLE, {"trainer": trainer, "checkpoint": None})
    (callback,) = trainer.add_callback.call_args.args
    for schedule in transformers.SchedulerType:
        original = create_schedule(transformers, schedule.value, 0.5)
        optimizer, scheduler = create_schedule(transformers, schedule.value, 0.05)
        advance_schedule(*original)
        optimizer.load_state_dict(original[0].state_dict())
        scheduler.load_state_dict(original[1].state_dict())
        for _ in range(2):  # The factor must not compound.
            callback.on_train_begin(Mock(learning_rate=0.05), None, None, optimizer, scheduler)
        expected = [rate / 10 for rate in advance_schedule(*original)]
        assert advance_schedule(optimizer, scheduler) == pytest.approx(expected, abs=1e-6), schedule


@pytest.mark.parametrize("schedule", ["cosine", "constant_with_warmup"])
def test_resume_with_lower_learning_rate(root, create_trainer, schedule):
    original = create_trainer(learning_rate=3e-3, lr_scheduler_type=schedule)
    original.train()
    expected = {
        step: learning_rate / 10 if step > 10 else learning_rate
        for step, learning_rate in get_learning_rates(original).items()
    }

    for resume_step in (10, 20):  # The checkpoint at step 20 already has the lower rate.
        resumed = create_trainer(learning_rate=3e-4, lr_scheduler_type=schedule)
        checkpoint = str(root / f"checkpoint-{resume_step}")
        exec(LOWER_LEARNING_RATE_EXAMPLE, {"trainer": resumed, "checkpoint": checkpoint})
        assert get_learning_rates(resumed) == pytest.approx(expected)


def test_plain_resume_ignores_learning_rate_argument(root, create_trainer):
    original, resumed = create_trainer(learning_rate=3e-3), create_trainer(learning_rate=3e-4)
    original.train()

    exec(RESUME_EXAMPLE, {"trainer": resumed, "checkpoint": str(root / "checkpoint-10")})

    assert get_learning_rates(resumed) == get_learning_rates(original)
