"""The web UI's polling, connection errors and themes, in Chromium."""

import pytest

from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint
from tests.support.web_ui import expect, locate_run_names, open_web_ui

pytestmark = pytest.mark.integration


def test_refresh_preserves_text_selection(root, serve, page):
    write_checkpoint(root / "a", make_healthy_rows(20))
    open_web_ui(page, serve(root), run="a")
    page.locator("#details code").click()

    write_checkpoint(root / "a", make_healthy_rows(21))

    expect(page.locator("#details")).to_contain_text("Step 210")
    assert page.evaluate("() => getSelection().toString()") == f"{root}/a"


def test_refresh_preserves_focus_and_key_press(root, serve, page):
    for run_name in "abc":
        write_checkpoint(root / run_name, make_healthy_rows(20))
    open_web_ui(page, serve(root), run="c")
    checkbox = page.get_by_role("checkbox", name="b", exact=True)
    checkbox.focus()
    page.keyboard.down("Space")

    write_checkpoint(root / "b", make_nan_rows(20, 5))
    expect(locate_run_names(page)).to_have_text(["b", "a", "c"])
    page.keyboard.up("Space")

    expect(checkbox).to_be_focused()
    expect(page.locator("#details h2")).to_have_text(["c", "b"])


def test_title_updates_in_background_tab(root, serve, page):
    write_checkpoint(root / "a", make_healthy_rows(20))
    open_web_ui(page, serve(root))
    expect(locate_run_names(page)).to_have_text(["a"])
    page.evaluate("() => { Object.defineProperty(document, 'hidden', { value: true }) }")

    write_checkpoint(root / "a", make_nan_rows(20, 5))

    expect(page).to_have_title("(1) trainer-watcher")


def test_empty_state_lists_roots(root, serve, page):
    open_web_ui(page, serve(root))
    expect(page.locator("#empty")).to_contain_text(str(root))


def test_theme_persists_after_reload(root, serve, page):
    open_web_ui(page, serve(root))
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")

    page.click("#theme")
    page.reload()

    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")


def test_offline_banner_during_outage(root, serve, page):
    daemon = serve(root)
    open_web_ui(page, daemon)
    banner = page.locator("#offline")
    expect(page.locator("#empty")).to_be_visible()
    expect(banner).to_be_hidden()

    daemon.stop()
    expect(banner).to_contain_text("unreachable")
    expect(banner).to_be_visible()

    serve(root, port=daemon.port)
    expect(banner).to_be_hidden()


def test_unauthorized_response_requests_token(root, serve, page):
    page.route("**/api/runs?*", lambda route: route.fulfill(status=401))
    open_web_ui(page, serve(root))
    expect(page.locator("#offline")).to_contain_text("token")
