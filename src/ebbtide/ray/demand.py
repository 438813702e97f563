"""How many Ray nodes the pending work needs, found by placing it. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

Resources = dict[str, float]  # By Ray's names.
ROUNDING = 1e-6


class Ask(NamedTuple):
    """`copies` of some bundles that are placed all or none: a task, actor or placement group."""

    bundles: list[Resources]
    copies: int = 1
    apart: bool = False


class Sighting(NamedTuple):
    """A live node, as Ray sees it."""

    total: Resources
    free: Resources
    idle_s: float | None
    activity: str


class Survey(NamedTuple):
    nodes: dict[str, Sighting]
    pending: list[Ask]
    floor: list[Ask]  # From `request_resources`, which counts capacity whether busy or not.


class Placement(NamedTuple):
    used: set[int]  # Indexes into the rooms. Those past the end are new nodes.
    unmet: list[Ask]


def fits(bundle: Resources, room: Resources) -> bool:
    return all(amount <= room.get(name, 0) + ROUNDING for name, amount in bundle.items())


def place(asks: Iterable[Ask], rooms: list[Resources], new: Resources, maximum: int) -> Placement:
    """First fit, largest first, into `rooms` and then into new nodes, up to `maximum` in all."""
    rooms = rooms + [new] * min(maximum - len(rooms), _most_nodes(asks := list(asks)))
    placement = Placement(set(), [])
    for ask in sorted(asks, key=lambda ask: -max(b.get("CPU", 0) for b in ask.bundles)):
        if not any(amount for bundle in ask.bundles for amount in bundle.values()):
            continue  # It can run on the head.
        start = 0
        for placed in range(ask.copies):
            if (taken := _place_once(ask, rooms, start)) is None:
                placement.unmet.append(ask._replace(copies=ask.copies - placed))
                break
            for index, room in taken.items():
                rooms[index] = room
            placement.used.update(taken)
            start = min(taken)  # The rooms before it had no space for the last copy either.
    return placement


def _most_nodes(asks: list[Ask]) -> int:
    return sum(ask.copies * len(ask.bundles) for ask in asks)


def _place_once(ask: Ask, rooms: list[Resources], start: int) -> dict[int, Resources] | None:
    """What would be left of each room that it takes from."""
    taken: dict[int, Resources] = {}
    for bundle in ask.bundles:
        for index in range(start, len(rooms)):
            room = taken.get(index, rooms[index])
            if fits(bundle, room) and not (ask.apart and index in taken):
                taken[index] = {name: left - bundle.get(name, 0) for name, left in room.items()}
                break
        else:
            return None
    return taken
