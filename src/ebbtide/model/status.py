"""What the head tells people about the cluster."""

from enum import StrEnum

from msgspec import Struct

from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import Quotas


class Node(Struct, frozen=True):
    id: str
    type: str
    state: NodeState
    total: dict[str, float]
    free: dict[str, float]
    labels: dict[str, str]
    pid: int | None
    version: str | None  # Of ebbtide.
    manager: str | None
    virtual_cluster: str | None  # None for the default one.
    lent_by: str | None


class Waiting(Struct, frozen=True):
    client: str
    needs: str
    count: int
    seconds: float
    reason: str


class Manager(Struct, frozen=True):
    name: str
    min_nodes: int
    max_nodes: int
    nodes: int
    error: str | None  # Of the last launch, or of listing.
    connected: bool
    delay: str | None  # What its provider says that launches are waiting for.


class Token(Struct, frozen=True):
    name: str
    role: str
    id: str
    virtual_cluster: str | None
    weight: float


class Event(Struct, frozen=True):
    seconds: float  # Since the head started.
    node: str
    action: str
    reason: str
    virtual_cluster: str | None = None


class Actor(Struct, frozen=True):
    id: str
    title: str  # Its class, and its name if it has one.
    node: str | None
    state: str  # In a sentence.
    user: str


class Group(Struct, frozen=True):
    id: str
    strategy: str
    nodes: list[str | None]
    state: str
    user: str


class VirtualCluster(Struct, frozen=True):
    name: str
    nodes: Quotas  # The guarantee and the limit, by type.
    divisible: bool
    lend: bool
    revision: int
    members: list[str]  # The nodes that serve it or its jobs now,
    borrowed: list[str]  # and those of them that are on loan to it.
    lent: list[str]
    shortfall: dict[str, int]  # What it lacks of its guarantee,
    reason: str  # and why.


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def final(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.STOPPED)


class Job(Struct, frozen=True):
    id: str
    user: str
    command: list[str]
    virtual_cluster: str | None
    nodes: dict[str, int]  # Those that it has to itself, by type.
    state: JobState
    reason: str  # Why it waits, or how it ended.
    exit_code: int | None  # 128 plus the number, for a signal.
    submitted_at: float  # By the clock of whoever submitted it.
    node: str | None  # Where its command runs.


class LogPiece(Struct, frozen=True):
    offset: int
    data: bytes


class Status(Struct, frozen=True):
    nodes: list[Node]
    managers: list[Manager]
    waiting: list[Waiting]
    actors: list[Actor]
    groups: list[Group]
    virtual_clusters: list[VirtualCluster]
    jobs: list[Job]  # Those that have not ended.
    events: list[Event]
    clients: int  # Those that have asked for work, so no command or dashboard.
    epoch: int  # Rises each time that a head takes over the cluster.


class DrainReport(Struct, frozen=True):
    """What a drain moved, and what it cost."""

    node: str
    seconds: float
    handed_back: int  # Queued calls that went back to their callers.
    finished: int  # Running calls that were left to finish.
    interrupted: int  # Running calls that the deadline, or the node's death, cut off.
    moved: int  # Actors that were restored elsewhere.
    ended: int  # Actors and jobs that the deadline, or the node's death, ended.
