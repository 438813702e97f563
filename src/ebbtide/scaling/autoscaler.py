"""How many nodes each virtual cluster should gain, and which it should lose.

Growth is decided by placing: the scheduler's own placement runs over the booting nodes and over
imagined ones, so there is no second model of what fits.
"""

from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import DEFAULT, title
from ebbtide.scaling import consolidation, growth, shrinkage
from ebbtide.scaling.fleet import Pool
from ebbtide.scaling.outlook import Outlook, Plan, offers
from ebbtide.scaling.supply import Supply
from ebbtide.scheduling.request import Request


def plan(outlook: Outlook, consolidate: bool) -> Plan:
    growth.grow(outlook)
    shrinkage.shrink(outlook)
    if consolidate:
        consolidation.consolidate(outlook)
    return outlook.plan


def may_supply(supplies: list[Supply], request: Request) -> bool:
    """Whether a node that could help the request is on its way, or could yet be had."""
    return any(
        offers(supply, request)
        and not (supply.pool and supply.pool.error)
        and len(supply.ready) - supply.borrowed < supply.ceiling
        for supply in supplies
    )


def explain(supplies: list[Supply], request: Request, now: float) -> str:
    """What scaling is doing for a request that waits."""
    able = (supply for supply in supplies if offers(supply, request))
    return "; ".join(note for supply in able for note in notes(supply, now))


def notes(supply: Supply, now: float, limits: bool = True) -> list[str]:
    name, pool, found = supply.type.name, supply.pool, []
    if booting := [member for member in supply.coming if member.state is NodeState.BOOTING]:
        delay = next((f" ({member.delay})" for member in booting if member.delay), "")
        found.append(f"{len(booting)} more of type {name} booting{delay}")
    if moving := len(supply.coming) - len(booting):
        found.append(f"{moving} more of type {name} on the way, once drained of other work")
    if not supply.room:
        limit = f"its limit of {supply.cluster.limit(name)} for type {name}"
        return found + [f"{title(supply.cluster.name)} is at {limit}"] * limits
    found += _provider_notes(pool, now) if pool else []
    if supply.cluster.name != DEFAULT and not supply.options:
        found.append(f"no node of type {name} is free")
        if len(supply.ready) + len(supply.coming) - supply.borrowed < supply.minimum:
            found[-1] += ", and the rest are guaranteed, or held by jobs or immovable actors"
    return found


def _provider_notes(pool: Pool, now: float) -> list[str]:
    name, found = pool.type.name, []
    if not pool.reachable:
        found.append(f"the manager of {name} is not connected")
    elif pool.error:
        wait = max(0.0, pool.retry_at - now)
        found.append(f"the last launch of {name} failed ({pool.error}), next in {wait:.0f} s")
    elif len(pool.members) >= pool.maximum:
        taken = sum(member.heading != DEFAULT for member in pool.members.values())
        shared = f", with {taken} in virtual clusters" * bool(taken)
        found.append(f"type {name} is at its maximum of {pool.maximum}{shared}")
    if pool.listing_error:
        found.append(f"the provider of {name} cannot list its nodes ({pool.listing_error})")
    return found
