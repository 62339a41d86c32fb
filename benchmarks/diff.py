"""The CPU time of one diff of two histories."""

from functools import partial

from benchmarks.harness import Comparison

TARGET_RATIO = 20  # For aligned histories of 100,000 rows.

IMPORTS = """
from watcher.history import History
from watcher.history.diff import diff_histories
build_history = History().with_rows
"""
RELEASE_IMPORTS = """
from watcher.history import History
from watcher.history.comparison import compare as diff_histories
build_history = History().extended
"""
# In the unaligned case one side lacks every tenth row, which requires the join.
TIMING_SCRIPT = """
import random, statistics, sys, time

row_count, alignment = int(sys.argv[1]), sys.argv[2]
rng = random.Random(0)
rows = [
    {"step": step, "loss": rng.random(), "grad_norm": rng.random(), "learning_rate": 1 / step}
    for step in range(1, row_count + 1)
]
changed_rows = [row for row in rows if alignment == "aligned" or row["step"] % 10 != 5]
changed_rows[-2] = changed_rows[-2] | {"loss": 2.0}
left, right = build_history(rows), build_history(changed_rows)
result = diff_histories(left, right)  # Also loads polars.
assert tuple(result) == (changed_rows[-3]["step"], changed_rows[-2]["step"]), result
durations = []
for _ in range(15):
    start_time = time.process_time()
    diff_histories(left, right)
    durations.append(time.process_time() - start_time)
print(statistics.median(durations))
"""


def measure_diff(tree, row_count, alignment):
    return tree.run_script(
        TIMING_SCRIPT, row_count, alignment, imports=IMPORTS, release_imports=RELEASE_IMPORTS
    )


def benchmark_diff(context):
    large_row_count = context.scale_count(100_000, minimum=10)
    for alignment in ("aligned", "unaligned"):
        for row_count in (8, 2000, large_row_count):
            measure = partial(measure_diff, row_count=row_count, alignment=alignment)
            has_target = alignment == "aligned" and row_count == large_row_count
            yield Comparison(
                f"Diff of {row_count:,} rows, {alignment} steps: CPU",
                *context.measure_versions(measure),
                target_ratio=TARGET_RATIO if has_target else None,
            )


BENCHMARKS = [benchmark_diff]
