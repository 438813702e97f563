"""A node's state machine: pass each event to the part that it concerns, and keep the head told."""

from typing import Any

from msgspec import structs

from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.resources import CPU, MEMORY, UNIT
from ebbtide.model.tether import Tether
from ebbtide.node.clients import Clients
from ebbtide.node.door import Door
from ebbtide.node.drain import Drain
from ebbtide.node.leases import Leases
from ebbtide.node.pool import Pool
from ebbtide.node.records import Position, Verdict, Worker
from ebbtide.node.uploads import Uploads
from ebbtide.scheduling.account import Account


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
        self._door = door = Door(info.pin)
        self._uploads = uploads = Uploads(self.commands)
        self.pool = pool = Pool(self.commands, 16 + 8 * info.total.get(CPU, 0) // UNIT, gpu_ids)
        self.leases = Leases(pool, door)
        self.clients = Clients(self.leases, pool, door, uploads, info.total.get(MEMORY, 0))
        self.drain = Drain(self.leases, self.clients, pool, uploads)
        self.tether = Tether(self.commands)
        self._info = info
        self._manager = manager
        self._deferred: list[m.StartActor] = []  # Until their code is here.
        self._heartbeat_s = self._heartbeat_at = self._orphan_s = self._serve_until = NEVER
        self._stated = (0, False)  # How many calls ran in a drain, and whether it was empty.
        if time_left_s is not None:
            self.drain.limit_time(time_left_s, now)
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
                self.clients.hear(peer, message, now)

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer == HEAD:
            self.tether.lost("the connection to the head closed", now)
            self.leases.call_off_preemptions(now)  # Nothing could take their place.
        else:
            self.clients.disconnected(peer, now)

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        return self._door.authenticate(token_id)

    def admitted(self, peer: Peer, principal: Principal) -> None:
        if principal.token in self._door.revoked:
            self.commands.append(Close(peer))
        else:
            self._door.principals[peer] = principal

    # The head

    def _from_head(self, message: m.Message, now: float) -> None:
        leases = self.leases
        match message:
            case m.Propose():
                for proposal in message.proposals:
                    leases.consider(proposal, now < self.drain.deadline, now)
            case m.EndLease() if message.lease in leases.ledger.leases:
                leases.end(leases.ledger.leases[message.lease], message.reason)
            case m.Heard(clock) if now <= self._serve_until:
                self._serve_until = max(self._serve_until, clock + self._orphan_s)
            case m.Recall():
                leases.recall(message, now)
            case m.StartActor() | m.PackActor() | m.ResumeActor():
                self._direct(message, now)
            case m.Amend():
                leases.amend(message)
            case m.Drain():
                self.drain.ordered(message, now)
            case m.Serve():
                self.drain.told_to_serve(message, now)
            case m.OwnerGone(name):
                self.clients.gone(name, now)
            case m.Revoked(tokens):
                self.clients.revoke(tokens, now)
            case m.Upload():
                self._uploads.arrived(message)
            case m.Dismiss(reason, planned):
                self.commands.append(Exit(reason, planned))

    def _welcomed(self, welcome: m.Welcome, now: float) -> None:
        self._heartbeat_s, self._heartbeat_at, self.leases.changed = welcome.heartbeat_s, now, True
        self._orphan_s, self._door.key = welcome.orphan_timeout_s, welcome.key
        self.pool.terms = structs.replace(welcome, token=None, key="")
        if not self.id:
            self.id = self.pool.node = welcome.id
            self._info = structs.replace(self._info, id=self.id)
            self._serve_until = now + self._orphan_s
            self.leases.ledger.add_node(Account.empty(self.id, self._info.total, self._info.labels))
            self.leases.account.open = self.leases.tally is None

    def head_reached(self, now: float) -> None:
        """Say everything, since this head may know nothing, or may have missed anything."""
        self.tether.reached(now)
        expires_at = self.drain.expires_at
        left = None if expires_at == NEVER else max(0.0, expires_at - now)
        self.send(HEAD, m.Join(self._info, self.tether.epoch, self.leases.holdings(), left))
        self._uploads.ask_again()
        self.leases.recall(m.Recall([]), now)

    def unpacked(self, digest: str, now: float) -> None:
        self.clients.unpacked(digest)
        deferred, self._deferred = self._deferred, []
        for order in deferred:
            self._direct(order, now)

    def _direct(self, order: m.StartActor | m.PackActor | m.ResumeActor, now: float) -> None:
        if (host := self.leases.hosts.get(order.lease)) is None:
            return
        if isinstance(order, m.StartActor):
            if self._uploads.ready(order.recipe.environment.upload):
                host.start(order)
            else:
                self._deferred.append(order)
        elif isinstance(order, m.PackActor):
            host.pause(order, now)
            self.leases.timer_at = min(self.leases.timer_at, host.resume_at)
        else:
            host.resume()
        self.leases.stirred[host] = None

    # Workers

    def _from_worker(self, worker: Worker, messages: list[Any], now: float) -> None:
        if worker.holder is not None:
            worker.holder.heard(worker, messages, now)
            leases = self.leases
            leases.stirred[worker.holder] = None
            if worker.deadline < leases.timer_at:
                leases.timer_at = worker.deadline
            if loan := leases.loans.by_worker.get(worker):
                leases.loans.due[loan] = None

    def revoked(self, worker_id: str, unstarted: int, position: Position | None) -> None:
        worker = self.pool.workers[worker_id]
        worker.revoking = False
        if worker.holder is not None:
            worker.holder.revoked(worker, unstarted, position)
            self.leases.stirred[worker.holder] = None
        elif worker.verdict is not None:
            self.pool.kill(worker)

    def ended(self, worker_id: str, how: str, unstarted: int, position: Position | None) -> None:
        """A worker's process is gone, and all that it wrote has been received."""
        worker = self.pool.remove(worker_id)
        self.leases.loans.forget(worker)
        if worker.holder is not None:
            worker.holder.lost(worker, how, unstarted, position)
            self.leases.stirred[worker.holder] = None

    def out_of_memory(self, worker_id: str, reason: str) -> None:
        worker = self.pool.workers[worker_id]
        if worker.holder is None:
            self.pool.kill(worker)
        else:
            worker.holder.condemn(worker, Verdict(m.Outcome.CRASHED, reason))

    # Decisions

    def decide(self, now: float) -> None:
        if now > self._serve_until:
            self.commands[:] = [Exit(f"the head has been silent for {self._orphan_s:g} s", False)]
            return
        leases, drain, tether = self.leases, self.drain, self.tether
        if now >= tether.wake_at:
            tether.decide(now)
        if now >= drain.wake_at:
            drain.enforce_deadlines(now)
        leases.decide(tether.connected, now)
        if leases.tally is not None:
            self._report_drain(leases.tally, now)
        if drain.resume is not None:
            drain.serve_again(drain.resume)
        if leases.tally is None and (leases.changed or now >= self._heartbeat_at):
            self._beat(False, now)
        self.wake_at = min(
            leases.review_at, leases.timer_at, drain.wake_at, self._heartbeat_at, tether.wake_at
        )

    def _report_drain(self, tally: m.Tally, now: float) -> None:
        empty = self.drain.say_goodbyes(now)
        tally.running = sum(len(lane.slots) for lane in self.leases.lanes)
        state = tally.running, empty
        if self.leases.changed or state != self._stated or now >= self._heartbeat_at:
            self._stated = state
            self._beat(empty, now)

    def _beat(self, empty: bool, now: float) -> None:
        if not self.id:
            return
        leases, drain, clock = self.leases, self.drain, 0.0
        if empty and drain.final and not self.tether.connected:
            self.commands.append(Exit("it was drained", planned=True))
        if now >= self._heartbeat_at:
            clock, self._heartbeat_at = now, now + self._heartbeat_s
        beat = m.Heartbeat(
            self._manager,
            leases.seen,
            list(leases.ledger.leases) if leases.changed else None,
            clock,
            list(leases.loans.passed_up.values()),
            leases.tally,
            empty,
            drain.term,
            drain.final,
            leases.account.cluster,
        )
        self.send(HEAD, beat)
        leases.changed = False
