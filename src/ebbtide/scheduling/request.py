"""One owner's demand for leases of one shape."""

from msgspec import Struct

from ebbtide.model.shape import Shape
from ebbtide.scheduling.ledger import RequestKey

# Work that has held nothing for this long takes a turn, and keeps what it gets for as long.
TURN_S = 1.0


class Request(Struct, eq=False):
    key: RequestKey
    shape: Shape
    unserved_since: float  # Meaningful while it holds no lease.
    wanted: int = 0
    oldest_at: float = 0.0
    duration_s: float | None = None  # Unknown counts as long.
    protected_until: float = 0.0
    released_at: float = float("-inf")

    @property
    def owner(self) -> str:
        return self.key[0]
