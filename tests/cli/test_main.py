"""The startup of the command-line interface."""

import sys

from tests.support.daemon import run_checked
from tests.support.files import make_healthy_rows, write_checkpoint

THREAD_COUNT_SCRIPT = """
import atexit, os, sys
from watcher.cli import main
atexit.register(lambda: print(sys.modules["polars"].thread_pool_size()))
atexit.register(lambda: print(os.environ["POLARS_MAX_THREADS"]))
main()
"""
HELP_IMPORTS_SCRIPT = """
import sys
from watcher.cli import main
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
print(*sys.modules)
"""


def test_polars_thread_pool_is_limited(root, tmp_path):
    write_checkpoint(root, make_healthy_rows(2))
    arguments = ["export", root, "--output", tmp_path / "rows.csv"]
    output = run_checked(sys.executable, "-c", THREAD_COUNT_SCRIPT, *arguments, env={})
    variable_value, thread_count = output.split()
    assert variable_value == "2"
    assert thread_count == "2"


def test_help_imports_no_large_dependency():
    output = run_checked(sys.executable, "-c", HELP_IMPORTS_SCRIPT)
    module_names = set(output.splitlines()[-1].split())
    assert "click" in module_names
    assert not module_names & {"aiohttp", "apprise", "numpy", "polars", "rich", "watcher.config"}
