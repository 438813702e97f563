"""Finding work that fits a node in principle, but that waiting alone will never get onto one."""

from collections.abc import Callable

from ebbtide.model import resources
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Lease
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler


def blocked_by_ancestors(scheduler: Scheduler, request: Request) -> bool:
    """They wait for it, and they lend only CPU: to a group, not even that."""
    if request.gang is None:
        ancestors, lent = set(request.lineage), resources.CPU
    else:  # They may be about to end without waiting, which a loan rules out.
        loans = (loan for account in scheduler.ledger.accounts.values() for loan in account.loans)
        ancestors, lent = {loan.lease for loan in loans}.intersection(request.lineage), ""
    return bool(ancestors) and not fits_beside(
        scheduler, request, lambda n: n.id in ancestors, lent
    )


def blockers(scheduler: Scheduler, request: Request) -> list[Lease]:
    """The actors, bundles and waiting tasks that leave no room for it, if they do."""
    places = scheduler.places_for(request.shape)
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
    places = scheduler.places_for(request.shape)
    if not all((account.host or account).reachable for account in places):
        return True  # Too soon to say.
    rooms = {account: dict(account.total) for account in places}
    for account, room in rooms.items():
        for lease in account.leases.values():
            if stays(lease):
                kept = [need for need in lease.needs if need[0] != lent]
                resources.add(room, tuple(kept), -1)
    if request.gang is not None:
        return gangs.plan(places, request.gang, rooms) is not None
    candidates = [account for account in places if placement.could_fit(account, request.shape)]
    return not candidates or any(
        not placement.refusal(a, request.shape, rooms[a]) for a in candidates
    )
