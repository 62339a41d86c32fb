"""Find the states that may be a prefix or an extension of another, without comparing all pairs."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter
from zlib import crc32

import numpy as np

from watcher.history.history import History
from watcher.sources.trainer_state import TrainerState

# Up to this many states are all compared, which allows for rounding and needs no sort key.
_MAX_CANDIDATE_COUNT = 8


class PrefixIndex:
    """A set of states, none of which is a prefix of another.

    In lexicographic order of their rows, a state's prefix or extension is its neighbor.
    """

    def __init__(self) -> None:
        self._sort_keys: dict[TrainerState, bytes | None] = {}  # Computed on demand.
        self._unsorted: dict[TrainerState, None] = {}
        self._sorted: list[tuple[bytes, TrainerState]] = []

    def __iter__(self) -> Iterator[TrainerState]:
        return iter(self._sort_keys)

    def add_state(self, state: TrainerState) -> None:
        self._sort_keys[state] = self._unsorted[state] = None

    def remove_state(self, state: TrainerState) -> None:
        if (sort_key := self._sort_keys.pop(state)) is None:
            del self._unsorted[state]
        else:
            start_index = bisect_left(self._sorted, sort_key, key=itemgetter(0))
            del self._sorted[self._sorted.index((sort_key, state), start_index)]

    def find_candidates(self, state: TrainerState) -> list[TrainerState]:
        """Return a bounded number of states that includes any prefix or extension of `state`."""
        if len(self._sort_keys) <= _MAX_CANDIDATE_COUNT:
            return list(self)
        for other in self._unsorted:
            sort_key = self._sort_keys[other] = _compute_sort_key(other.history)
            insort(self._sorted, (sort_key, other), key=itemgetter(0))
        self._unsorted.clear()
        index = bisect_left(self._sorted, _compute_sort_key(state.history), key=itemgetter(0))
        return [other for _, other in self._sorted[max(index - 1, 0) : index + 2]]


def _compute_sort_key(history: History) -> bytes:
    """Return the concatenated hashes of the rows of `history`."""
    row_hashes = history.steps.astype(np.uint64)
    for key in history.keys:
        series = history.get_series(key)
        multiplier = np.uint64(2 * crc32(key.encode(errors="replace")) + 1)
        row_hashes[series.row_indices] += series.values.view(np.uint64) * multiplier
    return row_hashes.tobytes()
