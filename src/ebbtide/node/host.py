"""One actor on this node: its worker, and the calls of all its callers, each caller's in order."""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from msgspec import structs

from ebbtide.model import messages as m
from ebbtide.model.credentials import Token, user_of
from ebbtide.model.machine import HEAD, NEVER, Peer, Send
from ebbtide.node.pool import Pool
from ebbtide.node.port import Pace, Port
from ebbtide.node.records import Begin, Owner, Position, Verdict, Worker
from ebbtide.scheduling.account import Lease

# What it prints while it has no caller is kept for the next one, up to this many writes.
MAX_UNSEEN_OUTPUT = 64
# Concurrent calls may be waiting for later ones, so a pause for a move gives up, and doubles.
FIRST_PAUSE_S = 0.25
MAX_PAUSE_S = 64.0


class Phase(Enum):
    STARTING = auto()
    SERVING = auto()
    PAUSING = auto()  # Its running calls are finishing, so that it can be pickled.
    PAUSED = auto()
    ENDING = auto()
    ENDED = auto()


class Caller(Port):
    ordered = True

    def __init__(self, owner: Owner, shape_id: int, host: "Host") -> None:
        super().__init__(owner, shape_id, host.pool)
        self.host = host
        self.cancelled: set[int] = set()

    def cancel(self, ids: list[int], kill: bool) -> None:
        """A running call is left to finish: killing it would lose the actor."""
        sent = {number for number in ids if (self.owner.id, number) in self.host.sent}
        self.discard(set(ids) - sent)
        if sent:
            self.cancelled |= sent
            self.host.revoke()


class Host:
    def __init__(
        self, lease: Lease, seat: m.Seat, pool: Pool, ended: Callable[["Host"], None]
    ) -> None:
        self.lease = lease
        self.pool = pool
        self.phase = Phase.STARTING
        self.worker: Worker | None = None
        self.callers: dict[Caller, None] = {}
        self.stirred: dict[Caller, None] = {}  # Those with calls queued or something to be told.
        self.sent: dict[tuple[str, int], tuple[Caller, m.Call]] = {}  # Unanswered, in order.
        self._seat = seat
        self._on_end = ended
        self._pace = Pace()
        self._concurrency = 1
        self._pack: m.PackActor | None = None
        self._final = False
        self._pause_s = FIRST_PAUSE_S
        self.resume_at = NEVER
        self.death: m.ActorDied | None = None
        self._latest: Caller | None = None
        self._unseen: deque[m.Output] = deque(maxlen=MAX_UNSEEN_OUTPUT)

    @property
    def user(self) -> str:
        return user_of(Token.parse(self._seat.token).id)

    def audience(self) -> Peer | None:
        caller = next(iter(self.sent.values()))[0] if self.sent else self._latest
        return None if caller is None else caller.owner.peer

    # The head

    def start(self, order: m.StartActor) -> None:
        if self.phase is Phase.STARTING and self.worker is None:
            self._concurrency = order.concurrency
            worker = self.worker = self.pool.take(self.lease)
            worker.holder, worker.seat = self, self._seat
            self.pool.set_up(worker, order.recipe.environment)
            self.pool.commands.append(Begin(worker.id, structs.replace(order, seat=self._seat)))

    def pause(self, order: m.PackActor, now: float) -> None:
        if self.phase is Phase.SERVING:
            self.phase, self._pack = Phase.PAUSING, order
            self.resume_at = now + self._pause_s if self._concurrency > 1 else NEVER
            self.revoke()

    def resume(self) -> None:
        if self.phase in (Phase.PAUSING, Phase.PAUSED):
            self.phase = Phase.SERVING

    def end(self, reason: str, outcome: m.Outcome = m.Outcome.CRASHED) -> None:
        if self.worker is not None:
            self.condemn(self.worker, Verdict(outcome, reason))
        elif self.phase is not Phase.ENDED:
            self._close(reason)

    # Callers

    def open(self, owner: Owner, shape_id: int) -> None:
        caller = owner.ports[shape_id] = self._latest = Caller(owner, shape_id, self)
        self.callers[caller] = self.stirred[caller] = None
        while self._unseen and owner.peer is not None:
            self.pool.commands.append(Send(owner.peer, self._unseen.popleft()))

    def hang_up(self, caller: Caller) -> None:
        """Its unstarted calls must never run, since it may already be sending later ones."""
        del self.callers[caller]
        self.stirred.pop(caller, None)
        self.revoke()

    # The worker

    def revoke(self) -> None:
        if self.worker is not None and self.sent:
            self.pool.revoke(self.worker)

    def heard(self, worker: Worker, messages: list[Any], now: float) -> None:
        results = []
        for message in messages:
            if type(message) is m.Done:
                caller, call = self.sent.pop((message.caller, message.id))
                message.caller = ""
                caller.done.append(message)
                results.append(message)
                self.stirred[caller] = None
            else:
                self._heard_other(message)
        if results:
            self._latest = caller
            self._pace.measured(results, call)

    def _heard_other(self, message: m.Message) -> None:
        peer: Peer | None = HEAD
        if isinstance(message, m.Piece):
            peer = self.sent[message.caller, message.key][0].owner.peer
        elif isinstance(message, m.Output):
            if (peer := self.audience()) is None:
                self._unseen.append(message)
        elif isinstance(message, m.ActorDied):
            self._final = True
            return self.end(message.reason)
        elif isinstance(message, m.ActorStarted) and self.phase is Phase.STARTING:
            self.phase = Phase.SERVING
        if peer is not None:
            self.pool.commands.append(Send(peer, message))
        return None

    def condemn(self, worker: Worker, verdict: Verdict) -> None:
        worker.verdict = worker.verdict or verdict
        self.phase = Phase.ENDING
        self.pool.kill(worker)

    def revoked(self, worker: Worker, unstarted: int, position: Position | None) -> None:
        for _ in range(unstarted):
            caller, call = self.sent.popitem()[1]
            if call.id in caller.cancelled:
                caller.returned.append(call.id)
            else:
                caller.queue.appendleft(call)
            self.stirred[caller] = None
        for caller in self.callers:
            caller.cancelled.clear()

    def lost(self, worker: Worker, how: str, unstarted: int, position: Position | None) -> None:
        self.revoked(worker, unstarted, position)
        self.worker = None
        self._close(
            worker.verdict.reason
            if worker.verdict
            else f"its process on node {self.pool.node} {how}"
        )

    def _close(self, reason: str) -> None:
        self.phase = Phase.ENDED
        self.death = m.ActorDied(self.lease.id, reason, self._final)
        self.pool.commands.append(Send(HEAD, self.death))
        for caller, call in self.sent.values():
            caller.done.append(m.Done(call.id, m.Outcome.CRASHED, reason.encode()))
        for caller in self.callers:
            caller.hand_back(None)
            caller.report(0, 0, None)
            del caller.owner.ports[caller.shape_id]
        self._on_end(self)
        self.sent, self.callers, self.stirred = {}, {}, {}

    # Decisions

    def flow(self, now: float) -> None:
        worker = self.worker
        if worker is None:
            return
        if self.phase is Phase.PAUSING and not self.sent and self._pack is not None:
            self.phase = Phase.PAUSED
            self.pool.commands.append(Send(worker.id, self._pack))
        if now >= self.resume_at:
            self.resume_at = NEVER
            if self.phase is Phase.PAUSING and self._pack is not None:
                self.phase, self._pause_s = Phase.SERVING, min(MAX_PAUSE_S, 2 * self._pause_s)
                busy = "it has not yet been between calls"
                self.pool.commands.append(
                    Send(HEAD, m.ActorPacked(self.lease.id, self._pack.move, None, busy, True))
                )
        limit = self._pace.depth if self._concurrency == 1 else self._concurrency
        feeding = self.phase is Phase.SERVING and not worker.revoking
        stirred, self.stirred, served = self.stirred, {}, []
        for caller in stirred:
            if caller not in self.callers:
                continue
            count = min(limit - len(self.sent), len(caller.queue), -(-limit // len(stirred)))
            if feeding and count > 0:
                calls, name = [caller.queue.popleft() for _ in range(count)], caller.owner.id
                for call in calls:
                    self.sent[name, call.id] = caller, call
                self.pool.dispatch(worker, caller.owner, self._seat, calls)
                served.append(caller)
            elif caller.queue:
                self.stirred[caller] = None
            caller.report(1, 2 * limit, self._pace.duration_s)
        for caller in served:  # They go to the back, so that no caller starves another.
            if caller.queue:
                self.stirred[caller] = None
