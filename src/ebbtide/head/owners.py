"""The clients that are connected or may come back, and which nodes each has been pointed to."""

from msgspec import Struct, field

from ebbtide.head.keyring import Keyring
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import Command, Peer, Send
from ebbtide.model.shape import root_of
from ebbtide.scaling.fleet import Fleet
from ebbtide.scheduling.ledger import Ledger


class Owner(Struct, eq=False):
    id: str
    peer: Peer
    principal: Principal
    upload: str | None
    team: str  # The virtual cluster that its token is confined to, or else the default one.
    routes: dict[str, int] = field(default_factory=dict)  # Each node's term, when it was told.
    watching: set[str] = field(default_factory=set)
    drains: dict[str, list[int]] = field(default_factory=dict)  # Open questions, by node.


class Root(Struct, eq=False):
    principal: Principal
    task_token: str
    nodes: set[str] = field(default_factory=set)  # Where it or its nested clients may have workers.


class Owners(dict[str, Owner]):
    def __init__(
        self, fleet: Fleet, ledger: Ledger, keyring: Keyring, commands: list[Command]
    ) -> None:
        self._fleet = fleet
        self._ledger = ledger
        self._keyring = keyring
        self._commands = commands
        self.roots: dict[str, Root] = {}
        # Those that are not connected: until when they may come back, and the nodes that they use.
        self.away: dict[str, tuple[float, set[str]]] = {}

    def add_root(self, root: str, principal: Principal) -> None:
        if root not in self.roots:
            self.roots[root] = Root(principal, self._keyring.for_tasks(principal, root))
            weight = self._keyring.weight(principal)
            self._ledger.enrol(root, principal.user, principal.cluster, weight)

    def remove_root(self, root: str) -> Root:
        self._ledger.disenrol(root)
        return self.roots.pop(root)

    def tell(self, owner: str, message: m.Message) -> None:
        if owner in self:
            self._commands.append(Send(self[owner].peer, message))

    def route(self, name: str, node: str) -> None:
        owner, member, root = self.get(name), self._fleet.members.get(node), root_of(name)
        if owner and member and member.info and owner.routes.get(node) != member.term:
            owner.routes[node] = member.term
            if root in self.roots:
                self.roots[root].nodes.add(node)
            token = self._keyring.pass_to(node, member.info.pin, owner.principal, root)
            self.tell(name, m.Route(node, member.info.address, token, member.term))

    def node_gone(self, node: str, reason: str) -> None:
        for root in self.roots.values():
            root.nodes.discard(node)
        for owner in self.values():
            if node in owner.routes:
                del owner.routes[node]
                self.tell(owner.id, m.NodeGone(node, reason))
