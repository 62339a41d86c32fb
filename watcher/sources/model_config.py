"""A reader for `config.json` and `adapter_config.json`, which name the model's task."""

import os
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from watcher.errors import ReadError
from watcher.storage.base import FileVersion, Storage

MAX_MODEL_CONFIG_BYTES = 4 << 20  # The label names of ImageNet-21k take 2 MB.

_FILE_NAMES = ("config.json", "adapter_config.json")
# Suffixes of a class name in transformers, or of a `task_type` in PEFT.
_LANGUAGE_MODEL_SUFFIXES = ("LM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIER_SUFFIXES = ("Classification", "_CLS")
_DEFAULT_CLASS_COUNT = 2  # transformers omits `id2label` if it has this default size.


class ModelTask(StrEnum):
    LANGUAGE_MODELING = "language_modeling"
    CLASSIFICATION = "classification"


class ModelConfig(NamedTuple):
    """What a model predicts. Each field is None if unknown.

    Attributes:
        task: The task.
        class_count: The size of the softmax, which for a language model is its vocabulary size.
    """

    task: ModelTask | None = None
    class_count: int | None = None


class _TextConfig(msgspec.Struct):
    vocab_size: int | None = None


class _Document(_TextConfig):
    architectures: list[str] | None = None
    task_type: str | None = None
    problem_type: str | None = None
    id2label: dict[str, msgspec.Raw] | None = None
    text_config: _TextConfig | None = None  # Of a multimodal model.


def read_model_config(storage: Storage, path: str) -> ModelConfig:
    """Return the configuration in the file at `path`, or an empty one on any error."""
    try:
        with storage.open_file(path) as stream:
            # A larger file is truncated, and so is invalid JSON.
            document = msgspec.json.decode(stream.read(MAX_MODEL_CONFIG_BYTES), type=_Document)
    except OSError, ReadError, ValueError, RecursionError:
        return ModelConfig()
    name = document.architectures[0] if document.architectures else document.task_type or ""
    if name.endswith(_LANGUAGE_MODEL_SUFFIXES):
        task = ModelTask.LANGUAGE_MODELING
        class_count = document.vocab_size or (document.text_config or document).vocab_size
    elif name.endswith(_CLASSIFIER_SUFFIXES):
        task, class_count = ModelTask.CLASSIFICATION, None
        if document.architectures and document.problem_type in (
            None,
            "single_label_classification",
        ):
            class_count = len(document.id2label) if document.id2label else _DEFAULT_CLASS_COUNT
    else:
        return ModelConfig()
    return ModelConfig(task, class_count if class_count and class_count > 1 else None)


class ModelConfigCache:
    """The `ModelConfig` of one run, which is read again only when its state file changes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._state_file: FileVersion | None = None
        self._config = ModelConfig()

    def get_config(self, state_file: FileVersion | None, output_directory: str) -> ModelConfig:
        """Return the configuration next to `state_file`, or else that in `output_directory`.

        Without a state file, any configuration belongs to an earlier attempt.
        """
        if state_file != self._state_file:
            directories = [os.path.dirname(state_file.path), output_directory] if state_file else []
            self._state_file, self._config = state_file, self._find_config(directories)
        return self._config

    def _find_config(self, directories: Sequence[str]) -> ModelConfig:
        configs = (
            read_model_config(self._storage, os.path.join(directory, file_name))
            for directory in dict.fromkeys(directories)
            for file_name in _FILE_NAMES
        )
        return next((config for config in configs if config.task), ModelConfig())
