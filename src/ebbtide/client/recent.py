"""A cache of code. What it has dropped is pickled again if it comes back."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 1024
MAX_BYTES = 64 * 1024 * 1024


class Recent(dict[K, V]):
    """A plain dictionary to read, since that is on the path of every call."""

    def __init__(self) -> None:
        self._sizes: dict[K, int] = {}
        self._total = 0

    def keep(self, key: K, value: V, size: int) -> None:
        self._drop(key)
        while self._sizes and (len(self._sizes) >= MAX_ENTRIES or self._total > MAX_BYTES):
            self._drop(next(iter(self._sizes)))
        self[key], self._sizes[key] = value, size
        self._total += size

    def _drop(self, key: K) -> None:
        self._total -= self._sizes.pop(key, 0)
        self.pop(key, None)
