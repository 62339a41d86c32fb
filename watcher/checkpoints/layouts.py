"""The file names that each framework writes into a checkpoint, taken from its source code."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

_RANK_SUFFIX = r"(?:_[0-9]+)?(?:_rank[0-9]+)?"
# DeepSpeed resumes from these alone. They contain the scheduler, and without ZeRO the optimizer.
DEEPSPEED_STATE_PATTERN = re.compile(r"global_step[0-9]+/[^/]+_model_states\.pt")
# Under ZeRO-3 they contain no trained weights, which are in the optimizer's shards.
_ZERO3_STATE_PATTERN = re.compile(r"global_step[0-9]+/zero_pp_rank_[^/]+_model_states\.pt")
# PEFT writes each non-default adapter to a subdirectory, as Sentence Transformers does each module.
WEIGHTS_PATTERN = re.compile(
    r"(?:[^/]+/)?(?:adapter_|pytorch_)?model(?:-[0-9]+-of-[0-9]+)?\.(?:safetensors|bin)"
    rf"|pytorch_model_fsdp{_RANK_SUFFIX}\.bin"
    r"|(?:pytorch_model_fsdp_[0-9]+|iter_[0-9]+)/[^/]+\.distcp"
    rf"|{DEEPSPEED_STATE_PATTERN.pattern}"
)
OPTIMIZER_PATTERN = re.compile(
    rf"(?:rank[0-9]+-of-[0-9]+-)?optimizer{_RANK_SUFFIX}\.(?:pt|bin)"
    r"|optimizer_[0-9]+/[^/]+\.distcp"
    r"|global_step[0-9]+/[^/]+_optim_states\.pt"
)
SCHEDULER_PATTERN = re.compile(r"scheduler\.(?:pt|bin)")
MEGATRON_PATTERN = re.compile(r"iter_[0-9]+/[^/]+")
SHARD_INDEX_PATTERN = re.compile(r"(?:model\.safetensors|pytorch_model\.bin)\.index\.json")
FINAL_MODEL_PATTERN = re.compile(f"{WEIGHTS_PATTERN.pattern}|{SHARD_INDEX_PATTERN.pattern}")
_OTHER_STATE_PATTERN = re.compile(r"scaler\.pt|rng_state(?:_[0-9]+)?\.pth|iter_[0-9]+/common\.pt")
# The files that a resume loads. Any other file may be corrupt, or omitted from a retained copy.
RESUME_FILE_PATTERN = re.compile(
    "|".join(
        regex.pattern
        for regex in (WEIGHTS_PATTERN, OPTIMIZER_PATTERN, SCHEDULER_PATTERN, _OTHER_STATE_PATTERN)
    )
)
# An evaluation of a checkpoint writes such files into it. They do not count as a modification.
REPORT_FILE_PATTERN = re.compile(
    r".*(?:\.(?:log|out|md|jsonl|csv)|results\.json|\.tfevents\..*)", re.DOTALL
)

_SHARD_PATTERN = re.compile(
    r"(?P<stem>(?:pytorch_)?model)-(?P<index>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})"
    r"\.(?P<extension>safetensors|bin)"
)
# The files of which each data-parallel rank writes one, for DeepSpeed and for FSDP.
RANK_FILE_PATTERN = re.compile(
    r"(?P<prefix>global_step[0-9]+/(?:bf16_)?zero_pp_rank_"
    r"|(?:pytorch_model_fsdp|optimizer)(?:_[0-9]+/__|(?:_[0-9]+)?_rank))"
    r"(?P<rank>[0-9]{1,9})(?P<suffix>_mp_rank_(?P<model_rank>[0-9]+)_.+\.pt|_0\.distcp|\.bin)"
)
_RNG_STATE_PATTERN = re.compile(r"rng_state_(?P<rank>[0-9]{1,9})\.pth")
# The temporary file of safetensors, and the marker that the Trainer writes on preemption.
_IN_PROGRESS_PATTERN = re.compile(r"\.tmp\w{6}|checkpoint-is-incomplete\.txt")


def is_interrupted_write(paths: Collection[str]) -> bool:
    """Return whether `paths`, which lack a state file, are an incomplete Trainer checkpoint."""
    return (
        {"config.json", "generation_config.json"}.issuperset(paths)
        or ("training_args.bin" in paths and "optimizer.pt" in paths)
        or any(map(_IN_PROGRESS_PATTERN.fullmatch, paths))
    )


def lacks_zero3_optimizer(paths: Collection[str]) -> bool:
    """Return whether `paths` are of a ZeRO-3 checkpoint that has no optimizer shard at all."""
    is_zero3 = any(map(_ZERO3_STATE_PATTERN.fullmatch, paths))
    return is_zero3 and not any(map(OPTIMIZER_PATTERN.fullmatch, paths))


def get_missing_files(paths: Collection[str]) -> Iterator[str]:
    """Yield the files that the relative `paths` of a checkpoint imply but do not include."""
    shard_indexes: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    marker_paths: set[str] = set()
    for path in paths:
        if match := _SHARD_PATTERN.fullmatch(path):
            shard_indexes[match["stem"], match["count"], match["extension"]].add(
                int(match["index"])
            )
        marker_paths.update(_get_completion_markers(path))

    for (stem, shard_count, extension), indexes in shard_indexes.items():
        if f"{stem}.{extension}" in paths:  # The Trainer loads that file, and ignores the shards.
            continue
        first_index = 0 if 0 in indexes else 1
        missing_index = _find_first_gap(indexes, first_index)
        if missing_index < first_index + int(shard_count):
            yield f"{stem}-{missing_index:0{len(shard_count)}}-of-{shard_count}.{extension}"
        marker_paths.add(f"{stem}.{extension}.index.json")
    yield from _get_missing_rank_files(paths)
    weight_paths = filter(WEIGHTS_PATTERN.fullmatch, paths)
    if lacks_zero3_optimizer(paths) and all(map(_ZERO3_STATE_PATTERN.fullmatch, weight_paths)):
        yield "every *_optim_states.pt"
    yield from sorted(marker_paths.difference(paths))


def _get_missing_rank_files(paths: Collection[str]) -> Iterator[str]:
    """Yield a file of each group that lacks a rank which another group, or a gap, proves."""
    matches = list(filter(None, map(RANK_FILE_PATTERN.fullmatch, paths)))
    ranks_by_group: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in matches:
        ranks_by_group[match["prefix"], match["suffix"]].add(int(match["rank"]))
    # A node with a local disk stores only its own ranks, so the range need not start at 0.
    all_ranks = {int(match["rank"]) for match in matches if match["model_rank"]}
    is_model_parallel = any((match["model_rank"] or "").strip("0") for match in matches)
    if matches and not is_model_parallel:  # Only then are these global ranks comparable.
        rng_matches = filter(None, map(_RNG_STATE_PATTERN.fullmatch, paths))
        all_ranks.update(int(match["rank"]) for match in rng_matches)
    for (prefix, suffix), ranks in ranks_by_group.items():
        expected_ranks = ranks if is_model_parallel else ranks | all_ranks
        if (rank := _find_first_gap(ranks, min(expected_ranks))) <= max(expected_ranks):
            yield f"{prefix}{rank}{suffix}"


def _get_completion_markers(path: str) -> Iterator[str]:
    """Yield the files that the framework that wrote `path` writes last."""
    if DEEPSPEED_STATE_PATTERN.fullmatch(path):
        yield "latest"
    elif path.endswith(".distcp") and RESUME_FILE_PATTERN.fullmatch(path):
        yield f"{os.path.dirname(path)}/.metadata"
    if MEGATRON_PATTERN.fullmatch(path):
        yield "latest_checkpointed_iteration.txt"


def _find_first_gap(numbers: set[int], start: int) -> int:
    """Return the smallest integer from `start` that is not in `numbers`."""
    candidates = range(start, start + len(numbers) + 1)
    return next(number for number in candidates if number not in numbers)
