"""Which nodes to give up because they are idle, or above a maximum."""

from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import DEFAULT
from ebbtide.scaling.consolidation import CHECK_EVERY_S
from ebbtide.scaling.fleet import Member, Purpose
from ebbtide.scaling.outlook import SETTLE_S, Outlook
from ebbtide.scaling.supply import RETURN_AFTER_S, Supply


def shrink(outlook: Outlook) -> None:
    counted_on = outlook.counted_on()
    for supply in outlook.supplies:
        _shrink(outlook, supply, counted_on)


def _shrink(outlook: Outlook, supply: Supply, counted_on: set[str]) -> None:
    now, policy, cluster = outlook.now, outlook.fleet.policy, supply.cluster
    on_node, key = outlook.scheduler.ledger.on_node, (cluster.name, supply.type.name)
    active = [*supply.coming, *supply.ready]
    left, own, idle_s = len(active), len(active) - supply.borrowed, supply.idle_timeout_s
    if any(s.ready and policy.rank(s.type) > policy.rank(supply.type) for s in outlook.supplies):
        idle_s = max(idle_s, 2 * CHECK_EVERY_S)  # Long enough to be given those nodes' work.
    if left <= supply.maximum:
        outlook.fleet.over_since.pop(key, None)
    over_since = outlook.fleet.over_since.setdefault(key, now) if left > supply.maximum else now

    def keep_last(member: Member) -> tuple[object, ...]:
        """Borrowed nodes go first, then those on the way, then the least busy and the newest."""
        borrowed = member.lender is not None and cluster.name != DEFAULT
        load = member.id in outlook.holds.fixed, len(on_node.get(member.id, ()))
        return not borrowed, member.state is NodeState.READY, *load, -member.since

    unwanted = []
    for member in active:
        if on_node.get(member.id) or member.id in counted_on:
            member.needed_at = now
        else:
            unwanted.append(member)
    for member in sorted(active if left > supply.maximum else unwanted, key=keep_last):
        busy, is_own = bool(on_node.get(member.id)), member.lender is None
        if left > supply.maximum and (is_own or cluster.name != DEFAULT):
            if member.id in outlook.holds.fixed and cluster.deadline_s is None:
                continue
            if busy and not outlook.reached(over_since + SETTLE_S):
                left -= 1  # It is the one to go, unless another falls idle meanwhile.
                continue
            reason = f"the maximum is {supply.maximum}"
            if cluster.name != DEFAULT:
                reason = f"the limit of {cluster.name} is {cluster.limit(supply.type.name)}"
        else:
            wanted = busy or member.id in counted_on or (is_own and own <= supply.minimum)
            due_at = member.needed_at + (idle_s if is_own else RETURN_AFTER_S)
            if wanted or not outlook.reached(due_at):
                continue
            if is_own and cluster.name == DEFAULT and not policy.may_remove(member.id, supply.type):
                continue
            reason = f"idle for {now - member.needed_at:.1f} s"
        outlook.plan.remove.append((member, reason, Purpose.STOP))
        left, own = left - 1, own - is_own
