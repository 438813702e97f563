"""Keeping as many leases as the target asks for. It all runs on the scheduler's event loop."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable
from typing import Any

import dask.config
from distributed import Scheduler

import ebbtide
from ebbtide.dask import retiring
from ebbtide.dask.lease import Lease
from ebbtide.dask.links import Links
from ebbtide.dask.worker import DaskWorker

logger = logging.getLogger("ebbtide.dask")

_RECONCILE_EVERY_S = 0.1
# A client waits for its calls when it shuts down, so none of ours stays open for longer.
_CALL_S = 1.0
_LONGEST_BACKOFF_S = 30
_LOSSES_TO_REPORT = 3


class Fleet:
    def __init__(
        self,
        client: ebbtide.Client,
        scheduler: Scheduler,
        links: Links,
        prefix: str,
        log_level: int,
        worker_options: dict[str, Any],
    ) -> None:
        self.target = 0
        self.leases: dict[str, Lease] = {}
        self.failure: Exception | None = None  # Why workers do not start.
        self._client, self._scheduler, self._links = client, scheduler, links
        self._log_level, self._worker_options = log_level, worker_options
        self._names = (f"{prefix}-{number}" for number in itertools.count())
        self._failures = 0
        self._launch_at = 0.0
        self._lives: set[asyncio.Task[None]] = set()
        self._ticking = asyncio.create_task(self._tick())

    def resize(self, target: int) -> None:
        self.target = target
        self._reconcile()

    async def close(self) -> None:
        """End every lease at once, whatever its worker is doing."""
        self.halt()
        for lease in self.leases.values():
            lease.over.set()
        await asyncio.gather(*self._lives)

    def halt(self) -> None:
        """Launch and retire no more."""
        self._ticking.cancel()

    async def _tick(self) -> None:
        while True:
            self._reconcile()
            await asyncio.sleep(_RECONCILE_EVERY_S)

    def _reconcile(self) -> None:
        if self._ticking.cancelling():
            return
        for lease in self.leases.values():
            if lease.started and lease.worker is None and not lease.committed:
                lease.over.set()  # Dask has dropped it, so it holds nothing that Dask knows of.
        usable = [
            lease
            for lease in self.leases.values()
            if not (lease.draining or lease.committed or lease.over.is_set())
        ]
        excess = len(usable) - (self.target or self._needs_an_heir())
        if excess > 0:
            usable.sort(key=self._cost_of_leaving)
        for place, lease in enumerate(usable):
            lease.surplus = place < excess
        if time.monotonic() >= self._launch_at:
            for name in itertools.islice(self._names, max(0, -excess)):
                self.failure = None
                self.leases[name] = lease = Lease(name, self._client, self._scheduler)
                life = asyncio.create_task(self._live(lease))
                self._lives.add(life)
                life.add_done_callback(self._lives.discard)

    def _needs_an_heir(self) -> bool:
        """Whether a fleet that aims for no workers must keep one, to take what the others hold."""
        holders = [lease for lease in self.leases.values() if lease.holds_work]
        return len(holders) > 1 or any(lease.draining or lease.committed for lease in holders)

    def _cost_of_leaving(self, lease: Lease) -> tuple[int, ...]:
        if (worker := lease.worker) is None:
            return (0, not lease.surplus)
        pinned = retiring.pinned(self._scheduler, worker) is not None
        return (1, pinned, not lease.surplus, bool(worker.processing), worker.nbytes)

    async def _live(self, lease: Lease) -> None:
        try:
            view = self._client.options(name=lease.name)
            lease.actor = await asyncio.to_thread(view.actor, DaskWorker)
            try:
                await _first_of(self._serve(lease), lease.over.wait())
            finally:
                lease.over.set()
                await lease.release()
        except Exception as error:
            self._note(lease, error)
        finally:
            del self.leases[lease.name]

    async def _serve(self, lease: Lease) -> None:
        if (host := await self._place(lease)) is None:
            return
        address, options = await self._links.admit(self._scheduler, host)
        options |= self._worker_options | {"name": lease.name}
        await lease.actor.start(address, dask.config.config, self._log_level, options)
        lease.started = True
        self._failures = 0
        await _first_of(self._watch(lease), self._retire_when_due(lease))

    async def _place(self, lease: Lease) -> str | None:
        """The host of the lease once it is granted, or None if it is no longer wanted."""
        while not lease.surplus:
            call = lease.actor.host()
            with contextlib.suppress(TimeoutError):
                return str(await asyncio.wait_for(call, _CALL_S))
        return None

    async def _watch(self, lease: Lease) -> None:
        while True:
            lease.draining = await lease.actor.draining(lease.draining, _CALL_S)

    async def _retire_when_due(self, lease: Lease) -> None:
        while not lease.committed:
            await asyncio.sleep(0 if lease.leaving and lease.worker else _RECONCILE_EVERY_S)
            await retiring.retire(lease, self.leases.values())

    def _note(self, lease: Lease, error: Exception) -> None:
        if _has_ended(self._client):  # Its leases went with it, and there can be no more.
            self.failure = error
            self.halt()
        elif lease.started:
            logger.warning("Dask worker %s was lost: %s", lease.name, error)
        else:
            logger.warning("Dask worker %s did not start: %s", lease.name, error)
            if time.monotonic() >= self._launch_at:  # A batch that fails together counts once.
                self._launch_at = time.monotonic() + min(2**self._failures, _LONGEST_BACKOFF_S)
                self._failures += 1
            # One lost actor may be a lost node, which the next launch puts right.
            if not isinstance(error, ebbtide.ActorLost) or self._failures >= _LOSSES_TO_REPORT:
                self.failure = error


def _has_ended(client: ebbtide.Client) -> bool:
    try:
        client.put(None)  # It sends nothing.
    except (RuntimeError, ebbtide.EbbtideError):
        return True
    return False


async def _first_of(*work: Awaitable[Any]) -> None:
    """Run until one of them returns or raises, and cancel the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
