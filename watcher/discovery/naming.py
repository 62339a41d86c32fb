"""Classify directories by name, and define the file names that discovery recognizes."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import lru_cache

LOG_DIRECTORY_NAMES = ("runs", "logs", "log", "tensorboard", "tb", "tb_logs")
RETENTION_MANIFEST_NAME = ".kept.json"  # `--keep-good` writes one next to retained checkpoints.
TRAINING_ARGS_FILE_NAME = "training_args.bin"

_COUNTER_WORDS = {"checkpoint", "ckpt", "chkpt", "epoch", "step", "steps", "iter", "iteration"}
_ALIAS_WORDS = {"checkpoint", "ckpt", "chkpt", "best", "final", "last", "latest"}
_STOP_WORDS = {"global", "model", "adapter", "saved", "merged"}

_CHECKPOINT_PATTERN = re.compile(r"checkpoint-([0-9]{1,18})|last-checkpoint")
# Matches `model_100`, `checkpoint-100-hf` and `epoch-1-loss-0.3`, but no backup of a checkpoint.
_NUMBERED_PATTERN = re.compile(
    r"(model|save|snapshot)[-_]?\d+|(checkpoint|ckpt|epoch|step)[-_=]?e?\d+([-_](?!bak|old|copy).*)?"
)
_AMBIGUOUS_PATTERN = re.compile(
    "checkpoint|ckpt|best|final|last|epoch|step|model|adapter|merged|save|export"
)
# Matches checkpoints being written, backups of runs, and large trees that never contain a run.
_IGNORED_PATTERN = re.compile(
    r"tmp-checkpoint-[0-9]+|\.(git|snapshots?|zfs|ipynb_checkpoints|Trash.*)"
    r"|__pycache__|site-packages|node_modules|lost\+found"
)


class DirectoryNameType(Enum):
    """How strongly a directory's name suggests a checkpoint.

    `CHECKPOINT` is sufficient by itself. For the other types, the directory's contents decide.
    """

    CHECKPOINT = auto()  # `checkpoint-500` and `last-checkpoint`, which the Trainer writes.
    NUMBERED = auto()  # `checkpoint-epoch-3`, `global_step400`, or Ray's `checkpoint_000003`.
    ALIAS = auto()  # `best` or `final_model`.
    AMBIGUOUS = auto()  # `checkpoint-500.bak` or `best-f1`, but also `gradient-checkpointing`.
    OTHER = auto()


@lru_cache(maxsize=4096)  # The runs of one tree repeat the same checkpoint names.
def classify_name(name: str) -> DirectoryNameType:
    """Return the type of the directory base name `name`."""
    if _CHECKPOINT_PATTERN.fullmatch(name):
        return DirectoryNameType.CHECKPOINT
    if is_strictly_numbered(name) or _NUMBERED_PATTERN.fullmatch(name.lower()):
        return DirectoryNameType.NUMBERED
    words = _split_words(name)
    if words & _ALIAS_WORDS and words <= _ALIAS_WORDS | _COUNTER_WORDS:
        return DirectoryNameType.ALIAS
    if _AMBIGUOUS_PATTERN.search(name.lower()):
        return DirectoryNameType.AMBIGUOUS
    return DirectoryNameType.OTHER


def is_strictly_numbered(name: str) -> bool:
    """Return whether a single directory called `name` is evidence that its parent is a run.

    `global_step400` is. `model_1` is not, because it could also be a job's output directory.
    """
    words = _split_words(name)
    return bool(words) and words <= _COUNTER_WORDS and name[0].isalpha() and name[-1].isdigit()


def get_series_name(name: str) -> str:
    """Return `name` without digits, which is the same for all checkpoints of one job."""
    return re.sub("[0-9]+", "", name)


def parse_checkpoint_step(name: str) -> int | None:
    """Return the N of `checkpoint-N`, or None for any other name."""
    match = _CHECKPOINT_PATTERN.fullmatch(name)
    return int(match[1]) if match and match[1] else None


def is_ignored_name(name: str) -> bool:
    """Return whether directories called `name` are never scanned."""
    return _IGNORED_PATTERN.fullmatch(name) is not None


def is_excluded(patterns: Sequence[str], *paths: str) -> bool:
    """Return whether any `--exclude` glob in `patterns` matches any of `paths`."""
    return any(
        fnmatchcase(path, pattern.removeprefix("./").rstrip("/"))
        for pattern in patterns
        for path in paths
    )


def _split_words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower())) - _STOP_WORDS
