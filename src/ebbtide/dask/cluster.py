"""The cluster that `distributed.Client` connects to."""

# mypy: allow-untyped-calls

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from dask.utils import parse_timedelta
from distributed import Adaptive, Scheduler, Status, rpc
from distributed.deploy.cluster import Cluster as DaskCluster
from distributed.exceptions import WorkerStartTimeoutError
from distributed.utils import silence_logging_cmgr

import ebbtide
from ebbtide.dask.adaptive import Demand
from ebbtide.dask.fleet import Fleet
from ebbtide.dask.links import LOOPBACK, PRIVATE_HTTP, Links

# Changing these would untie a worker from its lease, or open a link to strangers.
_OUR_OPTIONS = frozenset(
    ("name", "host", "interface", "protocol", "security", "contact_address", "dashboard_address")
)
_OUR_TRAITS: dict[str, Any] = {
    "leaves_on_drain": True,
    "concurrency": 8,
    "restarts": 0,
    "movable": False,
    "detached": False,
}
# Dask's worker would try for ever, and hold its lease and its node meanwhile.
_JOIN_PATIENCE_S = 60


class Cluster(DaskCluster):
    """A Dask scheduler in this process, whose workers are leases of `client`.

    Each worker leases `cpu`, `memory` and any other options of `client`, and has a thread for each
    CPU. `host` is where nodes reach this machine, if the route to the first node does not tell.
    Links beyond loopback always use TLS, and with `tls` those on loopback do too.
    """

    _adaptive: Any
    scheduler_comm: Any

    def __init__(
        self,
        client: ebbtide.Client,
        cpu: float = 1,
        *,
        memory: int | str | None = None,
        n_workers: int = 0,
        host: str | None = None,
        tls: bool = False,
        silence_logs: int = logging.WARNING,
        worker_options: Mapping[str, Any] | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(client, ebbtide.Client):
            raise TypeError(f"expected an ebbtide.Client, not {client!r}")
        _check_count(n_workers, "n_workers")
        self._client = client.options(cpu=cpu, **_OUR_TRAITS)
        if memory is not None:
            self._client = self._client.options(memory=memory)
        defaults = {"nthreads": max(1, int(cpu)), "death_timeout": _JOIN_PATIENCE_S}
        self._worker_options = defaults | _own(worker_options, "worker")
        self._scheduler_options = _own(scheduler_options, "scheduler")
        self._links = Links(host, tls)
        self._log_level = silence_logs
        self._closing: asyncio.Task[None] | None = None
        self.security = self._links.security
        super().__init__()
        self._undo = contextlib.ExitStack()
        try:
            self._loop_runner.start()
            self._undo.callback(self._loop_runner.stop)
            self._undo.enter_context(silence_logging_cmgr(silence_logs))
            self.sync(self._start)
            self.scale(n_workers)
        except BaseException:
            self.status = Status.closed
            self._undo.close()
            raise

    def scale(self, n: int) -> None:
        """Aim for `n` workers, and stop adapting. It returns before they have come or gone."""
        _check_count(n, "n")
        self._check_open()
        self._on_loop(self._scale, n)

    def adapt(  # type: ignore[override]
        self,
        *,
        minimum: int = 0,
        maximum: float = math.inf,
        interval: str | float | None = None,
        wait_count: int | None = None,
        target_duration: str | float | None = None,
    ) -> Adaptive:
        """Follow Dask's demand. The arguments mean what they do to `distributed.Adaptive`."""
        _check_count(minimum, "minimum")
        if maximum != math.inf:
            _check_count(maximum, "maximum")
        if minimum > maximum:
            raise ValueError(f"minimum ({minimum}) is above maximum ({maximum})")
        self._check_open()
        demand = Demand(
            self,
            self._fleet,
            self.scheduler,
            self._worker_options["nthreads"],
            minimum=minimum,
            maximum=maximum,
            interval=interval,
            wait_count=wait_count,
            target_duration=target_duration,
        )
        self._on_loop(self._follow, demand)
        return demand

    @property
    def workers(self) -> dict[str, ebbtide.Actor]:
        """The actor that holds each lease, by the name that it shares with its Dask worker."""
        leases = self._fleet.leases.copy()
        return {name: lease.actor for name, lease in leases.items() if hasattr(lease, "actor")}

    def why(self) -> dict[str, str]:
        """For each lease, where it is or what it waits for, and what keeps it from leaving."""
        reasons = {}
        for name, lease in self._fleet.leases.copy().items():
            with contextlib.suppress(AttributeError, ebbtide.NotFound):  # Just begun, or ended.
                reasons[name] = lease.progress or self._client.why(lease.actor)
        return reasons

    def close(self, timeout: float | None = None) -> Any:
        """Stop the scheduler and free every lease. Results that were not fetched are gone."""
        closing = super().close(timeout)
        if not self.asynchronous:
            self._undo.close()
        return closing

    def _on_loop(self, change: Any, *args: Any) -> None:
        if self.asynchronous:
            self.scheduler.loop.add_callback(change, *args)
        else:
            self.sync(change, *args)

    def _check_open(self) -> None:
        if self.status is not Status.running:
            raise RuntimeError("this Dask cluster is closed")

    async def _start(self) -> None:
        self.scheduler = Scheduler(
            host=LOOPBACK,
            protocol="tls",
            security=self.security,
            dashboard_address=PRIVATE_HTTP,
            **self._scheduler_options,
        )
        await self.scheduler.start()
        self.scheduler_comm = rpc(
            self.scheduler.address, connection_args=self.security.get_connection_args("client")
        )
        self._fleet = Fleet(
            self._client,
            self.scheduler,
            self._links,
            f"dask-{self.name}",
            self._log_level,
            self._worker_options,
        )
        await super()._start()
        self._orphan_watch = asyncio.create_task(self._end_with_the_scheduler())

    async def _end_with_the_scheduler(self) -> None:
        """It can also be stopped by `distributed.Client.shutdown`, or by its `idle_timeout`."""
        await self.scheduler.finished()
        await self._close()

    async def _scale(self, n: int) -> None:
        await self._follow(None)
        self._fleet.resize(n)

    async def _follow(self, demand: Demand | None) -> None:
        if self._adaptive is not None:
            self._adaptive.stop()
        self._adaptive = demand
        if demand is not None:
            await demand.adapt()

    async def _wait_for_workers(self, n_workers: int = 0, timeout: Any = None) -> None:
        end = time.monotonic() + (parse_timedelta(timeout) if timeout else math.inf)
        while (running := len(self.scheduler.running)) < n_workers:
            self._check_open()
            if self._fleet.failure is not None:
                raise self._fleet.failure
            if time.monotonic() > end:
                error = WorkerStartTimeoutError(running, n_workers, timeout)
                for name, reason in (await asyncio.to_thread(self.why)).items():
                    error.add_note(f"{name}: {reason}")
                raise error
            await asyncio.sleep(0.01)

    async def _close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close_once())
        await asyncio.shield(self._closing)

    async def _close_once(self) -> None:
        self._fleet.halt()
        try:
            await super()._close()
            await self.scheduler.close(reason="cluster-closed")
        finally:
            await self._fleet.close()


def _check_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number of workers, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, and is {value}")


def _own(options: Mapping[str, Any] | None, whose: str) -> dict[str, Any]:
    if taken := sorted(_OUR_OPTIONS.intersection(options or ())):
        raise ValueError(f"{whose}_options cannot set {', '.join(taken)}: the cluster does")
    return dict(options or {})
