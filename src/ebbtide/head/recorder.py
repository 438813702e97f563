"""`head --record`: rows of demand, in the form that `simulate scaling` reads.

The head sees leases, not calls. A lease is a row, but while calls are queued behind it, it is cut
into rows as long as they are, each arriving when the oldest of them did.
"""

import csv
import logging
import time
from pathlib import Path

from ebbtide.model.resources import CPU, GPU, MEMORY, UNIT
from ebbtide.scheduling.account import Lease
from ebbtide.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

MAX_BYTES = 1024**3
MIN_CUT_S = 0.5


class Recorder:
    def __init__(self, path: Path, scheduler: Scheduler, now: float) -> None:
        self._file = path.open("a", newline="")
        self._writer = csv.writer(self._file)
        self._scheduler = scheduler
        self._scheduler.history = []
        self._began_at = self._cut_at = now
        self._epoch = time.time() - now
        self._open: dict[int, tuple[float, float]] = {}  # When each row arrived, and started.
        if not self._file.tell():
            self._writer.writerow(["arrival", "duration", CPU, GPU, MEMORY, "kind"])

    def write(self, now: float, last: bool = False) -> None:
        """At the `last`, what is still held is written too. The next head records the rest."""
        if (history := self._scheduler.history) is None:
            return
        try:
            for lease, asked_at, moment in history:
                if asked_at is None:
                    self._end_row(lease, moment)
                else:
                    self._open[lease.id] = asked_at, moment
            history.clear()
            for lease in self._scheduler.ledger.leases.values() if last else ():
                self._end_row(lease, now)
            if now >= self._cut_at and not last:
                self._cut(now)
            self._file.flush()
            if self._file.tell() > MAX_BYTES:
                raise OSError("it has reached 1 GiB, which is the limit")
        except OSError as error:
            log.warning("no longer recording in %s: %s", self._file.name, error)
            self._scheduler.history = None

    def _cut(self, now: float) -> None:
        self._cut_at = now + MIN_CUT_S / 5
        for request in self._scheduler.fronts():
            if request.shape.kind == "task" and request.duration_s is not None:
                cut_before = now - max(MIN_CUT_S, request.duration_s)
                for lease in self._scheduler.ledger.yielding.get(request.key, {}).values():
                    if self._row(lease)[1] <= cut_before:
                        self._end_row(lease, now)
                        self._open[lease.id] = min(now, request.oldest_at), now

    def _row(self, lease: Lease) -> tuple[float, float]:
        """A lease that an earlier head granted counts from this one's start."""
        return self._open.get(lease.id, (self._began_at, self._began_at))

    def _end_row(self, lease: Lease, now: float) -> None:
        (asked_at, since), shape = self._row(lease), lease.shape
        self._open.pop(lease.id, None)
        if lease.within is None:  # Otherwise its bundle has a row.
            times = f"{self._epoch + asked_at:.3f}", f"{now - since:.3f}"
            amounts = shape.amount(CPU) / UNIT, shape.amount(GPU) / UNIT, shape.amount(MEMORY)
            kind = "task" if shape.kind == "task" else "movable" if shape.movable else "actor"
            self._writer.writerow([*times, *amounts, kind])
