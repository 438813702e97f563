"""Addresses, and the sockets that listen on or connect to them.

An address is HOST:PORT, or @NAME for a socket in Linux's abstract namespace, which is private to
the machine and leaves no file behind.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

DEFAULT_PORT = 7711
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # For each host that means "every interface".
_BACKLOG = 4096


def split(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address.strip() if "://" in address else f"//{address.strip()}")
        host, port = parts.hostname, parts.port
    except (ValueError, AttributeError, TypeError):
        host = port = None
    if not host:
        raise ValueError(f"an address looks like HOST:PORT, not {address!r}")
    return host, DEFAULT_PORT if port is None else port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def listen(address: str) -> socket.socket:
    if address.startswith("@"):
        return socket.create_server(f"\0{address[1:]}", family=socket.AF_UNIX, backlog=_BACKLOG)
    host, port = split(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def of(listener: socket.socket) -> str:
    name = listener.getsockname()
    return f"@{name[1:].decode()}" if listener.family == socket.AF_UNIX else join(*name[:2])


def reachable(address: str, via: str) -> str:
    """A listener on every interface of the machine at `via` is reached by that machine's host."""
    if address.startswith("@"):
        return address
    host, port = split(address)
    return join(split(via)[0], port) if host in LOOPBACK_OF else address


def tune(sock: socket.socket) -> None:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A peer whose machine vanishes sends no reset. The kernel notices within two minutes.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009
        for option, value in ((idle, 60), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 6)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
