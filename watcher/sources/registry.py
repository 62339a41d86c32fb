"""Select the source for a live log by its file name."""

from collections.abc import Callable, Mapping

from watcher.sources.base import Source
from watcher.sources.jsonl import (
    CALLBACK_LOG_FILE_NAME,
    LLAMA_FACTORY_LOG_FILE_NAME,
    SWIFT_LOG_FILE_NAME,
    CallbackLogSource,
    LlamaFactoryLogSource,
    SwiftLogSource,
)
from watcher.storage.base import Storage
lazy from watcher.sources.tensorboard import EventFileSource  # It loads protobuf.

LOG_SOURCES_BY_FILE_NAME: Mapping[str, Callable[[Storage], Source]] = frozendict(
    {
        CALLBACK_LOG_FILE_NAME: CallbackLogSource,
        LLAMA_FACTORY_LOG_FILE_NAME: LlamaFactoryLogSource,
        SWIFT_LOG_FILE_NAME: SwiftLogSource,
    }
)


def is_event_file(file_name: str) -> bool:
    """Return whether `file_name` is that of a TensorBoard event file."""
    return file_name.startswith("events.out.tfevents.")


def is_log_file(file_name: str) -> bool:
    """Return whether `file_name` is that of a live log in any supported format."""
    return file_name in LOG_SOURCES_BY_FILE_NAME or is_event_file(file_name)


def create_log_source(storage: Storage, file_name: str) -> Source:
    """Return a new source for one live log. `file_name` must satisfy `is_log_file`."""
    if file_name in LOG_SOURCES_BY_FILE_NAME:
        return LOG_SOURCES_BY_FILE_NAME[file_name](storage)
    return EventFileSource(storage)
