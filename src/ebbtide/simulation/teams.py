"""The storm's virtual clusters and jobs, and what must hold of them once it is over."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ebbtide.model import messages as m
from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import Quotas

if TYPE_CHECKING:
    from ebbtide.simulation.faults import Storm

MAX_TEAMS = 3


class Teams:
    def __init__(self, storm: "Storm") -> None:
        self._storm = storm
        self._world = storm.world
        self._random = storm.random
        self._names: list[str] = []
        self._jobs: list[str] = []

    def events(self) -> dict[Callable[[], object], int]:
        return {
            self.create: 4,
            self.update: 8,
            self.submit_job: 2,
            self.stop_job: 1,
            self.lose_orders: 2,
            self.remove: 0 if self._storm.gentle else 1,
        }

    def _quotas(self) -> Quotas:
        guarantees = {kind: self._random.choice([0, 0, 1, 2]) for kind in self._world.managers}
        return {kind: (n, n + self._random.randint(0, 2)) for kind, n in guarantees.items()}

    def create(self) -> None:
        if len(self._names) < MAX_TEAMS:
            name, operator = f"team{next(self._world.numbers)}", self._storm.operator
            divisible, lend = (
                self._random.random() < p for p in (0.4, 0.7 * (not self._storm.gentle))
            )
            answer = operator.await_answer(
                m.CreateCluster, name, self._quotas(), divisible, lend, 0.5
            )
            if answer is not None and answer.error is None:
                self._names.append(name)
                self._world.client(cluster=name)

    def update(self) -> None:
        if self._names:
            name = self._random.choice(self._names)
            deadline_s = None if self._storm.gentle else self._random.choice([None, None, 0.3])
            if deadline_s is not None:
                self._world.rushed.add(name)
            details = self._quotas(), None, None, None, deadline_s
            self._storm.operator.ask(m.UpdateCluster, name, *details)

    def remove(self) -> None:
        if self._names:
            name = self._names.pop(self._random.randrange(len(self._names)))
            self._world.removed.add(name)
            self._storm.operator.ask(m.RemoveCluster, name, True)

    def lose_orders(self) -> None:
        self._storm.with_node(lambda node: setattr(node, "orders_to_lose", 2), hurts=False)

    def submit_job(self) -> None:
        name, kind = (
            f"job-{next(self._world.numbers):08x}",
            self._random.choice([*self._world.managers]),
        )
        self._jobs.append(name)
        self._storm.client().job(name, self._random.choice([{}, {kind: 1}, {kind: 2}]))

    def stop_job(self) -> None:
        if self._jobs:
            self._storm.operator.ask(m.StopJob, self._random.choice(self._jobs))

    def make_room(self) -> None:
        """With nodes enough for all, every job must run, and every guarantee be met."""
        world, head, operator = self._world, self._world.head.machine, self._storm.operator
        for name in self._names:
            quotas = {kind: (self._random.randint(0, 1), 40) for kind in world.managers}
            operator.await_answer(m.UpdateCluster, name, quotas)

        def lacking() -> list[object]:
            found = head.clusters.describe(self._names, world.now)
            waiting = [name for name, job in head.jobs.unfinished.items() if job.state == "waiting"]
            return [*waiting, *(cluster for cluster in found if cluster.shortfall)]

        for _ in range(60):
            if not lacking():
                break
            world.run(2)
        assert not lacking(), f"never given their nodes: {lacking()}"
        for job in self._jobs:
            operator.ask(m.StopJob, job)

    def disband(self) -> None:
        world, head = self._world, self._world.head.machine
        world.run(30, until=lambda: not head.jobs.unfinished)
        world.run(5)
        for cluster in head.clusters.describe(self._names, world.now):
            ready = [n for n in cluster.members if head.fleet.members[n].state is NodeState.READY]
            guaranteed = sum(guarantee for guarantee, _ in cluster.nodes.values())
            assert len(ready) <= guaranteed or world.unsettled(), f"{cluster} keeps idle nodes"
        for name in self._names:
            answer = self._storm.operator.await_answer(m.RemoveCluster, name, False)
            assert answer and not answer.error, f"{name} could not be removed: {answer}"
