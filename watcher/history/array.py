"""An immutable array for which appending and aggregating cost only the new values."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GROWTH_DIVISOR = 8  # A full buffer grows by an eighth, so each value is copied only a few times.
_MIN_SPARE_CAPACITY = 16

# Threads that only read a history append too, because an aggregate can contain arrays of its own.
_APPEND_LOCK = threading.Lock()
os.register_at_fork(
    before=_APPEND_LOCK.acquire,
    after_in_parent=_APPEND_LOCK.release,
    after_in_child=_APPEND_LOCK.release,
)


class _SharedBuffer:
    """Memory that is filled from index 0. The first `length` values never change."""

    __slots__ = (
        "__weakref__",
        "aggregates",
        "length",
        "read_only_view",
        "successor",
        "writable_array",
    )

    def __init__(self, writable_array: NDArray[Any], length: int) -> None:
        self.writable_array = writable_array
        self.read_only_view = writable_array.view()
        self.read_only_view.setflags(write=False)
        self.length = length
        # By update function and arguments: the number of values last aggregated, and the result.
        self.aggregates: dict[Hashable, tuple[int, Any]] = {}
        # The number of values copied by the latest reallocation, and the buffer that it created.
        self.successor: tuple[int, weakref.ref[_SharedBuffer]] | None = None

    def can_store(self, start_index: int, new_values: NDArray[Any]) -> bool:
        """Return whether `new_values` fit at `start_index`, and equal any values already there."""
        end_index = start_index + len(new_values)
        if end_index > len(self.writable_array):
            return False
        overlap_length = min(self.length, end_index) - start_index
        if not overlap_length:
            return True
        stored_values = self.writable_array[start_index : start_index + overlap_length]
        return stored_values.tobytes() == new_values[:overlap_length].tobytes()


class AppendOnlyArray[ScalarT: np.generic]:
    """A read-only prefix of a buffer that is shared with longer and shorter versions.

    Any thread may read, aggregate or append to any version.
    """

    __slots__ = ("_buffer", "values")

    def __init__(self, buffer: _SharedBuffer, length: int) -> None:
        self._buffer = buffer
        self.values: NDArray[ScalarT] = buffer.read_only_view[:length]

    @classmethod
    def from_values(cls, values: NDArray[ScalarT]) -> AppendOnlyArray[ScalarT]:
        """Return an array with its own copy of `values`, and no spare capacity."""
        return cls(_SharedBuffer(values.copy(), len(values)), len(values))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_array, (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    def head(self, length: int) -> AppendOnlyArray[ScalarT]:
        """Return the first `length` values, without copying them."""
        return self if length >= len(self.values) else AppendOnlyArray(self._buffer, length)

    def with_values(self, new_values: NDArray[ScalarT]) -> AppendOnlyArray[ScalarT]:
        """Return a version with `new_values` appended.

        If another version has already appended the same values, the two share them. If it has
        appended different ones, or the buffer is full, the result is in a new buffer.
        """
        if not self._buffer.length:  # Nothing can be shared, as for each column of a first read.
            return self.from_values(new_values.astype(self.values.dtype, copy=False))
        start_index = len(self.values)
        end_index = start_index + len(new_values)
        with _APPEND_LOCK:
            buffer = self._buffer
            if not buffer.can_store(start_index, new_values):
                buffer = self._find_successor(new_values) or self._reallocate_buffer(end_index)
            if end_index > buffer.length:
                missing_values = new_values[buffer.length - start_index :]
                buffer.writable_array[buffer.length : end_index] = missing_values
                buffer.length = end_index
        return AppendOnlyArray(buffer, end_index)

    def aggregate[ResultT](
        self, update_function: Callable[..., ResultT], *arguments: Hashable
    ) -> ResultT:
        """Return a cached aggregate, updated with the values that no earlier version had.

        `update_function(previous, values, start_index, *arguments)` receives the aggregate of
        `values[:start_index]`, or None if there is none, and returns the aggregate of `values`.
        Its result must not depend on `start_index`.
        """
        cache_key, length = (update_function, *arguments), len(self.values)
        cached: tuple[int, ResultT | None] = self._buffer.aggregates.get(cache_key, (0, None))
        start_index, result = cached
        if start_index > length:  # The cached result belongs to a longer version.
            start_index, result = 0, None
        if result is None or start_index < length:
            result = update_function(result, self.values, start_index, *arguments)
            self._buffer.aggregates[cache_key] = length, result
        return result

    def _find_successor(self, new_values: NDArray[ScalarT]) -> _SharedBuffer | None:
        """Return the buffer of the latest reallocation, if it can store `new_values`.

        Live rows are appended to a checkpoint's history repeatedly, which must not copy it each
        time.
        """
        if self._buffer.successor is None:
            return None
        shared_length, buffer_ref = self._buffer.successor
        buffer, length = buffer_ref(), len(self.values)
        if buffer and length <= shared_length and buffer.can_store(length, new_values):
            return buffer
        return None

    def _reallocate_buffer(self, min_capacity: int) -> _SharedBuffer:
        """Copy the values and their aggregates to a new buffer. Requires `_APPEND_LOCK`."""
        length = len(self.values)
        spare_capacity = length // _GROWTH_DIVISOR + _MIN_SPARE_CAPACITY if length else 0
        buffer = _SharedBuffer(np.empty(min_capacity + spare_capacity, self.values.dtype), length)
        if length:  # Empty arrays are shared by unrelated runs, so they have no successor.
            buffer.writable_array[:length] = self.values
            aggregates = self._buffer.aggregates.copy()  # Another thread may add one concurrently.
            buffer.aggregates = {
                key: cached for key, cached in aggregates.items() if cached[0] <= length
            }
            self._buffer.successor = length, weakref.ref(buffer)
        return buffer


def _unpickle_array[ScalarT: np.generic](values: NDArray[ScalarT]) -> AppendOnlyArray[ScalarT]:
    """Wrap `values` without copying them: the buffer is full, so it is never written to."""
    return AppendOnlyArray(_SharedBuffer(values, len(values)), len(values))
