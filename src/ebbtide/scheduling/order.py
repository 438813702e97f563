"""Who goes first in a pass."""

import heapq

from ebbtide.scheduling.account import RequestKey
from ebbtide.scheduling.ledger import Ledger
from ebbtide.scheduling.request import Request

# Of work that has nothing yet and declares a timeout, the least goes first: its timeout times its
# share of the cluster. More work counts as a later arrival, but within a limit, so none starves.
MAX_DEFERRAL_S = 60 * 3600.0
HALF_DEFERRED_S = 600.0  # The work that earns half of that, in seconds of the whole cluster.

Rank = tuple[int, bool, float, float, int, float, float, int, RequestKey]


class Order:
    def __init__(self, ledger: Ledger, fronts: list[Request], now: float) -> None:
        self._ledger = ledger
        self._fronts = fronts
        self._now = now
        self._rivals = len({request.root for request in fronts}) > 1
        self._lease_shares: dict[RequestKey, float] = {}
        # They trade places among themselves, so work that declares nothing keeps its own.
        self._places: dict[RequestKey, tuple[float, int]] = {}
        declared: dict[int, list[Request]] = {}
        for request in fronts:
            if request.shape.timeout and request.starving(ledger, now):
                declared.setdefault(request.shape.priority, []).append(request)
        for equals in declared.values():
            places = sorted((request.unserved_since, request.serial) for request in equals)
            equals.sort(key=self._deferred)
            self._places.update(zip((request.key for request in equals), places, strict=True))

    def ranks(self) -> list[Rank]:
        heap = [self.rank(request) for request in self._fronts]
        heapq.heapify(heap)
        return heap

    def rank(self, request: Request) -> Rank:
        ledger, shape, key = self._ledger, request.shape, request.key
        user = ledger.user_of.get(request.root)
        # Shares only settle rivalries, and a turn is not for a user who has had more than enough.
        if len(self._fronts) == 1 or (
            request.starving(ledger, self._now) and not (user and user.debt > 0)
        ):
            place = self._places.get(key) or (request.unserved_since, request.serial)
            return -shape.priority, False, 0, 0, 0, 0, *place, key
        user_share = root_share = 0.0
        if self._rivals:
            root_share = ledger.share(ledger.used.get(request.root, {}), shape.cluster)
            if user is not None and len(ledger.users) > 1:
                user_share = (ledger.share(user.used, shape.cluster) + user.debt) / user.weight
        own = self._lease_share(request) * ledger.held.get(key, 0)
        # Children go before parents that have not started.
        place_in_root = -shape.depth, own, request.unserved_since, request.serial
        return -shape.priority, True, user_share, root_share, *place_in_root, key

    def _lease_share(self, request: Request) -> float:
        if (share := self._lease_shares.get(request.key)) is None:
            share = self._ledger.share(dict(request.shape.needs), request.shape.cluster)
            self._lease_shares[request.key] = share
        return share

    def _deferred(self, request: Request) -> tuple[float, int]:
        work_s = request.shape.timeout * self._lease_share(request)
        delay_s = MAX_DEFERRAL_S * work_s / (work_s + HALF_DEFERRED_S)
        return request.unserved_since + delay_s, request.serial
