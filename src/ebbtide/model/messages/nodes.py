"""Between a node and the head."""

from ebbtide.model.messages.base import Message, Part
from ebbtide.model.messages.residents import Recipe
from ebbtide.model.messages.workers import Seat
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.resources import Needs
from ebbtide.model.shape import Shape

PREEMPTED = "it was preempted for work of higher priority"


class Proposal(Part):
    lease: int
    owner: str
    shape_id: int
    shape: Shape
    cards: Needs = ()
    within: int | None = None  # The bundle that it is cut from.
    lineage: tuple[int, ...] = ()
    token: str = ""  # For the clients that its work may make.


class StartActor(Message):
    lease: int
    concurrency: int
    recipe: Recipe
    seat: Seat | None = None  # Added by the node, for the worker.


class ActorStarted(Message):
    lease: int


class ActorDied(Message):
    lease: int
    reason: str
    final: bool  # Its constructor raised, so a restart would do no good.


class PackActor(Message):
    """Stop between calls and pickle the actor. It then waits, to be ended or resumed."""

    lease: int
    move: int  # The lease that it is to move to.


class ActorPacked(Message):
    lease: int
    move: int
    recipe: Recipe | None
    obstacle: str | None = None
    passing: bool = False  # The obstacle will go by itself.


class ResumeActor(Message):
    lease: int


class Holdings(Part):
    """All that a node has, for a head that it has been out of touch with."""

    seen: int
    leases: list[Proposal]
    unstarted: list[int]  # Actors whose recipe never came.
    started: list[int]
    deaths: list[ActorDied]  # The latest, which may have gone unheard.


class Join(Message):
    node: NodeInfo
    epoch: int = 0
    holdings: Holdings | None = None
    time_left_s: float | None = None


class Revoked(Message):
    """Every named token that is no longer good."""

    tokens: list[str]


class Fetch(Message):
    digest: str


class Upload(Message):
    digest: str
    archive: bytes | None


class Tally(Part):
    """Counts of calls since a node began to drain."""

    handed_back: int = 0
    finished: int = 0
    interrupted: int = 0
    running: int = 0
    ended: int = 0  # Actors that its deadline has ended.


class Loan(Part):
    """CPU of a waiting task or actor that its node has no use for, and passes up to the head."""

    lease: int
    depth: int
    cpu: int


class Heartbeat(Message):
    """`leases` is None when nothing has changed since the last heartbeat.

    A lease up to `seen` that is absent from `leases` was rejected or has ended.
    """

    manager: str | None
    seen: int
    leases: list[int] | None
    clock: float
    loans: list[Loan]
    drain: Tally | None = None
    empty: bool = False
    term: int = 0  # Of the last `Drain` or `Serve` that it has carried out.
    leaving: bool = False  # Its drain cannot be called off.
    cluster: str = ""


class Propose(Message):
    proposals: list[Proposal]


class Recall(Message):
    """All the leases that the node should end at the next gap between calls."""

    leases: list[int]
    preempt: list[int] = []  # Those of them to cut off, once they have had this notice:
    notice_s: float = 0.0


class EndLease(Message):
    """End an actor or a bundle now, with whatever runs in it."""

    lease: int
    reason: str
    moved: bool = False


class Amend(Message):
    """A bundle changes size, taking over the lease that reserved its growth."""

    lease: int
    shape: Shape
    cards: Needs
    absorbs: int | None


class Drain(Message):
    term: int  # Rises with each `Serve`.
    deadline_s: float | None
    final: bool


class Serve(Message):
    """The node stays, and takes leases again. To serve another cluster, it must drain first."""

    term: int
    cluster: str
    on_loan: bool
    deadline_s: float | None
    reason: str


class OwnerGone(Message):
    owner: str
