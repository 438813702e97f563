"""A simulated worker, whose calls only take time, wait for children, or count."""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from ebbtide.model import messages as m
from ebbtide.model.shape import Shape
from ebbtide.simulation.client import SimClient
from ebbtide.simulation.work import Item, Run, SimActor

if TYPE_CHECKING:
    from ebbtide.simulation.node import SimNode

LOCAL_S = 0.00005
_FORK_S = 0.002


class SimWorker:
    def __init__(self, node: "SimNode", name: str) -> None:
        self.node = node
        self.name = name
        self.alive = True
        self.hurt = False
        self.root = ""
        self.terms: m.Welcome | None = None
        self.seat = m.Seat(Shape(()), ())
        self.loaded: set[tuple[str, int]] = set()
        self.calls: deque[tuple[str, m.Call]] = deque()  # Those whose tickets it has not taken.
        self.running: m.Call | None = None
        self.has_lent = False  # In the call that is running.
        self.actor: SimActor | None = None
        self.client: SimClient | None = None
        self._network = node.network
        self._ready_at = self._network.now + _FORK_S
        self._caller = ""
        self._started_at = 0.0
        self._item = self._answered = self._copy = self._life = self._count = 0

    def hear(self, message: m.Message) -> None:
        match message:
            case m.Setup():
                self.root, self.terms = message.root, message.terms
            case m.Unload(caller, keys):
                self.loaded = {
                    (c, k) for c, k in self.loaded if c != caller or (keys and k not in keys)
                }
            case m.StartActor():
                self._network.after(
                    self._network.random.uniform(_FORK_S, 0.05), partial(self._become, message)
                )
            case m.PackActor(lease, move):
                assert self.actor is not None and self.running is None and not self.calls
                state = f"{self.actor.id} {self._life} {self._count}".encode()
                self._tell(
                    m.ActorPacked(
                        lease, move, m.Recipe("", m.Environment(b"", [], 0), 0, state, {})
                    )
                )

    def _become(self, order: m.StartActor) -> None:
        if not self.alive:
            return
        name, *state = order.recipe.payload.decode().split()
        actor = self.actor = self.node.world.actors[name]
        self.seat = order.seat or self.seat
        self._copy = actor.copies = actor.copies + 1
        if not state:
            self._life = actor.lives = actor.lives + 1
        elif actor.restorable:
            self._life, self._count = map(int, state)
        else:
            return self._tell(m.ActorDied(order.lease, "unpickling it raised", True))
        return self._tell(m.ActorStarted(order.lease))

    def give(self, work: m.Work) -> None:
        if self.actor is not None:
            assert self._copy >= self.actor.serving, f"two copies of {self.actor.id} are serving"
            self.actor.serving = self._copy
        self.seat = work.seat or self.seat
        self.calls += ((work.caller, call) for call in work.calls)
        needs = {(work.caller, key) for call in work.calls for key in (call.function, *call.needs)}
        assert needs <= self.loaded, "a call came without its values"
        self._network.at(max(self._ready_at, self._network.now + LOCAL_S), self._next_call)

    def take_back(self, final: bool) -> tuple[int, tuple[int, int] | None]:
        count, call = len(self.calls), self.running
        self.calls.clear()
        if call is None or call.span is None:
            return count, None
        late = self._network.now > self._started_at + call.cutoff_s
        return count, (call.id, self._item) if final or late else None

    def die(self, how: str) -> None:
        if self.alive:
            self.alive = False
            self.node.later(2 * LOCAL_S, self.node.ended, self, how)
            if self.client is not None:
                self.client.crash()

    def _next_call(self) -> None:
        if not self.alive or self.running is not None or not self.calls:
            return
        self._caller, call = self.calls.popleft()
        self.running, self.has_lent = call, False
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
        if self.actor is not None:
            self._count_call(self.actor, item)
        ending = partial(self.die, "was killed by SIGSEGV") if item.poison else self._finish_item
        if item.children:
            self._wait_for_children(item, partial(self._network.after, item.seconds, ending))
        else:
            self._network.after(item.seconds, ending)

    def _count_call(self, actor: SimActor, item: Item) -> None:
        assert actor.counts.get(self._life, 0) == self._count, f"{actor.id} lost some of its state"
        self._count = actor.counts[self._life] = self._count + 1
        item.life = self._life
        if self._copy == actor.serving:  # An abandoned copy may finish what it had been given.
            assert item.number > actor.last_started.get(self._caller, 0), "calls ran out of order"
            actor.last_started[self._caller] = item.number

    def _wait_for_children(self, item: Item, then: "partial[None]") -> None:
        client = self.client = self.client or self.node.world.client(inside=self)
        client.depth, client.machine.demand.lineage = self.seat.shape.depth + 1, self.seat.lineage
        children = client.submit(item.seconds, 2, children=item.children[1:], **item.children[0])
        self.has_lent = True
        client.lend(self._answered)

        def resume() -> None:
            if all(child.outcome for child in children):
                client.on_settle = None
                client.lend(None)
                then()

        client.on_settle = resume

    def _finish_item(self) -> None:
        call, seconds = self.running, self._network.now - self._started_at
        if not self.alive or call is None:
            return
        items = self._item + 1
        if call.span and items < call.span[1] - call.span[0] and seconds <= call.cutoff_s:
            self._item = items
            return self._start_item(call)
        self.running, self._answered = None, self._answered + 1
        caller = self._caller if self.actor else ""
        self._tell(
            m.Done(call.id, m.Outcome.RETURNED, b"", seconds, items if call.span else 0, caller)
        )
        return self._next_call()

    def _tell(self, message: m.Message) -> None:
        self.node.later(LOCAL_S, self.node.received, self.name, [message])
