"""One virtual cluster as it would be under a plan. Nothing here changes the ledger."""

import itertools
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Fleet, Member, Purpose
from ebbtide.scaling.supply import RETURN_AFTER_S, Option, Source, Supply
from ebbtide.scheduling import placement
from ebbtide.scheduling.ledger import Account, Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A node and a client report the end of the same call separately, and an idle lease lingers.
# For this long after a change, neither a gap in leases nor a lease is taken at face value.
SETTLE_S = 0.15


class Plan(Struct):
    gain: list[tuple[Supply, Option, str]] = field(default_factory=list)
    remove: list[tuple[Member, str, Purpose]] = field(default_factory=list)
    resume: dict[Member, str] = field(default_factory=dict)  # Drains to call off.
    wake_at: float = NEVER


class Holds(Struct):
    """What actors and groups mean for the nodes that they are on."""

    fixed: Collection[str]  # An actor there cannot move.
    moving: set[str]  # It drains, but cannot finish until something has another node.
    may_move: Callable[[Lease], bool]  # Whether an actor or a bundle would mind another node.


def fits_type(supply: Supply, shape: Shape) -> bool:
    # Nodes that were started by hand may differ within a type.
    samples = [None, *(() if supply.pool else (option.member for option in supply.options))]
    return any(placement.could_fit(supply.account(member), shape) for member in samples)


def offers(supply: Supply, request: Request) -> bool:
    return not request.shape.group and any(fits_type(supply, s) for s in set(request.shapes))


class Outlook:
    def __init__(
        self,
        supplies: list[Supply],
        present: Collection[Account],
        waiting: list[Request],
        fleet: Fleet,
        scheduler: Scheduler,
        holds: Holds,
        now: float,
    ) -> None:
        self.supplies = supplies
        self.present = present
        self.waiting = waiting
        self.fleet = fleet
        self.scheduler = scheduler
        self.holds = holds
        self.now = now
        self.plan = Plan()
        self.rooms: dict[Account, Amounts] = {}  # What is left where work is counted on.
        self.coming: dict[Account, Supply] = {}  # On the way, or sent for by this plan.
        self.overdue: dict[Account, Supply] = {}  # Booting for so long that they may never come.
        self._ids = itertools.count()
        for supply in supplies:
            self.reached(supply.pool.retry_at if supply.pool else 0.0)
            for member in supply.coming:
                account = supply.account(member, on_loan=member.lender is not None)
                if member.state is NodeState.BOOTING:
                    late = self.reached(member.since + supply.patience_s)
                    (self.overdue if late else self.coming)[account] = supply
                elif not self.reached((member.deadline_at or member.since) + RETURN_AFTER_S):
                    self.coming[account] = supply  # Past that, its old work may last any time.

    def reached(self, moment: float) -> bool:
        if moment > self.now:
            self.plan.wake_at = min(self.plan.wake_at, moment)
        return moment <= self.now

    def imagine(self, supply: Supply, option: Option) -> Account:
        name = f"imagined {next(self._ids)}"
        return supply.account(option.member, name, on_loan=option.source is Source.LOAN)

    def take(self, supply: Supply, option: Option, account: Account, reason: str) -> Account:
        option.count -= 1
        supply.room -= option.source is not Source.LENT
        self.plan.gain.append((supply, option, reason))
        self.coming[account] = supply
        return account

    def gains(
        self, supply: Supply, suits: Callable[[Option, Account], bool], reason: str
    ) -> Iterator[Account]:
        """Each one that is drawn from this is added to the plan."""
        for option in supply.options:
            while supply.allows(option) and suits(option, account := self.imagine(supply, option)):
                yield self.take(supply, option, account, reason)

    def fits(self, account: Account, shape: Shape) -> bool:
        return placement.refusal(account, shape, self.rooms.get(account)) is None

    def count_on(self, account: Account, shape: Shape) -> None:
        placement.take(self.rooms.setdefault(account, dict(account.free)), shape)
