"""Which type of node to send for first."""

from ebbtide.model.shape import Shape
from ebbtide.scaling.outlook import Outlook
from ebbtide.scaling.supply import Source, Supply
from ebbtide.scheduling import placement


def best_first(outlook: Outlook, able: list[Supply], shape: Shape, count: int) -> list[Supply]:
    """By rank and then by cost, but work starts no special node while a plainer one is as cheap."""
    if len(able) < 2:
        return able
    unasked = {supply: placement.unasked(supply.account(None), shape) for supply in able}

    def key(supply: Supply) -> tuple[object, ...]:
        kind = supply.type
        wasteful = any(unasked[s] < unasked[supply] and s.type.cost <= kind.cost for s in able)
        paid_for = any(option.source is Source.FREE for option in supply.options)
        cost = 0.0 if paid_for else kind.cost / max(1, min(count, at_most(supply, shape)))
        return wasteful, outlook.fleet.policy.rank(kind), cost, not paid_for, unasked[supply]

    return sorted(able, key=key)


def at_most(supply: Supply, shape: Shape) -> int:
    return min(supply.type.total.get(name, 0) // amount for name, amount in shape.needs)
