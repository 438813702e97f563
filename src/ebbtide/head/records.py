"""What the head stores. This is a file format: changing it needs a migration in the store.

Everything else, the leases of tasks above all, is rebuilt from what nodes and clients say.
"""

from typing import get_args

from msgspec import Struct

from ebbtide.model.credentials import Principal, Role
from ebbtide.model.machine import Command
from ebbtide.model.messages import ActorInfo, CreateActor, Recipe
from ebbtide.model.nodes import NodeInfo, NodeState, NodeType
from ebbtide.model.options import Traits
from ebbtide.model.shape import Shape, Strategy
from ebbtide.model.status import JobState
from ebbtide.model.virtual import DEFAULT, VirtualCluster
from ebbtide.scaling.fleet import Purpose
from ebbtide.scheduling.account import Lease


class Cluster(Struct):
    id: str
    secret: str  # What the tokens of nodes and tasks are derived from.
    nodes: int = 0  # How many ids have been given out.
    certificate: str = ""  # With its key, in PEM.


class Node(Struct):
    state: NodeState
    reason: str
    pool: NodeType | None
    info: NodeInfo | None
    token: str
    deadline_s: float | None
    probed: bool
    purpose: Purpose = Purpose.STOP
    term: int = 0
    cluster: str = DEFAULT
    heading: str = DEFAULT
    lender: str | None = None


class Token(Struct):
    role: Role
    verifier: bytes
    revoked: bool = False
    cluster: str = DEFAULT  # It is confined to any other.
    weight: float = 1.0


class Resident(Struct):
    root: str
    token: str
    role: Role
    fit_timeout_s: float


class Actor(Resident):
    info: ActorInfo
    shape: Shape
    traits: Traits
    upload: str | None
    incarnation: int
    cause: str | None
    lease: Lease | None
    started: bool
    packed: bool
    fence: tuple[str, str | None] | None  # A lost node where it may be running, and its address.
    spared: int = 0


class Group(Resident):
    serial: int
    strategy: Strategy
    shapes: list[Shape]
    target: list[Shape] | None
    bundles: dict[int, Lease]
    leaving: list[Lease]


class Job(Struct):
    serial: int
    principal: Principal
    command: list[str]
    nodes: dict[str, int]
    submitted_at: float
    runner: CreateActor | None  # Until that has been made.
    state: JobState = JobState.WAITING
    reason: str = ""
    exit_code: int | None = None


class State(Struct):
    """Each field is a kind of record, by key."""

    cluster: dict[str, Cluster] = {}
    node: dict[str, Node] = {}
    token: dict[str, Token] = {}
    actor: dict[str, Actor] = {}
    recipe: dict[str, Recipe] = {}
    group: dict[str, Group] = {}
    upload: dict[str, bytes] = {}
    type: dict[str, NodeType] = {}  # Those whose managers may be away when a head starts.
    virtual: dict[str, VirtualCluster] = {}
    job: dict[str, Job] = {}
    log: dict[str, bytes] = {}  # By JOB OFFSET.


KINDS = {kind: get_args(table)[1] for kind, table in State.__annotations__.items()}
Change = tuple[str, str, object]  # Kind, key, and the record or None to delete it.


class Commit(Command):
    """Always the first command of a pass, so that nothing is sent before it is stored."""

    changes: list[Change]
