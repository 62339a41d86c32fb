"""The HTTP server: its socket, TLS, and access control by Host header and token."""

import asyncio
import base64
import hmac
import ipaddress
import logging
import os
import socket
import ssl
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from watcher.errors import UserError
from watcher.web.access import AccessControl, UserSnapshotProvider
from watcher.web.routes import HEALTH_ROUTES, DeliveryCountsProvider, create_application

logger = logging.getLogger(__name__)

_KEEPALIVE_TIMEOUT_SECONDS = 75
_SHUTDOWN_TIMEOUT_SECONDS = 1
_MAX_REQUEST_LINE_BYTES = 1 << 17  # The web UI's URL contains every selected run.


@dataclass(frozen=True)
class ServerOptions:
    """The values of `--listen`, and of the options with the same names as the other fields."""

    host: str
    port: int
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_users: tuple[str, ...] = ()
    external_url: str | None = None


@contextmanager
def serve_http(
    options: ServerOptions,
    get_snapshot: UserSnapshotProvider,
    get_delivery_counts: DeliveryCountsProvider,
) -> Iterator[str]:
    """Serve in a background thread until the context exits, and yield the base URL.

    Raises `UserError` if `options` are invalid or the address cannot be bound.
    """
    ssl_context = _create_ssl_context(options.tls_cert, options.tls_key)
    token = _read_token(options.token_file)
    access_control = AccessControl(get_snapshot, options.allowed_users)
    server_socket = _bind_socket(options.host, options.port)
    address, port = server_socket.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    if not is_loopback and not token:
        logger.warning("port %d serves the runs without authentication; see --token-file", port)
    allowed_hosts = None
    if is_loopback or options.allowed_hosts:
        allowed_hosts = {host.lower() for host in (options.host, *options.allowed_hosts)}

    auth_middleware = create_auth_middleware(token, allowed_hosts, access_control)
    runner = web.AppRunner(
        create_application(
            access_control.get_snapshot, get_delivery_counts, auth_middleware, options.external_url
        ),
        access_log=None,
        max_line_size=_MAX_REQUEST_LINE_BYTES,
        keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    logging.getLogger("aiohttp.server").addFilter(_should_log_record)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    site = web.SockSite(runner, server_socket, ssl_context=ssl_context)
    loop.run_until_complete(site.start())
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()
    try:
        yield site.name
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


def create_auth_middleware(
    token: str | None, allowed_hosts: Collection[str] | None, access_control: AccessControl
) -> Middleware:
    """Create the middleware that protects every route except the health checks.

    `token` is the required credential, or None to require none. `allowed_hosts` are the accepted
    host names besides localhost and IP addresses, or None to accept every name. A token grants
    access to every run; without one, `access_control` restricts local users.
    """

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in HEALTH_ROUTES:
            return await access_control.handle_request(request, handler, is_restricted=False)
        if allowed_hosts is not None and not _is_host_allowed(request, allowed_hosts):
            raise web.HTTPForbidden(text="unknown Host header; allow it with --allow-host\n")
        authorization = request.headers.get(hdrs.AUTHORIZATION, "")
        if token and not hmac.compare_digest(_parse_credential(authorization), token.encode()):
            challenge = {hdrs.WWW_AUTHENTICATE: 'Basic realm="trainer-watcher"'}
            raise web.HTTPUnauthorized(text="a token is required\n", headers=challenge)
        return await access_control.handle_request(request, handler, is_restricted=not token)

    return authorize_request


def _is_host_allowed(request: web.Request, allowed_hosts: Collection[str]) -> bool:
    """Return whether the Host header is localhost, an IP address, or in `allowed_hosts`.

    This prevents DNS rebinding: another site can resolve its name to loopback, but its requests
    then carry that name.
    """
    try:
        host = request.url.host or ""
        return host == "localhost" or host in allowed_hosts or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _parse_credential(authorization: str) -> bytes:
    """Return the bearer token in an Authorization header, or the Basic password from a browser.

    The result is empty if the header is malformed or uses another scheme.
    """
    scheme, _, payload = authorization.partition(" ")
    match scheme.lower():
        case "bearer":
            credential = payload
        case "basic":
            try:
                _, _, credential = base64.b64decode(payload, validate=True).decode().partition(":")
            except ValueError:  # Invalid base64 or UTF-8.
                return b""
        case _:
            return b""
    return credential.strip().encode(errors="replace")


def _should_log_record(record: logging.LogRecord) -> bool:
    """Drop aiohttp's record of a malformed request, whose quoted line can contain the token.

    The client still receives the error.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, address_family)[0][4]
        return socket.create_server(address, family=address_family)
    except (OSError, UnicodeError) as error:
        error_number = getattr(error, "errno", 0)  # Negative for a failed name resolution.
        cause = os.strerror(error_number).lower() if error_number > 0 else "no such host"
        raise UserError(f"cannot listen on {host}:{port}: {cause}; see --listen") from None


def _create_ssl_context(cert_path: Path | None, key_path: Path | None) -> ssl.SSLContext | None:
    if cert_path is None and key_path is None:
        return None
    if cert_path is None or key_path is None:
        raise UserError("TLS needs both --tls-cert and --tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert_path, key_path, password="")
    except OSError as error:
        message = f"--tls-cert and --tls-key are not a PEM certificate and its key: {error}"
        raise UserError(message) from None
    return context


def _read_token(path: Path | None) -> str | None:
    if path is None:
        return None
    if token := path.read_text(encoding="utf-8-sig", errors="replace").strip():
        return token
    raise UserError(f"--token-file {path} is empty")
