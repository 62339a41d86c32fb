"""Constructors for dashboards, variables, queries and panels.

Panels use the SDK's generic builder. Its typed builders write defaults that override Grafana's.
"""

from grafana_foundation_sdk.builders import dashboard, prometheus
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

PROMETHEUS_DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
GRAFANA_VERSION = "13.3.2"  # Grafana migrates the options of a panel that has no `pluginVersion`.
GRAY = "#8e8e8e"
CHART_OPTIONS = frozendict(
    legend={"showLegend": True, "displayMode": "list", "placement": "bottom"},
    tooltip={"mode": "multi", "sort": "desc"},
)


def create_dashboard(uid_suffix, title):
    datasource_variable = dashboard.DatasourceVariable("datasource").label("Data source")
    return (
        dashboard.Dashboard(f"Training: {title}")
        .uid(f"trainer-watcher-{uid_suffix}")
        .tags(["trainer-watcher"])
        .refresh("30s")
        .time("now-6h", "now")
        # Without a current value, Grafana selects the first data source by name.
        .with_variable(datasource_variable.type("prometheus").current(create_option("default")))
    )


def create_dashboard_link(title, uid_suffix):
    """Return a link to another dashboard that keeps the data source, roots and time range."""
    url = f"/d/trainer-watcher-{uid_suffix}?${{datasource:queryparam}}&${{root:queryparam}}"
    link = dashboard.DashboardLink(title).type(models.DashboardLinkType.LINK)
    return link.url(url).icon("dashboard").keep_time(True)


def create_option(value, text=None):
    return models.VariableOption(text=text or value, value=value)


def create_query_variable(name, label, query):
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(PROMETHEUS_DATASOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def create_label_variable(label, selector):
    """Return a variable that selects one value of `label` among the series of `selector`."""
    return create_query_variable(label, label.capitalize(), f"label_values({selector}, {label})")


def select_all_by_default(variable):
    return variable.multi(True).include_all(True).current(create_option("$__all", "All"))


def create_root_variable():
    variable = create_label_variable("root", "watcher_root_reachable")
    return select_all_by_default(variable).all_value(".*")


def create_choice_variable(name, label, choices):
    """Return a variable that selects one of `choices`, and the first by default."""
    variable = dashboard.CustomVariable(name).label(label).values(",".join(choices))
    return variable.current(create_option(choices[0]))


def create_text_variable(name, label, default=""):
    return dashboard.TextBoxVariable(name).label(label).default_value(default)


def create_query(expression, ref_id="A"):
    return prometheus.Dataquery().datasource(PROMETHEUS_DATASOURCE).expr(expression).ref_id(ref_id)


def create_table_query(expression, ref_id="A"):
    return create_query(expression, ref_id).format(PromQueryFormat.TABLE)


def create_transformation(transformation_id, **options):
    return models.DataTransformerConfig(id_val=transformation_id, options=options)


def create_sort_transformation(field_name):
    return create_transformation("sortBy", sort=[{"field": field_name}])


def create_type_conversion(field_name, destination_type):
    conversion = {"targetField": field_name, "destinationType": destination_type}
    return create_transformation("convertFieldType", conversions=[conversion])


def create_override(matcher_id, matcher_options, custom=frozendict(), **properties):
    """Return an override that sets the standard `properties` and the panel's `custom` ones."""
    properties |= {f"custom.{name}": value for name, value in custom.items()}
    return {
        "matcher": {"id": matcher_id, "options": matcher_options},
        "properties": [{"id": name, "value": value} for name, value in properties.items()],
    }


def create_fixed_color(color):
    return {"mode": "fixed", "fixedColor": color}


def create_value_mapping(texts, colors=frozendict()):
    """Return a mapping that displays each value in `texts` or `colors` with its text and color."""
    options = {
        str(value): {"text": texts.get(value, value)}
        | ({"color": colors[value]} if value in colors else {})
        for value in {**texts, **colors}
    }
    return {"type": "value", "options": options}


def create_panel(panel_type, title, width, height, *, overrides=(), **field_defaults):
    """Return a panel that queries Prometheus. `width` is out of 24 grid columns."""
    return (
        dashboard.Panel()
        .type(panel_type)
        .plugin_version(GRAFANA_VERSION)
        .title(title)
        .datasource(PROMETHEUS_DATASOURCE)
        .span(width)
        .height(height)
        .field_config(models.FieldConfigSource(field_defaults, list(overrides)))
    )


def repeat_panel(panel, variable_name, column_count):
    return panel.repeat(variable_name).repeat_direction("h").max_per_row(column_count)


def create_collapsed_row(title, *panels):
    row = dashboard.Row(title)
    for panel in panels:
        row.with_panel(panel)
    return row
