"""The lives of nodes as the head sees them: launch, join, heartbeats, drain and departure.

There is one way out. A node drains, says that it is empty and is dismissed; only then is its
provider told to stop it, and its record stays until the provider says that it is gone.
"""

from msgspec import Struct, field, structs

from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import NEVER, Close, Command, Peer, Send
from ebbtide.model.nodes import NodeInfo, NodeState, notice_s
from ebbtide.model.status import DrainReport
from ebbtide.model.virtual import title
from ebbtide.scaling.fleet import Fleet, Member, Pool, Purpose
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.scheduler import Scheduler

# How long to wait for a provider to say how a node died, before telling clients without that.
POST_MORTEM_S = 0.5
# A node with a time limit drains while a call this much longer than usual could still finish.
DURATION_MARGIN = 1.25


class Session(Struct, eq=False):
    """A connected node."""

    member: Member
    peer: Peer | None  # None while it is out of touch.
    heard_at: float
    manager: str | None = None
    seen: int = 0  # The last proposal that it has answered.
    loans: list[m.Loan] = field(default_factory=list)
    moved: int = 0
    expires_at: float = NEVER
    tally: m.Tally = field(default_factory=m.Tally)


class Departure(Struct):
    node: str
    reason: str
    report: DrainReport
    announce_at: float


class Membership:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, settings: HeadSettings, commands: list[Command]
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self.settings = settings
        self._commands = commands
        self._departures: dict[str, Departure] = {}
        self._unheard: set[str] = set()
        self.epoch = 0
        self.dropped_peers: list[Peer] = []
        self.sessions: dict[str, Session] = {}
        self.detached: dict[str, None] = {}  # Those that are out of touch.
        self.draining: dict[str, None] = {}
        # Lost nodes that may be serving yet: until when, and where.
        self.unfenced: dict[str, tuple[float, str | None]] = {}
        self.resumed: list[str] = []
        self.failed_launches: list[Pool] = []

    @property
    def recovering(self) -> bool:
        """Nothing is stopped or launched until the nodes in the store have been heard from."""
        return bool(self._unheard)

    def tell(self, node: str, message: m.Message) -> None:
        if (peer := self.sessions[node].peer) is not None:
            self._commands.append(Send(peer, message))

    # Nodes

    def join(self, peer: Peer, principal: Principal, join: m.Join, now: float) -> Session | None:
        info = join.node
        # A named token may claim a launch, for services that cannot keep a secret for each node.
        claims = principal.scope is None and info.id not in self.sessions
        if info.id != principal.scope and not claims:
            self.dismiss(peer, "its token is not for that node", planned=False)
            return None
        if info.id is None:
            member = self._fleet.add(info.type, None, "started by hand", now)
        elif (session := self.sessions.get(info.id)) and session.member.info == info:
            self.detach(session)
            session.peer, session.heard_at, session.loans = peer, now, []
            self._scheduler.set_loans(info.id, [])
            self._scheduler.set_reachable(info.id, True)
            self._unheard.discard(info.id)
            self.detached.pop(info.id)
            return self._timed(session, join.time_left_s, now)
        elif (known := self._fleet.members.get(info.id)) and known.state is NodeState.BOOTING:
            member = known
        else:
            self.dismiss(peer, f"the head has no place for {info.id}", planned=True)
            return None
        member.token = principal.token
        if pool := member.pool:
            pool.booted(now - member.since)
            if left := join.time_left_s:
                pool.lifetime_s = max(pool.lifetime_s or 0.0, left - notice_s(left))
        reason = f"booted in {now - member.since:.2f} s" if member.pool else member.reason
        member.info, member.needed_at = structs.replace(info, id=member.id), now
        self._fleet.move(member, NodeState.READY, reason, now)
        return self._timed(self._seat(member, member.info, peer, now), join.time_left_s, now)

    def _timed(self, session: Session, time_left_s: float | None, now: float) -> Session:
        if time_left_s is not None:
            session.expires_at = now + time_left_s
            self.mind_time_limit(session, now)
        return session

    def mind_time_limit(self, session: Session, now: float) -> None:
        member, ledger = session.member, self._scheduler.ledger
        left = max(0.0, session.expires_at - now - 2 * self.settings.heartbeat_s)
        self._scheduler.set_time_left(member.id, left)
        requests = (
            self._scheduler.requests.get(n.request) for n in ledger.on_node[member.id].values()
        )
        longest = max((request.duration_s or 0.0 for request in requests if request), default=0.0)
        # A young node is spared, or calls as long as its whole life would never be started.
        if left < min(DURATION_MARGIN * longest, 3 * (now - member.since)) and not member.leaving:
            reason = "its calls would soon outlast its time limit"
            self.drain(member, None, reason, now, Purpose.DOOMED)

    def attribute(self, session: Session) -> None:
        """A node that no manager was in charge of belongs to the one that it names."""
        member, pool = session.member, self._fleet.pools.get(session.manager or "")
        if member.pool is None and pool and member.type == pool.type.name:
            member.pool, pool.members[member.id], pool.changed = pool, member, True
            self._scheduler.ledger.accounts[member.id].pool = pool.type.name
            self._fleet.changed.add(member.id)

    def _seat(self, member: Member, info: NodeInfo, peer: Peer | None, now: float) -> Session:
        account = Account.empty(member.id, info.total, info.labels)
        account.type, account.cluster = member.type, member.cluster
        account.on_loan = member.lender is not None and member.state is NodeState.READY
        if pool := member.pool:
            account.pool, account.rank = pool.type.name, self._fleet.policy.rank(pool.type)
        self._scheduler.add_node(account)
        session = self.sessions[member.id] = Session(member, peer, now)
        return session

    def restore(self, member: Member, now: float) -> None:
        """A node from the store is like one whose connection has just broken."""
        if member.info is not None and member.state is not NodeState.STOPPING:
            self.detach(self._seat(member, member.info, None, now))
            self._unheard.add(member.id)
            if member.state is NodeState.DRAINING:
                self._scheduler.close_node(member.id, resumable=not member.leaving)
                if not member.returning:
                    self.draining[member.id] = None

    def detach(self, session: Session) -> None:
        if session.peer is not None:
            self._commands.append(Close(session.peer))
            self.dropped_peers.append(session.peer)
        session.peer, self.detached[session.member.id] = None, None
        self._scheduler.set_reachable(session.member.id, False)

    def repeat_drain(self, member: Member, now: float) -> None:
        if member.state is NodeState.READY and member.heading != member.cluster:
            self.move(member, member.heading, f"it was launched for {title(member.heading)}", now)
        elif member.state is not NodeState.DRAINING:
            return
        elif member.purpose is Purpose.SERVE:
            details = member.lender is not None, member.deadline_s(now), member.reason
            self.tell(member.id, m.Serve(member.term, member.heading, *details))
        else:
            self.tell(member.id, m.Drain(member.term, member.deadline_s(now), member.leaving))

    def heartbeat(self, session: Session, beat: m.Heartbeat, now: float) -> None:
        member = session.member
        session.heard_at, session.seen = now, beat.seen
        if beat.manager != session.manager:
            session.manager = beat.manager
            self.attribute(session)
        session.tally = beat.drain or m.Tally()
        current = beat.term == member.term
        if beat.leaving and not member.leaving:
            self._close(member, "the node was told to leave", Purpose.DOOMED, now)
        if beat.leases is not None:
            held = set(beat.leases)
            ours = self._scheduler.ledger.on_node[member.id]
            for lease in sorted(ours.keys() - held, reverse=True):
                if lease <= beat.seen and lease in ours:
                    self._scheduler.release(lease, now)
                    member.needed_at = now
        if beat.loans != session.loans:
            session.loans = beat.loans
            self._scheduler.set_loans(member.id, beat.loans)
        if current and member.purpose is Purpose.SERVE:
            self._serving(session, now)
        elif beat.term > member.term or (
            member.state is NodeState.READY and beat.cluster != member.cluster
        ):
            # The store was restored from a backup, say. What the head has on record stands.
            member.term = max(member.term, beat.term)
            self.move(member, member.heading, "it was in the wrong cluster", now, member.lender)
        if beat.clock:
            self.tell(member.id, m.Heard(beat.clock))
            if not current or not beat.drain:  # It may have missed an order.
                self.repeat_drain(member, now)
        if beat.empty and (current or beat.leaving):
            self.depart(member, "it was drained", now, planned=True)

    def _serving(self, session: Session, now: float) -> None:
        member = session.member
        member.purpose, member.cluster, member.deadline_at = Purpose.STOP, member.heading, None
        member.needed_at, session.moved = now, 0
        self.draining.pop(member.id, None)
        lent = f", on loan from {member.lender}" * (member.lender is not None)
        self._fleet.move(member, NodeState.READY, f"it serves {title(member.cluster)}{lent}", now)
        self._scheduler.open_node(member.id, member.cluster, member.lender is not None)

    def drain(
        self,
        member: Member,
        deadline_s: float | None,
        reason: str,
        now: float,
        purpose: Purpose = Purpose.STOP,
    ) -> None:
        if member.state is NodeState.BOOTING:
            self.depart(member, reason, now, planned=True)
        elif member.state is not NodeState.STOPPING:
            self._close(member, reason, purpose, now)
            if deadline_s is not None:
                member.deadline_at = min(member.deadline_at or NEVER, now + deadline_s)
                self._fleet.changed.add(member.id)
            self.repeat_drain(member, now)

    def move(
        self,
        member: Member,
        heading: str,
        reason: str,
        now: float,
        lender: str | None = None,
        deadline_s: float | None = None,
    ) -> None:
        """Have it serve that virtual cluster: after a drain if it is another, and else at once."""
        member.heading, member.lender, member.needed_at = heading, lender, now
        self._fleet.changed.add(member.id)
        if member.leaving and deadline_s is not None:
            self.drain(member, deadline_s, reason, now)
        if member.leaving or member.state is NodeState.BOOTING:
            return
        self._close(member, reason, Purpose.SERVE, now)
        member.term += 1
        if member.returning:
            member.deadline_at = None
            del self.draining[member.id]
            self.resumed.append(member.id)
        elif deadline_s is not None:
            member.deadline_at = min(member.deadline_at or NEVER, now + deadline_s)
        self.repeat_drain(member, now)

    def give_up(self, session: Session, reason: str, now: float) -> None:
        self.depart(session.member, reason, now, planned=False)
        if session.member.pool is not None:
            self._departures[session.member.id].announce_at = now + POST_MORTEM_S

    def disown(self, member: Member, reason: str, now: float) -> None:
        """No manager can stop it. If it is alive, it leaves in good order and exits by itself."""
        if member.pool is not None:
            del member.pool.members[member.id]
            member.pool.changed, member.pool = True, None
        self._fleet.changed.add(member.id)
        if member.id in self.sessions:
            self.drain(member, None, reason, now)
        else:
            self._fleet.remove(member, reason, now)

    def vanished(self, member: Member, reason: str, now: float) -> None:
        """Its provider no longer holds it. The node's own word outranks that, while it has one."""
        if (session := self.sessions.get(member.id)) and session.peer is not None:
            return
        if session is not None and reason == m.NEVER_SEEN:
            return  # A head on another machine launched it, so it may only be out of touch.
        if member.state is not NodeState.STOPPING:
            self.depart(member, reason, now, planned=False)
        elif (departure := self._departures.get(member.id)) and departure.announce_at > now:
            departure.reason, departure.announce_at = reason, now
        self._fleet.remove(member, reason, now)
        if reason != m.NEVER_SEEN:
            self.unfenced.pop(member.id, None)

    def refused(self, node: str, reason: str, now: float) -> None:
        member = self._fleet.members.get(node)
        if member is not None and member.state is NodeState.BOOTING:
            self.depart(member, reason, now, planned=False)

    def _close(self, member: Member, reason: str, purpose: Purpose, now: float) -> None:
        if not member.leaving:
            member.purpose = purpose
            self._fleet.move(member, NodeState.DRAINING, reason, now)
            self._scheduler.close_node(member.id, resumable=not member.leaving)
            self.draining[member.id] = None

    def depart(self, member: Member, reason: str, now: float, planned: bool) -> None:
        session = self.sessions.pop(member.id, None)
        report = self._cost_of_leaving(member, session, now)
        self._departures[member.id] = Departure(member.id, reason, report, now)
        if session is not None:
            if session.peer is not None:
                self.dismiss(session.peer, reason, planned)
            self._unheard.discard(member.id)
            self.detached.pop(member.id, None)
            self._scheduler.remove_node(member.id, now)
            self.draining.pop(member.id, None)
            if not planned:
                self.unfenced[member.id] = (
                    now + self.settings.orphan_timeout,
                    known_address(member),
                )
        elif not planned and member.pool is not None:
            member.pool.launch_failed(reason, now)
            self.failed_launches.append(member.pool)
        if member.pool is None:
            self._fleet.remove(member, reason, now)
        else:
            self._fleet.move(member, NodeState.STOPPING, reason, now)

    def _cost_of_leaving(self, member: Member, session: Session | None, now: float) -> DrainReport:
        tally = session.tally if session else m.Tally()
        left = self._scheduler.ledger.on_node.get(member.id, {}).values()
        return DrainReport(
            node=member.id,
            seconds=now - member.since if member.state is NodeState.DRAINING else 0.0,
            handed_back=tally.handed_back,
            finished=tally.finished,
            interrupted=tally.interrupted + tally.running,
            moved=session.moved if session else 0,
            ended=tally.ended + sum(lease.shape.kind == "actor" for lease in left),
        )

    def dismiss(self, peer: Peer, reason: str, planned: bool) -> None:
        self._commands += (Send(peer, m.Dismiss(reason, planned)), Close(peer))
        self.dropped_peers.append(peer)

    # For the pass

    def confirmed(self, lease: Lease) -> bool:
        return (
            lease.id in self._scheduler.ledger.leases and lease.id <= self.sessions[lease.node].seen
        )

    def end(self, lease: Lease, reason: str, moved: bool = False) -> None:
        """Have the node end a resident lease. It stays charged until the node says so."""
        if lease.id in self._scheduler.ledger.leases:
            self.tell(lease.node, m.EndLease(lease.id, reason, moved))
            self.sessions[lease.node].moved += moved

    def cause_of_loss(self, node: str) -> str | None:
        departure = self._departures.get(node)
        return None if departure is None else f"node {node} was lost: {departure.reason}"

    @property
    def wake_at(self) -> float:
        due = (departure.announce_at for departure in self._departures.values())
        return 0.0 if self.resumed else min(due, default=NEVER)

    def take_departures(self, now: float) -> list[Departure]:
        due = [gone for gone in self._departures.values() if gone.announce_at <= now]
        return [self._departures.pop(gone.node) for gone in due]


def known_address(member: Member) -> str | None:
    return member.info.address if member.info and member.probed else None
