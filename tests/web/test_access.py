"""What another local user receives from the server."""

import os
import subprocess

import pytest

from tests.support.daemon import http_get, require_executable, run_checked, wait_until
from tests.support.files import make_healthy_rows, write_checkpoint
from tests.support.remote_read import compress_request, decode_response, encode_query
from watcher.web.server import ServerOptions, serve_http

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

OTHER_USER_ID = 4001


@pytest.fixture
def start_server(root, scanner, stack):
    """A function that serves one private run. Its arguments are fields of `ServerOptions`."""
    write_checkpoint(root / "secret", make_healthy_rows(3))
    root.chmod(0o700)
    scanner.registry.executor.records_permissions = True
    scanner.scan()
    return lambda **options: stack.enter_context(
        serve_http(ServerOptions("127.0.0.1", 0, **options), scanner.registry.get_snapshot, dict)
    )


def get_as_other_user(url, *options):
    command = require_executable("curl"), "-qsS", "--noproxy", "*", *options, url
    return run_checked(*command, user=OTHER_USER_ID, group=OTHER_USER_ID, extra_groups=[])


@pytest.mark.parametrize("route", ["/metrics", "/api/runs"])
def test_private_run_is_omitted(start_server, route):
    url = start_server() + route
    assert "secret" in str(http_get(url))
    assert "secret" not in get_as_other_user(url)


@pytest.mark.parametrize(
    "route", ["/api/history?key=loss&run=", "/api/keys?run=", "/api/outlines?run="]
)
def test_private_run_is_unknown(start_server, route):
    assert "unknown run" in get_as_other_user(f"{start_server()}{route}secret")


@pytest.mark.parametrize(("allowed_users", "expected"), [((), False), (("4001",), True)])
def test_remote_read_is_filtered(start_server, allowed_users, expected):
    url = f"{start_server(allowed_users=allowed_users)}/api/v1/read"
    query = encode_query(__name__="trainer_history", source="history", axis="step", key="loss")
    command = require_executable("curl"), "-qf", "--noproxy", "*", "--data-binary", "@-", url
    body = subprocess.check_output(command, input=compress_request(query), user=OTHER_USER_ID)
    assert ("secret" in str(decode_response(body))) == expected


def test_denial_is_exported_and_logged_once(start_server, caplog):
    url = start_server()
    for _ in range(2):
        assert "\nwatcher_denied_runs 1.0\n" in get_as_other_user(f"{url}/metrics")
    assert caplog.text.count(f"--allow-user {OTHER_USER_ID}") == 1


@pytest.mark.slow
def test_serve_omits_private_run(root, serve):
    write_checkpoint(root / "secret", make_healthy_rows(3))
    root.chmod(0o700)
    url = f"{serve(root).url}/metrics"
    wait_until(lambda: "\nwatcher_denied_runs 1.0\n" in get_as_other_user(url))


def test_allowed_user_sees_private_run(start_server):
    url = start_server(allowed_users=(str(OTHER_USER_ID),))
    assert "secret" in get_as_other_user(f"{url}/metrics")


def test_token_grants_private_run(start_server, tmp_path):
    (tmp_path / "token").write_text("t0ken")
    url = start_server(token_file=tmp_path / "token")
    assert "secret" in get_as_other_user(f"{url}/metrics", "--oauth2-bearer", "t0ken")
