"""The errors that reach users. No message quotes the contents of a run's file."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self


class UserError(Exception):
    """A request cannot be carried out. The command prints the message, with no traceback."""


class NestingError(ValueError):
    """A log row is nested deeper than `MAX_NESTING_DEPTH`."""


class ErrorReason(StrEnum):
    """Why a path cannot be monitored. The values appear in metrics and JSON."""

    INCOMPLETE = "incomplete"
    LFS_POINTER = "lfs_pointer"
    INVALID = "invalid"
    NOT_A_FILE = "not_a_file"
    PERMISSION = "permission"
    MISSING = "missing"
    IO = "io"
    HUNG = "hung"
    LIMIT = "limit"
    INTERNAL = "internal"
    LINK = "link"
    CONCURRENT_WRITERS = "two_jobs"
    NOT_RETAINED = "not_kept"


_REASONS_BY_ERROR_TYPE: dict[type[OSError], ErrorReason] = {
    PermissionError: ErrorReason.PERMISSION,
    FileNotFoundError: ErrorReason.MISSING,
}


class ReadError(Exception):
    """A file or directory cannot be read. The message is printed after its path."""

    def __init__(self, reason: ErrorReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @classmethod
    def from_exception(cls, error: OSError | ReadError) -> Self:
        """Convert `error`, dropping its traceback, which would keep the parsed data alive."""
        if isinstance(error, ReadError):
            return cls(error.reason, str(error))
        reason = _REASONS_BY_ERROR_TYPE.get(type(error), ErrorReason.IO)
        return cls(reason, (error.strerror or "cannot be read").lower())

    @classmethod
    def from_size_limit(cls, description: str, limit_bytes: int) -> Self:
        """Report that the input named by `description` exceeds `limit_bytes`."""
        message = f"{description} is larger than the limit of {limit_bytes >> 20:,} MiB"
        return cls(ErrorReason.LIMIT, message)

    @property
    def is_transient(self) -> bool:
        """Whether a retry can succeed although the file has not changed."""
        return self.reason in (ErrorReason.PERMISSION, ErrorReason.MISSING, ErrorReason.IO)


@dataclass(frozen=True)
class ScanError:
    """A path that cannot be monitored, as a snapshot reports it."""

    root: str
    run: str
    path: str
    reason: ErrorReason
    message: str
    since: float  # The Unix time at which the error began.
