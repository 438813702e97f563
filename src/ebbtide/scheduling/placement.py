"""Filter, then score. The filter that refuses a node is also what explains the refusal."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape
from ebbtide.scheduling.ledger import Account, RequestKey


class Cause(IntEnum):
    """In the order of the checks: a later cause is nearer to a fit."""

    OTHER_NODE = 1
    LABEL = 2
    TOO_SMALL = 3
    DRAINING = 4
    FULL = 5


class Refusal(NamedTuple):
    cause: Cause
    subject: str = ""  # The label or resource at fault.


def refusal(account: Account, shape: Shape, room: Amounts | None = None) -> Refusal | None:
    """Why the shape does not fit in `room`, which is by default all that the node has free."""
    if shape.node is not None and shape.node != account.id:
        return Refusal(Cause.OTHER_NODE)
    for key, value in shape.labels:
        if account.labels.get(key) != value:
            return Refusal(Cause.LABEL, f"{key}={value}")
    if room is None:
        room = account.free
    short = None
    for name, amount in shape.needs:
        if room.get(name, 0) < amount:
            if account.total.get(name, 0) < amount:
                return Refusal(Cause.TOO_SMALL, name)
            short = short or name
    if not account.open:
        return Refusal(Cause.DRAINING)
    return Refusal(Cause.FULL, short) if short else None


def could_fit(account: Account, shape: Shape) -> bool:
    return refusal(account, shape, account.total) is None


def choose(
    accounts: Iterable[Account], shape: Shape, request: RequestKey, rooms: Mapping[str, Amounts]
) -> Account | None:
    """The best node for one more lease. `rooms` overrides what is free on the nodes it names."""
    fitting = [a for a in accounts if refusal(a, shape, rooms.get(a.id)) is None]
    if shape.placement == "spread":
        return min(fitting, key=lambda a: (a.held[request], -_slack(a, shape)), default=None)
    return min(fitting, key=lambda a: (_unasked(a, shape), _slack(a, shape)), default=None)


def _slack(account: Account, shape: Shape) -> float:
    return sum((account.free[name] - amount) / account.total[name] for name, amount in shape.needs)


def _unasked(account: Account, shape: Shape) -> int:
    """Special resources that this work would stand in front of without using them."""
    asked = {resources.CPU, resources.MEMORY, *(name for name, _ in shape.needs)}
    return len(account.total.keys() - asked)


def explain(accounts: Iterable[Account], shape: Shape) -> str:
    """Why none of these nodes takes the shape, in words."""
    refused: dict[Refusal | None, list[Account]] = {}
    for account in accounts:
        refused.setdefault(refusal(account, shape), []).append(account)
    if len(refused) > 1:
        refused.pop(Refusal(Cause.OTHER_NODE), None)
    nearest_first = sorted(refused, key=lambda why: -why.cause if why else 0)
    return "; ".join(_in_words(why, refused[why], shape) for why in nearest_first)


def _in_words(why: Refusal | None, accounts: list[Account], shape: Shape) -> str:
    nodes = accounts[0].id if len(accounts) == 1 else f"{len(accounts)} nodes"
    match why:
        case None:
            return f"the room on {nodes} is kept for work with a better claim"
        case (Cause.OTHER_NODE, _):
            return f"there is no node {shape.node}"
        case (Cause.LABEL, label):
            return f"the label {label} is not on {nodes}"
        case (Cause.TOO_SMALL, name):
            most = max(account.total.get(name, 0) for account in accounts)
            return f"the most on offer is {resources.describe_amount(name, most)}"
        case (Cause.FULL, name):
            most = max(account.free[name] for account in accounts)
            return f"the most free on {nodes} is {resources.describe_amount(name, most)}"
        case _:
            return f"{nodes} {'is' if len(accounts) == 1 else 'are'} draining"
