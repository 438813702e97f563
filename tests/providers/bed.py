"""What the conformance suite needs from a service, real or fake, behind its provider's back."""

from abc import ABC, abstractmethod


class Bed(ABC):
    """Made with a folder of its own for each test. It outlives any head or manager."""

    provider: str
    host = "127.0.0.1"  # Where its nodes can reach a head.
    refusal: str  # Part of the reason that users must be given after `refuse`.

    def __init__(self, folder):
        self.folder = folder
        self.env = {}  # For the processes of the head and the manager.

    @classmethod
    def lacks(cls):
        """Why it cannot run here, or None."""
        return None

    @abstractmethod
    def settings(self):
        """The end of a `[[manager]]` table for nodes of one CPU that run this Python and code.

        The name, provider, cpu, limits and timeouts have been written. It may add keys such as
        `memory` and `python`, and then the provider's own table. Six such nodes must fit at once,
        and they must see the test's folder.
        """

    def prepare(self, create_token):  # noqa: B027
        """The head is up, and nothing is launched. `create_token(name, role)` returns one."""

    @abstractmethod
    def held(self):
        """The id of each node that is queued, running or stopping, of any cluster, in a list."""

    @abstractmethod
    def kill(self, node):
        """Take a queued or running node away at once, leaving as little trace as can be."""

    @abstractmethod
    def evict(self, node):
        """Give the notice that the service gives before it takes a node away."""

    @abstractmethod
    def stall(self, on):
        """From now on, launches are accepted and never start. Off only affects later ones."""

    @abstractmethod
    def refuse(self, on):
        """From now on, launches are turned down, with `refusal` in the reason."""

    @abstractmethod
    def close(self):
        """End all that it holds, and undo `stall` and `refuse`."""
