"""The overview of all runs, with incidents first. Its released UID and file name are `fleet`."""

from grafana_foundation_sdk.models.dashboard import DashboardCursorSync

from deploy.grafana.source.builders import (
    CHART_OPTIONS,
    GRAY,
    create_collapsed_row,
    create_dashboard,
    create_dashboard_link,
    create_fixed_color,
    create_label_variable,
    create_panel,
    create_query,
    create_query_variable,
    create_root_variable,
    create_value_mapping,
    select_all_by_default,
)
from deploy.grafana.source.promql import (
    ALL_SHARDS_READY,
    add_empty_state_row,
    aggregate_by_run,
    copy_label,
    set_labels,
)
from deploy.grafana.source.tables import (
    BLANK_NAN,
    COLORED_TEXT,
    FINDING_TITLES,
    HIDDEN,
    STATE_COLORS,
    WRAPPED_TEXT,
    create_label_column,
    create_progress_column,
    create_state_column,
    create_table,
    create_time_left_column,
    create_value_column,
)

_ROOTS = '{root=~"$root"}'
_JOB = '{job="trainer-watcher"}'
_FILTERS = '{root=~"$root", owner=~"$owner", ${labels:csv}}'
_IF_SELECTED = f"and on (root, run) trainer_run_info{_FILTERS}"
_IF_RECENT = "unless on (root, run) trainer_recent == 0"
_BUILT_IN_LABELS = "root|run|owner|job|instance|namespace|pod|container|service|endpoint"
_RUN_LINK = {
    "title": "Show this run",
    "url": "/d/trainer-watcher-run?${datasource:queryparam}"
    "&var-root=${__data.fields.Root:percentencode}&var-run=${__data.fields.Run:percentencode}"
    "&${__url_time_range}",
}
# For the incidents that are not findings: by error reason, or else by incident type.
_CAUSE_TITLES = {
    "failed": "Job failure",
    "stalled": "No progress",
    "two_jobs": "Concurrent jobs in one directory",
    "unreachable": "Unreachable root",
    "invalid": "Invalid file",
    "incomplete": "Incomplete file",
    "permission": "Permission denied",
    "not_kept": "Checkpoint retention failure",
}


def create_overview_dashboard():
    owner_variable = create_label_variable("owner", f"trainer_run_info{_ROOTS}")
    builder = (
        create_dashboard("fleet", "overview")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(create_dashboard_link("Compare runs", "run"))
        .with_variable(create_root_variable())
        .with_variable(select_all_by_default(owner_variable).all_value(".*"))
        .with_variable(_create_labels_variable())
    )
    tables = [_create_incident_table(), _create_run_table()]
    for panel in [_create_status_panel(), *_create_count_panels(), *tables]:
        builder.with_panel(panel)
    return builder.with_row(create_collapsed_row("Daemon", *_create_daemon_panels()))


def _create_labels_variable():
    """Return a variable whose values are matchers, such as `team="speech"`, for user labels."""
    variable = create_query_variable("labels", "Labels", f"trainer_run_info{_ROOTS}")
    variable.regex(rf'/[{{,](?!(?:{_BUILT_IN_LABELS})=)(\w+="[^"]*")/g')
    variable.description("Shows the runs that have all the selected labels.")
    return select_all_by_default(variable).all_value('root!=""')


def _create_status_panel():
    states = [  # The first condition that holds is displayed.
        ("Down", "dark-red", "absent(watcher_ready)"),
        ("Starting", "dark-orange", "watcher_ready == 0"),
        ("Shard down", "dark-red", f"vector(1) unless on () {ALL_SHARDS_READY}"),
        ("Root offline", "dark-orange", f"watcher_root_reachable{_ROOTS} == 0"),
        ("Runs denied", "dark-orange", "watcher_denied_runs > 0"),
        ("Up", "dark-green", "vector(1)"),
    ]
    texts, colors, conditions = (dict(enumerate(column)) for column in zip(*states, strict=True))
    expression = " or ".join(f"{code} * group({conditions[code]})" for code in conditions)
    mappings = [create_value_mapping(texts, colors)]
    options = {"colorMode": "background_solid", "text": {"valueSize": 18}}
    return _create_stat_panel(
        "Watcher", expression, options, color=create_fixed_color(GRAY), mappings=mappings
    )


def _create_count_panels():
    def select_recent(expression):
        return f"{expression} {_IF_SELECTED} {_IF_RECENT}"

    def create_state_count(state):
        runs = select_recent(f'trainer_run_state{{state="{state}"}}')
        return _create_count_panel(state.capitalize(), runs, STATE_COLORS[state])

    warnings = select_recent('trainer_finding{severity="warning"}')
    return [
        _create_count_panel("Broken", select_recent("trainer_diverged == 1"), "red"),
        *map(create_state_count, ["failed", "stalled"]),
        _create_count_panel("Unreadable", f"watcher_unreadable{_ROOTS}", "orange"),
        _create_count_panel("Warnings", warnings, "yellow"),
        *map(create_state_count, ["running", "finished"]),
    ]


def _create_count_panel(title, runs, color):
    """Return a panel that counts `runs`, in `color` if there are any."""
    expression = f"(count({aggregate_by_run(runs)}) or vector(0)) and on () {ALL_SHARDS_READY}"
    steps = [{"color": GRAY, "value": None}, {"color": color, "value": 1}]
    return _create_stat_panel(
        title,
        expression,
        {"colorMode": "value", "text": {"valueSize": 24}},
        color={"mode": "thresholds"},
        thresholds={"mode": "absolute", "steps": steps},
    )


def _create_stat_panel(title, expression, options, **field_defaults):
    panel = create_panel("stat", title, 3, 3, noValue="unknown", **field_defaults)
    panel.options({"graphMode": "none", **options})
    return panel.with_target(create_query(expression).instant())


def _select_incidents():
    """Return the incidents, and a row that says if there are none or if some may be missing."""
    # A root, and a run without a readable file, have no owner.
    incidents = aggregate_by_run(
        f'trainer_incident{_FILTERS} {_IF_RECENT} or trainer_incident{{root=~"$root", owner=""}}',
        *("trouble", "kind", "owner", "checkpoint", "resumable"),
    )
    incidents = copy_label(copy_label(incidents, "trouble", "cause"), "kind", "cause")
    incidents = copy_label(incidents, "checkpoint", "checkpoint_name", ".*/(.+)")
    empty_row = set_labels(f"NaN * {ALL_SHARDS_READY}", trouble="none", cause="No incidents")
    unknown_row = set_labels(
        f"vector(NaN) unless on () {ALL_SHARDS_READY}",
        trouble="unknown",
        cause="A shard is down or loading",
    )
    return f"{incidents} or on () {empty_row} or {unknown_row}"


def _create_incident_table():
    colors = {"broken": "dark-red", "failed": "dark-red", "warning": "#7a6200"}
    colors |= {"none": "dark-green", "unknown": "#6e6e6e"}
    cause_mappings = [create_value_mapping(FINDING_TITLES | _CAUSE_TITLES)]
    step_mappings = [BLANK_NAN, create_value_mapping({0: " "})]
    resumable_mappings = [create_value_mapping({"no": "weights only"})]
    columns = [
        create_label_column(
            "Type",
            "trouble",
            {"width": 104, "cellOptions": {"type": "color-background", "mode": "basic"}},
            color=create_fixed_color("dark-orange"),
            mappings=[create_value_mapping({"two_jobs": "two jobs"}, colors)],
        ),
        create_label_column("Run", "run", {"minWidth": 160, **WRAPPED_TEXT}, links=[_RUN_LINK]),
        create_label_column("Cause", "cause", WRAPPED_TEXT, mappings=cause_mappings),
        create_value_column(
            "Since step", _select_incidents(), 92, unit="locale", mappings=step_mappings
        ),
        create_label_column(
            "Good checkpoint", "checkpoint_name", {"width": 160, "tooltip.field": "Path"}
        ),
        create_label_column("Resumable", "resumable", {"width": 106}, mappings=resumable_mappings),
        create_label_column("Owner", "owner", {"width": 96, **WRAPPED_TEXT}),
        create_label_column("Root", "root", WRAPPED_TEXT),
        create_label_column("Path", "checkpoint", HIDDEN),
        create_label_column("Kind", "kind", HIDDEN),
    ]
    return create_table("Incidents", columns, height=11, sort_labels=("run", "trouble"))


def _create_run_table():
    def select_runs(expression, *extra_labels):
        return aggregate_by_run(f"({expression}) {_IF_SELECTED}", *extra_labels)

    severity = (
        "2 * trainer_diverged > 0 or on (root, run) trainer_finding"
        " or on (root, run) trainer_diverged"
    )
    severity_mapping = create_value_mapping(
        {0: "none", 1: "warning", 2: "broken"}, {0: GRAY, 1: "yellow", 2: "red"}
    )
    write_age = aggregate_by_run("clamp_min(time() - trainer_last_update_timestamp_seconds, 0)")
    states = aggregate_by_run("trainer_run_state", "state")
    write_age_with_state = select_runs(f"{states} * on (root, run) group_left {write_age}", "state")
    columns = [
        create_label_column("Run", "run", {"minWidth": 120, **WRAPPED_TEXT}, links=[_RUN_LINK]),
        create_value_column(
            "Findings",
            select_runs(severity),
            96,
            {"align": "left", **COLORED_TEXT},
            mappings=[severity_mapping],
        ),
        create_state_column(),
        create_progress_column(select_runs("trainer_progress_ratio")),
        create_value_column("Step", select_runs("trainer_global_step"), 80, unit="locale"),
        create_value_column("Loss", select_runs("trainer_loss"), 80),
        create_value_column("Eval loss", select_runs("trainer_eval_loss"), 80),
        create_value_column("Reward", select_runs("trainer_reward"), 80),
        create_time_left_column(select_runs("trainer_estimated_finish_timestamp_seconds")),
        create_value_column(
            "Write age",
            add_empty_state_row(write_age_with_state),
            84,
            unit="s",
            decimals=0,
            mappings=[BLANK_NAN],
        ),
        create_label_column("Root", "root", WRAPPED_TEXT),
    ]
    return create_table("Runs", columns, 17, sortBy=[{"displayName": "Findings", "desc": True}])


def _create_daemon_panels():
    scan_age = f"max by (root) (time() - watcher_last_scan_timestamp_seconds{_ROOTS})"
    scan_duration = f"max by (root) (watcher_scan_duration_seconds{_ROOTS})"
    row_rate = f"sum by (root) (rate(watcher_rows_parsed_total{_ROOTS}[5m]))"
    error_count = f"sum by (root) (increase(watcher_read_errors_total{_ROOTS}[5m]))"
    step_line = {"lineInterpolation": "stepAfter"}
    return [
        _create_chart("Up", f"up{_JOB}", "instance", "bool_yes_no", step_line, max=1, decimals=0),
        _create_chart("Time since the last scan", scan_age, "root", "s"),
        _create_chart("Scan time", scan_duration, "root", "s"),
        _create_chart("Rows parsed per second", row_rate, "root", "short", {"axisSoftMax": 1}),
        _create_chart(
            "Read errors in 5 minutes", error_count, "root", "short", {"axisSoftMax": 4}, decimals=0
        ),
        _create_chart("Memory", f"process_resident_memory_bytes{_JOB}", "instance", "bytes"),
    ]


def _create_chart(title, expression, legend_label, unit, style=frozendict(), **field_defaults):
    style = {"showPoints": "never", "fillOpacity": 8, **style}
    panel = create_panel(
        "timeseries", title, 8, 7, unit=unit, min=0, custom=style, **field_defaults
    )
    query = create_query(expression).range().legend_format(f"{{{{{legend_label}}}}}")
    return panel.options(dict(CHART_OPTIONS)).with_target(query)
