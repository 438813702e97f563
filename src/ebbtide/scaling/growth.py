"""Which nodes to launch: for a minimum, for waiting work, as replacements, and as spares."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from ebbtide.model.nodes import NodeState
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Member, Pool, Purpose
from ebbtide.scaling.outlook import SETTLE_S, Outlook, offers
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account
from ebbtide.scheduling.request import Request

# No service gives a longer notice, so calls that are still running by then need no other node.
LONGEST_NOTICE_S = 300.0


def grow(outlook: Outlook) -> None:
    draining = [n for pool in outlook.pools for n in pool.having(NodeState.DRAINING)]
    resumable = [member for member in draining if not member.leaving]
    for pool in outlook.pools:
        _keep_minimum(outlook, pool, resumable)
    if resumable or outlook.coming or outlook.overdue or any(outlook.may_launch.values()):
        waiting = outlook.scheduler.waiting.values()
        for request in sorted(waiting, key=lambda request: -request.shape.priority):
            if not _resume_for(outlook, request, resumable):
                _grow_for(outlook, request)
    for member in draining:
        if member.purpose is Purpose.DOOMED and outlook.now < member.since + LONGEST_NOTICE_S:
            _replace(outlook, member)
    for pool in outlook.pools:
        _keep_spares(outlook, pool)


def _keep_minimum(outlook: Outlook, pool: Pool, resumable: list[Member]) -> None:
    short = pool.minimum - len(pool.having(NodeState.BOOTING, NodeState.READY))
    reason = f"the minimum is {pool.minimum}"
    for member in [member for member in resumable if member.pool is pool][: max(0, short)]:
        outlook.plan.resume[member], short = reason, short - 1
    for _ in range(min(short, outlook.may_launch[pool])):
        outlook.launch(pool, reason)


def _resume_for(outlook: Outlook, request: Request, resumable: list[Member]) -> bool:
    """A node that was only being emptied to save money is quicker to have than a new one."""
    for member in () if request.shape.group else resumable:
        account = outlook.scheduler.ledger.accounts[member.id]
        if any(placement.could_fit(account, shape) for shape in request.shapes):
            outlook.plan.resume[member] = f"work is waiting for {request}"
            return member.purpose is Purpose.CONSOLIDATE or outlook.now < member.since + SETTLE_S
    return False


def _grow_for(outlook: Outlook, request: Request) -> None:
    pools = [pool for pool in outlook.pools if offers(pool, request)]
    if pools and request.gang is not None:
        _grow_for_gang(
            outlook, request, request.gang, _best_first(outlook, pools, request.shape, 1)
        )
    elif pools and outlook.reached(request.released_at + SETTLE_S):
        count = _useful_leases(outlook, request, min(pool.boot_s for pool in pools))
        _supply(outlook, request.shape, count, (), pools, f"work is waiting for {request}")


def _replace(outlook: Outlook, member: Member) -> None:
    """Its actors and groups ask for room themselves. Its calls would only once cut off."""
    ledger = outlook.scheduler.ledger
    shapes = Counter(lease.shape for lease in ledger.accounts[member.id].leases.values())
    for shape, count in shapes.items():
        pools = [p for p in outlook.pools if placement.could_fit(Account.of_type(p.type), shape)]
        if shape.kind == "task":
            reason = f"{member.id} is being taken away"
            _supply(outlook, shape, count, ledger.accounts.values(), pools, reason)


def _supply(
    outlook: Outlook,
    shape: Shape,
    count: int,
    present: Iterable[Account],
    pools: list[Pool],
    reason: str,
) -> None:
    def launches(chosen: Iterable[Pool]) -> Iterator[Account]:
        for pool in _best_first(outlook, list(chosen), shape, count):
            while outlook.may_launch[pool]:
                yield outlook.launch(pool, reason)

    # A type whose launches are overdue is counted on only when no other can help.
    slow = set(outlook.overdue.values())
    accounts = itertools.chain(
        present,
        list(outlook.coming),
        launches(pool for pool in pools if pool not in slow),
        outlook.overdue,
        launches(pool for pool in pools if pool in slow),
    )
    while count and (account := next(accounts, None)):
        while count and outlook.fits(account, shape):
            outlook.count_on(account, shape)
            count -= 1


def _best_first(outlook: Outlook, pools: list[Pool], shape: Shape, count: int) -> list[Pool]:
    """By rank and then by cost, but work starts no special node while a plainer one is as cheap."""
    unasked = {pool: placement.unasked(Account.of_type(pool.type), shape) for pool in pools}

    def key(pool: Pool) -> tuple[object, ...]:
        kind = pool.type
        wasteful = any(unasked[p] < unasked[pool] and p.type.cost <= kind.cost for p in pools)
        served = min(count, *(kind.total.get(name, 0) // amount for name, amount in shape.needs))
        return wasteful, outlook.policy.rank(kind), kind.cost / max(1, served), unasked[pool]

    return sorted(pools, key=key)


def _grow_for_gang(outlook: Outlook, request: Request, gang: gangs.Gang, pools: list[Pool]) -> None:
    """Launch what the group lacks beyond the room that there is, but never a part of that."""
    slow = set(outlook.overdue.values())
    pools = sorted(pools, key=lambda pool: pool in slow)
    accounts = [*outlook.scheduler.ledger.accounts.values(), *outlook.coming]
    imagined: dict[Account, Pool] = {}
    for pool in pools:  # Each type joins the search only if those before it are not enough.
        accounts += (account for account, owner in outlook.overdue.items() if owner is pool)
        more = range(min(outlook.may_launch[pool], len(gang.shapes)))
        imagined |= {outlook.imagine(pool): pool for _ in more}
        if chosen := gangs.plan([*accounts, *imagined], gang, outlook.rooms, costly=imagined):
            for shape, (account, _) in zip(gang.shapes, chosen, strict=True):
                if account in imagined:
                    reason = f"a group is waiting for {request}"
                    outlook.launch(imagined.pop(account), reason, account)
                outlook.count_on(account, shape)
            return


def _useful_leases(outlook: Outlook, request: Request, boot_s: float) -> int:
    """No more than would still have calls to run by the time a new node had booted."""
    missing = outlook.scheduler.missing(request)
    if request.duration_s is None or not boot_s or outlook.reached(request.oldest_at + boot_s):
        return missing
    busy_for_a_boot = math.ceil(request.wanted * request.duration_s / boot_s)
    return max(0, min(missing, busy_for_a_boot - (request.wanted - missing)))


def _keep_spares(outlook: Outlook, pool: Pool) -> None:
    if not pool.type.spare_nodes:
        return
    ledger = outlook.scheduler.ledger
    present = (ledger.accounts[member.id] for member in pool.having(NodeState.READY))
    coming = (a for a, owner in (outlook.coming | outlook.overdue).items() if owner is pool)
    unused = [a for a in (*present, *coming) if not a.leases and a not in outlook.rooms]
    for _ in range(min(pool.type.spare_nodes - len(unused), outlook.may_launch[pool])):
        unused.append(outlook.launch(pool, f"{pool.type.spare_nodes} are kept spare"))
    outlook.rooms |= {account: dict(account.free) for account in unused[: pool.type.spare_nodes]}
