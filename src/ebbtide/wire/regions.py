"""Memory that processes share through a file with no name, so it cannot outlive them."""

import fcntl
import mmap
import os
import sys
from collections.abc import Iterable

from ebbtide.wire import huge_pages

# Below this, copying bytes through a socket is as quick, and holds no file open.
MIN_REGION_BYTES = 256 * 1024
# Pages are cleared this many at a time, so that they are still in the cache when they are filled.
_STRIDE_BYTES = 4 * huge_pages.HUGE_PAGE_BYTES


class Region:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._shared: mmap.mmap | None = None
        self._size = self._backed = 0  # As its writer set it, and as far as it has pages.

    @classmethod
    def create(cls, size: int) -> "Region":
        if sys.platform == "linux":
            region = cls(os.memfd_create("ebbtide"))
        else:
            import tempfile

            with tempfile.TemporaryFile() as file:
                region = cls(os.dup(file.fileno()))
        region.resize(size)
        return region

    def __len__(self) -> int:
        return os.fstat(self.fd).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self._size, self._backed = size, min(self._backed, size)

    def write(self, offset: int, chunks: Iterable[bytes | memoryview]) -> None:
        """Front to back, and within the size that was set."""
        for chunk in chunks:
            view = memoryview(chunk)
            while view:
                if offset >= self._backed:
                    self._back(offset)
                written = os.pwrite(self.fd, view[: self._backed - offset], offset)
                view, offset = view[written:], offset + written

    def _back(self, offset: int) -> None:
        if offset >= self._size:
            raise ValueError(f"a write goes past the end of a region of {self._size:,} bytes")
        start = offset + -offset % huge_pages.HUGE_PAGE_BYTES
        self._backed = min(start + _STRIDE_BYTES, self._size)
        end = self._backed - self._backed % huge_pages.HUGE_PAGE_BYTES
        if sys.platform == "linux" and start < end:
            huge_pages.back(self.fd, start, end)

    def first_byte(self) -> bytes:
        return os.pread(self.fd, 1, 0)

    def view(self) -> mmap.mmap:
        """The same read-only view each time, so that its pages are mapped once."""
        if self._shared is None:
            self._shared = mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ)
        return self._shared

    def private_view(self) -> mmap.mmap:
        """Pages are shared until they are written to."""
        return mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY)

    def lend(self) -> "Region":
        """A read-only opening of the file, to send. Its lock lasts for as long as any process
        has it open or mapped, so `in_use` needs nobody's word. Linux only."""
        loan = Region(os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY))
        fcntl.flock(loan.fd, fcntl.LOCK_SH)
        return loan

    def in_use(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return False

    def __del__(self, close: object = os.close) -> None:
        close(self.fd)  # type: ignore[operator]
