"""Trend panels, which plot one key of several runs by step.

An override can select a field only by its name. So each series is first named "SCALE KEY RUN",
regular expressions then choose its axis and unit, and a last override shortens the name.
"""

from deploy.grafana.source.builders import (
    CHART_OPTIONS,
    create_choice_variable,
    create_fixed_color,
    create_override,
    create_panel,
    create_sort_transformation,
    create_transformation,
    create_type_conversion,
    repeat_panel,
)

NOT_LISTED = frozendict(hideFrom={"legend": True, "tooltip": True, "viz": False})
# The palette assigns colors by index. A run without data has a series of NaN to keep its index.
UNLISTED_PLACEHOLDERS = create_override(
    "byValue", {"reducer": "allIsNull", "op": "gte", "value": 0}, NOT_LISTED
)

_SCIENTIFIC_UNIT = frozendict(unit="sci", decimals=2)  # The default unit rounds 0.01 to 0.
_AXIS_OVERRIDES = (
    create_override(
        "byRegexp",
        r"/^(log \S+|auto \S*perplexity) /",
        {"scaleDistribution": {"type": "log", "log": 10}},
        **_SCIENTIFIC_UNIT,
    ),
    # Unlike a log axis, a symlog axis can show a gradient norm of 0.
    create_override(
        "byRegexp",
        "/^auto grad_norm /",
        {"scaleDistribution": {"type": "symlog", "log": 10, "linearThreshold": 0.1}},
        min=0,
    ),
    create_override("byRegexp", r"/^\w+ learning_rate /", **_SCIENTIFIC_UNIT),
)
# An invisible right axis leaves space for the last label of the x axis.
_MARGIN_OVERRIDE = create_override(
    "byName",
    "margin",
    {
        "axisPlacement": "right",
        "axisWidth": 16,
        "axisGridShow": False,
        "axisColorMode": "series",
        "lineWidth": 0,
        "showPoints": "never",
        **NOT_LISTED,
    },
    color=create_fixed_color("transparent"),
)


def create_scale_variable():
    return create_choice_variable("scale", "Y axis", ["auto", "linear", "log"])


def create_calculation(alias, field_name, operator, operand):
    """Return a transformation that adds the field `alias`: `field_name` `operator` `operand`."""
    left = {"matcher": {"id": "byName", "options": field_name}}
    binary = {"left": left, "operator": operator, "right": {"fixed": str(operand)}}
    return create_transformation("calculateField", mode="binary", alias=alias, binary=binary)


def create_trend_panel(key_variable, step_field, display_name, style, overrides=(), height=10):
    """Return a panel that repeats for each value of `key_variable`, without its queries."""
    all_overrides = [
        *_AXIS_OVERRIDES,
        UNLISTED_PLACEHOLDERS,
        *overrides,
        create_override("byRegexp", "/^(auto|linear|log) /", displayName=display_name),
        create_override("byName", step_field, unit="locale", decimals=0, displayName="step"),
        _MARGIN_OVERRIDE,
    ]
    color = {"mode": "palette-classic"}
    panel = create_panel(
        "trend", f"${key_variable}", 24, height, overrides=all_overrides, color=color, custom=style
    )
    return repeat_panel(panel, key_variable, 3).options({"xField": step_field, **CHART_OPTIONS})


def create_pivoted_trend_panel(key_variable, step_field, run_field, value_field, style):
    """Return a Trend panel for a table that has one row for each run and step."""
    pivot_field = rf"{step_field}\{run_field}"  # The name that `groupingToMatrix` assigns.
    transformations = [
        create_transformation("merge"),
        create_transformation(
            "groupingToMatrix",
            rowField=step_field,
            columnField=run_field,
            valueField=value_field,
            emptyValue="null",
        ),
        create_type_conversion(pivot_field, "number"),
        create_transformation("organize", renameByName={pivot_field: "step"}),
        create_sort_transformation("step"),
        create_transformation(
            "renameByRegex",
            regex="^(?!step$)(.*)",
            renamePattern=f"${{scale}} ${{{key_variable}}} $1",
        ),
        create_calculation("margin", "step", "*", 0),
    ]
    panel = create_trend_panel(key_variable, "step", "${__field.name}", {"spanNulls": True} | style)
    return panel.transformations(transformations)
