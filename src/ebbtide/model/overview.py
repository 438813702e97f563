"""The cluster at a glance. Unlike `Status`, it stays small however large the cluster is."""

from msgspec import Struct, structs

from ebbtide.model.nodes import NodeState
from ebbtide.model.resources import MEMORY, format_size
from ebbtide.model.status import Actor, Event, Group, Job, Manager, Node, VirtualCluster, Waiting
from ebbtide.model.virtual import Quotas

MAX_ROWS = 1000
Amounts = dict[str, float]  # As users write them, with memory in bytes.


def format_amount(resource: str, amount: float) -> str:
    return format_size(amount) if resource == MEMORY else f"{round(amount, 2):,.12g}"


class Tally(Struct, frozen=True):
    """The nodes of one type, state and virtual cluster."""

    type: str
    state: NodeState
    virtual_cluster: str | None
    nodes: int
    idle: int  # Those that are ready and hold no lease.
    total: Amounts  # Nothing for nodes that are booting or stopping.
    used: Amounts


class Sample(Struct, frozen=True):
    seconds: float  # Since the head started.
    nodes: int
    total: Amounts
    used: Amounts
    wanted: Amounts  # By work that waits for room.
    launches: int = 0  # So far,
    drains: int = 0  # and those that have begun.


class Spending(Struct, frozen=True):
    """Since the head started, from launch to stop. Idle is the part that no lease held."""

    node_seconds: float = 0.0
    idle_node_seconds: float = 0.0
    cost: float = 0.0
    idle_cost: float = 0.0

    def plus(self, other: "Spending", times: float) -> "Spending":
        return Spending(
            node_seconds=self.node_seconds + times * other.node_seconds,
            idle_node_seconds=self.idle_node_seconds + times * other.idle_node_seconds,
            cost=self.cost + times * other.cost,
            idle_cost=self.idle_cost + times * other.idle_cost,
        )


class Stay(Struct, frozen=True):
    node: Node
    reason: str  # Why it has not left.


class ClusterSummary(Struct, frozen=True):
    """A `VirtualCluster` with its nodes counted, not listed."""

    name: str
    nodes: Quotas
    divisible: bool
    lend: bool
    revision: int
    members: int
    borrowed: int
    lent: int
    shortfall: dict[str, int]
    reason: str

    @classmethod
    def of(cls, cluster: VirtualCluster) -> "ClusterSummary":
        fields = structs.asdict(cluster)
        fields.update((name, len(fields[name])) for name in ("members", "borrowed", "lent"))
        return cls(**fields)


class Overview(Struct, frozen=True):
    """Each list that `counts` names has only its first rows, and its full length there.

    History, spending, launches and drains are kept for the whole, so a virtual cluster has none.
    """

    now: Sample
    history: list[Sample]  # Oldest first. Older samples are further apart.
    spending: Spending
    tallies: list[Tally]
    managers: list[Manager]
    virtual_clusters: list[ClusterSummary]  # Those below their guarantees come first.
    nodes: list[Stay]  # Those on their way out, then in, then held by actors or groups, then idle.
    waiting: list[Waiting]  # Longest first.
    actors: list[Actor]  # Those that wait come first, here and in the next two.
    groups: list[Group]
    jobs: list[Job]  # With the latest that have ended.
    events: list[Event]  # Latest first.
    counts: dict[str, int]
    clients: int  # As in `Status`.
    version: str  # The head's,
    other_versions: int  # and how many nodes have another.
    user: str  # Whoever asked,
    role: str  # what their token allows,
    virtual_cluster: str | None  # and the one that they are confined to.
