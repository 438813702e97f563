"""A node's state machine. The head proposes leases; only the node grants them, and ends them."""

from typing import Any

from ebbtide.model import messages as m
from ebbtide.model import resources
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeInfo
from ebbtide.node.lane import Lane, Slot
from ebbtide.node.pool import Pool
from ebbtide.node.records import Owner, Position, PostDraining, Verdict, Worker
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease, Ledger

REVIEW_EVERY_S = 0.02
SLOW_REVIEW_EVERY_S = 0.25  # While every lease is in a long call.
# How long a drained node waits for a stuck client to confirm its results.
GOODBYE_GRACE_S = 300.0
# The same once a drain's deadline has passed.
LAST_WORDS_S = 1.0


class NodeMachine(Machine):
    def __init__(self, info: NodeInfo, manager: str | None) -> None:
        super().__init__()
        self.id = ""
        self.ledger = Ledger()
        self.owners: dict[str, Owner] = {}
        self.pool = Pool(self.commands, 4 + 2 * info.total.get(resources.CPU, 0) // resources.UNIT)
        self.tally: m.Tally | None = None  # Set once the node drains.
        self._info = info
        self._manager = manager
        self._peers: dict[Peer, Owner] = {}
        self._stirred: dict[Lane, None] = {}
        self._seen = 0
        self._changed = False
        self._heartbeat_s = self._heartbeat_at = self._deadline = self._timer_at = NEVER
        self._review_at = NEVER
        self._drain_stated: tuple[object, ...] = ()
        self.send(HEAD, m.Join(info))

    @property
    def lanes(self) -> list[Lane]:
        return [lane for owner in self.owners.values() for lane in owner.lanes.values()]

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        if worker := self.pool.workers.get(peer):  # type: ignore[arg-type]
            self._from_worker(worker, messages, now)
        elif peer == HEAD:
            for message in messages:
                self._from_head(message, now)
        else:
            for message in messages:
                self._from_client(peer, message, now)

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer == HEAD:
            self.commands.append(Exit("the connection to the head closed", planned=False))
        elif peer in self._peers:
            self._drop(self._peers[peer])

    # The head

    def _from_head(self, message: m.Message, now: float) -> None:
        match message:
            case m.Propose(proposals):
                for proposal in proposals:
                    self._consider(proposal, now)
            case m.Recall(leases) if self.tally is None:
                self._recall(set(leases))
            case m.Drain(deadline_s):
                self.drain(deadline_s, now)
            case m.OwnerGone(name) if name in self.owners:
                self._drop(self.owners[name])
            case m.Welcome(node, heartbeat_s):
                self.id = self.pool.node = node
                self._heartbeat_s, self._changed = heartbeat_s, True
                self.ledger.add_node(Account.empty(node, self._info.total, self._info.labels))
            case m.Dismiss(reason, planned):
                self.commands.append(Exit(reason, planned))

    def _consider(self, proposal: m.Proposal, now: float) -> None:
        self._seen = proposal.lease
        refused = placement.refusal(self.ledger.accounts[self.id], proposal.shape)
        if refused or self.tally is not None:
            self._changed = True  # The next heartbeat leaves it out, and that is the rejection.
            return
        request = (proposal.owner, proposal.shape_id)
        self.ledger.grant(Lease(proposal.lease, self.id, request, proposal.shape))
        owner = self.owners.setdefault(proposal.owner, Owner(proposal.owner))
        lane = owner.lanes.get(proposal.shape_id)
        if lane is None:
            lane = Lane(owner, proposal.shape_id, proposal.shape, self.pool, self.commands)
            owner.lanes[proposal.shape_id] = lane
        lane.slots.append(Slot(proposal.lease, now))
        self._stirred[lane] = None

    def _recall(self, leases: set[int]) -> None:
        for lane in self.lanes:
            recalled = {slot.lease for slot in lane.slots} & leases
            if recalled != lane.recalled:
                lane.recalled = recalled
                self._stirred[lane] = None

    def drain(self, deadline_s: float | None, now: float) -> None:
        """Take no new lease, hand queued calls back, and let running ones finish."""
        if deadline_s is not None:
            self._deadline = min(self._deadline, now + deadline_s)
            self._timer_at = now
        if self.tally is None:
            self.tally = m.Tally()
            self.commands.append(PostDraining())
            for peer in self._peers:
                self.send(peer, m.Leaving())
            for lane in self.lanes:
                lane.tally = self.tally
            self._recall(set(self.ledger.leases))

    # Clients

    def _from_client(self, peer: Peer, message: m.Message, now: float) -> None:
        owner = self._peers.get(peer)
        if type(message) is m.Calls and owner is not None:
            if lane := self._lane(owner, message.shape_id, message.calls):
                lane.accept(message.calls)
            return
        if type(message) is m.Attach:
            return self._attach(peer, message, now)
        if owner is None:
            raise ProtocolError(f"{type(message).__name__} before Attach")
        match message:
            case m.Value(key, data):
                self.stored(peer, key, data)
            case m.Forget(keys):
                for key in keys:
                    owner.values.pop(key, None)
                for worker in owner.workers.values():
                    if known := [key for key in keys if key in worker.loaded]:
                        worker.loaded.difference_update(known)
                        self.send(worker.id, m.Forget(known))
            case m.Cancel(shape_id, ids, kill):
                if lane := self._lane(owner, shape_id, ids):
                    lane.cancel(ids, kill)
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__}")

    def _lane(self, owner: Owner, shape_id: int, calls: list[m.Call] | list[int]) -> Lane | None:
        """The lane for these calls. If it has closed, they go straight back."""
        lane = owner.lanes.get(shape_id)
        if lane is not None:
            self._stirred[lane] = None
        elif owner.peer is not None and owner.goodbye_at is None:
            ids = [call if isinstance(call, int) else call.id for call in calls]
            self.send(owner.peer, m.Report(shape_id, [], ids, 0, 0, None))
        return lane

    def stored(self, peer: Peer, key: int, data: object) -> None:
        if owner := self._peers.get(peer):
            owner.values[key] = data
            for lane in owner.lanes.values():
                if lane.parked:
                    lane.unpark()
                    self._stirred[lane] = None

    def _attach(self, peer: Peer, attach: m.Attach, now: float) -> None:
        owner = self.owners.get(attach.client)
        if owner is not None and owner.peer not in (None, peer):
            self._drop(owner)  # It has given up on its old connection, and on the calls there.
        owner = self.owners.setdefault(attach.client, Owner(attach.client))
        if owner.peer is None and self.tally is not None:
            self.send(peer, m.Leaving())
        owner.peer, owner.attach = peer, attach
        self._peers[peer] = owner
        for worker in owner.workers.values():
            self.pool.set_up(worker)
        for lane in owner.lanes.values():
            self._stirred[lane] = None
            for slot in lane.slots:
                slot.idle_since = now

    def _drop(self, owner: Owner) -> None:
        del self.owners[owner.id]
        if owner.peer is not None:
            del self._peers[owner.peer]
            self.commands.append(Close(owner.peer))
        for worker in owner.workers.values():
            worker.lane = None
            self.pool.kill(worker)
        for lane in owner.lanes.values():
            self._stirred.pop(lane, None)
            self._release([*lane.ended, *(slot.lease for slot in lane.slots)])
        owner.peer = None
        owner.values.clear()

    def _release(self, leases: list[int]) -> None:
        for lease in leases:
            self.ledger.release(lease)
        self._changed = True

    # Workers

    def _from_worker(self, worker: Worker, messages: list[Any], now: float) -> None:
        results = []
        for message in messages:
            if type(message) is m.Done:
                results.append(message)
                worker.deadline = NEVER
            elif type(message) is m.Started:
                if worker.lane is not None:
                    call = worker.sent[len(results)]
                    worker.deadline = now + (call.timeout_s or NEVER) + call.cutoff_s
                    self._timer_at = min(self._timer_at, worker.deadline)
            else:
                if type(message) is m.Piece:
                    worker.deadline = NEVER
                if worker.owner.peer is not None:
                    self.send(worker.owner.peer, message)
        if results and worker.lane is not None:
            worker.lane.finished(worker, results, now)
            self._stirred[worker.lane] = None

    def revoked(self, worker_id: str, unstarted: int, position: Position | None) -> None:
        worker = self.pool.workers[worker_id]
        worker.revoking = False
        if worker.lane is not None:
            worker.lane.revoked(worker, unstarted, position)
            self._stirred[worker.lane] = None
        elif worker.verdict is not None:
            self.pool.kill(worker)

    def ended(self, worker_id: str, how: str, unstarted: int, position: Position | None) -> None:
        """A worker's process is gone, and all that it wrote has been received."""
        worker = self.pool.remove(worker_id)
        if worker.lane is not None:
            worker.lane.lost(worker, how, unstarted, position)
            self._stirred[worker.lane] = None

    def out_of_memory(self, worker_id: str, reason: str) -> None:
        self._condemn(self.pool.workers[worker_id], Verdict(m.Outcome.CRASHED, reason))

    def _condemn(self, worker: Worker, verdict: Verdict) -> None:
        if worker.lane is None:
            self.pool.kill(worker)
        else:
            worker.lane.condemn(worker, verdict)

    # Decisions

    def decide(self, now: float) -> None:
        if self._stirred and self._review_at > now + REVIEW_EVERY_S:
            self._review_at = now + REVIEW_EVERY_S
        if now >= self._review_at:
            self._review(now)
        if now >= self._timer_at:
            self._enforce_deadlines(now)
        while self._stirred:
            lane = self._stirred.popitem()[0]
            lane.flow(now)
            if lane.ended:
                self._tidy(lane, now)
        if self.tally is not None:
            self._leave(self.tally, now)
        elif self._changed or now >= self._heartbeat_at:
            self._beat(False, now)
        self.wake_at = min(self._review_at, self._timer_at, self._heartbeat_at)

    def _review(self, now: float) -> None:
        lanes = self.lanes
        for lane in lanes:
            lane.review(now)
            self._stirred[lane] = None
        calm = all(s.worker and s.worker.stalled for lane in lanes for s in lane.slots)
        self._review_at = (
            now + (SLOW_REVIEW_EVERY_S if calm else REVIEW_EVERY_S) if lanes else NEVER
        )

    def _enforce_deadlines(self, now: float) -> None:
        self._timer_at = self.pool.reap(now)
        for worker in self.pool.workers.values():
            if now >= self._deadline:
                reason = f"node {self.id} reached the deadline of its drain"
                self._condemn(worker, Verdict(m.Outcome.EVICTED, reason))
            elif now < worker.deadline:
                self._timer_at = min(self._timer_at, worker.deadline)
            elif worker.sent:
                call, worker.deadline = worker.sent[0], NEVER
                reason = f"it ran past its timeout of {call.timeout_s:g} s"
                self._condemn(worker, Verdict(m.Outcome.TIMED_OUT, reason, call.id))
        if now < self._deadline:
            self._timer_at = min(self._timer_at, self._deadline)

    def _tidy(self, lane: Lane, now: float) -> None:
        self._release(lane.ended)
        lane.ended = []
        self._timer_at = min(self._timer_at, self.pool.reap(now))
        owner = lane.owner
        if not lane.slots:
            del owner.lanes[lane.shape_id]
            if owner.peer is None and not owner.lanes:
                del self.owners[owner.id]

    def _leave(self, tally: m.Tally, now: float) -> None:
        for owner in list(self._peers.values()):
            if owner.goodbye_at is None and not owner.lanes:
                owner.goodbye_at = now
                self.send(owner.peer, m.Goodbye())  # type: ignore[arg-type]
            if owner.goodbye_at is not None:
                last_words_at = max(owner.goodbye_at, self._deadline) + LAST_WORDS_S
                expires_at = min(owner.goodbye_at + GOODBYE_GRACE_S, last_words_at)
                if now >= expires_at:
                    self._drop(owner)
                else:
                    self._timer_at = min(self._timer_at, expires_at)
        tally.running = len(self.ledger.leases)
        state = (tally.running, not self.owners)
        if self._changed or state != self._drain_stated or now >= self._heartbeat_at:
            self._drain_stated = state
            self._beat(not self.owners, now)

    def _beat(self, empty: bool, now: float) -> None:
        if not self.id:
            self._drain_stated = ()
            return
        leases = list(self.ledger.leases) if self._changed else None
        self.send(HEAD, m.Heartbeat(self._manager, self._seen, leases, self.tally, empty))
        self._changed, self._heartbeat_at = False, now + self._heartbeat_s
