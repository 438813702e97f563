"""The head's state machine: who is connected, what they ask for, and one pass that decides."""

import itertools
from typing import Any

from msgspec import structs

from ebbtide.head import records
from ebbtide.head.actors import Actors
from ebbtide.head.clusters import Clusters
from ebbtide.head.desk import Desk, Parts
from ebbtide.head.groups import Groups
from ebbtide.head.jobs import Jobs
from ebbtide.head.keyring import Keyring
from ebbtide.head.listings import Listings
from ebbtide.head.membership import Departure, Membership, Session
from ebbtide.head.meter import Meter
from ebbtide.head.notices import Notices
from ebbtide.head.owners import Owner, Owners
from ebbtide.head.recovery import Recovery
from ebbtide.head.reports import Reports
from ebbtide.head.residents import Residents
from ebbtide.head.scaler import Scaler
from ebbtide.head.settings import HeadSettings
from ebbtide.head.suppliers import Supplier, Suppliers
from ebbtide.head.uploads import Uploads
from ebbtide.head.vetting import vet
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import NEVER, Close, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeState
from ebbtide.model.shape import root_of
from ebbtide.model.virtual import title
from ebbtide.scaling.fleet import Fleet
from ebbtide.scaling.outlook import Holds
from ebbtide.scaling.policy import Policy
from ebbtide.scheduling.scheduler import Scheduler

# A client that is stuck stops restating its demand, which is then set aside so that it holds up
# nobody. Its running calls go on.
DEMAND_EXPIRES_S = 4 * m.DEMAND_BEAT_S
_REVOKED = "its owner's token was revoked"
_LEASE_BITS = 40  # Each epoch has its own range of lease ids.


class HeadMachine(Machine):
    def __init__(
        self,
        state: records.State,
        epoch: int,
        settings: HeadSettings,
        pin: str,
        now: float,
        policy: Policy | None = None,
    ) -> None:
        super().__init__()
        cluster = state.cluster[""]
        self._settings = settings
        self.scheduler = Scheduler(
            itertools.count((epoch << _LEASE_BITS) + 1), settings.preemption_notice
        )
        self.fleet = Fleet(cluster.id, policy or Policy(), now)
        self.keyring = Keyring(cluster.secret, pin, state.token)
        self.uploads = Uploads(state.upload)
        self.membership = Membership(self.fleet, self.scheduler, settings, self.commands)
        self.membership.epoch = epoch
        self.suppliers = Suppliers(
            self.fleet, self.scheduler, self.membership, settings, self.commands
        )
        self.owners = Owners(self.fleet, self.scheduler.ledger, self.keyring, self.commands)
        self.scaler = scaler = Scaler(self.fleet, self.scheduler, self.membership)
        self.actors = Actors(self.scheduler, self.membership, self.owners)
        self.groups = Groups(self.actors, scaler)
        self.clusters = Clusters(self.fleet, self.actors, self.groups, scaler)
        self.jobs = Jobs(self.fleet, self.actors, self.clusters, scaler)
        core = self.fleet, self.actors, self.groups, self.clusters, self.jobs
        parts = Parts(*core, self.keyring, self.uploads)
        self.meter = Meter(self.fleet, self.scheduler)
        reports = Reports(self.fleet, self.actors, self.groups, scaler)
        self.desk = Desk(parts, Listings(*core, reports, self.meter), self._revoke)
        self._recovery = Recovery(cluster, parts)
        self._residents: tuple[Residents[Any], ...] = (self.actors, self.groups)
        self._principals: dict[Peer, Principal] = {}
        self._peers: dict[Peer, Owner | Session | Supplier] = {}
        self._demand_expires: dict[str, float] = {}  # Soonest first.
        self._notices = Notices(self.fleet, self.actors, scaler, self.desk)
        self._recovery.restore(state, settings, now)

    # Connections

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        return self.keyring.authenticate(token_id)

    def admitted(self, peer: Peer, principal: Principal) -> None:
        self._principals[peer] = principal
        if not self.keyring.honours(principal):  # It was revoked during the handshake.
            self._turn_away(peer, "its token has been revoked")

    def relay_to(self, node: str, root: str, principal: Principal) -> m.Route | None:
        """How to reach a node for a client that cannot, if that client may."""
        member = self.fleet.members.get(node)
        if member is None or member.info is None or not _may_act_as(principal, root):
            return None
        return m.Route(
            node, member.info.address, self.keyring.pass_to(node, member.info.pin, principal, root)
        )

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            party, principal = self._peers.get(peer), self._principals.get(peer)
            if principal is None:
                return
            vet(message, self.scheduler.ledger)
            if isinstance(party, Owner):
                self._from_client(party, message, now)
            elif isinstance(party, Session):
                self._from_node(party, message, now)
            elif isinstance(party, Supplier) and isinstance(message, m.Offer | m.Heard):
                self.suppliers.hear(party, message, now)
            elif party is not None or not isinstance(message, m.Hello | m.Join | m.Offer):
                raise ProtocolError(f"unexpected {type(message).__name__}")
            elif message.epoch > self.membership.epoch:
                self._outranked(peer)
            elif isinstance(message, m.Hello):
                self._greet(peer, principal, message, now)
            elif isinstance(message, m.Offer):
                self._enlist(peer, principal, message, now)
            else:
                self._join(peer, principal, message, now)
            self._settle_vacated(now)

    def _outranked(self, peer: Peer) -> None:
        """The peer has met a later head. It will find that one; the store says when to stop."""
        self.commands.append(Close(peer))
        del self._principals[peer]

    def _turn_away(self, peer: Peer, reason: str) -> None:
        self.send(peer, m.Dismiss(reason, denied=True))
        self.commands.append(Close(peer))
        self._principals.pop(peer, None)

    def _welcome(self, name: str) -> m.Welcome:
        settings = self._settings
        return m.Welcome(
            id=name,
            cluster=self.fleet.cluster_id,
            epoch=self.membership.epoch,
            durable=settings.durable,
            heartbeat_s=settings.heartbeat_s,
            silence_s=settings.silence_s,
            fit_timeout_s=settings.fit_timeout,
            orphan_timeout_s=settings.orphan_timeout,
        )

    def disconnected(self, peer: Peer, now: float) -> None:
        self._principals.pop(peer, None)
        match self._peers.pop(peer, None):
            case Owner() as owner:
                self._owner_left(owner, self._settings.client_timeout * self._settings.durable, now)
            case Session() as session if session.member.id in self.membership.sessions:
                self.membership.lost(session, now)
            case Supplier() as supplier:
                self.suppliers.lost(supplier)
        self._settle_vacated(now)

    def refused(self, node: str, reason: str, now: float) -> None:
        """A peer that holds a token was turned away at the handshake."""
        self.membership.refused(node, reason, now)

    def probed(self, node: str, answered: bool, now: float) -> None:
        self.membership.probed(node, answered, now)
        self._settle_vacated(now)

    def _revoke(self, token: str, now: float) -> None:
        for peer, principal in list(self._principals.items()):
            if principal.token == token and not isinstance(self._peers.get(peer), Session):
                self._turn_away(peer, "its token has been revoked")
                if isinstance(owner := self._peers.pop(peer, None), Owner):
                    self._owner_left(owner, 0.0, now)
                elif isinstance(owner, Supplier):
                    self.suppliers.lost(owner)
        for residents in self._residents:
            residents.end_where(lambda r: r.principal.token == token, _REVOKED, now)
        for name in [n for n, job in self.jobs.unfinished.items() if job.principal.token == token]:
            self.jobs.abort(name, _REVOKED, now)
        for session in list(self.membership.sessions.values()):
            if session.member.token == token:
                self.membership.give_up(session, "its token has been revoked", now)
            else:
                self.membership.tell(session.member.id, m.Revoked(self.keyring.revoked()))

    def retire(self, types: list[str], now: float) -> bool:
        """Before a planned stop: let the idle nodes of these types go. True once they have."""
        pools = [self.fleet.pools[name] for name in types if name in self.fleet.pools]
        for pool in pools:
            pool.retry_at, pool.retiring = NEVER, True
            for member in pool.having(NodeState.BOOTING, NodeState.READY):
                if not self.scheduler.ledger.on_node.get(member.id):
                    self.membership.drain(member, None, "the head is stopping", now)
        leaving = (n for pool in pools for n in pool.members)
        return all(self.scheduler.ledger.on_node.get(node) for node in leaving)

    def _enlist(self, peer: Peer, principal: Principal, offer: m.Offer, now: float) -> None:
        if principal.role not in ("manager", "admin") or principal.scope:
            self._turn_away(
                peer, f"a manager needs a manager token, and this one is {principal.role}"
            )
        elif supplier := self.suppliers.enlist(peer, offer, now):
            self._peers[peer] = supplier
            self.send(peer, self._welcome(offer.manager))

    # Nodes

    def _join(self, peer: Peer, principal: Principal, join: m.Join, now: float) -> None:
        if principal.role not in ("node", "admin") or (principal.token and principal.scope):
            return self._turn_away(
                peer, f"a node needs a node token, and this one is {principal.role}"
            )
        if (session := self.membership.join(peer, principal, join, now)) is None:
            return None
        self._peers[peer], node = session, session.member.id
        welcome = self._welcome(node)
        welcome.token, welcome.key = self.keyring.for_node(node), self.keyring.node_key(node)
        self.send(peer, welcome)
        self.send(peer, m.Revoked(self.keyring.revoked()))
        holdings = join.holdings or m.Holdings(0, [], [], [], [])
        self._recovery.release_unreported(session, holdings, now)
        self._settle_vacated(now)
        return self._recovery.adopt_reported(session, holdings, now)

    def _from_node(self, session: Session, message: m.Message, now: float) -> None:
        node = session.member.id
        if isinstance(message, m.Heartbeat):
            self.membership.heartbeat(session, message, now)
        elif isinstance(message, m.ActorStarted | m.ActorDied | m.ActorPacked):
            if message.lease in self.scheduler.ledger.on_node[node]:
                self.actors.hear(message, now)
        elif isinstance(message, m.Fetch):
            self.membership.tell(
                node, m.Upload(message.digest, self.uploads.archives.get(message.digest))
            )
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    # Clients

    def _greet(self, peer: Peer, principal: Principal, hello: m.Hello, now: float) -> None:
        name, root = hello.client, root_of(hello.client)
        if principal.role in ("node", "manager") or not _may_act_as(principal, root):
            return self._turn_away(peer, f"a {principal.role} token cannot be used as this client")
        if hello.cluster not in (None, principal.cluster):
            if principal.cluster or principal.scope:
                return self._turn_away(peer, f"its token is confined to {title(principal.cluster)}")
            principal = principal._replace(cluster=hello.cluster or "")
        if old := self.owners.get(name):  # It has given up on a connection that still looks open.
            self.commands.append(Close(old.peer))
            self.disconnected(old.peer, now)
        self._peers[peer] = self.owners[name] = Owner(name, peer, principal, hello.upload)
        self.owners.away.pop(name, None)
        if root not in self.owners.roots and root != name:
            self.owners.away[root] = now + 3 * self._settings.client_timeout, set()
        self.owners.add_root(root, principal)
        self.send(peer, self._welcome(name))
        for node in hello.routes:
            if node in self.membership.sessions:
                self.owners.route(name, node)
            else:
                self.send(peer, m.NodeGone(node, "it left while the head was out of touch"))
        return None

    def _from_client(self, owner: Owner, message: m.Message, now: float) -> None:
        if isinstance(message, m.Demand):
            self._consider_demand(owner, message, now)
        elif isinstance(message, m.Heard):
            self.send(owner.peer, message)
        elif isinstance(message, m.Watch):
            self.desk.kind_of(message.resident).watch(message.resident, owner.id)
        elif isinstance(message, m.Question):
            self.desk.hear(owner, message, now)
        elif isinstance(message, m.Bye):
            self.commands.append(Close(owner.peer))
            del self._peers[owner.peer], self._principals[owner.peer]
            self._owner_left(owner, 0.0, now)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _consider_demand(self, owner: Owner, demand: m.Demand, now: float) -> None:
        refusals, wants = {}, demand.wants
        for want in wants:
            if want.shape.cluster != owner.principal.cluster:
                want.shape = structs.replace(want.shape, cluster=owner.principal.cluster)
            if owner.principal.role == "read-only":
                refusals[want.shape_id] = f"the token {owner.principal.user!r} is read-only"
            elif refusal := self.desk.group_refusal(want.shape.group, owner):
                refusals[want.shape_id] = refusal
        if refusals:
            self.send(owner.peer, m.Forbidden(refusals))
        allowed = [want for want in wants if want.shape_id not in refusals]
        self._set_demand(owner.id, allowed, now, demand.keep_unfit)

    def _owner_left(self, owner: Owner, grace_s: float, now: float) -> None:
        del self.owners[owner.id]
        self._set_demand(owner.id, [], now)
        for name in owner.watching:
            del self.desk.kind_of(name).all[name].watchers[owner.id]
        self.owners.away[owner.id] = now + grace_s, set(owner.routes)

    def _expire_owners(self, now: float) -> float:
        for name, (until, nodes) in list(self.owners.away.items()):
            if until <= now:
                del self.owners.away[name]
                if name in self.owners.roots:
                    self._root_gone(name, now)
                else:
                    self._tell_nodes(nodes, m.OwnerGone(name))
        for residents in self._residents:
            while residents.ended_roots:
                self._root_gone(residents.ended_roots.pop(), now)
        return min((until for until, _ in self.owners.away.values()), default=NEVER)

    def _root_gone(self, root: str, now: float) -> None:
        for owner in [owner for name, owner in self.owners.items() if root_of(name) == root]:
            self._turn_away(owner.peer, "its root client has gone")
            del self._peers[owner.peer]
            self._owner_left(owner, 0.0, now)
        for residents in self._residents:
            residents.root_gone(root, now)
        self._tell_nodes(self.owners.remove_root(root).nodes, m.OwnerGone(root))

    def _tell_nodes(self, nodes: set[str], message: m.Message) -> None:
        for node in sorted(nodes & self.membership.sessions.keys()):
            self.membership.tell(node, message)

    def _set_demand(
        self, owner: str, wants: list[m.Want], now: float, keep_unfit: bool = False
    ) -> None:
        self.scheduler.set_demand(owner, wants, now, keep_unfit)
        self._demand_expires.pop(owner, None)
        if wants or keep_unfit:
            self._demand_expires[owner] = now + DEMAND_EXPIRES_S

    def _settle_vacated(self, now: float) -> None:
        while self.membership.dropped_peers:
            peer = self.membership.dropped_peers.pop()
            self._peers.pop(peer, None)
            self._principals.pop(peer, None)
        vacated, self.scheduler.vacated = self.scheduler.vacated, []
        for lease in vacated:
            residents = self._residents[lease.shape.kind == "bundle"]
            if resident := residents.by_lease.get(lease.id):
                residents.vacated(resident, lease, now)

    # The pass

    def decide(self, now: float) -> None:
        self.membership.sweep(now)
        self.suppliers.observe(now)
        self._settle_vacated(now)
        while self._demand_expires and self._next_expiry() <= now:
            self._set_demand(next(iter(self._demand_expires)), [], now)
        self.jobs.decide(now)
        away_until = self._expire_owners(now)
        self.groups.decide(now)
        self.actors.decide(now)
        self._notices.find_stuck(now)
        self._place(now)
        self._notices.report_contention(now)
        self._notices.pass_on_verdicts(now)
        expiries = [residents.expire(now) for residents in self._residents]
        holds = Holds(self.actors.fixed, self.actors.moving, self.groups.may_move)
        self.scaler.decide(holds, now)
        self.suppliers.order(self.keyring.for_node)
        for departure in self.membership.take_departures(now):
            self._announce(departure)
        self._notices.report_launches()
        self.meter.tick(now)
        self.desk.after_pass(now)
        self._settle_vacated(now)
        if self._settings.durable and (changes := self._recovery.changes(now)):
            self.commands.insert(0, records.Commit(changes))
        self._recovery.mark_saved()
        self.wake_at = min(
            away_until,
            *expiries,
            *(residents.wake_at for residents in self._residents),
            *(part.wake_at for part in (self.scheduler, self.scaler, self.jobs, self.desk)),
            self.membership.wake_at,
            self._next_expiry() if self._demand_expires else NEVER,
        )

    def _next_expiry(self) -> float:
        return next(iter(self._demand_expires.values()))

    def _place(self, now: float) -> None:
        grants = self.scheduler.place(now)
        self.membership.propose(grants, lambda root: self.owners.roots[root].task_token)
        for request, leases in grants:
            if request.shape.kind == "task":
                self.owners.route(request.owner, leases[0].node)
            else:
                residents, resident = self.desk.resident_of(request.owner)
                resident.request = None
                residents.granted(resident, leases, now)

    def _announce(self, gone: Departure) -> None:
        self.owners.node_gone(gone.node, gone.reason)
        for owner in self.owners.values():
            for question in owner.drains.pop(gone.node, ()):
                self.send(owner.peer, m.Answer(question, gone.report))


def _may_act_as(principal: Principal, root: str) -> bool:
    """A root client's id starts with its user's name, so nobody can take over another's."""
    if principal.scope is not None:
        return root == principal.scope and principal.role != "node"
    user, _, rest = root.partition("@")
    return user == principal.user and rest.isascii() and rest.isalnum()
