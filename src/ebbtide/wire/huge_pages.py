"""Huge pages, which Linux by default gives only to those who ask.

Filling, mapping and freeing them takes a quarter of the time that small pages do.
"""

import contextlib
import functools
import mmap
import os
import sys
from typing import Any

HUGE_PAGE_BYTES = 2 * 1024 * 1024
_MAP_ABOVE_BYTES = 4 * 1024 * 1024  # A mapping needs no clearing first, unlike a bytearray.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Since Linux 6.1. It is advice: if it is refused, the pages are small.


def allocate(size: int) -> bytearray | mmap.mmap:
    if size < _MAP_ABOVE_BYTES:
        return bytearray(size)
    memory = _reserve(size)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def back(fd: int, start: int, end: int) -> None:
    """Ask for huge pages under this part of a file, which must be aligned and still unwritten."""
    import ctypes

    libc, length = _libc(), end - start
    for offset in range(start, end, HUGE_PAGE_BYTES):
        os.pwrite(fd, b"\0", offset)  # The kernel collapses no range that is wholly a hole.
    # The mapping must be aligned too, so it is laid over a larger one, and goes with that.
    with contextlib.suppress(OSError), _reserve(length + HUGE_PAGE_BYTES) as space:
        address = ctypes.addressof(ctypes.c_char.from_buffer(space))
        address += -address % HUGE_PAGE_BYTES
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(address, length, protection, flags, fd, start) == address:
            libc.madvise(address, length, _MADV_COLLAPSE)


def _reserve(length: int) -> mmap.mmap:
    return mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)


@functools.cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_long, c_size_t, c_void_p

    libc = CDLL(None)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    libc.mmap.restype = c_void_p
    libc.madvise.argtypes = c_void_p, c_size_t, c_int
    return libc
