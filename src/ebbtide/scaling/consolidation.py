"""Draining a node whose leases would all fit on nodes that stay anyway.

It only saves money, so such a drain is called off as soon as the node is wanted.
"""

import heapq

from ebbtide.model.machine import NEVER
from ebbtide.scaling.fleet import Member, Purpose
from ebbtide.scaling.outlook import Outlook
from ebbtide.scaling.supply import Supply
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account, Lease

CHECK_EVERY_S = 1.0
# The fit must hold for the type's idle timeout, and at least this long, since a move has a cost.
MIN_PATIENCE_S = 2.0
MAX_LEASES_TRIED = 256  # In one check.


def consolidate(outlook: Outlook) -> None:
    ledger = outlook.scheduler.ledger
    kept = 0
    surplus: dict[Supply, int] = {}
    candidates: list[tuple[tuple[object, ...], Member, Supply]] = []
    ranks = sorted({outlook.fleet.policy.rank(s.type) for s in outlook.supplies}, reverse=True)
    for supply in outlook.supplies:
        for member in supply.draining:
            if member.purpose is Purpose.CONSOLIDATE:
                kept += _keep_room_for(outlook, member, afford=kept < MAX_LEASES_TRIED)
        surplus[supply] = len(supply.ready) - supply.borrowed - supply.minimum
        place = ranks.index(outlook.fleet.policy.rank(supply.type))
        for member in supply.ready if surplus[supply] > 0 else ():
            if (account := ledger.accounts[member.id]).leases and not member.lender:
                # Those that fitted last time, then those that have gone longest untried.
                order = member.loose_since == NEVER, member.tried_at, place, account.fullness
                candidates.append((order, member, supply))
    leaving = {member for member, _, _ in outlook.plan.remove}
    emptied = {ledger.accounts[member.id] for member in leaving if member.id in ledger.accounts}
    wanted = {shape for line in outlook.lines for shape in next(iter(line)).shapes}
    budget = MAX_LEASES_TRIED
    for _, member, supply in heapq.nsmallest(budget, candidates, key=lambda entry: entry[0]):
        account, since = ledger.accounts[member.id], member.loose_since
        if budget <= 0:
            break
        budget, member.loose_since = budget - 1, NEVER
        useful = account in outlook.rooms or any(placement.could_fit(account, s) for s in wanted)
        if surplus[supply] <= 0 or member in leaving or useful:
            continue
        budget -= len(account.leases) - 1
        if not (
            _may_empty(outlook, supply, account) and _place_elsewhere(outlook, account, emptied)
        ):
            member.tried_at = outlook.now
            continue
        emptied.add(account)
        surplus[supply] -= 1
        member.loose_since = min(since, outlook.now)
        if outlook.reached(member.loose_since + max(MIN_PATIENCE_S, supply.idle_timeout_s)):
            outlook.plan.remove.append(
                (member, "its work fits on other nodes", Purpose.CONSOLIDATE)
            )
    for account in outlook.rooms:
        outlook.fleet.members[account.node].needed_at = outlook.now


def _keep_room_for(outlook: Outlook, member: Member, afford: bool) -> int:
    """The room that it was drained against is spoken for. Says how many leases it has."""
    account = outlook.scheduler.ledger.accounts[member.id]
    if not all(_loose(outlook, lease) for lease in account.leases.values()):
        outlook.plan.resume[member] = "something on it cannot move after all"
    elif afford:
        _place_elsewhere(outlook, account, set())
    return len(account.leases)


def _loose(outlook: Outlook, lease: Lease) -> bool:
    shape = lease.shape
    if shape.node is not None or shape.placement != "pack":
        return False
    return shape.kind == "task" or outlook.holds.may_move(lease)


def _may_empty(outlook: Outlook, supply: Supply, account: Account) -> bool:
    return (
        not account.loans
        and all(_loose(outlook, lease) for lease in account.leases.values())
        and outlook.fleet.policy.may_remove(account.node, supply.type)
    )


def _place_elsewhere(outlook: Outlook, account: Account, emptied: set[Account]) -> bool:
    def stays(other: Account) -> bool:
        if other is account or other in emptied or other.rank > account.rank or other.on_loan:
            return False
        # An idle node is about to go, unless it is a better one or is not ours to stop.
        return bool(other.leases) or other.rank < account.rank or not (other.pool or other.cluster)

    rooms = dict(outlook.rooms)
    for lease in sorted(account.leases.values(), key=lambda n: n.shape.needs, reverse=True):
        if (best := outlook.scheduler.search.best(lease.shape, "", rooms, stays)) is None:
            return False
        rooms[best[0]] = dict(rooms.get(best[0], best[0].free))
        placement.take(rooms[best[0]], lease.shape)
    outlook.rooms = rooms
    return True
