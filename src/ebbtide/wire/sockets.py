"""Connecting, reading and writing on the event loop, for plain and TLS sockets alike."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from ebbtide.wire import addresses

T = TypeVar("T")


async def connect(address: str) -> socket.socket:
    loop = asyncio.get_running_loop()
    targets: list[tuple[int, str | tuple[object, ...]]]
    if address.startswith("@"):
        targets = [(socket.AF_UNIX, f"\0{address[1:]}")]
    else:
        try:
            found = await loop.getaddrinfo(*addresses.split(address), type=socket.SOCK_STREAM)
        except ValueError as error:  # It may have come from a peer.
            raise OSError(str(error)) from None
        targets = [(family, target) for family, _, _, _, target in found]
    while True:
        family, target = targets.pop(0)
        sock = socket.socket(family)
        try:
            addresses.tune(sock, dialing=True)
            await loop.sock_connect(sock, target)
        except BaseException as error:
            sock.close()
            if not targets or not isinstance(error, OSError):
                raise
        else:
            return sock


async def attempt(sock: socket.socket, operation: Callable[[], T], writes: bool = False) -> T:
    """Repeat an operation until it no longer has to wait."""
    while True:
        try:
            return operation()
        except BlockingIOError:
            to_write = writes
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wait:
            to_write = isinstance(wait, ssl.SSLWantWriteError)
        await ready(sock, to_write)


async def ready(sock: socket.socket, to_write: bool = False) -> None:
    loop, fd, event = asyncio.get_running_loop(), sock.fileno(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


async def read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await attempt(sock, lambda: sock.recv(size - len(data)))):  # noqa: B023
            raise ConnectionResetError("the connection closed during the handshake")
        data += more
    return data


async def write(sock: socket.socket, data: bytes) -> None:
    while data:
        data = data[await attempt(sock, lambda: sock.send(data), writes=True) :]  # noqa: B023
