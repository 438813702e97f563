"""The lives of clients as the head sees them: greeting, demand, absence and the end of a root."""

from typing import Any

from msgspec import structs

from ebbtide.head.actors import Actors
from ebbtide.head.desk import Desk
from ebbtide.head.groups import Groups
from ebbtide.head.owners import Owner
from ebbtide.head.peers import Peers
from ebbtide.head.residents import Residents
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import NEVER, Peer, ProtocolError
from ebbtide.model.shape import root_of
from ebbtide.model.virtual import title

# A client that is stuck stops restating its demand, which is then set aside so that it holds up
# nobody. Its running calls go on.
DEMAND_EXPIRES_S = 4 * m.DEMAND_BEAT_S


class Clients:
    def __init__(self, peers: Peers, actors: Actors, groups: Groups, desk: Desk) -> None:
        self._peers = peers
        self._desk = desk
        self._residents: tuple[Residents[Any], ...] = (actors, groups)
        self._owners = actors.owners
        self._scheduler = actors.scheduler
        self._membership = actors.membership
        self._settings = actors.membership.settings
        self._demand_expires: dict[str, float] = {}  # Soonest first.

    def greet(
        self, peer: Peer, principal: Principal, hello: m.Hello, welcome: m.Welcome, now: float
    ) -> None:
        name, root, owners = hello.client, root_of(hello.client), self._owners
        if refusal := _refusal(principal, hello):
            self._peers.turn_away(peer, refusal)
            return
        team = principal.cluster.partition("/")[0]
        if hello.cluster is not None:
            principal = principal._replace(cluster=hello.cluster)
        if old := owners.get(name):  # It has given up on a connection that still looks open.
            self._peers.close(old.peer)
            self.left(old, now, for_good=False)
        self._peers.parties[peer] = owners[name] = Owner(name, peer, principal, hello.upload, team)
        owners.away.pop(name, None)
        if root not in owners.roots and root != name:
            owners.away[root] = now + 3 * self._settings.client_timeout, set()
        owners.add_root(root, principal)
        owners.tell(name, welcome)
        for node in hello.routes:
            if node in self._membership.sessions:
                owners.route(name, node)
            else:
                owners.tell(name, m.NodeGone(node, "it left while the head was out of touch"))

    def hear(self, owner: Owner, message: m.Message, now: float) -> None:
        if isinstance(message, m.Demand):
            self._consider_demand(owner, message, now)
        elif isinstance(message, m.Heard):
            self._owners.tell(owner.id, message)
        elif isinstance(message, m.Watch):
            self._desk.kind_of(message.resident).watch(message.resident, owner.id)
        elif isinstance(message, m.Question):
            self._desk.hear(owner, message, now)
        elif isinstance(message, m.Bye):
            self._peers.close(owner.peer)
            self.left(owner, now, for_good=True)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _consider_demand(self, owner: Owner, demand: m.Demand, now: float) -> None:
        refusals, wants = {}, demand.wants
        for want in wants:
            if want.shape.cluster != owner.principal.cluster:
                want.shape = structs.replace(want.shape, cluster=owner.principal.cluster)
            if owner.principal.role == "read-only":
                refusals[want.shape_id] = f"the token {owner.principal.user!r} is read-only"
            elif refusal := self._desk.group_refusal(want.shape.group, owner):
                refusals[want.shape_id] = refusal
        if refusals:
            self._owners.tell(owner.id, m.Forbidden(refusals))
        allowed = [want for want in wants if want.shape_id not in refusals]
        self._set_demand(owner.id, allowed, now, demand.keep_unfit)

    def _set_demand(
        self, owner: str, wants: list[m.Want], now: float, keep_unfit: bool = False
    ) -> None:
        self._scheduler.set_demand(owner, wants, now, keep_unfit)
        self._demand_expires.pop(owner, None)
        if wants or keep_unfit:
            self._demand_expires[owner] = now + DEMAND_EXPIRES_S

    def left(self, owner: Owner, now: float, for_good: bool) -> None:
        del self._owners[owner.id]
        self._set_demand(owner.id, [], now)
        for name in owner.watching:
            del self._desk.kind_of(name).all[name].watchers[owner.id]
        grace_s = self._settings.client_timeout if self._settings.durable and not for_good else 0.0
        self._owners.away[owner.id] = now + grace_s, set(owner.routes)

    # Decisions

    def decide(self, now: float) -> None:
        while self._next_expiry() <= now:
            self._set_demand(next(iter(self._demand_expires)), [], now)
        for name, (until, nodes) in list(self._owners.away.items()):
            if until <= now:
                del self._owners.away[name]
                if name in self._owners.roots:
                    self._root_gone(name, now)
                else:
                    self._tell_nodes(nodes, m.OwnerGone(name))
        for residents in self._residents:
            while residents.ended_roots:
                self._root_gone(residents.ended_roots.pop(), now)

    @property
    def wake_at(self) -> float:
        away_until = min((until for until, _ in self._owners.away.values()), default=NEVER)
        return min(away_until, self._next_expiry())

    def _next_expiry(self) -> float:
        return next(iter(self._demand_expires.values()), NEVER)

    def _root_gone(self, root: str, now: float) -> None:
        for owner in [owner for name, owner in self._owners.items() if root_of(name) == root]:
            self._peers.turn_away(owner.peer, "its root client has gone")
            self.left(owner, now, for_good=True)
        for residents in self._residents:
            residents.root_gone(root, now)
        self._tell_nodes(self._owners.remove_root(root).nodes, m.OwnerGone(root))

    def _tell_nodes(self, nodes: set[str], message: m.Message) -> None:
        for node in sorted(nodes & self._membership.sessions.keys()):
            self._membership.tell(node, message)


def _refusal(principal: Principal, hello: m.Hello) -> str | None:
    if principal.role in ("node", "manager") or not may_act_as(principal, root_of(hello.client)):
        return f"a {principal.role} token cannot be used as this client"
    if hello.cluster not in (None, principal.cluster) and (principal.cluster or principal.scope):
        return f"its token is confined to {title(principal.cluster)}"
    return None


def may_act_as(principal: Principal, root: str) -> bool:
    """A root client's id starts with its user's name, so nobody can take over another's."""
    if principal.scope is not None:
        return root == principal.scope and principal.role != "node"
    user, _, rest = root.partition("@")
    return user == principal.user and rest.isascii() and rest.isalnum()
