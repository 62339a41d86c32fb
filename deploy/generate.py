"""Write the generated files in deploy/. Usage: python -m deploy.generate"""

import json
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import VariableHide

from deploy.grafana.source.curves import create_curves_dashboard
from deploy.grafana.source.overview import create_overview_dashboard
from deploy.grafana.source.run import create_run_dashboard

DEPLOY_DIRECTORY = Path(__file__).parent


def render_files():
    """Return the text of each generated file, by path."""
    grafana_directory = DEPLOY_DIRECTORY / "grafana"
    return {
        grafana_directory / "dashboards/fleet.json": render_dashboard(create_overview_dashboard()),
        grafana_directory / "dashboards/run.json": render_dashboard(create_run_dashboard()),
        grafana_directory / "optional/curves.json": render_dashboard(create_curves_dashboard()),
        DEPLOY_DIRECTORY / "kubernetes/prometheusrule.yaml": render_prometheus_rule(),
    }


def render_dashboard(builder):
    dashboard = json.loads(JSONEncoder().encode(builder.build()))
    for panel_id, panel in enumerate(iter_panels(dashboard), start=1):
        panel["id"] = panel_id
    for link in dashboard.get("links", []):
        del link["placement"]  # The SDK's default hides the link in a menu.
    for variable in dashboard["templating"]["list"]:
        # The SDK writes these for every variable, but they apply only to interval variables.
        for key in ("auto", "auto_count", "auto_min"):
            variable.pop(key, None)
        # A hidden variable always selects all its values, so a link must not pin them.
        variable["skipUrlSync"] = variable.get("hide") == VariableHide.HIDE_VARIABLE
    return json.dumps(dashboard, indent=2, sort_keys=True) + "\n"


def iter_panels(container):
    """Yield the panels and rows of a dashboard's JSON, including the panels of collapsed rows."""
    for panel in container.get("panels", []):
        yield panel
        yield from iter_panels(panel)


def render_prometheus_rule():
    resource = {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "trainer-watcher"},
        "spec": yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text()),
    }
    header = "# Generated from ../prometheus/rules.yml by `make generate`.\n"
    return header + yaml.safe_dump(resource, sort_keys=False, width=100)


if __name__ == "__main__":
    for path, text in render_files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
