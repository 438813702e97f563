"""A bound on the large values that a node keeps for its clients, who each hold the original."""

from ebbtide.model import messages as m
from ebbtide.model.machine import Send
from ebbtide.node.pool import Pool
from ebbtide.node.records import Owner

MEMORY_FRACTION = 0.3
MAX_VALUES = 256  # Each may hold a file open, in the node and in its workers.


class Cache:
    """Past the bound, clients are asked to drop their oldest values that no call is using.

    Only the client knows which calls are on their way, so only it can do that without a race.
    """

    def __init__(self, memory: int, pool: Pool) -> None:
        self._limit = int(MEMORY_FRACTION * memory)
        self._pool = pool
        self._sizes: dict[tuple[Owner, int], int] = {}
        self._total = 0

    def store(self, owner: Owner, key: int, data: object, size: int) -> None:
        owner.values[key] = data
        if size <= m.INLINE_BYTES:
            return
        self._total += size - self._sizes.pop((owner, key), 0)
        excess, extra = self._total - self._limit, len(self._sizes) + 1 - MAX_VALUES
        surplus: dict[Owner, list[int]] = {}
        for (holder, old), old_size in self._sizes.items():
            if excess <= 0 and extra <= 0:
                break
            surplus.setdefault(holder, []).append(old)
            excess, extra = excess - old_size, extra - 1
        self._sizes[owner, key] = size
        for holder, keys in surplus.items():
            for old in keys:  # If it is kept, it is in use, and so counts as new.
                self._sizes[holder, old] = self._sizes.pop((holder, old))
            if holder.peer is not None:
                self._pool.commands.append(Send(holder.peer, m.Shed(keys)))

    def forget(self, owner: Owner, keys: list[int] | None) -> None:
        for key in list(owner.values) if keys is None else keys:
            owner.values.pop(key, None)
            self._total -= self._sizes.pop((owner, key), 0)
        self._pool.unload(owner, keys)
