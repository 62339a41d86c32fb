"""Detect a `tar` that is reading a run.

Creating or deleting a hard link changes the file's ctime. GNU tar then exits with status 1 and
"file changed as we read it", which fails a job that archives its own checkpoints.
"""

import os
from contextlib import suppress

lazy import psutil

_ARCHIVER_NAMES = ("tar", "gtar", "gnutar")


def is_being_archived(directory: str) -> bool:
    """Return whether a `tar` on this host has `directory`, or anything below it, open."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.name() in _ARCHIVER_NAMES and _has_open_path(process.pid, directory):
                return True
    return False


def _has_open_path(pid: int, directory: str) -> bool:
    # `Process.open_files` omits directories, which are all that is open between two files.
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if f"{os.readlink(f'/proc/{pid}/fd/{descriptor}')}/".startswith(f"{directory}/"):
                return True
    return False
