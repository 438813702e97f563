"""Finding work that fits a node in principle, but that waiting alone will never get onto one."""

from collections.abc import Callable

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler


def blocked_by_ancestors(scheduler: Scheduler, request: Request) -> bool:
    """They wait for it, and they lend only CPU: to a group, not even that."""
    if request.gang is None:
        ancestors, lent = set(request.lineage), resources.CPU
    else:  # They may be about to end without waiting, which a loan rules out.
        loans = (loan for account in scheduler.ledger.lending for loan in account.loans)
        ancestors, lent = {loan.lease for loan in loans}.intersection(request.lineage), ""
    return bool(ancestors) and not fits_beside(
        scheduler, request, lambda n: n.id in ancestors, lent
    )


def blockers(scheduler: Scheduler, request: Request) -> list[Lease]:
    """The actors, bundles and waiting tasks that leave no room for it, if they do."""
    places = scheduler.search.places(request.shape)
    waiting = {loan.lease for account in places for loan in account.loans}
    staying = {
        lease.id: lease
        for account in places
        for lease in account.leases.values()
        if lease.shape.kind != "task" or lease.id in waiting
    }
    if fits_beside(scheduler, request, lambda lease: lease.id in staying):
        return []
    asked = {name for shape in request.shapes for name, _ in shape.needs} - {resources.PROCESSES}
    culprits = [lease for lease in staying.values() if any(map(lease.shape.amount, asked))]
    return culprits or list(staying.values())


def fits_beside(
    scheduler: Scheduler, request: Request, stays: Callable[[Lease], bool], lent: str | None = None
) -> bool:
    """Whether it would fit if all leases but those that stay had ended."""
    places = scheduler.search.places(request.shape)
    if not all((account.host or account).reachable for account in places):
        return True  # Too soon to say.

    def room(account: Account) -> Amounts:
        left = dict(account.total)
        for lease in filter(stays, account.leases.values()):
            resources.add(left, tuple(need for need in lease.needs if need[0] != lent), -1)
        return left

    if request.gang is not None:
        return gangs.plan(list(places), request.gang, {a: room(a) for a in places}) is not None
    large = (account for account in places if placement.could_fit(account, request.shape))
    refusals = (placement.refusal(account, request.shape, room(account)) for account in large)
    return next(refusals, None) is None or None in refusals
