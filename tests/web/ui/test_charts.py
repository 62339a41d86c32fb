"""The web UI's charts, in Chromium."""

import json
import re
import shutil

import pytest

from tests.support.daemon import wait_until
from tests.support.files import (
    NAN,
    STATE_FILE,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.web_ui import (
    TooltipRow,
    drag_pointer,
    expect,
    get_path_points,
    get_x_by_step,
    get_x_coordinates,
    is_in_viewport,
    locate_chart,
    locate_run_names,
    move_pointer,
    open_web_ui,
    read_tooltip,
    toggle_run,
)

pytestmark = pytest.mark.integration

HTML_INJECTION = "<img src=x onerror=alert(1)><b>bold"
DEFAULT_CHART_TITLES = ["loss", "learning_rate", "grad_norm"]


def verify_tooltips(page, histories):
    """Assert that the loss chart's tooltips show only logged values from `histories`.

    Returns the set of run names in the tooltip at each pointer position, from left to right.
    """
    loss_chart = locate_chart(page, "loss")
    expect(loss_chart.locator(".curve .line")).to_have_count(len(histories))
    run_names_by_position = []
    for x in range(50, 600, 25):
        move_pointer(page, loss_chart, x)
        tooltip = read_tooltip(page)
        run_names_by_position.append(set(tooltip))
        for run_name, (value, step, _) in tooltip.items():
            logged_losses = [
                row["loss"] for row in histories[run_name] if row["step"] == step and "loss" in row
            ]
            assert pytest.approx(float(value), rel=1e-6, nan_ok=True) in logged_losses
    return run_names_by_position


def test_tooltip_shows_logged_values(root, serve, page):
    histories = {
        "downsampled": make_rows(make_decreasing_losses(4000), logging_steps=1),
        "sparse": make_rows([3.0, NAN, 2.0, 1.5, NAN, 1.25], logging_steps=666),
        "ended": make_rows(make_decreasing_losses(100, seed=1), logging_steps=7),
    }
    for run_name, history in histories.items():
        write_checkpoint(root / run_name, history)
    open_web_ui(page, serve(root), run=list(histories))

    run_names_by_position = verify_tooltips(page, histories)

    assert run_names_by_position[1] == {"downsampled", "ended"}
    assert run_names_by_position[-1] == {"downsampled", "sparse"}


def test_tooltip_on_corpus_runs(root, serve, page, corpus):
    histories = {}
    for run_name in ("1a891a26f6f8", "3cd1cec65110", "4814551eec50"):
        state_path = write_file(root / run_name / STATE_FILE, "")
        shutil.copy(corpus / "public" / f"{run_name}.json", state_path)
        histories[run_name] = json.loads(state_path.read_text())["log_history"]
    open_web_ui(page, serve(root), run=list(histories))

    assert set().union(*verify_tooltips(page, histories)) == set(histories)


def test_selected_runs_are_plotted(root, serve, page):
    write_checkpoint(root / "a", make_rows([4, 3, 2.5, 2] * 3))
    write_checkpoint(root / "b", make_healthy_rows(20))
    write_checkpoint(root / "b", make_nan_rows(20, 5))
    open_web_ui(page, serve(root))

    toggle_run(page, "a")
    page.locator("tbody tr").first.locator("td").nth(3).click()  # Any cell selects the row's run.

    loss_chart = locate_chart(page, "loss")
    assert len(get_path_points(loss_chart, "line", "a")) == 12
    assert len(get_path_points(loss_chart, "line", "b")) == 25
    x_by_step = get_x_by_step(loss_chart, logging_steps=10, run_name="b")
    assert get_x_coordinates(loss_chart, "onset", "b") == [x_by_step[210]]


def test_chart_options_persist_in_url(root, serve, page):
    write_checkpoint(root / "a", make_rows([4, 3, 2.5, 2] * 3, score=0.5))
    write_checkpoint(root / "b", make_healthy_rows(25))
    open_web_ui(page, serve(root))
    toggle_run(page, "a")
    toggle_run(page, "b")
    loss_chart = locate_chart(page, "loss")
    x_by_step = get_x_by_step(loss_chart, logging_steps=10, run_name="b")

    page.select_option("#add-chart", "score")
    loss_chart.get_by_label("Log scale").check()
    page.locator("#smoothing").fill("0.5")
    drag_pointer(page, loss_chart, x_by_step[50] + 1, x_by_step[150] - 1)
    expect(page).to_have_url(re.compile(re.escape("steps=50..150")))
    page.reload()

    expect(page.locator("figure h2")).to_have_text([*DEFAULT_CHART_TITLES, "score"])
    expect(page.locator("figure input:checked")).to_have_count(1)
    expect(loss_chart.locator(".smoothed")).to_have_count(2)
    move_pointer(page, loss_chart, 0)
    tooltip_row = read_tooltip(page)["a"]
    assert tooltip_row.value == "4"
    assert tooltip_row.step == 50
    assert tooltip_row.smoothed.startswith("smoothed 3.")


def test_chart_follows_new_checkpoints(root, serve, page):
    write_checkpoint(root / "a", make_healthy_rows(12))
    open_web_ui(page, serve(root), run="a", steps="20..50")
    loss_chart = locate_chart(page, "loss")
    page.click("#reset-zoom")
    wait_until(lambda: len(get_path_points(loss_chart, "line")) == 12)

    write_checkpoint(root / "a", make_healthy_rows(20))

    wait_until(lambda: len(get_path_points(loss_chart, "line")) == 20)


def test_link_parameters_set_chart_options(root, serve, page):
    write_checkpoint(root / "a", make_rows(make_decreasing_losses(20), score=0.5))

    open_web_ui(
        page, serve(root), run="a", root=root, key="score", log=1, smoothing=0.6, steps="20..90"
    )

    expect(page.locator("figure input:checked")).to_have_count(4)
    expect(page.locator("output")).to_have_text("0.60")
    expect(page.locator("#reset-zoom")).to_be_visible()


def test_log_scale_marks_nonpositive_values(root, serve, page):
    write_checkpoint(root / "a", make_rows([0.5, 0.0, 0.25, -0.1, 0.125]))
    open_web_ui(page, serve(root), run="a", logscale="loss")
    loss_chart = locate_chart(page, "loss")

    nonpositive_x = get_x_coordinates(loss_chart, "nonpositive")

    assert len(nonpositive_x) == 2
    assert len(get_path_points(loss_chart, "dots")) == 3
    expect(loss_chart).to_contain_text("≤ 0")
    move_pointer(page, loss_chart, nonpositive_x[1])
    assert read_tooltip(page) == {"a": TooltipRow("-0.1", 40, "")}


def test_small_constant_gets_proportional_axis(root, serve, page):
    write_checkpoint(root / "a", make_rows([3, 2, 1], learning_rate=1e-5))
    open_web_ui(page, serve(root), run="a")
    chart = locate_chart(page, "learning_rate")
    expect(chart.locator(".line")).to_have_count(1)

    y_labels = chart.locator(".y-label").all_text_contents()

    assert "1e-5" in y_labels
    assert all(0 < float(label) < 2e-5 for label in y_labels)


def test_finite_values_among_nans_are_dots(root, serve, page):
    losses = make_decreasing_losses(2000) + [NAN] * 4000
    losses[3000] = losses[5000] = 2.0
    write_checkpoint(root / "a", make_rows(losses, logging_steps=1))
    open_web_ui(page, serve(root), run="a")
    loss_chart = locate_chart(page, "loss")

    nonfinite_x = get_x_coordinates(loss_chart, "nonfinite")
    dot_x = get_x_coordinates(loss_chart, "dots")

    assert len(nonfinite_x) > 40
    assert len(dot_x) == 2
    assert all(nonfinite_x[0] < x < nonfinite_x[-1] for x in dot_x)


@pytest.mark.parametrize("is_log_scale", [False, True])
def test_extreme_values_get_distinct_ticks(root, serve, page, is_log_scale):
    values_by_key = {
        "huge": [1.7e308, -1.7e308, 1.0],
        "tiny": [1e-300, 2e-300, 5e-324],
        "close": [1.0, 1 + 1e-9, 1 + 2e-9],
        "zero": [0.0] * 3,
    }
    write_checkpoint(root / "a", make_rows([3, 2, 1], **values_by_key))
    keys = list(values_by_key)

    open_web_ui(page, serve(root), run="a", key=keys, logscale=keys if is_log_scale else [])

    for key in keys:
        chart = locate_chart(page, key)
        expect(chart.locator(".curve path").first).to_be_attached()
        y_labels = chart.locator(".y-label").all_text_contents()
        assert y_labels, key
        assert len(set(y_labels)) == len(y_labels), key
        assert "NaN" not in chart.inner_html(), key


def test_failed_request_shows_no_deselected_curves(root, serve, page):
    for run_name in "ab":
        write_checkpoint(root / run_name, make_healthy_rows(20))
    open_web_ui(page, serve(root), run="a")
    loss_chart = locate_chart(page, "loss")
    expect(loss_chart.locator(".line")).to_have_count(1)

    page.route("**/api/history?*", lambda route: route.fulfill(status=500))
    toggle_run(page, "b")
    toggle_run(page, "a")
    expect(page.locator("#chart-warnings")).to_contain_text("HTTP 500")
    expect(page.locator("#charts .line")).to_have_count(0)

    page.unroute("**/api/history?*")
    assert len(get_path_points(loss_chart, "line", "b")) == 20
    expect(page.locator("#chart-warnings")).to_be_empty()


@pytest.fixture
def page_with_twenty_runs(root, serve, page):
    """A page on which run0 to run9 of the roots x and y are selected and plotted."""
    for index in range(20):
        run_directory = root / "xy"[index % 2] / f"run{index // 2}"
        write_checkpoint(run_directory, make_healthy_rows(20, seed=index))
    open_web_ui(page, serve(root / "x", root / "y"))
    page.click("#select-all")
    expect(locate_chart(page, "loss").locator(".line")).to_have_count(20)
    return page


def test_run_colors_are_distinct_and_stable(page_with_twenty_runs):
    page = page_with_twenty_runs
    lines = locate_chart(page, "loss").locator(".line")
    get_colors_script = """lines => Object.fromEntries(
        lines.map(line => [line.parentNode.dataset.run, getComputedStyle(line).stroke]))"""
    expected_colors = lines.evaluate_all(get_colors_script)
    assert len(set(expected_colors.values())) == 20

    page.get_by_label("Deselect run0 (y)").click()
    page.reload()

    del expected_colors["run0 (y)"]
    expect(lines).to_have_count(19)
    assert lines.evaluate_all(get_colors_script) == expected_colors


def test_tooltip_and_legend_stay_in_viewport(page_with_twenty_runs):
    page = page_with_twenty_runs

    move_pointer(page, locate_chart(page, "grad_norm"), 590, 200)

    assert len(read_tooltip(page)) == 20
    assert is_in_viewport(page, page.locator("#tooltip"))
    assert is_in_viewport(page, page.locator("#legend"))


@pytest.fixture
def zoomed_page(root, serve, page):
    """A page that is zoomed in on the run "long", beyond the end of the unselected run "short"."""
    write_checkpoint(root / "long", make_healthy_rows(500))
    write_checkpoint(root / "short", make_healthy_rows(5))
    open_web_ui(page, serve(root))
    toggle_run(page, "long")
    loss_chart = locate_chart(page, "loss")
    expect(loss_chart.locator(".line")).to_have_count(1)
    drag_pointer(page, loss_chart, 300, 400)
    expect(page.locator("#reset-zoom")).to_be_visible()
    return page


def test_double_click_resets_zoom(zoomed_page):
    locate_chart(zoomed_page, "loss").locator(".plot").dblclick()
    expect(zoomed_page.locator("#reset-zoom")).to_be_hidden()


def test_back_button_resets_zoom(zoomed_page):
    zoomed_page.go_back()
    expect(zoomed_page.locator("#reset-zoom")).to_be_hidden()


def test_selecting_shorter_run_resets_zoom(zoomed_page):
    toggle_run(zoomed_page, "short")
    expect(zoomed_page.locator("#reset-zoom")).to_be_hidden()


def test_zoom_beyond_all_runs_is_reset(zoomed_page):
    page = zoomed_page
    toggle_run(page, "short")
    loss_chart = locate_chart(page, "loss")
    expect(loss_chart.locator(".line")).to_have_count(2)
    drag_pointer(page, loss_chart, 300, 400)
    expect(page.locator("#reset-zoom")).to_be_visible()

    toggle_run(page, "long")

    expect(page.locator("#reset-zoom")).to_be_hidden()
    page.go_back()  # The automatic reset must not have added a history entry.
    expect(page.locator("#legend li")).to_have_count(2)


def test_keyboard_adds_only_confirmed_chart(root, serve, page):
    write_checkpoint(root / "a", make_rows([3, 2, 1], k1=1, k2=2, k3=3))
    open_web_ui(page, serve(root), run="a")
    expect(page.locator("#add-chart option")).to_have_count(5)

    page.focus("#add-chart")
    for key in ("ArrowDown", "ArrowDown", "k", "Enter"):
        page.keyboard.press(key)

    expect(page.locator("figure h2")).to_have_text([*DEFAULT_CHART_TITLES, "k2"])


def test_epoch_axis_aligns_batch_sizes(root, serve, page):
    write_checkpoint(root / "small", make_rows(make_decreasing_losses(20), logging_steps=40))
    write_checkpoint(root / "large", make_rows(make_decreasing_losses(20), logging_steps=10))
    open_web_ui(page, serve(root), run=["small", "large"])
    loss_chart = locate_chart(page, "loss")

    page.select_option("#axis", "epoch")

    wait_until(
        lambda: (
            get_path_points(loss_chart, "line", "small")
            == get_path_points(loss_chart, "line", "large")
        )
    )
    drag_pointer(page, loss_chart, 200, 400)
    expect(page).to_have_url(re.compile(re.escape("x=epoch&epochs=0.0")))
    move_pointer(page, loss_chart, 300)
    tooltip = read_tooltip(page)
    assert tooltip["small"].step == 4 * tooltip["large"].step


def test_names_and_keys_are_escaped(root, serve, page):
    write_checkpoint(root / HTML_INJECTION, make_rows([3, 2, 1], **{HTML_INJECTION: 1}))
    write_file(root / HTML_INJECTION / STATE_FILE, "<html>")
    open_web_ui(page, serve(root))

    page.click("tbody input")
    page.select_option("#add-chart", HTML_INJECTION)
    page.select_option("#add-column", HTML_INJECTION)

    expect(page.locator("figure h2").last).to_have_text(HTML_INJECTION)
    loss_chart = locate_chart(page, "loss")
    move_pointer(page, loss_chart, get_x_coordinates(loss_chart, "line")[1])
    assert list(read_tooltip(page)) == [HTML_INJECTION]
    expect(locate_run_names(page)).to_have_text([HTML_INJECTION])
    assert page.locator("main img, b").count() == 0
