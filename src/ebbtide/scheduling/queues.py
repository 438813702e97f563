"""Who is asking for what.

A request that lacks leases is in exactly one queue: *ready* until a pass has looked at it, then
*waiting* for room, or *infeasible* if no node or type of node could ever fit it. Passes never
look at infeasible requests; only a change in what is on offer does.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ebbtide.model.messages import Want
from ebbtide.scheduling.account import RequestKey
from ebbtide.scheduling.ledger import Ledger, discard
from ebbtide.scheduling.offers import Offers
from ebbtide.scheduling.request import Request

Queue = dict[RequestKey, Request]


class Queues:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.offers = Offers(ledger)
        self.requests: Queue = {}
        self.ready: Queue = {}
        self.waiting: Queue = {}
        self.infeasible: Queue = {}
        # Waiting requests that are alike stand in one line, and a pass looks only at its front.
        self.lines: dict[object, OrderedDict[RequestKey, Request]] = {}
        self.verdicts_changed: set[str] = set()  # Owners whose infeasible shapes have changed.
        self._stated: dict[str, set[RequestKey]] = {}  # By owner,
        self._parked: dict[str, set[RequestKey]] = {}  # and those that it need not state again.
        self._by_group: dict[str, Queue] = {}
        self._serials = itertools.count()
        self._due = False
        # What is on offer has shrunk, has gained a new kind of node, or has only grown in number.
        self._less = self._novel = self._more = False

    def missing(self, request: Request) -> int:
        return request.wanted - self.ledger.held.get(request.key, 0)

    def fronts(self) -> Iterator[Request]:
        return (next(iter(line.values())) for line in self.lines.values())

    def behind(self, request: Request) -> int:
        """How many leases, or groups, the request and those in line with it lack."""
        waits = request.key in self.waiting and request.shape.kind != "task"
        return len(self.lines[request.line]) if waits else self.missing(request)

    def unfit(self, owner: str) -> list[Request]:
        keys = self._stated.get(owner, set()) | self._parked.get(owner, set())
        return [self.requests[key] for key in sorted(keys) if key in self.infeasible]

    def set_demand(
        self, owner: str, wants: Iterable[Want], now: float, keep_unfit: bool = False
    ) -> None:
        """Replace all that the owner asks for or, with `keep_unfit`, all but what is infeasible."""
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
        dropped = self._stated.pop(owner, set())
        if not keep_unfit:
            dropped |= self._parked.pop(owner, set())
        elif owner in self._parked:
            self._parked[owner] -= keys
        for key in dropped - keys:
            if keep_unfit and key in self.infeasible:
                self._parked.setdefault(owner, set()).add(key)
                continue
            self._dequeue(request := self.requests.pop(key))
            if request.shape.group is not None:
                discard(self._by_group, request.shape.group, key)
        if keys:
            self._stated[owner] = keys

    def condemn(self, request: Request, verdict: str) -> None:
        request.verdict = verdict
        self._enqueue(request)

    def _sort_ready(self) -> None:
        feasible: dict[object, bool] = {}

        def is_feasible(request: Request) -> bool:
            if (wish := request.verdict or request.whole or request.shape) not in feasible:
                feasible[wish] = self.offers.feasible(request)
            return feasible[wish]

        doubted = [r for r in self.fronts() if not is_feasible(r)] if self._less else []
        wrong = [request for front in doubted for request in self.lines[front.line].values()]
        for request in self.infeasible.values() if self._novel or self._more else ():
            particular = request.whole or request.shape.node or request.shape.timeout
            if (self._novel or particular) and is_feasible(request):
                wrong.append(request)
        self._judge_again(wrong)
        self._less = self._novel = self._more = False
        for key, request in self.ready.items():
            if is_feasible(request):
                self.waiting[key] = request
                self.lines.setdefault(request.line, OrderedDict())[key] = request
            else:
                self.infeasible[key] = request
                self.verdicts_changed.add(request.owner)
        self.ready.clear()

    def _judge_again(self, requests: Iterable[Request]) -> None:
        self._due = True
        for request in list(requests):
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        self._dequeue(request)
        if self.missing(request) > 0:
            self.ready[request.key] = request

    def _dequeue(self, request: Request) -> None:
        self._due = True
        self.ready.pop(request.key, None)
        if self.waiting.pop(request.key, None):
            discard(self.lines, request.line, request.key)
        if self.infeasible.pop(request.key, None):
            self.verdicts_changed.add(request.owner)

    def check(self) -> None:
        self.ledger.check()
        assert sorted(key for line in self.lines.values() for key in line) == sorted(self.waiting)
        queued = [*self.ready, *self.waiting, *self.infeasible]
        lacking = [key for key, request in self.requests.items() if self.missing(request) > 0]
        assert sorted(queued) == sorted(lacking), f"queued {queued}, but lacking {lacking}"
        owned = [key for keys in (*self._stated.values(), *self._parked.values()) for key in keys]
        assert sorted(owned) == sorted(self.requests), "a request has no owner, or two"
