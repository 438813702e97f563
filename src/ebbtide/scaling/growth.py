"""Which nodes to gain: for a minimum, for waiting work, as replacements, and as spares."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from ebbtide.model.shape import Shape
from ebbtide.model.virtual import DEFAULT
from ebbtide.scaling.fleet import Member, Purpose
from ebbtide.scaling.outlook import SETTLE_S, Outlook, fits_type, offers
from ebbtide.scaling.supply import Option, Source, Supply
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account
from ebbtide.scheduling.request import Request

# No service gives a longer notice, so calls that are still running by then need no other node.
LONGEST_NOTICE_S = 300.0


def grow(outlook: Outlook) -> None:
    draining = [member for supply in outlook.supplies for member in supply.draining]
    resumable = [member for member in draining if member.purpose is Purpose.CONSOLIDATE]
    for supply in outlook.supplies:
        _keep_minimum(outlook, supply, resumable)
    options = any(s.allows(option) for s in outlook.supplies for option in s.options)
    if resumable or outlook.coming or outlook.overdue or options:
        for request in sorted(outlook.waiting, key=lambda request: -request.shape.priority):
            if not _resume_for(outlook, request, resumable):
                _grow_for(outlook, request)
    for member in draining:
        if member.purpose is Purpose.DOOMED and outlook.now < member.since + LONGEST_NOTICE_S:
            _replace(outlook, member)
    for supply in outlook.supplies:
        if supply.type.spare_nodes and supply.cluster.name == DEFAULT:
            _keep_spares(outlook, supply)


def _keep_minimum(outlook: Outlook, supply: Supply, resumable: list[Member]) -> None:
    short = supply.minimum - len(supply.ready) - len(supply.coming) + supply.borrowed
    cluster = supply.cluster
    reason = f"the minimum is {supply.minimum}"
    if cluster.name != DEFAULT:
        reason = f"{cluster.name} is guaranteed {cluster.guarantee(supply.type.name)}"
    for member in [n for n in resumable if n.type == supply.type.name][: max(0, short)]:
        outlook.plan.resume[member], short = reason, short - 1

    def adds_one(option: Option, _: Account) -> bool:
        return option.source is not Source.LOAN and not (
            option.member and option.member.lender == cluster.name
        )

    list(itertools.islice(outlook.gains(supply, adds_one, reason), max(0, short)))


def _resume_for(outlook: Outlook, request: Request, resumable: list[Member]) -> bool:
    """A node that was only being emptied to save money is quicker to have than a new one."""
    for member in () if request.shape.group else resumable:
        account = outlook.scheduler.ledger.accounts[member.id]
        if any(placement.could_fit(account, shape) for shape in request.shapes):
            outlook.plan.resume[member] = f"work is waiting for {request}"
            return True
    return False


def _grow_for(outlook: Outlook, request: Request) -> None:
    able = [supply for supply in outlook.supplies if offers(supply, request)]
    if able and request.gang is not None:
        _grow_for_gang(outlook, request, request.gang, _best_first(outlook, able, request.shape, 1))
    elif able and outlook.reached(request.released_at + SETTLE_S):
        count = _useful_leases(outlook, request, min(supply.boot_s for supply in able))
        _supply(outlook, request.shape, count, (), able, f"work is waiting for {request}")


def _replace(outlook: Outlook, member: Member) -> None:
    """Its actors and groups ask for room themselves. Its calls would only once cut off."""
    leases = outlook.scheduler.ledger.accounts[member.id].leases.values()
    for shape, count in Counter(n.shape for n in leases if n.shape.kind == "task").items():
        able = [supply for supply in outlook.supplies if fits_type(supply, shape)]
        _supply(outlook, shape, count, outlook.present, able, f"{member.id} is being taken away")


def _supply(
    outlook: Outlook,
    shape: Shape,
    count: int,
    present: Iterable[Account],
    able: list[Supply],
    reason: str,
) -> None:
    def gains(chosen: Iterable[Supply]) -> Iterator[Account]:
        for supply in _best_first(outlook, list(chosen), shape, count):
            yield from outlook.gains(supply, lambda _, new: outlook.fits(new, shape), reason)

    # A type whose launches are overdue is counted on only when no other can help.
    slow = set(outlook.overdue.values())
    accounts = itertools.chain(
        present,
        list(outlook.coming),
        gains(supply for supply in able if supply not in slow),
        outlook.overdue,
        gains(supply for supply in able if supply in slow),
    )
    while count and (account := next(accounts, None)):
        while count and outlook.fits(account, shape):
            outlook.count_on(account, shape)
            count -= 1


def _best_first(outlook: Outlook, able: list[Supply], shape: Shape, count: int) -> list[Supply]:
    """By rank and then by cost, but work starts no special node while a plainer one is as cheap."""
    if len(able) < 2:
        return able
    unasked = {supply: placement.unasked(supply.account(None), shape) for supply in able}

    def key(supply: Supply) -> tuple[object, ...]:
        kind = supply.type
        wasteful = any(unasked[s] < unasked[supply] and s.type.cost <= kind.cost for s in able)
        served = min(count, *(kind.total.get(name, 0) // amount for name, amount in shape.needs))
        paid_for = any(option.source is Source.FREE for option in supply.options)
        cost = 0.0 if paid_for else kind.cost / max(1, served)
        return wasteful, outlook.fleet.policy.rank(kind), cost, not paid_for, unasked[supply]

    return sorted(able, key=key)


def _grow_for_gang(
    outlook: Outlook, request: Request, gang: gangs.Gang, able: list[Supply]
) -> None:
    """Send for what the group lacks beyond the room that there is, but never a part of that."""
    slow, accounts = set(outlook.overdue.values()), [*outlook.present, *outlook.coming]
    imagined: dict[Account, tuple[Supply, Option]] = {}
    for supply in sorted(able, key=lambda supply: supply in slow):
        # Each type joins the search only if those before it are not enough.
        accounts += (account for account, owner in outlook.overdue.items() if owner is supply)
        each = (option for option in supply.options for _ in range(option.count))
        lent = sum(option.count for option in supply.options if option.source is Source.LENT)
        for option in itertools.islice(each, int(min(len(gang.shapes), supply.room + lent))):
            imagined[outlook.imagine(supply, option)] = supply, option
        if chosen := gangs.plan([*accounts, *imagined], gang, outlook.rooms, costly=imagined):
            for shape, (account, _) in zip(gang.shapes, chosen, strict=True):
                if account in imagined and (found := imagined.pop(account))[0].allows(found[1]):
                    outlook.take(*found, account, f"a group is waiting for {request}")
                outlook.count_on(account, shape)
            return


def _useful_leases(outlook: Outlook, request: Request, boot_s: float) -> int:
    """No more than would still have calls to run by the time a new node had booted."""
    missing = outlook.scheduler.missing(request)
    if request.duration_s is None or not boot_s or outlook.reached(request.oldest_at + boot_s):
        return missing
    busy_for_a_boot = math.ceil(request.wanted * request.duration_s / boot_s)
    return max(0, min(missing, busy_for_a_boot - (request.wanted - missing)))


def _keep_spares(outlook: Outlook, supply: Supply) -> None:
    spares, ledger = supply.type.spare_nodes, outlook.scheduler.ledger
    present = (ledger.accounts[member.id] for member in supply.ready)
    coming = (a for a, owner in (outlook.coming | outlook.overdue).items() if owner is supply)
    unused = (a for a in (*present, *coming) if not (a.leases or a.on_loan or a in outlook.rooms))
    more = outlook.gains(supply, lambda _, new: not new.on_loan, f"{spares} are kept spare")
    kept = list(itertools.islice(itertools.chain(unused, more), spares))
    outlook.rooms |= {account: dict(account.free) for account in kept}
