"""`head --record`: a row for each lease that ends, in the form that `simulate scaling` reads."""

import csv
import logging
import time
from pathlib import Path

from ebbtide.model.resources import CPU, GPU, MEMORY, UNIT
from ebbtide.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

MAX_BYTES = 1024**3


class Recorder:
    def __init__(self, path: Path, scheduler: Scheduler) -> None:
        self._file = path.open("a", newline="")
        self._writer = csv.writer(self._file)
        self._scheduler = scheduler
        self._scheduler.history = []
        if not self._file.tell():
            self._writer.writerow(["arrival", "duration", CPU, GPU, MEMORY, "kind"])

    def write(self, now: float) -> None:
        if not (ended := self._scheduler.history):
            return
        epoch = time.time() - now
        try:
            for lease, asked_at, granted_at, ended_at in ended:
                if lease.within is None:  # Its bundle has a row.
                    shape, times = lease.shape, (epoch + asked_at, ended_at - granted_at)
                    amounts = (
                        shape.amount(CPU) / UNIT,
                        shape.amount(GPU) / UNIT,
                        shape.amount(MEMORY),
                    )
                    kind = (
                        "task" if shape.kind == "task" else "movable" if shape.movable else "actor"
                    )
                    self._writer.writerow([*(f"{n:.3f}" for n in times), *amounts, kind])
            ended.clear()
            self._file.flush()
            if self._file.tell() > MAX_BYTES:
                raise OSError("it has reached 1 GiB, which is the limit")
        except OSError as error:
            log.warning("no longer recording in %s: %s", self._file.name, error)
            self._scheduler.history = None
