"""Run a dashboard's queries on Prometheus, with Grafana's variables and repeated panels."""

import json
import re
import time
from string import ascii_uppercase

from deploy.generate import DEPLOY_DIRECTORY, iter_panels

DASHBOARDS = {
    path.stem: json.loads(path.read_text()) for path in DEPLOY_DIRECTORY.glob("grafana/*/*.json")
}
_QUERY_STEP_SECONDS = 0.5


def get_panels(dashboard):
    return [panel for panel in iter_panels(dashboard) if panel["type"] != "row"]


def _escape_regex(text):
    return re.sub(r"[\\$^*{}\[\]+?.()|]", r"\\\g<0>", text)


def _format_labels(labels):
    pairs = (f'{name}="{value}"' for name, value in labels.items() if name != "__name__")
    return f"{{{','.join(pairs)}}}"


class DashboardClient:
    """The dashboard `name` from `start_time` until now, with the variable values `selections`."""

    def __init__(self, prometheus, name, start_time, **selections):
        self._prometheus, self._start_time = prometheus, start_time
        self.panels = get_panels(DASHBOARDS[name])
        self.options = {}  # By query variable.
        self._values = {"__range": f"{int(time.time() - start_time) + 1}s"}
        for variable in DASHBOARDS[name]["templating"]["list"]:
            if variable["type"] == "query":
                self.options[variable["name"]] = self._query_options(variable)
            default = variable.get("allValue") or variable.get("current", {}).get("value", "")
            self._values[variable["name"]] = selections.get(variable["name"], default)

    def query_panel(self, title, ref_id="A", **repeat_values):
        """Return the series of one query. A panel without a title is named by its type."""
        panel = self._get_panel(title)
        (target,) = (target for target in panel["targets"] if target["refId"] == ref_id)
        expression = self._interpolate(target["expr"], repeat_values)
        if target["instant"]:
            return self._prometheus.query_series(expression)
        time_range = {"start": self._start_time, "end": time.time(), "step": _QUERY_STEP_SECONDS}
        return self._prometheus.call_api("query_range", query=expression, **time_range)["result"]

    def query_column(self, title, column_title):
        """Return the series behind a table's value column."""
        titles = self._get_panel(title)["transformations"][-1]["options"]["renameByName"]
        (ref_id,) = (id for id in ascii_uppercase if titles.get(f"Value #{id}") == column_title)
        return self.query_panel(title, ref_id)

    def query_stat(self, title):
        """Return the text that a stat panel displays."""
        defaults = self._get_panel(title)["fieldConfig"]["defaults"]
        if not (all_series := self.query_panel(title)):
            return defaults["noValue"]
        ((_, value),) = (series["value"] for series in all_series)
        texts = defaults["mappings"][0]["options"] if "mappings" in defaults else {}
        return texts[value]["text"] if value in texts else value

    def _get_panel(self, title):
        (panel,) = (panel for panel in self.panels if title == (panel["title"] or panel["type"]))
        return panel

    def _query_options(self, variable):
        query = self._interpolate(variable["query"], {})
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", query):
            return self._prometheus.call_api(f"label/{match[2]}/values", **{"match[]": match[1]})
        if match := re.fullmatch(r"query_result\((.*)\)", query):
            query = match[1]
        texts = [
            _format_labels(series["metric"]) for series in self._prometheus.query_series(query)
        ]
        # JavaScript and Python spell named groups differently. The value is the last group.
        pattern = re.fullmatch("/(.*)/g?", variable["regex"])[1].replace("(?<", "(?P<")
        matches = (match for text in texts for match in re.finditer(pattern, text))
        return sorted({match.groups()[-1] for match in matches})

    def _interpolate(self, expression, repeat_values):
        values = self._values | repeat_values

        def format_variable(match):
            value, value_format = values[match["braced"] or match["bare"]], match["format"]
            if isinstance(value, str):
                return json.dumps(value) if value_format == "doublequote" else value
            if value_format == "csv":
                return ",".join(value)
            return json.dumps("|".join(map(_escape_regex, value)), ensure_ascii=False)[1:-1]

        pattern = r"\$(?:\{(?P<braced>\w+)(?::(?P<format>\w+))?\}|(?P<bare>[a-z_]+))"
        return re.sub(pattern, format_variable, expression)
