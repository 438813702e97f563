"""Growing for a group, which needs all its nodes or none."""

import itertools
from collections.abc import Iterable

from ebbtide.scaling.choice import best_first
from ebbtide.scaling.outlook import Cohort, Outlook, copy_of
from ebbtide.scaling.supply import Option, Source, Supply
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.search import SAMPLE


def grow_for_gang(outlook: Outlook, request: Request, able: list[Supply]) -> bool:
    """Send for what the group lacks beyond the room that there is, but never a part of that."""
    assert request.gang is not None
    gang, names = request.gang, (f"imagined {n}" for n in itertools.count())
    present, size = outlook.scheduler.search.around(gang), len(gang.shapes)
    slow = {cohort.supply for cohort in outlook.cohorts if cohort.overdue}

    def singles(cohorts: Iterable[Cohort]) -> dict[Account, Cohort]:
        useful = (
            c for c in cohorts if any(not placement.refusal(c.account, s) for s in set(gang.shapes))
        )
        each = ((c, n) for c in itertools.islice(useful, SAMPLE + size) for n in c.nodes[:size])
        return {copy_of(cohort.account, node or next(names)): cohort for cohort, node in each}

    coming = singles(cohort for cohort in outlook.cohorts if not cohort.overdue)
    imagined: dict[Account, tuple[Supply, Option]] = {}
    # Each type joins the search only if those before it are not enough.
    for supply in sorted(best_first(outlook, able, request.shape, 1), key=slow.__contains__):
        coming |= singles(c for c in outlook.cohorts if c.overdue and c.supply is supply)
        each = (option for option in supply.options for _ in range(min(size, option.count)))
        lent = sum(option.count for option in supply.options if option.source is Source.LENT)
        for option in itertools.islice(each, int(min(size, supply.room + lent))):
            imagined[copy_of(outlook.imagine(supply, option), next(names))] = supply, option
        if chosen := gangs.plan([*present, *coming, *imagined], gang, outlook.rooms, imagined):
            break
    else:
        return False
    for shape, (account, _) in zip(gang.shapes, chosen, strict=True):
        if account in present:
            placement.take(outlook.rooms.setdefault(account, dict(account.free)), shape)
        else:
            placement.take(account.free, shape)
    for account in dict.fromkeys(account for account, _ in chosen):
        if account in imagined and (found := imagined[account])[0].allowance(found[1]):
            coming[account] = outlook.take(*found, 1, f"a group is waiting for {request}")
        if account in coming:
            outlook.split(coming[account], 1, account)
    return True
