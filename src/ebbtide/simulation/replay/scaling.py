"""Demand over time, on node types whose providers never fail and whose nodes move actors at once.

The head's own fleet, scheduler and autoscaler run on a virtual clock. To save time, the autoscaler
is asked only when work waits, and otherwise at most 4,000 times, which can only make it look worse.
"""

import heapq
import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from ebbtide.head.membership import Membership
from ebbtide.head.scaler import Scaler
from ebbtide.head.settings import HeadSettings
from ebbtide.head.suppliers import Suppliers
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import NEVER, Command
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.model.options import terms_of
from ebbtide.model.resources import CPU, GPU, UNIT
from ebbtide.model.shape import Shape
from ebbtide.scaling.fleet import Fleet, Member
from ebbtide.scaling.outlook import Holds
from ebbtide.scaling.policy import Policy
from ebbtide.scheduling.account import Lease
from ebbtide.scheduling.scheduler import Scheduler
from ebbtide.simulation.replay import baselines, bound
from ebbtide.simulation.replay.traces import Work

MAX_IDLE_LOOKS = 4000
_HOUR_S = 3600


class Scaling(Struct):
    node_hours: float
    lower_bound_node_hours: float  # If work could be split at will, and nodes had at once.
    cost: float
    mean_wait_s: float
    p99_wait_s: float
    max_wait_s: float
    reruns: int
    moves: int
    launches: int
    unschedulable: int
    timeline: list[tuple[float, int, float, int]]  # Seconds, nodes, CPUs in use, and rows waiting.


class Replay:
    def __init__(
        self, types: list[NodeType], policy: Policy, boot_s: float, best_fit: bool
    ) -> None:
        self._types, self._boot_s, self._best_fit = types, boot_s, best_fit
        self._commands: list[Command] = []
        self.fleet, self.scheduler = Fleet("000000", policy, 0.0), Scheduler()
        parts, settings = (self.fleet, self.scheduler), HeadSettings(heartbeat_timeout=NEVER)
        self._membership = Membership(*parts, settings, self._commands)
        self.scaler = Scaler(*parts, self._membership)
        suppliers = Suppliers(*parts, self._membership, settings, self._commands)
        for kind in types:
            suppliers.enlist(kind.name, m.Offer(kind.name, 0, kind, {}), 0.0)
        if best_fit:
            baselines.use_best_fit(self.scheduler)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self.now = 0.0
        self._work: dict[str, Work] = {}  # By owner, from its arrival to its end.
        self._leases: dict[str, Lease] = {}
        self._paid_since: dict[str, float] = {}
        self._seconds = {kind.name: 0.0 for kind in types}
        self._waits: list[float] = []
        self._moves = self._reruns = self._unschedulable = 0

    def run(self, trace: list[Work]) -> Scaling:
        start = min(work.arrival for work in trace)
        for number, work in enumerate(trace):
            work.arrival -= start
            self._at(work.arrival, partial(self._arrive, f"trace/{number}", work))
        span_s = max(work.arrival + work.duration for work in trace)
        step_s, planned_at, timeline = max(1.0, span_s / MAX_IDLE_LOOKS), -NEVER, []
        holds, plan_at = Holds((), set(), self._may_move), 0.0
        while self._events or (self.scheduler.waiting and plan_at < NEVER):
            moment = min(self._events[0][0] if self._events else NEVER, plan_at)
            if self.advance(holds, moment, must_plan=moment >= min(plan_at, planned_at + step_s)):
                planned_at, plan_at = self.now, max(self.now + 1, self.scaler.wake_at)
                used = self.scheduler.ledger.used.get("trace", {}).get(CPU, 0) / UNIT
                timeline.append(
                    (self.now, len(self.fleet.members), used, len(self.scheduler.waiting))
                )
            if not self.scheduler.waiting:
                plan_at = planned_at + step_s
            elif not self._events and self.now > planned_at - 1 > span_s + 100 * self._boot_s:
                break
        return self._summary(trace, timeline)

    def advance(self, holds: Holds, moment: float, must_plan: bool = True) -> bool:
        """True if the autoscaler was asked."""
        self.now = moment
        while self._events and self._events[0][0] <= moment:
            heapq.heappop(self._events)[2]()
        self._place()
        if plans := must_plan or bool(self.scheduler.waiting):
            self.scaler.decide(holds, moment)
            self._provide()
        return plans

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action))

    def _arrive(self, owner: str, work: Work) -> None:
        self._work[owner] = work
        self.scheduler.ask_once(owner, _shape(work), self.now)

    def _end(self, owner: str) -> None:
        del self._work[owner]
        self.scheduler.set_demand(owner, [], self.now)
        self._release(self._leases.pop(owner))

    def _release(self, lease: Lease) -> None:
        self.scheduler.release(lease.id, self.now)
        self.scheduler.vacated.clear()
        self.fleet.members[lease.node].needed_at = self.now

    def _may_move(self, lease: Lease) -> bool:
        return not self._best_fit and self._work[lease.owner].kind == "movable"

    def _place(self) -> None:
        scheduler = self.scheduler
        while grants := scheduler.place(self.now):
            for request, [lease] in grants:
                owner, work = request.owner, self._work[request.owner]
                if old := self._leases.get(owner):
                    self._moves += 1
                    self._release(old)
                else:
                    self._waits.append(self.now - work.arrival)
                    self._at(self.now + work.duration, partial(self._end, owner))
                self._leases[owner] = lease
        for request in list(scheduler.infeasible.values()):
            self._unschedulable += 1
            scheduler.set_demand(request.owner, [], self.now)
        scheduler.verdicts_changed.clear()
        for node in list(self._membership.draining):
            if not scheduler.ledger.on_node[node]:
                self._report(self.fleet.members[node], empty=True)

    def _provide(self) -> None:
        """Do as the providers and the nodes have been told."""
        scheduler = self.scheduler
        for node in sorted(self.fleet.changed):
            member = self.fleet.members.get(node)
            if member and member.state is NodeState.BOOTING and node not in self._paid_since:
                self._paid_since[node] = self.now
                self._at(self.now + self._boot_s, partial(self._join, member))
            elif member and member.state is NodeState.STOPPING:
                self._stop(member)
            elif member and member.state is NodeState.DRAINING:
                for lease in scheduler.ledger.on_node[node].values():
                    if member.returning and lease.shape.kind == "actor":
                        scheduler.set_demand(lease.owner, [], self.now)
                    elif self._may_move(lease):
                        scheduler.ask_once(lease.owner, lease.shape, self.now)
                if member.returning:
                    self._report(member, empty=False)
        self._place()
        for log in (self._commands, self.fleet.changed, self._membership.resumed):
            log.clear()
        self._membership.take_departures(self.now)

    def _join(self, member: Member) -> None:
        if member.state is NodeState.BOOTING and member.pool is not None:
            kind = member.pool.type
            join = m.Join(NodeInfo(member.id, kind.name, kind.total, kind.labels, "", 0))
            self._membership.join(member.id, Principal("", "node", member.id), join, self.now)

    def _report(self, member: Member, empty: bool) -> None:
        beat = m.Heartbeat(member.type, 0, None, 0.0, [], None, empty, member.term, member.leaving)
        self._reruns += empty * len(self.scheduler.ledger.on_node[member.id])
        self._membership.heartbeat(self._membership.sessions[member.id], beat, self.now)
        if empty:
            self._stop(member)

    def _stop(self, member: Member) -> None:
        self._seconds[member.type] += self.now - self._paid_since.pop(member.id)
        self._membership.vanished(member, "it was stopped", self.now)

    def _summary(self, trace: list[Work], timeline: list[tuple[float, int, float, int]]) -> Scaling:
        for node, since in self._paid_since.items():
            self._seconds[self.fleet.members[node].type] += self.now - since
        waits = sorted(self._waits) or [0.0]
        demands = [(work.arrival, work.duration, _shape(work)) for work in trace]
        return Scaling(
            node_hours=sum(self._seconds.values()) / _HOUR_S,
            lower_bound_node_hours=bound.node_seconds(self._types, demands) / _HOUR_S,
            cost=sum(kind.cost * self._seconds[kind.name] for kind in self._types) / _HOUR_S,
            mean_wait_s=statistics.fmean(waits),
            p99_wait_s=waits[math.ceil(0.99 * len(waits)) - 1],
            max_wait_s=waits[-1],
            reruns=self._reruns,
            moves=self._moves,
            launches=self.fleet.count,
            unschedulable=self._unschedulable + len(self.scheduler.waiting),
            timeline=timeline,
        )


def _shape(work: Work) -> Shape:
    """Each row is one lease that cannot be recalled, so to the scheduler it is an actor's."""
    gpu = work.gpu if work.gpu <= 1 else -(-work.gpu // 1)
    return terms_of({CPU: work.cpu, GPU: gpu, "memory": work.memory}, "actor").shape
