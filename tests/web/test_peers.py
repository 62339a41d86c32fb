"""Identifying the user of a TCP connection."""

import os
import socket

import pytest

from watcher.errors import UserError
from watcher.web.peers import ANONYMOUS_USER, identify_peer, parse_user_id


def connect(stack, server_host, client_host):
    """Return a client socket, and the peer and server addresses as the server sees them."""
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    try:
        listener = stack.enter_context(socket.create_server((server_host, 0), family=family))
        client = socket.create_connection((client_host, listener.getsockname()[1]))
    except OSError:
        pytest.skip("needs IPv6")
    stack.enter_context(client)
    connection = stack.enter_context(listener.accept()[0])
    return client, connection.getpeername()[:2], connection.getsockname()[:2]


@pytest.mark.parametrize(
    ("server_host", "client_host"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_local_peer_is_identified(stack, server_host, client_host):
    _, peer, server = connect(stack, server_host, client_host)
    assert identify_peer(peer, server).id == os.geteuid()


def test_closed_peer_is_anonymous(stack):
    client, peer, server = connect(stack, "127.0.0.1", "127.0.0.1")
    client.close()
    assert identify_peer(peer, server) is ANONYMOUS_USER


def test_remote_peer_has_no_user():
    assert identify_peer(("192.0.2.1", 40000), ("192.0.2.2", 10722)) is None


def test_unknown_allowed_user_is_rejected():
    with pytest.raises(UserError, match="--allow-user no-such-user"):
        parse_user_id("no-such-user")
