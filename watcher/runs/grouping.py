"""Decide by content whether a directory that is named like a checkpoint is one, or is a run."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from watcher.checkpoints.models import CheckpointRef
from watcher.discovery.directory import DirectoryInfo, ScanResult
from watcher.discovery.naming import DirectoryNameType, is_strictly_numbered
from watcher.history.diff import diff_histories
from watcher.runs.file_cache import FileCache
from watcher.runs.summary import has_measured_summary
from watcher.sources.registry import is_log_file
from watcher.storage.base import FileVersion
lazy from watcher.runs.lineage import Lineage, LineageIndex


class RunFiles(NamedTuple):
    """The files of one run."""

    output_directory: DirectoryInfo
    state_files: tuple[FileVersion, ...]  # The candidates for the current state.
    checkpoints: tuple[CheckpointRef, ...]
    log_files: tuple[FileVersion, ...]
    training_args_directories: tuple[DirectoryInfo, ...]  # Those with a `training_args.bin`.
    # Whether the run consists of an earlier job's checkpoints in another run's directory.
    is_superseded: bool = False


class _ChildPartition(NamedTuple):
    """The children of one directory, split into its checkpoints and separate runs."""

    checkpoints: Sequence[DirectoryInfo] = ()
    # The state files of those checkpoints that only repeat the rows of another.
    duplicate_files: Collection[FileVersion] = ()
    runs: Sequence[RunFiles] = ()


class RunGrouper:
    """Groups the directories of a `ScanResult` into runs."""

    def __init__(self, file_cache: FileCache) -> None:
        self._file_cache = file_cache
        # By the path of the parent directory. One that an update does not use is dropped.
        self._lineage_indexes: dict[str, LineageIndex] = {}
        self._previous_indexes: dict[str, LineageIndex] = {}

    def group_runs(self, scan_result: ScanResult) -> list[RunFiles]:
        """Return the files of each run in `scan_result`."""
        if scan_result.single_file:
            return [self._build_single_file_run(scan_result.single_file, scan_result.directories)]
        self._previous_indexes, self._lineage_indexes = self._lineage_indexes, {}
        top_directory = scan_result.directories[0]
        children_by_parent: defaultdict[str, list[DirectoryInfo]] = defaultdict(list)
        runs: list[RunFiles] = []
        # Children come first, since one that turns out to be a run is no checkpoint of its parent.
        for directory in reversed(scan_result.directories):
            children = children_by_parent.pop(directory.path, None)
            checkpoints, duplicate_files, nested_runs = (
                self._partition_children(directory, children) if children else _ChildPartition()
            )
            runs += nested_runs
            has_checkpoints = any(checkpoint.state_file for checkpoint in checkpoints)
            if not (
                directory is top_directory or has_checkpoints or self._has_training_log(directory)
            ):
                children_by_parent[directory.parent_path].append(directory)
            elif directory.state_file or directory.log_files or has_checkpoints:
                runs.append(self._build_run_files(directory, checkpoints, duplicate_files))
        self._previous_indexes.clear()
        return runs

    def _has_training_log(self, directory: DirectoryInfo) -> bool:
        """Ignore evaluation logs, since evaluating a checkpoint writes one into its directory."""
        return any(
            segment.resume_step is not None
            for file in directory.log_files
            for segment in self._file_cache.get_log_segments(file)
        )

    def _partition_children(
        self, parent: DirectoryInfo, children: list[DirectoryInfo]
    ) -> _ChildPartition:
        """Classify `children` by name, and by content where the name is not conclusive."""
        confirmed, ambiguous, stateless = [], [], []
        for child in self._reclassify_misnamed_checkpoints(children):
            if child.name_type is DirectoryNameType.CHECKPOINT:
                confirmed.append(child)
            elif child.state_file:
                ambiguous.append(child)
            # Some frameworks write no state file. Inside a checkpoint, such a directory is a part
            # of that checkpoint.
            elif not parent.step and _has_strictly_numbered_name(child):
                stateless.append(child)
        if not ambiguous:
            return _ChildPartition(confirmed + stateless)
        partition = self._partition_by_lineage(parent, confirmed, ambiguous)
        return partition._replace(checkpoints=[*confirmed, *stateless, *partition.checkpoints])

    def _reclassify_misnamed_checkpoints(
        self, children: list[DirectoryInfo]
    ) -> list[DirectoryInfo]:
        """Treat a `checkpoint-N` whose `global_step` is not N as a possible output directory."""
        get_global_step = self._file_cache.get_global_step
        named_steps = sorted(
            (child.step, child.state_file)
            for child in children
            if child.state_file and child.step is not None
        )
        # If the file size increases with N, and the first and last files have the expected step,
        # the others are assumed to have it too and are not opened.
        sizes_increase = all(
            earlier.size < later.size for (_, earlier), (_, later) in pairwise(named_steps)
        )
        first_and_last = named_steps[:1] + named_steps[-1:]
        if sizes_increase and all(get_global_step(file) == step for step, file in first_and_last):
            self._file_cache.cache_global_steps(named_steps)
            return children
        misnamed_files = {file for step, file in named_steps if get_global_step(file) != step}
        return [
            child._replace(name_type=DirectoryNameType.NUMBERED, step=None)
            if child.state_file in misnamed_files
            else child
            for child in children
        ]

    def _partition_by_lineage(
        self, parent: DirectoryInfo, confirmed: list[DirectoryInfo], ambiguous: list[DirectoryInfo]
    ) -> _ChildPartition:
        """Split `ambiguous` by whether each shares the history of `parent` and `confirmed`."""
        index = self._previous_indexes.get(parent.path) or LineageIndex(self._file_cache)
        self._lineage_indexes[parent.path] = index
        lineages_by_file = index.update_lineages([parent, *confirmed], ambiguous)
        groups, unreadable = _group_by_lineage(ambiguous, lineages_by_file)
        confirmed_files = [
            directory.state_file for directory in (parent, *confirmed) if directory.state_file
        ]
        parent_lineages = {
            lineages_by_file[file] for file in confirmed_files if file in lineages_by_file
        } or self._select_primary_lineage(parent, groups)

        checkpoints: list[DirectoryInfo] = []
        runs: list[RunFiles] = []
        parent_write_time = max((lineage.write_time for lineage in parent_lineages), default=0)
        for lineage, directories in groups.items():
            if lineage in parent_lineages:
                checkpoints += directories
            else:
                is_older = lineage.write_time < parent_write_time
                runs += self._build_separate_runs(directories, is_older)
        for directory in unreadable:  # Its error is reported under the more probable run.
            if parent_lineages or confirmed_files or _has_strictly_numbered_name(directory):
                checkpoints.append(directory)
            else:
                runs.append(self._build_run_files(directory))
        return _ChildPartition(checkpoints, _find_duplicate_files(groups, parent_lineages), runs)

    def _select_primary_lineage(
        self, parent: DirectoryInfo, groups: dict[Lineage, list[DirectoryInfo]]
    ) -> set[Lineage]:
        """Select at most one of `groups` as the checkpoints of a `parent` with no state file."""
        logged_histories = [
            segment.history
            for file in parent.log_files
            for segment in self._file_cache.get_log_segments(file)
        ]

        def is_checkpoint_series(lineage: Lineage) -> bool:
            history, directories = lineage.first_head.history, groups[lineage]
            diffs = (diff_histories(history, logged) for logged in logged_histories)
            if any(diff.last_common_step is not None for diff in diffs):
                return True
            return len(directories) > 1 and all(
                directory.name_type is not DirectoryNameType.AMBIGUOUS for directory in directories
            )

        def is_first_checkpoint(lineage: Lineage) -> bool:
            # Only the state file of an output directory has the training summary.
            has_summary = has_measured_summary(lineage.first_head.history)
            return not has_summary and _has_strictly_numbered_name(groups[lineage][0])

        candidates = list(filter(is_checkpoint_series, groups))
        if candidates or len(groups) == 1:
            candidates += filter(is_first_checkpoint, groups)
        return {max(candidates, key=lambda lineage: lineage.write_time)} if candidates else set()

    def _build_separate_runs(
        self, directories: list[DirectoryInfo], is_older: bool
    ) -> list[RunFiles]:
        """Build the runs of a lineage that does not belong to the parent directory.

        Two or more numbered `directories` are one run, which is named after the first. `is_older`
        means that the parent run was written after this lineage.
        """
        series = [
            directory
            for directory in directories
            if directory.name_type is DirectoryNameType.NUMBERED
        ]
        series = sorted(series, key=_get_size_and_path) if len(series) > 1 else []
        runs = [
            self._build_run_files(directory)
            for directory in directories
            if not series or directory.name_type is not DirectoryNameType.NUMBERED
        ]
        if series:
            runs.append(self._build_run_files(series[0], series))
        return [
            run._replace(is_superseded=is_older and _is_alias_or_numbered(run.output_directory))
            for run in runs
        ]

    def _build_single_file_run(
        self, file: FileVersion, directories: Sequence[DirectoryInfo]
    ) -> RunFiles:
        """Build a run that reads only `file`. `directories` supply checkpoints to resume from."""
        output_directory, *children = directories
        checkpoints = [
            child for child in children if child.name_type is DirectoryNameType.CHECKPOINT
        ]
        run = self._build_run_files(output_directory, checkpoints)
        if is_log_file(os.path.basename(file.path)):
            return run._replace(state_files=(), log_files=(file,))
        return run._replace(state_files=(file,), log_files=())

    def _build_run_files(
        self,
        output_directory: DirectoryInfo,
        checkpoints: Sequence[DirectoryInfo] = (),
        duplicate_files: Collection[FileVersion] = (),
    ) -> RunFiles:
        directories = (
            checkpoints if output_directory in checkpoints else [output_directory, *checkpoints]
        )
        state_files = [
            directory.state_file
            for directory in directories
            if directory.state_file and directory.state_file not in duplicate_files
        ]
        return RunFiles(
            output_directory,
            tuple(state_files),
            tuple([self._build_checkpoint_ref(checkpoint) for checkpoint in checkpoints]),
            output_directory.log_files,
            tuple([directory for directory in directories if directory.has_training_args]),
        )

    def _build_checkpoint_ref(self, directory: DirectoryInfo) -> CheckpointRef:
        if directory.name_type is DirectoryNameType.CHECKPOINT or directory.state_file is None:
            step = directory.step
        else:
            step = self._file_cache.get_global_step(directory.state_file)
        return CheckpointRef(directory.path, step, directory.state_file, directory.mtime)


def _group_by_lineage(
    directories: Sequence[DirectoryInfo], lineages_by_file: Mapping[FileVersion, Lineage]
) -> tuple[dict[Lineage, list[DirectoryInfo]], list[DirectoryInfo]]:
    """Return `directories` by lineage, and separately those whose state file is unreadable."""
    groups: dict[Lineage, list[DirectoryInfo]] = {}
    unreadable = []
    for directory in directories:
        if directory.state_file and (lineage := lineages_by_file.get(directory.state_file)):
            groups.setdefault(lineage, []).append(directory)
        else:
            unreadable.append(directory)
    return groups, unreadable


def _find_duplicate_files(
    groups: Mapping[Lineage, list[DirectoryInfo]], parent_lineages: set[Lineage]
) -> set[FileVersion]:
    """Return the state files of unnumbered directories that are not a head of `parent_lineages`.

    A copy such as `best` does not indicate a new attempt, however late it was written.
    """
    head_files = {file for lineage in parent_lineages for file in lineage.heads}
    unnumbered_files = {
        directory.state_file
        for directories in groups.values()
        for directory in directories
        if directory.state_file and directory.name_type is not DirectoryNameType.NUMBERED
    }
    return unnumbered_files - head_files


def _get_size_and_path(directory: DirectoryInfo) -> tuple[int, str]:
    return directory.state_file.size if directory.state_file else 0, directory.path


def _is_alias_or_numbered(directory: DirectoryInfo) -> bool:
    return directory.name_type is DirectoryNameType.ALIAS or _has_strictly_numbered_name(directory)


def _has_strictly_numbered_name(directory: DirectoryInfo) -> bool:
    is_numbered = directory.name_type is DirectoryNameType.NUMBERED
    return is_numbered and is_strictly_numbered(directory.checkpoint_name)
