"""Validate a run's checkpoints, select the last good one, and retain it with hard links."""
