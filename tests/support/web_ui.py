"""Locate and operate the elements of the web UI with Playwright."""

import re
from typing import NamedTuple
from urllib.parse import urlencode

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


class TooltipRow(NamedTuple):
    value: str
    step: int
    smoothed: str  # Empty without smoothing.


def open_web_ui(page, daemon, **query):
    page.goto(f"{daemon.url}/?{urlencode(query, doseq=True)}")


def locate_run_names(page):
    return page.locator("tbody td:first-child")


def locate_run_row(page, run_name):
    return page.locator("tbody tr").filter(has=page.get_by_text(run_name, exact=True))


def locate_column_header(page, title):
    return page.locator("th").get_by_role("button", name=re.compile(f"^{title}"))


def locate_chart(page, key):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=key, exact=True))


def toggle_run(page, run_name):
    page.get_by_role("checkbox", name=run_name, exact=True).click()


def get_path_points(chart, class_name, run_name=None):
    """Return the (x, y) pixels of a path in `chart`, such as `line`, `dots` or `checkpoint`."""
    curve_selector = f'.curve[data-run="{run_name}"]' if run_name else ".curve"
    path_data = chart.locator(f"{curve_selector} .{class_name}").first.get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](-?[\d.]+) (-?[\d.]+)", path_data)]


def get_x_coordinates(chart, class_name, run_name=None):
    return [x for x, _ in get_path_points(chart, class_name, run_name)]


def get_x_by_step(chart, logging_steps, run_name=None):
    """Return the x pixel of each step of a line that has a point every `logging_steps` steps."""
    x_coordinates = get_x_coordinates(chart, "line", run_name)
    return {logging_steps * row_number: x for row_number, x in enumerate(x_coordinates, start=1)}


def move_pointer(page, chart, x, y=100):
    """Move the mouse to (x, y), in pixels from the top left corner of the plot."""
    chart.locator(".plot").scroll_into_view_if_needed()
    bounding_box = chart.locator(".plot").bounding_box()
    page.mouse.move(bounding_box["x"] + x, bounding_box["y"] + y)


def drag_pointer(page, chart, start_x, end_x):
    move_pointer(page, chart, start_x)
    page.mouse.down()
    move_pointer(page, chart, end_x)
    page.mouse.up()


def read_tooltip(page):
    """Return the tooltip's `TooltipRow` for each run name."""
    rows = page.locator("#tooltip:visible .row").evaluate_all(
        "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"
    )
    return {
        run_name: TooltipRow(value, int(re.sub(r"\D", "", step)), smoothed)
        for _, run_name, value, step, smoothed in rows
    }


def is_in_viewport(page, locator):
    box, viewport = locator.bounding_box(), page.viewport_size
    fits_horizontally = 0 <= box["x"] <= viewport["width"] - box["width"]
    fits_vertically = 0 <= box["y"] <= viewport["height"] - box["height"]
    return fits_horizontally and fits_vertically
