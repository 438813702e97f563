"""What an operator prefers. The autoscaler works out what fits, and asks a policy the rest.

Add one with an entry point in the group `ebbtide.policies` that names a subclass of `Policy`.
"""

from ebbtide.model.nodes import NodeType
from ebbtide.model.plugins import find
from ebbtide.model.resources import CPU, UNIT

Rank = tuple[float, ...]


class Policy:
    """On demand: each type follows the work, within its limits, and the cheapest fit goes first.

    The methods are called in the head's passes, so they must be quick.
    """

    def size(self, kind: NodeType, minimum: int, maximum: int) -> tuple[int, int]:
        """The fewest and the most nodes of this type to have now, given its configured limits."""
        return minimum, maximum

    def rank(self, kind: NodeType) -> Rank:
        """Types of a lower rank are launched first, are filled first, and leave last."""
        return ()

    def may_remove(self, node: str, kind: NodeType) -> bool:
        """Whether this node may go, now that the autoscaler has no use for it."""
        return True


class Fixed(Policy):
    def size(self, kind: NodeType, minimum: int, maximum: int) -> tuple[int, int]:
        return maximum, maximum


class Waterfall(Policy):
    def rank(self, kind: NodeType) -> Rank:
        return -kind.priority, kind.cost * UNIT / kind.total.get(CPU, UNIT)


_BUILT_IN = {"on-demand": "Policy", "fixed": "Fixed", "waterfall": "Waterfall"}


def policy_named(name: str) -> Policy:
    built_in = {key: f"{__name__}:{value}" for key, value in _BUILT_IN.items()}
    return find(name, "policy", "ebbtide.policies", built_in, Policy)()
