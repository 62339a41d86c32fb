"""Read one live log through its source, without the rest of the pipeline."""

from watcher.history import History
from watcher.sources.registry import create_log_source
from watcher.storage.base import get_file_version
from watcher.storage.local import LocalStorage


class LogReader:
    """Reads the log at `path` incrementally. Its attributes describe the last read."""

    def __init__(self, path):
        self._path = path
        self._storage = LocalStorage()
        self._source = create_log_source(self._storage, path.name)

    def read(self):
        """Read the current version of the file, and return this reader."""
        file = get_file_version(self._storage, str(self._path), now=0)
        segments, self.parsed_row_count, self.error = self._source.read(file)
        self.segment = segments[-1] if segments else None  # The latest attempt.
        self.history = self.segment.history if segments else History()
        self.loss_steps = self.history.get_series("loss").steps.tolist()
        return self

    def read_checked(self):
        """Like `read`, but raise any read error."""
        if self.read().error:
            raise self.error
        return self
