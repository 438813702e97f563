"""The clients that are connected, and which nodes each has been pointed to."""

from msgspec import Struct, field

from ebbtide.model import messages as m
from ebbtide.model.machine import Command, Peer, Send
from ebbtide.model.shape import root_of
from ebbtide.scaling.fleet import Fleet


class Owner(Struct, eq=False):
    id: str
    peer: Peer
    routes: set[str] = field(default_factory=set)
    watching: set[str] = field(default_factory=set)
    drains: dict[str, list[int]] = field(default_factory=dict)  # Open questions, by node.


class Owners(dict[str, Owner]):
    def __init__(self, fleet: Fleet, commands: list[Command]) -> None:
        self._fleet = fleet
        self._commands = commands
        # For each root that is alive: the nodes where it or its nested clients may have workers.
        self.roots: dict[str, set[str]] = {}

    def tell(self, owner: str, message: m.Message) -> None:
        if owner in self:
            self._commands.append(Send(self[owner].peer, message))

    def route(self, name: str, node: str) -> None:
        owner, member = self.get(name), self._fleet.members.get(node)
        if owner and member and member.info and node not in owner.routes:
            owner.routes.add(node)
            self.roots.get(root_of(name), set()).add(node)
            self.tell(name, m.Route(node, member.info.address))

    def node_gone(self, node: str, reason: str) -> None:
        for nodes in self.roots.values():
            nodes.discard(node)
        for owner in self.values():
            if node in owner.routes:
                owner.routes.remove(node)
                self.tell(owner.id, m.NodeGone(node, reason))
