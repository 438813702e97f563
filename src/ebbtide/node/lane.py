"""One client's leases of one shape on this node, and the calls that flow through them.

Short calls are sent ahead, enough to keep a worker busy for HORIZON_S. Whatever has not started
can be taken back, so sending ahead never leaves a call behind a slow one, or on a leaving node.
"""

from collections import deque
from operator import attrgetter

from msgspec import Struct

from ebbtide.model import messages as m
from ebbtide.model.machine import Command, Send
from ebbtide.model.shape import Shape
from ebbtide.node.pool import Pool
from ebbtide.node.records import Dispatch, Owner, Position, Revoke, Share, Verdict, Worker

HORIZON_S = 0.025
# An idle lease is kept this long, so that calls made one at a time need not ask the head.
LINGER_S = 0.05
# How long a lease waits for its owner to connect.
ATTACH_GRACE_S = 2.0

_LOAD = attrgetter("load")


class Slot(Struct, eq=False):
    lease: int
    idle_since: float
    worker: Worker | None = None

    @property
    def load(self) -> int:
        return len(self.worker.sent) if self.worker else 0


class Lane:
    def __init__(
        self, owner: Owner, shape_id: int, shape: Shape, pool: Pool, commands: list[Command]
    ) -> None:
        self.owner = owner
        self.shape_id = shape_id
        self.shape = shape
        self.slots: list[Slot] = []
        self.recalled: set[int] = set()
        self.ended: list[int] = []  # Leases for the node to release.
        self.tally: m.Tally | None = None  # Counts while the node drains.
        self.queue: deque[m.Call] = deque()
        self.parked: list[m.Call] = []  # Their large values are still on the way.
        self._pool = pool
        self._commands = commands
        self._done: list[m.Done] = []
        self._returned: list[int] = []
        self._duration_s: float | None = None
        self._depth = 1
        self._stated = (0, 0)
        self._trim = False

    @property
    def workers(self) -> list[Worker]:
        return [slot.worker for slot in self.slots if slot.worker is not None]

    # Events

    def accept(self, calls: list[m.Call]) -> None:
        values = self.owner.values
        for call in calls:
            if call.function in values and (not call.needs or values.keys() >= set(call.needs)):
                self.queue.append(call)
            else:
                self.parked.append(call)

    def unpark(self) -> None:
        parked, self.parked = self.parked, []
        self.accept(parked)

    def finished(self, worker: Worker, results: list[m.Done], now: float) -> None:
        seconds = 0.0
        for done in results:
            worker.sent.popleft()
            seconds += done.seconds
        mean = seconds / len(results)
        duration = mean if self._duration_s is None else 0.75 * self._duration_s + 0.25 * mean
        self._duration_s = duration
        self._depth = min(m.MAX_CALLS_PER_MESSAGE, 1 + int(HORIZON_S / (duration + 1e-9)))
        worker.progress_at, worker.stalled, worker.proven = now, False, True
        worker.finished += len(results)
        self._done += results
        if self.tally is not None:
            self.tally.finished += len(results)

    def cancel(self, ids: list[int], kill: bool) -> None:
        wanted = set(ids)
        self.queue = deque(call for call in self.queue if call.id not in wanted)
        self.parked = [call for call in self.parked if call.id not in wanted]
        for worker in self.workers:
            if found := wanted.intersection(call.id for call in worker.sent):
                worker.cancelled |= dict.fromkeys(found, kill)
                wanted -= found
                self._revoke(worker)
        self._returned += sorted(wanted)

    def condemn(self, worker: Worker, verdict: Verdict) -> None:
        """Kill a worker, once it is certain which call it is in."""
        if worker.verdict is None:
            worker.verdict = verdict
            self._revoke(worker)

    def revoked(self, worker: Worker, unstarted: int, position: Position | None) -> None:
        self._take_back(worker, unstarted)
        running = worker.sent[-1] if worker.sent else None
        if running is not None and worker.cancelled.get(running.id):
            worker.verdict = Verdict(m.Outcome.CRASHED, "it was cancelled")
        worker.cancelled.clear()
        verdict = worker.verdict
        if verdict is not None and verdict.call in (None, running and running.id):
            self._pool.kill(worker)
        elif not worker.killed:
            worker.verdict = None
            if running is not None and position is not None and position[0] == running.id:
                self._done.append(m.Done(running.id, m.Outcome.SHORTENED, b"", 0, position[1] + 1))

    def lost(self, worker: Worker, how: str, unstarted: int, position: Position | None) -> None:
        # A worker that dies before its first call costs that call a try, or this could loop.
        spared = worker.proven or worker.killed
        self._take_back(worker, unstarted if spared else min(unstarted, len(worker.sent) - 1))
        reason = f"its worker on node {self._pool.node} {how}"
        verdict = worker.verdict if worker.killed else None
        outcome, reason = (verdict.outcome, verdict.reason) if verdict else (None, reason)
        for call in worker.sent:
            item = position[1] if position and position[0] == call.id else m.UNKNOWN_ITEM
            self._done.append(
                m.Done(call.id, outcome or m.Outcome.CRASHED, reason.encode(), 0, item)
            )
            if self.tally is not None:
                self.tally.interrupted += 1
        for slot in self.slots:
            if slot.worker is worker:
                slot.worker, slot.idle_since = None, worker.progress_at

    def _take_back(self, worker: Worker, count: int) -> None:
        for _ in range(count):
            call = worker.sent.pop()
            if call.id in worker.cancelled:
                self._returned.append(call.id)
            else:
                self.queue.appendleft(call)
        self._trim = True

    def _unload(self, worker: Worker | None) -> None:
        if worker is not None and worker.ticketed and len(worker.sent) > 1:
            self._revoke(worker)

    def _revoke(self, worker: Worker) -> None:
        if not worker.revoking:
            worker.revoking, worker.ticketed = True, False
            self._commands.append(Revoke(worker.id))

    # Decisions

    def review(self, now: float) -> None:
        """Run every so often: end idle leases, and free calls that are stuck behind slow ones."""
        attach = self.owner.attach
        linger = LINGER_S + 2 * attach.round_trip_s if attach else ATTACH_GRACE_S
        for slot in list(self.slots):
            worker = slot.worker
            if worker is None or not worker.sent:
                idle_s = now - max(slot.idle_since, worker.progress_at if worker else 0.0)
                if idle_s > linger and not self.queue and not self.parked:
                    self._end(slot, now)
                continue
            chunk_s = worker.sent[0].cutoff_s
            patience = max(HORIZON_S + 2 * min(self._duration_s or 0, HORIZON_S), 1.5 * chunk_s)
            if not worker.stalled and now - worker.progress_at > patience:
                worker.stalled = True
                if len(worker.sent) > 1 or chunk_s:
                    self._revoke(worker)
            elif len(worker.sent) > 2 * self._depth + 4 * worker.finished:
                self._unload(worker)
            worker.finished = 0

    def flow(self, now: float) -> None:
        """End recalled leases, feed the workers, and report to the owner."""
        if self.recalled:
            self._yield_leases(now)
        depth = 1 if self.recalled else self._depth
        if not self.recalled:
            self._feed(depth, now)
        slots = len(self.slots) - len(self.recalled)
        held = window = 0
        for slot in self.slots:
            worker = slot.worker
            window += 1 if worker is not None and worker.stalled else depth
            held += len(worker.sent) if worker is not None else 0
        window -= len(self.recalled)
        if self._trim or self.recalled or not slots:
            self._hand_back(keep=max(0, window - held), everything=not slots)
        if self._done or self._returned or (slots, window) != self._stated:
            self._report(slots, window)

    def _yield_leases(self, now: float) -> None:
        """Leases of a lane are alike, so the first to fall idle goes, whichever was named."""
        for slot in list(self.slots):
            if self.recalled and not slot.load:
                self._end(slot, now)
        if self.recalled:
            for worker in self.workers:
                self._unload(worker)

    def _end(self, slot: Slot, now: float) -> None:
        self.slots.remove(slot)
        self.ended.append(slot.lease)
        if self.recalled:
            self.recalled.remove(slot.lease if slot.lease in self.recalled else max(self.recalled))
        if slot.worker is not None:
            self._pool.give_back(slot.worker, now)

    def _feed(self, depth: int, now: float) -> None:
        """Level the workers' loads, emptiest first."""
        queue, slots = self.queue, self.slots
        if len(slots) > 1:
            slots = sorted(slots, key=_LOAD)
            if not queue and not slots[0].load and slots[-1].load > 1:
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
                worker = slot.worker = self._pool.take(self.owner, self.shape.threads)
                worker.lane = self
            if not (worker.revoking or worker.killed or (worker.stalled and worker.sent)):
                self._dispatch(worker, [queue.popleft() for _ in range(count)], now)

    def _dispatch(self, worker: Worker, calls: list[m.Call], now: float) -> None:
        loaded = worker.loaded
        for call in calls:
            if call.function not in loaded or call.needs:
                for key in (call.function, *call.needs):
                    if key not in loaded:
                        loaded.add(key)
                        self._commands.append(Share(worker.id, key, self.owner.values[key]))
        if not worker.sent:
            worker.progress_at, worker.stalled = now, False
        worker.sent += calls
        worker.ticketed = True
        worker.finished += len(calls) // 4  # So that a fresh batch is not taken for a backlog.
        worker.batches += 1
        shape = None if worker.shape is self.shape else self.shape
        worker.shape = self.shape
        self._commands.append(Dispatch(worker.id, m.Work(worker.batches, shape, calls)))

    def _hand_back(self, keep: int, everything: bool) -> None:
        self._trim = False
        calls = [self.queue.pop() for _ in range(len(self.queue) - keep)][::-1]
        if everything:
            calls += self.parked
            self.parked = []
        self._returned += [call.id for call in calls]
        if self.tally is not None:
            self.tally.handed_back += len(calls)

    def _report(self, slots: int, window: int) -> None:
        if self.owner.peer is not None:
            report = m.Report(
                self.shape_id, self._done, self._returned, slots, window, self._duration_s
            )
            self._commands.append(Send(self.owner.peer, report))
            self._done, self._returned, self._stated = [], [], (slots, window)
