"""How much CPU and memory this process may use, as the machine, a cgroup or Slurm has it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ebbtide.hardware import gpus
from ebbtide.model import resources
from ebbtide.model.resources import Amounts

_KILL_COUNTERS = ("memory.events", "memory.oom_control")


class Cgroups:
    """The limits of every cgroup that holds this process, under version 1 or 2."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._mount = root / "sys/fs/cgroup"
        self._paths: dict[str, str] = {}
        for line in _read(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            self._paths |= dict.fromkeys(controllers.split(","), path)

    def _folders(self, controller: str) -> Iterator[Path]:
        # A container may see its own cgroup as the root, so every ancestor is looked at.
        for name in {controller, ""} & self._paths.keys():
            path = Path(self._paths[name].lstrip("/"))
            yield from (self._mount / name / folder for folder in (path, *path.parents))

    def cpus(self) -> Iterator[float]:
        for folder in self._folders("cpu"):
            old = (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
            quota, period = _read(folder / "cpu.max").split() or old
            if quota.isdigit():
                yield int(quota) / int(period)

    def memory_limits(self) -> dict[Path, int]:
        limits = {
            folder: _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
            for folder in self._folders("memory")
        }
        physical = physical_memory()
        return {
            f: int(text) for f, text in limits.items() if text.isdigit() and int(text) < physical
        }

    def kills(self) -> int:
        """How many processes the kernel has killed for memory in this process's own cgroup."""
        files = (f / name for f in self._folders("memory") for name in _KILL_COUNTERS)
        lines = (line.split() for file in files for line in _read(file).splitlines())
        return next((int(line[1]) for line in lines if line[0] == "oom_kill"), 0)

    @staticmethod
    def memory_in_use(folder: Path) -> int:
        """Leaves out the file cache, which the kernel drops before it kills anything."""
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        cache = (stat.get(f"total_{n}", stat.get(n, 0)) for n in ("inactive_file", "active_file"))
        return int(used or 0) - sum(map(int, cache))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _slurm_memory() -> int:
    """What the job that this runs in was granted, or 0. Not every site puts that in a cgroup."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    if not (cpus := number("CPUS_ON_NODE")):  # The shell of `salloc` is outside its job.
        return 0
    by_gpu, by_cpu = number("MEM_PER_GPU") * number("GPUS_ON_NODE"), number("MEM_PER_CPU") * cpus
    return (by_gpu or number("MEM_PER_NODE") or by_cpu) * 2**20


def usable_memory(cgroups: Cgroups) -> int:
    physical = physical_memory()
    return min([physical, _slurm_memory() or physical, *cgroups.memory_limits().values()])


def capacity(
    cpu: object,
    gpu: object,
    memory: object,
    custom: object,
    nodes: int = 1,
    cgroups: Cgroups | None = None,
) -> Amounts:
    """What each of `nodes` nodes on this machine offers: as declared, or an equal part."""
    cgroups = cgroups or Cgroups()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if cpu is None:  # Never under one CPU, or no task of the default size could run.
        cpu = max(1, int(min([cores, *cgroups.cpus()]) / nodes))
    if memory is None:
        memory = usable_memory(cgroups) // nodes
    if gpu is None:
        gpu = len(gpus.detect()) // nodes
    total = resources.offer_of(cpu, gpu, memory, custom)
    gpus.device_ids(total)  # Refuses more than may be used.
    return total
