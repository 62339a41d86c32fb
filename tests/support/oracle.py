"""A reference implementation of row parsing that shares no code with the product.

A cell is a tuple of row index, step, key and `repr(value)`, which makes NaN values comparable.
"""

import math


def compute_expected_cells(log_history):
    """Return the sorted cells that a `History` of `log_history` must contain."""
    cells, step = [], 0
    for row_index, row in enumerate(row for row in log_history if isinstance(row, dict)):
        numbers = dict(_flatten_numbers(row, prefix=""))
        if abs(logged_step := numbers.pop("step", math.nan)) <= 2**53:
            step = int(logged_step)
        cells += [(row_index, step, key, repr(value)) for key, value in numbers.items()]
    return sorted(cells)


def get_history_cells(history):
    """Return the sorted cells that `history` contains."""
    cells = []
    for key in history.keys:
        series = history.get_series(key)
        points = zip(series.row_indices, series.steps, series.values, strict=True)
        cells += [(int(index), int(step), key, repr(float(value))) for index, step, value in points]
    return sorted(cells)


def _flatten_numbers(container, prefix):
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            yield from _flatten_numbers(value, f"{prefix}{key}/")
        elif value is not None and not isinstance(value, bool):
            try:
                yield f"{prefix}{key}", float(str(value))
            except ValueError:
                continue
