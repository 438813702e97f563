"""Every message that crosses a connection.

Control messages state what is true now rather than what has changed, so the next one repairs
whatever a stale one got wrong. Payloads are bytes that only a client or a worker ever opens.
"""

from enum import IntEnum
from typing import Any

from msgspec import Struct

from ebbtide.model.credentials import Role
from ebbtide.model.nodes import NodeInfo, NodeType
from ebbtide.model.options import Traits
from ebbtide.model.provision import Sighting
from ebbtide.model.resources import Needs
from ebbtide.model.shape import Shape, Strategy
from ebbtide.model.virtual import Quotas

# Raise this with any change to a message or to the meaning of one.
PROTOCOL = 2

# A larger payload travels apart from its call, in pieces, so that it holds up nothing else.
INLINE_BYTES = 128 * 1024
MAX_CALLS_PER_MESSAGE = 1024
# An actor's class and arguments, or its state when it moves, pass through the head in one message.
MAX_ACTOR_BYTES = 512 * 1024**2
MAX_UPLOAD_BYTES = 256 * 1024**2
MAX_LOG_BYTES = 4 * 1024**2
STOP_GRACE_S = 10.0  # For a job: from SIGTERM to SIGKILL.
# A chunk of `map` starts no further item after this long, whatever its size.
CHUNK_CUTOFF_S = 0.04
UNKNOWN_ITEM = -1
DEMAND_BEAT_S = 0.5  # A client that has demand restates it this often.
# Why a manager calls a node gone that it was told to keep, but has never seen.
NEVER_SEEN = "its provider does not know it"
PREEMPTED = "it was preempted for work of higher priority"


class Message(Struct, array_like=True, tag=True, tag_field="_", omit_defaults=True, gc=False):
    pass


class Part(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


# Between a client and the head


class Hello(Message):
    client: str
    epoch: int = 0  # The latest that it has seen.
    routes: list[str] = []  # The nodes that it knows, if it is coming back.
    upload: str | None = None
    cluster: str | None = None  # The virtual one, if not that of its token.


class Welcome(Message):
    id: str
    cluster: str
    epoch: int
    durable: bool  # Whether the head can come back, so that it is worth waiting for.
    heartbeat_s: float
    silence_s: float
    fit_timeout_s: float
    orphan_timeout_s: float
    token: str | None = None  # A node's own, to come back with,
    key: str = ""  # and the key that passes to it are derived from.


class Bye(Message):
    """The client is closing for good."""


class Want(Part):
    shape_id: int
    shape: Shape
    count: int  # Calls that are runnable or running.
    age_s: float  # How long the oldest queued one has waited.
    duration_s: float | None
    lineage: tuple[int, ...] = ()  # For nested work: the leases that its ancestors run under.
    borrowing: bool = False


class Demand(Message):
    wants: list[Want]
    keep_unfit: bool = False  # What the head has found infeasible stands too, as it was.


class Route(Message):
    """The client has a lease on this node, and should connect to it."""

    node: str
    address: str
    token: str = ""
    term: int = 0


class NodeGone(Message):
    node: str
    reason: str


class Unfit(Message):
    """The client's shapes that nothing could ever fit, each with the reason."""

    reasons: dict[int, str]
    final: list[int]  # Those that no new node could help.


class Forbidden(Message):
    """The client's shapes that its token does not allow, each with the reason."""

    reasons: dict[int, str]


class Contended(Message):
    """Others are waiting, so for a while the client should say at once when it needs less."""


class Notice(Message):
    text: str


class Question(Message):
    id: int


class GetStatus(Question):
    pass


class GetOverview(Question):
    rows: int = 50  # Of each list.
    history: bool = False
    match: str = ""  # Only nodes with this in their id, state or virtual cluster,
    skip: int = 0  # after this many of them.


class GetNodes(Question):
    pass


class WhyShape(Question):
    shape_id: int


class WhyNode(Question):
    node: str


class DrainNode(Question):
    node: str
    deadline_s: float | None
    again: bool = False  # It is asked anew after a reconnection, so the node may have left.


class SetLimits(Question):
    type: str
    minimum: int
    maximum: int


class AwaitMinimum(Question):
    """Answered once every node type has its minimum, or a launch has failed."""


class CreateToken(Question):
    """Only the hash of the new token's secret leaves the process that made it."""

    token: str
    role: Role
    verifier: bytes
    cluster: str = ""
    weight: float = 1.0


class ListTokens(Question):
    pass


class RevokeToken(Question):
    name: str


class HasUpload(Question):
    digest: str


class AddUpload(Question):
    digest: str
    archive: bytes


class Answer(Message):
    id: int
    value: Any = None
    error: str | None = None
    error_type: str = "Refused"


# Actors and groups, between a client and the head


class Recipe(Part):
    """How to make an actor: a call of its class, with every value that the call refers to."""

    creator: str
    environment: "Environment"
    function: int
    payload: bytes
    values: dict[int, bytes]
    asynchronous: bool = False  # For one that has moved: it is unpickled on an event loop.


class ActorInfo(Part):
    id: str
    title: str
    methods: list[str]


class CreateActor(Question):
    actor: ActorInfo
    shape: Shape
    traits: Traits
    fit_timeout_s: float | None
    lineage: tuple[int, ...]
    recipe: Recipe


class FindActor(Question):
    name: str


class KillActor(Question):
    actor: str


class WhyResident(Question):
    resident: str  # An actor or a group.


class Watch(Message):
    """Keep the client told where this actor or group is."""

    resident: str


class ActorAt(Message):
    """`lease` is None while it is nowhere. `cause` says what ended the last incarnation."""

    resident: str
    incarnation: int
    node: str | None
    lease: int | None
    cause: str | None


class Ended(Message):
    """An actor or a group is no more."""

    resident: str
    reason: str
    unschedulable: bool = False


class CreateGroup(Question):
    group: str
    bundles: list[Shape]
    strategy: Strategy
    detached: bool
    fit_timeout_s: float | None
    lineage: tuple[int, ...] = ()


class ResizeGroup(Question):
    group: str
    bundles: list[Shape]


class ClearGroup(Question):
    group: str
    keep: list[str]


class RemoveGroup(Question):
    group: str


class GroupAt(Message):
    resident: str
    bundles: list[Needs]  # As it will be once any resize is done.
    nodes: list[str | None]
    ready: bool
    refusal: str | None = None  # Why a resize was given up.


# Virtual clusters and jobs, between a client and the head


class CreateCluster(Question):
    name: str
    nodes: Quotas
    divisible: bool
    lend: bool
    reclaim_s: float


class UpdateCluster(Question):
    name: str
    nodes: Quotas | None
    revision: int | None = None
    lend: bool | None = None
    reclaim_s: float | None = None
    deadline_s: float | None = None


class RemoveCluster(Question):
    name: str
    force: bool
    again: bool = False


class ListClusters(Question):
    name: str | None


class SubmitJob(Question):
    runner: CreateActor
    command: list[str]
    nodes: dict[str, int]
    submitted_at: float


class ListJobs(Question):
    job: str | None


class StopJob(Question):
    job: str


class AwaitJob(Question):
    job: str
    or_stopping: bool


class ReadLog(Question):
    job: str
    offset: int
    follow: bool  # Wait for more, unless the job has ended.


class JobOutput(Question):
    job: str
    offset: int
    data: bytes


class JobExited(Question):
    job: str
    code: int
    reason: str


# Between a node and the head


class Holdings(Part):
    """All that a node has, for a head that it has been out of touch with."""

    seen: int
    leases: list["Proposal"]
    unstarted: list[int]  # Actors whose recipe never came.
    started: list[int]
    deaths: list["ActorDied"]  # The latest, which may have gone unheard.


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


class Heard(Message):
    """The `clock` of a heartbeat that arrived. A node that stops hearing this stops serving.

    A client or a manager sends one, and gets it back, to learn that the head is still there.
    """

    clock: float


class Proposal(Part):
    lease: int
    owner: str
    shape_id: int
    shape: Shape
    cards: Needs = ()
    within: int | None = None  # The bundle that it is cut from.
    lineage: tuple[int, ...] = ()
    token: str = ""  # For the clients that its work may make.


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


class StartActor(Message):
    lease: int
    concurrency: int
    recipe: Recipe
    seat: "Seat | None" = None  # Added by the node, for the worker.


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


class Dismiss(Message):
    reason: str
    planned: bool = False
    denied: bool = False


# Between a manager and the head


class Offer(Message):
    manager: str  # New with each process.
    epoch: int
    type: NodeType
    gone: dict[str, str]  # Nodes that the provider no longer holds, each with the reason.
    sightings: dict[str, Sighting] = {}  # Of those that are not plainly running.
    error: str | None = None  # Why the last listing failed.


class Orders(Message):
    """Every node of this manager that the head has a record of. Any other is an orphan."""

    start: dict[str, str]  # Each with its token.
    keep: list[str]  # Those that have joined.
    stop: list[str]
    again: list[str] = []  # Those to start that a manager has been told of before.


# Between a client and a node


class Environment(Part):
    cwd: bytes
    path: list[bytes]
    max_payload: int
    upload: str | None = None  # The digest of the client's uploaded code.


class Attach(Message):
    client: str
    environment: Environment
    round_trip_s: float
    worker: str | None = None  # For a nested client on its own node: the worker that it is in.
    takes_files: bool = False


class Lend(Message):
    """A nested client's task is waiting, and lends its CPU to these; None once it has resumed."""

    answered: int  # How many calls its worker had finished, which tells which task is meant.
    wants: list[Want] | None


class Open(Message):
    """Calls under this number are for the actor that has this lease."""

    shape_id: int
    lease: int


class Call(Part):
    id: int
    function: int  # The key of a value.
    payload: bytes
    needs: tuple[int, ...] = ()  # Keys of other values that it refers to.
    attempt: int = 1
    timeout_s: float | None = None
    span: tuple[int, int] | None = None  # For `map`: which items of the payload to run.

    @property
    def cutoff_s(self) -> float:
        """The latest that an item may start, counted from the start of the call."""
        if self.span is None or self.span[1] - self.span[0] == 1:
            return 0.0
        return min(CHUNK_CUTOFF_S, (self.timeout_s or 1.0) / 10)


class Calls(Message):
    shape_id: int
    calls: list[Call]


class Cancel(Message):
    shape_id: int
    calls: list[int]
    kill: bool


class Value(Message):
    """Without `data`, the value is the file that comes with the message."""

    key: int
    data: bytes | None


class Piece(Message):
    """Part of a large value, or of the large result of the call with this id.

    Without `data`, the whole result is the file that comes with the message.
    """

    key: int
    size: int
    offset: int
    data: memoryview
    caller: str = ""


class Forget(Message):
    keys: list[int]


class Shed(Message):
    """The node's cache is full. The client should forget those of these that no call is using."""

    keys: list[int]


class Outcome(IntEnum):
    RETURNED = 0
    RAISED = 1
    CRASHED = 2
    EVICTED = 3  # Cut off by a planned departure.
    TIMED_OUT = 4
    SHORTENED = 5  # A chunk is still running, and will not go past `items`.


class Done(Message):
    """`data` is a pickle, empty if that came in pieces, or the reason in words for a loss.

    For a chunk, `items` is how many ran or, after a loss, how many came before the guilty one
    (UNKNOWN_ITEM if none was running).
    """

    id: int
    outcome: Outcome
    data: bytes
    seconds: float = 0.0
    items: int = 0
    caller: str = ""  # From an actor, whose calls come from many clients.
    started_at: float = 0.0  # By the node's own clock.
    pid: int = 0


class Report(Message):
    """Results, unstarted calls handed back, and how many calls the node now takes at once."""

    shape_id: int
    done: list[Done]
    returned: list[int]
    slots: int
    window: int
    duration_s: float | None
    borrowed: int = 0  # The slots that are on loan from the client's own waiting task.


class Output(Message):
    stream: int
    data: bytes


class Leaving(Message):
    """The node has begun to drain, so losing it is no fault of the calls on it."""


class Goodbye(Message):
    """The node has answered every call that it started. Closing the link confirms receipt."""

    term: int


# Between a node, its fork server and its workers


class Setup(Message):
    node: str
    environment: Environment
    threads: int
    worker: str
    root: str
    gpu_ids: list[str] | None  # None on a node that has no GPU.
    terms: Welcome  # The head's, so that a client there can start while the head is away.


class Load(Message):
    """A value for the worker. Without `data`, it is the file that comes with the message."""

    caller: str
    key: int
    data: bytes | None
    takes_files: bool = False  # The caller does, for its results.


class Unload(Message):
    caller: str
    keys: list[int] | None  # None when the caller has gone.


class Seat(Part):
    """The lease that a worker runs under."""

    shape: Shape
    lineage: tuple[int, ...]  # The head's leases that its ancestors and it run under, in order.
    token: str = ""  # For the head,
    node_token: str = ""  # and for its own node.


class Work(Message):
    batch: int
    caller: str
    seat: Seat | None  # None when it is the same as for the last batch.
    calls: list[Call]


class Started(Message):
    """Sent only for a call with a timeout, once its code is loaded."""


class Listening(Message):
    address: str  # For the clients that its tasks make.
    host: str  # As other machines know this one.


class ForkWorker(Message):
    worker: str
    cell: int


class KillWorker(Message):
    worker: str


class WorkerForked(Message):
    worker: str
    pid: int


class WorkerEnded(Message):
    worker: str
    how: str


def all_messages(base: type[Message] = Message) -> list[type[Message]]:
    return [kind for child in base.__subclasses__() for kind in (child, *all_messages(child))]
