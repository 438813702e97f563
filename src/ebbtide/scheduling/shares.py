"""Weighted dominant-resource fairness among the users of each virtual cluster.

Leases are whole, so no instant need be fair: three users cannot share two CPUs as 1:2:4. Each user
that waits therefore runs up a debt for what it holds beyond its part, to be fair over time.
"""

from collections.abc import Iterable

from ebbtide.scheduling.ledger import Ledger, User
from ebbtide.scheduling.request import Request

# Holding one lease too many for this long counts as much as holding it now.
MEMORY_S = 0.5
# No debt outweighs this many leases, so that the past never counts for more than rounding.
MAX_DEBT_LEASES = 3


class Shares:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rates: dict[User, tuple[float, float]] = {}  # How fast each debt grows, and its cap.
        self._at = 0.0

    @property
    def contested(self) -> bool:
        return bool(self._rates)

    def accrue(self, now: float) -> None:
        for user, (rate, cap) in self._rates.items():
            user.debt = max(-cap, min(cap, user.debt + rate * (now - self._at) / MEMORY_S))
        self._at = now

    def review(self, waiting: Iterable[Request]) -> None:
        """Work out who is ahead of whom, from now until the next pass."""
        ledger, before = self._ledger, self._rates
        rivals: dict[str, dict[User, float]] = {}
        for request in waiting if len(ledger.users) > 1 else ():
            if user := ledger.user_of.get(request.root):
                lease = ledger.share(dict(request.shape.needs), user.cluster)
                leases = rivals.setdefault(user.cluster, {})
                leases[user] = min(lease, leases.get(user, 1.0))
        self._rates = {}
        for cluster, leases in rivals.items():
            held = {user: ledger.share(user.used, cluster) for user in leases}
            part = sum(held.values()) / sum(user.weight for user in held)
            cap = MAX_DEBT_LEASES * max(leases.values())
            if len(held) > 1:
                self._rates |= {u: (share - part * u.weight, cap) for u, share in held.items()}
        for user in before.keys() - self._rates.keys():
            user.debt = 0.0
