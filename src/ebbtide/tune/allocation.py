"""Deciding what running trials should have, and how a trial can come by it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ebbtide import Node
from ebbtide.tune.pool import Bundles
from ebbtide.tune.runner import Resources


class Running(NamedTuple):
    """A trial, as an allocation function sees it."""

    number: int
    config: Any
    reports: Sequence[Any]
    resources: Resources
    nodes: list[str | None]  # Of each bundle.
    can_move: bool  # It has reported a checkpoint.


# Given a trial, all that run, how many wait, and the nodes: its bundles, or None for no change.
Allocate = Callable[[Running, Sequence[Running], int, Sequence[Node]], Bundles | None]


def share_cpus(
    trial: Running, running: Sequence[Running], waiting: int, nodes: Sequence[Node]
) -> Bundles | None:
    """Once no trial waits, the free CPUs of each node go to the trials on it, the poorest first.

    A trial moves only to have twice as many as it could where it is.
    """
    free = {node.id: int(node.free.get("cpu", 0)) for node in nodes if node.state == "ready"}
    here, held = trial.nodes[0], trial.resources[0].get("cpu", 0)
    if waiting or not held or here not in free:
        return None
    cpus = Counter({t.number: t.resources[0].get("cpu", 0) for t in running if t.nodes[0] == here})
    for _ in range(free[here]):
        cpus[min(cpus, key=lambda number: (cpus[number], number))] += 1
    target = cpus[trial.number]
    vacant = free.keys() - {other.nodes[0] for other in running}
    if trial.can_move and (most := max(map(free.__getitem__, vacant), default=0)) >= 2 * target:
        target = most
    return [{**trial.resources[0], "cpu": target}, *trial.resources[1:]] if target > held else None


def fits_in_place(
    trial: Running, target: Bundles, nodes: Sequence[Node], least: dict[str, float]
) -> bool:
    """Whether each bundle has room to grow on its node. `least` is what the trial's process holds.

    A process cannot change its GPUs.
    """
    if target[0].get("gpu", 0) != least.get("gpu", 0):
        return False
    if any(target[0].get(name, 0) < amount for name, amount in least.items()):
        return False
    free = {node.id: Counter(node.free) for node in nodes}
    for node, old, new in zip(trial.nodes, trial.resources, target, strict=False):
        if node not in free:
            return False
        free[node].update(old)
        free[node].subtract(new)
    return all(amount >= -1e-9 for room in free.values() for amount in room.values())


def needs_own_room(trial: Running, target: Bundles, nodes: Sequence[Node]) -> bool:
    """Whether the new size fits only once the trial has let go of what it has."""

    def fits(node: Node, extra: dict[str, float]) -> bool:
        return all(
            n <= node.free.get(name, 0) + extra.get(name, 0) for name, n in target[0].items()
        )

    home = [node for node in nodes if node.id == trial.nodes[0]]
    return not any(fits(n, {}) for n in nodes) and any(fits(n, trial.resources[0]) for n in home)
