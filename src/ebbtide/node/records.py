"""The node's records of its clients and workers, and the commands that concern workers."""

from collections import deque
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command, Peer
from ebbtide.model.shape import Shape

if TYPE_CHECKING:
    from ebbtide.node.lane import Lane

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
    """Let running calls see that the node is draining."""


class Share(Command):
    worker: str
    key: int
    data: Any


class Dispatch(Command):
    worker: str
    work: m.Work


class Owner(Struct, eq=False):
    id: str
    peer: Peer | None = None  # None until it connects.
    attach: m.Attach | None = None
    values: dict[int, object] = field(default_factory=dict)
    lanes: dict[int, "Lane"] = field(default_factory=dict)
    workers: dict[str, "Worker"] = field(default_factory=dict)
    goodbye_at: float | None = None


class Verdict(Struct):
    """Why a worker is to be killed. With `call`, only if it is still in that call."""

    outcome: m.Outcome
    reason: str
    call: int | None = None


class Worker(Struct, eq=False):
    id: str
    owner: Owner
    threads: int
    lane: "Lane | None" = None
    shape: Shape | None = None
    sent: deque[m.Call] = field(default_factory=deque)  # Unanswered, in order.
    loaded: set[int] = field(default_factory=set)
    batches: int = 0
    progress_at: float = 0.0  # When it last got work while idle, or answered.
    finished: int = 0  # Since the last review.
    deadline: float = NEVER
    stalled: bool = False
    revoking: bool = False
    ticketed: bool = False  # It has been sent calls since the last were taken back.
    proven: bool = False  # It has answered at least once.
    cancelled: dict[int, bool] = field(default_factory=dict)  # Call to whether to kill for it.
    verdict: Verdict | None = None
    killed: bool = False
