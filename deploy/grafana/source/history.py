"""The panels that show every logged row, through Prometheus remote read."""

from grafana_foundation_sdk.models.dashboard import VariableSort

from deploy.grafana.source.builders import (
    GRAY,
    create_fixed_color,
    create_override,
    create_panel,
    create_query,
    create_transformation,
    create_value_mapping,
)
from deploy.grafana.source.keys import MAIN_KEYS, TIMING_SUFFIXES, create_key_variable
from deploy.grafana.source.promql import ALL_SHARDS_READY, SELECTED_RUNS, select_run_metric
from deploy.grafana.source.trends import NOT_LISTED, create_calculation, create_trend_panel

# Without data, Grafana prints this name in its error message.
_STEP_FIELD = "step (requires remote read)"
_OVERRIDES = (
    create_override("byRegexp", r"/^\w+ eval_/", {"showPoints": "always", "pointSize": 4}),
    create_override("byRegexp", "/ onset:warning$/", color=create_fixed_color("text")),
    create_override("byRegexp", "/ onset:critical$/", color=create_fixed_color("#ff00a0")),
    create_override(
        "byRegexp",
        r"/ onset:\w+$/",
        {"drawStyle": "points", "showPoints": "always", "pointSize": 11, **NOT_LISTED},
    ),
)


def create_history_key_variables():
    """Return the variables `key` and `other_key`, which together list every logged key."""
    timing_keys = f"eval_{TIMING_SUFFIXES}"
    main_keys = _count_points(f'key=~"{MAIN_KEYS}", key!~"{timing_keys}"')
    other_keys = " or ".join(map(_count_points, [f'key!~"{MAIN_KEYS}"', f'key=~"{timing_keys}"']))
    return [
        create_key_variable("key", main_keys, "No history"),
        create_key_variable(
            "other_key", other_keys, "No history", sort=VariableSort.ALPHABETICAL_ASC
        ),
    ]


def create_history_panel(key_variable, height):
    matchers = (
        f'key=${{{key_variable}:doublequote}}, smoothing="$smoothing", '
        'min_step="$min_step", max_step="$max_step"'
    )
    curves = _select_all_steps(f'{matchers}, max_points="2000", placeholder="true"')
    onsets = _select_all_steps(matchers, "trainer_history_onset")
    queries = [
        create_query(curves, "A").legend_format("$scale {{key}} {{run}}"),
        create_query(onsets, "B").legend_format("$scale {{key}} onset:{{severity}}"),
    ]
    transformations = [
        create_transformation("joinByField", byField="Time", mode="outer"),
        create_calculation(_STEP_FIELD, "Time", "/", 1000),
        create_calculation("margin", "Time", "*", 0),
        create_transformation("organize", excludeByName={"Time": True}),
    ]
    style = {"lineWidth": 2, "showPoints": "never"}
    panel = create_trend_panel(
        key_variable, _STEP_FIELD, "${__field.labels.run}", style, _OVERRIDES, height
    )
    return panel.targets([query.instant() for query in queries]).transformations(transformations)


def create_history_status_panel():
    """Return a line of text that says which selected runs remote read returns.

    A Trend panel drops Prometheus's warning about a shard that did not respond.
    """
    returned_runs = _count_points('key="loss", placeholder="true"')
    returned_fraction = (
        f"(count(count by (root, run) ({returned_runs})) or vector(0))"
        f" / count({select_run_metric('trainer_run_info')})"
    )
    # The runs of a shard that is down are in neither count.
    expression = f"({returned_fraction} or vector(-1)) and on () {ALL_SHARDS_READY} or vector(-2)"
    texts = {
        1: "All logged rows. Large dots are finding onsets: pink for critical, gray for warning.",
        0: "Remote read is not configured, or fails. The scraped values below do not need it.",
        -1: "No run is selected.",
        -2: "A shard is down or loading, so its runs are missing. Their scraped values are below.",
    }
    partial_result = {"text": "Remote read fails for the shard of some selected runs."}
    mappings = [
        create_value_mapping(texts, {1: GRAY, -2: "red"}),
        {"type": "range", "options": {"from": 0, "to": 1, "result": partial_result}},
    ]
    options = {"graphMode": "none", "colorMode": "value", "justifyMode": "center"}
    return (
        create_panel("stat", "", 24, 1, color=create_fixed_color("orange"), mappings=mappings)
        .options(options | {"textMode": "value", "text": {"valueSize": 14}})
        .transparent(True)
        .with_target(create_query(expression).instant())
    )


def _select_all_steps(matchers, metric_name="trainer_history"):
    """Return a range selector that covers every step: a step is one second after 1970."""
    return f'{metric_name}{{source="history", axis="step", {SELECTED_RUNS}, {matchers}}}[100y]'


def _count_points(matchers):
    """Return one sample for each matching series. Label queries do not use remote read."""
    return f"count_over_time({_select_all_steps(f'{matchers}, max_points="4"')})"
