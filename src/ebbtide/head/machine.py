"""The head's state machine: who is connected, what they ask for, and one pass that decides."""

import itertools
from typing import Any

from ebbtide.head import records
from ebbtide.head.actors import Actors
from ebbtide.head.clients import Clients, may_act_as
from ebbtide.head.clusters import Clusters
from ebbtide.head.desk import Desk, Parts
from ebbtide.head.groups import Groups
from ebbtide.head.jobs import Jobs
from ebbtide.head.keyring import Keyring
from ebbtide.head.listings import Listings
from ebbtide.head.liveness import Liveness
from ebbtide.head.membership import Departure, Membership, Session
from ebbtide.head.meter import Meter
from ebbtide.head.notices import Notices
from ebbtide.head.owners import Owner, Owners
from ebbtide.head.peers import Peers
from ebbtide.head.proposals import Proposals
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
from ebbtide.model.machine import NEVER, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeState
from ebbtide.scaling.fleet import Fleet
from ebbtide.scaling.outlook import Holds
from ebbtide.scaling.policy import Policy
from ebbtide.scheduling.scheduler import Scheduler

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
        self._peers = Peers(self.commands)
        self._clients = Clients(self._peers, self.actors, self.groups, self.desk)
        self._liveness = Liveness(self.fleet, self.membership, self.commands)
        self._proposals = Proposals(self.scheduler, self.membership, self.owners)
        self._notices = Notices(self.fleet, self.actors, scaler, self.desk)
        self._recovery.restore(state, settings, now)

    # Connections

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        return self.keyring.authenticate(token_id)

    def admitted(self, peer: Peer, principal: Principal) -> None:
        self._peers.principals[peer] = principal
        if not self.keyring.honours(principal):  # It was revoked during the handshake.
            self._peers.turn_away(peer, "its token has been revoked")

    def relay_to(self, node: str, root: str, principal: Principal) -> m.Route | None:
        """How to reach a node for a client that cannot, if that client may."""
        member = self.fleet.members.get(node)
        if member is None or member.info is None or not may_act_as(principal, root):
            return None
        return m.Route(
            node, member.info.address, self.keyring.pass_to(node, member.info.pin, principal, root)
        )

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            party, principal = self._peers.parties.get(peer), self._peers.principals.get(peer)
            if principal is None:
                return
            vet(message, self.scheduler.ledger)
            if isinstance(party, Owner):
                self._clients.hear(party, message, now)
            elif isinstance(party, Session):
                self._from_node(party, message, now)
            elif isinstance(party, Supplier) and isinstance(message, m.Offer | m.Heard):
                self.suppliers.hear(party, message, now)
            elif party is not None or not isinstance(message, m.Hello | m.Join | m.Offer):
                raise ProtocolError(f"unexpected {type(message).__name__}")
            elif message.epoch > self.membership.epoch:
                # It has met a later head, and will find that one. The store says when to stop.
                self._peers.close(peer)
            elif isinstance(message, m.Hello):
                self._clients.greet(peer, principal, message, self._welcome(message.client), now)
            elif isinstance(message, m.Offer):
                self._enlist(peer, principal, message, now)
            else:
                self._join(peer, principal, message, now)
            self._settle_vacated(now)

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
        match self._peers.forget(peer):
            case Owner() as owner:
                self._clients.left(owner, now, for_good=False)
            case Session() as session if session.member.id in self.membership.sessions:
                self._liveness.lost(session, now)
            case Supplier() as supplier:
                self.suppliers.lost(supplier)
        self._settle_vacated(now)

    def refused(self, node: str, reason: str, now: float) -> None:
        """A peer that holds a token was turned away at the handshake."""
        self.membership.refused(node, reason, now)

    def probed(self, node: str, answered: bool, now: float) -> None:
        self._liveness.probed(node, answered, now)
        self._settle_vacated(now)

    def _revoke(self, token: str, now: float) -> None:
        for peer, principal in list(self._peers.principals.items()):
            if principal.token == token and not isinstance(self._peers.parties.get(peer), Session):
                match self._peers.turn_away(peer, "its token has been revoked"):
                    case Owner() as owner:
                        self._clients.left(owner, now, for_good=True)
                    case Supplier() as supplier:
                        self.suppliers.lost(supplier)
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
            self._peers.turn_away(
                peer, f"a manager needs a manager token, and this one is {principal.role}"
            )
        elif supplier := self.suppliers.enlist(peer, offer, now):
            self._peers.parties[peer] = supplier
            self.send(peer, self._welcome(offer.manager))

    # Nodes

    def _join(self, peer: Peer, principal: Principal, join: m.Join, now: float) -> None:
        if principal.role not in ("node", "admin") or (principal.token and principal.scope):
            reason = f"a node needs a node token, and this one is {principal.role}"
            self._peers.turn_away(peer, reason)
            return
        again = join.node.id in self.membership.sessions
        if (session := self.membership.join(peer, principal, join, now)) is None:
            return
        self._peers.parties[peer], node = session, session.member.id
        self._liveness.joined(session, again)
        self._proposals.rejoined(node)
        welcome = self._welcome(node)
        welcome.token, welcome.key = self.keyring.for_node(node), self.keyring.node_key(node)
        self.send(peer, welcome)
        self.send(peer, m.Revoked(self.keyring.revoked()))
        holdings = join.holdings or m.Holdings(0, [], [], [], [])
        self._recovery.release_unreported(session, holdings, now)
        self._settle_vacated(now)
        self._recovery.adopt_reported(session, holdings, now)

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

    def _settle_vacated(self, now: float) -> None:
        while self.membership.dropped_peers:
            self._peers.forget(self.membership.dropped_peers.pop())
        vacated, self.scheduler.vacated = self.scheduler.vacated, []
        for lease in vacated:
            residents = self._residents[lease.shape.kind == "bundle"]
            if resident := residents.by_lease.get(lease.id):
                residents.vacated(resident, lease, now)

    # The pass

    def decide(self, now: float) -> None:
        self._liveness.sweep(now)
        self.suppliers.observe(now)
        self._settle_vacated(now)
        self.jobs.decide(now)
        self._clients.decide(now)
        self.groups.decide(now)
        self.actors.decide(now)
        self._liveness.probe(self.actors.fences(), now)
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
            *expiries,
            *(residents.wake_at for residents in self._residents),
            *(part.wake_at for part in (self.scheduler, self.scaler, self.jobs, self.desk)),
            *(part.wake_at for part in (self.membership, self._liveness, self._clients)),
        )

    def _place(self, now: float) -> None:
        grants = self.scheduler.place(now)
        self._proposals.propose(grants)
        self._proposals.recall()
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
