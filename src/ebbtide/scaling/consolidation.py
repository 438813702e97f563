"""Draining a node whose leases would all fit on nodes that stay anyway.

It only saves money, so such a drain is called off as soon as the node is wanted.
"""

from ebbtide.model.machine import NEVER
from ebbtide.model.resources import Amounts
from ebbtide.scaling.fleet import Member, Purpose
from ebbtide.scaling.outlook import Outlook
from ebbtide.scaling.supply import Supply
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease

CHECK_EVERY_S = 1.0
# The fit must hold for the type's idle timeout, and at least this long, since a move has a cost.
MIN_PATIENCE_S = 2.0
MAX_CANDIDATES = 32  # The emptiest, in one check.


def consolidate(outlook: Outlook) -> None:
    ledger = outlook.scheduler.ledger
    surplus: dict[Supply, int] = {}
    candidates: list[tuple[Member, Supply, Account]] = []
    for supply in outlook.supplies:
        for member in supply.draining:
            leases = ledger.accounts[member.id].leases.values()
            if member.purpose is Purpose.CONSOLIDATE and not all(
                _loose(outlook, n) for n in leases
            ):
                outlook.plan.resume[member] = "something on it cannot move after all"
        own = [(member, ledger.accounts[member.id]) for member in supply.ready if not member.lender]
        surplus[supply] = len(own) - supply.minimum
        candidates += ((member, supply, account) for member, account in own if account.leases)
    # Those of the last rank first, and of those the emptiest.
    candidates.sort(key=lambda entry: _fullness(entry[2]))
    candidates.sort(key=lambda entry: entry[2].rank, reverse=True)
    emptied: set[Account] = set()
    tries = 0 if outlook.plan.remove or outlook.plan.gain else MAX_CANDIDATES
    for member, supply, account in candidates:
        since, member.loose_since = member.loose_since, NEVER
        if not tries or surplus[supply] <= 0 or not _may_empty(outlook, supply, account):
            continue
        tries -= 1
        if _place_elsewhere(outlook, account, emptied):
            emptied.add(account)
            surplus[supply] -= 1
            member.loose_since = min(since, outlook.now)
            if outlook.now >= member.loose_since + max(MIN_PATIENCE_S, supply.idle_timeout_s):
                reason = "its work fits on other nodes"
                outlook.plan.remove.append((member, reason, Purpose.CONSOLIDATE))
    for account in outlook.rooms if emptied else ():
        if target := outlook.fleet.members.get(account.node):
            target.needed_at = outlook.now


def _fullness(account: Account) -> float:
    return max(1 - account.free[name] / total for name, total in account.total.items())


def _loose(outlook: Outlook, lease: Lease) -> bool:
    shape = lease.shape
    if shape.node is not None or shape.placement != "pack":
        return False
    return shape.kind == "task" or outlook.holds.may_move(lease)


def _may_empty(outlook: Outlook, supply: Supply, account: Account) -> bool:
    wanted = (shape for request in outlook.waiting for shape in request.shapes)
    return (
        account not in outlook.rooms
        and not account.loans
        and all(_loose(outlook, lease) for lease in account.leases.values())
        and not any(placement.could_fit(account, shape) for shape in wanted)
        and outlook.fleet.policy.may_remove(account.node, supply.type)
    )


def _place_elsewhere(outlook: Outlook, account: Account, emptied: set[Account]) -> bool:
    targets = [
        other
        for other in outlook.present
        if other is not account and other not in emptied and other.rank <= account.rank
        if not other.on_loan
        # An idle node is about to go, unless it is a better one or is not ours to stop.
        if other.leases or other.rank < account.rank or not (other.pool or other.cluster)
    ]
    rooms: dict[Account, Amounts] = {a: dict(room) for a, room in outlook.rooms.items()}
    for lease in account.leases.values():
        if (target := placement.choose(targets, lease.shape, "", rooms)) is None:
            return False
        placement.take(rooms.setdefault(target, dict(target.free)), lease.shape)
    outlook.rooms = rooms
    return True
