"""Every logged row of the selected runs, from the history API through the Infinity plugin."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.runtime import UnknownDataquery
from grafana_foundation_sdk.models.common import DataSourceRef

from deploy.grafana.source.builders import (
    create_choice_variable,
    create_dashboard,
    create_label_variable,
    create_option,
    create_text_variable,
)
from deploy.grafana.source.trends import create_pivoted_trend_panel, create_scale_variable

INFINITY_PLUGIN_ID = "yesoreyeram-infinity-datasource"
INFINITY_DATASOURCE = DataSourceRef(type_val=INFINITY_PLUGIN_ID, uid="${infinity}")

_DEFAULT_KEYS = ["loss", "eval_loss", "learning_rate", "grad_norm"]
_COLUMN_TYPES = {"run": "string", "step": "number", "value": "number"}


class HistoryQuery(Builder):
    """A query for one key of the selected runs. The SDK has no builder for Infinity."""

    def build(self):
        url = (
            "${watcher:raw}/api/history?root=${root:percentencode}&${run:customqueryparam:run}"
            "&key=${key:percentencode}&max_points=2000"
        )
        return UnknownDataquery(
            {
                "refId": "A",
                "datasource": INFINITY_DATASOURCE,
                "type": "json",
                "source": "url",
                "format": "table",
                "url": url,
                "url_options": {"method": "GET"},
                "columns": [
                    {"selector": name, "text": name, "type": column_type}
                    for name, column_type in _COLUMN_TYPES.items()
                ],
            }
        )


def create_curves_dashboard():
    datasource_variable = dashboard.DatasourceVariable("infinity").label("Infinity")
    run_variable = create_label_variable("run", 'trainer_run_info{root="$root"}').label("Runs")
    key_variable = create_choice_variable(
        "key", "Keys", [*_DEFAULT_KEYS, "reward", "kl", "entropy"]
    )
    key_variable.multi(True).allow_custom_value(True).current(create_option(_DEFAULT_KEYS))
    style = {"lineWidth": 2, "showPoints": "auto"}
    panel = create_pivoted_trend_panel("key", "step", "run", "value", style)
    return (
        create_dashboard("curves", "full curves")
        .with_variable(datasource_variable.type(INFINITY_PLUGIN_ID))
        .with_variable(create_text_variable("watcher", "Watcher URL", "http://watcher:10722"))
        .with_variable(create_label_variable("root", "trainer_run_info"))
        .with_variable(run_variable.multi(True))
        .with_variable(key_variable.description("Type a name to add any other logged key."))
        .with_variable(create_scale_variable())
        .with_panel(panel.datasource(INFINITY_DATASOURCE).with_target(HistoryQuery()))
    )
