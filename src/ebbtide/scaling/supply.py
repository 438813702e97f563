"""What one virtual cluster has of one type of node, and where it could get more.

The autoscaler sees nothing else, so a virtual cluster grows against its parent just as the
default one grows against its providers.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from enum import Enum, auto

from msgspec import Struct, field, structs

from ebbtide.model.nodes import NodeState, NodeType
from ebbtide.model.virtual import DEFAULT, VirtualCluster
from ebbtide.scaling.fleet import MIN_PATIENCE_S, Fleet, Member, Pool, Purpose
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.ledger import Ledger
from ebbtide.scheduling.search import SAMPLE

MOVE_S = 0.02  # About how long an idle node takes to change hands.
# An idle node goes back to its parent or lender after this long, since it is quick to fetch again.
RETURN_AFTER_S = 1.0
LEND_AFTER_S = 0.25


class Source(Enum):
    """In order of preference."""

    OUTGOING = auto()  # Its own, on the way out.
    LENT = auto()
    FREE = auto()
    PROVIDER = auto()
    BUSY = auto()  # Only to meet a guarantee.
    LOAN = auto()


class Option(Struct, eq=False):
    source: Source
    member: Member | None
    count: int = 1


class Supply(Struct, eq=False):
    cluster: VirtualCluster
    type: NodeType
    pool: Pool | None
    minimum: int = 0  # Of its own nodes,
    maximum: int = 0  # and with those that it has borrowed.
    ceiling: int = 0  # The most that it could ever have.
    room: float = math.inf
    idle_timeout_s: float = RETURN_AFTER_S
    ready: list[Member] = field(default_factory=list)
    coming: list[Member] = field(default_factory=list)
    draining: list[Member] = field(default_factory=list)
    borrowed: int = 0
    options: list[Option] = field(default_factory=list)

    @property
    def boot_s(self) -> float:
        moves = self.options and self.options[0].source is not Source.PROVIDER
        return MOVE_S if moves or self.pool is None else self.pool.boot_s

    @property
    def patience_s(self) -> float:
        return self.pool.patience_s if self.pool else MIN_PATIENCE_S

    def allowance(self, option: Option) -> int:
        if option.source is Source.LENT:  # It has counted towards the limit all along.
            return option.count
        room = self.room - self.borrowed * (option.source is Source.LOAN)
        return int(max(0, min(option.count, room)))

    def account(self, member: Member | None, on_loan: bool = False) -> Account:
        """An empty node of this type, as it would be in this cluster."""
        account = Account.of_type(self.type, member.id if member else "")
        if member and member.info:
            account = structs.replace(
                Account.empty(member.id, member.info.total, member.info.labels),
                time_left_s=account.time_left_s,
            )
        account.cluster, account.on_loan = self.cluster.name, on_loan
        return account


class Census:
    """Every node, by the virtual cluster that it is in or is heading for, and by type."""

    def __init__(self, fleet: Fleet, ledger: Ledger, fixed: Collection[str], now: float) -> None:
        self._fleet = fleet
        self._ledger = ledger
        self._fixed = fixed
        self._now = now
        self.own: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
        self.lent: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
        self._borrowed: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
        self._draining: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
        self._by_hand: Counter[str] = Counter()
        self._idle: dict[tuple[str, str], list[Member]] = {}
        self.types = {name: pool.type for name, pool in fleet.pools.items()}
        for member in fleet.members.values():
            kind = member.type
            if kind not in self.types and member.info:
                self.types[kind] = NodeType(kind, member.info.total, member.info.labels)
            if member.state is not NodeState.READY:
                if member.state is NodeState.DRAINING and not member.returning:
                    self._draining[member.cluster, kind].append(member)
                if member.leaving or member.purpose is Purpose.CONSOLIDATE:
                    continue
            if member.pool is None:
                self._by_hand[kind] += 1
            if member.lender is None:
                self.own[member.heading, kind].append(member)
            else:
                self._borrowed[member.heading, kind].append(member)
                self.lent[member.lender, kind].append(member)

    def capacity(self, kind: str) -> int:
        pool = self._fleet.pools.get(kind)
        return (pool.maximum if pool else 0) + self._by_hand[kind]

    def guaranteed(self, kind: str) -> int:
        return sum(child.guarantee(kind) for child in self._fleet.children(DEFAULT))

    def held(self, cluster: VirtualCluster, kind: str) -> int:
        """What counts towards its guarantee and its limit."""
        own = len(self.own[cluster.name, kind]) + len(self.lent[cluster.name, kind])
        return own + sum(self.held(child, kind) for child in self._fleet.children(cluster.name))

    def idle(self, member: Member) -> bool:
        return member.state is NodeState.READY and not self._ledger.on_node[member.id]

    def supplies(self, cluster: VirtualCluster, moving: Collection[str]) -> list[Supply]:
        found = []
        for kind, nominal in self.types.items():
            key = cluster.name, kind
            members = [*self.own[key], *self._borrowed[key]]
            if cluster.name != DEFAULT and not (kind in cluster.nodes or members):
                continue
            supply = Supply(cluster, nominal, self._fleet.pools.get(kind))
            supply.borrowed, supply.draining = len(self._borrowed[key]), self._draining[key]
            if cluster.name == DEFAULT:
                members = [member for member in members if member.pool or member.lender]
                self._bound_by_provider(supply)
            else:
                self._bound_by_quota(supply)
            supply.ready = [member for member in members if member.state is NodeState.READY]
            supply.coming = [member for member in members if member.state is not NodeState.READY]
            supply.options = [*self._options(cluster, kind, moving), *self._loans(cluster, kind)]
            found.append(supply)
        return found

    def _bound_by_provider(self, supply: Supply) -> None:
        supply.maximum = supply.borrowed
        if pool := supply.pool:
            elsewhere = self._in_virtual_clusters(pool)
            supply.minimum = max(0, pool.minimum - elsewhere)
            supply.maximum += max(0, pool.maximum - elsewhere)
            supply.ceiling = pool.maximum - self.guaranteed(pool.type.name)
            supply.idle_timeout_s = pool.idle_timeout_s

    def _in_virtual_clusters(self, pool: Pool) -> int:
        keys = ((name, pool.type.name) for name in self._fleet.clusters if name != DEFAULT)
        return sum(n.pool is pool for key in keys for n in (*self.own[key], *self.lent[key]))

    def _bound_by_quota(self, supply: Supply) -> None:
        cluster, kind, pool = supply.cluster, supply.type.name, supply.pool
        held, guarantee, limit = self.held(cluster, kind), *cluster.nodes.get(kind, (0, 0))
        supply.ceiling = min(limit, max(guarantee, self.capacity(kind)))
        if pool and (excess := self._in_virtual_clusters(pool) - pool.maximum) > 0:
            limit = max(guarantee, min(limit, held - excess))  # The type's maximum was lowered.
        away = held - len(self.own[cluster.name, kind])
        supply.minimum, supply.maximum = max(0, guarantee - away), max(0, limit - away)
        supply.room = max(0, limit - held)

    def _options(
        self, cluster: VirtualCluster, kind: str, moving: Collection[str]
    ) -> Iterator[Option]:
        if cluster.parent is None:
            yield from self._launches(kind, moving)
            return
        parent, above = self._fleet.clusters[cluster.parent], self.own[cluster.parent, kind]
        yield from (Option(Source.OUTGOING, n) for n in above if n.cluster == cluster.name)
        lent = sorted(self.lent[cluster.name, kind], key=self._load)
        yield from (Option(Source.LENT, member) for member in lent)
        if (parent.name, kind) not in self._idle:
            self._idle[parent.name, kind] = list(filter(self.idle, above))
        free = self._idle[parent.name, kind][: cluster.limit(kind) + SAMPLE]
        yield from (Option(Source.FREE, member) for member in free)
        room = math.inf if parent.parent is None else parent.limit(kind) - self.held(parent, kind)
        for option in self._options(parent, kind, moving):  # What the parent could get for it.
            if option.source is not Source.LENT:
                option.count = int(max(0, min(room, option.count)))
                room -= option.count
            yield option
        if (short := cluster.guarantee(kind) - self.held(cluster, kind)) > 0:
            busy = [n for n in above if not self.idle(n) and n.cluster != cluster.name]
            busy = self._movable(busy)
            for sibling in self._fleet.children(parent.name):
                surplus = max(0, self.held(sibling, kind) - sibling.guarantee(kind))
                busy += self._movable(self.own[sibling.name, kind])[:surplus]
            yield from (Option(Source.BUSY, n) for n in sorted(busy, key=self._load)[:short])

    def _launches(self, kind: str, moving: Collection[str]) -> Iterator[Option]:
        pool = self._fleet.pools.get(kind)
        if pool is not None and pool.reachable and self._now >= pool.retry_at:
            # Neither a node that is being taken away, nor one that cannot leave until there is
            # another, may block that other's launch.
            excused = sum(
                member.leaving and (member.purpose is Purpose.DOOMED or member.id in moving)
                for member in pool.having(NodeState.DRAINING, NodeState.STOPPING)
            )
            if (count := pool.maximum - len(pool.members) + excused) > 0:
                yield Option(Source.PROVIDER, None, count)

    def _loans(self, cluster: VirtualCluster, kind: str) -> Iterator[Option]:
        for lender in () if cluster.job else self._fleet.children(DEFAULT):
            needed = any(
                self.held(job, kind) < job.guarantee(kind)
                for job in self._fleet.children(lender.name)
            )
            if lender.lend and lender is not cluster and not needed:
                own = self.own[lender.name, kind]
                surplus = max(0, self.held(lender, kind) - lender.guarantee(kind))
                idle = [n for n in own if self.idle(n) and self._now >= n.needed_at + LEND_AFTER_S]
                yield from (Option(Source.LOAN, member) for member in idle[surplus:])

    def _movable(self, members: list[Member]) -> list[Member]:
        return sorted((n for n in members if n.id not in self._fixed), key=self._load)

    def _load(self, member: Member) -> int:
        return len(self._ledger.on_node.get(member.id, ()))
