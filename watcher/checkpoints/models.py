"""The two representations of a checkpoint: as discovered, and as validated."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from watcher.storage.base import FileVersion


class CheckpointRef(NamedTuple):
    """A checkpoint directory. It may be incomplete, or from a framework with no state file."""

    path: str
    step: int | None  # The N of `checkpoint-N`. Under another name, the step in its state file.
    state_file: FileVersion | None
    change_time: float  # The Unix time at which a file was last added or removed.


class CopyKey(NamedTuple):
    """Identifies a retained copy among those of one run."""

    step: int
    serial_number: int = 1  # Above 1 if another attempt's copy has the same step.

    @property
    def label(self) -> str:
        """The key in the manifest, and the suffix of the directory name: `200` or `200~2`."""
        return f"{self.step}~{self.serial_number}" if self.serial_number > 1 else str(self.step)


@dataclass(frozen=True, slots=True)
class CheckpointInfo:
    """A checkpoint and the result of its validation. A `bool | None` field is None if unknown."""

    path: str
    step: int
    is_retained: bool = False  # The original was deleted, and `path` is the `--keep-good` copy.
    is_resumable: bool | None = None  # Whether it contains optimizer and scheduler state.
    corruption: str | None = None  # Why it cannot be loaded, such as "optimizer.pt is truncated".
    has_weights: bool = False
    weights_are_finite: bool | None = None
    is_final_model: bool = False  # `path` is the output directory, which no resume loads.

    @property
    def name(self) -> str:
        """The base name of `path`."""
        return os.path.basename(self.path)
