"""The queues, and the pass that turns requests into leases.

A request that lacks leases is in exactly one queue: *ready* until a pass has looked at it, then
*waiting* for room, or *infeasible* if no node or type of node could ever fit it. Passes never
look at infeasible requests; only a change in what is on offer does.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ebbtide.model import resources
from ebbtide.model.machine import NEVER
from ebbtide.model.messages import Loan, Want
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.claims import Claims, Tenure
from ebbtide.scheduling.ledger import Account, Lease, Ledger, RequestKey
from ebbtide.scheduling.offers import Offers
from ebbtide.scheduling.request import REVIEW_S, TURN_S, Request
from ebbtide.scheduling.shares import Shares

Queue = dict[RequestKey, Request]
Grant = tuple[Request, list[Lease]]
_Rank = tuple[int, bool, float, float, int, float, float, int, RequestKey]


class Scheduler:
    def __init__(self, lease_ids: Iterator[int] | None = None, notice_s: float = 0.0) -> None:
        self.ledger = Ledger()
        self.offers = Offers(self.ledger)
        self.tenure = Tenure(notice_s)
        self.requests: Queue = {}
        self.ready: Queue = {}
        self.waiting: Queue = {}
        self.infeasible: Queue = {}
        self.recalls: dict[str, set[int]] = {}
        self.wake_at = NEVER
        self.verdicts_changed: set[str] = set()  # Owners whose infeasible shapes have changed.
        self.vacated: list[Lease] = []  # Resident leases that have ended, for their owners to see.
        self._shares = Shares(self.ledger)
        self._claimants: dict[RequestKey, str] = {}
        self._by_owner: dict[str, set[RequestKey]] = {}
        self._by_group: dict[str, Queue] = {}
        # Waiting requests that are alike stand in one line, and a pass looks only at its front.
        self._lines: dict[object, OrderedDict[RequestKey, Request]] = {}
        self._bundles: dict[str, list[Account]] = {}  # Where each group's work can go now.
        self._emptying: dict[Account, None] = {}
        self._overdrawn: dict[Account, None] = {}
        self._outlasting: dict[str, set[int]] = {}
        self._lease_ids = lease_ids or itertools.count(1)
        self._serials = itertools.count()
        self._due = False

    def missing(self, request: Request) -> int:
        return request.wanted - self.ledger.held[request.key]

    def places_for(self, shape: Shape) -> Sequence[Account]:
        if shape.group is None:
            return list(self.ledger.by_cluster.get(shape.cluster, ()))
        return self._bundles.get(shape.group, ())

    # Demand

    def set_demand(self, owner: str, wants: Iterable[Want], now: float) -> None:
        """Replace all that the owner asks for."""
        keys = set()
        for want in wants:
            key = (owner, want.shape_id)
            keys.add(key)
            request = self.requests.get(key)
            if request is None:
                request = self.requests[key] = Request(key, want.shape, now, next(self._serials))
                if want.shape.group is not None:
                    self._by_group.setdefault(want.shape.group, {})[key] = request
            request.oldest_at, request.duration_s = now - want.age_s, want.duration_s
            request.lineage, request.borrowing = want.lineage, want.borrowing
            if request.wanted != want.count:
                request.wanted = want.count
                self._enqueue(request)
        for key in self._by_owner.pop(owner, set()) - keys:
            self._dequeue(request := self.requests.pop(key))
            if request.shape.group is not None:
                _remove(self._by_group, request.shape.group, key)
        if keys:
            self._by_owner[owner] = keys

    def ask_once(self, owner: str, shape: Shape, now: float) -> Request:
        """The one request of an actor or a group. It is dropped when it is granted."""
        number = next(self._lease_ids)  # Unlike a serial, it is new after a restart too.
        self.set_demand(owner, [Want(number, shape, 1, 0.0, None)], now)
        return self.requests[owner, number]

    def condemn(self, request: Request, verdict: str) -> None:
        request.verdict = verdict
        self._enqueue(request)

    # Supply

    def set_type(self, node_type: NodeType, maximum: int) -> None:
        self.offers.types[node_type.name] = node_type, maximum
        self._judge_again(self.infeasible, self.waiting)

    def remove_type(self, name: str) -> None:
        self.offers.types.pop(name, None)
        self._judge_again(self.waiting)

    def set_cluster(self, name: str, limits: dict[str, int] | None) -> None:
        if limits is None:
            del self.offers.clusters[name]
        else:
            self.offers.clusters[name] = limits
        self._judge_again({k: r for k, r in self.requests.items() if r.shape.cluster == name})

    def set_group(self, group: str, bundles: list[Shape] | None, places: list[Account]) -> None:
        """What a group consists of, or None once it has gone, and which bundles can be used."""
        if bundles is None:
            del self.offers.groups[group], self._bundles[group]
        else:
            self.offers.groups[group], self._bundles[group] = bundles, places
        self._judge_again(self._by_group.get(group, {}))

    def add_node(self, account: Account) -> None:
        self.ledger.add_node(account)
        self._judge_again(self.infeasible)

    def close_node(self, node: str, resumable: bool = False) -> None:
        account = self.ledger.accounts[node]
        account.open, account.resumable = False, resumable
        self._judge_again(self.waiting)

    def open_node(self, node: str, cluster: str, on_loan: bool) -> None:
        account = self.ledger.accounts[node]
        account.open, account.resumable = True, False
        self.ledger.reassign(account, cluster, on_loan)
        self._judge_again(self.infeasible, self.waiting)

    def set_time_left(self, node: str, seconds: float) -> None:
        """Leases whose next call could outlast the node are recalled."""
        self.ledger.accounts[node].time_left_s = seconds
        if late := {n.id for n in self.ledger.on_node[node].values() if n.shape.timeout > seconds}:
            self._outlasting[node], self._due = late, True

    def remove_node(self, node: str, now: float) -> None:
        for lease_id in list(self.ledger.accounts[node].leases):
            self.release(lease_id, now)
        self.ledger.remove_node(node)
        self._judge_again(self.waiting)

    def set_open(self, account: Account, is_open: bool) -> None:
        """A closed account takes no lease, and those of its tasks are recalled."""
        if account.open != is_open:
            account.open, self._due = is_open, True
            self._emptying[account] = None

    def set_loans(self, node: str, loans: list[Loan]) -> None:
        self.ledger.set_loans(node, loans)
        self._judge_again({} if self.ledger.accounts[node].open else self.infeasible)

    def adopt(self, lease: Lease) -> None:
        """Enter a lease that was granted before this scheduler's time."""
        self.ledger.grant(lease, known_to_fit=True)
        if (account := self.ledger.account_of(lease)).overdrafts:
            self._overdrawn[account] = None
        if request := self.requests.get(lease.request):
            self._enqueue(request)

    def set_reachable(self, node: str, reachable: bool) -> None:
        self.ledger.accounts[node].reachable, self._due = reachable, True

    def amend(self, lease_id: int, shape: Shape, cards: resources.Needs) -> Lease:
        self._due = True
        return self.ledger.amend(lease_id, shape, cards)

    def release(self, lease_id: int, now: float) -> None:
        self._due = True
        for lease in self.ledger.release(lease_id):
            self.tenure.granted_at.pop(lease.id, None)
            if lease.shape.kind != "task":
                self.vacated.append(lease)
            elif request := self.requests.get(lease.request):
                request.released_at = request.unserved_since = now
                self._enqueue(request)

    # The pass

    def place(self, now: float) -> list[Grant]:
        """Grant what fits, best claim first, and work out what to recall for the rest."""
        if not self._due and now < self.wake_at:
            return []
        self._sort_ready()
        self._shares.accrue(now)
        claims = Claims(self.ledger, self.requests, self.tenure, now)
        heap = [self._rank(next(iter(line.values())), claims) for line in self._lines.values()]
        claimed: dict[object, Iterator[Request]] = {}
        heapq.heapify(heap)
        grants: list[Grant] = []
        full: set[object] = set()  # Room only shrinks during a pass, so a refusal stands.
        while heap:
            request = self.requests[heapq.heappop(heap)[-1]]
            places = self.places_for(request.shape)
            wish = request.gang or request.shape, request.length_s if claims.rooms else 0
            leases = None if wish in full else self._try(request, places, claims, now)
            if leases is None:
                full.add(wish)
                claims.stake(request, places)
                if request.key in claims.claimants:  # Then the next in line may have a claim too.
                    line = itertools.islice(self._lines[request.line].values(), 1, None)
                    if behind := next(claimed.setdefault(request.line, line), None):
                        heapq.heappush(heap, self._rank(behind, claims))
                continue
            grants.append((request, leases))
            if request.shape.kind != "task":
                self.set_demand(request.owner, [], now)
                if rest := self._lines.get(request.line):
                    heapq.heappush(heap, self._rank(next(iter(rest.values())), claims))
            elif self.missing(request):
                heapq.heappush(heap, self._rank(request, claims))
            else:
                self._dequeue(request)
        self._conclude(claims, now)
        return grants

    def _try(
        self, request: Request, places: Sequence[Account], claims: Claims, now: float
    ) -> list[Lease] | None:
        if request.gang is not None:
            chosen = gangs.plan(places, request.gang, claims.rooms)
        else:
            rooms = claims.rooms_for(request)
            best = placement.choose(places, request.shape, request.root, rooms)
            room = best and rooms.get(best, best.free)
            chosen = [(best, placement.cards_for(request.shape, room))] if best and room else None
        if not chosen:
            return None
        if claims.starving(request) and chosen[0][0] not in claims.rooms:
            request.protected_until = now + TURN_S
        leases = []
        for shape, (account, cards) in zip(request.shapes, chosen, strict=True):
            lease = Lease(
                next(self._lease_ids), account.node, request.key, shape, cards, account.lease
            )
            self.ledger.grant(lease)
            claims.granted(lease, account)
            if shape.kind == "task":
                self.tenure.granted_at[lease.id] = now
            if account.overdrafts:
                self._overdrawn[account] = None
            leases.append(lease)
        return leases

    def _conclude(self, claims: Claims, now: float) -> None:
        self._due = False
        self.recalls, self._claimants = claims.recalls, claims.claimants
        self.tenure.preempted = claims.preempted
        self._shares.review(next(iter(line.values())) for line in self._lines.values())
        self._emptying = {a: None for a in self._emptying if not a.open and a.leases}
        for account in self._emptying:
            tasks = (lease.id for lease in account.leases.values() if lease.shape.kind == "task")
            self.recalls.setdefault(account.node, set()).update(tasks)
        self._overdrawn = {a: None for a in self._overdrawn if a.overdrafts}
        for account in self._overdrawn:
            self.recalls.setdefault(account.node, set()).update(_repayment(account))
        for node, late in list(self._outlasting.items()):
            if late := late & self.ledger.leases.keys():
                self.recalls.setdefault(node, set()).update(late)
            else:
                del self._outlasting[node]
        unserved = any(key not in self.ledger.held for key in self.waiting)
        # Turns come with time alone, and only matter while someone else holds something.
        timely = (unserved and self.ledger.leases) or self._shares.contested or claims.rooms
        self.wake_at = now + REVIEW_S if timely else NEVER

    def _rank(self, request: Request, claims: Claims) -> _Rank:
        priority, since = -request.shape.priority, request.unserved_since
        ledger, cluster = self.ledger, request.shape.cluster
        user = ledger.user_of.get(request.root)
        # Shares only settle rivalries, and a turn is not for a user who has had more than enough.
        if len(self._lines) == 1 or (claims.starving(request) and not (user and user.debt > 0)):
            return priority, False, 0, 0, 0, 0, since, request.serial, request.key
        own: resources.Amounts = {}
        resources.add(own, request.shape.needs, self.ledger.held[request.key])
        root_share = ledger.share(ledger.used.get(request.root, {}), cluster)
        user_share = 0.0
        if user is not None and len(ledger.users) > 1:
            user_share = (ledger.share(user.used, cluster) + user.debt) / user.weight
        # Children go before parents that have not started.
        place_in_root = -request.shape.depth, ledger.share(own, cluster), since
        return priority, True, user_share, root_share, *place_in_root, request.serial, request.key

    # Reasons

    def explain(self, request: Request) -> str:
        if request.key in self.infeasible:
            return self.offers.explain(request)
        if self.missing(request) <= 0:
            return f"it has been granted {request} and is about to start"
        places = self.places_for(request.shape)
        stuck = (s for s in request.shapes if all(placement.refusal(a, s) for a in places))
        shape = next(stuck, None if request.gang else request.shape)
        if shape is None:
            reason = "there is no room for all of them at once"
        elif shape.group is not None and not any(placement.could_fit(a, shape) for a in places):
            reason = "no bundle that it fits is in place"
        else:
            reason = placement.explain(places, shape) or "no node is up"
        text = f"waiting for {request}: {reason}"
        if node := self._claimants.get(request.key):
            text += f"; it goes next on {node}, as soon as calls there finish"
        return f"{text}; {request.warning}" if request.warning else text

    def unfit(self, owner: str) -> list[Request]:
        keys = sorted(self._by_owner.get(owner, set()) & self.infeasible.keys())
        return [self.requests[key] for key in keys]

    # The queues

    def _sort_ready(self) -> None:
        feasible: dict[object, bool] = {}
        for key, request in self.ready.items():
            wish = request.verdict or request.whole or request.shape
            if wish not in feasible:
                feasible[wish] = self.offers.feasible(request)
            if feasible[wish]:
                self.waiting[key] = self._lines.setdefault(request.line, OrderedDict())[key] = (
                    request
                )
            else:
                self.infeasible[key] = request
                self.verdicts_changed.add(request.owner)
        self.ready.clear()

    def _judge_again(self, *queues: Queue) -> None:
        self._due = True
        for request in [request for queue in queues for request in queue.values()]:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._dequeue(request)
        if self.missing(request) > 0:
            self.ready[request.key] = request

    def _dequeue(self, request: Request) -> None:
        self._due = True
        self.ready.pop(request.key, None)
        if self.waiting.pop(request.key, None):
            _remove(self._lines, request.line, request.key)
        if self.infeasible.pop(request.key, None):
            self.verdicts_changed.add(request.owner)

    def check(self) -> None:
        self.ledger.check()
        assert sorted(key for line in self._lines.values() for key in line) == sorted(self.waiting)
        queued = [*self.ready, *self.waiting, *self.infeasible]
        lacking = [key for key, request in self.requests.items() if self.missing(request) > 0]
        assert sorted(queued) == sorted(lacking), f"queued {queued}, but lacking {lacking}"


def _remove(index: dict[Any, Any], heading: object, key: RequestKey) -> None:
    del index[heading][key]
    if not index[heading]:
        del index[heading]


def _repayment(account: Account) -> Iterator[int]:
    """Leases to recall because CPU that was lent has been taken back. The borrowers go first."""
    debt = account.debt
    for lease in sorted(account.leases.values(), key=lambda n: n.id not in account.overdrafts):
        if debt > 0 and lease.shape.kind == "task" and (cpu := lease.shape.amount(resources.CPU)):
            debt -= cpu
            yield lease.id
