"""Published policies that plug in where ours go, to check the replays against their figures."""

import math

from ebbtide.model.resources import CPU, GPU, UNIT, Needs
from ebbtide.model.shape import Shape
from ebbtide.scheduling import placement
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.mix import Mix
from ebbtide.scheduling.scheduler import Scheduler


def use_best_fit(scheduler: Scheduler) -> None:
    """The node that is left with the least, of the 128 CPUs and 8 GPUs that the largest has."""

    def best_fit(
        fitting: list[Account], shape: Shape, root: str, rooms: placement.Rooms, mix: Mix
    ) -> tuple[Account, Needs] | None:
        def score(account: Account) -> tuple[int, str]:
            cpu, gpu = ((account.free.get(r, 0) - shape.amount(r)) / UNIT for r in (CPU, GPU))
            return -int(100 * (1 - 0.5 * cpu / 128 - 0.5 * gpu / 8)), account.node

        best = min(fitting, key=score, default=None)
        return (best, placement.cards_for(shape, best.free)) if best else None

    scheduler.search.choose = best_fit


class Easy:
    """First come, first served, and others may start early if that does not delay the first."""

    look_again_s: float | None = None

    def __init__(self, processors: int) -> None:
        self._processors = processors
        self._waiting: dict[int, tuple[int, float]] = {}
        self._running: dict[int, tuple[float, int]] = {}

    def submit(self, job: int, size: int, requested_s: float | None, now: float) -> None:
        self._waiting[job] = size, requested_s or math.inf

    def finish(self, job: int, now: float) -> None:
        del self._running[job]

    def start(self, now: float) -> list[int]:
        free = self._processors - sum(size for end, size in self._running.values() if end > now)
        started, shadow, extra = [], None, 0
        for job, (size, estimate) in list(self._waiting.items()):
            if shadow is None and size > free:
                shadow, extra = self._reserve(size, free, now)
            elif size <= free and (shadow is None or now + estimate <= shadow or size <= extra):
                extra -= size * (shadow is not None and now + estimate > shadow)
                free -= size
                del self._waiting[job]
                self._running[job] = now + estimate, size
                started.append(job)
        return started

    def _reserve(self, size: int, free: int, now: float) -> tuple[float, int]:
        shadow = now
        for end, held in sorted(ending for ending in self._running.values() if ending[0] > now):
            if free >= size and end > shadow:
                break
            shadow, free = end, free + held
        return shadow, free - size
