"""Parsing of the Authorization header."""

import base64

import pytest

from tests.support.daemon import http_get
from watcher.web.server import ServerOptions, serve_http

TOKEN = "sécret:with-colon"


def encode_base64(content):
    return base64.b64encode(content).decode()


VALID_BASIC_PAYLOAD = encode_base64(f"user:{TOKEN}".encode())


@pytest.mark.parametrize(
    ("authorization", "expected_status"),
    [
        pytest.param(f"Basic {VALID_BASIC_PAYLOAD}", 200, id="basic"),
        pytest.param(f"bASIC {VALID_BASIC_PAYLOAD}", 200, id="scheme-case"),
        pytest.param(f"Basic {encode_base64(f':{TOKEN}'.encode())}", 200, id="empty-user"),
        pytest.param(f"Bearer {TOKEN}".encode(), 200, id="bearer"),
        pytest.param(f"Basic {encode_base64(b'user:wrong')}", 401, id="wrong-password"),
        pytest.param(f"Basic {encode_base64(b'user')}", 401, id="no-colon"),
        pytest.param(f"Basic {encode_base64(b'user:\xff')}", 401, id="invalid-utf8"),
        pytest.param(f"Basic !{VALID_BASIC_PAYLOAD}", 401, id="invalid-base64"),
        pytest.param("Basic é".encode(), 401, id="non-ascii-payload"),
        pytest.param("Basic", 401, id="no-payload"),
        pytest.param(f"Digest {VALID_BASIC_PAYLOAD}", 401, id="other-scheme"),
    ],
)
def test_authorization_header(tmp_path, scanner, authorization, expected_status):
    token_path = tmp_path / "token"
    token_path.write_text(TOKEN, encoding="utf-8")
    options = ServerOptions("127.0.0.1", 0, token_file=token_path)

    with serve_http(options, get_snapshot=scanner.scan, get_delivery_counts=dict) as url:
        status, _, _ = http_get(f"{url}/", {"Authorization": authorization})

    assert status == expected_status
