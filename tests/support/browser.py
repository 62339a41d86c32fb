"""Headless Chromium, without its background network requests."""

from contextlib import contextmanager

lazy from playwright.sync_api import sync_playwright

_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def open_browser(chromium_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=_OFFLINE_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_page(chromium_path, width=1360, height=1100):
    """Yield a page in a new browser. `width` and `height` are the viewport's, in pixels."""
    with open_browser(chromium_path) as browser:
        yield browser.new_page(viewport={"width": width, "height": height})
