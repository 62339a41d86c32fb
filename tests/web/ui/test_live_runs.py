"""The web UI while jobs write, crash and resume, in Chromium."""

import time

import pytest

from tests.support.daemon import wait_until
from tests.support.files import (
    CALLBACK_LOG,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_healthy_rows,
    write_checkpoint,
)
from tests.support.web_ui import (
    expect,
    get_path_points,
    get_x_by_step,
    get_x_coordinates,
    locate_chart,
    locate_run_row,
    move_pointer,
    open_web_ui,
    read_tooltip,
)

pytestmark = pytest.mark.integration


def test_trainer_crash_and_resume(tiny_job, root, serve, page):
    # Not lazy imports, because pytest resolves a test module's globals during collection.
    from transformers import TrainerCallback

    from watcher.callback import WatcherCallback

    class CrashCallback(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 36:
                raise RuntimeError("the data loader failed")

    options = {"max_steps": 50, "save_steps": 20, "logging_steps": 2, "sample_count": 256}
    open_web_ui(page, serve(root), run="job")
    card = page.locator("#details")
    loss_chart = locate_chart(page, "loss")

    trainer = tiny_job.create_trainer(root / "job", [WatcherCallback(), CrashCallback()], **options)
    with pytest.raises(RuntimeError):
        trainer.train()

    expect(card).to_contain_text("RuntimeError: the data loader failed")
    expect(card).to_contain_text(f"Resume from {root}/job/checkpoint-20")
    expect(page).to_have_title("(1) trainer-watcher")
    wait_until(lambda: len(get_path_points(loss_chart, "line")) == 18)

    trainer = tiny_job.create_trainer(root / "job", [WatcherCallback()], seed=7, **options)
    trainer.train(resume_from_checkpoint=card.locator("code").text_content())

    expect(locate_run_row(page, "job").locator(".badge").first).to_have_text("finished")
    wait_until(lambda: len(get_path_points(loss_chart, "line")) == 25)
    x_by_step = get_x_by_step(loss_chart, logging_steps=2)
    expected_checkpoint_x = [x_by_step[step] for step in (20, 40, 50)]
    wait_until(lambda: get_x_coordinates(loss_chart, "checkpoint") == expected_checkpoint_x)
    assert get_x_coordinates(loss_chart, "resume") == [x_by_step[20]]
    move_pointer(page, loss_chart, x_by_step[20])
    expect(page.locator("#tooltip p")).to_have_text(["resumed at step 20", "checkpoint at step 20"])
    for row in (row for row in trainer.state.log_history if "loss" in row):
        move_pointer(page, loss_chart, x_by_step[row["step"]])
        tooltip_row = read_tooltip(page)["job"]
        assert tooltip_row.step == row["step"]
        assert float(tooltip_row.value) == pytest.approx(row["loss"])


def test_time_axis_follows_live_log(root, serve, page):
    history = make_healthy_rows(30)
    start_time = time.time() - 3000
    log_path = root / "live" / CALLBACK_LOG
    initial_lines = make_callback_lines(history[:10], start_time, seconds_per_step=6)
    append_lines(log_path, [make_begin_line(0, start_time), *initial_lines])
    write_checkpoint(root / "undated", make_healthy_rows(10))
    open_web_ui(page, serve(root), run=["live", "undated"])
    loss_chart = locate_chart(page, "loss")

    page.select_option("#axis", "time")

    expect(loss_chart).to_contain_text("time (min)")
    expect(page.locator("#chart-warnings")).to_have_text("The time is not known for undated.")
    expect(loss_chart.locator(".line")).to_have_count(1)

    # Rows are 60 s apart, so a pause of 600 s makes one interval 11 times as wide.
    append_lines(log_path, make_callback_lines(history[10:], start_time + 600, seconds_per_step=6))

    wait_until(lambda: len(get_path_points(loss_chart, "line", "live")) == 30)
    x_coordinates = get_x_coordinates(loss_chart, "line", "live")
    row_width = x_coordinates[1] - x_coordinates[0]
    assert x_coordinates[10] - x_coordinates[9] == pytest.approx(11 * row_width, abs=2)
