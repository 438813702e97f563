"""What a piece of work needs. Work of one shape queues together."""

from typing import Literal

from msgspec import Struct

from ebbtide.model import resources
from ebbtide.model.resources import Needs

Placement = Literal["pack", "spread"]


class Shape(Struct, frozen=True, array_like=True, cache_hash=True):
    needs: Needs
    labels: tuple[tuple[str, str], ...] = ()
    node: str | None = None
    placement: Placement = "pack"
    priority: int = 0

    @property
    def threads(self) -> int:
        """How many threads numeric libraries may start under a lease of this shape."""
        return max(1, dict(self.needs).get(resources.CPU, 0) // resources.UNIT)

    def __str__(self) -> str:
        text = resources.describe(self.needs)
        if self.labels:
            text += " with " + ", ".join(f"label {key}={value}" for key, value in self.labels)
        return text if self.node is None else f"{text} on node {self.node}"
