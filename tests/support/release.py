"""Earlier releases, extracted from git history, for compatibility tests and benchmarks."""

import compileall
import io
import subprocess
import sys
import tarfile

import pytest

from tests.support.daemon import REPOSITORY_ROOT

RELEASE_COMMITS = {"0.1.0": "8f93245", "0.2.0": "db7b53b"}
SHALLOW_CLONE_REASON = "the release's commit is not in this clone"


def extract_release(directory, version="0.2.0"):
    """Extract the source tree of `version` into `directory`, unless it exists, and return it."""
    if not directory.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASE_COMMITS[version]], cwd=REPOSITORY_ROOT, capture_output=True
        )
        if archive.returncode:
            pytest.skip(SHALLOW_CLONE_REASON)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar_file:
            tar_file.extractall(directory, filter="data")
        compileall.compile_dir(directory / "watcher", quiet=1)  # As an installation does.
    return directory


def build_command(tree=REPOSITORY_ROOT, prelude=""):
    """Return the `trainer-watcher` command of the source in `tree`. It runs `prelude` first."""
    script = f"""
import os, sys, tempfile
sys.path.insert(0, {str(tree)!r})
if not hasattr(os, "memfd_create"):  # 0.2.0 calls it, and some builds of Python lack it.
    os.memfd_create = lambda name: os.open(tempfile.gettempdir(), os.O_TMPFILE | os.O_RDWR)
{prelude}
from watcher.cli import main
main()
"""
    return [sys.executable, "-c", script]


def build_current_and_release_commands(directory, prelude=""):
    """Return the current command and that of 0.2.0, which both start in the same way."""
    release_tree = extract_release(directory / "release")
    return build_command(prelude=prelude), build_command(release_tree, prelude)
