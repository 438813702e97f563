"""The client's records of calls, and the commands that its machine gives about them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field, structs

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command
from ebbtide.model.options import Terms
from ebbtide.model.shape import Shape

# A chunk of `map` aims to run for this long: its overhead is small, and so is any imbalance.
CHUNK_S = 0.01
_CHUNK_GROWTH = 8


class Job(Struct, eq=False):
    """How large the chunks of one `map` should be."""

    size: int = 1

    def measured(self, items: int, seconds: float) -> None:
        fitting = int(CHUNK_S * items / (seconds + 1e-9))
        self.size = max(1, min(fitting, max(self.size, _CHUNK_GROWTH * items)))


class Task(Struct, eq=False, gc=False):
    call: m.Call
    terms: Terms
    handle: Any  # Whatever the shell settles.
    values: tuple[Any, ...]  # The function, then the call's other needs.
    job: Job | None = None
    offset: int = 0  # For `map`: the index in the whole input of the payload's first item.
    queue: "Queue | None" = None
    lane: "Lane | None" = None
    queued_at: float = 0.0
    turn: int = 0  # Its place in the order of submission.
    losses: int = 0
    evictions: int = 0
    solo: bool = False  # Its items run one to a call.
    blocked: bool = False  # A call to an actor that keeps its place while it waits for inputs.
    dead: bool = False  # Settled or cancelled. It may still lie in a queue or lane for a while.

    @property
    def items(self) -> int:
        return 1 if self.call.span is None else self.call.span[1] - self.call.span[0]

    def part(self, call_id: int, first: int, last: int) -> "Task":
        """Some of a chunk's items, counted from its start, as a task of their own."""
        assert self.call.span is not None
        start = self.call.span[0]
        call = structs.replace(self.call, id=call_id, span=(start + first, start + last))
        return structs.replace(self, call=call)


class Lane(Struct, eq=False):
    """What one node takes of one shape."""

    node: "Route"
    slots: int = 0
    window: int = 0
    borrowed: int = 0
    sent: dict[int, Task] = field(default_factory=dict)


class Whereabouts(Struct, eq=False):
    """What the client knows of an actor."""

    id: str
    watched: bool = False
    incarnation: int = 0
    node: str | None = None
    lease: int | None = None
    opened: int | None = None  # The lease whose node has been told of this client.
    served_by: int = -1  # The incarnation that calls were last sent to.
    mourned: int = -1  # The latest incarnation that is known to be dead.
    cause: str = ""
    untold: bool = False  # It has restarted, and no call has failed to show that.
    ended: m.Ended | None = None


class Queue(Struct, eq=False):
    id: int
    shape: Shape
    actor: Whereabouts | None = None
    tasks: deque[Task] = field(default_factory=deque)
    lanes: dict[str, Lane] = field(default_factory=dict)
    queued: int = 0  # Live calls in `tasks`, counting each item of a `map`.
    sent: int = 0
    stated: int = 0  # The count that the head last heard.
    lent_for: int = 0  # The count that its own node last heard.
    duration_s: float | None = None
    final: bool = False
    unfit: str | None = None
    unfit_since: float = NEVER

    def live(self) -> Iterator[Task]:
        return (task for task in self.tasks if not task.dead)

    @property
    def slots(self) -> int:
        slots = 0
        for lane in self.lanes.values():
            slots += lane.slots
        return slots

    @property
    def borrowed(self) -> int:
        return sum(lane.borrowed for lane in self.lanes.values())

    @property
    def busy(self) -> bool:
        sent = (task for lane in self.lanes.values() for task in lane.sent.values())
        return self.queued > 0 or any(not task.dead for task in sent)

    def put_back(self, tasks: list[Task]) -> None:
        """At the front, so that they keep their place."""
        for task in tasks:
            task.lane = None
            self.queued += task.items
        if self.actor is not None and tasks:  # Earlier calls may have come back before these.
            tasks, last = list(tasks), max(task.turn for task in tasks)
            while self.tasks and self.tasks[0].turn < last:
                tasks.append(self.tasks.popleft())
            tasks.sort(key=lambda task: task.turn)
        self.tasks.extendleft(reversed(tasks))


class Route(Struct, eq=False):
    """A node that the head has pointed the client to."""

    id: str
    address: str
    token: str
    term: int
    connected: bool = False
    local: bool = False  # Files can cross the connection.
    leaving: bool = False
    round_trip_s: float = 0.0
    known: set[int] = field(default_factory=set)  # Keys of the values that it holds.
    dial_at: float = NEVER
    failures: int = 0
    error: str | None = None
    # Calls that were lost with the connection and have no retry, until the head says why.
    doomed: list[Task] = field(default_factory=list)
    doom_at: float = NEVER


class Dial(Command):
    """Connect to a node. Answered by `connected` or `dial_failed`."""

    node: str
    address: str
    token: str


class Transfer(Command):
    node: str
    value: Any


class Release(Command):
    node: str
    keys: list[int]


class Submit(Command):
    node: str
    shape_id: int
    tasks: list[Task]
    brief: bool  # It is the only call in flight, and should be answered within microseconds.


class Settle(Command):
    tasks: list[Task]
    results: list[m.Done]


class Fail(Command):
    task: Task
    error: BaseException


class Requeued(Command):
    """These calls came back without having started."""

    tasks: list[Task]


class Warn(Command):
    text: str
