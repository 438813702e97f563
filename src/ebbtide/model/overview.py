"""The cluster at a glance. Unlike `Status`, it stays small however large the cluster is."""

from msgspec import Struct

from ebbtide.model.nodes import NodeState
from ebbtide.model.status import Actor, Event, Group, Job, Manager, Node, VirtualCluster, Waiting

MAX_ROWS = 1000
Amounts = dict[str, float]  # As users write them, with memory in bytes.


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
    launches: int  # So far,
    drains: int  # and those that have begun.


class Spending(Struct, frozen=True):
    """Since the head started, from launch to stop. Idle is the part that no lease held."""

    node_seconds: float = 0.0
    idle_node_seconds: float = 0.0
    cost: float = 0.0
    idle_cost: float = 0.0


class Stay(Struct, frozen=True):
    node: Node
    reason: str  # Why it has not left.


class Overview(Struct, frozen=True):
    """Each list has its first rows, and `counts` has its full length under its name."""

    now: Sample
    history: list[Sample]  # Oldest first. Older samples are further apart.
    spending: Spending
    tallies: list[Tally]
    managers: list[Manager]
    virtual_clusters: list[VirtualCluster]
    nodes: list[Stay]  # Those on their way out, then in, then held by actors or groups, then idle.
    waiting: list[Waiting]  # Longest first.
    actors: list[Actor]  # Those that wait come first, here and in the next two.
    groups: list[Group]
    jobs: list[Job]  # With the latest that have ended.
    events: list[Event]  # Latest first.
    counts: dict[str, int]
    clients: int
    user: str  # Whoever asked,
    role: str  # and what their token allows.
