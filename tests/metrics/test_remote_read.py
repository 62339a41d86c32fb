"""Remote read: selection, samples, limits, and the route."""

import gzip
import math
import time
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.files import NAN, make_nan_rows, make_rows, write_checkpoint
from tests.support.release import build_command
from tests.support.remote_read import (
    compress_request,
    decode_response,
    encode_field,
    encode_query,
    encode_varint,
    post_request,
)
from tests.support.servers import PrometheusServer
from watcher.history.series import StepTimestamps
from watcher.metrics import remote_read
from watcher.metrics.curves import QueryError
from watcher.metrics.remote_read import render_read_response
from watcher.runs.row_times import RowTimes

LOSS_BY_STEP = {"__name__": "trainer_history", "axis": "step", "key": "loss"}
START_TIME = 1_700_000_000


def send_request(runs, message):
    return decode_response(render_read_response(compress_request(message), runs, time.monotonic()))


def read_series(runs, *matchers, **arguments):
    """Query the loss by step, unless `arguments` override that. A label of None is omitted."""
    arguments = {n: v for n, v in (LOSS_BY_STEP | arguments).items() if v is not None}
    (result,) = send_request(runs, encode_query(*matchers, **arguments))
    return result


@pytest.fixture
def create_runs(root, scanner):
    def scan_runs(**rows_by_name):
        for name, rows in rows_by_name.items():
            write_checkpoint(root / name, rows)
        return scanner.scan().runs

    return scan_runs


@pytest.fixture
def runs(create_runs):
    return create_runs(a=make_rows([4.0, 1.0, 2.0]), ab=make_rows([3.0], reward=[1.0]))


def add_timestamps(run, steps, elapsed_seconds):
    timestamps = StepTimestamps(np.array(steps), START_TIME + np.array(elapsed_seconds, float))
    return [replace(run, row_times=RowTimes(timestamps))]


def test_every_row_by_step(create_runs):
    (run,) = create_runs(a=make_rows([2.5, math.inf, NAN]))

    (series,) = read_series([run], source="history", max_points="2000", smoothing="")

    expected_labels = {"source": "history", "root": run.root, "run": "a", "max_points": "2000"}
    assert series.labels == LOSS_BY_STEP | expected_labels
    assert list(series.labels) == sorted(series.labels)
    assert series.timestamps == [10_000, 20_000, 30_000]
    np.testing.assert_equal(series.values, [2.5, math.inf, NAN])


@pytest.mark.parametrize(
    ("matcher", "expected_names"),
    [
        (("run", "=", "a"), ["a"]),
        (("run", "!=", "a"), ["ab"]),
        (("run", "=~", "a."), ["ab"]),
        (("run", "!~", "a."), ["a"]),
        (("absent", "=", ""), ["a", "ab"]),
        (("absent", "=~", ".+"), []),
        (("self", "=", "x"), []),
        (("source", "!=", "history"), []),
        (("kind", "=", "spike"), []),
        (("max_points", "=~", "4"), []),
        (("key", "!~", "lo.*"), []),
    ],
)
def test_matcher_selects_runs(runs, matcher, expected_names):
    assert sorted(series.labels["run"] for series in read_series(runs, matcher)) == expected_names


def test_without_key_matcher_returns_every_key(runs):
    keys = [series.labels["key"] for series in read_series(runs, run="ab", key=None)]

    assert keys == ["epoch", "grad_norm", "learning_rate", "loss", "reward"]


def test_one_result_for_each_query(runs):
    message = encode_query(__name__="up", max_points="x") + encode_query(**LOSS_BY_STEP)

    assert list(map(len, send_request(runs, message))) == [0, 2]


def test_repeated_step_has_last_value(create_runs):
    steps_and_values = [(10, 1.0), (20, 2.0), (20, 3.0), (-5, 4.0), (2**52, 5.0)]
    runs = create_runs(a=[{"step": step, "score": value} for step, value in steps_and_values])

    (series,) = read_series(runs, key="score", end_ms=2**63 - 1)

    assert series.timestamps == [-5000, 10_000, 20_000, 2**52 * 1000]
    assert series.values == [4, 1, 3, 5]


@pytest.mark.parametrize(
    "bounds", [{"min_step": "20", "max_step": "3e1"}, {"start_ms": 20_000, "end_ms": 30_000}]
)
def test_bounds_are_inclusive_and_precede_downsampling(create_runs, bounds):
    runs = create_runs(a=make_rows([9.0, 3.0, 2.0, 1.0]))

    assert read_series(runs, max_points="2", **bounds)[0].values == [3, 2]


def test_smoothing_precedes_bounds(runs):
    assert read_series(runs, run="a", smoothing="0.5", min_step="20")[0].values == [2, 2]


@pytest.mark.parametrize("key", ["eval_loss", "learning_rate", "epoch"])
def test_key_is_not_smoothed(create_runs, key):
    runs = create_runs(a=[{"step": 1, key: 4.0}, {"step": 2, key: 1.0}])

    assert read_series(runs, key=key, smoothing="0.5")[0].values == [4, 1]


@pytest.mark.parametrize("axis", ["step", "time"])
def test_spike_survives_downsampling(create_runs, axis):
    losses = np.linspace(2, 1, 5000)
    losses[3333] = 16.1
    (run,) = create_runs(a=make_rows(losses.tolist()))

    (series,) = read_series(add_timestamps(run, [0, 50_000], [0, 1]), axis=axis, max_points="4")

    assert len(series.values) <= 4
    assert max(series.values) == 16.1


def test_time_axis_omits_rows_without_time(create_runs):
    (run,) = create_runs(a=make_rows([5.0, 4.0, 3.0, 2.0, 1.0]))

    (series,) = read_series(add_timestamps(run, [20, 40], [0, 60]), axis="time")

    assert series.timestamps == [(START_TIME + seconds) * 1000 for seconds in (0, 30, 60)]
    assert series.values == [4, 3, 2]


def test_equal_times_increase_strictly(create_runs):
    (run,) = create_runs(a=make_rows([3.0, 2.0, 1.0]))

    (series,) = read_series(add_timestamps(run, [10, 20, 30], [0, 0, 1]), axis="time")

    assert series.timestamps == [START_TIME * 1000 + offset for offset in (0, 1, 1000)]


@pytest.mark.parametrize(
    ("arguments", "expected_timestamp"),
    [
        ({"key": "reward"}, 0),
        ({"key": "unlogged", "min_step": "7"}, 7000),
        ({"min_step": "500"}, 500_000),
        ({"key": "reward", "min_step": "1e300", "end_ms": 99}, 99),
        ({"key": "reward", "axis": "time", "end_ms": 99}, 99),
    ],
)
def test_placeholder_replaces_empty_curve(runs, arguments, expected_timestamp):
    (series,) = read_series(runs, run="a", placeholder="true", **arguments)

    assert series.timestamps == [expected_timestamp]
    assert math.isnan(series.values[0])


def test_series_request_ignores_time_range(runs):
    assert len(read_series(runs, start_ms=10**12, func="series")) == 2


def test_onset_is_last_finite_smoothed_point(create_runs):
    runs = create_runs(a=make_nan_rows(20, 5))
    (history,) = read_series(runs, key="grad_norm", smoothing="0.5")

    (onset,) = read_series(runs, __name__="trainer_history_onset", key="grad_norm", smoothing="0.5")

    assert (onset.labels["kind"], onset.labels["severity"]) == ("nonfinite", "critical")
    assert (onset.timestamps, onset.values) == ([200_000], [history.values[19]])


@pytest.mark.parametrize("arguments", [{"max_step": "100"}, {"kind": "spike"}, {"key": "unlogged"}])
def test_unselected_onset_is_omitted(create_runs, arguments):
    runs = create_runs(a=make_nan_rows(20, 5))

    assert not read_series(runs, __name__="trainer_history_onset", placeholder="true", **arguments)


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (b"\xff", "protobuf ReadRequest"),
        (b"", "1 to 16 queries, not 0"),
        (encode_query() * 17, "1 to 16 queries, not 17"),
        (encode_query(*[("run", "=", "a")] * 33), "more than 32 matchers"),
        (encode_query(("run", 4, "a")), "0 to 3, not 4"),
        (encode_query(run=b"\xff"), "protobuf ReadRequest"),
        (encode_query() + encode_field(2, 1), "must include SAMPLES"),
        (encode_query(max_points="1"), "max_points must be an integer of at least 2"),
        (encode_query(smoothing="1"), "smoothing must be"),
        (encode_query(min_step="nan"), "min_step must be a finite number"),
        (encode_query(placeholder="yes"), "placeholder must be true or false"),
        (encode_query(min_step="0" * 257), "min_step exceeds 256 characters"),
        (encode_query(key="k" * 257, placeholder="true"), "key exceeds 256 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request(message, expected_error):
    with pytest.raises(QueryError, match=expected_error):
        send_request([], message)


@given(st.binary(max_size=40), st.booleans())
def test_arbitrary_bytes_raise_only_query_error(data, is_compressed):
    with suppress(QueryError):
        render_read_response(compress_request(data) if is_compressed else data, [], math.inf)


@pytest.mark.parametrize(
    ("limit_name", "value", "expected_error"),
    [
        ("MAX_SERIES_COUNT", 3, "more than 3 series"),
        ("MAX_SAMPLE_COUNT", 7, "more than 7 samples"),
        ("TIMEOUT_SECONDS", -1, "timeout"),
    ],
)
def test_limit_covers_all_queries(runs, monkeypatch, limit_name, value, expected_error):
    monkeypatch.setattr(remote_read, limit_name, value)

    with pytest.raises(QueryError, match=expected_error):
        send_request(runs, encode_query(**LOSS_BY_STEP) * 2)


@pytest.mark.slow
def test_route_statuses(root, serve, tmp_path):
    (tmp_path / "token").write_text("secret")
    url = serve(root, "--token-file", tmp_path / "token").url
    valid_body = compress_request(encode_query())

    def get_status(body, **headers):
        return post_request(url, body, {"Authorization": "Bearer secret", **headers})[0]

    assert get_status(valid_body) == 200
    assert get_status(valid_body, Authorization="") == 401
    assert get_status(b"not snappy") == 400
    assert get_status(encode_varint(2**31) + b"\0") == 400
    assert get_status(valid_body, **{"Content-Encoding": "gzip"}) == 400
    assert get_status(gzip.compress(bytes(2**21)), **{"Content-Encoding": "gzip"}) == 413


@pytest.mark.slow
@pytest.mark.integration
def test_prometheus_reads_every_row(root, serve, tmp_path):
    write_checkpoint(root / 'a "b"', make_rows([2.0, 16.1, math.inf]))
    daemon = serve(root)
    selector = 'trainer_history{source="history", axis="step", key="loss", run=~"a .+"}'

    with PrometheusServer(tmp_path, daemon) as prometheus:
        (series,) = prometheus.query_series(f"{selector}[100y]")
        (labels,) = prometheus.call_api("series", **{"match[]": selector})

    assert series["values"] == [[10, "2"], [20, "16.1"], [30, "+Inf"]]
    assert labels["run"] == 'a "b"'


BLOCK_QUERIES_PRELUDE = """
import threading
import watcher.web.routes

def block_query(*arguments):
    print("query blocked", flush=True)
    threading.Event().wait()

watcher.web.routes.render_read_response = block_query
"""


def test_blocked_queries_do_not_block_scrape(root, serve, stack):
    write_checkpoint(root / "run", make_nan_rows(20, 5))
    daemon = serve(root, command=build_command(prelude=BLOCK_QUERIES_PRELUDE))
    stack.callback(daemon.process.kill)  # Its blocked threads would prevent a normal exit.
    for _ in range(40):  # More than any default thread pool has.
        connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", int(daemon.port))))
        connection.request("POST", "/api/v1/read", compress_request(encode_query()))
    daemon.wait_for_log("query blocked")

    assert daemon.get_metrics()("trainer_diverged") == 1
