"""What is on offer, and the pass that turns requests into leases."""

import heapq
import itertools
from collections.abc import Iterator

from ebbtide.model import resources
from ebbtide.model.machine import NEVER
from ebbtide.model.messages import Loan, Want
from ebbtide.model.nodes import NodeType
from ebbtide.model.shape import Shape
from ebbtide.scheduling import gangs, placement
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.claims import Claims, Tenure
from ebbtide.scheduling.ledger import Ledger
from ebbtide.scheduling.order import Order
from ebbtide.scheduling.queues import Queues
from ebbtide.scheduling.request import REVIEW_S, TURN_S, Request
from ebbtide.scheduling.search import Search
from ebbtide.scheduling.shares import Shares

Grant = tuple[Request, list[Lease]]
MAX_GRANTS_PER_PASS = 1000  # So that the head hears from its nodes in between.


class Scheduler(Queues):
    def __init__(self, lease_ids: Iterator[int] | None = None, notice_s: float = 0.0) -> None:
        super().__init__(Ledger())
        self.search = Search(self.ledger)
        self.tenure = Tenure(notice_s)
        self.recalls: dict[str, set[int]] = {}
        self.wake_at = NEVER
        self.vacated: list[Lease] = []  # Resident leases that have ended, for their owners to see.
        # For a recorder: each lease with when it was asked for, or None as it ends, and the time.
        self.history: list[tuple[Lease, float | None, float]] | None = None
        self._shares = Shares(self.ledger)
        self._emptying: dict[Account, None] = {}
        self._overdrawn: dict[Account, None] = {}
        self._outlasting: dict[str, set[int]] = {}
        self._lease_ids = lease_ids or itertools.count(1)

    def ask_once(self, owner: str, shape: Shape, now: float) -> Request:
        """The one request of an actor or a group. It is dropped when it is granted."""
        number = next(self._lease_ids)  # Unlike a serial, it is new after a restart too.
        self.set_demand(owner, [Want(number, shape, 1, 0.0, None)], now)
        return self.requests[owner, number]

    # Supply

    def set_type(self, node_type: NodeType, maximum: int) -> None:
        self.offers.types[node_type.name] = node_type, maximum
        self._due = self._less = self._novel = True

    def remove_type(self, name: str) -> None:
        self.offers.types.pop(name, None)
        self._due = self._less = True

    def set_cluster(self, name: str, limits: dict[str, int] | None) -> None:
        if limits is None:
            del self.offers.clusters[name]
        else:
            self.offers.clusters[name] = limits
        self._due = self._less = True
        self._judge_again(r for r in self.infeasible.values() if r.shape.cluster == name)

    def set_group(self, group: str, bundles: list[Shape] | None, places: list[Account]) -> None:
        """What a group consists of, or None once it has gone, and which bundles can be used."""
        if bundles is None:
            del self.offers.groups[group], self.search.bundles[group]
        else:
            self.offers.groups[group], self.search.bundles[group] = bundles, places
        self._judge_again(self._by_group.get(group, {}).values())

    def add_node(self, account: Account) -> None:
        self.ledger.add_node(account)
        self._offered(account)

    def _offered(self, account: Account) -> None:
        self._due = self._more = True
        self._novel |= len(self.ledger.kinds[account.kind]) == 1

    def close_node(self, node: str, resumable: bool = False) -> None:
        with self.ledger.refiling(account := self.ledger.accounts[node]):
            account.open, account.resumable = False, resumable
        self._due = self._less = True

    def open_node(self, node: str, cluster: str, on_loan: bool) -> None:
        with self.ledger.refiling(account := self.ledger.accounts[node]):
            account.open, account.resumable = True, False
            account.cluster, account.on_loan = cluster, on_loan
        self._less = True
        self._offered(account)

    def set_time_left(self, node: str, seconds: float) -> None:
        """Leases whose next call could outlast the node are recalled."""
        self.ledger.accounts[node].time_left_s = seconds
        if late := {n.id for n in self.ledger.on_node[node].values() if n.shape.timeout > seconds}:
            self._outlasting[node], self._due = late, True

    def remove_node(self, node: str, now: float) -> None:
        for lease_id in list(self.ledger.accounts[node].leases):
            self.release(lease_id, now)
        self.ledger.remove_node(node)
        self._due = self._less = True

    def set_open(self, account: Account, is_open: bool) -> None:
        """A closed account takes no lease, and those of its tasks are recalled."""
        if account.open != is_open:
            account.open, self._due = is_open, True
            self._emptying[account] = None

    def set_loans(self, node: str, loans: list[Loan]) -> None:
        self.ledger.set_loans(node, loans)
        self._due = True
        self._novel |= not self.ledger.accounts[node].open

    def adopt(self, lease: Lease) -> None:
        """Enter a lease that was granted before this scheduler's time."""
        self.ledger.grant(lease, known_to_fit=True)
        if (account := self.ledger.account_of(lease)).overdrafts:
            self._overdrawn[account] = None
        if request := self.requests.get(lease.request):
            self._enqueue(request)

    def set_reachable(self, node: str, reachable: bool) -> None:
        account = self.ledger.accounts[node]
        account.reachable, self._due = reachable, True
        self.ledger.by_cluster[account.cluster].stale[account] = None

    def amend(self, lease_id: int, shape: Shape, cards: resources.Needs) -> Lease:
        self._due = True
        return self.ledger.amend(lease_id, shape, cards)

    def release(self, lease_id: int, now: float) -> None:
        self._due = True
        for lease in self.ledger.release(lease_id):
            self.tenure.granted_at.pop(lease.id, None)
            if self.history is not None:
                self.history.append((lease, None, now))
            if lease.shape.kind != "task":
                self.vacated.append(lease)
            elif request := self.requests.get(lease.request):
                request.released_at = request.unserved_since = now
                if lease.request not in self.waiting:
                    self._enqueue(request)

    # The pass

    def place(self, now: float) -> list[Grant]:
        """Grant what fits, best claim first, and work out what to recall for the rest."""
        if not self._due and now < self.wake_at:
            return []
        self._sort_ready()
        self._shares.accrue(now)
        self.search.replenish(now)
        claims = Claims(self.ledger, self.requests, self.search, self.tenure, now)
        order = Order(self.ledger, list(self.fronts()), now)
        heap = order.ranks()
        claimed: dict[object, Iterator[Request]] = {}
        grants: list[Grant] = []
        full: set[object] = set()  # Room only shrinks during a pass, so a refusal stands.
        while heap and len(grants) < MAX_GRANTS_PER_PASS:
            request = self.requests[heapq.heappop(heap)[-1]]
            wish = request.gang or request.shape, request.length_s if claims.rooms else 0
            leases = None if wish in full else self._try(request, claims, now)
            following = None
            if leases is None:
                full.add(wish)
                if claims.stake(request):  # Then the next in line may have a claim too.
                    line = itertools.islice(self.lines[request.line].values(), 1, None)
                    following = next(claimed.setdefault(request.line, line), None)
            elif request.shape.kind != "task":
                self.set_demand(request.owner, [], now)
                following = next(iter(self.lines.get(request.line, {}).values()), None)
            elif self.missing(request):
                following = request
            else:
                self._dequeue(request)
            if leases is not None:
                grants.append((request, leases))
            if following is not None:
                heapq.heappush(heap, order.rank(following))
        self._conclude(claims, now)
        if heap:
            self.wake_at = now
        return grants

    def _try(self, request: Request, claims: Claims, now: float) -> list[Lease] | None:
        if request.gang is not None:
            chosen = gangs.plan(self.search.around(request.gang), request.gang, claims.rooms)
        else:
            best = self.search.best(request.shape, request.root, claims.rooms_for(request))
            chosen = best and [best]
        if not chosen:
            return None
        if request.starving(self.ledger, now) and chosen[0][0] not in claims.rooms:
            request.protected_until = now + TURN_S
        leases = []
        for shape, (account, cards) in zip(request.shapes, chosen, strict=True):
            lease = Lease(
                next(self._lease_ids), account.node, request.key, shape, cards, account.lease
            )
            self.ledger.grant(lease)
            if account in claims.rooms:
                claims.granted(lease, account)
            if cards:
                self.search.mix.note(shape)
            self.tenure.granted_at[lease.id] = now
            if self.history is not None:
                self.history.append((lease, request.oldest_at, now))
            if account.overdrafts:
                self._overdrawn[account] = None
            leases.append(lease)
        return leases

    def _conclude(self, claims: Claims, now: float) -> None:
        self._due = False
        self.recalls, self.tenure.claimants = claims.recalls, claims.claimants
        self.tenure.preempted = claims.preempted
        self._shares.review(self.fronts())
        self._emptying = {a: None for a in self._emptying if not a.open and a.leases}
        for account in self._emptying:
            tasks = (lease.id for lease in account.leases.values() if lease.shape.kind == "task")
            self.recalls.setdefault(account.node, set()).update(tasks)
        self._overdrawn = {a: None for a in self._overdrawn if a.overdrafts}
        for account in self._overdrawn:
            self.recalls.setdefault(account.node, set()).update(_repayment(account))
        for node, late in list(self._outlasting.items()):
            if late := {lease for lease in late if lease in self.ledger.leases}:
                self.recalls.setdefault(node, set()).update(late)
            else:
                del self._outlasting[node]
        unserved = any(request.key not in self.ledger.held for request in self.fronts())
        # Turns come with time alone, and only matter while someone else holds something.
        timely = (unserved and self.ledger.leases) or self._shares.contested or claims.rooms
        self.wake_at = now + REVIEW_S if timely else NEVER

    # Reasons

    def explain(self, request: Request) -> str:
        if request.key in self.infeasible:
            return self.offers.explain(request)
        if self.missing(request) <= 0:
            return f"it has been granted {request} and is about to start"
        places, everywhere = self.search.sample(request.shapes), self.search.places(request.shape)
        stuck = (s for s in request.shapes if all(placement.refusal(a, s) for a in places))
        shape = next(stuck, None if request.gang else request.shape)
        if shape is None:
            reason = "there is no room for all of them at once"
        elif shape.group is not None and not any(placement.could_fit(a, shape) for a in places):
            reason = "no bundle that it fits is in place"
        elif len(places) < len(everywhere):
            reason = f"none of the {len(everywhere):,} nodes has room"
            reason += f"; for example, {placement.explain(places, shape)}" * bool(places)
        else:
            reason = placement.explain(places, shape) or "no node is up"
        text = f"waiting for {request}: {reason}"
        if claimed := self.tenure.claimants.get(request.key):
            text += f"; it goes next on {claimed[0].name}, as soon as calls there finish"
        return text


def _repayment(account: Account) -> Iterator[int]:
    """Leases to recall because CPU that was lent has been taken back. The borrowers go first."""
    debt = account.debt
    for lease in sorted(account.leases.values(), key=lambda n: n.id not in account.overdrafts):
        if debt > 0 and lease.shape.kind == "task" and (cpu := lease.shape.amount(resources.CPU)):
            debt -= cpu
            yield lease.id
