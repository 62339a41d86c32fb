"""Check the dashboards' JSON, and the URL of the Infinity dashboard. No Grafana runs."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest

from deploy.generate import DEPLOY_DIRECTORY, render_files
from deploy.grafana.source.tables import FINDING_TITLES
from tests.support.daemon import http_get, require_executable, run_checked
from tests.support.files import make_healthy_rows, write_checkpoint, write_file
from tests.support.grafana import DASHBOARDS, get_panels
from watcher.detection.models import FindingKind

PANEL_SCHEMAS = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries", "trend": "Trend"}


def test_generated_files_are_current():
    for path, text in render_files().items():
        assert path.read_text() == text, "run `make generate`"


def test_panel_versions_match_grafana_image():
    compose_text = (DEPLOY_DIRECTORY / "compose.yml").read_text()
    image_tag = re.search(r"grafana/grafana:(.*)", compose_text)[1]
    panels = [*get_panels(dashboard) for dashboard in DASHBOARDS.values()]
    assert {panel.get("pluginVersion") for panel in panels} == {image_tag}


def test_released_uids_are_kept():
    uids = {dashboard["uid"] for dashboard in DASHBOARDS.values()}
    assert uids == {f"trainer-watcher-{name}" for name in ("fleet", "run", "curves")}


def test_every_finding_kind_has_title():
    assert FINDING_TITLES.keys() == set(FindingKind)


def test_curves_url_returns_each_run(root, serve):
    rows_by_run = {'a "b" & c': make_healthy_rows(3), "d": make_healthy_rows(2, seed=1)}
    for run, rows in rows_by_run.items():
        write_checkpoint(root / run, rows)
    (panel,) = DASHBOARDS["curves"]["panels"]
    url = (
        panel["targets"][0]["url"]
        .replace("${watcher:raw}", serve(root).url)
        .replace("${root:percentencode}", quote(str(root), safe=""))
        .replace("${run:customqueryparam:run}", urlencode({"run": list(rows_by_run)}, doseq=True))
        .replace("${key:percentencode}", "loss")
    )

    _, body, _ = http_get(url)

    assert json.loads(body) == [
        {"run": run, "key": "loss", "step": row["step"], "value": row["loss"]}
        for run, rows in rows_by_run.items()
        for row in rows
    ]


@pytest.mark.integration
def test_dashboards_match_grafana_schema(tmp_path):
    require_executable("node")
    if not (npm_prefix := os.environ.get("GRAFANA_SCHEMA")):
        pytest.skip("set GRAFANA_SCHEMA to an npm prefix with @grafana/schema and typescript")
    node_modules = Path(npm_prefix, "node_modules")
    (tmp_path / "node_modules").symlink_to(node_modules)
    lines = [
        'import type { Dashboard } from "@grafana/schema";',
        # JSON represents an enum member as its string, and may omit a field that has a default.
        "type Json<T> = T extends string ? `${T}` : T extends object"
        " ? { [K in keyof T]?: Json<T[K]> } : T;",
    ]
    for panel_type, type_name in PANEL_SCHEMAS.items():
        package = f"@grafana/schema/dist/esm/raw/composable/{panel_type}/panelcfg/x"
        module = f"{package}/{type_name}PanelCfg_types.gen"
        lines.append(f'import type {{ Options as {type_name} }} from "{module}";')
    for name, dashboard in DASHBOARDS.items():
        lines.append(f"const {name}: Json<Dashboard> = {json.dumps(dashboard, indent=1)};")
        lines += [
            f"const {name}{panel['id']}: Json<{PANEL_SCHEMAS[panel['type']]}> = "
            f"{json.dumps(panel.get('options', {}))};"
            for panel in get_panels(dashboard)
        ]
    write_file(tmp_path / "dashboards.ts", "\n".join(lines))

    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    assert run_checked(node_modules / ".bin/tsc", *flags, "dashboards.ts", cwd=tmp_path) == ""
