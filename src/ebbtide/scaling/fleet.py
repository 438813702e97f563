"""The record of every node, from before its launch until its provider says that it is gone."""

from collections import Counter, deque
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct, field

from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.model.status import Event
from ebbtide.model.virtual import DEFAULT, VirtualCluster
from ebbtide.scaling.policy import Policy

MAX_EVENTS = 1000  # Older ones are dropped.
FIRST_BACKOFF_S = 1.0
MAX_BACKOFF_S = 60.0
# An idle node is kept for this many boots' time, so that a short lull never costs a boot.
IDLE_BOOTS = 3
MIN_IDLE_TIMEOUT_S = 0.25
# After this, or as many boots' time if that is longer, other types are tried beside a launch.
MIN_PATIENCE_S = 60.0


class Purpose(StrEnum):
    """What a drain is for."""

    STOP = "stop"
    DOOMED = "doomed"  # Its provider is taking it away, so it is replaced at once.
    CONSOLIDATE = "consolidate"  # It stops if it gets empty before it is wanted again.
    SERVE = "serve"  # It stays, in the cluster that it is heading for, once it has confirmed that.


class Member(Struct, eq=False):
    id: str
    type: str
    pool: "Pool | None"  # None for a node that was started by hand.
    state: NodeState
    since: float  # When it entered its state.
    needed_at: float  # When it last held a lease or, while booting, was counted on.
    reason: str  # Why it is in its state.
    info: NodeInfo | None = None
    token: str = ""  # For a node that was started by hand: the id of the token that it used.
    deadline_at: float | None = None  # Of its drain.
    probed: bool = False  # The head has reached it at its address.
    purpose: Purpose = Purpose.STOP
    term: int = 0  # How often it has been told to serve.
    cluster: str = DEFAULT  # The virtual one that it is known to serve,
    heading: str = DEFAULT  # the one that it should,
    lender: str | None = None  # and the one that it is lent by, to that.
    ordered: bool = False  # A manager may have been told to launch it.
    delay: str = ""  # What its provider says that its launch is waiting for.
    loose_since: float = NEVER  # Since when its leases would have fitted elsewhere,
    tried_at: float = -NEVER  # and when they last did not.

    @property
    def leaving(self) -> bool:
        """Whether it is certain to go."""
        final = self.purpose in (Purpose.STOP, Purpose.DOOMED)
        return self.state is NodeState.STOPPING or (self.state is NodeState.DRAINING and final)

    @property
    def returning(self) -> bool:
        """Whether its drain has been called off."""
        return self.purpose is Purpose.SERVE and self.heading == self.cluster

    @property
    def place(self) -> str:
        """The virtual cluster that it is shown in."""
        return self.heading if self.state is NodeState.BOOTING else self.cluster

    def deadline_s(self, now: float) -> float | None:
        return None if self.deadline_at is None else max(0.0, self.deadline_at - now)


class Pool(Struct, eq=False):
    """The nodes of one manager."""

    type: NodeType
    limits: tuple[int, int] = (0, 0)  # As configured,
    minimum: int = 0  # and as the policy has them now.
    maximum: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    reachable: bool = True
    boot_s: float = 0.0
    backoff_s: float = 0.0
    retry_at: float = 0.0
    error: str | None = None
    listing_error: str | None = None
    lifetime_s: float | None = None
    absent_since: float = NEVER  # Of its manager.
    retiring: bool = False  # Its manager is about to stop.
    changed: bool = True  # Its manager needs new orders.

    @property
    def idle_timeout_s(self) -> float:
        if self.type.idle_timeout is not None:
            return self.type.idle_timeout
        return max(MIN_IDLE_TIMEOUT_S, IDLE_BOOTS * self.boot_s)

    @property
    def patience_s(self) -> float:
        return max(MIN_PATIENCE_S, IDLE_BOOTS * self.boot_s)

    def having(self, *states: NodeState) -> list[Member]:
        return [member for member in self.members.values() if member.state in states]

    def booted(self, seconds: float) -> None:
        self.boot_s = (self.boot_s + seconds) / 2 if self.boot_s else seconds
        self.backoff_s, self.retry_at, self.error = 0.0, 0.0, None

    def launch_failed(self, reason: str, now: float) -> None:
        self.error = reason
        if now >= self.retry_at:  # Launches that fail together count once.
            self.backoff_s = min(MAX_BACKOFF_S, 2 * self.backoff_s or FIRST_BACKOFF_S)
            self.retry_at = now + self.backoff_s


class Fleet:
    def __init__(self, cluster_id: str, policy: Policy, now: float) -> None:
        self.policy = policy
        self.clusters = {DEFAULT: VirtualCluster(DEFAULT, parent=None, divisible=True)}
        self.changed_types: set[str] = set()
        self.changed_clusters: set[str] = set()
        self.over_since: dict[tuple[str, str], float] = {}  # By cluster and type: above a maximum.
        self._children: dict[str | None, dict[str, VirtualCluster]] = {}
        self.members: dict[str, Member] = {}
        self.pools: dict[str, Pool] = {}
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.transitions: Counter[NodeState] = Counter()  # Into each state.
        self.changed: set[str] = set()  # Nodes whose records need saving.
        self.cluster_id = cluster_id
        self.count = 0  # Of all the nodes that there have ever been.
        self._started_at = now

    def age(self, now: float) -> float:
        return now - self._started_at

    def children(self, name: str) -> Iterable[VirtualCluster]:
        return self._children.get(name, {}).values()

    def set_cluster(self, name: str, cluster: VirtualCluster | None) -> None:
        self.changed_clusters.add(name)
        if cluster is None:
            del self._children[self.clusters.pop(name).parent][name]
            self._children.pop(name, None)
            self.over_since = {key: at for key, at in self.over_since.items() if key[0] != name}
        else:
            self.clusters[name] = self._children.setdefault(cluster.parent, {})[name] = cluster

    def add(
        self, type_name: str, pool: Pool | None, reason: str, now: float, heading: str = DEFAULT
    ) -> Member:
        self.count += 1
        node = f"{type_name}-{self.cluster_id}-{self.count}"
        member = self.members[node] = Member(
            node, type_name, pool, NodeState.BOOTING, now, now, reason, heading=heading
        )
        if pool is not None:
            pool.members[node] = member
            self.move(member, NodeState.BOOTING, reason, now)
        return member

    def move(self, member: Member, state: NodeState, reason: str, now: float) -> None:
        self.transitions[state] += state is NodeState.BOOTING or state is not member.state
        member.state, member.since, member.reason = state, now, reason
        if member.pool is not None and state in (NodeState.BOOTING, NodeState.STOPPING):
            member.pool.changed = True
        self._log(member, state.value, reason, now)

    def remove(self, member: Member, reason: str, now: float) -> None:
        del self.members[member.id]
        if member.pool is not None:
            del member.pool.members[member.id]
            member.pool.changed = True
        self._log(member, "gone", reason, now)

    def _log(self, member: Member, action: str, reason: str, now: float) -> None:
        self.changed.add(member.id)
        self.events.append(Event(self.age(now), member.id, action, reason, member.place or None))
