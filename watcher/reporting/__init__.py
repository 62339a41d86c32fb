"""The output of `check` and `export`: text reports, JSON and history tables."""
