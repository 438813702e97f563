"""Between a manager and the head."""

from ebbtide.model.messages.base import Message
from ebbtide.model.nodes import NodeType
from ebbtide.model.provision import Sighting

# Why a manager calls a node gone that it was told to keep, but has never seen.
NEVER_SEEN = "its provider does not know it"


class Offer(Message):
    manager: str  # New with each process.
    epoch: int
    type: NodeType
    gone: dict[str, str]  # Nodes that the provider no longer holds, each with the reason.
    sightings: dict[str, Sighting] = {}  # Of those that are not plainly running.
    error: str | None = None  # Why the last listing failed.


class Orders(Message):
    """Every node of this manager that the head has a record of. Any other is an orphan."""

    start: dict[str, str]  # Each with its token.
    keep: list[str]  # Those that have joined.
    stop: list[str]
    again: list[str] = []  # Those to start that a manager has been told of before.
