"""The dashboard that compares the selected runs."""

from grafana_foundation_sdk.builders import dashboard

from deploy.grafana.source.builders import (
    create_choice_variable,
    create_collapsed_row,
    create_dashboard,
    create_dashboard_link,
    create_fixed_color,
    create_label_variable,
    create_override,
    create_panel,
    create_root_variable,
    create_sort_transformation,
    create_table_query,
    create_text_variable,
    create_transformation,
    create_type_conversion,
    create_value_mapping,
)
from deploy.grafana.source.history import (
    create_history_key_variables,
    create_history_panel,
    create_history_status_panel,
)
from deploy.grafana.source.promql import (
    add_empty_state_row,
    add_series_name,
    select_run_metric,
    set_labels,
)
from deploy.grafana.source.scraped import (
    create_scraped_key_variable,
    create_scraped_panel,
    create_system_panel,
    create_system_variable,
)
from deploy.grafana.source.tables import (
    COLORED_TEXT,
    CRITICAL_FINDING_TITLES,
    FINDING_TITLES,
    HIDDEN,
    NO_FILTER_BUTTONS,
    WARNING_FINDING_TITLES,
    WRAPPED_TEXT,
    create_label_column,
    create_progress_column,
    create_state_column,
    create_step_column,
    create_table,
    create_time_left_column,
    create_value_column,
)
from deploy.grafana.source.trends import create_scale_variable


def create_run_dashboard():
    smoothing_variable = create_choice_variable(
        "smoothing", "Smoothing", ["0", "0.6", "0.9", "0.99"]
    )
    variables = [
        create_root_variable(),
        create_label_variable("run", 'trainer_run_info{root=~"$root"}').label("Runs").multi(True),
        smoothing_variable.description("EMA weight. Skips eval keys, learning_rate and epoch."),
        create_scale_variable(),
        create_text_variable("min_step", "From step"),
        create_text_variable("max_step", "To step"),
        *create_history_key_variables(),
        create_system_variable(),
        create_scraped_key_variable(),
    ]
    builder = create_dashboard("run", "runs").link(create_dashboard_link("Overview", "fleet"))
    for variable in variables:
        builder.with_variable(variable)
    return (
        builder.with_panel(_create_summary_table())
        .with_panel(create_history_status_panel())
        .with_panel(create_history_panel("key", height=10))
        .with_row(create_collapsed_row("Other keys", create_history_panel("other_key", height=8)))
        .with_row(create_collapsed_row("Scraped values (no remote read)", create_scraped_panel()))
        .with_row(dashboard.Row("Throughput and GPUs"))
        .with_panel(create_system_panel())
        .with_row(dashboard.Row("Hyperparameters"))
        .with_panel(_create_hyperparameter_table())
    )


def _create_summary_table():
    step_with_state = (
        f"{select_run_metric('trainer_run_state', 'state')}"
        f" * on (root, run) group_left {select_run_metric('trainer_global_step')}"
    )
    colors = dict.fromkeys(CRITICAL_FINDING_TITLES, "red")
    colors |= dict.fromkeys(WARNING_FINDING_TITLES, "yellow")
    finding_mappings = [create_value_mapping(FINDING_TITLES, colors)]
    job_info = select_run_metric("trainer_job_info", "hostname", "slurm_job_id")
    columns = [
        create_label_column("Run", "run", {"minWidth": 120, **WRAPPED_TEXT}),
        create_state_column(),
        create_progress_column(select_run_metric("trainer_progress_ratio")),
        create_step_column("Step", add_empty_state_row(step_with_state)),
        create_time_left_column(select_run_metric("trainer_estimated_finish_timestamp_seconds")),
        create_label_column(
            "Finding", "kind", WRAPPED_TEXT | COLORED_TEXT, mappings=finding_mappings
        ),
        create_step_column("Onset", select_run_metric("trainer_finding_onset_step", "kind")),
        create_step_column(
            "Resume from", select_run_metric("trainer_last_good_checkpoint_step"), width=108
        ),
        create_label_column("Host", "hostname", WRAPPED_TEXT),
        create_label_column("Slurm job", "slurm_job_id", {"width": 88}),
        create_label_column("Root", "root", HIDDEN),
        create_value_column("Job info", job_info, 0, HIDDEN),
    ]
    return create_table("", columns, height=6, first_query="Onset")


def _create_hyperparameter_table():
    values = select_run_metric("trainer_hyperparameter", "name")
    differing_names = (
        f"max by (name) ({values}) != min by (name) ({values})"
        f" or count by (name) ({values}) < scalar(count(count by (root, run) ({values})))"
    )
    ranked_values = (
        f"{set_labels(f'{values} and on (name) ({differing_names})', rank=0)}"
        f" or on (root, run, name) {set_labels(values, rank=1)}"
    )
    expression = (
        f"{add_series_name(ranked_values, select_run_metric('trainer_run_info'))} or on () "
        f"{set_labels('vector(NaN)', name='No hyperparameters', series_name=' ')}"
    )
    transformations = [
        *map(create_sort_transformation, ["series_name", "name", "rank"]),
        # As text, a value keeps all its digits.
        create_type_conversion("Value", "string"),
        create_transformation(
            "groupingToMatrix",
            rowField="name",
            columnField="series_name",
            valueField="Value",
            emptyValue="empty",
        ),
        create_transformation("organize", renameByName={r"name\series_name": "Name"}),
    ]
    panel = create_panel(
        "table",
        "Differing values first",
        24,
        12,
        overrides=[create_override("byName", "Name", {"width": 260}), NO_FILTER_BUTTONS],
        color=create_fixed_color("text"),
        unit="string",
        mappings=[*_create_exponent_mappings(), create_value_mapping({"NaN": " "})],
        custom={"minWidth": 110, "wrapHeaderText": True, "align": "left"},
    )
    panel.options({"cellHeight": "sm"}).transformations(transformations)
    return panel.with_target(create_table_query(expression).instant())


def _create_exponent_mappings():
    """Return mappings that display 0.00015 as 1.5e-4. JavaScript does so only below 1e-6."""
    return [
        {
            "type": "regex",
            "options": {
                "pattern": rf"/^0\.0{{{exponent - 1}}}{digits}$/",
                "result": {"text": f"{mantissa}e-{exponent}"},
            },
        }
        for exponent in range(3, 7)
        for digits, mantissa in [("([1-9])", "$1"), (r"([1-9])(\d+)", "$1.$2")]
    ]
