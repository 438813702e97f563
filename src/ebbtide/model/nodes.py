"""Descriptions of nodes and of types of nodes."""

import re
from enum import StrEnum

from msgspec import Struct

from ebbtide.model.errors import Refused
from ebbtide.model.resources import Amounts

MAX_NODES = 100_000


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
    spare_nodes: int = 0
    priority: int = 0
    cost: float = 0.0  # Of a node for an hour.
    lifetime_s: float | None = None  # The longest call that a new node can take, once known.
    standalone: bool = False  # Its manager, or its machines, are apart from the head's.


class NodeInfo(Struct, frozen=True):
    """What a node says of itself. One that was started by hand has no id until it joins."""

    id: str | None
    type: str
    total: Amounts
    labels: dict[str, str]
    address: str
    pid: int
    pin: str = ""  # Of its certificate, if it listens beyond loopback.
    version: str = ""  # Of ebbtide.


def notice_s(lifetime_s: float) -> float:
    """How long before its time limit a node drains, at the latest."""
    return min(120.0, lifetime_s / 4)


def check_limits(minimum: int, maximum: int) -> None:
    if minimum > maximum:
        raise Refused(f"the minimum of {minimum} nodes is above the maximum of {maximum}")
    if maximum > MAX_NODES:
        raise Refused(f"a node type has at most {MAX_NODES:,} nodes, not {maximum:,}")


def check_type_name(name: str) -> None:
    """It starts the ids of its nodes, which must be valid as the names of pods and jobs."""
    if not re.fullmatch("[a-z0-9][a-z0-9-]{0,39}", name):
        raise ValueError(f"a node type's name is 1 to 40 of a-z, 0-9 and -, not {name!r}")
