"""What ebbtide needs from an engine that starts machines. A provider holds no policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import Struct


class Launch(Struct, frozen=True):
    """How to start one node."""

    node: str  # Its name from birth to death. A provider's own handles stay inside it.
    command: list[str]
    secrets: dict[str, str]  # Environment variables that must stay out of logs and listings.


class Provider(ABC):
    """Every call may be slow, may fail after taking effect, and must be safe to repeat."""

    list_every_s = 5.0
    listing_lag_s = 0.0  # The longest that a listing can lag behind a launch.

    def watch(self, changed: Callable[[], None]) -> None:  # noqa: B027
        """Optionally call `changed` when a listing would show news. It is only ever a hint."""

    @abstractmethod
    async def launch(self, launch: Launch) -> None:
        """Start the node, or raise an error whose text says why not."""

    @abstractmethod
    async def list(self) -> dict[str, str | None]:
        """This manager's nodes: None for a live one, or how it ended. Raise if unsure.

        A node that has ended stays listed until `stop` clears it away.
        """

    @abstractmethod
    async def stop(self, node: str) -> None:
        """End the node and clear away what is left of it. An unknown node is no error."""
