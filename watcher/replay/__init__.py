"""Replay of recorded runs as live ones, for alert tests and the demo."""
