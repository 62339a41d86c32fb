"""Parsers for the files that jobs write. `base.py` has the `Source` protocol."""
