"""Killing the worst offender under memory pressure, before the kernel picks one in silence."""

import contextlib
from typing import NamedTuple

from ebbtide.hardware.measure import Cgroups
from ebbtide.model.resources import format_size

# Of a machine's or a cgroup's memory.
PRESSURE = 0.95
# A smaller worker is not the cause of the pressure, and its death would not relieve it.
SIGNIFICANT = 0.02


class Candidate(NamedTuple):
    worker: str
    pid: int
    asked: int  # The memory in its lease.
    busy: bool


class MemoryGuard:
    def __init__(self, declared: int | None) -> None:
        self._declared = declared
        self._cgroups = Cgroups()
        self._cgroup_limits = self._cgroups.memory_limits()
        self._kills = self._cgroups.kills()

    def explain(self, how: str) -> str:
        """How a worker ended, with the cause if the kernel was quicker than this guard."""
        if how.endswith("SIGKILL") and self._cgroups.kills() > self._kills:
            self._kills += 1
            return f"{how}, because the node ran out of memory"
        return how

    def victim(self, candidates: list[Candidate]) -> tuple[str, str] | None:
        """A worker to kill and the reason, if memory is short."""
        import psutil

        machine = psutil.virtual_memory()
        levels = [(machine.total - machine.available, machine.total)]
        levels += [(Cgroups.memory_in_use(f), limit) for f, limit in self._cgroup_limits.items()]
        tight = [(used, limit) for used, limit in levels if used > PRESSURE * limit]
        if not tight and self._declared is None:
            return None
        sizes: dict[Candidate, int] = {}
        for candidate in candidates:
            with contextlib.suppress(psutil.Error):
                info = psutil.Process(candidate.pid).memory_info()
                sizes[candidate] = info.rss - getattr(info, "shared", 0)
        if self._declared is not None and sum(sizes.values()) > self._declared:
            tight.append((sum(sizes.values()), self._declared))
        if not tight:
            return None
        used, limit = min(tight, key=lambda level: level[1])
        suspects = [c for c, size in sizes.items() if size > SIGNIFICANT * limit]
        if not suspects:
            return None
        worst = max(suspects, key=lambda c: (not c.busy, sizes[c] - c.asked))
        asked = format_size(worst.asked) if worst.asked else "none"
        return worst.worker, (
            f"its worker was killed because the node ran out of memory ({format_size(used)} of "
            f"{format_size(limit)} in use); it held {format_size(sizes[worst])} and had asked for "
            f"{asked}, so pass a larger memory= option"
        )
