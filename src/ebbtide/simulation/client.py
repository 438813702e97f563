"""A simulated client: the real machine, with items in place of futures."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs

from ebbtide.client import tasks as t
from ebbtide.client.machine import ClientMachine
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, Command, Peer, Send
from ebbtide.model.options import Terms, bundles_of, terms_of, traits_of
from ebbtide.model.shape import Shape, Strategy
from ebbtide.simulation.network import Process
from ebbtide.simulation.work import Item, SimActor

if TYPE_CHECKING:
    from ebbtide.simulation.worker import SimWorker
    from ebbtide.simulation.world import World


class Value(NamedTuple):
    key: int
    size: int = 0  # A large one arrives later than the calls that need it.


class SimGroup(NamedTuple):
    id: str
    sizes: list[dict[str, float]]

    @property
    def bundles(self) -> list[dict[str, float]]:
        return self.sizes


class SimClient(Process[ClientMachine]):
    def __init__(
        self, world: "World", name: str, inside: "SimWorker | None", cluster: str, token: str
    ) -> None:
        home = (
            m.Route(inside.node.machine.id, inside.node.name, inside.seat.node_token)
            if inside
            else None
        )
        worker = inside.name if inside else None
        machine = ClientMachine(
            name, m.Environment(b"", [], 0), home, worker, None if inside else cluster
        )
        super().__init__(world.network, name, machine, inside.seat.token if inside else token)
        self.world = world
        self.inside = inside
        self.cluster = world.cluster_of[inside.root] if inside else cluster
        world.cluster_of[name] = self.cluster
        self.depth = 0
        self.items: list[Item] = []
        self.warnings: list[str] = []
        self.answers: dict[int, m.Answer] = {}
        self.news: dict[str, m.GroupAt | m.Ended] = {}
        self.on_settle: Callable[[], None] | None = None
        self._keys = itertools.count(1)
        self._function = Value(next(self._keys))
        if inside is not None and inside.terms is not None:
            machine.tether.begin_apart(inside.terms, self.network.now)
        elif not self.network.connect(self, HEAD, "head", self.token):
            self.crash()
        self.step()

    def submit(
        self,
        seconds: float,
        count: int = 1,
        poison: bool = False,
        large: bool = False,
        children: tuple[dict[str, Any], ...] = (),
        to: SimActor | None = None,
        **options: Any,
    ) -> list[Item]:
        terms = Terms(Shape(()), retries=0, actor=to.id) if to else terms_of(options)
        terms = structs.replace(terms, shape=structs.replace(terms.shape, depth=self.depth))
        items = [Item(terms, seconds, poison, children, to) for _ in range(count)]
        values = (Value(next(self._keys), size=10**6),) if large else ()
        self._submit([self._task([item], values, None) for item in items])
        return items

    def actor(self, **options: Any) -> SimActor:
        order = self._order(f"actor-{len(self.world.actors)}", options)
        self.await_answer(m.CreateActor, *order)
        return self.world.actors[order[0].id]

    def job(self, name: str, nodes: dict[str, int]) -> None:
        runner = m.CreateActor(0, *self._order(name, {"detached": True}))
        self.world.actors[name].killed = True
        if nodes or self.cluster in self.world.divisible():
            self.world.cluster_of[name] = f"{self.cluster}/{name}".lstrip("/")
        self.await_answer(m.SubmitJob, runner, ["sim"], nodes, 0.0)

    def _order(self, name: str, options: dict[str, Any]) -> tuple[Any, ...]:
        actor = self.world.actors[name] = SimActor(
            name, traits_of(options), bool(options.get("group"))
        )
        self.world.cluster_of[name] = self.cluster
        recipe = m.Recipe(self.name, m.Environment(b"", [], 0), 1, name.encode(), {})
        shape = terms_of(options, "actor").shape
        return m.ActorInfo(name, name, []), shape, actor.traits, None, (), recipe

    def group(self, sizes: list[dict[str, float]], strategy: Strategy = "pack") -> SimGroup:
        group = SimGroup(f"group-{len(self.world.groups)}", sizes)
        self.world.groups.append(group)
        self.await_answer(m.CreateGroup, group.id, bundles_of(sizes, {}), strategy, False, None)
        return group

    def await_answer(self, question: type[m.Question], *fields: Any) -> m.Answer | None:
        number = self.ask(question, *fields)
        self.network.run(60, until=lambda: number in self.answers or not self.alive)
        return self.answers.get(number)

    def lend(self, answered: int | None) -> None:
        self.later(0, lambda: self.machine.demand.lend(answered, self.network.now))

    def map(self, durations: list[float], poison: int | None = None, **options: Any) -> list[Item]:
        terms = terms_of(options)
        items = [Item(terms, seconds, index == poison) for index, seconds in enumerate(durations)]
        self._submit([self._task(items, (), t.Job())])
        return items

    def cancel(self, item: Item) -> None:
        """Cancel an item's call or, if it is part of a map, all that is left of the map."""

        def cancel() -> None:
            tasks = [task for task in self.machine.tasks() if item in task.handle]
            self.machine.cancel(tasks, kill=True)
            for task in tasks:
                self._settle(task, "cancelled")

        self.happen(cancel)

    def ask(self, question: type[m.Question], *fields: Any) -> int:
        number = next(self.machine.ids)
        self.happen(self.machine.ask, question(number, *fields))
        return number

    def _task(self, items: list[Item], needs: tuple[Value, ...], job: t.Job | None) -> t.Task:
        for item in items:
            self.items.append(item)
            item.number, item.cluster = len(self.items), self.cluster
        self.world.payloads.append(items)
        terms, payload = items[0].terms, str(len(self.world.payloads) - 1).encode()
        call = m.Call(next(self.machine.ids), self._function.key, payload, timeout_s=terms.timeout)
        call.needs, call.span = (
            tuple(value.key for value in needs),
            (0, len(items)) if job else None,
        )
        return t.Task(call, terms, items, (self._function, *needs), job, solo=not terms.retries)

    def _submit(self, tasks: list[t.Task]) -> None:
        self.happen(lambda: self.machine.submit(tasks, self.network.now))

    def received(self, peer: Peer, messages: list[Any]) -> None:
        self.answers |= {answer.id: answer for answer in messages if type(answer) is m.Answer}
        self.news |= {n.resident: n for n in messages if isinstance(n, m.GroupAt | m.Ended)}
        super().received(peer, messages)

    def perform(self, command: Command) -> None:
        match command:
            case t.Submit(node, shape_id, tasks):
                super().perform(Send(node, m.Calls(shape_id, [task.call for task in tasks])))
            case t.Transfer(node, Value(key, large)):
                end, value = self.ends.get(node), m.Value(key, b"")
                if end is not None and large:
                    self.later(self.network.random.uniform(0, 0.3), end.send, value)
                elif end is not None:
                    end.send(value)
            case t.Settle(tasks):
                for task in tasks:
                    self._settle(task, "done")
            case t.Fail(task, error):
                self._settle(task, error)
            case t.Dial(node, address, token):
                self.later(3 * self.network.delay(), self._dialed, node, address, token)
            case t.Warn(text):
                self.warnings.append(text)
            case t.Requeued():
                pass
            case _:
                super().perform(command)

    def _dialed(self, node: str, address: str, token: str) -> None:
        if self.network.connect(self, node, address, token):
            self.machine.connected(node, 2 * self.network.latency_s, self.network.now)
        else:
            self.machine.links.dial_failed(node, "connection refused", self.network.now)

    def _settle(self, task: t.Task, outcome: object) -> None:
        for item in task.handle[slice(*task.call.span or (0, 1))]:
            item.settle(outcome, self.network.now)
        if self.on_settle is not None:
            self.on_settle()

    def check(self) -> None:
        for queue in self.machine.queues.values():
            assert queue.queued == sum(task.items for task in queue.live()), "the queue's count"
            assert queue.sent == sum(len(lane.sent) for lane in queue.lanes.values())
            if queue.actor is None and queue.queued + queue.sent:
                assert self.machine.demand.counts(queue), "calls that no demand stands for"
