"""The queues, and the pass that turns requests into leases.

A request that lacks leases is in exactly one queue: *ready* until a pass has looked at it, then
*waiting* for room, or *infeasible* if no node or type of node could ever fit it. Passes never
look at infeasible requests; only a change in what is on offer does.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from ebbtide.model import resources
from ebbtide.model.machine import NEVER
from ebbtide.model.messages import Want
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.scheduling import placement
from ebbtide.scheduling.claims import Claims
from ebbtide.scheduling.ledger import Account, Lease, Ledger, RequestKey
from ebbtide.scheduling.request import TURN_S, Request

Queue = dict[RequestKey, Request]
_Rank = tuple[int, bool, float, float, float, RequestKey]


class Scheduler:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.requests: Queue = {}
        self.ready: Queue = {}
        self.waiting: Queue = {}
        self.infeasible: Queue = {}
        self.recalls: dict[str, set[int]] = {}
        self.wake_at = NEVER
        self.verdicts_changed: set[str] = set()  # Owners whose infeasible shapes have changed.
        self._claimants: dict[RequestKey, str] = {}
        self._by_owner: dict[str, set[RequestKey]] = {}
        self._types: dict[str, Account] = {}
        self._lease_ids = itertools.count(1)
        self._due = False

    def missing(self, request: Request) -> int:
        return request.wanted - self.ledger.held[request.key]

    def set_demand(self, owner: str, wants: Iterable[Want], now: float) -> None:
        """Replace all that the owner asks for."""
        keys = set()
        for want in wants:
            key = (owner, want.shape_id)
            keys.add(key)
            request = self.requests.get(key)
            if request is None:
                request = self.requests[key] = Request(key, want.shape, unserved_since=now)
            request.oldest_at = now - want.age_s
            request.duration_s = want.duration_s
            if request.wanted != want.count:
                request.wanted = want.count
                self._enqueue(request)
        for key in self._by_owner.pop(owner, set()) - keys:
            self._dequeue(self.requests.pop(key))
        if keys:
            self._by_owner[owner] = keys

    def add_type(self, node_type: NodeType) -> None:
        name = node_type.name
        self._types[name] = Account.empty(f"type {name}", node_type.total, node_type.labels)
        self._judge_again(self.infeasible)

    def add_node(self, account: Account) -> None:
        self.ledger.add_node(account)
        self._judge_again(self.infeasible)

    def close_node(self, node: str) -> None:
        self.ledger.accounts[node].open = False
        self._judge_again(self.waiting)

    def remove_node(self, node: str, now: float) -> None:
        for lease_id in list(self.ledger.accounts[node].leases):
            self.release(lease_id, now)
        self.ledger.remove_node(node)
        self._judge_again(self.waiting)

    def release(self, lease_id: int, now: float) -> None:
        request = self.requests.get(self.ledger.release(lease_id).request)
        self._due = True
        if request is not None:
            request.released_at = request.unserved_since = now
            self._enqueue(request)

    def place(self, now: float) -> list[Lease]:
        """Grant what fits, best claim first, and work out what to recall for the rest."""
        if not self._due and now < self.wake_at:
            return []
        self._due = False
        self._sort_ready()
        claims = Claims(self.ledger, self.requests, now)
        accounts = self.ledger.accounts.values()
        heap = [self._rank(request, claims) for request in self.waiting.values()]
        heapq.heapify(heap)
        granted = []
        while heap:
            request = self.requests[heapq.heappop(heap)[-1]]
            account = placement.choose(accounts, request.shape, request.key, claims.rooms)
            if account is None:
                claims.stake(request)
                continue
            if claims.starving(request):
                request.protected_until = now + TURN_S
            lease = Lease(next(self._lease_ids), account.id, request.key, request.shape)
            self.ledger.grant(lease)
            claims.granted(lease)
            granted.append(lease)
            if self.missing(request):
                heapq.heappush(heap, self._rank(request, claims))
            else:
                del self.waiting[request.key]
        self.recalls, self._claimants = claims.recalls, claims.claimants
        unserved = any(not self.ledger.held[key] for key in self.waiting)
        # Turns come with time alone, and only matter while someone else holds something.
        self.wake_at = now + TURN_S / 4 if unserved and self.ledger.leases else NEVER
        return granted

    def explain(self, request: Request) -> str:
        if request.key in self.infeasible:
            reason = placement.explain(self._on_offer(), request.shape) or "there are no nodes"
            return f"nothing can fit {request.shape}: {reason}"
        if self.missing(request) <= 0:
            return f"it has been granted {request.shape} and is about to start"
        reason = placement.explain(self.ledger.accounts.values(), request.shape)
        text = f"waiting for {request.shape}: {reason or 'no node is up'}"
        if node := self._claimants.get(request.key):
            text += f"; it goes next on {node}, as soon as calls there finish"
        return text

    def unfit(self, owner: str) -> dict[int, str]:
        keys = sorted(self._by_owner.get(owner, set()) & self.infeasible.keys())
        return {key[1]: self.explain(self.requests[key]) for key in keys}

    def _rank(self, request: Request, claims: Claims) -> _Rank:
        priority, since = -request.shape.priority, request.unserved_since
        if claims.starving(request):
            return priority, False, 0, 0, since, request.key
        own: resources.Amounts = {}
        resources.add(own, request.shape.needs, self.ledger.held[request.key])
        owner_share = self.ledger.share(self.ledger.used.get(request.owner, {}))
        return priority, True, owner_share, self.ledger.share(own), since, request.key

    def _on_offer(self) -> Iterator[Account]:
        return itertools.chain(self._types.values(), self.ledger.accounts.values())

    def _sort_ready(self) -> None:
        feasible: dict[Shape, bool] = {}
        for key, request in self.ready.items():
            shape = request.shape
            if shape not in feasible:
                feasible[shape] = any(placement.could_fit(a, shape) for a in self._on_offer())
            if feasible[shape]:
                self.waiting[key] = request
            else:
                self.infeasible[key] = request
                self.verdicts_changed.add(request.owner)
        self.ready.clear()

    def _judge_again(self, queue: Queue) -> None:
        self._due = True
        for request in list(queue.values()):
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._dequeue(request)
        if self.missing(request) > 0:
            self.ready[request.key] = request

    def _dequeue(self, request: Request) -> None:
        self._due = True
        self.ready.pop(request.key, None)
        self.waiting.pop(request.key, None)
        if self.infeasible.pop(request.key, None):
            self.verdicts_changed.add(request.owner)

    def check(self) -> None:
        self.ledger.check()
        queued = [*self.ready, *self.waiting, *self.infeasible]
        lacking = [key for key, request in self.requests.items() if self.missing(request) > 0]
        assert sorted(queued) == sorted(lacking), f"queued {queued}, but lacking {lacking}"
