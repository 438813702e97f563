"""Between a client and a node."""

from enum import IntEnum

from ebbtide.model.messages.base import Message, Part
from ebbtide.model.messages.demand import Want

# A larger payload travels apart from its call, in pieces, so that it holds up nothing else.
INLINE_BYTES = 128 * 1024
MAX_CALLS_PER_MESSAGE = 1024
# A chunk of `map` starts no further item after this long, whatever its size.
CHUNK_CUTOFF_S = 0.04
UNKNOWN_ITEM = -1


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
