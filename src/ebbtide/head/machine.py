"""The head's state machine: who is connected, what they ask for, and one pass that decides."""

from typing import Any

from ebbtide.head.actors import Actors
from ebbtide.head.groups import Groups
from ebbtide.head.membership import Departure, Membership, Session
from ebbtide.head.owners import Owner, Owners
from ebbtide.head.reports import Reports
from ebbtide.head.residents import Residents
from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.errors import NotFound, Refused
from ebbtide.model.machine import NEVER, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeState, check_limits
from ebbtide.model.shape import root_of
from ebbtide.scaling import autoscaler
from ebbtide.scaling.fleet import Fleet, Member, Pool
from ebbtide.scheduling import deadlock
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A client restates its demand at this interval. One that is stuck stops, and after a few missed
# beats its demand is set aside, so that it holds up nobody. Its running calls go on.
DEMAND_BEAT_S = 0.5
DEMAND_EXPIRES_S = 4 * DEMAND_BEAT_S
# Work that has held nothing for this long is checked for whether it ever can.
STUCK_AFTER_S = 1.0
CONTENTION_EVERY_S = 0.25

_LATER = object()  # In place of an answer that is not known yet.


class HeadMachine(Machine):
    def __init__(self, cluster_id: str, settings: HeadSettings, now: float) -> None:
        super().__init__()
        self._settings = settings
        self.scheduler = Scheduler()
        self.fleet = Fleet(cluster_id, now)
        self.membership = Membership(self.fleet, self.scheduler, settings, self.commands)
        self.owners = Owners(self.fleet, self.commands)
        self.actors = Actors(self.scheduler, self.membership, self.owners)
        self.groups = Groups(self.actors, self.fleet)
        self.reports = Reports(self.fleet, self.actors, self.groups)
        self._residents: tuple[Residents[Any], ...] = (self.actors, self.groups)
        self._peers: dict[Peer, Owner | Session | Pool] = {}
        self._demand_expires: dict[str, float] = {}  # Soonest first.
        self._queries: list[tuple[Owner, m.Question]] = []
        self._awaiting_minimum: list[tuple[str, int]] = []
        self._stuck_check_at = self._contention_at = 0.0

    # Events

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            party = self._peers.get(peer)
            if isinstance(party, Owner):
                self._from_client(party, message, now)
            elif isinstance(party, Session):
                self._from_node(party, message, now)
            elif isinstance(message, m.Offer):
                self._peers[peer] = self.membership.offer(peer, message, now)
            elif party is None and isinstance(message, m.Hello):
                self._greet(peer, message.client)
            elif party is None and isinstance(message, m.Join):
                if (joined := self.membership.join(peer, message.node, now)) is None:
                    return
                self._peers[peer] = joined
            else:
                raise ProtocolError(f"unexpected {type(message).__name__}")
            self._settle_vacated(now)

    def _greet(self, peer: Peer, client: str) -> None:
        if client in self.owners:
            raise ProtocolError(f"{client} is already connected")
        self._peers[peer] = self.owners[client] = Owner(client, peer)
        if client == root_of(client):
            self.owners.roots[client] = set()
        self.send(peer, m.Welcome(client, DEMAND_BEAT_S, self._settings.fit_timeout))

    def _from_node(self, session: Session, message: m.Message, now: float) -> None:
        if session.member.id not in self.membership.sessions:
            return
        if isinstance(message, m.Heartbeat):
            self.membership.heartbeat(session, message, now)
        elif isinstance(message, m.ActorStarted | m.ActorDied | m.ActorPacked):
            self.actors.hear(message, now)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _from_client(self, owner: Owner, message: m.Message, now: float) -> None:
        if isinstance(message, m.Demand):
            self._set_demand(owner.id, message.wants, now)
        elif isinstance(message, m.Watch):
            self._kind_of(message.resident).watch(message.resident, owner.id)
        elif isinstance(message, m.RemoveGroup):
            if group := self.groups.all.get(message.group):
                self.groups.end(group, f"{group.id} has been removed", now)
        elif isinstance(message, m.GetStatus | m.WhyShape | m.WhyNode | m.WhyResident):
            self._queries.append((owner, message))  # Answered after the next pass.
        elif isinstance(message, m.Question):
            self._answer(owner, message, now)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def disconnected(self, peer: Peer, now: float) -> None:
        match self._peers.pop(peer, None):
            case Owner() as owner:
                self._owner_gone(owner, now)
            case Session() as session if session.member.id in self.membership.sessions:
                self.membership.lost(session, now)
            case Pool() as pool:
                pool.reachable = any(other is pool for other in self._peers.values())
        self._settle_vacated(now)

    def refused(self, node: str, reason: str, now: float) -> None:
        """A peer that holds the token was turned away at the handshake."""
        self.membership.refused(node, reason, now)

    def found_dead(self, node: str) -> None:
        """A probe was refused, so the node's process has ended."""
        self.membership.unfenced.pop(node, None)

    def _owner_gone(self, owner: Owner, now: float) -> None:
        del self.owners[owner.id]
        self._set_demand(owner.id, [], now)
        for name in owner.watching:
            del self._kind_of(name).all[name].watchers[owner.id]
        if owner.id in self.owners.roots:
            self._root_gone(owner.id, now)
        else:
            self._tell_nodes(owner.routes, m.OwnerGone(owner.id))

    def _root_gone(self, root: str, now: float) -> None:
        for residents in self._residents:
            residents.root_gone(root, now)
        self._tell_nodes(self.owners.roots.pop(root), m.OwnerGone(root))

    def _tell_nodes(self, nodes: set[str], message: m.Message) -> None:
        for node in sorted(nodes & self.membership.sessions.keys()):
            self.membership.tell(node, message)

    def _kind_of(self, name: str) -> Residents[Any]:
        return self.groups if name.startswith("group-") else self.actors

    def _set_demand(self, owner: str, wants: list[m.Want], now: float) -> None:
        self.scheduler.set_demand(owner, wants, now)
        self._demand_expires.pop(owner, None)
        if wants:
            self._demand_expires[owner] = now + DEMAND_EXPIRES_S

    def _settle_vacated(self, now: float) -> None:
        vacated, self.scheduler.vacated = self.scheduler.vacated, []
        for lease in vacated:
            residents = self._residents[lease.shape.kind == "bundle"]
            if resident := residents.by_lease.get(lease.id):
                residents.vacated(resident, lease, now)

    # The pass

    def decide(self, now: float) -> None:
        self.membership.sweep(now)
        self._settle_vacated(now)
        while self._demand_expires and self._next_expiry() <= now:
            self._set_demand(next(iter(self._demand_expires)), [], now)
        for residents in self._residents:
            while residents.ended_roots:
                self._root_gone(residents.ended_roots.pop(), now)
        self.groups.decide(now)
        self.actors.decide(now)
        self._find_stuck(now)
        self._place(now)
        self._report_contention(now)
        self._pass_on_verdicts(now)
        expiries = [residents.expire(now) for residents in self._residents]
        self.membership.scale(self.actors.holds, now)
        for departure in self.membership.take_departures(now):
            self._announce(departure)
        self._report_launches()
        queries, self._queries = self._queries, []
        for owner, query in queries:
            self._answer(owner, query, now)
        self.wake_at = min(
            *expiries,
            *(residents.wake_at for residents in self._residents),
            self.scheduler.wake_at,
            self.membership.wake_at,
            self._next_expiry() if self._demand_expires else NEVER,
        )

    def _next_expiry(self) -> float:
        return next(iter(self._demand_expires.values()))

    def _place(self, now: float) -> None:
        grants = self.scheduler.place(now)
        self.membership.propose(grants)
        for request, leases in grants:
            if request.shape.kind == "task":
                self.owners.route(request.owner, leases[0].node)
            else:
                residents, resident = self._resident_of(request.owner)
                resident.request = None
                residents.granted(resident, leases, now)

    def _report_contention(self, now: float) -> None:
        held = self.scheduler.ledger.held
        if now >= self._contention_at and any(
            key not in held and not request.borrowing
            for key, request in self.scheduler.waiting.items()
        ):
            self._contention_at = now + CONTENTION_EVERY_S
            for owner in dict.fromkeys(key[0] for key in held):
                self.owners.tell(owner, m.Contended())

    def _resident_of(self, owner: str) -> tuple[Residents[Any], Any]:
        name = owner.rpartition("/")[2]
        residents = self._kind_of(name)
        return residents, residents.all.get(name)

    def _find_stuck(self, now: float) -> None:
        """Tell callers of work that waiting will not help, so that nothing hangs in silence."""
        if now < self._stuck_check_at:
            return
        self._stuck_check_at = now + STUCK_AFTER_S / 2
        findings: dict[object, str | None] = {}
        for request in list(self.scheduler.waiting.values()):
            served = request.key in self.scheduler.ledger.held or request.borrowing
            if (
                served
                or now < request.unserved_since + STUCK_AFTER_S
                or autoscaler.may_supply(self.fleet, request)
            ):
                request.warning = None
            elif deadlock.blocked_by_ancestors(self.scheduler, request):
                reason = "the tasks that wait for it hold what it needs, and they lend only CPU"
                self.scheduler.condemn(request, f"nothing can fit {request}: {reason}")
            else:
                wish = request.gang or request.shape
                if wish not in findings:
                    findings[wish] = self.reports.blockers(request)
                    if findings[wish] and not request.warning:
                        self._warn(request, f"{request} cannot be placed: {findings[wish]}")
                request.warning = findings[wish]

    def _warn(self, request: Request, text: str) -> None:
        _, resident = self._resident_of(request.owner)
        for owner in resident.watchers if resident else (request.owner,):
            self.owners.tell(owner, m.Notice(text))

    def _pass_on_verdicts(self, now: float) -> None:
        scheduler = self.scheduler
        for name in sorted(scheduler.verdicts_changed):
            if name in self.owners:
                unfit = scheduler.unfit(name)
                reasons = {request.key[1]: scheduler.explain(request) for request in unfit}
                final = [request.key[1] for request in unfit if scheduler.offers.hopeless(request)]
                self.owners.tell(name, m.Unfit(reasons, final))
            else:
                residents, resident = self._resident_of(name)
                if resident is not None:
                    residents.judged(resident, now)
        scheduler.verdicts_changed.clear()

    def _announce(self, gone: Departure) -> None:
        self._peers.pop(gone.peer, None)
        self.owners.node_gone(gone.node, gone.reason)
        for owner in self.owners.values():
            for question in owner.drains.pop(gone.node, ()):
                self.send(owner.peer, m.Answer(question, gone.report))

    def _report_launches(self) -> None:
        failure = None
        for pool in dict.fromkeys(self.membership.failed_launches):
            failure = f"a node of type {pool.type.name} failed to start: {pool.error}"
            for request in {r.owner: r for r in self.scheduler.waiting.values()}.values():
                self._warn(request, failure)
        self.membership.failed_launches.clear()
        if self._awaiting_minimum and (failure or self._has_minimum()):
            while self._awaiting_minimum:
                owner, question = self._awaiting_minimum.pop()
                self.owners.tell(
                    owner, m.Answer(question, error=failure, error_type="EbbtideError")
                )

    def _has_minimum(self) -> bool:
        pools = self.fleet.pools.values()
        return bool(pools) and all(len(p.having(NodeState.READY)) >= p.minimum for p in pools)

    # Questions

    def _answer(self, owner: Owner, question: m.Question, now: float) -> None:
        try:
            value = self._consider(owner, question, now)
        except Refused as error:
            self.owners.tell(
                owner.id, m.Answer(question.id, None, str(error), type(error).__name__)
            )
        else:
            if value is not _LATER:
                self.owners.tell(owner.id, m.Answer(question.id, value))

    def _consider(self, owner: Owner, question: m.Question, now: float) -> object:
        match question:
            case m.CreateGroup():
                self.groups.create(owner.id, question, self._patience(question.fit_timeout_s), now)
            case m.CreateActor():
                self.actors.create(owner.id, question, self._patience(question.fit_timeout_s), now)
            case m.KillActor(_, name) if name in self.actors.all:
                self.actors.finish(self.actors.all[name], "it was killed", now)
            case m.FindActor(_, name):
                return self.actors.named(name).info
            case m.ResizeGroup(_, name, bundles):
                self.groups.resize(self.groups.find(name), bundles, now)
            case m.GetStatus():
                return self.reports.summary(max(0, len(self.owners.roots) - 1), now)
            case m.WhyShape(_, shape_id):
                request = self.scheduler.requests.get((owner.id, shape_id))
                return request and self.reports.why_waiting(request, now)
            case m.WhyNode(_, node):
                return self.reports.why_here(self._member(node), now)
            case m.WhyResident(_, name):
                return self.reports.why_resident(self._kind_of(name), name, now)
            case m.SetLimits(_, name, minimum, maximum):
                self._set_limits(name, minimum, maximum)
            case m.DrainNode(_, node, deadline_s):
                member = self._member(node)
                if member.state is NodeState.STOPPING:
                    raise NotFound(f"node {node} has already left")
                owner.drains.setdefault(node, []).append(question.id)
                self.membership.drain(member, deadline_s, "a drain was asked for", now)
                self.actors.try_again(node)
                return _LATER
            case m.AwaitMinimum():
                self._awaiting_minimum.append((owner.id, question.id))
                return _LATER
        return None

    def _patience(self, fit_timeout_s: float | None) -> float:
        return self._settings.fit_timeout if fit_timeout_s is None else fit_timeout_s

    def _member(self, node: str) -> Member:
        if node not in self.fleet.members:
            raise NotFound(f"there is no node {node!r}")
        return self.fleet.members[node]

    def _set_limits(self, name: str, minimum: int, maximum: int) -> None:
        check_limits(minimum, maximum)
        if (pool := self.fleet.pools.get(name)) is None:
            raise NotFound(f"there is no node type {name!r}")
        pool.minimum, pool.maximum = minimum, maximum
        self.scheduler.set_type(pool.type, maximum)
