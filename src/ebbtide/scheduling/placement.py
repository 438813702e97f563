"""Filter, then score. The filter that refuses a node is also what explains the refusal."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import NamedTuple

from ebbtide.model import resources
from ebbtide.model.resources import CPU, GPU, PROCESSES, Amounts, Needs
from ebbtide.model.shape import Shape
from ebbtide.model.virtual import title
from ebbtide.scheduling.ledger import Account

# What may be taken on the accounts that it names, in place of all that is free there.
Rooms = Mapping[Account, Amounts]


class Cause(IntEnum):
    """In the order of the checks: a later cause is nearer to a fit."""

    FOREIGN = auto()
    ELSEWHERE = auto()
    LABEL = auto()
    TOO_SMALL = auto()
    ON_LOAN = auto()
    EXPIRING = auto()
    DRAINING = auto()
    UNREACHABLE = auto()
    FULL = auto()
    FRAGMENTED = auto()


class Refusal(NamedTuple):
    cause: Cause
    subject: str = ""  # The label or resource at fault.


def refusal(account: Account, shape: Shape, room: Amounts | None = None) -> Refusal | None:
    """Why the shape does not fit in `room`, which is by default all that the account has free."""
    node = account.host or account
    if shape.cluster != node.cluster:
        return Refusal(Cause.FOREIGN)
    if shape.node not in (None, account.node) or shape.bundle not in (None, account.bundle):
        return Refusal(Cause.ELSEWHERE)
    for key, value in shape.labels:
        if account.labels.get(key) != value:
            return Refusal(Cause.LABEL, f"{key}={value}")
    if room is None:
        room = account.free
    credit, short = account.credit(shape), None
    for name, amount in shape.needs:
        if account.total.get(name, 0) < amount:
            return Refusal(Cause.TOO_SMALL, name)
        if room[name] + credit * (name == CPU) < amount:
            short = short or Refusal(Cause.FULL, name)
        elif name == GPU and resources.pick_cards(room, amount) is None:
            short = short or Refusal(Cause.FRAGMENTED, name)
    if node.on_loan and (shape.once or shape.kind != "task"):
        return Refusal(Cause.ON_LOAN)
    if shape.timeout > node.time_left_s:
        return Refusal(Cause.EXPIRING)
    # A draining node still runs the children of its waiting tasks, or those could never finish.
    if not account.open and not (credit and shape.kind == "task"):
        return Refusal(Cause.DRAINING)
    if not node.reachable:
        return Refusal(Cause.UNREACHABLE)
    if account.host is not None and account.host.free[PROCESSES] < 1:
        return Refusal(Cause.FULL, PROCESSES)
    return short


def could_fit(account: Account, shape: Shape) -> bool:
    why = refusal(account, shape, account.total)
    if why is None or why.cause is Cause.UNREACHABLE:
        return True
    return why.cause is Cause.DRAINING and account.resumable


def cards_for(shape: Shape, room: Amounts) -> Needs:
    amount = shape.amount(GPU)
    return (resources.pick_cards(room, amount) or ()) if amount else ()


def take(room: Amounts, shape: Shape) -> Needs:
    """Take the shape out of an imagined room. Returns what was taken."""
    needs = shape.needs + cards_for(shape, room)
    resources.add(room, needs, -1)
    return needs


def choose(accounts: Iterable[Account], shape: Shape, root: str, rooms: Rooms) -> Account | None:
    """The best place for one more lease."""
    fitting = [a for a in accounts if refusal(a, shape, rooms.get(a)) is None]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    kin, weightless = (root, shape), shape.kind == "actor" and not shape.amount(CPU)

    def score(account: Account) -> tuple[object, ...]:
        lead = (not account.open, account.on_loan, account.node != shape.near)
        if weightless:  # Packing would put every one of them on one node.
            return *lead, account.rank, account.actors, -slack(account, shape)
        if shape.placement == "spread":
            return *lead, account.held[kin], -slack(account, shape)
        return *lead, unasked(account, shape), account.rank, slack(account, shape)

    return min(fitting, key=score)


def slack(account: Account, shape: Shape, room: Amounts | None = None) -> float:
    room = room or account.free
    return sum((room[name] - amount) / account.total[name] for name, amount in shape.needs)


def unasked(account: Account, shape: Shape) -> int:
    """Special resources that this work would stand in front of without using them."""
    asked = {CPU, resources.MEMORY, PROCESSES, *(name for name, _ in shape.needs)}
    return sum(not name.startswith(resources.CARD) for name in account.total.keys() - asked)


def explain(accounts: Iterable[Account], shape: Shape) -> str:
    """Why none of these takes the shape, in words."""
    refused: dict[Refusal | None, list[Account]] = {}
    for account in accounts:
        refused.setdefault(refusal(account, shape), []).append(account)
    if len(refused) > 1:
        refused.pop(Refusal(Cause.ELSEWHERE), None)
    nearest_first = sorted(refused, key=lambda why: -why.cause if why else 0)
    return "; ".join(_in_words(why, refused[why], shape) for why in nearest_first)


def _in_words(why: Refusal | None, accounts: list[Account], shape: Shape) -> str:
    kind = "nodes" if shape.group is None else "bundles"
    places = accounts[0].name if len(accounts) == 1 else f"{len(accounts)} {kind}"
    match why:
        case None:
            return f"the room on {places} is kept for work with a better claim"
        case (Cause.ELSEWHERE, _) if shape.bundle is not None:
            return f"the group has no bundle {shape.bundle}" + " on that node" * bool(shape.node)
        case (Cause.ELSEWHERE, _):
            where = "the group" if shape.group else title(shape.cluster) if shape.cluster else ""
            return f"there is no node {shape.node}" + f" in {where}" * bool(where)
        case (Cause.LABEL, label):
            return f"the label {label} is not on {places}"
        case (Cause.TOO_SMALL, name):
            most = max(account.total.get(name, 0) for account in accounts)
            return f"the most on offer is {resources.describe_amount(name, most)}"
        case (Cause.FULL, name):
            most = max(
                0, *((a.host if name == PROCESSES and a.host else a).free[name] for a in accounts)
            )
            return f"the most free on {places} is {resources.describe_amount(name, most)}"
        case (Cause.ON_LOAN, _):
            return f"{places} can be taken back, and so takes only tasks that allow a retry"
        case (Cause.EXPIRING, _):
            left = max((account.host or account).time_left_s for account in accounts)
            return f"its timeout is too long for the {left:.0f} s left to {places}"
        case (Cause.UNREACHABLE, _):
            return f"the head is waiting to hear from {places}"
        case (Cause.FRAGMENTED, _):
            return f"what is free of the GPUs on {places} is split over several cards"
        case _:
            return f"{places} {'is' if len(accounts) == 1 else 'are'} draining"
