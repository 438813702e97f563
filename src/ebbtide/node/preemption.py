"""Leases that have been given notice: their calls can see that, and are cut off when it is up."""

from collections.abc import Iterable

from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command
from ebbtide.node.records import PostNotice, Worker


class Preemptions:
    def __init__(self, commands: list[Command]) -> None:
        self.deadlines: dict[int, float] = {}
        self.warned: set[str] = set()  # Workers.
        self._commands = commands

    @property
    def wake_at(self) -> float:
        return min(self.deadlines.values(), default=NEVER)

    def stated(self, recall: m.Recall, now: float) -> None:
        self.deadlines = {n: self.deadlines.get(n, now + recall.notice_s) for n in recall.preempt}

    def due(self, workers: Iterable[Worker], now: float) -> list[int]:
        """The leases to end now."""
        warned = {
            worker.id
            for worker in workers
            if worker.holder and worker.seat and worker.seat.lineage[-1] in self.deadlines
        }
        self._commands += (
            PostNotice(name, name in warned) for name in sorted(warned ^ self.warned)
        )
        self.warned = warned
        due = [lease for lease, deadline in self.deadlines.items() if deadline <= now]
        self.deadlines |= dict.fromkeys(due, NEVER)
        return due
