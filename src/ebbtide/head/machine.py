"""The head's state machine: who is connected, what they ask for, and one pass that decides."""

from typing import Any

from msgspec import Struct, field

from ebbtide.head.membership import Departure, Membership, Session
from ebbtide.head.reports import Reports
from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.machine import Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeState, check_limits
from ebbtide.scaling.fleet import Fleet, Member, Pool
from ebbtide.scheduling.ledger import Lease
from ebbtide.scheduling.scheduler import Scheduler

# A client restates its demand at this interval. One that is stuck stops, and after a few missed
# beats its demand is set aside, so that it holds up nobody. Its running calls go on.
DEMAND_BEAT_S = 0.5
DEMAND_EXPIRES_S = 4 * DEMAND_BEAT_S


class Owner(Struct, eq=False):
    """A connected client."""

    id: str
    peer: Peer
    routes: set[str] = field(default_factory=set)
    drains: dict[str, list[int]] = field(default_factory=dict)  # Open questions, by node.
    awaiting_minimum: list[int] = field(default_factory=list)


class HeadMachine(Machine):
    def __init__(self, cluster_id: str, settings: HeadSettings, now: float) -> None:
        super().__init__()
        self._settings = settings
        self.scheduler = Scheduler()
        self.fleet = Fleet(cluster_id, now)
        self.membership = Membership(self.fleet, self.scheduler, settings, self.commands)
        self.reports = Reports(self.fleet, self.scheduler, self.membership)
        self.owners: dict[str, Owner] = {}
        self._peers: dict[Peer, Owner | Session | Pool] = {}
        self._demand_expires: dict[str, float] = {}  # Soonest first.
        self._questions: list[tuple[Owner, m.Question]] = []

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            match self._peers.get(peer), message:
                case Session() as session, m.Heartbeat():
                    if session.member.id in self.membership.sessions:
                        self.membership.heartbeat(session, message, now)
                case Owner() as owner, m.Demand(wants):
                    self._set_demand(owner.id, wants, now)
                case Owner() as owner, m.Question():
                    self._questions.append((owner, message))
                case None | Pool(), m.Offer():
                    self._peers[peer] = self.membership.offer(peer, message, now)
                case None, m.Hello(client) if client not in self.owners:
                    self._peers[peer] = self.owners[client] = Owner(client, peer)
                    self.send(peer, m.Welcome(client, DEMAND_BEAT_S, self._settings.fit_timeout))
                case None, m.Join(info):
                    joined = self.membership.join(peer, info, now)
                    if joined is None:
                        return
                    self._peers[peer] = joined
                case _:
                    raise ProtocolError(f"unexpected {type(message).__name__}")

    def disconnected(self, peer: Peer, now: float) -> None:
        match self._peers.pop(peer, None):
            case Owner() as owner:
                del self.owners[owner.id]
                self._set_demand(owner.id, [], now)
                for node in sorted(owner.routes & self.membership.sessions.keys()):
                    self.membership.tell(node, m.OwnerGone(owner.id))
            case Session() as session if session.member.id in self.membership.sessions:
                self.membership.lost(session, now)
            case Pool() as pool:
                pool.reachable = any(other is pool for other in self._peers.values())

    def refused(self, node: str, reason: str, now: float) -> None:
        """A peer that holds the token was turned away at the handshake."""
        self.membership.refused(node, reason, now)

    def decide(self, now: float) -> None:
        self.membership.sweep(now)
        while self._demand_expires and self._next_expiry() <= now:
            self._set_demand(next(iter(self._demand_expires)), [], now)
        self._grant(self.scheduler.place(now))
        questions, self._questions = self._questions, []
        for owner, question in questions:
            if owner.id in self.owners:
                self._answer(owner, question, now)
        for departure in self.membership.take_departures(now):
            self._announce(departure)
        self.membership.scale(now)
        self._tell_owners()
        # An answer can change what is on offer, and that needs one more pass.
        self.wake_at = now if questions else min(self.scheduler.wake_at, self.membership.wake_at)
        if self._demand_expires:
            self.wake_at = min(self.wake_at, self._next_expiry())

    def _next_expiry(self) -> float:
        return next(iter(self._demand_expires.values()))

    def _set_demand(self, owner: str, wants: list[m.Want], now: float) -> None:
        self.scheduler.set_demand(owner, wants, now)
        self._demand_expires.pop(owner, None)
        if wants:
            self._demand_expires[owner] = now + DEMAND_EXPIRES_S

    def _grant(self, leases: list[Lease]) -> None:
        self.membership.propose(leases)
        for lease in leases:
            owner, info = self.owners[lease.owner], self.fleet.members[lease.node].info
            if info is not None and lease.node not in owner.routes:
                owner.routes.add(lease.node)
                self.send(owner.peer, m.Route(lease.node, info.address))

    def _announce(self, gone: Departure) -> None:
        self._peers.pop(gone.peer, None)
        for owner in self.owners.values():
            if gone.node in owner.routes:
                owner.routes.remove(gone.node)
                self.send(owner.peer, m.NodeGone(gone.node, gone.reason))
            for question in owner.drains.pop(gone.node, ()):
                self.send(owner.peer, m.Answer(question, gone.report))

    def _tell_owners(self) -> None:
        for name in sorted(self.scheduler.verdicts_changed & self.owners.keys()):
            self.send(self.owners[name].peer, m.Unfit(self.scheduler.unfit(name)))
        self.scheduler.verdicts_changed.clear()
        failure = None
        for pool in dict.fromkeys(self.membership.failed_launches):
            failure = f"a node of type {pool.type.name} failed to start: {pool.error}"
            for name in sorted({request.owner for request in self.scheduler.waiting.values()}):
                self.send(self.owners[name].peer, m.Notice(failure))
        self.membership.failed_launches.clear()
        for owner in self.owners.values():
            if owner.awaiting_minimum and (failure or self._has_minimum()):
                while owner.awaiting_minimum:
                    self.send(owner.peer, m.Answer(owner.awaiting_minimum.pop(), error=failure))

    def _has_minimum(self) -> bool:
        pools = self.fleet.pools.values()
        return bool(pools) and all(len(p.having(NodeState.READY)) >= p.minimum for p in pools)

    def _answer(self, owner: Owner, question: m.Question, now: float) -> None:
        value: object = None
        try:
            match question:
                case m.GetStatus():
                    value = self.reports.summary(len(self.owners) - 1, now)
                case m.WhyShape(_, shape_id):
                    request = self.scheduler.requests.get((owner.id, shape_id))
                    value = request and self.reports.why_waiting(request, now)
                case m.WhyNode(_, node):
                    value = self.reports.why_here(self._member(node), now)
                case m.SetLimits(_, name, minimum, maximum):
                    check_limits(minimum, maximum)
                    pool = self._pool(name)
                    pool.minimum, pool.maximum = minimum, maximum
                case m.DrainNode(_, node, deadline_s):
                    member = self._member(node)
                    if member.state is NodeState.STOPPING:
                        raise ValueError(f"node {node} has already left")
                    owner.drains.setdefault(node, []).append(question.id)
                    return self.membership.drain(member, deadline_s, "a drain was asked for", now)
                case m.AwaitMinimum():
                    return owner.awaiting_minimum.append(question.id)
        except ValueError as error:
            return self.send(owner.peer, m.Answer(question.id, error=str(error)))
        self.send(owner.peer, m.Answer(question.id, value))

    def _member(self, node: str) -> Member:
        if node not in self.fleet.members:
            raise ValueError(f"there is no node {node!r}")
        return self.fleet.members[node]

    def _pool(self, name: str) -> Pool:
        if name not in self.fleet.pools:
            raise ValueError(f"there is no node type {name!r}")
        return self.fleet.pools[name]
