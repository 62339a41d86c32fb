"""The panels that use scraped gauges and recording rules only, and so work on any server."""

from deploy.grafana.source.builders import (
    CHART_OPTIONS,
    GRAY,
    create_fixed_color,
    create_override,
    create_panel,
    create_query,
    create_table_query,
    repeat_panel,
)
from deploy.grafana.source.keys import MAIN_KEYS, TIMING_SUFFIXES, create_key_variable
from deploy.grafana.source.promql import (
    RUNS_IN_RANGE,
    SELECTED_RUNS,
    add_series_name,
    aggregate_by_run,
    copy_label,
    select_last_in_range,
    select_run_metric,
    set_labels,
)
from deploy.grafana.source.trends import UNLISTED_PLACEHOLDERS, create_pivoted_trend_panel

_SYSTEM_METRICS_BY_TITLE = {
    "Tokens per second": "trainer_tokens_per_second",
    "Steps per second": "trainer_steps_per_second",
    "GPU utilization": "trainer:gpu_utilization_ratio",
    "GPU memory": "trainer:gpu_memory_used_bytes",
}


def create_scraped_key_variable():
    keys = _select_gauges_by_key(
        f'metric!~"{TIMING_SUFFIXES}"', f'metric=~"{MAIN_KEYS}"', "last_over_time({}[$__range])"
    )
    return create_key_variable("scraped_key", keys, "No scraped values in this time range")


def create_scraped_panel():
    """Return a panel that pairs the value in each scrape with the step in the same scrape."""
    key = "${scraped_key:doublequote}"
    key_series = f'label_replace(vector(1), "key", {key}, "", "")'
    # Without a `key` label, it matches every series of steps.
    if_eval_key = f"on (key) {copy_label(key_series, 'key', 'key', 'eval_.*', replacement='')}"
    steps = (
        f"({select_run_metric('trainer_eval_step')} and {if_eval_key}"
        f" or {select_run_metric('trainer_global_step')} unless {if_eval_key})"
    )
    gauges = _select_gauges_by_key('metric!=""', f"metric={key}")
    values = aggregate_by_run(f"({gauges}) and on (key) {key_series}")
    # A resume abandons the steps above it, which a negative offset detects in advance.
    lowest_later_step = (
        "min by (root, run) "
        f"(min_over_time(trainer_global_step{{{SELECTED_RUNS}}}[$__range] offset -$__range))"
    )
    expressions = {
        "A": f"{steps} or 0 * {RUNS_IN_RANGE}",
        "B": f"{values} < Inf > -Inf and {steps} unless {steps} > {lowest_later_step}",
    }
    queries = [
        create_table_query(add_series_name(expression, RUNS_IN_RANGE), ref_id).range()
        for ref_id, expression in expressions.items()
    ]
    style = {"showPoints": "always", "pointSize": 4}
    return (
        create_pivoted_trend_panel("scraped_key", "Value #A", "series_name", "Value #B", style)
        .description(
            "One point for each scrape in the time range. An evaluation is at its own step, and a "
            "training value at the step that the run had reached. Ignores the smoothing and the "
            "step range."
        )
        .targets(queries)
        .interval("15s")
        .max_data_points(1500)
    )


def create_system_variable():
    """Return a variable of the throughput and GPU metrics that the selected runs have."""
    available_metrics = " or ".join(
        set_labels(f"last_over_time({name}{{{SELECTED_RUNS}}}[$__range])", key=f"{title}:{name}")
        for title, name in _SYSTEM_METRICS_BY_TITLE.items()
    )
    fallback = "No throughput or GPU data in this time range:none"
    return create_key_variable("system", available_metrics, fallback, "(?<text>[^:]*):(?<value>.*)")


def create_system_panel():
    values = aggregate_by_run(
        f"${{system}}{{{SELECTED_RUNS}}}"
        ' unless on (root, run) trainer_run_state{state!~"running|stalled"}'
    )
    host_series = select_last_in_range(f'${{system}}{{{SELECTED_RUNS}, scope=~"host .*"}}')
    host_runs = set_labels(
        f"{RUNS_IN_RANGE} and on (root, run) {host_series}", suffix=" (whole host)"
    )
    curves = add_series_name(f"{values} or NaN * {RUNS_IN_RANGE}", RUNS_IN_RANGE, host_runs)
    capacity = (
        f"max(trainer:gpu_memory_total_bytes{{{SELECTED_RUNS}}})"
        f' and on () {{__name__=~"$system", __name__=~".*memory.*", {SELECTED_RUNS}}}'
    )
    dashed_line = {"lineWidth": 1, "lineStyle": {"fill": "dash", "dash": [6, 6]}}
    overrides = [
        UNLISTED_PLACEHOLDERS,
        create_override("byRegexp", "/^trainer:gpu_utilization/", unit="percentunit", max=1),
        create_override("byRegexp", "/^(trainer:gpu_memory|capacity)/", unit="bytes"),
        create_override("byFrameRefID", "A", displayName="${__field.labels.series_name}"),
        create_override("byFrameRefID", "B", dashed_line, color=create_fixed_color(GRAY)),
    ]
    panel = create_panel(
        "timeseries",
        "${system:text}",
        24,
        8,
        overrides=overrides,
        unit="short",
        min=0,
        color={"mode": "palette-classic"},
        custom={"lineWidth": 2, "showPoints": "never"},
    )
    return (
        repeat_panel(panel, "system", 4)
        .options(dict(CHART_OPTIONS))
        .with_target(create_query(curves, "A").range().legend_format("$system {{run}}"))
        .with_target(create_query(capacity, "B").range().legend_format("capacity"))
    )


def _select_gauges_by_key(eval_matcher, train_matcher, template="{}"):
    """Return the gauges of logged values, with the log's key as the label `key`.

    The matchers filter the two generic gauges, and `template` formats each selector.
    """
    dedicated_names = "trainer_(loss|reward|learning_rate|grad_norm|eval_loss)"
    dedicated, evaluation, training = (
        template.format(f"{{{matchers}, {SELECTED_RUNS}}}")
        for matchers in (
            f'__name__=~"{dedicated_names}"',
            f'__name__="trainer_eval_metric", {eval_matcher}',
            f'__name__="trainer_train_metric", {train_matcher}',
        )
    )
    return " or ".join(
        [
            copy_label(dedicated, "__name__", "key", "trainer_(.+)"),
            copy_label(evaluation, "metric", "key", replacement="eval_$1"),
            copy_label(training, "metric", "key"),
        ]
    )
