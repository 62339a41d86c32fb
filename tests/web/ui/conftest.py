import pytest

from tests.support.browser import open_browser
from tests.support.daemon import require_executable


@pytest.fixture(scope="module")
def browser():
    with open_browser(require_executable("chromium")) as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a dialog, or a request to another host."""
    violations = []

    def check_request(request):
        if not request.url.startswith("http://127.0.0.1:"):
            violations.append(request.url)

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: violations.append(dialog.message))
    page.on("request", check_request)
    yield page
    page.close()
    assert not violations
