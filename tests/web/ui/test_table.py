"""The web UI's run table and its filters, in Chromium."""

import re
import time

import pytest

from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_begin_line,
    make_callback_lines,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.web_ui import (
    expect,
    is_in_viewport,
    locate_chart,
    locate_column_header,
    locate_run_names,
    locate_run_row,
    open_web_ui,
    toggle_run,
)

pytestmark = pytest.mark.integration

DAY_SECONDS = 86400


def make_rows_with_evaluations(accuracies, eval_losses):
    """Return healthy training rows, with an evaluation every 50 steps."""
    eval_rows = [
        {"step": 50 * (index + 1), "eval_accuracy": accuracy, "eval_loss": eval_loss}
        for index, (accuracy, eval_loss) in enumerate(zip(accuracies, eval_losses, strict=True))
    ]
    return sorted(make_healthy_rows(5 * len(eval_rows)) + eval_rows, key=lambda row: row["step"])


def test_new_critical_run_moves_to_top(root, serve, page):
    for run_name in "ab":
        write_checkpoint(root / run_name, make_healthy_rows(20))
    open_web_ui(page, serve(root))
    expect(locate_run_names(page)).to_have_text(["a", "b"])

    write_checkpoint(root / "b", make_nan_rows(20, 5))

    expect(locate_run_names(page)).to_have_text(["b", "a"])


def test_search_matches_finding_kinds(root, serve, page):
    write_checkpoint(root / "a", make_healthy_rows(20))
    write_checkpoint(root / "b", make_nan_rows(20, 5))
    open_web_ui(page, serve(root))

    page.fill("#search", "nonfinite")
    expect(locate_run_names(page)).to_have_text(["b"])

    page.fill("#search", "zzz")
    expect(page.locator("#empty")).to_contain_text("No run matches")


@pytest.fixture
def page_with_evaluations(root, serve, page):
    """A page on which run a has the best accuracy, and run b the best eval loss."""
    history_a = make_rows_with_evaluations([0.5, 0.9, 0.6], [3.0, 2.5, 2.4])
    write_checkpoint(root / "a", history_a, best_metric=0.9)
    write_checkpoint(root / "b", make_rows_with_evaluations([0.5, 0.7, 0.8], [3.0, 2.0, 1.5]))
    write_checkpoint(root / "0-no-evals", make_healthy_rows(20))
    open_web_ui(page, serve(root))
    return page


def test_best_value_columns(page_with_evaluations):
    row = locate_run_row(page_with_evaluations, "a")
    expect(row.locator('[data-label="Best eval loss"]')).to_have_text("2.4")
    expect(row.locator('[data-label="Other best"]')).to_have_text("accuracy 0.9")


def test_missing_values_sort_last(page_with_evaluations):
    page = page_with_evaluations

    locate_column_header(page, "Best eval loss").click()
    expect(locate_run_names(page)).to_have_text(["b", "a", "0-no-evals"])

    locate_column_header(page, "Best eval loss").click()
    expect(locate_run_names(page)).to_have_text(["a", "b", "0-no-evals"])


def test_metric_column_lifecycle(page_with_evaluations):
    page = page_with_evaluations

    page.select_option("#add-column", "eval_accuracy")
    locate_column_header(page, "eval_accuracy").click()
    expect(page.locator('[data-label="best eval_accuracy"]')).to_have_text(["0.9", "0.8", ""])

    page.get_by_label("Aggregation of eval_accuracy").select_option("last")
    page.reload()
    expect(page.locator('[data-label="last eval_accuracy"]')).to_have_text(["0.8", "0.6", ""])
    expect(locate_run_names(page)).to_have_text(["b", "a", "0-no-evals"])

    page.get_by_label("Remove the column eval_accuracy").click()
    expect(locate_column_header(page, "eval_accuracy")).to_have_count(0)


def test_every_column_is_sortable(page_with_evaluations):
    page = page_with_evaluations
    page.select_option("#add-column", "eval_accuracy")
    expect(locate_column_header(page, "eval_accuracy")).to_be_visible()

    for header in page.locator("th").all():
        header.locator(".sort-button").click()
        assert header.get_attribute("aria-sort") in ("ascending", "descending")


def test_differing_hyperparameters_become_columns(root, serve, page):
    now = time.time()
    for run_name, learning_rate, seed in [
        ("wide-a", 1e-4, 1),
        ("wide-b", 3e-5, 1),
        ("other", 1e-3, 2),
    ]:
        hyperparameters = {
            "learning_rate": learning_rate,
            "seed": seed,
            "bf16": True,
            "run_name": run_name,
        }
        begin_line = make_begin_line(0, now) | {"version": 2, "hyperparameters": hyperparameters}
        log_lines = make_callback_lines(make_healthy_rows(3), now)
        append_lines(root / run_name / CALLBACK_LOG, [begin_line, *log_lines])
    open_web_ui(page, serve(root))
    expect(page.locator("th.hyperparameter")).to_have_text(["learning_rate", "seed"])

    page.fill("#search", "wide")
    expect(page.locator("th.hyperparameter")).to_have_text(["learning_rate"])

    locate_column_header(page, "learning_rate").click()
    expect(page.locator("td.hyperparameter")).to_have_text(["3e-5", "1e-4"])
    expect(locate_run_names(page)).to_have_text(["wide-b", "wide-a"])


@pytest.fixture
def page_with_incidents(root, serve, page):
    """A page with one healthy run, one stalled run, and two recent and one old critical run."""
    now = time.time()
    write_checkpoint(root / "healthy", make_healthy_rows(20))
    write_checkpoint(root / "idle", make_healthy_rows(20), mtime=now - DAY_SECONDS / 2)
    for run_name, age_seconds in [("nan1", 0), ("nan2", 0), ("old", 9 * DAY_SECONDS)]:
        write_checkpoint(root / run_name, make_nan_rows(20, 5), mtime=now - age_seconds)
    open_web_ui(page, serve(root))
    return page


def test_summary_badges_count_and_filter_runs(page_with_incidents):
    page = page_with_incidents
    expected_badges = ["5 runs", "2 broken", "1 stalled", "3 running", "1 broken earlier"]
    expect(page.locator("#summary button")).to_have_text(expected_badges)

    page.get_by_role("button", name="1 broken earlier").click()
    expect(locate_run_names(page)).to_have_text(["old"])

    page.get_by_role("button", name="1 stalled").click()
    expect(locate_run_names(page)).to_have_text(["idle"])

    page.get_by_role("button", name="Clear filters").click()
    expect(locate_run_names(page)).to_have_count(5)


def test_filters_and_selection_persist_in_url(page_with_incidents):
    page = page_with_incidents
    page.select_option("#finding", "nonfinite")
    page.select_option("#state", "running")
    page.click("#select-all")

    page.reload()

    expect(page.locator("#run-count")).to_have_text("2 of 5 runs")
    expect(page.locator("#details h2")).to_have_text(["nan1", "nan2"])


def test_label_filter(root, serve, page, tmp_path):
    for run_name in ("speech/a", "vision/b", "c"):
        write_checkpoint(root / run_name, make_healthy_rows(3))
    config_path = tmp_path / "config.toml"
    config_path.write_text("label_patterns = ['^(?P<team>[^/]+)/']")
    open_web_ui(page, serve(root, "--config", config_path))

    page.get_by_label("Filter by team").select_option("vision")
    page.reload()

    expect(locate_run_names(page)).to_have_text(["vision/b"])
    page.get_by_role("button", name="Clear filters").click()
    expect(locate_run_names(page)).to_have_count(3)


def test_owner_filter(root, serve, page):
    def change_second_owner(route):
        snapshot = route.fetch().json()
        snapshot["runs"][1]["owner"] = "colleague"
        route.fulfill(json=snapshot)

    for run_name in "ab":
        write_checkpoint(root / run_name, make_healthy_rows(3))
    page.route("**/api/runs?*", change_second_owner)
    open_web_ui(page, serve(root))

    page.select_option("#owner", "colleague")

    expect(locate_run_names(page)).to_have_text(["b"])
    expect(page).to_have_url(re.compile(re.escape("owner=colleague")))
    page.unroute_all(behavior="ignoreErrors")


def test_primary_metrics_depend_on_training_type(root, serve, page):
    preference_metrics = {"rewards/margins": 1.5, "rewards/accuracies": 0.875}
    write_checkpoint(root / "grpo", make_rows([0.0] * 4, reward=[0.1, 0.2, 0.4, 0.75]))
    write_checkpoint(root / "dpo", make_rows(make_decreasing_losses(4), **preference_metrics))
    open_web_ui(page, serve(root), run="grpo")

    grpo_row, dpo_row = locate_run_row(page, "grpo"), locate_run_row(page, "dpo")
    expect(grpo_row.locator(".metric-value")).to_have_text(["reward 0.75"])
    expect(dpo_row.locator(".metric-value")).to_have_text(["margins 1.5", "accuracies 0.875"])
    assert grpo_row.locator(".sparkline .line").bounding_box()["height"] > 10
    expect(page.locator("figure h2").first).to_have_text("reward")

    toggle_run(page, "grpo")
    toggle_run(page, "dpo")
    expected_titles = [*preference_metrics, "loss", "learning_rate", "grad_norm"]
    expect(page.locator("figure h2")).to_have_text(expected_titles)


def test_past_finish_estimate_is_overdue(root, serve, page):
    for row_count, age_seconds in [(10, 200), (20, 100)]:
        mtime = time.time() - age_seconds
        write_checkpoint(root / "a", make_healthy_rows(row_count), mtime=mtime, max_steps=210)

    open_web_ui(page, serve(root))

    expect(page.locator('[data-label="Finishes"]')).to_have_text("overdue")


@pytest.mark.parametrize("viewport_width", [1280, 390])
def test_row_fits_viewport(root, serve, page, viewport_width):
    run_name = "llama_sft_lr3e-5_seed42"
    history = make_rows_with_evaluations([0.5], [3.0]) + make_nan_rows(20, 5)[5:]
    write_checkpoint(root / run_name, history)
    page.set_viewport_size({"width": viewport_width, "height": 900})

    open_web_ui(page, serve(root), run=run_name)

    expect(locate_chart(page, "loss").locator(".line")).to_have_count(1)
    assert page.locator("tbody .run-name").bounding_box()["height"] < 25  # One line.
    for element in page.locator("tbody .badge, tbody td:visible").all():
        assert is_in_viewport(page, element)
    assert page.evaluate("() => document.documentElement.scrollWidth") == viewport_width


@pytest.fixture
def page_with_many_runs(root, serve, page):
    """A page with the 250 runs run000 to run249."""
    for index in range(250):
        write_checkpoint(root / f"run{index:03}", make_healthy_rows(2))
    open_web_ui(page, serve(root))
    return page


def test_table_is_paginated(page_with_many_runs):
    page = page_with_many_runs
    expect(page.locator("tbody tr")).to_have_count(100)

    page.click("#show-more")
    expect(page.locator("tbody tr")).to_have_count(200)

    page.fill("#search", "run249")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_maximum_selection_survives_reload(page_with_many_runs):
    page = page_with_many_runs
    page.get_by_role("button", name="Select the first 200").click()

    page.reload()  # The URL is far longer than aiohttp's default limit.

    expect(locate_chart(page, "loss").locator(".line")).to_have_count(200)


def test_error_list_expands(root, serve, page):
    for index in range(60):
        write_file(root / f"invalid{index}" / STATE_FILE, "<html>")
    open_web_ui(page, serve(root))
    expect(page.locator("#errors")).to_contain_text("HTML page")

    page.click("#errors summary")
    page.get_by_role("button", name="Show the other 10").click()

    expect(page.locator("#errors li")).to_have_count(60)
