"""Opening a connection: TLS beyond loopback, and then each side proves the token.

The token is never sent, and the accepting side knows only a hash of it (the scheme is SCRAM's).
The records have fixed sizes and never change, so that any two versions can tell each other apart,
and so that nothing is parsed for a peer that has proved nothing.
"""

import asyncio
import contextlib
import hashlib
import hmac
import os
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from ebbtide.model import messages
from ebbtide.model.credentials import Principal, Token
from ebbtide.model.errors import AuthError, ClusterUnavailable, VersionMismatch
from ebbtide.wire import addresses, sockets, tls

ACCEPT_TIMEOUT_S = 5.0
CONNECT_TIMEOUT_S = 20.0
# Set it to 1 to encrypt on loopback too, wherever the token has a pin.
ALWAYS_TLS_VARIABLE = "EBBTIDE_TLS"
RELAYED = b"\1"

_MAGIC = b"ebbtide\n"
_TLS_RECORD = 22
_NONCE_BYTES = 16
_CHALLENGE = struct.Struct("<8s16s")  # Magic, nonce.
_RESPONSE = struct.Struct("<16s32sHBB160s160s")  # Nonce, proof, versions, token's id, errand.
_VERDICT = struct.Struct("<32sHBB")  # Proof, versions.

Authenticate = Callable[[str], tuple[bytes, Principal] | None]


class Visitor(NamedTuple):
    sock: socket.socket
    principal: Principal
    errand: str  # For a relay: the node to reach, and as which root client.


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


def always_tls() -> bool:
    return os.environ.get(ALWAYS_TLS_VARIABLE) == "1"


def _sign(verifier: bytes, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(verifier, side + nonces, "sha256")


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


def _is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX or addresses.is_loopback(sock.getpeername()[0])


async def accept(
    sock: socket.socket,
    context: ssl.SSLContext | None,
    authenticate: Authenticate,
    refused: Callable[[Principal, str], None],
) -> Visitor | None:
    """Who the peer is, or None, with its socket closed. `refused` hears of wrong versions."""
    with contextlib.ExitStack() as unproven, contextlib.suppress(OSError):
        unproven.enter_context(sock)
        addresses.tune(sock, dialing=False)
        async with asyncio.timeout(ACCEPT_TIMEOUT_S):
            first = await sockets.attempt(sock, lambda: sock.recv(1, socket.MSG_PEEK))
            if context is not None and first == bytes([_TLS_RECORD]):
                secure = context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
                sock = unproven.enter_context(secure)
                await sockets.attempt(sock, secure.do_handshake)
            elif not _is_local(sock):
                return None
            visitor = await _examine(sock, authenticate, refused)
        if visitor is not None:
            unproven.pop_all()
        return visitor
    return None


async def _examine(
    sock: socket.socket, authenticate: Authenticate, refused: Callable[[Principal, str], None]
) -> Visitor | None:
    if await sockets.read(sock, len(_MAGIC)) != _MAGIC:
        return None
    challenge, ours = os.urandom(_NONCE_BYTES), Versions.ours()
    await sockets.write(sock, _CHALLENGE.pack(_MAGIC, challenge))
    nonce, proof, *theirs, name, errand = _RESPONSE.unpack(await sockets.read(sock, _RESPONSE.size))
    verifier, principal = authenticate(_text(name)) or (os.urandom(32), None)
    key = _xor(proof, _sign(verifier, b"dial", challenge + nonce))
    if not hmac.compare_digest(hashlib.sha256(key).digest(), verifier) or principal is None:
        await sockets.write(sock, bytes(_VERDICT.size))
        return None
    await sockets.write(sock, _VERDICT.pack(_sign(verifier, b"accept", challenge + nonce), *ours))
    try:
        Versions(*theirs).check(
            ours, "the node" if principal.role == "node" else "a peer", "the cluster"
        )
    except VersionMismatch as mismatch:
        refused(principal, str(mismatch))
        return None
    return Visitor(sock, principal, _text(errand))


async def dial(
    address: str,
    token: str,
    pickles: bool = True,
    errand: str = "",
    timeout_s: float = CONNECT_TIMEOUT_S,
) -> socket.socket:
    credential = Token.parse(token)
    try:
        with contextlib.ExitStack() as unproven:
            async with asyncio.timeout(timeout_s):
                sock = await _secure(address, credential.pin, unproven)
                await _prove(sock, address, credential, errand, Versions.ours(pickles))
                if errand:
                    await sockets.read(sock, len(RELAYED))
            unproven.pop_all()
    except OSError as error:
        reason = error.strerror or str(error) or f"no answer in {timeout_s:g} s"
        raise ClusterUnavailable(f"cannot reach {address}: {reason}") from None
    return sock


async def dial_any(heads: list[str], token: str, pickles: bool = True) -> socket.socket:
    """The first that answers, which is moved to the front. A standby head does not listen."""
    failures = []
    timeout_s = CONNECT_TIMEOUT_S if len(heads) == 1 else ACCEPT_TIMEOUT_S
    for _ in heads:
        try:
            return await dial(heads[0], token, pickles, timeout_s=timeout_s)
        except ClusterUnavailable as failure:
            failures.append(str(failure))
            heads.append(heads.pop(0))
    raise ClusterUnavailable("; ".join(failures))


async def _secure(address: str, pin: str, unproven: contextlib.ExitStack) -> socket.socket:
    for by_authority in (False, True)[: 1 + pin.endswith(tls.RENEWABLE)]:
        sock = unproven.enter_context(await sockets.connect(address))
        if _is_local(sock) and not (pin and always_tls() and address[0] != "@"):
            return sock
        if not pin:
            raise AuthError(
                f"the token has no pin, so it cannot be used beyond loopback, at {address}"
            )
        secure = tls.dialing(by_authority).wrap_socket(
            sock, server_hostname=addresses.split(address)[0], do_handshake_on_connect=False
        )
        with contextlib.suppress(ssl.SSLCertVerificationError):
            await sockets.attempt(unproven.enter_context(secure), secure.do_handshake)
            if by_authority or pin.startswith(tls.pin_of(secure.getpeercert(True) or b"")):
                return secure
        secure.close()
    raise AuthError(f"the certificate at {address} is not the one that the token pins")


async def _prove(
    sock: socket.socket, address: str, token: Token, errand: str, ours: Versions
) -> None:
    await sockets.write(sock, _MAGIC)
    magic, challenge = _CHALLENGE.unpack(await sockets.read(sock, _CHALLENGE.size))
    if magic != _MAGIC:
        raise ConnectionError("what listens there is not ebbtide")
    nonce = os.urandom(_NONCE_BYTES)
    proof = _xor(token.key, _sign(token.verifier, b"dial", challenge + nonce))
    name = token.id.encode(errors="replace") if token.secret else b""  # It may be all secret.
    await sockets.write(sock, _RESPONSE.pack(nonce, proof, *ours, name, errand.encode()))
    proof, *theirs = _VERDICT.unpack(await sockets.read(sock, _VERDICT.size))
    if not hmac.compare_digest(proof, _sign(token.verifier, b"accept", challenge + nonce)):
        raise AuthError(f"the cluster at {address} does not accept this token")
    ours.check(Versions(*theirs), "this process", f"the cluster at {address}")
