"""Copy the callback for a job whose interpreter cannot install this package."""

from pathlib import Path

from watcher import __version__
from watcher.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Without `__init__.py` the copy is a namespace package, which never shadows an installed
# `watcher`. The `trainer-watcher` command therefore still works with the copy on PYTHONPATH.
_SOURCE_PATTERNS = ("callback.py", "agent/*.py")
_HEADER_PREFIX = b"# Written by `trainer-watcher copy-callback`"


def copy_callback_files(directory: Path) -> list[Path]:
    """Copy the callback and the `agent` package to `directory/watcher`, and return their paths.

    Replaces an earlier copy. Raises `UserError`, before writing anything, if that would overwrite
    another file or if a `watcher.py` module would shadow the copy.
    """
    if (module_path := directory / "watcher.py").exists():
        raise UserError(f"{module_path} would shadow the copied package; choose another directory")
    sources = [path for glob in _SOURCE_PATTERNS for path in sorted(_PACKAGE_DIRECTORY.glob(glob))]
    destinations = [
        directory / "watcher" / path.relative_to(_PACKAGE_DIRECTORY) for path in sources
    ]
    for destination in destinations:
        if destination.exists() and not destination.read_bytes().startswith(_HEADER_PREFIX):
            raise UserError(
                f"{destination} exists and was not written by copy-callback; "
                "choose another directory"
            )
    header = _HEADER_PREFIX + f" {__version__}. Run it again to upgrade.\n".encode()
    for source, destination in zip(sources, destinations, strict=True):
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(header + source.read_bytes())
    return destinations
