"""Between a node, its fork server and its workers."""

from ebbtide.model.messages.base import Message, Part, Welcome
from ebbtide.model.messages.calls import Call, Environment
from ebbtide.model.shape import Shape


class Seat(Part):
    """The lease that a worker runs under."""

    shape: Shape
    lineage: tuple[int, ...]  # The head's leases that its ancestors and it run under, in order.
    token: str = ""  # For the head,
    node_token: str = ""  # and for its own node.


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
