"""One lease, and the Dask worker that bears its name."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.scheduler import WorkerState

import ebbtide

_STOP_PATIENCE_S = 2.0


@dataclass(eq=False)
class Lease:
    name: str
    client: ebbtide.Client
    scheduler: Scheduler
    actor: ebbtide.Actor = field(init=False)
    started: bool = False
    draining: bool = False  # Its node wants it gone.
    surplus: bool = False  # The cluster is larger than its target.
    committed: bool = False  # Dask is removing it, which cannot be called off.
    progress: str = ""  # What its retirement waits for.
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def leaving(self) -> bool:
        return self.draining or self.surplus or self.committed

    @property
    def worker(self) -> WorkerState | None:
        """Found by name each time, since a dead worker's address can pass to another."""
        worker = self.scheduler.workers.get(self.scheduler.aliases.get(self.name, ""))
        return worker if worker is not None and worker.name == self.name else None

    @property
    def holds_work(self) -> bool:
        return (worker := self.worker) is not None and bool(worker.has_what or worker.processing)

    async def release(self) -> None:
        if self.started:
            with contextlib.suppress(Exception):  # A courtesy: it may be dead, or stuck.
                await asyncio.wait_for(self.actor.stop(), _STOP_PATIENCE_S)
        # These mean that the actor or its owner has ended, and the lease with it.
        with contextlib.suppress(ebbtide.EbbtideError, RuntimeError):
            await asyncio.to_thread(self.client.kill, self.actor)
        if worker := self.worker:  # A dead node closes no connection, so Dask may not know.
            await self.scheduler.remove_worker(worker.address, stimulus_id=f"lost-{self.name}")
