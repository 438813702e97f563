"""What a piece of work needs. Work of one shape queues together."""

import math
import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from ebbtide.model import resources
from ebbtide.model.resources import Needs

Placement = Literal["pack", "spread", "local"]
Strategy = Literal["pack", "spread", "strict_pack", "strict_spread"]
# A task's lease can be recalled between calls. The others are *resident*: they stay until ended.
Kind = Literal["task", "actor", "bundle"]

# Each level of nested work holds a process while it waits.
MAX_DEPTH = 256
ANY_OF = "\x1f"  # Joins the values of a label, of which a node needs any one.


class Shape(Struct, frozen=True, array_like=True, cache_hash=True, omit_defaults=True, gc=False):
    needs: Needs
    labels: tuple[tuple[str, str], ...] = ()
    node: str | None = None
    placement: Placement = "pack"
    priority: int = 0
    depth: int = 0  # How many tasks or actors lie between it and the root client.
    kind: Kind = "task"
    group: str | None = None
    bundle: int | None = None
    near: str | None = None  # For "local" placement: the node of whoever asked.
    timeout: float = 0.0  # Of each call, rounded up. Zero if it has none.
    cluster: str = ""  # The virtual one, which the head fills in.
    once: bool = False  # Its calls allow no retry.
    preemptible: bool = False
    confine: bool = False  # Its nested work goes in its group too.
    movable: bool = False
    warn: bool = True  # When actors or groups hold all the room that it could have.

    def amount(self, resource: str) -> int:
        for name, amount in self.needs:
            if name == resource:
                return amount
        return 0

    @property
    def threads(self) -> int:
        """How many threads numeric libraries may start under a lease of this shape."""
        return max(1, self.amount(resources.CPU) // resources.UNIT)

    def __str__(self) -> str:
        text = resources.describe(self.needs)
        if self.labels:
            text += " with " + ", ".join(
                f"label {key}={value.replace(ANY_OF, '|')}" for key, value in self.labels
            )
        if self.group is not None:
            text += (
                " in " + ("" if self.bundle is None else f"bundle {self.bundle} of ") + self.group
            )
        return text if self.node is None else f"{text} on node {self.node}"


def rounded_timeout(seconds: float | None) -> float:
    """Up to one of eight steps in each doubling, so that many timeouts make few shapes."""
    return 0.0 if seconds is None else 2 ** (math.ceil(8 * math.log2(max(1.0, seconds))) / 8)


def label_values(wanted: str) -> list[str]:
    return wanted.split(ANY_OF)


def has_label(labels: Mapping[str, str], key: str, wanted: str) -> bool:
    return (value := labels.get(key)) == wanted or value in label_values(wanted)


def is_job(root: str) -> bool:
    return re.fullmatch("job-[0-9a-f]{8}", root) is not None


def root_of(owner: str) -> str:
    """Nested clients, actors and groups are named ROOT/NAME, and count as their root's work."""
    return owner.partition("/")[0]
