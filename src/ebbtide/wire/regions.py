"""Memory that processes share through a file with no name, so it cannot outlive them."""

import mmap
import os
import sys


class Region:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls, size: int) -> "Region":
        if sys.platform == "linux":
            region = cls(os.memfd_create("ebbtide"))
        else:
            import tempfile

            with tempfile.TemporaryFile() as file:
                region = cls(os.dup(file.fileno()))
        os.ftruncate(region.fd, size)
        return region

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            written = os.pwrite(self.fd, view, offset)
            view, offset = view[written:], offset + written

    def view(self) -> mmap.mmap:
        """A private view: pages are shared until they are written to."""
        return mmap.mmap(self.fd, 0, access=mmap.ACCESS_COPY)

    def __del__(self, close: object = os.close) -> None:
        close(self.fd)  # type: ignore[operator]
