"""The node's records of its clients and workers, and the commands that concern workers."""

from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Struct, field

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command, Peer

if TYPE_CHECKING:
    from ebbtide.node.port import Port

# Where a worker is in a chunk of `map`: the call's id, and the item.
Position = tuple[int, int]


class Fork(Command):
    """Start a worker. It can be sent messages at once; `ended` is its last event."""

    worker: str


class Kill(Command):
    worker: str


class Revoke(Command):
    """Take back the calls that a worker has not started. Answered by `revoked`."""

    worker: str


class PostDraining(Command):
    """Let running calls see whether the node is draining."""

    draining: bool


class PostNotice(Command):
    """Let one worker's call see whether it is about to be preempted."""

    worker: str
    given: bool


class Unpack(Command):
    """Put an upload where workers can import from it. Answered by `unpacked`."""

    digest: str
    archive: bytes


class Discard(Command):
    digest: str


class Share(Command):
    worker: str
    caller: str
    key: int
    data: Any


class Begin(Command):
    worker: str
    order: m.StartActor


class Dispatch(Command):
    worker: str
    work: m.Work


class Owner(Struct, eq=False):
    id: str
    peer: Peer | None = None  # None until it connects.
    attach: m.Attach | None = None
    values: dict[int, Any] = field(default_factory=dict)
    ports: dict[int, "Port"] = field(default_factory=dict)
    loaded: dict["Worker", set[int]] = field(default_factory=dict)  # Its values in each worker.
    ready: bool = True  # False until the code that it uploaded is here.
    goodbye_at: float | None = None


class Verdict(Struct):
    """Why a worker is to be killed. With `call`, only if it is still in that call."""

    outcome: m.Outcome
    reason: str
    call: int | None = None


class Outfit(NamedTuple):
    """What a worker is fixed to for life, since libraries read these settings once."""

    root: str
    threads: int
    cards: tuple[str, ...]


class Holder(Protocol):
    """What a worker works for: a lane of tasks, or an actor."""

    def heard(self, worker: "Worker", messages: list[Any], now: float) -> None: ...
    def revoked(self, worker: "Worker", unstarted: int, position: Position | None) -> None: ...
    def lost(
        self, worker: "Worker", how: str, unstarted: int, position: Position | None
    ) -> None: ...
    def condemn(self, worker: "Worker", verdict: Verdict) -> None: ...
    def audience(self) -> Peer | None:
        """Who is shown what the worker prints."""

    def flow(self, now: float) -> None: ...


class Worker(Struct, eq=False):
    id: str
    outfit: Outfit
    holder: Holder | None = None
    seat: m.Seat | None = None
    environment: m.Environment | None = None
    callers: dict[Owner, None] = field(default_factory=dict)  # Those whose values it holds.
    sent: deque[m.Call] = field(default_factory=deque)  # Unanswered tasks, in order.
    batches: int = 0
    answered: int = 0
    progress_at: float = 0.0  # When it last got work while idle, or answered.
    finished: int = 0  # Since the last review.
    deadline: float = NEVER
    stalled: bool = False
    revoking: bool = False
    ticketed: bool = False  # It has been sent calls since the last were taken back.
    cancelled: dict[int, bool] = field(default_factory=dict)  # Call to whether to kill for it.
    verdict: Verdict | None = None
    killed: bool = False
