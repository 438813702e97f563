"""The actor that runs one Dask worker, in its lease's own process."""

# mypy: allow-untyped-calls

import asyncio
import time
from typing import Any

import dask.config
from distributed import Status, Worker
from distributed.utils import silence_logging_cmgr

import ebbtide

_LOOK_EVERY_S = 0.05
_UNSTARTED = ("waiting", "ready", "constrained")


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
        leased = int(ebbtide.context().resources.get("memory", 0))
        options.setdefault("memory_limit", leased or "auto")
        self._worker = Worker(scheduler, **options)
        await self._worker.start()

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
