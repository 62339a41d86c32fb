"""The read that follows the scan of one directory group."""

from collections.abc import Mapping
from dataclasses import dataclass

from watcher.discovery.directory import ScanResult
from watcher.errors import ErrorReason, ScanError
from watcher.incidents.transitions import log_transitions
from watcher.runs.models import ReadResult
from watcher.runs.tracker import OutputDirectoryTracker

HUNG_READ_MESSAGE = "a read has not returned"


@dataclass(eq=False, slots=True)
class ReadTask:
    """Passes the latest scan result of one directory group to its tracker.

    A scan can replace `scan_result` during a read. It then submits the task again.
    """

    root_name: str
    tracker: OutputDirectoryTracker
    scan_result: ScanResult
    scan_time: float
    free_bytes_by_device: Mapping[int, int | None]  # The root's, which every scan updates.
    has_result: bool = False

    @property
    def device(self) -> int:
        return self.scan_result.directories[0].device

    @property
    def free_bytes(self) -> int | None:
        return self.free_bytes_by_device.get(self.device)

    def run(self) -> None:
        """Read the changed files, and log the transitions."""
        # The tracker gets the time of the scan, not the current time. It cannot see writes since
        # the scan, so it would otherwise overestimate how long the run has been idle.
        scan_time, scan_result = self.scan_time, self.scan_result
        previous_result = self.tracker.result
        self.tracker.read(scan_result, self.free_bytes, scan_time)
        log_transitions(previous_result, self.tracker.result)
        self.has_result = True

    def restore_result(self, result: ReadResult) -> None:
        """Store the `result` of running this task in a child process."""
        self.tracker.restore_result(self.scan_result, result, self.free_bytes)
        self.has_result = True

    def create_hung_error(self, since: float) -> ScanError:
        """Return the error for a read that started at Unix time `since` and has not returned."""
        head = self.scan_result.directories[0]
        return ScanError(
            self.root_name, head.run_name, head.path, ErrorReason.HUNG, HUNG_READ_MESSAGE, since
        )
