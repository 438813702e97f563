"""How many nodes to launch, and which to remove.

Growth is decided by placing: the scheduler's own placement runs over the booting nodes and over
imagined ones, so there is no second model of what fits.
"""

from ebbtide.model.nodes import NodeState
from ebbtide.scaling import consolidation, growth, shrinkage
from ebbtide.scaling.fleet import Fleet, Pool
from ebbtide.scaling.outlook import Holds, Outlook, Plan, offers
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler


def plan(fleet: Fleet, scheduler: Scheduler, holds: Holds, now: float) -> Plan:
    outlook = Outlook(list(fleet.pools.values()), fleet.policy, scheduler, holds, now)
    growth.grow(outlook)
    shrinkage.shrink(outlook)
    if fleet.pools and outlook.reached(fleet.consolidate_at):
        fleet.consolidate_at = now + consolidation.CHECK_EVERY_S
        consolidation.consolidate(outlook)
    return outlook.plan


def may_supply(fleet: Fleet, request: Request) -> bool:
    """Whether a node that could help the request is booting, or could yet be launched."""
    return any(
        offers(pool, request)
        and not pool.error
        and len(pool.having(NodeState.READY)) < pool.maximum
        for pool in fleet.pools.values()
    )


def explain(fleet: Fleet, request: Request, now: float) -> str:
    """What scaling is doing for a request that waits."""
    pools = (pool for pool in fleet.pools.values() if offers(pool, request))
    return "; ".join(note for pool in pools for note in _notes(pool, now))


def _notes(pool: Pool, now: float) -> list[str]:
    name, notes = pool.type.name, []
    if booting := pool.having(NodeState.BOOTING):
        delay = next((f" ({member.delay})" for member in booting if member.delay), "")
        notes.append(f"{len(booting)} more of type {name} booting{delay}")
    if not pool.reachable:
        notes.append(f"the manager of {name} is not connected")
    elif pool.error:
        wait = max(0.0, pool.retry_at - now)
        notes.append(f"the last launch of {name} failed ({pool.error}), next in {wait:.0f} s")
    elif len(pool.members) >= pool.maximum:
        notes.append(f"type {name} is at its maximum of {pool.maximum}")
    if pool.listing_error:
        notes.append(f"the provider of {name} cannot list its nodes ({pool.listing_error})")
    return notes
