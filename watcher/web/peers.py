"""Identify the local user at the other end of a TCP connection, from the kernel's socket tables."""

import ipaddress
import os
import pwd
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from watcher.errors import UserError
from watcher.storage.permissions import User

type SocketAddress = tuple[str, int]

ANONYMOUS_USER = User(-1)  # Owns nothing, so it can read only what everyone can.

# The kernel renders a table in pages, and can skip a line while other sockets close.
_LOOKUP_ATTEMPT_COUNT = 3
_USER_ID_FIELD, _INODE_FIELD = 7, 9


def identify_peer(peer: SocketAddress, server: SocketAddress) -> User | None:
    """Return the user who owns the socket at `peer`, or None if it is on another host.

    Another network namespace, such as a container's, counts as another host.
    """
    is_local = peer[0] == server[0] or ipaddress.ip_address(peer[0]).is_loopback
    for _ in range(_LOOKUP_ATTEMPT_COUNT if is_local else 1):
        for fields in _find_sockets(peer, server):
            if fields[_INODE_FIELD] != "0":  # A closed socket has no inode, and shows user ID 0.
                return _get_user(int(fields[_USER_ID_FIELD]))
            is_local = True
    return ANONYMOUS_USER if is_local else None


def parse_user_id(name: str) -> int:
    """Return the ID for a value of `--allow-user`, which is a user name or an ID."""
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError, ValueError:
        raise UserError(f"--allow-user {name} is neither a user name nor a user ID") from None


def _get_user(user_id: int) -> User:
    try:
        account = pwd.getpwuid(user_id)
    except KeyError:
        return User(user_id)
    return User(user_id, frozenset(os.getgrouplist(account.pw_name, account.pw_gid)))


def _find_sockets(local: SocketAddress, remote: SocketAddress) -> Iterator[list[str]]:
    """Yield the table fields of each socket that is bound to `local` and connected to `remote`."""
    tables = [("tcp6", socket.AF_INET6, "")]
    if ":" not in local[0]:  # An IPv6 socket can connect to an IPv4 address.
        tables = [("tcp", socket.AF_INET, ""), ("tcp6", socket.AF_INET6, "::ffff:")]
    for name, family, prefix in tables:
        addresses = " ".join(
            _format_address(family, prefix + host, port) for host, port in (local, remote)
        )
        with suppress(OSError), open(f"/proc/self/net/{name}", encoding="ascii") as table:
            yield from (line.split() for line in table if addresses in line)


def _format_address(family: int, host: str, port: int) -> str:
    """Format an address as the tables do: hexadecimal 32-bit words in the host's byte order."""
    words = struct.iter_unpack("=I", socket.inet_pton(family, host.partition("%")[0]))
    return f"{''.join(f'{word:08X}' for (word,) in words)}:{port:04X}"
