"""Draining a node whose leases would all fit on nodes that stay anyway.

It only saves money, so such a drain is called off as soon as the node is wanted.
"""

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import Amounts
from ebbtide.scaling.fleet import Member, Pool, Purpose
from ebbtide.scaling.outlook import Outlook
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease

CHECK_EVERY_S = 1.0
# The fit must hold for the type's idle timeout, and at least this long, since a move has a cost.
MIN_PATIENCE_S = 2.0
MAX_CANDIDATES = 32  # The emptiest, in one check.


def consolidate(outlook: Outlook) -> None:
    ledger = outlook.scheduler.ledger
    pools: dict[str | None, Pool] = {pool.type.name: pool for pool in outlook.pools}
    surplus: dict[Pool, int] = {}
    candidates: list[tuple[Member, Pool, Account]] = []
    for pool in outlook.pools:
        for member in pool.having(NodeState.DRAINING):
            leases = ledger.accounts[member.id].leases.values()
            if member.purpose is Purpose.CONSOLIDATE and not all(
                _loose(outlook, n) for n in leases
            ):
                outlook.plan.resume[member] = "something on it cannot move after all"
        ready = pool.having(NodeState.READY)
        busy = [(member, pool, a) for member in ready if (a := ledger.accounts[member.id]).leases]
        surplus[pool] = len(ready) - pool.minimum
        candidates += busy
    # Those of the last rank first, and of those the emptiest.
    candidates.sort(key=lambda entry: _fullness(entry[2]))
    candidates.sort(key=lambda entry: entry[2].rank, reverse=True)
    settled = not outlook.plan.remove and not outlook.plan.launch
    emptied: set[Account] = set()
    tries = MAX_CANDIDATES if settled else 0
    for member, pool, account in candidates:
        since, member.loose_since = member.loose_since, NEVER
        if not tries or surplus[pool] <= 0 or not _may_empty(outlook, pool, account):
            continue
        tries -= 1
        if _place_elsewhere(outlook, account, emptied):
            emptied.add(account)
            surplus[pool] -= 1
            member.loose_since = min(since, outlook.now)
            if outlook.now >= member.loose_since + max(MIN_PATIENCE_S, pool.idle_timeout_s):
                reason = "its work fits on other nodes"
                outlook.plan.remove.append((member, reason, Purpose.CONSOLIDATE))
    for account in outlook.rooms if emptied else ():
        if (owner := pools.get(account.pool)) and account.node in owner.members:
            owner.members[account.node].needed_at = outlook.now


def _fullness(account: Account) -> float:
    return max(1 - account.free[name] / total for name, total in account.total.items())


def _loose(outlook: Outlook, lease: Lease) -> bool:
    shape = lease.shape
    if shape.node is not None or shape.placement != "pack":
        return False
    return shape.kind == "task" or outlook.holds.may_move(lease)


def _may_empty(outlook: Outlook, pool: Pool, account: Account) -> bool:
    wanted = (shape for request in outlook.scheduler.waiting.values() for shape in request.shapes)
    return (
        account not in outlook.rooms
        and not account.loans
        and all(_loose(outlook, lease) for lease in account.leases.values())
        and not any(placement.could_fit(account, shape) for shape in wanted)
        and outlook.policy.may_remove(account.node, pool.type)
    )


def _place_elsewhere(outlook: Outlook, account: Account, emptied: set[Account]) -> bool:
    targets = [
        other
        for other in outlook.scheduler.ledger.accounts.values()
        if other is not account and other not in emptied and other.rank <= account.rank
        # An idle node is about to go, unless it is a better one or is not ours to stop.
        if other.leases or other.rank < account.rank or other.pool is None
    ]
    rooms: dict[Account, Amounts] = {a: dict(room) for a, room in outlook.rooms.items()}
    for lease in account.leases.values():
        if (target := placement.choose(targets, lease.shape, "", rooms)) is None:
            return False
        placement.take(rooms.setdefault(target, dict(target.free)), lease.shape)
    outlook.rooms = rooms
    return True
