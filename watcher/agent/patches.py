"""The changes to transformers and the Hub client that the callback needs."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from contextlib import suppress
from typing import Any

from .writer import FILE_NAME


def wrap_train_method(trainer_class: Any) -> None:
    """Wrap `train` in `trainer_class` and its subclasses, to call `on_train_error`."""
    for subclass in trainer_class.__subclasses__():
        wrap_train_method(subclass)
    train = vars(trainer_class).get("train")
    if not inspect.isfunction(train) or hasattr(train, "is_observed"):
        return

    @functools.wraps(train)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        callback = None
        with suppress(Exception):
            callback = _ensure_single_callback(self)
            callback._trainer_reference = weakref.ref(self)
        try:
            return train(self, *args, **kwargs)
        except BaseException as error:
            if callback:
                callback.on_train_error(self.args, self.state, error)
            raise

    wrapper.is_observed = True  # type: ignore[attr-defined]
    trainer_class.train = wrapper


def exclude_log_from_hub_uploads() -> None:
    """Prevent `push_to_hub` from publishing the log, which contains the host name and errors.

    The Trainer has no option for excluding files, so this extends the Hub client's default list.
    """
    ignore_patterns = sys.modules["huggingface_hub.utils"].DEFAULT_IGNORE_PATTERNS
    if (pattern := f"*{FILE_NAME}") not in ignore_patterns:
        ignore_patterns.append(pattern)


def _ensure_single_callback(trainer: Any) -> Any:
    """Return the one `WatcherCallback` that `trainer` will use, and remove duplicates.

    A job under `run` may have removed the callback, or added another from any release.
    """
    callbacks = trainer.callback_handler.callbacks
    candidates = [
        callback for callback in callbacks if any(map(_is_watcher_class, type(callback).__mro__))
    ]
    if not candidates and hasattr(trainer, "_watcher_callback"):
        callbacks.append(trainer._watcher_callback())
        return callbacks[-1]
    # The job's own callback is last in the list, and takes precedence if it can record a failure.
    selected = [callback for callback in candidates if hasattr(callback, "on_train_error")][-1]
    for callback in candidates:
        # A subclass is not removed, because it may have other functions.
        if callback is not selected and _is_watcher_class(type(callback)):
            callbacks.remove(callback)
    return selected


def _is_watcher_class(cls: type) -> bool:
    """Return whether `cls` is the `WatcherCallback` of any release."""
    return cls.__name__ == "WatcherCallback" and cls.__module__.endswith("watcher.callback")
