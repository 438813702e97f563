"""Placing the bundles of a group together: all of them, or none."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from msgspec import Struct, structs

from ebbtide.model import resources
from ebbtide.model.resources import Amounts, Needs
from ebbtide.model.shape import Shape, Strategy
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account

# Packing is a hard problem. The search goes back on this many choices before it gives up.
MAX_BACKTRACKS = 500


class Gang(Struct, frozen=True, cache_hash=True):
    shapes: tuple[Shape, ...]
    strategy: Strategy
    anchors: tuple[str, ...] = ()  # The nodes of the group's bundles that stay where they are.
    growth: int = 0  # This many shapes at the end add to those bundles, and ignore the strategy.

    def __str__(self) -> str:
        parts = [f"{count} x [{shape}]" for shape, count in Counter(self.shapes).items()]
        return f"bundles of {', '.join(parts)} ({self.strategy})"


def whole(shapes: Sequence[Shape]) -> Shape:
    """All of them on one node."""
    amounts: Amounts = {}
    for shape in shapes:
        resources.add(amounts, shape.needs)
    return structs.replace(shapes[0], needs=tuple(amounts.items()))


def plan(
    accounts: Sequence[Account], gang: Gang, rooms: placement.Rooms, costly: Container[Account] = ()
) -> list[tuple[Account, Needs]] | None:
    """A node and its cards for each shape. A `costly` one is begun only as a last resort."""
    if gang.strategy == "pack" and len(gang.shapes) > 1 and not costly:
        together = Gang(gang.shapes, "strict_pack", gang.anchors[:1], gang.growth)
        if found := _Search(accounts, together, rooms, costly).run():
            return found
    return _Search(accounts, gang, rooms, costly).run()


class _Search:
    def __init__(
        self,
        accounts: Sequence[Account],
        gang: Gang,
        rooms: placement.Rooms,
        costly: Container[Account],
    ) -> None:
        self._gang = gang
        self._costly = costly
        self._used = Counter(gang.anchors)
        self._rooms: dict[Account, Amounts] = {a: dict(rooms.get(a, a.free)) for a in accounts}
        if gang.strategy == "strict_pack" and not gang.growth:
            # No choice can be undone here, so leave out what would only use up the backtracks.
            needs = whole(gang.shapes).needs
            self._rooms = {
                account: room
                for account, room in self._rooms.items()
                if all(room.get(name, 0) >= amount for name, amount in needs)
            }

    def run(self) -> list[tuple[Account, Needs]] | None:
        order = self._hardest_first()
        chosen: list[tuple[Account, Needs]] = []
        choices: list[Iterator[Account]] = []
        backtracks = 0
        while len(chosen) < len(order):
            index = order[len(chosen)]
            if len(choices) == len(chosen):
                choices.append(self._choices(index))
            if account := next(choices[-1], None):
                chosen.append(
                    (account, placement.take(self._rooms[account], self._gang.shapes[index]))
                )
                self._used[account.node] += 1
                continue
            choices.pop()
            if not chosen or (backtracks := backtracks + 1) > MAX_BACKTRACKS:
                return None
            account, needs = chosen.pop()
            resources.add(self._rooms[account], needs)
            self._used -= Counter([account.node])
        by_index = sorted(zip(order, chosen, strict=True), key=lambda pair: pair[0])
        return [(a, needs[len(self._gang.shapes[n].needs) :]) for n, (a, needs) in by_index]

    def _hardest_first(self) -> list[int]:
        shapes = self._gang.shapes
        totals: Amounts = {}
        for room in self._rooms.values():
            resources.add(totals, tuple(room.items()))

        def hardness(index: int) -> tuple[bool, float]:
            shares = (amount / max(1, totals.get(name, 0)) for name, amount in shapes[index].needs)
            return shapes[index].node is not None, max(shares)

        return sorted(range(len(shapes)), key=hardness, reverse=True)

    def _choices(self, index: int) -> Iterator[Account]:
        shape, used = self._gang.shapes[index], self._used
        strategy = (
            "pack" if index >= len(self._gang.shapes) - self._gang.growth else self._gang.strategy
        )
        apart = strategy.endswith("spread")
        scores: dict[object, tuple[tuple[object, ...], Account]] = {}
        for account, room in self._rooms.items():
            here = used[account.node]
            if (strategy == "strict_spread" and here) or (
                strategy == "strict_pack" and used and not here
            ):
                continue
            if placement.refusal(account, shape, room) is None:
                cost, slack = (
                    account in self._costly and not here,
                    placement.slack(account, shape, room),
                )
                score = (
                    cost,
                    here if apart else not here,
                    placement.unasked(account, shape),
                    account.rank,
                    -slack if apart else slack,
                )
                # Nodes that are alike lead to the same outcome, so only one of them is tried.
                scores.setdefault(
                    (score, *room.values(), *account.labels.items()), (score, account)
                )
        return (account for _, account in sorted(scores.values(), key=lambda pair: pair[0]))
