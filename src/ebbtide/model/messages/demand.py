"""Between a client and the head: who it is, what it needs, and where to find that."""

from ebbtide.model.messages.base import Message, Part
from ebbtide.model.shape import Shape

DEMAND_BEAT_S = 0.5  # A client that has demand restates it this often.


class Hello(Message):
    client: str
    epoch: int = 0  # The latest that it has seen.
    routes: list[str] = []  # The nodes that it knows, if it is coming back.
    upload: str | None = None
    cluster: str | None = None  # The virtual one, if not that of its token.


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
