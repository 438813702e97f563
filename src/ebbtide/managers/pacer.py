"""Keeping one kind of call within a service's limits."""

from ebbtide.model.machine import NEVER
from ebbtide.model.provision import Cadence

FIRST_PAUSE_S = 0.1
MAX_PAUSE_S = 30.0


class Pacer:
    def __init__(self, cadence: Cadence) -> None:
        self._interval_s = 1 / cadence.calls_per_s
        self._burst_s = (cadence.burst - 1) * self._interval_s
        self._free = cadence.parallel_calls
        self._next_at = self._paused_until = -NEVER
        self._pause_s = 0.0

    @property
    def ready_at(self) -> float:
        return max(self._next_at, self._paused_until) if self._free else NEVER

    def began(self, now: float) -> None:
        self._free -= 1
        self._next_at = max(self._next_at, now - self._burst_s) + self._interval_s

    def ended(self, throttled: bool, now: float) -> None:
        self._free += 1
        if not throttled:
            self._pause_s = 0.0
        elif now >= self._paused_until:  # Calls that are throttled together count once.
            self._pause_s = min(MAX_PAUSE_S, 2 * self._pause_s or FIRST_PAUSE_S)
            self._next_at = self._paused_until = now + self._pause_s
