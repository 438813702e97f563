"""Which leases to recall for work that does not fit, and which room to keep for it meanwhile.

A recall ends a lease between calls, so it costs no work; only what is `preemptible` is ever cut
off. Claims are worked out afresh in every pass, so nothing can be left reserved for work that has
gone. Room that is kept has a *gap*: the time until its last victim ends, which short work may fill.
"""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from ebbtide.model import resources
from ebbtide.model.resources import Amounts
from ebbtide.model.shape import Shape, root_of
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account, Lease, RequestKey
from ebbtide.scheduling.ledger import Ledger, User
from ebbtide.scheduling.request import REVIEW_S, TURN_S, Request
from ebbtide.scheduling.search import SAMPLE, Search

# Claims past this many looks at a node are made once the first have been met. Requests that found
# nothing to claim last time share as many again, in turns, so that they crowd out nobody.
MAX_LOOKS_PER_PASS = 256
# A node that is reserved for further ahead than this is reserved for one request only.
LONG_GAP_S = 10.0
# A call of unknown length is expected to go on for this part of the time that it has been awaited.
OVERRUN = 0.1
_EPSILON = 1e-9


class Tenure(Struct):
    """What outlasts a pass."""

    notice_s: float  # Before a preemptible lease is cut off.
    granted_at: dict[int, float] = field(default_factory=dict)
    preempted: set[int] = field(default_factory=set)  # Those that have been given notice.
    claimants: dict[RequestKey, list[Account]] = field(default_factory=dict)
    # Those that found nothing: when they last looked, and at how many nodes.
    futile: dict[RequestKey, tuple[float, int]] = field(default_factory=dict)


class Claims:
    def __init__(
        self,
        ledger: Ledger,
        requests: Mapping[RequestKey, Request],
        search: Search,
        tenure: Tenure,
        now: float,
    ) -> None:
        self._ledger = ledger
        self._requests = requests
        self._search = search
        self._tenure = tenure
        self._likeliest: dict[str, list[Account]] = {}
        self._reserved_by: dict[Account, Request] = {}
        self._now = now
        self._budget = 0  # For the request in hand, out of these:
        self._budgets = {False: MAX_LOOKS_PER_PASS, True: MAX_LOOKS_PER_PASS}
        tenure.futile = {key: last for key, last in tenure.futile.items() if key in requests}
        passes = sum(looks for _, looks in tenure.futile.values()) // MAX_LOOKS_PER_PASS
        self._rest_s = passes and (passes + 1) * REVIEW_S
        self._after: dict[Account, Amounts] = {}  # What will be free once every claim is met.
        self._gaps: dict[Account, float] = {}
        self._taken: set[int] = set()
        self._held_change: dict[RequestKey, int] = {}
        self._used_change: dict[str | User | None, Amounts] = {}
        self.rooms: dict[Account, Amounts] = {}  # What others may take now, where there is a claim.
        self.recalls: dict[str, set[int]] = {}
        self.preempted: set[int] = set()
        self.claimants: dict[RequestKey, list[Account]] = {}

    def starving(self, request: Request) -> bool:
        return request.starving(self._ledger, self._now)

    def rooms_for(self, request: Request) -> placement.Rooms:
        """Work that will be over before the room is needed may use all that is free."""
        if not self.rooms or (length := request.length_s + REVIEW_S) > max(self._gaps.values()):
            return self.rooms
        return {a: room for a, room in self.rooms.items() if length > self._gaps[a]}

    def granted(self, lease: Lease, account: Account) -> None:
        for rooms in (self._after, self.rooms):
            if account in rooms:
                resources.add(rooms[account], lease.needs, -1)

    def stake(self, request: Request) -> bool:
        """Claim room for as many of the request's missing leases as it has a right to."""
        yielding, futile = self._ledger.yielding, self._tenure.futile
        again = request.key in futile
        self._budget = self._budgets[again]
        if self._budget <= 0 or len(yielding) <= (request.key in yielding):
            return False
        if again and self._now < futile[request.key][0] + self._rest_s:
            return False
        accounts = self._candidates(request)
        if accounts and request.gang is not None:
            self._stake_gang(request, request.gang, accounts)
        elif accounts:
            self._stake_leases(request, accounts)
        futile[request.key] = self._now, self._budgets[again] - self._budget
        self._budgets[again] = self._budget
        if found := request.key in self.claimants:
            del futile[request.key]
        return found

    def _candidates(self, request: Request) -> list[Account]:
        cluster, first = request.shape.cluster, self._tenure.claimants.get(request.key, [])
        if len(self._search.places(request.shape)) > SAMPLE:
            if cluster not in self._likeliest:
                self._likeliest[cluster] = self._search.likeliest_to_yield(cluster)
            first = [*first, *self._likeliest[cluster]]
        return [
            account
            for account in self._search.sample(request.shapes, first)
            if self._reserved_by.get(account, request) is request
            if any(placement.could_fit(account, shape) for shape in set(request.shapes))
        ]

    def _stake_leases(self, request: Request, accounts: list[Account]) -> None:
        shape, costs = request.shape, {}
        for account in accounts:
            if (
                victims := self._victims(request, shape, account, self._has_turn(request))
            ) is not None:
                costs[account] = self._cost(victims, request)
        while costs and self._held(request) < request.wanted and self._budget > 0:
            account, turn = min(costs, key=costs.__getitem__), self._has_turn(request)
            more = (
                self._claim(request, shape, account, turn) and self._held(request) < request.wanted
            )
            if more and (victims := self._victims(request, shape, account, False)) is not None:
                costs[account] = self._cost(victims, request)
            else:
                del costs[account]
        if self.starving(request) and request.key in self.claimants:
            # The first victims may be in long calls, so try one more node as the wait doubles.
            tries = int(math.log2((self._now - request.unserved_since) / TURN_S + 1)) - 1
            others = [a for a in sorted(costs, key=costs.__getitem__) if a not in self.rooms]
            for account in others[: max(0, tries)]:
                self._claim(request, shape, account, by_turn=True, extra=True)

    def _has_turn(self, request: Request) -> bool:
        return self._held(request) == 0 and self.starving(request)

    def _stake_gang(self, request: Request, gang: gangs.Gang, accounts: list[Account]) -> None:
        """Nothing is claimed for a group unless all of it would then fit."""
        accounts = list(dict.fromkeys([*accounts, *self._search.around(gang)]))
        self._budget -= len(accounts)
        cleared = {account: dict(self._after.get(account, account.free)) for account in accounts}
        for account, room in cleared.items():
            for lease in account.leases.values():
                if self._yields(lease, request, by_turn=True):
                    resources.add(room, lease.needs)
        for shape, (account, _) in zip(
            gang.shapes, gangs.plan(accounts, gang, cleared) or (), strict=False
        ):
            self._claim(request, shape, account, by_turn=True)

    def _claim(
        self, request: Request, shape: Shape, account: Account, by_turn: bool, extra: bool = False
    ) -> bool:
        """An `extra` claim is one of several for the same lease, so it kills nothing."""
        if (victims := self._victims(request, shape, account, by_turn)) is None:
            return False
        gap = max((self._remaining_s(lease, request) for lease in victims), default=0.0)
        if gap > LONG_GAP_S:  # What ends by then anyway will leave room for others too.
            self._reserved_by[account] = request
            others = (n for n in account.leases.values() if n not in victims)
            early = (n for n in others if 0 < self._remaining_s(n, request) < gap)
            victims += [lease for lease in early if self._yields(lease, request, by_turn)]
        after = self._after.setdefault(account, dict(account.free))
        for lease in victims:
            resources.add(after, lease.needs)
            self._count(lease.request, lease.shape.needs, -1)
        placement.take(after, shape)
        self._count(request.key, shape.needs, 1)
        self.rooms[account] = {name: min(n, account.free[name]) for name, n in after.items()}
        gap = self._gaps[account] = min(gap, self._gaps.get(account, math.inf))
        self._taken.update(lease.id for lease in victims)
        recalls = self.recalls.setdefault(account.node, set())
        for lease in victims:
            if self._length_s(lease) + REVIEW_S > gap:
                recalls.add(lease.id)
                if _preempts(request, lease) and not extra:
                    self.preempted.add(lease.id)
        self.claimants.setdefault(request.key, []).append(account)
        return True

    def _victims(
        self, request: Request, shape: Shape, account: Account, by_turn: bool
    ) -> list[Lease] | None:
        self._budget -= 1
        room = dict(self._after.get(account, account.free))
        leases = [
            n for n in account.leases.values() if n.shape.kind == "task" or n.shape.preemptible
        ]
        leases = [lease for lease in leases if self._yields(lease, request, by_turn)]
        leases.sort(key=lambda lease: (self._cost([lease], request), -_cover(lease.shape, shape)))
        victims: list[Lease] = []
        while lacking := placement.refusal(account, shape, room):
            helpful = (n for n in leases if n.shape.amount(lacking.subject))
            lease = next((n for n in helpful if self._yields(n, request, by_turn)), None)
            if lease is None:
                break
            leases.remove(lease)
            victims.append(lease)
            resources.add(room, lease.needs)
            self._count(lease.request, lease.shape.needs, -1)
        for lease in victims:
            self._count(lease.request, lease.shape.needs, 1)
        if lacking:
            return None
        for lease in victims[-2::-1]:  # A later one may have made an earlier one needless.
            resources.add(room, lease.needs, -1)
            if placement.refusal(account, shape, room):
                resources.add(room, lease.needs)
            else:
                victims.remove(lease)
        return victims

    def _yields(self, lease: Lease, claimant: Request, by_turn: bool) -> bool:
        holder = self._requests.get(lease.request)
        if holder is claimant or lease.id in claimant.lineage or lease.id in self._taken:
            return False
        if lease.shape.kind != "task":
            return _preempts(claimant, lease)
        # A task that waits for others will not end before they do, so room kept for it is wasted.
        if any(loan.lease == lease.id for loan in self._ledger.account_of(lease).loans):
            return _preempts(claimant, lease)
        if holder is None or self._held(holder) > holder.wanted:
            return True
        if holder.shape.priority != claimant.shape.priority:
            return holder.shape.priority < claimant.shape.priority
        if self._now < holder.protected_until and self._held(holder) == 1:
            return False
        theirs, ours = (self._ledger.user_of.get(party.root) for party in (holder, claimant))
        if by_turn and (not theirs or not ours or ours.debt <= max(0.0, theirs.debt)):
            return True
        if holder.root == claimant.root and holder.shape.depth > claimant.shape.depth:
            return False
        # Only a swap that leaves the holder no poorer than the claimant, so none is swapped back.
        return self._share(holder, -1, claimant) + _EPSILON >= self._share(claimant, 1, holder)

    def _share(self, request: Request, change: int, rival: Request) -> float:
        """Of its user, its root client or itself: the first that sets it apart from the rival."""
        ledger, amounts, weight, debt = self._ledger, {}, 1.0, 0.0
        user, other = ledger.user_of.get(request.root), ledger.user_of.get(rival.root)
        party: str | User | None = None
        if user and other and user is not other:
            party, amounts, weight, debt = user, dict(user.used), user.weight, user.debt
        elif request.root != rival.root:
            party, amounts = request.root, dict(ledger.used.get(request.root, {}))
        else:
            change += self._held(request)
        if party is not None:
            resources.add(amounts, tuple(self._used_change.get(party, {}).items()))
        resources.add(amounts, request.shape.needs, change)
        return (ledger.share(amounts, request.shape.cluster) + debt) / weight

    def _cost(self, victims: list[Lease], claimant: Request) -> tuple[float, int, int]:
        """How long the victims are likely to take to end, how many may be killed, and all."""
        longest, kills = 0.0, 0
        for lease in victims:
            holder, seconds = self._requests.get(lease.request), math.inf
            if lease.shape.kind == "task" and not (holder and self._held(holder) <= holder.wanted):
                continue
            if holder is not None and holder.duration_s is not None:
                seconds = holder.duration_s
            elif (declared := self._declared_s(lease)) > 0:
                seconds = declared
            if _preempts(claimant, lease) and seconds > self._tenure.notice_s:
                seconds = self._tenure.notice_s
                kills += lease.id not in self._tenure.preempted
            longest = max(longest, seconds)
        return longest, kills, len(victims)

    def _length_s(self, lease: Lease) -> float:
        holder = self._requests.get(lease.request)
        return math.inf if holder is None else holder.length_s

    def _remaining_s(self, lease: Lease, claimant: Request) -> float:
        """How long the call that is running under it can be expected to go on."""
        holder = self._requests.get(lease.request)
        if holder is None or _preempts(claimant, lease):
            return 0.0
        guess = OVERRUN * (self._now - claimant.unserved_since) * self.starving(claimant)
        return self._declared_s(lease) or guess * (holder.length_s > guess)

    def _declared_s(self, lease: Lease) -> float:
        """The same by its timeout or its measured duration, or zero if those do not say."""
        holder = self._requests.get(lease.request)
        usual = min((holder and holder.duration_s) or math.inf, lease.shape.timeout or math.inf)
        left = self._tenure.granted_at.get(lease.id, -math.inf) + usual - self._now
        return left if 0 < left < math.inf else 0.0

    def _held(self, request: Request) -> int:
        return self._ledger.held[request.key] + self._held_change.get(request.key, 0)

    def _count(self, key: RequestKey, needs: resources.Needs, change: int) -> None:
        self._held_change[key] = self._held_change.get(key, 0) + change
        for party in (root := root_of(key[0]), self._ledger.user_of.get(root)):
            resources.add(self._used_change.setdefault(party, {}), needs, change)


def _preempts(claimant: Request, lease: Lease) -> bool:
    return lease.shape.preemptible and lease.shape.priority < claimant.shape.priority


def _cover(victim: Shape, shape: Shape) -> float:
    return sum(min(1.0, victim.amount(name) / amount) for name, amount in shape.needs)
