"""Emptying a Dask worker. Dask's own retirement moves results, but reruns running tasks."""

import asyncio
import time
from collections.abc import Collection

from distributed import Scheduler, Status
from distributed.scheduler import WorkerState

from ebbtide.dask.lease import Lease

_LOOK_EVERY_S = 0.05
# Nodes that are drained together hear of it moments apart, and should not get each other's results.
_DRAINS_GATHER_S = 0.25
_AFTER_REFUSAL_S = 2.0


def pinned(scheduler: Scheduler, worker: WorkerState) -> str | None:
    """What ties work to this very worker, if anything does."""
    if worker.actors:
        return "it holds a Dask actor"
    for name, plugin in scheduler.plugins.items():
        if not plugin.valid_workers_downscaling(scheduler, [worker]):
            # Dask would start a shuffle again from its inputs.
            return "a shuffle is using it" if name == "shuffle" else f"the plugin {name} keeps it"
    return None


async def retire(lease: Lease, fleet: Collection[Lease]) -> None:
    """Returns once Dask has retired the worker, or the worker is no longer meant to leave."""
    scheduler, paused_at = lease.scheduler, None
    while lease.leaving and (worker := lease.worker):
        if obstacle := pinned(scheduler, worker) or _lacks_an_heir(lease, fleet):
            lease.progress = f"cannot leave yet: {obstacle}"
            if paused_at is not None:
                paused_at = None
                _resume(scheduler, worker)
        else:
            if paused_at is None or worker.status is not Status.closing_gracefully:
                paused_at = time.monotonic()
                _pause(scheduler, worker)
            lease.progress = f"leaving when its tasks have finished: {len(worker.processing)} left"
            settled = not lease.draining or time.monotonic() - paused_at > _DRAINS_GATHER_S
            if await _has_finished(lease, worker) and settled and lease.leaving:
                if pinned(scheduler, worker):
                    continue
                if await _hand_over(lease, worker):
                    return
                lease.progress = "cannot leave yet: Dask found no worker to take its results"
                paused_at = None
                _resume(scheduler, worker)
                await asyncio.sleep(_AFTER_REFUSAL_S)
        await asyncio.sleep(_LOOK_EVERY_S)
    lease.progress = ""
    if paused_at is not None and (worker := lease.worker):
        _resume(scheduler, worker)


def _lacks_an_heir(lease: Lease, fleet: Collection[Lease]) -> str | None:
    if not lease.holds_work or any(not other.leaving and other.worker for other in fleet):
        return None
    return "no worker is staying to take its tasks and results"


async def _has_finished(lease: Lease, worker: WorkerState) -> bool:
    """Hands back its unstarted tasks, for which a running one may be waiting."""
    unstarted = await lease.actor.unstarted()
    if unstarted is None:
        return False
    assigned = {task.key for task in worker.processing}
    lease.scheduler.transitions(
        dict.fromkeys(assigned.intersection(unstarted), "released"), _stimulus(worker)
    )
    # The scheduler's view, since a result that it has not heard of would not be moved.
    return not worker.processing


async def _hand_over(lease: Lease, worker: WorkerState) -> bool:
    lease.committed = True
    lease.progress = f"moving its results to workers that stay: it held {len(worker.has_what)}"
    # The answer is keyed by address, and is silent about refusals and unknown names alike.
    retired = await lease.scheduler.retire_workers(names=[lease.name], close_workers=True)
    lease.committed = any(info["name"] == lease.name for info in retired.values())
    return lease.committed


def _pause(scheduler: Scheduler, worker: WorkerState) -> None:
    """In this status it is given no task or result, and starts no task that it has."""
    scheduler.handle_worker_status_change(Status.closing_gracefully, worker, _stimulus(worker))
    _tell(scheduler, worker, Status.closing_gracefully)


def _resume(scheduler: Scheduler, worker: WorkerState) -> None:
    _tell(scheduler, worker, Status.running)  # The scheduler follows the worker's echo.


def _tell(scheduler: Scheduler, worker: WorkerState, status: Status) -> None:
    message = {"op": "worker-status-change", "status": status.name}
    if scheduler.workers.get(worker.address) is worker:
        scheduler.worker_send(worker.address, message | {"stimulus_id": _stimulus(worker)})


def _stimulus(worker: WorkerState) -> str:
    return f"retire-{worker.name}-{time.time()}"
