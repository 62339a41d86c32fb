"""Environment variables that apply to this process, but not to the programs that it starts."""

import os

_original_values: dict[str, str | None] = {}


def limit_thread_pools() -> None:
    """Prevent Polars and OpenBLAS from each starting a thread for every core of a training node."""
    overrides = {
        "POLARS_MAX_THREADS": os.environ.get("POLARS_MAX_THREADS", "2"),
        "OPENBLAS_NUM_THREADS": "1",
    }
    for name, value in overrides.items():
        _original_values.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def get_child_environment() -> dict[str, str]:
    """Return `os.environ` without the changes that `limit_thread_pools` made."""
    variables = {**os.environ, **_original_values}
    return {name: value for name, value in variables.items() if value is not None}
