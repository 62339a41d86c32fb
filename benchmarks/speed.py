"""Time trainer-watcher side by side with its last release and with other tools.

The inputs take about 3 GB in a temporary directory. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, commands, daemon, diff, export, job, live_logs, remote_read, web
from benchmarks.harness import BenchmarkContext
from benchmarks.tables import print_table

BENCHMARKS_BY_NAME = {
    benchmark.__name__.removeprefix("benchmark_"): benchmark
    for module in (diff, export, commands, daemon, live_logs, web, remote_read, job, checkpoints)
    for benchmark in module.BENCHMARKS
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        choices=BENCHMARKS_BY_NAME,
        metavar="NAME",
        help="the benchmarks to run, by default all of: %(choices)s",
    )
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        help="multiplies input sizes and round counts; use 0.01 for a smoke test",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    comparisons = []

    def iter_table_rows(context):
        for name in arguments.names or BENCHMARKS_BY_NAME:
            for comparison in BENCHMARKS_BY_NAME[name](context):
                comparisons.append(comparison)
                yield comparison.format_cells()

    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(Path(directory), arguments.scale)
        print_table(["Benchmark", "trainer-watcher", "Baseline", "Ratio"], iter_table_rows(context))
    # The targets apply only to inputs of full size.
    return arguments.scale >= 1 and any(comparison.misses_target for comparison in comparisons)


if __name__ == "__main__":
    sys.exit(main())
