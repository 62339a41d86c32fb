"""Restrict each request to the runs that its user could read from the file system."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Protocol
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from watcher.runs.models import Snapshot
from watcher.storage.local import LocalStorage
from watcher.storage.permissions import User
from watcher.web.peers import ANONYMOUS_USER, identify_peer, parse_user_id

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 3600

# None is unrestricted. There is no default, so a thread without a request's context gets nothing.
_request_user: ContextVar[User | None] = ContextVar("request_user")


class UserSnapshotProvider(Protocol):
    def __call__(self, *, user: User | None = None) -> Snapshot:
        """Return the snapshot of what `user` can read, or of everything."""


class AccessControl:
    """The routes' only source of snapshots.

    Root, this process's user and `allowed_users`, which are names or IDs, are not restricted.
    """

    def __init__(self, get_snapshot: UserSnapshotProvider, allowed_users: Iterable[str]) -> None:
        self._get_snapshot = get_snapshot
        self._allowed_user_ids = {0, os.geteuid(), *map(parse_user_id, allowed_users)}
        self._users_by_connection = WeakKeyDictionary[asyncio.Transport, User | None]()
        self._warning_times: dict[int, float] = {}

    async def handle_request(
        self, request: web.Request, handler: Handler, *, is_restricted: bool
    ) -> web.StreamResponse:
        """Call `handler`. If `is_restricted`, it sees only what the peer's user can read."""
        user = await self._identify_user(request.transport) if is_restricted else None
        with _request_user.set(user):
            return await handler(request)

    def get_snapshot(self) -> Snapshot:
        """Return the snapshot for the current request."""
        user = _request_user.get()
        if user is None:
            return self._get_snapshot()
        snapshot = self._get_snapshot(user=user)
        if snapshot.denied_run_count:
            self._warn_of_denial(user, snapshot.denied_run_count)
        return snapshot

    async def _identify_user(self, transport: asyncio.Transport | None) -> User | None:
        if transport is None or not (peer := transport.get_extra_info("peername")):
            return ANONYMOUS_USER  # The client has disconnected.
        if transport not in self._users_by_connection:
            server = transport.get_extra_info("sockname")
            user = await asyncio.to_thread(identify_peer, peer[:2], server[:2])
            is_allowed = user is None or user.id in self._allowed_user_ids
            self._users_by_connection[transport] = None if is_allowed else user
        return self._users_by_connection[transport]

    def _warn_of_denial(self, user: User, run_count: int) -> None:
        now = time.monotonic()
        if now - self._warning_times.get(user.id, -math.inf) < _WARNING_INTERVAL_SECONDS:
            return
        self._warning_times[user.id] = now
        name = "USER" if user is ANONYMOUS_USER else LocalStorage.get_owner_name(user.id)
        logger.warning(
            "file permissions deny %s access to runs, which are omitted from its responses: %d; "
            "to serve them, grant it read access, pass --allow-user %s, or use --token-file",
            "an unidentified user" if user is ANONYMOUS_USER else f"user {name} (uid {user.id})",
            run_count,
            name,
        )
