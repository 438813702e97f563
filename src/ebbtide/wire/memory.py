"""Where a client keeps its large values, and a worker its large results.

On Linux that is shared memory, which others on the same machine map without a copy. Fresh pages
cost more than filling them, so for a moment a region is kept for the next value.
"""

import contextlib
import mmap
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator

from ebbtide.wire.huge_pages import allocate
from ebbtide.wire.packing import PIECE_BYTES, Parts
from ebbtide.wire.regions import MIN_REGION_BYTES, Region

MAX_REGIONS = 64  # Each holds a file open. Further values are kept as bytes.
MAX_SPARES = 4
SPARE_S = 1.0
_SPARE_S_PER_BYTE = 5 / 2**30  # Calls with larger values come further apart.

_borrowed: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Memory:
    def __init__(self) -> None:
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self._spares: deque[tuple[Region, float]] = deque(maxlen=MAX_SPARES)

    def copy(self, parts: Parts) -> bytes | Region:
        return self.share(parts) or b"".join(parts.chunks)

    def share(self, parts: Parts) -> Region | None:
        if sys.platform != "linux" or parts.size < MIN_REGION_BYTES:
            return None
        region = self._unused_spare()
        if region is None and len(self._regions) >= MAX_REGIONS:
            return None
        if region is None:
            self._regions.add(region := Region.create(parts.size))
        else:
            region.resize(parts.size)
        region.write(0, parts.chunks)
        return region

    def _unused_spare(self) -> Region | None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spares)):
                spare = self._spares.popleft()
                if not spare[0].in_use():
                    return spare[0]
                self._spares.append(spare)
        return None

    def recycle(self, region: Region) -> None:
        self._spares.append(
            (region, time.monotonic() + max(SPARE_S, len(region) * _SPARE_S_PER_BYTE))
        )

    def expire(self) -> bool:
        """Drop spares that nothing has wanted. True if some remain."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spares)):
                if (spare := self._spares.popleft())[1] > time.monotonic():
                    self._spares.append(spare)
        return bool(self._spares)

    def close(self) -> None:
        """Keep no spare from now on, since nothing would expire it."""
        self._spares = deque(maxlen=0)


def adopt(loan: Region, most: int = MAX_REGIONS, to_change: bool = True) -> bytearray | mmap.mmap:
    """Its bytes, to keep. A mapping holds a file open, so past the `most` they are copied."""
    if len(_borrowed) < most:
        with contextlib.suppress(OSError):
            _borrowed.add(view := loan.private_view() if to_change else loan.view())
            return view
    own, offset = allocate(len(loan)), 0
    while count := os.preadv(loan.fd, [memoryview(own)[offset:]], offset):
        offset += count
    return own


def read(loan: Region) -> Iterator[bytes]:
    for offset in range(0, len(loan), PIECE_BYTES):
        yield os.pread(loan.fd, PIECE_BYTES, offset)
