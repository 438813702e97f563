"""Which nodes to remove because they are idle, or above a maximum."""

from ebbtide.model.nodes import NodeState
from ebbtide.scaling.consolidation import CHECK_EVERY_S
from ebbtide.scaling.fleet import Pool, Purpose
from ebbtide.scaling.outlook import SETTLE_S, Outlook


def shrink(outlook: Outlook) -> None:
    counted_on = {account.node for account in outlook.rooms}
    for pool in outlook.pools:
        _shrink(outlook, pool, counted_on)


def _shrink(outlook: Outlook, pool: Pool, counted_on: set[str]) -> None:
    active, now = pool.having(NodeState.BOOTING, NodeState.READY), outlook.now
    leases = {n.id: len(outlook.scheduler.ledger.on_node.get(n.id, ())) for n in active}
    # Launches that have not joined, then idle nodes, then the least busy; the newest first.
    active.sort(key=lambda m: (m.state is NodeState.READY, leases[m.id], -m.since))
    left, idle_s, rank = len(active), pool.idle_timeout_s, outlook.policy.rank
    if any(other.members and rank(other.type) > rank(pool.type) for other in outlook.pools):
        idle_s = max(idle_s, 2 * CHECK_EVERY_S)  # Long enough to be given those nodes' work.
    if left <= pool.maximum:
        pool.over_since = None
    elif pool.over_since is None:
        pool.over_since = now
    for member in active:
        needed = leases[member.id] or member.id in counted_on
        if needed:
            member.needed_at = now
        if member.id in outlook.holds.fixed:
            continue
        if pool.over_since is not None and left > pool.maximum:
            if leases[member.id] and not outlook.reached(pool.over_since + SETTLE_S):
                continue
            reason = f"the maximum is {pool.maximum}"
        elif left > pool.minimum and not needed:
            if not outlook.reached(member.needed_at + idle_s):
                continue
            if not outlook.policy.may_remove(member.id, pool.type):
                continue
            reason = f"idle for {now - member.needed_at:.1f} s"
        else:
            continue
        outlook.plan.remove.append((member, reason, Purpose.STOP))
        left -= 1
