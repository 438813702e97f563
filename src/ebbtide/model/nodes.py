"""Descriptions of nodes and of types of nodes."""

from enum import StrEnum

from msgspec import Struct

from ebbtide.model.resources import Amounts

MAX_NODES = 100_000
# A type's name starts its nodes' ids, which must be valid as the names of pods and jobs.
TYPE_NAME = r"^[a-z0-9][a-z0-9-]{0,39}$"


class NodeState(StrEnum):
    """A node moves down this list, and may skip states."""

    BOOTING = "booting"  # Launched, not yet joined.
    READY = "ready"
    DRAINING = "draining"  # Takes no new leases; running calls finish.
    STOPPING = "stopping"  # Off the ledger, until its provider says that it is gone.


class NodeType(Struct, frozen=True):
    """What one manager's nodes offer, and how many it may run."""

    name: str
    total: Amounts
    labels: dict[str, str] = {}
    min_nodes: int = 0
    max_nodes: int = 1
    idle_timeout: float | None = None
    boot_timeout: float = 600.0


class NodeInfo(Struct, frozen=True):
    """What a node says of itself. One that was started by hand has no id until it joins."""

    id: str | None
    type: str
    total: Amounts
    labels: dict[str, str]
    address: str
    pid: int


def check_limits(minimum: int, maximum: int) -> None:
    if minimum > maximum:
        raise ValueError(f"the minimum of {minimum} nodes is above the maximum of {maximum}")
    if maximum > MAX_NODES:
        raise ValueError(f"a node type has at most {MAX_NODES:,} nodes, not {maximum:,}")
