"""The HTTP routes: their handlers, and validation of their query parameters."""

import asyncio
import json
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client.exposition import gzip_accepted

from watcher.metrics.curves import QueryError, parse_max_points, parse_smoothing, parse_step
from watcher.metrics.exposition import MetricsRenderer
from watcher.metrics.remote_read import render_read_response
from watcher.metrics.remote_read_protocol import MAX_REQUEST_BYTES, RESPONSE_HEADERS
from watcher.reporting.ranking import get_logged_keys
from watcher.reporting.serialization import serialize_runs
from watcher.runs.models import RunSnapshot, Snapshot
from watcher.web.series import (
    AXIS_MAPPERS,
    SeriesOptions,
    render_chart_metadata_json,
    stream_series_json,
)

type SnapshotProvider = Callable[[], Snapshot]
type DeliveryCountsProvider = Callable[[], Mapping[tuple[str, str], int]]

_LIVENESS_ROUTE = "/-/healthy"
_READINESS_ROUTE = "/-/ready"
HEALTH_ROUTES = (_LIVENESS_ROUTE, _READINESS_ROUTE)

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_JSON_CONTENT_TYPE = "application/json"
_EXECUTOR_THREAD_COUNT = 2  # More threads would only contend for the GIL.
_HISTORY_PARAMETERS = frozenset(
    {"run", "key", "root", "max_points", "smoothing", "smoothed", "from_step", "to_step"}
)
_COMMON_HEADERS = frozendict(
    {
        # The web UI sets each run's color with an inline style.
        "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'none'; base-uri 'none'",
        "Referrer-Policy": "strict-origin",  # The web UI's URL can exceed the header size limit.
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
)


def create_application(
    get_snapshot: SnapshotProvider,
    get_delivery_counts: DeliveryCountsProvider,
    auth_middleware: Middleware,
    external_url: str | None = None,
) -> web.Application:
    """Create the application. Each request is served from a new result of `get_snapshot`."""
    metrics_renderer = MetricsRenderer(external_url)
    # Each has its own threads, so that a scrape never waits in a queue behind queries.
    scrape_executor = ThreadPoolExecutor(_EXECUTOR_THREAD_COUNT, "scrape")
    read_executor = ThreadPoolExecutor(_EXECUTOR_THREAD_COUNT, "remote-read")

    def render_metrics(request: web.Request) -> tuple[bytes, str]:
        accept_header = request.headers.get(hdrs.ACCEPT, "")
        return metrics_renderer.render(get_snapshot(), get_delivery_counts(), accept_header)

    def render_runs(request: web.Request) -> tuple[bytes, str]:
        keys = request.query.getall("key", [])
        return serialize_runs(get_snapshot(), keys=keys).encode(), _JSON_CONTENT_TYPE

    def render_history(request: web.Request) -> Iterator[bytes]:
        options = _parse_series_options(request)
        keys = _get_required_values(request, "key")
        return stream_series_json(_resolve_runs(request, get_snapshot()), keys, options)

    def render_keys(request: web.Request) -> tuple[bytes, str]:
        runs = _resolve_runs(request, get_snapshot())
        return json.dumps(get_logged_keys(runs)).encode(), _JSON_CONTENT_TYPE

    def render_chart_metadata(request: web.Request) -> tuple[bytes, str]:
        axis = _parse_axis(request)
        runs = _resolve_runs(request, get_snapshot())
        return render_chart_metadata_json(runs, axis).encode(), _JSON_CONTENT_TYPE

    async def serve_remote_read(request: web.Request) -> web.Response:
        body, arrival_time = await request.read(), time.monotonic()
        response_body = await asyncio.get_running_loop().run_in_executor(
            read_executor,
            copy_context().run,
            lambda: render_read_response(body, get_snapshot().runs, arrival_time),
        )
        return web.Response(body=response_body, headers=RESPONSE_HEADERS)

    async def stop_executors(_: web.Application) -> None:
        for executor in (scrape_executor, read_executor):
            executor.shutdown(wait=False, cancel_futures=True)

    async def check_liveness(request: web.Request) -> web.Response:
        if get_snapshot().hung_paths:
            return web.Response(status=503, text="blocked on a read that has not returned\n")
        return web.Response(text="healthy\n")

    async def check_readiness(request: web.Request) -> web.Response:
        if not get_snapshot().is_ready:
            return web.Response(status=503, text="loading the first scan\n")
        return web.Response(text="ready\n")

    application = web.Application(
        middlewares=[auth_middleware, _convert_query_errors], client_max_size=MAX_REQUEST_BYTES
    )
    application.on_cleanup.append(stop_executors)
    application.on_response_prepare.append(_add_common_headers)
    application.add_routes(
        [
            web.get("/metrics", _create_threaded_handler(render_metrics, scrape_executor)),
            web.post("/api/v1/read", serve_remote_read),
            web.get(_LIVENESS_ROUTE, check_liveness),
            web.get(_READINESS_ROUTE, check_readiness),
            web.get("/api/runs", _create_threaded_handler(render_runs)),
            web.get("/api/history", _create_streaming_handler(render_history)),
            web.get("/api/keys", _create_threaded_handler(render_keys)),
            web.get("/api/outlines", _create_threaded_handler(render_chart_metadata)),
            web.get("/", _serve_index),
            web.static("/static", _STATIC_DIRECTORY),
        ]
    )
    return application


@web.middleware
async def _convert_query_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except QueryError as error:
        raise _create_error(web.HTTPBadRequest, str(error)) from None
    except web.RequestPayloadError:
        message = "the body does not match its Content-Encoding or Content-Length"
        raise _create_error(web.HTTPBadRequest, message) from None


def _create_threaded_handler(
    render_body: Callable[[web.Request], tuple[bytes, str]], executor: Executor | None = None
) -> Handler:
    """Create a handler that runs `render_body` in a thread, so that it delays no other request.

    `render_body` returns the body and its content type. `executor` defaults to the event loop's.
    """

    def build_response(request: web.Request) -> web.Response:
        body, content_type = render_body(request)
        headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
        if _accepts_gzip(request):
            body = b"".join(_compress_chunks([body]))
            headers["Content-Encoding"] = "gzip"
        return web.Response(body=body, headers=headers)

    async def handle_request(request: web.Request) -> web.Response:
        # The context identifies the user, for whom `get_snapshot` filters the runs.
        loop, context = asyncio.get_running_loop(), copy_context()
        return await loop.run_in_executor(executor, context.run, build_response, request)

    return handle_request


def _create_streaming_handler(render_chunks: Callable[[web.Request], Iterator[bytes]]) -> Handler:
    """Create a handler that streams JSON of any length.

    Each chunk is rendered in a thread, after the previous chunk has been sent.
    """

    async def handle_request(request: web.Request) -> web.StreamResponse:
        chunks = await asyncio.to_thread(render_chunks, request)
        response = web.StreamResponse(
            headers={"Content-Type": _JSON_CONTENT_TYPE, "Vary": "Accept-Encoding"}
        )
        if _accepts_gzip(request):
            chunks = _compress_chunks(chunks)
            response.headers["Content-Encoding"] = "gzip"
        with suppress(ConnectionError):  # The client has disconnected.
            await response.prepare(request)
            if request.method != hdrs.METH_HEAD:
                while chunk := await asyncio.to_thread(next, chunks, b""):
                    await response.write(chunk)
        return response

    return handle_request


def _accepts_gzip(request: web.Request) -> bool:
    return gzip_accepted(request.headers.get(hdrs.ACCEPT_ENCODING, ""))


def _compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `chunks` as one gzip stream. Level 1 is several times as fast as aiohttp's level."""
    compressor = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()


async def _serve_index(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC_DIRECTORY / "index.html")


async def _add_common_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_COMMON_HEADERS)


def _resolve_runs(request: web.Request, snapshot: Snapshot) -> list[RunSnapshot]:
    """Return one run for each `run` parameter, from the roots that the `root` parameters name."""
    root_names = request.query.getall("root", [])
    for root_name in root_names:
        if not any(root.name == root_name for root in snapshot.roots):
            raise _create_error(web.HTTPNotFound, f"unknown root: {root_name}")

    runs_by_name: dict[str, list[RunSnapshot]] = {
        run_name: [] for run_name in _get_required_values(request, "run")
    }
    for run in snapshot.runs:
        if run.name in runs_by_name and (not root_names or run.root in root_names):
            runs_by_name[run.name].append(run)
    for run_name, matching_runs in runs_by_name.items():
        if not matching_runs:
            raise _create_error(web.HTTPNotFound, f"unknown run: {run_name}")
        if len(matching_runs) > 1:
            message = f"run {run_name} exists under several roots; pass one root parameter"
            raise _create_error(web.HTTPBadRequest, message)
    return [run for (run,) in runs_by_name.values()]


def _parse_series_options(request: web.Request) -> SeriesOptions:
    for name in request.query:
        if name not in _HISTORY_PARAMETERS:
            raise _create_error(web.HTTPBadRequest, f"unknown parameter: {name}")

    def parse_parameter[T](name: str, parse: Callable[[str, str], T], default: T) -> T:
        return parse(name, request.query[name]) if name in request.query else default

    return SeriesOptions(
        from_step=parse_parameter("from_step", parse_step, -math.inf),
        to_step=parse_parameter("to_step", parse_step, math.inf),
        value_smoothing=parse_parameter("smoothing", parse_smoothing, 0.0),
        overlay_smoothing=parse_parameter("smoothed", parse_smoothing, 0.0),
        max_points=parse_parameter("max_points", parse_max_points, None),
    )


def _parse_axis(request: web.Request) -> str | None:
    axis = request.query.get("axis")
    if axis is not None and axis not in AXIS_MAPPERS:
        message = f"axis must be {' or '.join(AXIS_MAPPERS)}, not {axis!r}"
        raise _create_error(web.HTTPBadRequest, message)
    return axis


def _get_required_values(request: web.Request, name: str) -> list[str]:
    """Return the distinct values of the repeatable query parameter `name`, in request order."""
    if name not in request.query:
        raise _create_error(web.HTTPBadRequest, f"missing parameter: {name}")
    return list(dict.fromkeys(request.query.getall(name)))


def _create_error(
    error_type: type[web.HTTPBadRequest | web.HTTPNotFound], message: str
) -> web.HTTPException:
    return error_type(text=json.dumps({"error": message}), content_type=_JSON_CONTENT_TYPE)
