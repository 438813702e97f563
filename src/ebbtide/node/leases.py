"""A node's leases and what holds them. The head proposes one; only the node grants or ends it."""

from collections import deque

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER
from ebbtide.node.door import Door
from ebbtide.node.host import Host, Phase
from ebbtide.node.lane import Lane, Slot
from ebbtide.node.loans import Loans
from ebbtide.node.pool import Pool
from ebbtide.node.preemption import Preemptions
from ebbtide.node.records import Holder, Owner, Verdict
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.ledger import Ledger

REVIEW_EVERY_S = 0.02
SLOW_REVIEW_EVERY_S = 0.25  # While every lease is in a long call.
MAX_REMEMBERED_DEATHS = 256  # To tell a head that may have missed them.


class Leases:
    def __init__(self, pool: Pool, door: Door) -> None:
        self.ledger = Ledger()
        self.loans = Loans(self.ledger)
        self.owners: dict[str, Owner] = {}  # Those that have a lease here, or are connected.
        self.lanes: dict[Lane, None] = {}
        self.hosts: dict[int, Host] = {}  # By lease.
        self.stirred: dict[Holder, None] = {}  # Those that may have something to do.
        self.tally: m.Tally | None = None  # Counts while the node drains.
        self.seen = 0  # The last proposal.
        self.changed = False  # Since the last heartbeat.
        self.timer_at = self.review_at = NEVER
        self._pool = pool
        self._door = door
        self._preemptions = Preemptions(pool.commands)
        self._deaths: deque[m.ActorDied] = deque(maxlen=MAX_REMEMBERED_DEATHS)
        self._recalls: set[int] = set()  # The head's.
        self._evictions: set[int] = set()  # Recalls of the node's own, which nothing withdraws.
        self._ending: dict[int, None] = {}  # Bundles that go once they are empty.

    @property
    def account(self) -> Account:
        return self.ledger.accounts[self._pool.node]

    def holdings(self) -> m.Holdings:
        leases = [lease.as_proposal() for lease in self.ledger.leases.values()]
        hosts = self.hosts.items()
        unstarted = [lease for lease, host in hosts if host.worker is None]
        started = [n for n, host in hosts if host.phase not in (Phase.STARTING, Phase.ENDING)]
        return m.Holdings(self.seen, leases, unstarted, started, list(self._deaths))

    # Granting

    def consider(self, proposal: m.Proposal, in_time: bool, now: float) -> None:
        self.seen, shape = proposal.lease, proposal.shape
        lease = Lease.of(proposal, self._pool.node)
        if not (in_time and self._fits(lease)):
            self.changed = True  # The next heartbeat leaves it out, and that is the rejection.
            return
        self.ledger.grant(lease)
        lineage, token = (*proposal.lineage, lease.id), proposal.token
        seat = m.Seat(shape, lineage, token, self._door.pass_for(token))
        if shape.kind == "task":
            self._seat(lease, seat, now)
        elif shape.kind == "actor":
            self.hosts[lease.id] = Host(lease, seat, self._pool, self._host_ended)
        else:
            self.changed = True  # Its group is not ready until the head has heard.

    def _fits(self, lease: Lease) -> bool:
        if lease.within is not None and lease.within not in self.ledger.bundles:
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
            lane = owner.ports[shape_id] = Lane(owner, shape_id, self._pool)
            lane.tally, self.lanes[lane] = self.tally, None
        lane.slots.append(Slot(lease, seat, now))
        self.stirred[lane] = None
        self.review_at = min(self.review_at, now + REVIEW_EVERY_S)

    def amend(self, order: m.Amend) -> None:
        if order.absorbs in self.ledger.leases:
            self.ledger.release(order.absorbs)
        if order.lease in self.ledger.leases:
            self.ledger.amend(order.lease, order.shape, order.cards)

    # Recalling

    def recall(self, recall: m.Recall, now: float) -> None:
        self._recalls = set(recall.leases)
        self._preemptions.stated(recall, now)
        self._apply_recalls(list(self.lanes))

    def call_off_preemptions(self, now: float) -> None:
        self._preemptions.stated(m.Recall([]), now)

    def close(self) -> None:
        """Grant no more, and recall all. The children of waiting tasks run on."""
        for account in self.ledger.accounts.values():
            account.open = False
            self._evictions |= account.leases.keys()
        self._count_with(m.Tally())
        self._apply_recalls(list(self.lanes))

    def open(self, cluster: str, on_loan: bool) -> None:
        with self.ledger.refiling(account := self.account):
            account.open, account.cluster, account.on_loan = True, cluster, on_loan
        self._count_with(None)

    def _count_with(self, tally: m.Tally | None) -> None:
        self.tally, self.changed = tally, True
        for lane in self.lanes:
            lane.tally = tally

    def _apply_recalls(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            recalled = [slot for slot in lane.slots if self._is_recalled(slot.lease.id)]
            if recalled != lane.recalled:
                lane.recalled = recalled
                self.stirred[lane] = None

    def _is_recalled(self, lease: int) -> bool:
        if lease < 0:
            return lease in self.loans.by_lease[lease].scheduler.recalls.get(self._pool.node, ())
        return lease in self._recalls or lease in self._evictions

    # Ending

    def end(self, lease: Lease, reason: str) -> None:
        """End a lease now, with all that runs under it."""
        if lease.shape.kind == "actor":
            self.hosts[lease.id].end(reason)
        elif lease.shape.kind == "bundle":
            self._ending[lease.id], bundle = None, self.ledger.bundles[lease.id]
            bundle.open = False
            for inner in list(bundle.leases.values()):
                self.end(inner, reason)
        elif isinstance(lane := self.owners[lease.owner].ports[lease.request[1]], Lane):
            self._evictions.add(lease.id)
            self._apply_recalls([lane])
            for slot in lane.slots:
                if slot.lease is lease and slot.worker is not None and slot.load:
                    lane.condemn(slot.worker, Verdict(m.Outcome.EVICTED, reason))

    def end_all(self, reason: str) -> None:
        if self.tally is not None:
            self.tally.ended += sum(host.phase is not Phase.ENDING for host in self.hosts.values())
        for lane in self.lanes:
            for worker in lane.workers:
                lane.condemn(worker, Verdict(m.Outcome.EVICTED, reason))
        for account in self.ledger.accounts.values():
            for lease in list(account.leases.values()):
                self.end(lease, reason)

    def abandon(self, lane: Lane, now: float) -> None:
        """Its owner has gone."""
        del self.lanes[lane]
        self.stirred.pop(lane, None)
        for worker in lane.workers:
            if worker.sent:
                self._pool.kill(worker)
                self.loans.forget(worker)
            self._pool.give_back(worker, now)
        self._release([*lane.ended, *(slot.lease.id for slot in lane.slots)], now)

    def _tidy(self, lane: Lane, now: float) -> None:
        self._release(lane.ended, now)
        lane.ended = []
        owner = lane.owner
        if not lane.slots:
            del owner.ports[lane.shape_id], self.lanes[lane]
            if owner.peer is None and not owner.ports:
                del self.owners[owner.id]

    def _release(self, leases: list[int], now: float) -> None:
        for lease in leases:
            if lease < 0:
                self.loans.release(lease, now)
            else:
                self._free(lease)
        self.timer_at = min(self.timer_at, self._pool.reap(now))

    def _free(self, lease: int) -> None:
        if self.ledger.account_of(self.ledger.leases[lease]).overdrafts:
            self.loans.due |= dict.fromkeys(self.loans.passed_up)  # A debt may now be repaid.
        self.ledger.release(lease)
        self._evictions.discard(lease)
        self.changed = True

    def _host_ended(self, host: Host) -> None:
        del self.hosts[host.lease.id]
        self._deaths += [host.death] if host.death else []
        self._free(host.lease.id)
        if self.tally is not None:
            self.tally.interrupted += len(host.sent)

    # Decisions

    def decide(self, replaceable: bool, now: float) -> None:
        """`replaceable` says whether the head is there, to grant again what is ended as idle."""
        stirred, loans = self.stirred, self.loans
        if stirred and self.lanes and self.review_at > now + REVIEW_EVERY_S:
            self.review_at = now + REVIEW_EVERY_S
        if now >= self.review_at:
            self._review(replaceable, now)
        if now >= self.timer_at:
            self._run_timers(now)
        if self._preemptions.deadlines or self._preemptions.warned:
            self._preempt(now)
        while stirred or loans.due:
            if loans.due:
                self._settle_loans(now)
            while stirred:
                holder = stirred.popitem()[0]
                holder.flow(now)
                if type(holder) is Lane and holder.ended:
                    self._tidy(holder, now)
        if self._ending:
            for lease in [n for n in self._ending if not self.ledger.bundles[n].leases]:
                del self._ending[lease]
                self._free(lease)

    def _review(self, replaceable: bool, now: float) -> None:
        calm = True
        for lane in self.lanes:
            lane.review(now, replaceable or lane.owner.peer is None)
            self.stirred[lane] = None
            calm &= all(slot.worker and slot.worker.stalled for slot in lane.slots)
        interval = SLOW_REVIEW_EVERY_S if calm else REVIEW_EVERY_S
        self.review_at = now + interval if self.lanes else NEVER

    def _run_timers(self, now: float) -> None:
        self.loans.review(now)
        self.timer_at = min(self._pool.reap(now), self.loans.wake_at)
        for host in self.hosts.values() if self.tally is not None else ():
            if now >= host.resume_at:
                self.stirred[host] = None
            else:
                self.timer_at = min(self.timer_at, host.resume_at)
        for lane in self.lanes:
            self.timer_at = min(self.timer_at, lane.enforce_timeouts(now))

    def _preempt(self, now: float) -> None:
        for lease in self._preemptions.due(self._pool.workers.values(), now):
            if lease in self.ledger.leases:
                self.end(self.ledger.leases[lease], m.PREEMPTED)
        self.timer_at = min(self.timer_at, self._preemptions.wake_at)

    def _settle_loans(self, now: float) -> None:
        loans = self.loans
        while loans.due:
            loan = loans.due.popitem()[0]
            for lease, seat in loans.decide(loan, now):
                self._seat(lease, seat, now)
            if loan.scheduler.ledger.leases:
                self._apply_recalls([p for p in loan.borrower.ports.values() if type(p) is Lane])
            lender = loan.worker
            if type(lane := lender.holder) is Lane and not lender.stalled and loans.waiting(loan):
                lane.stall(lender)
                self.stirred[lane] = None
            if loans.changed:
                loans.changed, self.changed = False, True
                self.ledger.set_loans(self._pool.node, list(loans.passed_up.values()))
            while loans.taken_back:
                # The lender goes on at once, but no call starts after it until the debt is repaid.
                lent = self.ledger.leases.get(loans.taken_back.pop())
                if lent is not None and self.ledger.account_of(lent).debt:
                    self._evictions.add(lent.id)
                    self._apply_recalls(list(self.lanes))
        self.timer_at = min(self.timer_at, loans.wake_at)
