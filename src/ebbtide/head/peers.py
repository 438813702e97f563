"""The head's open connections: whose token each has proved, and what it has turned out to be."""

from ebbtide.head.membership import Session
from ebbtide.head.owners import Owner
from ebbtide.head.suppliers import Supplier
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import Close, Command, Peer, Send

Party = Owner | Session | Supplier


class Peers:
    def __init__(self, commands: list[Command]) -> None:
        self.principals: dict[Peer, Principal] = {}
        self.parties: dict[Peer, Party] = {}
        self._commands = commands

    def forget(self, peer: Peer) -> Party | None:
        self.principals.pop(peer, None)
        return self.parties.pop(peer, None)

    def close(self, peer: Peer) -> Party | None:
        self._commands.append(Close(peer))
        return self.forget(peer)

    def turn_away(self, peer: Peer, reason: str) -> Party | None:
        self._commands.append(Send(peer, m.Dismiss(reason, denied=True)))
        return self.close(peer)
