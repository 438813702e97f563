"""Filter, then score. The filter that refuses a node is also what explains the refusal."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import NamedTuple

from ebbtide.model import resources
from ebbtide.model.resources import CPU, GPU, PROCESSES, UNIT, Amounts, Needs
from ebbtide.model.shape import ANY_OF, Shape, has_label
from ebbtide.model.virtual import title
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.mix import Mix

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
        if not has_label(account.labels, key, value):
            return Refusal(Cause.LABEL, f"{key}={value.replace(ANY_OF, '|')}")
    if room is None:
        room = account.free
    credit, short = account.credit(shape) if account.loans else 0, None
    for name, amount in shape.needs:
        if account.total.get(name, 0) < amount:
            return Refusal(Cause.TOO_SMALL, name)
        if room[name] + credit * (name == CPU) < amount:
            short = short or Refusal(Cause.FULL, name)
        elif name == GPU and not _has_cards(account, room, amount):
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


def _has_cards(account: Account, room: Amounts, amount: int) -> bool:
    free = [room[card] for card in account.build.cards]
    return max(free, default=0) >= amount if amount < UNIT else free.count(UNIT) * UNIT >= amount


def large_enough(account: Account, shape: Shape) -> bool:
    why = refusal(account, shape, account.total)
    return why is None or why.cause not in (Cause.LABEL, Cause.TOO_SMALL)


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


def keeps_apart(shape: Shape) -> bool:
    """Packing would put every actor that has no CPU on one node."""
    return shape.placement == "spread" or (shape.kind == "actor" and not shape.amount(CPU))


def choose(
    fitting: list[Account], shape: Shape, root: str, rooms: Rooms, mix: Mix
) -> tuple[Account, Needs] | None:
    """The best of the places that have room, and the cards to take there."""
    if len(fitting) < 2:
        if not fitting:
            return None
        return fitting[0], cards_for(shape, rooms.get(fitting[0], fitting[0].free))
    kin, apart = (root, shape), keeps_apart(shape)

    def loss(account: Account) -> tuple[float, int]:
        if not account.build.cards:
            return 0.0, 0
        room = rooms.get(account)
        return mix.loss(account.state if room is None else account.state_with(room), shape)

    def score(account: Account) -> tuple[object, ...]:
        lead = not account.open, account.on_loan, account.node != shape.near
        if not apart:
            return lead, unasked(account, shape), account.rank, loss(account)[0]
        if shape.kind == "actor" and not shape.amount(CPU):
            return lead, account.rank, account.actors
        return lead, account.held[kin]

    scores = list(map(score, fitting))
    least = min(scores)
    equals = (account for account, own in zip(fitting, scores, strict=True) if own == least)
    best = (max if apart else min)(equals, key=lambda account: slack(account, shape))
    room = rooms.get(best, best.free)
    if free := loss(best)[1]:
        return best, (
            (next(card for card in best.build.cards if room[card] == free), shape.amount(GPU)),
        )
    return best, cards_for(shape, room)


def slack(account: Account, shape: Shape, room: Amounts | None = None) -> float:
    room = room or account.free
    return sum((room[name] - amount) / account.total[name] for name, amount in shape.needs)


def unasked(account: Account, shape: Shape) -> int:
    """Special resources that this work would stand in front of without using them."""
    specials = account.build.specials
    return len(specials.difference(dict(shape.needs))) if specials else 0


def explain(accounts: Iterable[Account], shape: Shape, plural: str = "nodes") -> str:
    """Why none of these takes the shape, in words."""
    refused: dict[Refusal | None, list[Account]] = {}
    for account in accounts:
        refused.setdefault(refusal(account, shape), []).append(account)
    if len(refused) > 1:
        refused.pop(Refusal(Cause.ELSEWHERE), None)
    nearest_first = sorted(refused, key=lambda why: -why.cause if why else 0)
    return "; ".join(_in_words(why, refused[why], shape, plural) for why in nearest_first)


def _in_words(why: Refusal | None, accounts: list[Account], shape: Shape, plural: str) -> str:
    kind = plural if shape.group is None else "bundles"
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
