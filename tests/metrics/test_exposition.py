"""Content negotiation and caching of a scrape."""

import re

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.files import make_healthy_rows, make_nan_rows, write_checkpoint
from tests.support.scanner import ScanHarness
from watcher.metrics.exposition import MetricsRenderer


def get_run_lines(text):
    return sorted(re.findall(r"(?m)^trainer_(?!disk).*", text))


def test_openmetrics_is_well_formed(root, scanner):
    run_name = 'a"\n\\'
    write_checkpoint(root / run_name, make_nan_rows(20, 5))
    accept = "application/openmetrics-text; version=1.0.0"

    body, content_type = MetricsRenderer().render(scanner.scan(), {("1-json", "sent"): 1}, accept)

    families = {family.name: family for family in text_string_to_metric_families(body.decode())}
    assert content_type.startswith("application/openmetrics-text")
    assert families["trainer_diverged"].samples[0].labels["run"] == run_name


def test_cached_scrape_equals_fresh_scrape(root, scanner):
    for name in "abc":
        write_checkpoint(root / name, make_healthy_rows(3), mtime=scanner.now - 9)
    scanner.scrape_text()

    write_checkpoint(root / "b", make_nan_rows(3, 5), mtime=scanner.now)
    (root / "c").rename(root / "d")

    expected_lines = get_run_lines(ScanHarness(root, now=scanner.now).scrape_text())
    assert get_run_lines(scanner.scrape_text()) == expected_lines
