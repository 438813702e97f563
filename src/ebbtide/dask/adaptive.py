"""Following Dask's demand."""

import math
from typing import Any

from distributed import Adaptive, Scheduler

from ebbtide.dask.fleet import Fleet


class Demand(Adaptive):
    """Only sets the fleet's target. Dask's own class stops workers that it failed to retire."""

    def __init__(
        self, cluster: Any, fleet: Fleet, scheduler: Scheduler, threads: int, **options: Any
    ) -> None:
        self._fleet, self._scheduler, self._threads = fleet, scheduler, threads
        self._lower_in_a_row = 0
        super().__init__(cluster, **options)

    async def adapt(self) -> None:
        target, joined = self._fleet.target, len(self._scheduler.workers)
        wanted = self._scheduler.adaptive_target(self.target_duration)
        if not joined:  # Dask then counts one thread to a worker.
            wanted = math.ceil(wanted / self._threads)
        elif wanted <= joined:
            # Not a call for more: Dask counts every busy worker, those that are leaving too.
            wanted = min(wanted, max(target, 1))
        self._lower_in_a_row = self._lower_in_a_row + 1 if wanted < target else 0
        if wanted > target or self._lower_in_a_row >= self.wait_count:
            target, self._lower_in_a_row = wanted, 0
        self._fleet.resize(int(max(self.minimum, min(target, self.maximum))))
