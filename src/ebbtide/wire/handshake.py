"""Opening a connection. Each side proves that it holds the token without sending it.

The three records have fixed sizes and never change, so that any two versions can tell each other
apart, and so that nothing is parsed for a peer that has proved nothing.
"""

import asyncio
import hmac
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from ebbtide.model import messages
from ebbtide.model.errors import AuthError, ClusterUnavailable, VersionMismatch
from ebbtide.wire import addresses

ACCEPT_TIMEOUT_S = 5.0
CONNECT_TIMEOUT_S = 20.0

_MAGIC = b"ebbtide\n"
_CHALLENGE = struct.Struct("<8s16s")  # Magic, nonce.
_RESPONSE = struct.Struct("<16s32sHBB64s")  # Nonce, proof, versions, the node's id if any.
_VERDICT = struct.Struct("<32sHBB")  # Proof, versions.


class Versions(NamedTuple):
    protocol: int
    major: int  # Zero for a peer that exchanges no pickles.
    minor: int

    @classmethod
    def ours(cls, pickles: bool = True) -> "Versions":
        return cls(messages.PROTOCOL, *(sys.version_info[:2] if pickles else (0, 0)))

    def check(self, other: "Versions", name: str, other_name: str) -> None:
        if self.protocol != other.protocol:
            mine, theirs = (f"ebbtide protocol {side.protocol}" for side in (self, other))
        elif self.major and other.major and self != other:
            mine, theirs = (f"Python {side.major}.{side.minor}" for side in (self, other))
        else:
            return
        raise VersionMismatch(f"{name} has {mine}, but {other_name} has {theirs}")


def _proof(token: str, role: bytes, challenge: bytes, nonce: bytes) -> bytes:
    return hmac.digest(token.strip().encode(), role + challenge + nonce, "sha256")


async def _read(sock: socket.socket, layout: struct.Struct) -> bytes:
    data = b""
    while len(data) < layout.size:
        more = await asyncio.get_running_loop().sock_recv(sock, layout.size - len(data))
        if not more:
            raise ConnectionResetError("the connection closed during the handshake")
        data += more
    return data


async def accept(sock: socket.socket, token: str, refused: Callable[[str, str], None]) -> bool:
    """Whether the peer may stay. `refused` hears of token holders with the wrong versions."""
    send = asyncio.get_running_loop().sock_sendall
    challenge, ours = os.urandom(16), Versions.ours()
    try:
        addresses.tune(sock)
        async with asyncio.timeout(ACCEPT_TIMEOUT_S):
            await send(sock, _CHALLENGE.pack(_MAGIC, challenge))
            nonce, proof, *theirs, name = _RESPONSE.unpack(await _read(sock, _RESPONSE))
            if not hmac.compare_digest(proof, _proof(token, b"dial", challenge, nonce)):
                await send(sock, bytes(_VERDICT.size))
                return False
            await send(sock, _VERDICT.pack(_proof(token, b"accept", challenge, nonce), *ours))
    except OSError:
        return False
    node = name.rstrip(b"\0").decode(errors="replace")
    try:
        Versions(*theirs).check(ours, "the node" if node else "a peer", "the cluster")
    except VersionMismatch as mismatch:
        refused(node, str(mismatch))
        return False
    return True


async def dial(address: str, token: str, node: str = "", pickles: bool = True) -> socket.socket:
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            sock = await connect(address)
            try:
                await _prove(sock, address, token, node, Versions.ours(pickles))
            except BaseException:
                sock.close()
                raise
    except OSError as error:
        reason = error.strerror or str(error) or f"no answer in {CONNECT_TIMEOUT_S:g} s"
        raise ClusterUnavailable(f"cannot reach {address}: {reason}") from None
    return sock


async def connect(address: str) -> socket.socket:
    loop = asyncio.get_running_loop()
    targets: list[tuple[int, str | tuple[object, ...]]]
    if address.startswith("@"):
        targets = [(socket.AF_UNIX, f"\0{address[1:]}")]
    else:
        found = await loop.getaddrinfo(*addresses.split(address), type=socket.SOCK_STREAM)
        targets = [(family, target) for family, _, _, _, target in found]
    while True:
        family, target = targets.pop(0)
        sock = socket.socket(family)
        try:
            addresses.tune(sock)
            await loop.sock_connect(sock, target)
        except BaseException as error:
            sock.close()
            if not targets or not isinstance(error, OSError):
                raise
        else:
            return sock


async def _prove(sock: socket.socket, address: str, token: str, node: str, ours: Versions) -> None:
    magic, challenge = _CHALLENGE.unpack(await _read(sock, _CHALLENGE))
    if magic != _MAGIC:
        raise ConnectionError("what listens there is not ebbtide")
    nonce = os.urandom(16)
    response = _RESPONSE.pack(nonce, _proof(token, b"dial", challenge, nonce), *ours, node.encode())
    await asyncio.get_running_loop().sock_sendall(sock, response)
    proof, *theirs = _VERDICT.unpack(await _read(sock, _VERDICT))
    if not hmac.compare_digest(proof, _proof(token, b"accept", challenge, nonce)):
        raise AuthError(f"the token is not the one that the cluster at {address} holds")
    ours.check(Versions(*theirs), "this process", f"the cluster at {address}")
