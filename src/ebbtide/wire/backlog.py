"""What a link has yet to send, in order: in memory or, while its peer is stuck, on disk."""

import contextlib
import os
from collections import deque
from collections.abc import Sequence
from typing import IO

Data = bytes | bytearray | memoryview

MAX_SPOOL_BYTES = 16 * 1024**3
_FILE_BYTES = 64 * 1024  # What a file that waits to be sent counts for.
_UNSPOOL_BYTES = 1024 * 1024


class Backlog(deque[tuple[Data | range, Sequence[int]]]):
    """An entry is bytes with the files that go with them, or a place in the spool."""

    def __init__(self) -> None:
        self.size = 0
        self.spooling = False  # Until some is sent, or the disk has no room.
        self._full = False
        self._spool: IO[bytes] | None = None
        self._spooled = 0

    def begin_spooling(self) -> None:
        self.spooling = not self._full

    def add(self, data: Data, fds: Sequence[int]) -> None:
        self.size += len(data) + _FILE_BYTES * len(fds)
        if self.spooling and not fds:
            if self._spill(data):
                return
            self.spooling, self._full = False, True
        self.append((data, [os.dup(fd) for fd in fds]))

    def _spill(self, data: Data) -> bool:
        import tempfile

        start, stop = self._spooled, self._spooled + len(data)
        with contextlib.suppress(OSError):
            self._spool = self._spool or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if stop > MAX_SPOOL_BYTES or os.pwrite(self._spool.fileno(), data, start) < len(data):
                return False
            if self and isinstance(last := self[-1][0], range):
                start = last.start
                self.pop()
            self.append((range(start, stop), ()))
            self._spooled = stop
            return True
        return False

    def front(self) -> tuple[Data, Sequence[int]]:
        data, fds = self[0]
        if isinstance(data, range):
            assert self._spool is not None
            place, rest = data[:_UNSPOOL_BYTES], data[_UNSPOOL_BYTES:]
            self.popleft()
            self.extendleft([(rest, ())] * bool(rest))
            data = os.pread(self._spool.fileno(), len(place), place.start)
            self.appendleft((data, ()))
        return data, fds

    def sent(self, count: int) -> bool:
        """So many bytes of the front have gone, with its files. True if that was all of it."""
        data, fds = self.front()
        close_all(fds)
        self.size -= count + _FILE_BYTES * len(fds)
        self.spooling = False
        if count < len(data):
            self[0] = memoryview(data)[count:], ()
            return False
        self.popleft()
        if not self:
            self.discard()
        return True

    def discard(self) -> None:
        while self:
            close_all(self.pop()[1])
        if self._spool is not None:
            self._spool.close()
        self.size, self._spool, self._spooled = 0, None, 0
        self.spooling = self._full = False


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
