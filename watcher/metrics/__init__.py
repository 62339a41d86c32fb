"""Prometheus metrics. Each is declared once, and a test checks docs/metrics.md against it."""
