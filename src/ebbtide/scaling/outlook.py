"""One virtual cluster as it would be under a plan. Nothing here changes the ledger."""

from collections.abc import Callable, Collection, Iterable

from msgspec import Struct, field, structs

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Fleet, Member, Purpose
from ebbtide.scaling.supply import RETURN_AFTER_S, Option, Source, Supply
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A node and a client report the end of the same call separately, and an idle lease lingers.
# For this long after a change, neither a gap in leases nor a lease is taken at face value.
SETTLE_S = 0.15


class Plan(Struct):
    gain: list[tuple[Supply, Option, int, str]] = field(default_factory=list)  # With how many.
    remove: list[tuple[Member, str, Purpose]] = field(default_factory=list)
    resume: dict[Member, str] = field(default_factory=dict)  # Drains to call off.
    wake_at: float = NEVER


class Holds(Struct):
    """What actors and groups mean for the nodes that they are on."""

    fixed: Collection[str]  # An actor there cannot move.
    moving: set[str]  # It drains, but cannot finish until something has another node.
    may_move: Callable[[Lease], bool]  # Whether an actor or a bundle would mind another node.


class Cohort(Struct, eq=False):
    """Nodes on their way that are alike, and so are filled all at once."""

    supply: Supply
    account: Account  # What is left on each.
    nodes: list[str]  # Those that this plan sends for have no id yet.
    overdue: bool = False  # Booting for so long that they may never come.
    counted_on: bool = False


def fits_type(supply: Supply, shape: Shape) -> bool:
    # Nodes that were started by hand may differ within a type.
    samples = [None, *(() if supply.pool else (option.member for option in supply.options))]
    return any(placement.could_fit(supply.account(member), shape) for member in samples)


def offers(supply: Supply, request: Request) -> bool:
    return not request.shape.group and any(fits_type(supply, s) for s in set(request.shapes))


def copy_of(account: Account, name: str = "") -> Account:
    free = dict(account.free)
    return structs.replace(account, node=name or account.node, free=free, known_state=None)


class Outlook:
    def __init__(
        self,
        supplies: list[Supply],
        lines: list[Collection[Request]],
        fleet: Fleet,
        scheduler: Scheduler,
        holds: Holds,
        now: float,
    ) -> None:
        self.supplies = supplies
        self.lines = lines  # Of requests that wait, and are alike.
        self.fleet = fleet
        self.scheduler = scheduler
        self.holds = holds
        self.now = now
        self.plan = Plan()
        self.rooms: dict[Account, Amounts] = {}  # What is left on nodes that are up and counted on.
        self.cohorts: list[Cohort] = []
        for supply in supplies:
            self.reached(supply.pool.retry_at if supply.pool else 0.0)
            booting: dict[bool, list[str]] = {}
            for member in supply.coming:
                if member.state is NodeState.BOOTING:
                    late = self.reached(member.since + supply.patience_s)
                    booting.setdefault(late, []).append(member.id)
                elif not self.reached((member.deadline_at or member.since) + RETURN_AFTER_S):
                    # Past that, its old work may last any time.
                    account = supply.account(member, on_loan=member.lender is not None)
                    self.cohorts.append(Cohort(supply, account, [member.id]))
            self.cohorts += (
                Cohort(supply, supply.account(None), ids, n) for n, ids in booting.items()
            )

    def reached(self, moment: float) -> bool:
        if moment > self.now:
            self.plan.wake_at = min(self.plan.wake_at, moment)
        return moment <= self.now

    def counted_on(self) -> set[str]:
        coming = (node for cohort in self.cohorts if cohort.counted_on for node in cohort.nodes)
        return {*coming, *(account.node for account in self.rooms)}

    def imagine(self, supply: Supply, option: Option) -> Account:
        return supply.account(option.member, on_loan=option.source is Source.LOAN)

    def take(self, supply: Supply, option: Option, count: int, reason: str) -> Cohort:
        option.count -= count
        supply.room -= count * (option.source is not Source.LENT)
        self.plan.gain.append((supply, option, count, reason))
        self.cohorts.append(Cohort(supply, self.imagine(supply, option), [""] * count))
        return self.cohorts[-1]

    def split(self, cohort: Cohort, count: int, account: Account) -> None:
        """Some of its nodes are counted on, and have that much left."""
        if count == len(cohort.nodes):
            cohort.account, cohort.counted_on = account, True
        elif count:
            nodes, cohort.nodes = cohort.nodes[:count], cohort.nodes[count:]
            part = Cohort(cohort.supply, account, nodes, cohort.overdue, counted_on=True)
            self.cohorts.insert(self.cohorts.index(cohort), part)

    def fill(self, cohorts: Iterable[Cohort], shape: Shape, count: int) -> int:
        """Count on them for as many leases as they hold. Says how many are left over."""
        for cohort in cohorts:
            while count and (found := filled(cohort.account, shape, count)):
                each, account = found
                nodes = min(len(cohort.nodes), count // each)
                self.split(cohort, nodes, account)
                count -= nodes * each
            if not count:
                break
        return count


def filled(account: Account, shape: Shape, most: int) -> tuple[int, Account] | None:
    """How many leases it holds, and what it would then be like."""
    if placement.refusal(account, shape):
        return None
    account, count = copy_of(account), 0
    while count < most and not placement.refusal(account, shape):
        placement.take(account.free, shape)
        count += 1
    return count, account
