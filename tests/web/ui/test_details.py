"""The web UI's run cards, in Chromium."""

import time

import pytest

from tests.support.files import (
    STATE_FILE,
    make_decreasing_losses,
    make_healthy_rows,
    make_nan_rows,
    make_rows,
    write_checkpoint,
    write_file,
)
from tests.support.web_ui import expect, locate_run_row, open_web_ui

pytestmark = pytest.mark.integration

HOUR_SECONDS = 3600


@pytest.fixture
def critical_run_card(root, serve, page):
    """The card of run a, whose weights are NaN since step 210."""
    write_checkpoint(root / "a", make_healthy_rows(20), mtime=time.time() - 60)
    write_checkpoint(root / "a", make_nan_rows(20, 5))
    open_web_ui(page, serve(root), run="a")
    return page.locator("#details article")


def test_card_explains_critical_finding(root, critical_run_card):
    expect(critical_run_card).to_contain_text("NaN since step 210")
    expect(critical_run_card).to_contain_text("40 steps ago")
    expect(critical_run_card).to_contain_text("Stop the job.")
    expect(critical_run_card).to_contain_text("restores the old rate")
    expect(critical_run_card).to_contain_text(f"Resume from {root}/a/checkpoint-200")


def test_copy_button_copies_checkpoint_path(root, page, critical_run_card):
    page.context.grant_permissions(["clipboard-read"])

    critical_run_card.get_by_role("button", name="Copy").click()

    assert page.evaluate("() => navigator.clipboard.readText()") == f"{root}/a/checkpoint-200"


def test_card_explains_stall(root, serve, page):
    write_checkpoint(root / "a", make_healthy_rows(20), mtime=time.time() - 12 * HOUR_SECONDS)

    open_web_ui(page, serve(root), run="a")

    card = page.locator("#details article")
    expect(card).to_contain_text("stalled")
    expect(card).to_contain_text("no progress")
    expect(card).to_contain_text("12 h ago")
    expect(card).to_contain_text("Check with the scheduler")
    expect(card).to_contain_text("Resume from")
    expect(card).not_to_contain_text("No findings")


def test_card_lists_skipped_checks(root, serve, page):
    write_checkpoint(root / "a", make_rows(make_decreasing_losses(20), grad_norm=None))
    daemon = serve(root)
    skipped_check, *_ = daemon.get_json("/api/runs")["runs"][0]["unchecked"]

    open_web_ui(page, daemon, run="a")

    expect(page.locator("#details")).to_contain_text(f"Not checked: {skipped_check}")


def test_unreadable_run_is_not_shown_healthy(root, serve, page):
    write_checkpoint(root / "x/corrupt", make_healthy_rows(20), mtime=time.time() - 60)
    write_file(root / "x/corrupt/checkpoint-300" / STATE_FILE, "<html>")
    write_checkpoint(root / "y/unmounted", make_healthy_rows(20))
    daemon = serve(root / "x", root / "y", "--poll-interval", "0.2")
    open_web_ui(page, daemon, run=["corrupt", "unmounted"])
    expect(locate_run_row(page, "unmounted").locator(".badge")).to_have_text(["running"])

    (root / "y").rename(root / "renamed")

    expect(page.locator("tbody .badge")).to_have_text(["unreadable"] * 2)
    expect(page.locator("#summary button")).to_have_text(["2 runs", "2 unreadable"])
    expect(page.locator("#details")).to_contain_text("HTML page")
    expect(page.locator("#details")).not_to_contain_text("No findings")


def test_missing_run_card_reflects_readiness(root, serve, page):
    loading_snapshot = {"runs": [], "errors": [], "roots": [str(root)], "ready": False}
    page.route("**/api/runs?*", lambda route: route.fulfill(json=loading_snapshot))
    open_web_ui(page, serve(root), run="a")
    expect(page.locator("#details")).to_contain_text("still reading")

    page.unroute("**/api/runs?*")

    expect(page.locator("#details")).to_contain_text("not found in the watched paths")
