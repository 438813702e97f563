"""What the head tells people about the cluster."""

from msgspec import Struct

from ebbtide.model.nodes import NodeState


class Node(Struct, frozen=True):
    id: str
    type: str
    state: NodeState
    total: dict[str, float]
    free: dict[str, float]
    labels: dict[str, str]
    pid: int | None
    manager: str | None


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


class Event(Struct, frozen=True):
    seconds: float  # Since the head started.
    node: str
    action: str
    reason: str


class Actor(Struct, frozen=True):
    id: str
    title: str  # Its class, and its name if it has one.
    node: str | None
    state: str  # In a sentence.


class Group(Struct, frozen=True):
    id: str
    strategy: str
    nodes: list[str | None]
    state: str


class Status(Struct, frozen=True):
    nodes: list[Node]
    managers: list[Manager]
    waiting: list[Waiting]
    actors: list[Actor]
    groups: list[Group]
    events: list[Event]
    clients: int
    epoch: int  # Rises each time that a head takes over the cluster.


class DrainReport(Struct, frozen=True):
    """What a drain moved, and what it cost."""

    node: str
    seconds: float
    handed_back: int  # Queued calls that went back to their callers.
    finished: int  # Running calls that were left to finish.
    interrupted: int  # Running calls that the deadline, or the node's death, cut off.
    moved: int  # Actors that were restored elsewhere.
