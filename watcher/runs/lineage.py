"""Partition state files into lineages: histories that have a common prefix."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from watcher.discovery.directory import DirectoryInfo
from watcher.discovery.naming import DirectoryNameType, get_series_name, is_strictly_numbered
from watcher.history.history import History
from watcher.runs.file_cache import FileCache
from watcher.runs.prefix_index import PrefixIndex
from watcher.sources.trainer_state import TrainerState
from watcher.storage.base import FileVersion

_EMPTY_HISTORY_KEY = repr([])  # What `_get_first_row_key` returns for a history without rows.


@dataclass(eq=False)
class Lineage:
    """State files whose histories have a common prefix."""

    # The states that no other state extends. A resume from an earlier checkpoint adds one.
    heads: dict[FileVersion, TrainerState] = field(default_factory=dict)
    directories: dict[FileVersion, DirectoryInfo] = field(default_factory=dict)  # By state file.

    @property
    def write_time(self) -> float:
        return max(file.write_time for file in self.directories)

    @property
    def first_head(self) -> TrainerState:
        return next(iter(self.heads.values()))

    def is_branch_origin(self, state: TrainerState, directory: DirectoryInfo) -> bool:
        """Return whether `state`, which has the same first row, can be a branch of this lineage."""
        return any(
            len(head.history) and not self.are_siblings(head, state, directory)
            for head in self.heads.values()
        )

    def has_abandoned(self, state: TrainerState, directory: DirectoryInfo) -> bool:
        """Return whether a later and longer history replaced `state`, as after a resume."""
        return any(
            len(head.history) > len(state.history)
            and head.write_time > state.write_time
            and not self.are_siblings(head, state, directory)
            for head in self.heads.values()
        )

    def are_siblings(
        self, head: TrainerState, state: TrainerState, directory: DirectoryInfo
    ) -> bool:
        """Return whether `head` and `state` are of separate jobs that used the same seed."""
        shorter, longer = sorted((head, state), key=lambda candidate: len(candidate.history))
        is_complete = shorter.metadata.progress == 1
        if is_complete and shorter.metadata.max_steps != longer.metadata.max_steps:
            return True
        # One job does not save the same step under two names of one series.
        head_directory = self.directories[head.file]
        return (
            head.metadata.global_step == state.metadata.global_step
            and head_directory.path != directory.path
            and get_series_name(head_directory.checkpoint_name)
            == get_series_name(directory.checkpoint_name)
        )


@dataclass(eq=False)
class _Bucket:
    """The lineages that have one first row, and their heads."""

    lineages: dict[Lineage, None] = field(default_factory=dict)  # An ordered set.
    heads: PrefixIndex = field(default_factory=PrefixIndex)


class LineageIndex:
    """The lineages below one directory. An update reads only the state files that have changed."""

    def __init__(self, file_cache: FileCache) -> None:
        self._file_cache = file_cache
        # Indexed by first row, so that the runs of a sweep are not compared pairwise.
        self._buckets: defaultdict[str, _Bucket] = defaultdict(_Bucket)
        self._lineages_by_file: dict[FileVersion, Lineage] = {}

    def update_lineages(
        self, confirmed: Sequence[DirectoryInfo], ambiguous: Sequence[DirectoryInfo]
    ) -> dict[FileVersion, Lineage]:
        """Return the lineage of each readable state file in `confirmed` and `ambiguous`.

        The `confirmed` directories are known to belong to one run.
        """
        directories = {
            directory.state_file: directory
            for directory in (*confirmed, *ambiguous)
            if directory.state_file
        }
        confirmed_files = {directory.state_file for directory in confirmed}

        def get_read_order(file: FileVersion) -> tuple[object, ...]:
            """Order numbered checkpoints first, by size, so that only new rows are parsed."""
            is_numbered = directories[file].name_type is DirectoryNameType.NUMBERED
            return not (is_numbered or file in confirmed_files), file.size, file.path

        # The second pass reassigns the files of the lineages that the first pass evicted.
        for _ in range(2):
            new_files = directories.keys() - self._lineages_by_file.keys()
            for file in sorted(new_files, key=get_read_order):
                if state := self._file_cache.get_state(file):
                    self._assign_lineage(state, directories[file], file in confirmed_files)
            self._evict_deleted_files(directories)
        return self._lineages_by_file

    def _evict_deleted_files(self, directories: dict[FileVersion, DirectoryInfo]) -> None:
        """Evict the files that are not in `directories`, and each lineage that has lost a head."""
        self._lineages_by_file = {}
        for key, bucket in list(self._buckets.items()):
            for lineage in list(bucket.lineages):
                if lineage.heads.keys() <= directories.keys():
                    files = filter(directories.__contains__, lineage.directories)
                    lineage.directories = {file: directories[file] for file in files}
                    self._lineages_by_file |= dict.fromkeys(lineage.directories, lineage)
                else:
                    del bucket.lineages[lineage]
                    for head in lineage.heads.values():
                        bucket.heads.remove_state(head)
            if not bucket.lineages:
                del self._buckets[key]

    def _assign_lineage(
        self, state: TrainerState, directory: DirectoryInfo, is_confirmed: bool
    ) -> None:
        """Add `state` to a lineage. `is_confirmed` means that its name proves it a checkpoint."""
        bucket = self._buckets[_get_first_row_key(state.history)]
        lineage, is_head = self._find_lineage(bucket, state, directory, is_confirmed)
        if is_head:
            lineage.heads[state.file] = state
            bucket.lineages[lineage] = None
            bucket.heads.add_state(state)
        lineage.directories[state.file] = directory
        self._lineages_by_file[state.file] = lineage

    def _find_lineage(
        self, bucket: _Bucket, state: TrainerState, directory: DirectoryInfo, is_confirmed: bool
    ) -> tuple[Lineage, bool]:
        """Return the lineage of `state`, and whether it is a head. Remove the head it extends."""
        # A checkpoint from before the first logged row is a prefix of every lineage.
        buckets: Iterable[_Bucket] = (bucket, self._buckets[_EMPTY_HISTORY_KEY])
        if not len(state.history):
            buckets = self._buckets.values()
        for head_bucket in buckets:
            for head in head_bucket.heads.find_candidates(state):
                lineage = self._lineages_by_file[head.file]
                if lineage.are_siblings(head, state, directory):
                    continue
                if head.is_prefix_of(state):
                    del lineage.heads[head.file]
                    head_bucket.heads.remove_state(head)
                    if head_bucket is not bucket:
                        del head_bucket.lineages[lineage]
                    return lineage, True
                if head.extends(state):
                    return lineage, False
        # The first rows are equal and later ones differ, as after a resume from an earlier step.
        if directory.name_type is DirectoryNameType.ALIAS and not is_confirmed:
            is_head, is_match = False, Lineage.has_abandoned
        elif is_confirmed or is_strictly_numbered(directory.checkpoint_name):
            is_head, is_match = True, Lineage.is_branch_origin
        else:
            return Lineage(), True
        for lineage in bucket.lineages:
            if is_match(lineage, state, directory):
                return lineage, is_head
        return Lineage(), True


def _get_first_row_key(history: History) -> str:
    first_row = history.head(1)
    rows = first_row.get_rows_at_step(first_row.last_step)
    return repr([sorted(row.items()) for row in rows.values()])
