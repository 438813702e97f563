"""Sampling capacity, use and demand, and adding up what the nodes have cost."""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from ebbtide.model import resources
from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.overview import Sample, Spending, Tally
from ebbtide.model.resources import CPU, GPU, MEMORY, Amounts, to_public
from ebbtide.scaling.fleet import Fleet, Member
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

MAX_SAMPLES = 600  # Past this, every other one of the older half is dropped.
EVERY_S = 1.0
REST_S = 0.0003  # A sample looks at every node and every line, so each puts the next off by this.
_METERED = CPU, GPU, MEMORY
_HOUR_S = 3600


class Meter:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._read_at, self._rest_s = -NEVER, 0.0
        self._each_second = Spending()  # Since the last reading.
        self.spending = Spending()
        self.tallies: list[Tally] = []
        self.history: list[Sample] = []
        self.latest = Sample(seconds=0.0, nodes=0, total={}, used={}, wanted={})

    def tick(self, now: float) -> None:
        if now >= self._read_at + max(EVERY_S, self._rest_s):
            self._read(now)

    def refresh(self, now: float) -> None:
        """For someone who is looking. Only a large cluster's figures may be a few seconds old."""
        if now >= self._read_at + self._rest_s or self._rest_s < EVERY_S / 10:
            self._read(now)

    def _read(self, now: float) -> None:
        fleet = self._fleet
        seconds = min(now - self._read_at, fleet.age(now))
        self.spending = self.spending.plus(self._each_second, seconds)
        alike: dict[tuple[str, NodeState, str], list[Member]] = {}
        for member in fleet.members.values():
            alike.setdefault((member.type, member.state, member.place), []).append(member)
        self.tallies = [self._tally(*key, alike[key]) for key in sorted(alike)]
        self._each_second = Spending()
        for tally in self.tallies:
            self._each_second = self._each_second.plus(self._node_second(tally), tally.nodes)
        self.latest = structs.replace(
            self.sample(self.tallies, self._scheduler.fronts(), now),
            launches=fleet.transitions[NodeState.BOOTING],
            drains=fleet.transitions[NodeState.DRAINING],
        )
        if not self.history or self.latest.seconds >= self.history[-1].seconds + EVERY_S:
            self.history.append(self.latest)
        if len(self.history) > MAX_SAMPLES:
            del self.history[1 : MAX_SAMPLES // 2 : 2]
        self._read_at = now
        self._rest_s = REST_S * (len(fleet.members) + len(self._scheduler.lines))

    def _node_second(self, tally: Tally) -> Spending:
        """A node is as busy as its busiest resource."""
        pool = self._fleet.pools.get(tally.type)
        price = pool.type.cost / _HOUR_S if pool else 0.0
        idle = 1 - max((n / tally.total[name] for name, n in tally.used.items() if n), default=0.0)
        return Spending(node_seconds=1, idle_node_seconds=idle, cost=price, idle_cost=price * idle)

    def _tally(self, kind: str, state: NodeState, cluster: str, members: list[Member]) -> Tally:
        found = map(self._scheduler.ledger.accounts.get, (member.id for member in members))
        accounts = [account for account in found if account is not None]
        busy = [account for account in accounts if account.leases]
        total = {name: sum(a.total.get(name, 0) for a in accounts) for name in _METERED}
        used = {
            name: sum(a.total.get(name, 0) - max(0, a.free.get(name, 0)) for a in busy)
            for name, amount in total.items()
            if amount
        }
        idle = (len(accounts) - len(busy)) * (state is NodeState.READY)
        offered = to_public({name: total[name] for name in used})
        return Tally(kind, state, cluster or None, len(members), idle, offered, to_public(used))

    def sample(self, tallies: list[Tally], fronts: Iterable[Request], now: float) -> Sample:
        total, used, wanted = Counter[str](), Counter[str](), Amounts()
        for tally in tallies:
            total.update(tally.total)
            used.update(tally.used)
        for front in fronts:
            for shape in front.shapes:
                resources.add(wanted, shape.needs, self._scheduler.behind(front))
        return Sample(
            seconds=self._fleet.age(now),
            nodes=sum(tally.nodes for tally in tallies),
            total=dict(total),
            used=dict(used),
            wanted=to_public({name: wanted[name] for name in _METERED if name in wanted}),
        )
