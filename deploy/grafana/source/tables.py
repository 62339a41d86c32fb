"""The table panel, and the columns that both dashboards have."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import NamedTuple

from deploy.grafana.source.builders import (
    create_fixed_color,
    create_override,
    create_panel,
    create_sort_transformation,
    create_table_query,
    create_transformation,
    create_value_mapping,
)
from watcher.detection.models import FindingKind

CRITICAL_FINDING_TITLES = frozendict(
    {
        FindingKind.NONFINITE: "NaN or infinity",
        FindingKind.ZERO_LOSS: "Zero loss",
        FindingKind.DIVERGENCE: "Divergence",
        FindingKind.LR_ZERO: "Zero learning rate",
        FindingKind.FROZEN: "Frozen weights",
        FindingKind.REWARD_COLLAPSE: "Reward collapse",
    }
)
WARNING_FINDING_TITLES = frozendict(
    {
        FindingKind.NO_LEARNING: "No learning",
        FindingKind.LABEL_LEAKAGE: "Label leakage",
        FindingKind.DEGENERATE_COMPLETIONS: "Degenerate completions",
        FindingKind.DATA_SWITCH: "Data switch",
        FindingKind.LOSS_NONFINITE: "Intermittent non-finite loss",
        FindingKind.OVERFIT: "Overfitting",
        FindingKind.EVAL_NONFINITE: "Non-finite eval loss",
        FindingKind.EVAL_COLLAPSE: "Eval collapse",
        FindingKind.SPIKE: "Spike",
        FindingKind.GRADIENT_GROWTH: "Gradient growth",
        FindingKind.LR_RESTART: "Schedule restart",
        FindingKind.RESTART: "Restart from step 0",
        FindingKind.SLOWDOWN: "Slowdown",
        FindingKind.BAD_CHECKPOINT: "Unusable checkpoint",
        FindingKind.DISK_FULL: "Full disk",
    }
)
FINDING_TITLES = (
    CRITICAL_FINDING_TITLES
    | WARNING_FINDING_TITLES
    | {FindingKind.LIKELIHOOD_DISPLACEMENT: "Likelihood displacement"}  # It has either severity.
)
STATE_COLORS = frozendict(running="green", finished="blue", failed="red", stalled="orange")

BLANK_NAN = {"type": "special", "options": {"match": "nan", "result": {"text": " "}}}
COLORED_TEXT = frozendict(cellOptions={"type": "color-text"})
WRAPPED_TEXT = frozendict(wrapText=True)
HIDDEN = frozendict({"hideFrom.viz": True})
# An ad hoc filter would apply to every selector, including those of the daemon's health.
NO_FILTER_BUTTONS = create_override("byType", "string", filterable=False)


class Column(NamedTuple):
    """A column that shows either the label `label` or the value of the query `expression`."""

    title: str
    label: str | None
    expression: str | None
    override: Mapping


def create_label_column(title, label, custom=frozendict(), **properties):
    return Column(title, label, None, create_override("byName", title, custom, **properties))


def create_value_column(title, expression, width, custom=frozendict(), **properties):
    override = create_override("byName", title, {"width": width, **custom}, **properties)
    return Column(title, None, expression, override)


def create_state_column():
    mappings = [create_value_mapping({}, STATE_COLORS)]
    return create_label_column("State", "state", {"width": 88, **COLORED_TEXT}, mappings=mappings)


def create_step_column(title, expression, width=80):
    return create_value_column(title, expression, width, unit="locale", mappings=[BLANK_NAN])


def create_progress_column(expression):
    # The `basic` mode draws a bar that is hard to tell from a full one.
    gauge = {"cellOptions": {"type": "gauge", "mode": "lcd", "valueDisplayMode": "text"}}
    scale = {"unit": "percentunit", "min": 0, "max": 1, "decimals": 0}
    color = create_fixed_color("blue")
    return create_value_column("Progress", expression, 130, gauge, color=color, **scale)


def create_time_left_column(finish_time_expression):
    expression = f"{finish_time_expression} - time() > 0"
    return create_value_column("Time left", expression, 92, unit="s", decimals=1)


def create_table(title, columns, height, sort_labels=("run",), first_query=None, **options):
    """Return a table of `columns`. The last of `sort_labels` is the primary sort key.

    `first_query` is the title of a column with several rows for each run. `merge` copies the other
    columns to all those rows only if its query is first.
    """
    value_columns = [column for column in columns if column.expression]
    value_columns.sort(key=lambda column: column.title != first_query)
    ref_ids = {column.title: ascii_uppercase[index] for index, column in enumerate(value_columns)}
    has_several_queries = len(ref_ids) > 1

    def get_field_name(column):
        return column.label or (
            f"Value #{ref_ids[column.title]}" if has_several_queries else "Value"
        )

    titles = {get_field_name(column): column.title for column in columns}
    transformations = [
        *([create_transformation("merge")] if has_several_queries else []),
        *map(create_sort_transformation, sort_labels),
        # `merge` needs the Time field when a query is empty, so it is removed last.
        create_transformation(
            "organize",
            excludeByName={"Time": True},
            indexByName={field_name: index for index, field_name in enumerate(titles)},
            renameByName=titles,
        ),
    ]
    queries = [
        create_table_query(column.expression, ref_ids[column.title]).instant()
        for column in value_columns
    ]
    panel = create_panel(
        "table",
        title,
        24,
        height,
        overrides=[*(column.override for column in columns), NO_FILTER_BUTTONS],
        color=create_fixed_color("text"),
        custom={"minWidth": 60},
        noValue=" ",
    )
    panel.options({"cellHeight": "sm", **options})
    return panel.targets(queries).transformations(transformations)
