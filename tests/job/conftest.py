import pytest

from tests.support.servers import WebhookServer


@pytest.fixture
def webhook(stack):
    return stack.enter_context(WebhookServer())


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    """The XDG state directory, so that `run` does not write to the user's."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"
