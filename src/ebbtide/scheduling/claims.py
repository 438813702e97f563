"""Which leases to recall for work that does not fit, and which room to keep for it meanwhile.

A recall ends a lease between calls, so it costs no work. Claims are worked out afresh in every
pass: nothing is stored, so nothing can be left reserved for work that has gone.
"""

import math
from collections.abc import Mapping, Sequence

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape, root_of
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.ledger import Account, Lease, Ledger, RequestKey
from ebbtide.scheduling.request import TURN_S, Request

# Each claim looks at every lease. Those past the limit are made once the first have been met.
MAX_CLAIMS_PER_PASS = 64
_EPSILON = 1e-9


class Claims:
    def __init__(self, ledger: Ledger, requests: Mapping[RequestKey, Request], now: float) -> None:
        self._ledger = ledger
        self._requests = requests
        self._now = now
        self._budget = MAX_CLAIMS_PER_PASS
        self._after: dict[Account, Amounts] = {}  # What will be free once every claim is met.
        self._held_change: dict[RequestKey, int] = {}
        self._used_change: dict[str, Amounts] = {}
        self.rooms: dict[Account, Amounts] = {}  # What others may take now, where there is a claim.
        self.recalls: dict[str, set[int]] = {}
        self.claimants: dict[RequestKey, str] = {}

    def starving(self, request: Request) -> bool:
        """An actor or a group has nothing to get on with meanwhile, so its turn is at once."""
        patience = TURN_S if request.shape.kind == "task" else 0.0
        return (
            request.key not in self._ledger.held and self._now >= request.unserved_since + patience
        )

    def granted(self, lease: Lease, account: Account) -> None:
        for rooms in (self._after, self.rooms):
            if account in rooms:
                resources.add(rooms[account], lease.needs, -1)

    def stake(self, request: Request, accounts: Sequence[Account]) -> None:
        """Claim room for as many of the request's missing leases as it has a right to."""
        if self._budget <= 0 or self._ledger.held.keys() <= {request.key}:
            return
        if request.gang is not None:
            return self._stake_gang(request, request.gang, accounts)
        shape = request.shape
        accounts = [account for account in accounts if placement.could_fit(account, shape)]
        while self._held(request) < request.wanted and self._budget > 0:
            if not self._claim(request, shape, accounts, by_turn=self._held(request) == 0):
                break
        if self.starving(request):
            # The first victims may be in long calls, so try one more node as the wait doubles.
            for _ in range(int(math.log2((self._now - request.unserved_since) / TURN_S + 1)) - 1):
                accounts = [account for account in accounts if account not in self.rooms]
                self._claim(request, shape, accounts, by_turn=True)

    def _stake_gang(self, request: Request, gang: gangs.Gang, accounts: Sequence[Account]) -> None:
        """Nothing is claimed for a group unless all of it would then fit."""
        self._budget -= 1
        cleared = {account: dict(self._after.get(account, account.free)) for account in accounts}
        for account, room in cleared.items():
            for lease in account.leases.values():
                if self._yields(lease, request, by_turn=True):
                    resources.add(room, lease.needs)
        for shape, (account, _) in zip(
            gang.shapes, gangs.plan(accounts, gang, cleared) or (), strict=False
        ):
            self._claim(request, shape, [account], by_turn=True)

    def _claim(
        self, request: Request, shape: Shape, accounts: list[Account], by_turn: bool
    ) -> bool:
        self._budget -= 1
        by_turn = by_turn and self.starving(request)
        found = ((self._victims(request, shape, a, by_turn), a) for a in accounts)
        options = [(victims, account) for victims, account in found if victims is not None]
        if not options:
            return False
        victims, account = min(options, key=lambda option: self._cost(option[0]))
        after = self._after.setdefault(account, dict(account.free))
        for lease in victims:
            resources.add(after, lease.needs)
            self._count(lease.request, lease.shape.needs, -1)
        placement.take(after, shape)
        self._count(request.key, shape.needs, 1)
        self.rooms[account] = {name: min(n, account.free[name]) for name, n in after.items()}
        self.recalls.setdefault(account.node, set()).update(lease.id for lease in victims)
        self.claimants.setdefault(request.key, account.name)
        return True

    def _victims(
        self, request: Request, shape: Shape, account: Account, by_turn: bool
    ) -> list[Lease] | None:
        room = dict(self._after.get(account, account.free))
        tasks = [lease for lease in account.leases.values() if lease.shape.kind == "task"]
        tasks.sort(key=lambda lease: self._cost([lease]))
        victims: list[Lease] = []
        while lacking := placement.refusal(account, shape, room):
            helpful = (n for n in tasks if n.shape.amount(lacking.subject))
            lease = next((n for n in helpful if self._yields(n, request, by_turn)), None)
            if lease is None:
                break
            tasks.remove(lease)
            victims.append(lease)
            resources.add(room, lease.needs)
            self._count(lease.request, lease.shape.needs, -1)
        for lease in victims:
            self._count(lease.request, lease.shape.needs, 1)
        return None if lacking else victims

    def _yields(self, lease: Lease, claimant: Request, by_turn: bool) -> bool:
        holder = self._requests.get(lease.request)
        if holder is claimant or lease.shape.kind != "task" or lease.id in claimant.lineage:
            return False
        if lease.id in self.recalls.get(lease.node, ()):
            return False
        # A task that waits for others will not end before they do, so room kept for it is wasted.
        if any(loan.lease == lease.id for loan in self._ledger.account_of(lease).loans):
            return False
        if holder is None or self._held(holder) > holder.wanted:
            return True
        if holder.shape.priority != claimant.shape.priority:
            return holder.shape.priority < claimant.shape.priority
        if self._now < holder.protected_until and self._held(holder) == 1:
            return False
        if by_turn:
            return True
        same_root = holder.root == claimant.root
        if same_root and holder.shape.depth > claimant.shape.depth:
            return False
        # Only a swap that leaves the holder no poorer than the claimant, so none is swapped back.
        return self._share(holder, -1, same_root) + _EPSILON >= self._share(claimant, 1, same_root)

    def _share(self, request: Request, change: int, alone: bool) -> float:
        amounts: Amounts = {}
        if alone:
            change += self._held(request)
        else:
            amounts.update(self._ledger.used.get(request.root, {}))
            resources.add(amounts, tuple(self._used_change.get(request.root, {}).items()))
        resources.add(amounts, request.shape.needs, change)
        return self._ledger.share(amounts)

    def _cost(self, victims: list[Lease]) -> tuple[float, int]:
        """How long the victims are likely to take to end, and then how many they are."""
        longest = 0.0
        for lease in victims:
            holder = self._requests.get(lease.request)
            if holder is not None and self._held(holder) <= holder.wanted:
                longest = max(longest, math.inf if holder.duration_s is None else holder.duration_s)
        return longest, len(victims)

    def _held(self, request: Request) -> int:
        return self._ledger.held[request.key] + self._held_change.get(request.key, 0)

    def _count(self, key: RequestKey, needs: resources.Needs, change: int) -> None:
        self._held_change[key] = self._held_change.get(key, 0) + change
        resources.add(self._used_change.setdefault(root_of(key[0]), {}), needs, change)
