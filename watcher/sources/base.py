"""The `Source` protocol: a source reads a file into segments, one for each attempt in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple, Protocol

from watcher.errors import ReadError
from watcher.history import History, StateMetadata
from watcher.history.series import StepTimestamps
from watcher.storage.base import FileVersion


class SourcePrecedence(IntEnum):
    """How exact a source's rows are. Where sources overlap, the lowest value takes precedence."""

    STATE_FILE = 0
    EXACT = 1
    EIGHT_DECIMALS = 2
    FLOAT32 = 3
    KEY_SUBSET = 4


class JobLocation(NamedTuple):
    """The host and process in which an attempt runs."""

    host: str | None = None
    pid: int | None = None
    slurm_job: str | None = None
    pod: str | None = None  # The name of the Kubernetes pod.


class ProcessIdentity(NamedTuple):
    """What distinguishes a process from others with its PID."""

    boot_id: str
    pid_namespace: int  # The inode of /proc/PID/ns/pid.
    start_ticks: int  # Its start time, in clock ticks since boot.


class AttemptOutcome(StrEnum):
    """How an attempt ended. The values are stored in the callback's log."""

    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class JobMetadata:
    """What a job reports besides its rows. Most sources provide few of the fields, or none."""

    attempt_id: str | None = None
    job: JobLocation | None = None
    hyperparameters: Mapping[str, float | int | bool | str] = field(default_factory=dict)
    heartbeat_interval: float | None = None  # The maximum number of seconds between two lines.
    idle_seconds: float = 0  # How long the job had been idle when it wrote its last line.
    is_in_silent_work: bool = False  # It was then in an operation without callbacks, like a save.
    longest_silent_seconds: float | None = None  # The longest completed operation of that kind.
    has_training_ended: bool = False  # `train()` returned. `outcome` is then that of the process.
    original_inode: int | None = None  # Of the log when `train()` returned. A copy has another.
    process: ProcessIdentity | None = None
    initial_loss: float | None = None  # Before the first update. A resumed attempt inherits it.
    initial_loss_sample_count: int | None = None
    outcome: AttemptOutcome | None = None
    is_outcome_provisional: bool = False  # The process is exiting, and its status is not yet known.
    failure_message: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment:
    """The data that one file contains about one attempt."""

    file: FileVersion
    metadata: StateMetadata
    history: History  # Includes the rows that the attempt inherited, if the file has them.
    write_time: float  # The attempt's last write to the file, by the file server's clock.
    precedence: SourcePrecedence = SourcePrecedence.STATE_FILE

    # Only live logs set the remaining fields.
    # The same object in later reads, for as long as rows are only appended to `history`.
    identity: object = field(default_factory=object)
    resume_step: int | None = None  # None if the attempt has not trained, as in an evaluation job.
    inherited_row_count: int = 0
    logging_interval: int = 0  # The number of steps between the last two training rows.
    start_time: float = 0  # Unix times, which order the attempts of all files.
    end_time: float = 0
    job_write_time: float | None = None  # The last write, by the job's own clock.
    step_timestamps: StepTimestamps = field(default_factory=StepTimestamps)
    job_metadata: JobMetadata = field(default_factory=JobMetadata)


class SourceReadResult(NamedTuple):
    segments: Sequence[Segment] = ()  # Oldest first. Rows parsed before `error` are included.
    parsed_row_count: int = 0
    error: ReadError | None = None


class Source(Protocol):
    """A parser for one file format. It keeps enough state to parse only what is new."""

    def read(self, file: FileVersion) -> SourceReadResult:
        """Return the entire current contents of `file`."""
