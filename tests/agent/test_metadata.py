"""The description of a job in its `begin` event."""

import pytest

from watcher.agent.metadata import get_pod_name


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"POD_NAME": "pod-1"}, None),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "host-1"),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "pod-1"}, "pod-1"),
    ],
)
def test_pod_is_named_only_in_kubernetes(monkeypatch, environment, expected):
    monkeypatch.setattr("os.environ", environment)
    assert get_pod_name("host-1") == expected
