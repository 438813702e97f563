"""How many nodes to launch, and which to remove.

Growth is decided by placing: the scheduler's own placement runs over the booting nodes and over
imagined ones, so there is no second model of what fits.
"""

import itertools
import math
from collections.abc import Collection

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Fleet, Member, Pool
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A node and a client report the end of the same call separately, and an idle lease lingers.
# For this long after a change, neither a gap in leases nor a lease is taken at face value.
SETTLE_S = 0.15


class Plan(Struct):
    launch: list[tuple[Pool, str]] = field(default_factory=list)
    remove: list[tuple[Member, str]] = field(default_factory=list)
    wake_at: float = NEVER


class Holds(Struct):
    """What actors mean for the nodes that they are on."""

    fixed: Collection[str]  # An actor there cannot move.
    moving: set[str]  # It drains, but cannot finish until something has another node.


def plan(fleet: Fleet, scheduler: Scheduler, holds: Holds, now: float) -> Plan:
    return _Planner(fleet, scheduler, holds, now).run()


def may_supply(fleet: Fleet, request: Request) -> bool:
    """Whether a node that could help the request is booting, or could yet be launched."""
    return any(
        _offers(pool, request)
        and not pool.error
        and len(pool.having(NodeState.READY)) < pool.maximum
        for pool in fleet.pools.values()
    )


def explain(fleet: Fleet, request: Request, now: float) -> str:
    """What scaling is doing for a request that waits."""
    notes = []
    for pool in fleet.pools.values():
        if not _offers(pool, request):
            continue
        name, booting = pool.type.name, len(pool.having(NodeState.BOOTING))
        if booting:
            notes.append(f"{booting} more of type {name} booting")
        if pool.error:
            wait = max(0.0, pool.retry_at - now)
            notes.append(f"the last launch of {name} failed ({pool.error}), next in {wait:.0f} s")
        elif not pool.reachable:
            notes.append(f"the manager of {name} is not connected")
        elif len(pool.members) >= pool.maximum:
            notes.append(f"type {name} is at its maximum of {pool.maximum}")
    return "; ".join(notes)


def _imagine(pool: Pool, node: str) -> Account:
    return Account.empty(node, pool.type.total, pool.type.labels)


def _offers(pool: Pool, request: Request) -> bool:
    node = _imagine(pool, "")
    return not request.shape.group and any(
        placement.could_fit(node, s) for s in set(request.shapes)
    )


class _Planner:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, holds: Holds, now: float) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._holds = holds
        self._now = now
        self._plan = Plan()
        self._coming: list[Account] = []  # Booting nodes, and those that this plan launches.
        self._rooms: dict[Account, Amounts] = {}  # What is left where waiting work is counted on.
        self._ids = itertools.count()
        self._spare = {name: self._may_launch(pool) for name, pool in fleet.pools.items()}

    def run(self) -> Plan:
        for pool in self._fleet.pools.values():
            self._coming += (_imagine(pool, n.id) for n in pool.having(NodeState.BOOTING))
            short = pool.minimum - len(pool.having(NodeState.BOOTING, NodeState.READY))
            for _ in range(min(short, self._spare[pool.manager])):
                self._launch(pool, f"the minimum is {pool.minimum}")
        waiting = (
            self._scheduler.waiting.values() if self._coming or any(self._spare.values()) else ()
        )
        for request in sorted(waiting, key=lambda request: -request.shape.priority):
            pools = [pool for pool in self._fleet.pools.values() if _offers(pool, request)]
            # The type with the fewest kinds of resource first: plain work starts no special node.
            pools.sort(key=lambda pool: len(pool.type.total))
            if pools and request.gang is not None:
                self._grow_for_gang(request, request.gang, pools)
            elif pools and self._reached(request.released_at + SETTLE_S):
                self._grow_for(request, pools)
        counted_on = {account.node for account in self._rooms}
        for pool in self._fleet.pools.values():
            self._shrink(pool, counted_on)
        return self._plan

    def _reached(self, moment: float) -> bool:
        if moment > self._now:
            self._plan.wake_at = min(self._plan.wake_at, moment)
        return moment <= self._now

    def _may_launch(self, pool: Pool) -> int:
        if not pool.reachable or not self._reached(pool.retry_at):
            return 0
        # A node cannot leave before then, so it must not block that other node's launch.
        return max(0, pool.maximum - len(pool.members.keys() - self._holds.moving))

    def _launch(self, pool: Pool, reason: str, account: Account | None = None) -> Account:
        self._spare[pool.manager] -= 1
        self._plan.launch.append((pool, reason))
        self._coming.append(account or _imagine(pool, f"imagined {next(self._ids)}"))
        return self._coming[-1]

    def _count_on(self, account: Account, shape: Shape) -> None:
        placement.take(self._rooms.setdefault(account, dict(account.free)), shape)

    def _grow_for(self, request: Request, pools: list[Pool]) -> None:
        useful = self._useful_leases(request, min(pool.boot_s for pool in pools))
        launches = (
            self._launch(pool, f"work is waiting for {request}")
            for pool in pools
            for _ in range(self._spare[pool.manager])
        )
        accounts = itertools.chain(list(self._coming), launches)
        while useful and (account := next(accounts, None)):
            while useful and not placement.refusal(
                account, request.shape, self._rooms.get(account)
            ):
                self._count_on(account, request.shape)
                useful -= 1

    def _grow_for_gang(self, request: Request, gang: gangs.Gang, pools: list[Pool]) -> None:
        """Launch what the group lacks beyond the room that there is, but never a part of that."""
        imagined = {
            _imagine(pool, f"imagined {next(self._ids)}"): pool
            for pool in pools
            for _ in range(min(self._spare[pool.manager], len(gang.shapes)))
        }
        accounts = [*self._scheduler.ledger.accounts.values(), *self._coming, *imagined]
        chosen = gangs.plan(accounts, gang, self._rooms, costly=imagined) or ()
        for shape, (account, _) in zip(gang.shapes, chosen, strict=False):
            if account in imagined:
                self._launch(imagined.pop(account), f"a group is waiting for {request}", account)
            self._count_on(account, shape)

    def _useful_leases(self, request: Request, boot_s: float) -> int:
        """No more than would still have calls to run by the time a new node had booted."""
        missing = self._scheduler.missing(request)
        if request.duration_s is None or not boot_s or self._reached(request.oldest_at + boot_s):
            return missing
        busy_for_a_boot = math.ceil(request.wanted * request.duration_s / boot_s)
        return max(0, min(missing, busy_for_a_boot - (request.wanted - missing)))

    def _shrink(self, pool: Pool, counted_on: set[str]) -> None:
        active = pool.having(NodeState.BOOTING, NodeState.READY)
        leases = {n.id: len(self._scheduler.ledger.on_node.get(n.id, ())) for n in active}
        # Launches that have not joined, then idle nodes, then the least busy; the newest first.
        active.sort(key=lambda m: (m.state is NodeState.READY, leases[m.id], -m.since))
        left = len(active)
        if left <= pool.maximum:
            pool.over_since = None
        elif pool.over_since is None:
            pool.over_since = self._now
        for member in active:
            needed = leases[member.id] or member.id in counted_on
            if needed:
                member.needed_at = self._now
            if member.id in self._holds.fixed:
                continue
            if pool.over_since is not None and left > pool.maximum:
                if leases[member.id] and not self._reached(pool.over_since + SETTLE_S):
                    continue
                reason = f"the maximum is {pool.maximum}"
            elif left > pool.minimum and not needed:
                if not self._reached(member.needed_at + pool.idle_timeout_s):
                    continue
                reason = f"idle for {self._now - member.needed_at:.1f} s"
            else:
                continue
            self._plan.remove.append((member, reason))
            left -= 1
