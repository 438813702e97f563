"""Memory that processes share through a file with no name, so it cannot outlive them."""

import fcntl
import mmap
import os
import sys
from collections.abc import Iterable

# Below this, copying bytes through a socket is as quick, and holds no file open.
MIN_REGION_BYTES = 1024 * 1024


class Region:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._shared: mmap.mmap | None = None

    @classmethod
    def create(cls) -> "Region":
        if sys.platform == "linux":
            return cls(os.memfd_create("ebbtide"))
        import tempfile

        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def __len__(self) -> int:
        return os.fstat(self.fd).st_size

    def write(self, offset: int, chunks: Iterable[bytes | memoryview]) -> None:
        for chunk in chunks:
            view = memoryview(chunk)
            while view:
                written = os.pwrite(self.fd, view, offset)
                view, offset = view[written:], offset + written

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
