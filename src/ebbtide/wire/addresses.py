"""Addresses, and the sockets that listen on or connect to them.

An address is HOST:PORT, or @NAME for a socket in Linux's abstract namespace, which is private to
the machine and leaves no file behind.
"""

import ipaddress
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

DEFAULT_PORT = 7711
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # For each host that means "every interface".
_BACKLOG = 4096


def split(address: Any, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    try:
        parts = urlsplit(address.strip() if "://" in address else f"//{address.strip()}")
        host, port = parts.hostname, parts.port
    except (ValueError, AttributeError, TypeError):
        host = port = None
    if not host or not all(0 < len(label) < 64 for label in host.removesuffix(".").split(".")):
        raise ValueError(f"an address looks like HOST:PORT, not {address!r}")
    return host, default_port if port is None else port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def means_loopback(host: str) -> bool:
    """For a name too. Any but `localhost` could come to mean any address."""
    try:
        return host == "localhost" or is_loopback(host)
    except ValueError:
        return False


def several(text: object) -> list[str]:
    """A head's addresses, from a list or from text with commas."""
    found = (
        list(text)
        if isinstance(text, list | tuple)
        else text.split(",")
        if isinstance(text, str)
        else [text]
    )
    return [join(*split(address)) for address in found or [""]]


def listen(address: str) -> socket.socket:
    if address.startswith("@"):
        return socket.create_server(f"\0{address[1:]}", family=socket.AF_UNIX, backlog=_BACKLOG)
    host, port = split(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)


def of(listener: socket.socket) -> str:
    name = listener.getsockname()
    return f"@{name[1:].decode()}" if listener.family == socket.AF_UNIX else join(*name[:2])


def from_this_machine(listener: socket.socket) -> str:
    host, port = split(of(listener))
    return join(LOOPBACK_OF.get(host, host), port)


def reachable(address: str, via: str) -> str:
    """A listener on every interface of the machine at `via` is reached by that machine's host."""
    host, _, port = address.rpartition(":")
    everywhere = host.strip("[]") in LOOPBACK_OF and port.isdecimal() and len(port) <= 5
    return join(split(via)[0], int(port)) if everywhere else address


def tune(sock: socket.socket, dialing: bool) -> None:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A peer whose machine vanishes sends no reset. The kernel notices within a minute.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009
        for option, value in ((idle, 20), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        if (
            dialing and sys.platform == "linux"
        ):  # Heads and nodes always read; a client may be stuck.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 50_000)
