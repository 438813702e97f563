"""Which task is which node. It lives only in memory, and is rebuilt from ECS after a restart."""

import time
from typing import Any

from msgspec import Struct, field

from ebbtide.model.provision import Sighting, Stage
from ebbtide.providers.base import Site
from ebbtide.providers.ecs import states

KEEP_ENDED_S = 3600  # As long as ECS promises to.


class Entry(Struct):
    node: str
    sighting: Sighting = Sighting(Stage.QUEUED, "ECS does not show its task yet")
    since: float = field(default_factory=time.monotonic)  # First heard of, or seen to end.

    @property
    def ended(self) -> bool:
        return self.sighting.stage is Stage.ENDED

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.since


class Roster:
    def __init__(self, site: Site, lag_s: float) -> None:
        self._site = site
        self._lag_s = lag_s
        self._by_arn: dict[str, Entry] = {}

    def __contains__(self, node: str) -> bool:
        return any(entry.node == node for entry in self._by_arn.values())

    def launched(self, arn: str, node: str) -> None:
        self._by_arn.setdefault(arn, Entry(node))

    def described(self, task: dict[str, Any]) -> None:
        node = states.node_of(task)
        if task.get("startedBy") == self._site.owner and self._site.owns(node):
            entry = self._by_arn.setdefault(task["taskArn"], Entry(node))
            if not entry.ended:
                entry.sighting = states.sighting_of(task)
                if entry.ended:
                    entry.since = time.monotonic()

    def missing(self, arn: str) -> None:
        """ECS may deny a new task, even after it has shown it once."""
        if not self.is_new(arn):
            self._by_arn.pop(arn, None)

    def is_new(self, arn: str) -> bool:
        return arn in self._by_arn and self._by_arn[arn].age_s < self._lag_s

    def live_arns(self, node: str) -> list[str]:
        return [arn for arn, e in self._by_arn.items() if e.node == node and not e.ended]

    def to_describe(self, listed: list[str]) -> list[str]:
        """ListTasks hides a stopping task and may miss a new one, so known ones count too."""
        known = self._by_arn
        return [a for a in dict.fromkeys([*known, *listed]) if a not in known or not known[a].ended]

    def forget_old(self) -> None:
        self._by_arn = {
            arn: e for arn, e in self._by_arn.items() if not e.ended or e.age_s < KEEP_ENDED_S
        }

    def sightings(self) -> dict[str, Sighting]:
        # A client token expires, so a node could have two tasks. It lasts as long as either does.
        entries = sorted(self._by_arn.values(), key=lambda entry: not entry.ended)
        return {entry.node: entry.sighting for entry in entries}
