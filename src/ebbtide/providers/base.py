"""What ebbtide needs from an engine that starts machines."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from msgspec import Struct

from ebbtide.model.provision import Cadence, Sighting


class LaunchRefused(Exception):
    """The service said no, and certainly holds nothing for this node. The text says why."""


class Throttled(Exception):
    """The service asked for fewer calls. The same call is made again later."""


class Site(Struct, frozen=True):
    """The nodes that one provider is in charge of."""

    owner: str  # TYPE-CLUSTER: at most 47 of a-z, 0-9 and -. Its nodes' ids are OWNER-NUMBER.
    cpu: float
    gpu: float = 0.0
    memory: int | None = None  # In bytes, if it was declared.
    max_nodes: int = 1
    trial: bool = False  # For `manager check`: the cluster holds nothing, and ends at once.
    fresh: bool = False  # No manager has run for this cluster before.

    def owns(self, node: str) -> bool:
        owner, _, number = node.rpartition("-")
        return owner == self.owner and number.isascii() and number.isdecimal()


class Launch(Struct, frozen=True):
    """How to start one node."""

    node: str  # Its name from birth to death: at most 63 of a-z, 0-9 and -.
    command: list[str]  # The same at every attempt. It holds users' text, and no secret.
    secrets: dict[str, str]  # Environment variables that must stay out of logs and listings.
    again: bool = False  # An earlier attempt may have taken effect.


class NoSettings(Struct, forbid_unknown_fields=True):
    pass


class Provider(ABC):
    """Every call may be slow, may fail after taking effect, and must be safe to repeat.

    Calls run on the head's event loop, so none may block. The manager paces, retries and times
    them out. Any error but `LaunchRefused` and `Throttled` means that the outcome is unknown.
    """

    # The `[manager.NAME]` table. A `Path` in it is relative to the config file.
    Settings: ClassVar[type[Struct]] = NoSettings
    default_python: ClassVar[str] = "python3"  # On the node.
    cadence = Cadence()

    def __init__(self, settings: Any, site: Site) -> None:
        """Raise ValueError for settings that cannot work. Start nothing, and call no service."""
        self.site = site

    async def check(self) -> None:
        """Raise, saying why, unless the credentials and settings look good to the service."""
        await self.list()

    async def watch(self, changed: Callable[[], None]) -> None:  # noqa: B027
        """Call `changed` when a listing would show news. It is restarted if it raises."""

    @abstractmethod
    async def launch(self, launch: Launch) -> None:
        """Start the node, unless it exists."""

    @abstractmethod
    async def list(self) -> dict[str, Sighting]:
        """Every node of the site, by id, and no other. Raise rather than give a part.

        One that has ended may stay listed for as long as the service remembers it.
        """

    @abstractmethod
    async def stop(self, node: str) -> None:
        """Have the node ended, and what is left of it cleared away. It need not wait for that.

        The node has been drained and is exiting by itself, or has never joined, or has ended.
        One that the service does not hold is no error.
        """

    async def close(self) -> None:  # noqa: B027
        """Let go of connections and helper processes. The nodes go on."""
