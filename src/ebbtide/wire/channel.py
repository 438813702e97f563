"""A blocking connection, for processes that run no event loop."""

import mmap
import os
import select
import socket
from collections import deque
from typing import Any

from ebbtide.wire.frames import Parser

_READ_BYTES = 1024 * 1024
_FD_BYTES = 4
_ANCILLARY_BYTES = socket.CMSG_SPACE(16 * _FD_BYTES)


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self.sock = sock
        self.fds: deque[int] = deque()  # Files that came with messages, in their order.
        self._scratch = memoryview(mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE))
        self._parser = Parser()
        # A thread blocked in `recv` is also woken whenever the peer reads; one in `poll` is not.
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)

    def receive(self, timeout_s: float | None = None) -> list[Any] | None:
        """The messages that one read completes, or None once the peer has gone."""
        if not self._poller.poll(timeout_s and 1000 * timeout_s):
            return []
        try:
            size = receive_with_files(self.sock, self._scratch, self.fds)
        except ConnectionError:
            return None
        return self._parser.feed(self._scratch[:size]) if size else None


def receive_with_files(sock: socket.socket, buffer: memoryview, fds: deque[int]) -> int:
    size, ancillary, _, _ = sock.recvmsg_into((buffer,), _ANCILLARY_BYTES)
    for _, _, data in ancillary:
        for fd in memoryview(data).cast("i"):
            os.set_inheritable(fd, False)
            fds.append(fd)
    return size
