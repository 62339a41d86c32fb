"""The HTTP server: metrics, health checks, the JSON API and the web UI."""
