"""Answer Prometheus remote read from a snapshot: select the series, and enforce the limits."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from watcher.config import MAX_KEY_LENGTH
from watcher.metrics.curves import QueryError, parse_max_points, parse_smoothing, parse_step
from watcher.metrics.history_series import (
    Axis,
    Curve,
    CurveOptions,
    build_history_curve,
    build_onset_curve,
)
from watcher.metrics.matchers import LabelPredicate, MatcherType
from watcher.metrics.remote_read_protocol import Query, TimeSeries, decode_request, encode_response
from watcher.runs.models import RunSnapshot

type _Labels = Mapping[str, str]
type _SelectedSeries = tuple[_Labels, Callable[[], Curve]]

# For all the queries of one request together.
MAX_SERIES_COUNT = 50_000
MAX_SAMPLE_COUNT = 5_000_000
TIMEOUT_SECONDS = 10

_HISTORY_METRIC = "trainer_history"
_ONSET_METRIC = "trainer_history_onset"
_VARIABLE_LABELS = frozenset(("__name__", "axis", "root", "run", "key", "kind", "severity"))


def _parse_boolean(name: str, text: str) -> bool:
    if text not in ("true", "false"):
        raise QueryError(f"{name} must be true or false, not {text!r:.100}")
    return text == "true"


# The names are those of the labels, and of the fields of `CurveOptions`.
_PARAMETER_PARSERS: Mapping[str, Callable[[str, str], Any]] = frozendict(
    smoothing=parse_smoothing,
    min_step=parse_step,
    max_step=parse_step,
    max_points=parse_max_points,
    placeholder=_parse_boolean,
)


def render_read_response(body: bytes, runs: Sequence[RunSnapshot], arrival_time: float) -> bytes:
    """Return the response to the request `body`, which arrived at the monotonic `arrival_time`.

    Raise `QueryError` if the request is malformed or exceeds a limit.
    """
    limits = _RequestLimits(deadline=arrival_time + TIMEOUT_SECONDS)
    # Every series is counted before any is computed, so that a refusal is quick.
    selections = [
        list(_Selector(query, limits).select_series(runs)) for query in decode_request(body)
    ]
    return encode_response(_compute_series(selection, limits) for selection in selections)


class _RequestLimits:
    """Counts the work of one request. Each method raises `QueryError` past its limit."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._series_count = self._sample_count = 0

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise QueryError(f"the request exceeded the timeout of {TIMEOUT_SECONDS} s")

    def add_series(self) -> None:
        self._series_count += 1
        if self._series_count > MAX_SERIES_COUNT:
            raise QueryError(f"more than {MAX_SERIES_COUNT:,} series match; select fewer")

    def add_samples(self, sample_count: int) -> None:
        self._sample_count += sample_count
        if self._sample_count > MAX_SAMPLE_COUNT:
            raise QueryError(f"more than {MAX_SAMPLE_COUNT:,} samples match; set max_points")


def _compute_series(
    selection: list[_SelectedSeries], limits: _RequestLimits
) -> Iterator[TimeSeries]:
    for labels, build_curve in selection:
        limits.check_deadline()
        curve = build_curve()
        limits.add_samples(len(curve.values))
        if len(curve.values):
            yield TimeSeries(labels, curve.timestamps_ms, curve.values)


class _Selector:
    """Selects the series of one query. Prometheus does not filter them again."""

    def __init__(self, query: Query, limits: _RequestLimits) -> None:
        self._query, self._limits = query, limits
        self._predicates: dict[str, list[LabelPredicate]] = defaultdict(list)
        for matcher in query.matchers:
            limits.check_deadline()
            self._predicates[matcher.name].append(matcher.compile_predicate())
        self._equal_values = {
            name: value
            for matcher_type, name, value in query.matchers
            if matcher_type is MatcherType.EQUAL and value
        }
        # These values are copied into every series, which multiplies their size.
        for name in (*_PARAMETER_PARSERS, "key"):
            if len(self._equal_values.get(name, "")) > MAX_KEY_LENGTH:
                raise QueryError(f"the value of {name} exceeds {MAX_KEY_LENGTH} characters")
        self._parameters = {
            name: value for name, value in self._equal_values.items() if name in _PARAMETER_PARSERS
        }

    def select_series(self, runs: Sequence[RunSnapshot]) -> Iterator[_SelectedSeries]:
        """Yield the labels of each matching series, and a function that computes its samples."""
        constant_labels = {"source": "history", **self._parameters}
        other_names = self._predicates.keys() - _VARIABLE_LABELS
        names = [name for name in (_HISTORY_METRIC, _ONSET_METRIC) if self._matches(__name__=name)]
        axes = [axis for axis in Axis if self._matches(axis=axis)]
        if not names or not self._matches(
            **{name: constant_labels.get(name, "") for name in other_names}
        ):
            return
        options = self._parse_options()
        for run, key in self._iter_run_keys(runs, options.placeholder):
            run_labels = constant_labels | {"root": run.root, "run": run.name, "key": key}
            for name, axis in product(names, axes):
                for kind, severity, build_curve in _list_curve_builders(name, run):
                    if self._matches(kind=kind, severity=severity):
                        self._limits.add_series()
                        labels = {
                            "__name__": name,
                            "axis": axis,
                            "kind": kind,
                            "severity": severity,
                        }
                        yield run_labels | labels, partial(build_curve, run, key, axis, options)

    def _iter_run_keys(
        self, runs: Sequence[RunSnapshot], has_placeholders: bool
    ) -> Iterator[tuple[RunSnapshot, str]]:
        """Yield each matching run with each matching key. A placeholder's key may be unlogged."""
        runs = [run for run in runs if self._matches(root=run.root, run=run.name)]
        if "key" in self._equal_values:
            all_keys = {self._equal_values["key"]}
        else:
            all_keys = {key for run in runs for key in run.history.keys}
        keys = {key for key in all_keys if self._matches(key=key)}
        for run in runs:
            self._limits.check_deadline()
            for key in sorted(keys if has_placeholders else run.history.keys & keys):
                yield run, key

    def _matches(self, /, **labels: str) -> bool:
        """Return whether every matcher for one of `labels` accepts its value."""
        self._limits.check_deadline()
        return all(
            predicate(value)
            for name, value in labels.items()
            for predicate in self._predicates.get(name, ())
        )

    def _parse_options(self) -> CurveOptions:
        options = CurveOptions(
            **{
                name: _PARAMETER_PARSERS[name](name, text)
                for name, text in self._parameters.items()
            }
        )
        if self._query.is_series_request:  # Its time range would exclude the entire step axis.
            return replace(options, max_points=2)
        return replace(options, start_ms=self._query.start_ms, end_ms=self._query.end_ms)


def _list_curve_builders(
    metric_name: str, run: RunSnapshot
) -> list[tuple[str, str, Callable[[RunSnapshot, str, Axis, CurveOptions], Curve]]]:
    """Return the `kind` label, the `severity` label and the builder of each series of one key."""
    if metric_name == _HISTORY_METRIC:
        return [("", "", build_history_curve)]
    return [
        (finding.kind, finding.severity, partial(build_onset_curve, onset_step=finding.onset_step))
        for finding in run.findings
    ]
