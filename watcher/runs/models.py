"""The immutable snapshots that every output reads. Nothing here accesses storage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from watcher.checkpoints.models import CheckpointInfo, CheckpointRef
from watcher.config import Config
from watcher.detection import DetectionResult, Finding, Hyperparameters
from watcher.errors import ErrorReason, ScanError
from watcher.history.history import History, StateMetadata
from watcher.history.series import StepTimestamps
from watcher.runs.row_times import RowTimes
from watcher.sources.base import AttemptOutcome, JobLocation
from watcher.storage.base import FileVersion


class RunState(StrEnum):
    """The lifecycle state of a run. Members are defined in order of decreasing urgency."""

    FAILED = "failed"
    STALLED = "stalled"
    RUNNING = "running"
    STOPPED = "stopped"
    FINISHED = "finished"
    ABANDONED = "abandoned"


@dataclass(frozen=True)
class RunTiming:
    """The part of a `RunSnapshot` that depends on the current time. Times are Unix times."""

    state: RunState
    last_write_time: float  # The last evidence of progress, which excludes heartbeats.
    stall_timeout: float  # In seconds.
    is_recent: bool  # Whether the run is recent enough to raise incidents.
    steps_per_second: float | None
    finish_time: float | None
    next_check_time: float  # When a field will change even if no file does.
    failure_message: str | None = None  # One line, set only if `state` is FAILED.
    is_alive: bool = False  # Whether the process is known to exist.
    has_training_ended: bool = False  # Whether `train()` has returned. The process may continue.


@dataclass(frozen=True)
class AttemptInfo:
    """The attempt that a run shows. Only a live log provides every field."""

    id: str | None = None  # From the callback's log or an event file. A copy has the same ID.
    resume_step: int | None = None  # The step at which the attempt started.
    has_own_rows: bool = True  # False while every row is inherited from an earlier attempt.
    job_location: JobLocation | None = None


@dataclass(frozen=True)
class EarlierAttempt:
    """An attempt that the run no longer shows, such as a previous fold of a k-fold loop."""

    id: str
    global_step: int
    outcome: AttemptOutcome | None
    findings: tuple[Finding, ...]  # They name no checkpoint.

    @property
    def critical_finding(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.is_critical), None)


@dataclass(frozen=True, eq=False)
class RunSnapshot:
    """The state of one run after an update. Snapshots compare by identity."""

    root: str
    name: str
    path: str
    owner: str
    metadata: StateMetadata
    history: History
    timing: RunTiming
    detection: DetectionResult
    # `detection.findings`, each with the last good checkpoint before its onset.
    findings: tuple[Finding, ...]
    last_good_checkpoint: CheckpointInfo | None
    checkpoint_bytes: int | None
    attempt: AttemptInfo = field(default_factory=AttemptInfo)
    step_timestamps: StepTimestamps = field(default_factory=StepTimestamps)
    row_times: RowTimes = field(default_factory=RowTimes)  # Also of the inherited rows.
    earlier_attempts: tuple[EarlierAttempt, ...] = ()  # Oldest first. Set only under `run`.
    resume_steps: tuple[int, ...] = ()  # The steps from which the job is known to have resumed.
    hyperparameters: Hyperparameters = field(default_factory=dict)
    checkpoints: tuple[CheckpointRef, ...] = ()  # Every checkpoint directory, of any attempt.
    state_file: FileVersion | None = None  # The state file that `history` is based on.
    # The latest ctime of the run's files. A copy can preserve an mtime, but not a ctime.
    last_change_time: float = 0
    directory_inode: int = 0  # Identifies the output directory across renames.
    retained_bytes: int | None = None  # The size of the copies that `--keep-good` retains.
    labels: frozendict[str, str] = frozendict()  # From the configuration file. No value is empty.

    @property
    def critical_finding(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.is_critical), None)


@dataclass(frozen=True)
class ReadResult:
    """The outcome of reading one output directory."""

    runs: tuple[RunSnapshot, ...] = ()
    errors: tuple[ScanError, ...] = ()
    # Incomplete files that may still be open for writing, and are not reported as errors yet.
    partial_writes: tuple[ScanError, ...] = ()
    next_check_time: float = 0  # When to read again even if no file has changed.


@dataclass(frozen=True)
class RootSnapshot:
    """The scan status of one watched path."""

    name: str
    error_message: str | None  # Why the root is unreachable.
    last_reachable_time: float  # The daemon's start time if the root was never reachable.
    is_loaded: bool
    is_hung: bool
    is_inotify_active: bool
    last_scan_time: float | None
    scan_seconds: float | None
    counters: Mapping[tuple[str, str], int]  # By counter name and kind.


@dataclass(frozen=True)
class Snapshot:
    """All roots, runs and errors at the Unix time `timestamp`."""

    timestamp: float
    roots: tuple[RootSnapshot, ...]
    runs: tuple[RunSnapshot, ...]
    errors: tuple[ScanError, ...]
    free_bytes: Mapping[RunSnapshot, int]
    shard_count: int
    config: Config = field(default_factory=Config)
    orphaned_bytes: int | None = None  # The size of the retained copies of deleted runs.
    denied_run_count: int = 0  # Runs that are omitted because the requester cannot read them.

    @property
    def is_ready(self) -> bool:
        """Whether the first scan of every root has completed or timed out."""
        return all(root.is_loaded or root.is_hung for root in self.roots)

    @property
    def hung_paths(self) -> set[tuple[str, str]]:
        """The path and message of each storage call that has neither returned nor failed."""
        hung_reads = {
            (error.path, error.message) for error in self.errors if error.reason is ErrorReason.HUNG
        }
        hung_roots = {(root.name, root.error_message or "") for root in self.roots if root.is_hung}
        return hung_reads | hung_roots
