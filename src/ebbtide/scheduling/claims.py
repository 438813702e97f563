"""Which leases to recall for work that does not fit, and which room to keep for it meanwhile.

A recall ends a lease between calls, so it costs no work. Claims are worked out afresh in every
pass: nothing is stored, so nothing can be left reserved for work that has gone.
"""

import math
from collections import Counter
from collections.abc import Mapping

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.scheduling import placement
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
        self._after: dict[str, Amounts] = {}  # What will be free once every claim is met.
        self._held_change: Counter[RequestKey] = Counter()
        self._used_change: dict[str, Amounts] = {}
        self.rooms: dict[str, Amounts] = {}  # What others may take now, on nodes with a claim.
        self.recalls: dict[str, set[int]] = {}
        self.claimants: dict[RequestKey, str] = {}

    def starving(self, request: Request) -> bool:
        return not self._ledger.held[request.key] and self._now >= request.unserved_since + TURN_S

    def granted(self, lease: Lease) -> None:
        for rooms in (self._after, self.rooms):
            if lease.node in rooms:
                resources.add(rooms[lease.node], lease.shape.needs, -1)

    def stake(self, request: Request) -> None:
        """Claim room for as many of the request's missing leases as it has a right to."""
        if self._ledger.held.keys() <= {request.key}:
            return
        nodes = [a for a in self._ledger.accounts.values() if placement.could_fit(a, request.shape)]
        while self._held(request) < request.wanted:
            if not self._claim(request, nodes, by_turn=self._held(request) == 0):
                break
        if self.starving(request):
            # The first victims may be in long calls, so try one more node as the wait doubles.
            for _ in range(int(math.log2((self._now - request.unserved_since) / TURN_S + 1)) - 1):
                nodes = [account for account in nodes if account.id not in self.recalls]
                self._claim(request, nodes, by_turn=True)

    def _claim(self, request: Request, nodes: list[Account], by_turn: bool) -> bool:
        if self._budget <= 0:
            return False
        self._budget -= 1
        by_turn = by_turn and self.starving(request)
        options = [(v, a) for a in nodes if (v := self._victims(request, a, by_turn)) is not None]
        if not options:
            return False
        victims, account = min(options, key=lambda option: self._cost(option[0]))
        after = self._after.setdefault(account.id, dict(account.free))
        for lease in victims:
            resources.add(after, lease.shape.needs)
            self._count(lease.request, lease.shape.needs, -1)
        resources.add(after, request.shape.needs, -1)
        self._count(request.key, request.shape.needs, 1)
        self.rooms[account.id] = {name: min(n, account.free[name]) for name, n in after.items()}
        self.recalls.setdefault(account.id, set()).update(lease.id for lease in victims)
        self.claimants.setdefault(request.key, account.id)
        return True

    def _victims(self, request: Request, account: Account, by_turn: bool) -> list[Lease] | None:
        room = dict(self._after.get(account.id, account.free))
        recalled = self.recalls.get(account.id, ())
        victims: list[Lease] = []
        for lease in sorted(account.leases.values(), key=lambda lease: self._cost([lease])):
            lacking = {name for name, amount in request.shape.needs if room[name] < amount}
            if not lacking:
                break
            helps = any(name in lacking for name, _ in lease.shape.needs)
            if helps and lease.id not in recalled and self._yields(lease, request, by_turn):
                victims.append(lease)
                resources.add(room, lease.shape.needs)
                self._count(lease.request, lease.shape.needs, -1)
        for lease in victims:
            self._count(lease.request, lease.shape.needs, 1)
        return victims if placement.refusal(account, request.shape, room) is None else None

    def _yields(self, lease: Lease, claimant: Request, by_turn: bool) -> bool:
        holder = self._requests.get(lease.request)
        if holder is claimant:
            return False
        if holder is None or self._held(holder) > holder.wanted:
            return True
        if holder.shape.priority != claimant.shape.priority:
            return holder.shape.priority < claimant.shape.priority
        if self._now < holder.protected_until and self._held(holder) == 1:
            return False
        if by_turn:
            return True
        # Only a swap that leaves the holder no poorer than the claimant, so none is swapped back.
        same_owner = holder.owner == claimant.owner
        return self._share(holder, -1, same_owner) + _EPSILON >= self._share(
            claimant, 1, same_owner
        )

    def _share(self, request: Request, change: int, alone: bool) -> float:
        amounts: Amounts = {}
        if alone:
            change += self._held(request)
        else:
            amounts.update(self._ledger.used.get(request.owner, {}))
            resources.add(amounts, tuple(self._used_change.get(request.owner, {}).items()))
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
        return self._ledger.held[request.key] + self._held_change[request.key]

    def _count(self, key: RequestKey, needs: resources.Needs, change: int) -> None:
        self._held_change[key] += change
        resources.add(self._used_change.setdefault(key[0], {}), needs, change)
