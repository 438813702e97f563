"""The contract between a state machine and the shell, real or simulated, that runs it.

Events only record facts. `advance` then decides, and returns what the shell must carry out.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from ebbtide.model.credentials import Principal
from ebbtide.model.messages import Message

Peer = int | str
HEAD: Peer = "head"
NEVER = math.inf


class Command(Struct, gc=False):
    pass


class Send(Command):
    peer: Peer
    message: Message


class Close(Command):
    """Close a connection once what was sent is written. No `disconnected` event follows."""

    peer: Peer


class Exit(Command):
    reason: str
    planned: bool
    denied: bool = False  # Its token was turned down.


class ProtocolError(Exception):
    """A peer sent something that it never should. The shell drops its connection."""


class Machine(ABC):
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.wake_at = NEVER

    @abstractmethod
    def receive(self, peer: Peer, messages: list[Any], now: float) -> None: ...

    @abstractmethod
    def disconnected(self, peer: Peer, now: float) -> None: ...

    @abstractmethod
    def decide(self, now: float) -> None:
        """Act on the facts recorded so far, and set `wake_at`."""

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        """For a machine that accepts connections: a token's verifier, and who holds it."""
        return None

    def admitted(self, peer: Peer, principal: Principal) -> None:  # noqa: B027
        """A connection has been accepted, and has proved its token."""

    def advance(self, now: float) -> list[Command]:
        self.decide(now)
        commands = self.commands.copy()
        self.commands.clear()  # In place: the parts of a machine share this list.
        return commands

    def send(self, peer: Peer, message: Message) -> None:
        self.commands.append(Send(peer, message))
