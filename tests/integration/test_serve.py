"""The installed `serve` command: startup, updates, HTTP and shutdown."""

import base64
import gzip
import json
import shutil
import signal
import socket
import ssl

import pytest

from tests.support.daemon import (
    EXECUTABLE_PATH,
    DaemonProcess,
    http_get,
    require_executable,
    run_checked,
    run_process,
)
from tests.support.files import (
    CALLBACK_LOG,
    STATE_FILE,
    append_lines,
    make_callback_lines,
    make_healthy_rows,
    make_nan_rows,
    write_checkpoint,
    write_file,
)

NO_POLLING = ["--poll-interval", "1d"]
INITIAL_SCAN_COUNT = 2
PROTECTED_ROUTES = [
    "/",
    "/metrics",
    "/api/runs",
    "/api/history",
    "/static/app.js",
    "/-/ready/../..",
]


def write_minimal_state(path, row_count):
    return write_file(path, json.dumps({"log_history": make_healthy_rows(row_count)}))


def assert_startup_fails(root, options, expected_message):
    result = run_process(EXECUTABLE_PATH, "serve", root, *options)
    assert result.returncode == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert "s3cret" not in result.stderr


@pytest.fixture(scope="module")
def shared_roots(tmp_path_factory):
    """Two roots. The first has the runs `a` and `b`, and the second has another `a`."""
    directory = tmp_path_factory.mktemp("roots")
    for run_path in ("first/a", "first/b", "second/a"):
        write_checkpoint(directory / run_path, make_nan_rows(20, 5))
    return [directory / "first", directory / "second"]


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory, shared_roots):
    """A daemon of `shared_roots`, for tests that change nothing."""
    directory = tmp_path_factory.mktemp("daemon")
    with DaemonProcess(directory, "serve", *shared_roots, "--allow-host=Proxy.example") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def tls_files(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    directory = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    outputs = ["-out", "cert.pem", "-keyout", "key.pem"]
    run_checked(require_executable("openssl"), *request.split(), *outputs, cwd=directory)
    return directory / "cert.pem", directory / "key.pem"


def test_events_deliver_every_change_type(root, serve):
    daemon = serve(root, *NO_POLLING)
    daemon.wait_for_metric("watcher_scans_total", INITIAL_SCAN_COUNT)
    run_directory = root / "team/a"

    write_checkpoint(run_directory, make_healthy_rows(3))
    daemon.wait_for_metric("trainer_global_step", 30, run="team/a")
    write_checkpoint(run_directory, make_healthy_rows(3, seed=1))
    daemon.wait_for_metric("watcher_replacements_total", 1)
    write_minimal_state(run_directory / "tmp-checkpoint-40" / STATE_FILE, row_count=4)
    (run_directory / "tmp-checkpoint-40").rename(run_directory / "checkpoint-40")
    daemon.wait_for_metric("trainer_global_step", 40)
    append_lines(run_directory / CALLBACK_LOG, make_callback_lines(make_healthy_rows(5)))
    daemon.wait_for_metric("trainer_global_step", 50)
    (root / "team").rename(root / "renamed")
    daemon.wait_for_metric("trainer_global_step", 50, run="renamed/a")
    shutil.rmtree(root / "renamed/a")
    daemon.wait_for_metric("watcher_runs", 0)

    assert daemon.get_metrics()("watcher_scans_total") == INITIAL_SCAN_COUNT


def test_polling_finds_root_created_later(root, serve):
    daemon = serve(root / "later", "--no-events", env={"TRAINER_WATCHER_POLL_INTERVAL": "0.1"})
    assert daemon.get_metrics()("watcher_root_reachable") == 0
    for row_count in (3, 4):
        write_checkpoint(root / "later/a", make_healthy_rows(row_count))
        daemon.wait_for_metric("trainer_global_step", 10 * row_count)
    assert daemon.get_metrics()("watcher_updates_total", cue="event") == 0


def test_events_update_single_file(root, serve):
    state_path = write_minimal_state(root / "copy.json", row_count=3)
    daemon = serve(state_path, *NO_POLLING)
    daemon.wait_for_metric("watcher_scans_total", INITIAL_SCAN_COUNT)
    write_minimal_state(state_path, row_count=4)
    daemon.wait_for_metric("trainer_global_step", 40, run="copy.json")


@pytest.mark.parametrize(
    ("route", "expected_status"), [("/-/healthy", 200), ("/-/ready", 200), ("/unknown", 404)]
)
def test_route_status(shared_daemon, route, expected_status):
    status, _, _ = shared_daemon.get(route)
    assert status == expected_status


def test_metrics_are_compressed_on_request(shared_daemon):
    _, body, headers = shared_daemon.get("/metrics", {"Accept-Encoding": "gzip"})
    assert headers["Content-Encoding"] == "gzip"
    assert b"trainer_loss{" in gzip.decompress(body)


def test_runs_route_matches_check(shared_daemon, shared_roots):
    expected = json.loads(run_process(EXECUTABLE_PATH, "check", *shared_roots, "--json").stdout)
    assert shared_daemon.get_json("/api/runs") == expected


def test_history_route_returns_every_point(shared_daemon, shared_roots):
    query = {"run": ["a", "b"], "key": ["loss", "grad_norm"], "root": shared_roots[0]}
    points = shared_daemon.get_json("/api/history", **query)
    assert len(points) == 100
    assert points[-1] == {"run": "b", "key": "grad_norm", "step": 250, "value": "NaN"}


def test_history_route_downsamples(shared_daemon):
    points = shared_daemon.get_json("/api/history", run="b", key="loss", max_points=10)
    assert 0 < len(points) <= 10


@pytest.mark.parametrize(
    ("query", "expected_status", "expected_message"),
    [
        ({"run": "missing", "key": "loss"}, 404, "unknown run: missing"),
        ({"run": "b", "key": "loss", "root": "/missing"}, 404, "unknown root: /missing"),
        ({"run": "a", "key": "loss"}, 400, "several roots"),
        ({"run": "b"}, 400, "missing parameter: key"),
        ({"key": "loss"}, 400, "missing parameter: run"),
        ({"run": "b", "key": "loss", "max_points": "many"}, 400, "max_points must be"),
        ({"run": "b", "key": "loss", "max_points": "0"}, 400, "max_points must be"),
        ({"run": "b", "key": "loss", "smoothing": "nan"}, 400, "smoothing must be"),
        ({"run": "b", "key": "loss", "maxpoints": "5"}, 400, "unknown parameter: maxpoints"),
    ],
)
def test_invalid_query_is_rejected(shared_daemon, query, expected_status, expected_message):
    status, body, _ = shared_daemon.get("/api/history", **query)
    assert status == expected_status
    assert expected_message in json.loads(body)["error"]


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("proxy.example", 200),
    ],
)
def test_host_header_is_validated(shared_daemon, host, expected_status):
    status, _, _ = shared_daemon.get("/api/runs", {"Host": host})
    assert status == expected_status


def test_host_header_is_validated_by_default(root, serve):
    status, _, _ = serve(root).get("/", {"Host": "other.example"})
    assert status == 403


def test_malformed_request_is_not_logged(shared_daemon):
    with socket.create_connection(("127.0.0.1", shared_daemon.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer s3cret\r\r\n\r\n")
        assert b" 400 " in client.recv(99)
    assert "s3cret" not in shared_daemon.log


def test_token_protects_all_but_health_routes(root, serve, tls_files, tmp_path, stack):
    cert_path, key_path = tls_files
    token_path = write_file(tmp_path / "token", "test token\n")
    daemon = serve(root, "--tls-cert", cert_path, "--tls-key", key_path, "--token-file", token_path)
    for _ in range(50):  # Connections that never start a handshake must not block the others.
        stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
    ssl_context = ssl.create_default_context(cafile=cert_path)

    def get_status(route, authorization=""):
        return http_get(daemon.url + route, {"Authorization": authorization}, ssl_context)[0]

    assert daemon.url.startswith("https://")
    assert get_status("/-/healthy") == 200
    assert get_status("/-/ready") == 200
    for route in PROTECTED_ROUTES:
        for authorization in ("", "Bearer wrong", "Basic é"):
            assert get_status(route, authorization) == 401
    credentials = base64.b64encode(b"any-user:test token").decode()
    assert get_status("/", f"Basic {credentials}") == 200
    assert get_status("/metrics", "Bearer test token") == 200


def test_startup_rejects_port_in_use(root):
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        options = ["--listen", f"127.0.0.1:{server_socket.getsockname()[1]}"]
        assert_startup_fails(root, options, "address already in use")


def test_startup_rejects_missing_tls_key(root, tls_files):
    cert_path, _ = tls_files
    assert_startup_fails(root, ["--tls-cert", cert_path], "needs both")


def test_startup_rejects_invalid_tls_key(root, tls_files):
    cert_path, _ = tls_files
    assert_startup_fails(root, ["--tls-cert", cert_path, "--tls-key", cert_path], "not a PEM")


def test_startup_rejects_empty_token(root, tmp_path):
    assert_startup_fails(root, ["--token-file", write_file(tmp_path / "token", "\n")], "is empty")


def test_startup_rejects_watched_state_directory(root):
    options = ["--on-critical", "true", "--state-dir", root / "state"]
    assert_startup_fails(root, options, "is under the watched path")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--notify", "invalid://s3cret"], "URL 1 is not a valid"),
        (["--notify", "json://127.0.0.1:1/s3cret,json://127.0.0.1:1/b"], "contains several URLs"),
        (["--on-critical", "no-such-program"], "executable program"),
    ],
    ids=["unknown-scheme", "several-urls", "missing-program"],
)
def test_startup_rejects_invalid_receiver(root, options, expected_message):
    assert_startup_fails(root, options, expected_message)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_exits_with_0(root, serve, signal_number):
    daemon = serve(root)
    daemon.process.send_signal(signal_number)
    assert daemon.process.wait(20) == 0
    assert daemon.log.endswith("INFO stopping\n")
