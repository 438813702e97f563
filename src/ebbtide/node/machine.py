"""A node's state machine. The head proposes leases; only the node grants them, and ends them."""

from collections import deque
from typing import Any

from msgspec import structs

from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeInfo, notice_s
from ebbtide.model.resources import CPU, MEMORY, UNIT
from ebbtide.model.shape import root_of
from ebbtide.model.tether import Tether
from ebbtide.node.cache import Cache
from ebbtide.node.door import Door
from ebbtide.node.host import Caller, Host, Phase
from ebbtide.node.lane import Lane, Slot
from ebbtide.node.loans import Loans
from ebbtide.node.pool import Pool
from ebbtide.node.port import Port
from ebbtide.node.preemption import Preemptions
from ebbtide.node.records import Holder, Owner, Position, PostDraining, Verdict, Worker
from ebbtide.node.uploads import Uploads
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.ledger import Ledger

REVIEW_EVERY_S = 0.02
SLOW_REVIEW_EVERY_S = 0.25  # While every lease is in a long call.
# How long a drained node waits for a stuck client to confirm its results.
GOODBYE_GRACE_S = 300.0
# The same once a drain's deadline has passed.
LAST_WORDS_S = 1.0
MAX_REMEMBERED_DEATHS = 256  # To tell a head that may have missed them.


class NodeMachine(Machine):
    def __init__(
        self,
        info: NodeInfo,
        manager: str | None,
        gpu_ids: list[str],
        now: float,
        time_left_s: float | None = None,
    ) -> None:
        super().__init__()
        self.id = ""
        self.ledger = Ledger()
        self.owners: dict[str, Owner] = {}
        self.pool = Pool(self.commands, 16 + 8 * info.total.get(CPU, 0) // UNIT, gpu_ids)
        self.loans = Loans(self.ledger)
        self.lanes: dict[Lane, None] = {}
        self.hosts: dict[int, Host] = {}  # By lease.
        self.tally: m.Tally | None = None  # Set once the node drains.
        self.tether = Tether(self.commands)
        self._door = Door(info.pin)
        self._uploads = Uploads(self.commands)
        self._deferred: list[m.StartActor] = []  # Until their code is here.
        self._deaths: deque[m.ActorDied] = deque(maxlen=MAX_REMEMBERED_DEATHS)
        self._info = info
        self._manager = manager
        self._cache = Cache(info.total.get(MEMORY, 0), self.pool)
        self._peers: dict[Peer, Owner] = {}
        self._stirred: dict[Holder, None] = {}
        self._recalls: set[int] = set()  # The head's.
        self._evictions: set[int] = set()  # Recalls of the node's own, which nothing withdraws.
        self._ending: dict[int, None] = {}  # Bundles that go once they are empty.
        self._seen = 0
        self._changed = False
        self._heartbeat_s = self._heartbeat_at = self._orphan_s = self._serve_until = NEVER
        self._deadline = self._timer_at = self._review_at = NEVER
        self._drain_stated: tuple[object, ...] = ()
        self.leaving = False  # Its drain cannot be called off.
        self._term = 0
        self._cause = ""  # Of its drain, for the errors of calls that are cut off.
        self._preemptions = Preemptions(self.commands)
        self._resume: m.Serve | None = None
        self._expires_at = self._notice_at = NEVER
        if time_left_s is not None:
            self._expires_at = now + time_left_s
            self._notice_at = self._timer_at = self._expires_at - notice_s(time_left_s)
        self.send(HEAD, m.Join(info, time_left_s=time_left_s))

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        if worker := self.pool.workers.get(peer):  # type: ignore[arg-type]
            self._from_worker(worker, messages, now)
        elif peer == HEAD:
            self.tether.heard(now)
            for message in messages:
                if type(message) is not m.Welcome:
                    self._from_head(message, now)
                elif self.tether.welcomed(message, now):
                    self._welcomed(message, now)
                else:
                    return
        else:
            for message in messages:
                self._from_client(peer, message, now)

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer == HEAD:
            self.tether.lost("the connection to the head closed", now)
            self._preemptions.stated(m.Recall([]), now)  # Nothing could take their place.
        elif peer in self._peers:
            self._drop(self._peers[peer], now)
        self._door.principals.pop(peer, None)

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        return self._door.authenticate(token_id)

    def admitted(self, peer: Peer, principal: Principal) -> None:
        if principal.token in self._door.revoked:
            self.commands.append(Close(peer))
        else:
            self._door.principals[peer] = principal

    # The head

    def _from_head(self, message: m.Message, now: float) -> None:
        match message:
            case m.Propose():
                for proposal in message.proposals:
                    self._consider(proposal, now)
            case m.EndLease() if message.lease in self.ledger.leases:
                self._end(self.ledger.leases[message.lease], message.reason)
            case m.Heard(clock) if now <= self._serve_until:
                self._serve_until = max(self._serve_until, clock + self._orphan_s)
            case m.Recall(leases):
                self._recalls = set(leases)
                self._preemptions.stated(message, now)
                self._apply_recalls(list(self.lanes))
            case m.StartActor() | m.PackActor() | m.ResumeActor() if message.lease in self.hosts:
                self._direct(self.hosts[message.lease], message, now)
            case m.Amend(lease, shape, cards, absorbs):
                if absorbs in self.ledger.leases:
                    self.ledger.release(absorbs)
                if lease in self.ledger.leases:
                    self.ledger.amend(lease, shape, cards)
            case m.Drain(term, deadline_s, final):
                self._term, self._resume, self._drain_stated = term, None, ()
                self.drain(deadline_s, now, final)
            case m.Serve() if not self.leaving and message.term > self._term:
                self._told_to_serve(message, now)
            case m.OwnerGone(name):
                self._owner_gone(name, now)
            case m.Revoked(tokens):
                self._door.revoked = set(tokens)
                for peer in [p for p, who in self._door.principals.items() if who.token in tokens]:
                    self.commands.append(Close(peer))
                    self.disconnected(peer, now)
            case m.Upload():
                self._uploads.arrived(message)
            case m.Dismiss(reason, planned):
                self.commands.append(Exit(reason, planned))

    def _welcomed(self, welcome: m.Welcome, now: float) -> None:
        self._heartbeat_s, self._heartbeat_at, self._changed = welcome.heartbeat_s, now, True
        self._orphan_s, self._door.key = welcome.orphan_timeout_s, welcome.key
        self.pool.terms = structs.replace(welcome, token=None, key="")
        if not self.id:
            self.id = self.pool.node = welcome.id
            self._info, self._serve_until = (
                structs.replace(self._info, id=self.id),
                now + self._orphan_s,
            )
            self.ledger.add_node(Account.empty(self.id, self._info.total, self._info.labels))
            self.ledger.accounts[self.id].open = self.tally is None

    def head_reached(self, now: float) -> None:
        """Say everything, since this head may know nothing, or may have missed anything."""
        self.tether.reached(now)
        leases = [lease.as_proposal() for lease in self.ledger.leases.values()]
        hosts = self.hosts.items()
        unstarted = [lease for lease, host in hosts if host.worker is None]
        started = [
            lease for lease, host in hosts if host.phase not in (Phase.STARTING, Phase.ENDING)
        ]
        left = None if self._expires_at == NEVER else max(0.0, self._expires_at - now)
        holdings = m.Holdings(self._seen, leases, unstarted, started, list(self._deaths))
        self.send(HEAD, m.Join(self._info, self.tether.epoch, holdings, left))
        self._uploads.ask_again()
        self._recalls = set()
        self._preemptions.stated(m.Recall([]), now)
        self._apply_recalls(list(self.lanes))

    def unpacked(self, digest: str, now: float) -> None:
        attaches = [owner.attach for owner in self.owners.values() if owner.attach]
        environments = [a.environment for a in attaches] + [
            w.environment for w in self.pool.workers.values()
        ]
        self._uploads.unpacked(digest, {found.upload for found in environments if found})
        for owner in [owner for owner in self.owners.values() if not owner.ready]:
            owner.ready = self._uploads.ready(
                owner.attach.environment.upload if owner.attach else None
            )
            self._unpark(owner)
        deferred, self._deferred = self._deferred, []
        for order in (order for order in deferred if order.lease in self.hosts):
            self._direct(self.hosts[order.lease], order, now)

    def _consider(self, proposal: m.Proposal, now: float) -> None:
        self._seen, shape = proposal.lease, proposal.shape
        lease = Lease.of(proposal, self.id)
        if not self._fits(lease):
            self._changed = True  # The next heartbeat leaves it out, and that is the rejection.
            return
        self.ledger.grant(lease)
        seat = m.Seat(
            shape,
            (*proposal.lineage, lease.id),
            proposal.token,
            self._door.pass_for(proposal.token),
        )
        if shape.kind == "task":
            self._seat(lease, seat, now)
        elif shape.kind == "actor":
            self.hosts[lease.id] = Host(lease, seat, self.pool, self._host_ended)
        else:
            self._changed = True  # Its group is not ready until the head has heard.

    def _fits(self, lease: Lease) -> bool:
        if self._deadline <= 0 or (
            lease.within is not None and lease.within not in self.ledger.bundles
        ):
            return False
        account = self.ledger.account_of(lease)
        # Only the head knows which of its group's bundles this is.
        account.bundle = lease.shape.bundle
        cards_free = all(account.free.get(card, 0) >= amount for card, amount in lease.cards)
        return cards_free and placement.refusal(account, lease.shape) is None

    def _seat(self, lease: Lease, seat: m.Seat, now: float) -> None:
        name, shape_id = lease.request
        owner = self.owners.get(name) or self.owners.setdefault(name, Owner(name))
        lane = owner.ports.get(shape_id)
        if not isinstance(lane, Lane):
            lane = owner.ports[shape_id] = Lane(owner, shape_id, self.pool)
            lane.tally, self.lanes[lane] = self.tally, None
        lane.slots.append(Slot(lease, seat, now))
        self._stirred[lane] = None
        self._review_at = min(self._review_at, now + REVIEW_EVERY_S)

    def _direct(
        self, host: Host, order: m.StartActor | m.PackActor | m.ResumeActor, now: float
    ) -> None:
        if isinstance(order, m.StartActor):
            if self._uploads.ready(order.recipe.environment.upload):
                host.start(order)
            else:
                self._deferred.append(order)
        elif isinstance(order, m.PackActor):
            host.pause(order, now)
            self._timer_at = min(self._timer_at, host.resume_at)
        else:
            host.resume()
        self._stirred[host] = None

    def _end(self, lease: Lease, reason: str) -> None:
        """End a lease now, with all that runs under it."""
        if lease.shape.kind == "actor":
            self.hosts[lease.id].end(reason)
        elif lease.shape.kind == "bundle":
            self._ending[lease.id], bundle = None, self.ledger.bundles[lease.id]
            bundle.open = False
            for inner in list(bundle.leases.values()):
                self._end(inner, reason)
        elif isinstance(lane := self.owners[lease.owner].ports[lease.request[1]], Lane):
            self._evictions.add(lease.id)
            self._apply_recalls([lane])
            for slot in lane.slots:
                if slot.lease is lease and slot.worker is not None and slot.load:
                    lane.condemn(slot.worker, Verdict(m.Outcome.EVICTED, reason))

    def _apply_recalls(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            recalled = [slot for slot in lane.slots if self._is_recalled(slot.lease.id)]
            if recalled != lane.recalled:
                lane.recalled = recalled
                self._stirred[lane] = None

    def _is_recalled(self, lease: int) -> bool:
        if lease < 0:
            return lease in self.loans.by_lease[lease].scheduler.recalls.get(self.id, ())
        return lease in self._recalls or lease in self._evictions

    def drain(self, deadline_s: float | None, now: float, final: bool = True) -> None:
        """Take no new lease, hand queued calls back, and let running ones finish.

        Actors and bundles are the head's to move. The children of waiting tasks run on.
        """
        if final:
            self.leaving, self._resume, self._changed = True, None, True
        if deadline_s is not None:
            self._deadline = min(self._deadline, now + deadline_s)
            self._timer_at = now
        if self.tally is None:
            self.tally = m.Tally()
            self.commands.append(PostDraining(True))
            for peer in self._peers:
                self.send(peer, m.Leaving())
            for account in self.ledger.accounts.values():
                account.open = False
                self._evictions |= account.leases.keys()
            for lane in self.lanes:
                lane.tally = self.tally
            self._apply_recalls(list(self.lanes))

    def _told_to_serve(self, order: m.Serve, now: float) -> None:
        if self._changes_hands(order):
            self._cause = f": {order.reason}"
            self.drain(order.deadline_s, now, final=False)
        self._resume = order

    def _changes_hands(self, order: m.Serve) -> bool:
        account = self.ledger.accounts[self.id]
        return order.cluster != account.cluster or order.on_loan > account.on_loan

    def _serve_again(self, order: m.Serve) -> None:
        # A client that has had a goodbye will take back its calls, so none of them may start.
        if not all(owner.goodbye_at is None for owner in self.owners.values()):
            return
        if self._changes_hands(order):  # Nothing of the old cluster may be left.
            if self.ledger.leases or self.lanes or self.owners:
                return
            for worker in self.pool.workers.values():
                self.pool.kill(worker)
            if self.pool.workers:
                return
            self._uploads.clear()
        self._term, self._resume, self._changed, self._cause = order.term, None, True, ""
        self.tally, self._deadline, self._drain_stated = None, NEVER, ()
        self.commands.append(PostDraining(False))
        with self.ledger.refiling(account := self.ledger.accounts[self.id]):
            account.open, account.cluster, account.on_loan = True, order.cluster, order.on_loan
        for lane in self.lanes:
            lane.tally = None

    # Clients

    def _from_client(self, peer: Peer, message: m.Message, now: float) -> None:
        owner = self._peers.get(peer)
        if type(message) is m.Calls and owner is not None:
            if port := self._port(owner, message.shape_id, message.calls):
                port.accept(message.calls)
        elif type(message) is m.Attach:
            self._attach(peer, message, now)
        elif owner is None or owner.attach is None:
            raise ProtocolError(f"{type(message).__name__} before Attach")
        elif type(message) is m.Lend:
            self._lend(owner, self.pool.workers.get(owner.attach.worker or ""), message)
        elif type(message) is m.Value:
            self.stored(peer, message.key, message.data, len(message.data or b""))
        elif type(message) is m.Forget:
            self._cache.forget(owner, message.keys)
        elif type(message) is m.Open:
            if (host := self.hosts.get(message.lease)) and message.shape_id not in owner.ports:
                if not self._door.principals[peer].may_touch(host.user):
                    raise ProtocolError("a client asked for another user's actor")
                host.open(owner, message.shape_id)
                self._stirred[host] = None
        elif type(message) is m.Cancel:
            if port := self._port(owner, message.shape_id, message.calls):
                port.cancel(message.calls, message.kill)
        else:
            raise ProtocolError(f"unexpected {type(message).__name__}")

    def _port(self, owner: Owner, shape_id: int, calls: list[m.Call] | list[int]) -> Port | None:
        """The port for these calls. If it has closed, they go straight back."""
        port = owner.ports.get(shape_id)
        if port is not None:
            self._stir(port)
        elif owner.peer is not None and owner.goodbye_at is None:
            ids = [call if isinstance(call, int) else call.id for call in calls]
            self.send(owner.peer, m.Report(shape_id, [], ids, 0, 0, None))
        return port

    def _stir(self, port: Any) -> None:
        if type(port) is Caller:
            port.host.stirred[port] = None
            port = port.host
        self._stirred[port] = None

    def stored(self, peer: Peer, key: int, data: object, size: int) -> None:
        if owner := self._peers.get(peer):
            self._cache.store(owner, key, data, size)
            self._unpark(owner)

    def _unpark(self, owner: Owner) -> None:
        for port in owner.ports.values():
            if port.parked:
                port.unpark()
                self._stir(port)

    def _lend(self, owner: Owner, worker: Worker | None, statement: m.Lend) -> None:
        if worker is not None and worker.outfit.root == root_of(owner.id):
            self.loans.stated(worker, owner, statement)

    def _attach(self, peer: Peer, attach: m.Attach, now: float) -> None:
        principal, earlier = self._door.principals.get(peer), self._peers.get(peer)
        if (
            not principal
            or principal.scope != root_of(attach.client)
            or (earlier and earlier.id != attach.client)
        ):
            raise ProtocolError("a client's pass is for another client")
        owner = self.owners.get(attach.client)
        if owner is not None and owner.peer not in (None, peer):
            self._drop(owner, now)  # It has given up on its old connection, and on the calls there.
        owner = self.owners.setdefault(attach.client, Owner(attach.client))
        if owner.peer is None and self.tally is not None:
            self.send(peer, m.Leaving())
        owner.peer, owner.attach = peer, attach
        owner.ready = self._uploads.ready(attach.environment.upload)
        self._peers[peer] = owner
        for port in owner.ports.values():
            self._stir(port)
            for slot in port.slots if isinstance(port, Lane) else ():
                slot.idle_since = now

    def _owner_gone(self, name: str, now: float) -> None:
        for owner in [o for o in self.owners.values() if name in (o.id, root_of(o.id))]:
            self._drop(owner, now)
        for worker in [worker for worker in self.pool.idle if worker.outfit.root == name]:
            self.pool.kill(worker)

    def _drop(self, owner: Owner, now: float) -> None:
        del self.owners[owner.id]
        if owner.peer is not None:
            del self._peers[owner.peer], self._door.principals[owner.peer]
            self.commands.append(Close(owner.peer))
        owner.peer = None
        for port in owner.ports.values():
            if isinstance(port, Caller):
                port.host.hang_up(port)
            elif isinstance(port, Lane):
                self._abandon(port, now)
        for worker in [
            worker for worker, loan in self.loans.by_worker.items() if loan.borrower is owner
        ]:
            self.loans.forget(worker)
        self._cache.forget(owner, None)

    def _abandon(self, lane: Lane, now: float) -> None:
        del self.lanes[lane]
        self._stirred.pop(lane, None)
        for worker in lane.workers:
            if worker.sent:
                self.pool.kill(worker)
                self.loans.forget(worker)
            self.pool.give_back(worker, now)
        self._release([*lane.ended, *(slot.lease.id for slot in lane.slots)], now)

    def _release(self, leases: list[int], now: float) -> None:
        for lease in leases:
            if lease < 0:
                self.loans.release(lease, now)
            else:
                self._free(lease)
        self._timer_at = min(self._timer_at, self.pool.reap(now))

    def _free(self, lease: int) -> None:
        if self.ledger.account_of(self.ledger.leases[lease]).overdrafts:
            self.loans.due |= dict.fromkeys(self.loans.passed_up)  # A debt may now be repaid.
        self.ledger.release(lease)
        self._evictions.discard(lease)
        self._changed = True

    def _host_ended(self, host: Host) -> None:
        del self.hosts[host.lease.id]
        self._deaths += [host.death] if host.death else []
        self._free(host.lease.id)
        if self.tally is not None:
            self.tally.interrupted += len(host.sent)

    # Workers

    def _from_worker(self, worker: Worker, messages: list[Any], now: float) -> None:
        if worker.holder is not None:
            worker.holder.heard(worker, messages, now)
            self._stirred[worker.holder] = None
            if worker.deadline < self._timer_at:
                self._timer_at = worker.deadline
            if self.loans.by_worker and (loan := self.loans.by_worker.get(worker)):
                self.loans.due[loan] = None

    def revoked(self, worker_id: str, unstarted: int, position: Position | None) -> None:
        worker = self.pool.workers[worker_id]
        worker.revoking = False
        if worker.holder is not None:
            worker.holder.revoked(worker, unstarted, position)
            self._stirred[worker.holder] = None
        elif worker.verdict is not None:
            self.pool.kill(worker)

    def ended(self, worker_id: str, how: str, unstarted: int, position: Position | None) -> None:
        """A worker's process is gone, and all that it wrote has been received."""
        worker = self.pool.remove(worker_id)
        self.loans.forget(worker)
        if worker.holder is not None:
            worker.holder.lost(worker, how, unstarted, position)
            self._stirred[worker.holder] = None

    def out_of_memory(self, worker_id: str, reason: str) -> None:
        self._condemn(self.pool.workers[worker_id], Verdict(m.Outcome.CRASHED, reason))

    def _condemn(self, worker: Worker, verdict: Verdict) -> None:
        if worker.holder is None:
            self.pool.kill(worker)
        else:
            worker.holder.condemn(worker, verdict)

    # Decisions

    def decide(self, now: float) -> None:
        if now > self._serve_until:
            self.commands[:] = [Exit(f"the head has been silent for {self._orphan_s:g} s", False)]
            return
        if self._stirred and self.lanes and self._review_at > now + REVIEW_EVERY_S:
            self._review_at = now + REVIEW_EVERY_S
        if now >= self.tether.wake_at:
            self.tether.decide(now)
        if now >= self._review_at:
            self._review(now)
        if now >= self._timer_at:
            self._enforce_deadlines(now)
        if self._preemptions.deadlines or self._preemptions.warned:
            self._preempt(now)
        loans = self.loans
        while self._stirred or loans.due:
            if loans.due:
                self._settle_loans(now)
            while self._stirred:
                holder = self._stirred.popitem()[0]
                holder.flow(now)
                if type(holder) is Lane and holder.ended:
                    self._tidy(holder, now)
        if self._ending:
            for lease in [n for n in self._ending if not self.ledger.bundles[n].leases]:
                del self._ending[lease]
                self._free(lease)
        if self.tally is not None:
            self._leave(self.tally, now)
        if self._resume is not None:
            self._serve_again(self._resume)
        if self.tally is None and (self._changed or now >= self._heartbeat_at):
            self._beat(False, now)
        self.wake_at = min(self._review_at, self._timer_at, self._heartbeat_at, self.tether.wake_at)

    def _preempt(self, now: float) -> None:
        for lease in self._preemptions.due(self.pool.workers.values(), now):
            if lease in self.ledger.leases:
                self._end(self.ledger.leases[lease], m.PREEMPTED)
        self._timer_at = min(self._timer_at, self._preemptions.wake_at)

    def _settle_loans(self, now: float) -> None:
        loans = self.loans
        while loans.due:
            loan = loans.due.popitem()[0]
            for lease, seat in loans.decide(loan, now):
                self._seat(lease, seat, now)
            if loan.scheduler.ledger.leases:
                self._apply_recalls([p for p in loan.borrower.ports.values() if type(p) is Lane])
            if (
                type(lane := loan.worker.holder) is Lane
                and not loan.worker.stalled
                and loans.waiting(loan)
            ):
                lane.stall(loan.worker)
                self._stirred[lane] = None
            if loans.changed:
                loans.changed, self._changed = False, True
                self.ledger.set_loans(self.id, list(loans.passed_up.values()))
            while loans.taken_back:
                # The lender goes on at once, but no call starts after it until the debt is repaid.
                lender = self.ledger.leases.get(loans.taken_back.pop())
                if lender is not None and self.ledger.account_of(lender).debt:
                    self._evictions.add(lender.id)
                    self._apply_recalls(list(self.lanes))
        self._timer_at = min(self._timer_at, loans.wake_at)

    def _review(self, now: float) -> None:
        calm = True
        for lane in self.lanes:
            lane.review(now, self.tether.connected or lane.owner.peer is None)
            self._stirred[lane] = None
            calm &= all(slot.worker and slot.worker.stalled for slot in lane.slots)
        interval = SLOW_REVIEW_EVERY_S if calm else REVIEW_EVERY_S
        self._review_at = now + interval if self.lanes else NEVER

    def _enforce_deadlines(self, now: float) -> None:
        self.loans.review(now)
        if now >= self._notice_at:
            self._notice_at = NEVER
            self.drain(max(0.0, self._expires_at - now - LAST_WORDS_S), now)
        self._timer_at = min(self.pool.reap(now), self.loans.wake_at, self._notice_at)
        if now >= self._deadline:
            self._deadline = 0.0
            reason = f"node {self.id} reached the deadline of its drain{self._cause}"
            for lane in self.lanes:
                for worker in lane.workers:
                    lane.condemn(worker, Verdict(m.Outcome.EVICTED, reason))
            for account in self.ledger.accounts.values():
                for lease in list(account.leases.values()):
                    self._end(lease, reason)
            return
        self._timer_at = min(self._timer_at, self._deadline)
        for host in self.hosts.values() if self.tally is not None else ():
            if now >= host.resume_at:
                self._stirred[host] = None
            else:
                self._timer_at = min(self._timer_at, host.resume_at)
        for worker in (worker for lane in self.lanes for worker in lane.workers):
            if now < worker.deadline:
                self._timer_at = min(self._timer_at, worker.deadline)
            elif worker.sent:
                call, worker.deadline = worker.sent[0], NEVER
                reason = f"it ran past its timeout of {call.timeout_s:g} s"
                self._condemn(worker, Verdict(m.Outcome.TIMED_OUT, reason, call.id))

    def _tidy(self, lane: Lane, now: float) -> None:
        self._release(lane.ended, now)
        lane.ended = []
        owner = lane.owner
        if not lane.slots:
            del owner.ports[lane.shape_id], self.lanes[lane]
            if owner.peer is None and not owner.ports:
                del self.owners[owner.id]

    def _leave(self, tally: m.Tally, now: float) -> None:
        idle = not self.ledger.leases and not self.lanes
        for owner in list(self._peers.values()) if idle else ():
            if owner.goodbye_at is None:
                owner.goodbye_at = now
                self.send(owner.peer, m.Goodbye(self._term))  # type: ignore[arg-type]
            last_words_at = max(owner.goodbye_at, self._deadline) + LAST_WORDS_S
            expires_at = min(owner.goodbye_at + GOODBYE_GRACE_S, last_words_at)
            if now >= expires_at:
                self._drop(owner, now)
            else:
                self._timer_at = min(self._timer_at, expires_at)
        tally.running = sum(len(lane.slots) for lane in self.lanes)
        state = (tally.running, idle and not self.owners)
        if self._changed or state != self._drain_stated or now >= self._heartbeat_at:
            self._drain_stated = state
            self._beat(state[1], now)

    def _beat(self, empty: bool, now: float) -> None:
        if not self.id:
            self._drain_stated = ()
            return
        if (
            empty and self.leaving and not self.tether.connected
        ):  # It was told to leave, and has nothing left.
            self.commands.append(Exit("it was drained", planned=True))
        clock = 0.0
        if now >= self._heartbeat_at:
            clock, self._heartbeat_at = now, now + self._heartbeat_s
        leases = list(self.ledger.leases) if self._changed else None
        loans = list(self.loans.passed_up.values())
        self.send(
            HEAD,
            m.Heartbeat(
                self._manager,
                self._seen,
                leases,
                clock,
                loans,
                self.tally,
                empty,
                self._term,
                self.leaving,
                self.ledger.accounts[self.id].cluster,
            ),
        )
        self._changed = False
