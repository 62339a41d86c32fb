"""Prometheus, Alertmanager, a webhook and a model hub, each on its own loopback port."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import yaml

from tests.support.daemon import REPOSITORY_ROOT, ChildProcess, http_get, require_executable

PROMETHEUS_CONFIG_PATH = REPOSITORY_ROOT / "deploy/prometheus/prometheus.yml"


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class PrometheusServer(ChildProcess):
    """Scrapes `daemons`, and reads their history with the remote-read settings in deploy/.

    `settings` are added to the top level of the configuration.
    """

    def __init__(self, directory, *daemons, external_labels=frozendict(), **settings):
        addresses = [f"127.0.0.1:{daemon.port}" for daemon in daemons]
        scrape_config = {
            "job_name": "trainer-watcher",
            "static_configs": [{"targets": addresses}],
        }
        intervals = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        (remote_read,) = yaml.safe_load(PROMETHEUS_CONFIG_PATH.read_text())["remote_read"]
        config = {
            "global": intervals | {"external_labels": dict(external_labels)},
            "scrape_configs": [scrape_config],
            "remote_read": [
                remote_read | {"url": remote_read["url"].replace("watcher:10722", address)}
                for address in addresses
            ],
            **settings,
        }
        config_path = directory / "prometheus.yml"
        config_path.write_text(yaml.safe_dump(config))
        self.address = f"127.0.0.1:{get_free_port()}"
        arguments = [
            require_executable("prometheus"),
            f"--config.file={config_path}",
            f"--storage.tsdb.path={directory / 'tsdb'}",
            f"--web.listen-address={self.address}",
            "--rules.alert.resend-delay=1s",
        ]
        super().__init__(directory, arguments)
        self.wait_for_log("Server is ready")

    def call_api(self, route, **parameters):
        status, body, _ = http_get(f"http://{self.address}/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def query_series(self, expression):
        return self.call_api("query", query=expression)["result"]

    def query_values(self, expression):
        return [float(series["value"][1]) for series in self.query_series(expression)]


class AlertmanagerServer(ChildProcess):
    def __init__(self, directory, config):
        config_path = directory / "alertmanager.yml"
        config_path.write_text(yaml.safe_dump(config))
        self.address = f"127.0.0.1:{get_free_port()}"
        arguments = [
            require_executable("prometheus-alertmanager"),
            f"--config.file={config_path}",
            f"--storage.path={directory / 'alerts'}",
            f"--web.listen-address={self.address}",
            "--cluster.listen-address=",
        ]
        super().__init__(directory, arguments)
        self.wait_for_log("Listening")


class WebhookServer(ThreadingHTTPServer):
    """Records accepted JSON bodies. Responds with `response_status` once `can_respond` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.bodies = []
        self.request_count = 0
        self.response_status = 200
        self.can_respond = threading.Event()
        self.can_respond.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def titles(self):
        return [body["title"] for body in self.bodies]

    def __exit__(self, *_):
        self.can_respond.set()
        self.shutdown()
        self.server_close()


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self._read_body())
        self.server.request_count += 1
        self.server.can_respond.wait()
        if (status := self.server.response_status) == 200:
            self.server.bodies.append(body)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass

    def _read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))


class HubServer(WebhookServer):
    """The part of the Hugging Face Hub API that a push uses. Records `uploaded_paths`."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _HubHandler
        self.url = f"http://{self.address}"
        self.uploaded_paths = set()


class _HubHandler(_WebhookHandler):
    def do_GET(self):
        self._send_json({"id": "team/model"})

    def do_POST(self):
        body = self._read_body()
        url = f"{self.server.url}/team/model"
        response = {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/preupload/" in self.path:
            upload_options = {"uploadMode": "regular", "shouldIgnore": False}
            response["files"] = [file | upload_options for file in json.loads(body)["files"]]
        elif "/commit/" in self.path:
            entries = map(json.loads, body.splitlines())
            self.server.uploaded_paths |= {
                entry["value"]["path"] for entry in entries if entry["key"] == "file"
            }
        self._send_json(response)

    def _send_json(self, response):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())
