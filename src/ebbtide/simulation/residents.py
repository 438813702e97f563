"""The storm's actors, groups and nested work."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from ebbtide.model import messages as m
from ebbtide.model.options import bundles_of
from ebbtide.model.shape import Strategy

if TYPE_CHECKING:
    from ebbtide.simulation.faults import Storm


class Residents:
    def __init__(self, storm: "Storm") -> None:
        self._storm = storm
        self._world = storm.world
        self._random = storm.random

    def events(self) -> dict[Callable[[], object], int]:
        return {
            self.add_actor: 4,
            self.call_actor: 14,
            self.kill_actor: 1,
            self.add_group: 2,
            self.resize_group: 2,
            self.use_group: 2,
            self.nest: 3,
        } | ({} if self._storm.gentle else {self.remove_group: 1})

    def add_actor(self) -> None:
        choice = self._random.choice
        self._storm.client().actor(
            cpu=choice([0, 0, 0.5, 1]),
            gpu=choice([0, 0, 0, 0.6]),
            movable=choice([True, True, False]),
            restarts=choice([0, 2]),
            preemptible=not self._storm.gentle and choice([False, False, True]),
            detached=choice([False, False, True]),
            group=choice([None, None, *self._world.groups[-1:]]),
        ).restorable = self._random.random() < 0.9

    def call_actor(self) -> None:
        if self._world.actors:
            seconds, most = self._random.choice([(0.00001, 40), (0.01, 20), (0.5, 2)])
            poison, large = (
                self._random.random() < p for p in (0 if self._storm.gentle else 0.03, 0.1)
            )
            actor = self._random.choice(list(self._world.actors.values())[-4:])
            self._storm.client().submit(
                seconds, self._random.randint(1, most), poison, large, to=actor
            )

    def kill_actor(self) -> None:
        if self._world.actors:
            actor = self._random.choice(list(self._world.actors.values()))
            actor.killed = True
            self._storm.operator.ask(m.KillActor, actor.id)

    def sizes(self) -> list[dict[str, float]]:
        kinds: list[dict[str, float]] = [{"cpu": 1}, {"cpu": 2}, {"cpu": 1, "gpu": 1}]
        return self._random.choices(kinds, [4, 2, 1], k=self._random.randint(1, 3))

    def add_group(self) -> None:
        self._storm.client().group(self.sizes(), self._random.choice(get_args(Strategy)))

    def resize_group(self) -> None:
        if self._world.groups:
            group = self._random.choice(self._world.groups[-3:])
            self._storm.operator.ask(m.ResizeGroup, group.id, bundles_of(self.sizes(), {}))

    def use_group(self) -> None:
        if self._world.groups:
            group, bundle = (
                self._random.choice(self._world.groups[-3:]),
                self._random.choice([None, 0]),
            )
            self._storm.client().submit(
                self._random.choice([0.001, 0.7]), 4, group=group, bundle=bundle
            )

    def remove_group(self) -> None:
        if self._world.groups:
            self.remove(self._random.choice(self._world.groups).id)

    def remove(self, group: str) -> None:
        self._storm.operator.ask(m.RemoveGroup, group)

    def nest(self) -> None:
        kinds: list[dict[str, Any]] = [
            {},
            {},
            {"cpu": 0.5},
            {"memory": "1GiB"},
            {"cpu": 2},
            {"placement": "spread"},
        ]
        children = tuple(self._random.choices(kinds, k=self._random.randint(1, 3)))
        self._storm.client().submit(self._random.choice([0.0001, 0.1]), 2, children=children)

    def dismiss(self) -> None:
        """With room for all, each actor and group must be served. Then they are ended."""
        world, head = self._world, self._world.head.machine

        def unserved() -> list[object]:
            calls = [i.actor.id for i in world.unsettled() if i.actor and not i.actor.grouped]
            groups = head.groups.all.values()  # A resize in place may wait on a full node.
            return [*calls, *(g.id for g in groups if g.pending or (g.request and not g.target))]

        for _ in range(40):
            world.run(5)
            if not unserved():
                break
        assert not unserved(), f"never served: {unserved()}"
        for actor in world.actors.values():
            actor.killed |= actor.grouped
            self._storm.operator.ask(m.KillActor, actor.id)
        world.run(30, until=lambda: not head.actors.all)
        world.run(60, until=lambda: not world.unsettled())
        for group in world.groups:
            self.remove(group.id)
