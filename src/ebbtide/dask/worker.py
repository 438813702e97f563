"""The actor that runs one Dask worker, in its lease's own process."""

# mypy: allow-untyped-calls

import asyncio
import os
import time
from typing import Any

import dask.config
from distributed import Status, Worker
from distributed.utils import silence_logging_cmgr
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

import ebbtide

_LOOK_EVERY_S = 0.05
_UNSTARTED = ("waiting", "ready", "constrained")
_THREAD_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")


class DaskWorker:
    _worker: Worker

    def __init__(self) -> None:
        self._stopping = False
        self._watched = asyncio.Lock()

    async def host(self) -> str:
        return ebbtide.context().host

    async def start(
        self, scheduler: str, config: dict[str, Any], log_level: int, options: dict[str, Any]
    ) -> None:
        dask.config.update(dask.config.config, config)
        self._quiet = silence_logging_cmgr(log_level)
        self._quiet.__enter__()
        leased = ebbtide.context().resources
        options.setdefault("memory_limit", int(leased.get("memory", 0)) or "auto")
        self._worker = Worker(scheduler, **options)
        _limit_library_threads(max(1, int(leased.get("cpu", 0)) // self._worker.state.nthreads))
        try:
            await self._worker.start()
        except TimeoutError:
            raise ebbtide.ConfigError(
                f"a Dask worker on {ebbtide.context().host} did not join the scheduler at "
                f"{scheduler} in {self._worker.death_timeout} s: nodes must reach it directly. "
                "Pass another host=, or a longer death_timeout in worker_options"
            ) from None

    async def draining(self, known: bool, patience_s: float) -> bool:
        """Whether it must leave. Answers once that differs from `known`, or patience runs out."""
        end = time.monotonic() + patience_s
        async with self._watched:
            while ebbtide.context().draining == known and time.monotonic() < end:
                if self._stopping:
                    break
                await asyncio.sleep(_LOOK_EVERY_S)
        return ebbtide.context().draining

    async def unstarted(self) -> list[Any] | None:
        """The keys of tasks that will never start here, or None while some still could."""
        if self._worker.status is not Status.closing_gracefully:
            return None
        return [key for key, task in self._worker.state.tasks.items() if task.state in _UNSTARTED]

    async def stop(self) -> None:
        """Run the teardown of plugins, and remove spilled data."""
        self._stopping = True
        async with self._watched:  # A call left open would count as one that a drain cut off.
            await self._worker.close(executor_wait=False, reason="lease-ended")


def _limit_library_threads(count: int) -> None:
    """Otherwise each of the worker's threads would start one for every CPU of the lease."""
    os.environ.update({f"{library}_NUM_THREADS": str(count) for library in _THREAD_LIBRARIES})
    threadpool_limits(count)  # Dask has loaded NumPy already.
