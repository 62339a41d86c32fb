"""Decide which keys a history admits, so that bulk data cannot displace its metrics."""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from watcher.config import MAX_KEY_COUNT, MAX_KEY_LENGTH
from watcher.history.keys import is_essential, matches_essential_pattern

# A key group of this size is bulk data, such as a confusion matrix or one score for each class.
_BULK_GROUP_SIZE = 20
_INDEX_PATTERN = re.compile(r"\d+|(?<=/).+", re.DOTALL)


class KeyLimiter:
    """Admits keys to `keys`, which the caller extends with each admitted key.

    Beyond `MAX_KEY_COUNT`, capacity is reserved for essential keys and for keys of small groups.
    """

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys
        self._group_sizes: Counter[str] | None = None  # Counted only once the limit is reached.

    def admit_key(self, key: str) -> bool:
        """Return whether the new `key` is within the limits."""
        key_count = len(self._keys)
        if is_essential(key):
            return True
        if len(key) > MAX_KEY_LENGTH:
            return False
        if key_count < MAX_KEY_COUNT:
            return True
        if matches_essential_pattern(key) and key_count < 2 * MAX_KEY_COUNT:
            return True
        if self._group_sizes is None:
            self._group_sizes = Counter(map(_get_group_name, self._keys))
        group_name = _get_group_name(key)
        max_key_count = MAX_KEY_COUNT * (1.5 if "/" in key else 2)  # Scalars outlast nested keys.
        if key_count >= max_key_count or self._group_sizes[group_name] >= _BULK_GROUP_SIZE:
            return False
        self._group_sizes[group_name] += 1
        return True


@lru_cache(maxsize=4 * MAX_KEY_COUNT)
def _get_group_name(key: str) -> str:
    """Return one name for all keys that differ only in their digits, or after their first slash."""
    return _INDEX_PATTERN.sub("#", key)
