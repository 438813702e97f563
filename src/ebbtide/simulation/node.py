"""A simulated node: the real machine, with workers that only take time."""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from ebbtide.model import messages as m
from ebbtide.model import resources
from ebbtide.model.machine import HEAD, Command, Send
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.shape import Shape
from ebbtide.node.machine import NodeMachine
from ebbtide.node.records import Dispatch, Fork, Kill, Position, PostDraining, Revoke, Share
from ebbtide.simulation.network import Process
from ebbtide.simulation.work import Run

if TYPE_CHECKING:
    from ebbtide.simulation.world import World

_FORK_S = 0.002
_LOCAL_S = 0.00005


class SimWorker:
    def __init__(self, node: "SimNode", name: str) -> None:
        self.node = node
        self.name = name
        self.alive = True
        self.hurt = False
        self.shape = Shape(())
        self.loaded: set[int] = set()
        self.calls: deque[m.Call] = deque()  # Those whose tickets it has not taken.
        self.running: m.Call | None = None
        self._network = node.network
        self._ready_at = self._network.now + _FORK_S
        self._started_at = 0.0
        self._item = 0

    def give(self, work: m.Work) -> None:
        self.shape = work.shape or self.shape
        self.calls += work.calls
        self._network.at(max(self._ready_at, self._network.now + _LOCAL_S), self._next_call)

    def take_back(self, final: bool) -> tuple[int, Position | None]:
        count, call = len(self.calls), self.running
        self.calls.clear()
        if call is None or call.span is None:
            return count, None
        late = self._network.now > self._started_at + call.cutoff_s
        return count, (call.id, self._item) if final or late else None

    def die(self, how: str) -> None:
        if self.alive:
            self.alive = False
            self.node.later(2 * _LOCAL_S, self.node.ended, self, how)

    def _next_call(self) -> None:
        if not self.alive or self.running is not None or not self.calls:
            return
        call = self.running = self.calls.popleft()
        assert {call.function, *call.needs} <= self.loaded, "a call came without its values"
        self._started_at, self._item = self._network.now, 0
        if call.timeout_s:
            self._tell(m.Started())
        self._start_item(call)
        self.node.check()

    def _start_item(self, call: m.Call) -> None:
        first = call.span[0] if call.span else 0
        item = self.node.world.payloads[int(call.payload)][first + self._item]
        item.start(Run(self, self._network.now))
        # Killing this worker for the item's own sake may cost its neighbours in a chunk.
        self.hurt |= item.poison or item.seconds >= (call.timeout_s or float("inf"))
        ending = partial(self.die, "was killed by SIGSEGV") if item.poison else self._finish_item
        self._network.after(item.seconds, ending)

    def _finish_item(self) -> None:
        call, seconds = self.running, self._network.now - self._started_at
        if not self.alive or call is None:
            return
        items = self._item + 1
        if call.span and items < call.span[1] - call.span[0] and seconds <= call.cutoff_s:
            self._item = items
            return self._start_item(call)
        self.running = None
        self._tell(m.Done(call.id, m.Outcome.RETURNED, b"", seconds, items if call.span else 0))
        self._next_call()

    def _tell(self, message: m.Message) -> None:
        self.node.later(_LOCAL_S, self.node.received, self.name, [message])


class SimNode(Process[NodeMachine]):
    def __init__(self, world: "World", name: str, info: NodeInfo, manager: str | None) -> None:
        super().__init__(world.network, name, NodeMachine(info, manager))
        self.world = world
        self.total = info.total
        self.workers: dict[str, SimWorker] = {}
        self.hurt = False  # A fault or a deadline has touched it.
        self.network.connect(self, HEAD, world.head.name)
        self.step()

    @property
    def running(self) -> list[SimWorker]:
        """Workers that are in a call and have not been told to die."""
        records = self.machine.pool.workers
        return [
            w for w in self.workers.values() if w.alive and w.running and not records[w.name].killed
        ]

    def terminate(self) -> None:
        """SIGTERM."""
        self.happen(lambda: self.machine.drain(None, self.network.now))

    def ended(self, worker: SimWorker, how: str) -> None:
        del self.workers[worker.name]
        self.machine.ended(worker.name, how, *worker.take_back(final=True))

    def perform(self, command: Command) -> None:
        match command:
            case Fork(name):
                self.workers[name] = SimWorker(self, name)
            case Dispatch(name, work):
                self.workers[name].give(work)
            case Share(name, key, _):
                self.workers[name].loaded.add(key)
            case Send(str() as name, m.Forget(keys)):
                self.workers[name].loaded.difference_update(keys)
            case Revoke(name):
                self.machine.revoked(name, *self.workers[name].take_back(final=False))
                self.network.after(0, self.step)
            case Kill(name) if name in self.workers:
                self.network.after(
                    _LOCAL_S, partial(self.workers[name].die, "was killed by SIGKILL")
                )
            case PostDraining() | Kill():
                pass
            case _:
                super().perform(command)

    def check(self) -> None:
        if not self.alive:
            return
        machine = self.machine
        machine.ledger.check()
        slots = [(s.lease, lane.owner.id) for lane in machine.lanes for s in lane.slots]
        leases = [(lease.id, lease.owner) for lease in machine.ledger.leases.values()]
        assert sorted(slots) == sorted(leases), f"{self.name}: a lease has not exactly one holder"
        free = dict(self.total)
        for worker in self.running:
            resources.add(free, worker.shape.needs, -1)
        assert min(free.values()) >= 0, f"{self.name} runs more than it has: {free}"
        head = self.world.head.machine.scheduler.ledger
        if machine.id in head.accounts:
            for lease in machine.ledger.leases.values():
                assert head.leases.get(lease.id) == lease, f"the head does not know of {lease}"

    def crash(self) -> None:
        assert self.hurt or not self.running, f"{self.name} was stopped in the middle of a call"
        super().crash()
        for worker in self.workers.values():
            worker.alive = False
        self.world.node_ended(self)
