"""Which nodes to gain: for a minimum, for waiting work, as replacements, and as spares."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable

from ebbtide.model.shape import Shape
from ebbtide.model.virtual import DEFAULT
from ebbtide.scaling.choice import at_most, best_first
from ebbtide.scaling.fleet import Member, Purpose
from ebbtide.scaling.gang_growth import grow_for_gang
from ebbtide.scaling.outlook import SETTLE_S, Cohort, Outlook, filled, fits_type, offers
from ebbtide.scaling.supply import Option, Source, Supply
from ebbtide.scheduling import placement
from ebbtide.scheduling.request import Request

# No service gives a longer notice, so calls that are still running by then need no other node.
LONGEST_NOTICE_S = 300.0
MAX_GANGS_PER_PLAN = 256  # Each is a search. Later ones wait until these have been placed.


def grow(outlook: Outlook) -> None:
    draining = [member for supply in outlook.supplies for member in supply.draining]
    resumable = [member for member in draining if member.purpose is Purpose.CONSOLIDATE]
    for supply in outlook.supplies:
        _keep_minimum(outlook, supply, resumable)
    options = any(s.allowance(option) for s in outlook.supplies for option in s.options)
    if resumable or outlook.cohorts or options:
        _serve_waiting(outlook, resumable)
    for member in draining:
        if member.purpose is Purpose.DOOMED and outlook.now < member.since + LONGEST_NOTICE_S:
            _replace(outlook, member)
    for supply in outlook.supplies:
        if supply.type.spare_nodes and supply.cluster.name == DEFAULT:
            _keep_spares(outlook, supply)


def _gain(
    outlook: Outlook, supply: Supply, count: int, suits: Callable[[Option], bool], reason: str
) -> list[Cohort]:
    gained = []
    for option in supply.options:
        if (taken := min(count, supply.allowance(option))) > 0 and suits(option):
            gained.append(outlook.take(supply, option, taken, reason))
            count -= taken
    return gained


def _keep_minimum(outlook: Outlook, supply: Supply, resumable: list[Member]) -> None:
    short = supply.minimum - len(supply.ready) - len(supply.coming) + supply.borrowed
    if short <= 0:
        return
    cluster = supply.cluster
    reason = f"the minimum is {supply.minimum}"
    if cluster.name != DEFAULT:
        reason = f"{cluster.name} is guaranteed {cluster.guarantee(supply.type.name)}"
    for member in [n for n in resumable if n.type == supply.type.name][:short]:
        outlook.plan.resume[member], short = reason, short - 1

    def adds_one(option: Option) -> bool:
        lent_by_it = option.member and option.member.lender == cluster.name
        return option.source is not Source.LOAN and not lent_by_it

    _gain(outlook, supply, short, adds_one, reason)


def _serve_waiting(outlook: Outlook, resumable: list[Member]) -> None:
    wanted: Counter[Shape] = Counter()
    able: dict[object, list[Supply]] = {}
    groups: list[Request] = []
    for line in outlook.lines:
        request = next(iter(line))
        if (wish := request.gang or request.shape) not in able:
            resumes = _resume_for(outlook, request, resumable)
            able[wish] = [s for s in outlook.supplies if not resumes and offers(s, request)]
        if able[wish] and request.gang is not None:
            groups += itertools.islice(line, MAX_GANGS_PER_PLAN)
        elif able[wish] and outlook.reached(request.released_at + SETTLE_S):
            boot_s = min(supply.boot_s for supply in able[wish])
            wanted[request.shape] += len(line) * _useful_leases(outlook, request, boot_s)
    groups.sort(key=lambda request: -request.shape.priority)
    queue, beyond_help, searches = deque(groups), set[object](), itertools.count()

    def serve_groups(least_priority: float) -> None:
        while queue and queue[0].shape.priority >= least_priority:
            request = queue.popleft()
            if request.gang not in beyond_help and next(searches) < MAX_GANGS_PER_PLAN:
                helped = grow_for_gang(outlook, request, able[request.gang])
                beyond_help.update(() if helped else [request.gang])

    # By priority, and then the largest first, which packs best.
    for shape in sorted(
        wanted, key=lambda shape: (-shape.priority, _smallness(shape, able[shape]))
    ):
        serve_groups(shape.priority)
        _supply(outlook, shape, wanted[shape], able[shape], f"work is waiting for {shape}")
    serve_groups(-math.inf)


def _smallness(shape: Shape, able: list[Supply]) -> tuple[int, int]:
    return len(able), at_most(able[0], shape)


def _resume_for(outlook: Outlook, request: Request, resumable: list[Member]) -> bool:
    """A node that was only being emptied to save money is quicker to have than a new one."""
    for member in () if request.shape.group else resumable:
        account = outlook.scheduler.ledger.accounts[member.id]
        if any(placement.could_fit(account, shape) for shape in request.shapes):
            outlook.plan.resume[member] = f"work is waiting for {request}"
            return True
    return False


def _replace(outlook: Outlook, member: Member) -> None:
    """Its actors and groups ask for room themselves. Its calls would only once cut off."""
    leases = outlook.scheduler.ledger.accounts[member.id].leases.values()
    for shape, count in Counter(n.shape for n in leases if n.shape.kind == "task").items():
        while count and (best := outlook.scheduler.search.best(shape, "", outlook.rooms)):
            placement.take(outlook.rooms.setdefault(best[0], dict(best[0].free)), shape)
            count -= 1
        able = [supply for supply in outlook.supplies if fits_type(supply, shape)]
        _supply(outlook, shape, count, able, f"{member.id} is being taken away")


def _supply(outlook: Outlook, shape: Shape, count: int, able: list[Supply], reason: str) -> None:
    def send_for(chosen: Iterable[Supply], count: int) -> int:
        for supply in best_first(outlook, list(chosen), shape, count) if count else ():
            for option in supply.options:
                allowed = supply.allowance(option) if count else 0
                if allowed and (found := filled(outlook.imagine(supply, option), shape, count)):
                    cohort = outlook.take(
                        supply, option, min(allowed, -(-count // found[0])), reason
                    )
                    count = outlook.fill([cohort], shape, count)
        return count

    # A type whose launches are overdue is counted on only when no other can help.
    slow = {cohort.supply for cohort in outlook.cohorts if cohort.overdue}
    count = outlook.fill([c for c in outlook.cohorts if not c.overdue], shape, count)
    count = send_for((supply for supply in able if supply not in slow), count)
    count = outlook.fill([c for c in outlook.cohorts if c.overdue], shape, count)
    send_for((supply for supply in able if supply in slow), count)


def _useful_leases(outlook: Outlook, request: Request, boot_s: float) -> int:
    """No more than would still have calls to run by the time a new node had booted."""
    missing = outlook.scheduler.missing(request)
    if request.duration_s is None or not boot_s or outlook.reached(request.oldest_at + boot_s):
        return missing
    busy_for_a_boot = math.ceil(request.wanted * min(1.0, request.duration_s / boot_s))
    return max(0, min(missing, busy_for_a_boot - (request.wanted - missing)))


def _keep_spares(outlook: Outlook, supply: Supply) -> None:
    short = spares = supply.type.spare_nodes
    present = (outlook.scheduler.ledger.accounts[member.id] for member in supply.ready)
    unused = (a for a in present if not (a.leases or a.on_loan or a in outlook.rooms))
    for account in list(itertools.islice(unused, short)):
        outlook.rooms[account], short = dict(account.free), short - 1
    for cohort in list(outlook.cohorts):
        if cohort.supply is supply and not (cohort.counted_on or cohort.account.on_loan):
            count = min(short, len(cohort.nodes))
            outlook.split(cohort, count, cohort.account)
            short -= count
    _gain(outlook, supply, short, lambda o: o.source is not Source.LOAN, f"{spares} are kept spare")
