"""Detect the missing files that only the other directories of a run reveal."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from watcher.checkpoints.layouts import RANK_FILE_PATTERN, WEIGHTS_PATTERN
from watcher.storage.base import FileVersion, Storage

STAGING_PREFIX = "tmp-checkpoint-"

_NUMBER_PATTERN = re.compile("[0-9]+")
_MAX_STAGING_DIRECTORY_COUNT = 64


def has_weights(files: Mapping[str, FileVersion]) -> bool:
    return any(map(WEIGHTS_PATTERN.fullmatch, files))


def get_rank_file_sizes(files: Mapping[str, FileVersion]) -> dict[str, list[int]]:
    """Return the sizes in each group of `files` whose paths differ only in rank and step."""
    sizes = defaultdict(list)
    for path, file in files.items():
        if path.endswith(".distcp") or RANK_FILE_PATTERN.fullmatch(path):
            sizes[_NUMBER_PATTERN.sub("", path)].append(file.size)
    return sizes


def describe_missing_files(
    files: Mapping[str, FileVersion], sibling_files: Mapping[str, FileVersion], compare_ranks: bool
) -> str | None:
    """Return what `files` lack in comparison with another checkpoint of the same history."""
    if has_weights(sibling_files) and not has_weights(files):
        return "its weights are missing"
    sizes_by_group = get_rank_file_sizes(files) if compare_ranks else {}
    for group, expected_sizes in get_rank_file_sizes(sibling_files).items():
        sizes = sizes_by_group.get(group)
        # A job that resumes with fewer ranks writes fewer files, but the same total size.
        min_total = sum(expected_sizes) - min(expected_sizes) / 2
        if sizes and len(sizes) < len(expected_sizes) and sum(sizes) < min_total:
            return f"it has the shards of {len(sizes)} of {len(expected_sizes)} ranks"
    return None


def iter_staged_shards(storage: Storage, output_directory: str) -> Iterator[tuple[int, str]]:
    """Yield the step and relative path of each shard that a failed rename left in staging."""
    with suppress(OSError):
        entries = storage.list_directory(output_directory)
        paths = sorted(entry.path for entry in entries if entry.name.startswith(STAGING_PREFIX))
        for path in paths[:_MAX_STAGING_DIRECTORY_COUNT]:
            suffix = os.path.basename(path).removeprefix(STAGING_PREFIX)
            with suppress(OSError), storage.open_directory(path) as directory:
                for shard_path in filter(RANK_FILE_PATTERN.fullmatch, directory.files):
                    step = os.path.dirname(shard_path).removeprefix("global_step")
                    if (step := step if step.isdecimal() else suffix).isdecimal():
                        yield int(step), shard_path
