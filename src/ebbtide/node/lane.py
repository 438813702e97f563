"""One client's leases of one shape on this node, and the tasks that flow through them.

Whatever has not started can be taken back, so sending ahead never leaves a call behind a slow one,
or on a leaving node.
"""

from operator import attrgetter
from typing import Any

from msgspec import Struct

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Peer, Send
from ebbtide.node.pool import Pool
from ebbtide.node.port import HORIZON_S, Pace, Port
from ebbtide.node.records import Owner, Position, Verdict, Worker
from ebbtide.scheduling.account import Lease

# An idle lease is kept this long, so that calls made one at a time need not ask the head.
LINGER_S = 0.05
# How long a lease waits for its owner to connect.
ATTACH_GRACE_S = 2.0
GATHER_S = 0.004

_LOAD = attrgetter("load")


class Slot(Struct, eq=False):
    lease: Lease
    seat: m.Seat
    idle_since: float
    worker: Worker | None = None

    @property
    def load(self) -> int:
        return len(self.worker.sent) if self.worker else 0

    @property
    def source(self) -> object:
        """Leases of a lane that have the same source free the same room when they end."""
        return self.lease.id < 0, self.lease.within, self.lease.cards


class Lane(Port):
    def __init__(self, owner: Owner, shape_id: int, pool: Pool) -> None:
        super().__init__(owner, shape_id, pool)
        self.slots: list[Slot] = []
        self.recalled: list[Slot] = []
        self.ended: list[int] = []  # Leases for the node to release.
        self.tally: m.Tally | None = None  # Counts while the node drains.
        self._pace = Pace()
        self._trim = False
        self._reported_at, self._slots = 0.0, 0

    @property
    def workers(self) -> list[Worker]:
        return [slot.worker for slot in self.slots if slot.worker is not None]

    def audience(self) -> Peer | None:
        return self.owner.peer

    # Events

    def heard(self, worker: Worker, messages: list[Any], now: float) -> None:
        results = []
        for message in messages:
            if type(message) is m.Done:
                results.append(message)
                call, worker.deadline = worker.sent.popleft(), NEVER
            elif type(message) is m.Started:
                worker.deadline = (
                    now + (worker.sent[0].timeout_s or NEVER) + worker.sent[0].cutoff_s
                )
            else:
                if type(message) is m.Piece:
                    worker.deadline = NEVER
                if self.owner.peer is not None:
                    self.pool.commands.append(Send(self.owner.peer, message))
        if results:
            self._pace.measured(results, call)
            worker.progress_at, worker.stalled = now, False
            worker.answered += len(results)
            worker.finished += len(results)
            self.done += results
            if self.tally is not None:
                self.tally.finished += len(results)

    def cancel(self, ids: list[int], kill: bool) -> None:
        wanted = set(ids)
        for worker in self.workers:
            if found := wanted.intersection(call.id for call in worker.sent):
                worker.cancelled |= dict.fromkeys(found, kill)
                wanted -= found
                self.pool.revoke(worker)
        self.discard(wanted)

    def stall(self, worker: Worker) -> None:
        """The worker's call will be a while, so nothing should wait behind it."""
        if not worker.stalled and worker.sent:
            worker.stalled = True
            if len(worker.sent) > 1 or worker.sent[0].cutoff_s:
                self.pool.revoke(worker)

    def condemn(self, worker: Worker, verdict: Verdict) -> None:
        """Kill a worker, once it is certain which call it is in."""
        if worker.verdict is None:
            worker.verdict = verdict
            self.pool.revoke(worker)

    def revoked(self, worker: Worker, unstarted: int, position: Position | None) -> None:
        self._take_back(worker, unstarted)
        running = worker.sent[-1] if worker.sent else None
        if running is not None and worker.cancelled.get(running.id):
            worker.verdict = Verdict(m.Outcome.CRASHED, "it was cancelled")
        worker.cancelled.clear()
        verdict = worker.verdict
        if verdict is not None and verdict.call in (None, running and running.id):
            self.pool.kill(worker)
        elif not worker.killed:
            worker.verdict = None
            if running is not None and position is not None and position[0] == running.id:
                self.done.append(m.Done(running.id, m.Outcome.SHORTENED, b"", 0, position[1] + 1))

    def lost(self, worker: Worker, how: str, unstarted: int, position: Position | None) -> None:
        # A worker that dies before its first call costs that call a try, or this could loop.
        spared = worker.answered or worker.killed
        self._take_back(worker, unstarted if spared else min(unstarted, len(worker.sent) - 1))
        crash = Verdict(m.Outcome.CRASHED, f"its worker on node {self.pool.node} {how}")
        verdict = worker.verdict if worker.killed and worker.verdict else crash
        for call in worker.sent:
            item = position[1] if position and position[0] == call.id else m.UNKNOWN_ITEM
            self.done.append(m.Done(call.id, verdict.outcome, verdict.reason.encode(), 0, item))
            if self.tally is not None:
                self.tally.interrupted += 1
        for slot in self.slots:
            if slot.worker is worker:
                slot.worker, slot.idle_since = None, worker.progress_at

    def _take_back(self, worker: Worker, count: int) -> None:
        for _ in range(count):
            call = worker.sent.pop()
            if call.id in worker.cancelled:
                self.returned.append(call.id)
            else:
                self.queue.appendleft(call)
        self._trim = True

    def _unload(self, worker: Worker | None) -> None:
        if worker is not None and worker.ticketed and len(worker.sent) > 1:
            self.pool.revoke(worker)

    # Decisions

    def review(self, now: float, replaceable: bool) -> None:
        """Run every so often: end idle leases, and free calls that are stuck behind slow ones.

        While the head is away no lease could be replaced, so none is ended for being idle.
        """
        attach = self.owner.attach
        linger = LINGER_S + 2 * attach.round_trip_s if attach else ATTACH_GRACE_S
        patience = HORIZON_S + 2 * min(self._pace.duration_s or 0, HORIZON_S)
        for slot in list(self.slots):
            worker = slot.worker
            if worker is None or not worker.sent:
                idle_s = now - max(slot.idle_since, worker.progress_at if worker else 0.0)
                if idle_s > linger and replaceable and not self.queue and not self.parked:
                    self._end(slot, now)
                continue
            if now - worker.progress_at > max(patience, 1.5 * worker.sent[0].cutoff_s):
                self.stall(worker)
            elif len(worker.sent) > 2 * self._pace.depth + 4 * worker.finished:
                self._unload(worker)
            worker.finished = 0

    def enforce_timeouts(self, now: float) -> float:
        """Stop the calls that have run too long, and say when the next one will have."""
        for worker in self.workers:
            if now >= worker.deadline and worker.sent:
                call, worker.deadline = worker.sent[0], NEVER
                reason = f"it ran past its timeout of {call.timeout_s:g} s"
                self.condemn(worker, Verdict(m.Outcome.TIMED_OUT, reason, call.id))
        return min((w.deadline for w in self.workers if w.deadline > now), default=NEVER)

    def flow(self, now: float) -> None:
        """End recalled leases, feed the workers, and report to the owner."""
        if self.recalled:
            self._yield_leases(now)
        depth = 1 if self.recalled else self._pace.depth
        self._feed(depth, now)
        held = window = borrowed = 0
        for slot in self.slots:
            worker = slot.worker
            window += 1 if worker is not None and worker.stalled else depth
            held += len(worker.sent) if worker is not None else 0
            borrowed += slot.lease.id < 0
        slots = len(self.slots) - len(self.recalled)
        if self._trim or self.recalled or not slots:
            self._trim = False
            count = self.hand_back(max(0, window - held) if slots else None)
            if self.tally is not None:
                self.tally.handed_back += count
        # Under a flood, a few results go together: waking the client for each costs more than it.
        flooded = held > slots + window // 2 and not self.returned and slots == self._slots
        if flooded and now < self._reported_at + GATHER_S:
            return
        self._reported_at, self._slots = now, slots
        # Calls that are finishing under a recall count against the window, but make no room.
        self.report(slots, window if slots else 0, self._pace.duration_s, borrowed)

    def _yield_leases(self, now: float) -> None:
        """Of leases that are alike, the first to fall idle goes, whichever was named."""
        for slot in [slot for slot in self.slots if not slot.load]:
            if any(named.source == slot.source for named in self.recalled):
                self._end(slot, now)
        if self.recalled:
            for worker in self.workers:
                self._unload(worker)

    def _end(self, slot: Slot, now: float) -> None:
        self.slots.remove(slot)
        self.ended.append(slot.lease.id)
        if alike := [named for named in self.recalled if named.source == slot.source]:
            self.recalled.remove(slot if slot in alike else alike[0])
        if slot.worker is not None:
            self.pool.give_back(slot.worker, now)

    def _feed(self, depth: int, now: float) -> None:
        """Level the workers' loads, emptiest first."""
        queue, slots = self.queue, self.slots
        if len(slots) > 1:
            slots = sorted(slots, key=_LOAD)
            if not queue and not slots[0].load:
                self._unload(slots[-1].worker)
        if not queue or not slots:
            return
        level = min(depth, -(-(len(queue) + sum(map(_LOAD, slots))) // len(slots)))
        for slot in slots:
            count = min(level - slot.load, len(queue))
            if count <= 0:
                break
            worker = slot.worker
            if worker is None:
                worker = slot.worker = self.pool.take(slot.lease)
                worker.holder = self
            if not (worker.revoking or worker.killed or (worker.stalled and worker.sent)):
                self._dispatch(slot, worker, [queue.popleft() for _ in range(count)], now)

    def _dispatch(self, slot: Slot, worker: Worker, calls: list[m.Call], now: float) -> None:
        attach = self.owner.attach
        if attach is not None and worker.environment is not attach.environment:
            self.pool.set_up(worker, attach.environment)
        if not worker.sent:
            worker.progress_at, worker.stalled = now, False
        worker.sent += calls
        worker.finished += len(calls) // 4  # So that a fresh batch is not taken for a backlog.
        self.pool.dispatch(worker, self.owner, slot.seat, calls)
