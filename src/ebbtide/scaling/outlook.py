"""The cluster as it would be under a plan. Nothing here changes the ledger."""

import itertools
from collections.abc import Callable, Collection

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Member, Pool, Purpose
from ebbtide.scaling.policy import Policy
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A node and a client report the end of the same call separately, and an idle lease lingers.
# For this long after a change, neither a gap in leases nor a lease is taken at face value.
SETTLE_S = 0.15


class Plan(Struct):
    launch: list[tuple[Pool, str]] = field(default_factory=list)
    remove: list[tuple[Member, str, Purpose]] = field(default_factory=list)
    resume: dict[Member, str] = field(default_factory=dict)  # Drains to call off.
    wake_at: float = NEVER


class Holds(Struct):
    """What actors and groups mean for the nodes that they are on."""

    fixed: Collection[str]  # An actor there cannot move.
    moving: set[str]  # It drains, but cannot finish until something has another node.
    may_move: Callable[[Lease], bool]  # Whether an actor or a bundle would mind another node.


def offers(pool: Pool, request: Request) -> bool:
    node = Account.of_type(pool.type)
    return not request.shape.group and any(
        placement.could_fit(node, shape) for shape in set(request.shapes)
    )


class Outlook:
    def __init__(
        self, pools: list[Pool], policy: Policy, scheduler: Scheduler, holds: Holds, now: float
    ) -> None:
        self.pools = pools
        self.policy = policy
        self.scheduler = scheduler
        self.holds = holds
        self.now = now
        self.plan = Plan()
        self.rooms: dict[Account, Amounts] = {}  # What is left where work is counted on.
        self.coming: dict[Account, Pool] = {}  # Booting nodes, and those that this plan launches.
        self.overdue: dict[Account, Pool] = {}  # Booting for so long that they may never come.
        self.may_launch = {pool: self._may_launch(pool) for pool in pools}
        self._ids = itertools.count()
        for pool in pools:
            for member in pool.having(NodeState.BOOTING):
                late = self.reached(member.since + pool.patience_s)
                account = Account.of_type(pool.type, member.id)
                (self.overdue if late else self.coming)[account] = pool

    def reached(self, moment: float) -> bool:
        if moment > self.now:
            self.plan.wake_at = min(self.plan.wake_at, moment)
        return moment <= self.now

    def _may_launch(self, pool: Pool) -> int:
        if not pool.reachable or not self.reached(pool.retry_at):
            return 0
        # Neither a node that is being taken away, nor one that cannot leave until there is
        # another, may block that other's launch.
        excused = (
            member
            for member in pool.having(NodeState.DRAINING, NodeState.STOPPING)
            if member.purpose is Purpose.DOOMED or member.id in self.holds.moving
        )
        return max(0, pool.maximum - len(pool.members) + sum(1 for _ in excused))

    def imagine(self, pool: Pool) -> Account:
        return Account.of_type(pool.type, f"imagined {next(self._ids)}")

    def launch(self, pool: Pool, reason: str, account: Account | None = None) -> Account:
        self.may_launch[pool] -= 1
        self.plan.launch.append((pool, reason))
        self.coming[account := account or self.imagine(pool)] = pool
        return account

    def fits(self, account: Account, shape: Shape) -> bool:
        return placement.refusal(account, shape, self.rooms.get(account)) is None

    def count_on(self, account: Account, shape: Shape) -> None:
        placement.take(self.rooms.setdefault(account, dict(account.free)), shape)
