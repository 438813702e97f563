"""What a node and its workers share without messages, since a busy worker reads none.

*Tickets* say which calls a worker may start. The node puts one in a pipe for each call that it
sends, and the worker takes one before each call. Whatever the node reads back from the pipe is
therefore certain not to have started, whether the worker is busy, stuck or dead.

The *board* shows which item of a `map` chunk each worker is on, and who must make way.
"""

import mmap
import os
import time

from ebbtide.model.resources import PROCESSES_PER_NODE

TICKET_BYTES = 4
# One page of tickets, which every pipe can hold.
MAX_TICKETS = 1024
# Leased workers, those on lent CPU, idle ones, and those that are on their way out.
MAX_WORKERS = 2 * PROCESSES_PER_NODE

CALL, CUTOFF, ITEM, NOTICE = range(4)
_CELL = 8  # Doubles: a cache line each, so that workers do not slow each other.
_VISIBLE_AFTER_S = 0.001


def ticket(batch: int) -> bytes:
    return (batch % 2**32).to_bytes(TICKET_BYTES)


class Tickets:
    def __init__(self) -> None:
        self.source, self._sink = os.pipe()
        os.set_blocking(self.source, False)

    def issue(self, batch: int, count: int) -> None:
        os.write(self._sink, ticket(batch) * count)

    def revoke(self) -> int:
        try:
            return len(os.read(self.source, MAX_TICKETS * TICKET_BYTES)) // TICKET_BYTES
        except BlockingIOError:
            return 0

    def close(self) -> None:
        os.close(self.source)
        os.close(self._sink)


class Board:
    """Made before the fork server, so that every worker inherits it."""

    def __init__(self) -> None:
        self._doubles = memoryview(mmap.mmap(-1, (MAX_WORKERS + 1) * _CELL * 8)).cast("d")

    @property
    def draining(self) -> bool:
        return bool(self._doubles[-1])

    def post_draining(self, draining: bool) -> None:
        self._doubles[-1] = draining

    def cell(self, index: int) -> "memoryview[float]":
        return self._doubles[index * _CELL : (index + 1) * _CELL]

    def position(self, index: int, final: bool) -> tuple[int, int] | None:
        """The chunk that a worker is in and its item there, if it will start no later one.

        A worker posts an item and then checks the cutoff, so past the cutoff no lock is needed.
        """
        cell = self.cell(index)
        call = cell[CALL]
        late = time.monotonic() > cell[CUTOFF] + _VISIBLE_AFTER_S
        item = cell[ITEM]
        return (int(call), int(item)) if call and (final or late) and cell[CALL] == call else None
