"""One owner's demand for leases of one shape, or for the bundles of a group."""

import math

from msgspec import Struct

from ebbtide.model.shape import Shape, root_of
from ebbtide.scheduling.account import RequestKey
from ebbtide.scheduling.gangs import Gang
from ebbtide.scheduling.ledger import Ledger

# Work that has held nothing for this long takes a turn, and keeps what it gets for as long.
TURN_S = 1.0
REVIEW_S = TURN_S / 4  # How often claims are worked out again while time alone could change them.


class Request(Struct, eq=False):
    key: RequestKey
    shape: Shape
    unserved_since: float  # Meaningful while it holds no lease.
    serial: int  # Breaks ties by order of arrival.
    wanted: int = 0
    oldest_at: float = 0.0
    duration_s: float | None = None  # Unknown counts as long.
    lineage: tuple[int, ...] = ()
    borrowing: bool = False  # Its calls are getting on meanwhile, on their parent's CPU.
    gang: Gang | None = None  # What it lacks, in place of `shape`,
    whole: Gang | None = None  # and all that its group will then hold.
    protected_until: float = 0.0
    released_at: float = float("-inf")
    verdict: str | None = None  # Why it can never run, though a node is large enough.
    root: str = ""

    def __post_init__(self) -> None:
        self.root = root_of(self.key[0])

    def starving(self, ledger: Ledger, now: float) -> bool:
        """An actor or a group has nothing to get on with meanwhile, so its turn is at once."""
        patience = TURN_S if self.shape.kind == "task" else 0.0
        return self.key not in ledger.held and now >= self.unserved_since + patience

    @property
    def owner(self) -> str:
        return self.key[0]

    @property
    def length_s(self) -> float:
        """The longest that one of its calls is likely to take."""
        measured = math.inf if self.duration_s is None else 2 * self.duration_s
        return min(self.shape.timeout or math.inf, measured)

    @property
    def line(self) -> object:
        return (
            self.key
            if self.shape.kind == "task"
            else (self.root, self.gang or self.shape, self.whole)
        )

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.gang.shapes if self.gang else (self.shape,)

    def __str__(self) -> str:
        return str(self.gang or self.shape)
