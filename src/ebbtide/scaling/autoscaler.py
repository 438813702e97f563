"""How many nodes to launch, and which to remove.

Growth is decided by placing: the scheduler's own placement runs over the booting nodes and over
imagined ones, so there is no second model of what fits.
"""

import itertools
import math
from collections.abc import Iterator

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.scaling.fleet import Fleet, Member, Pool
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease, Ledger
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A node and a client report the end of the same call separately, and an idle lease lingers.
# For this long after a change, neither a gap in leases nor a lease is taken at face value.
SETTLE_S = 0.15


class Plan(Struct):
    launch: list[tuple[Pool, str]] = field(default_factory=list)
    remove: list[tuple[Member, str]] = field(default_factory=list)
    wake_at: float = NEVER


def plan(fleet: Fleet, scheduler: Scheduler, now: float) -> Plan:
    return _Planner(fleet, scheduler, now).run()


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
    return placement.could_fit(_imagine(pool, ""), request.shape)


class _Planner:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, now: float) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._now = now
        self._plan = Plan()
        self._trial = Ledger()
        self._ids = itertools.count()
        self._spare = {
            name: pool.maximum - len(pool.members) if self._may_launch(pool) else 0
            for name, pool in fleet.pools.items()
        }

    def run(self) -> Plan:
        for pool in self._fleet.pools.values():
            for member in pool.having(NodeState.BOOTING):
                self._trial.add_node(_imagine(pool, member.id))
            short = pool.minimum - len(pool.having(NodeState.BOOTING, NodeState.READY))
            for _ in range(min(short, self._spare[pool.manager])):
                self._launch(pool, f"the minimum is {pool.minimum}")
        for request in sorted(self._scheduler.waiting.values(), key=lambda r: -r.shape.priority):
            if self._reached(request.released_at + SETTLE_S):
                self._grow_for(request)
        for pool in self._fleet.pools.values():
            self._shrink(pool)
        return self._plan

    def _reached(self, moment: float) -> bool:
        if moment > self._now:
            self._plan.wake_at = min(self._plan.wake_at, moment)
        return moment <= self._now

    def _may_launch(self, pool: Pool) -> bool:
        return pool.reachable and self._reached(pool.retry_at)

    def _launch(self, pool: Pool, reason: str) -> Account:
        self._spare[pool.manager] -= 1
        self._plan.launch.append((pool, reason))
        account = _imagine(pool, f"imagined {next(self._ids)}")
        self._trial.add_node(account)
        return account

    def _grow_for(self, request: Request) -> None:
        pools = [pool for pool in self._fleet.pools.values() if _offers(pool, request)]
        if not pools:
            return
        # The type with the fewest kinds of resource first: plain work starts no special node.
        pools.sort(key=lambda pool: len(pool.type.total))
        useful = self._useful_leases(request, min(pool.boot_s for pool in pools))
        for account in itertools.islice(self._rooms(request, pools), useful):
            self._trial.grant(Lease(next(self._ids), account.id, request.key, request.shape))

    def _rooms(self, request: Request, pools: list[Pool]) -> Iterator[Account]:
        """A node for each further lease: those on their way first, and then new ones."""
        launches = (
            self._launch(pool, f"work is waiting for {request.shape}")
            for pool in pools
            for _ in range(self._spare[pool.manager])
        )
        for account in itertools.chain(list(self._trial.accounts.values()), launches):
            while placement.refusal(account, request.shape) is None:
                yield account

    def _useful_leases(self, request: Request, boot_s: float) -> int:
        """No more than would still have calls to run by the time a new node had booted."""
        missing = self._scheduler.missing(request)
        if request.duration_s is None or not boot_s or self._reached(request.oldest_at + boot_s):
            return missing
        busy_for_a_boot = math.ceil(request.wanted * request.duration_s / boot_s)
        return max(0, min(missing, busy_for_a_boot - (request.wanted - missing)))

    def _shrink(self, pool: Pool) -> None:
        active = pool.having(NodeState.BOOTING, NodeState.READY)
        leases = {member.id: len(self._account(member).leases) for member in active}
        # Launches that have not joined, then idle nodes, then the least busy; the newest first.
        active.sort(key=lambda m: (m.state is NodeState.READY, leases[m.id], -m.since))
        left = len(active)
        if left <= pool.maximum:
            pool.over_since = None
        elif pool.over_since is None:
            pool.over_since = self._now
        for member in active:
            if leases[member.id]:
                member.needed_at = self._now
            if pool.over_since is not None and left > pool.maximum:
                busy = member.state is NodeState.READY and leases[member.id]
                if busy and not self._reached(pool.over_since + SETTLE_S):
                    continue
                reason = f"the maximum is {pool.maximum}"
            elif left > pool.minimum and not leases[member.id]:
                if not self._reached(member.needed_at + pool.idle_timeout_s):
                    continue
                reason = f"idle for {self._now - member.needed_at:.1f} s"
            else:
                continue
            self._plan.remove.append((member, reason))
            left -= 1

    def _account(self, member: Member) -> Account:
        ledger = self._trial if member.state is NodeState.BOOTING else self._scheduler.ledger
        return ledger.accounts[member.id]
