"""A log of batch jobs on interchangeable processors. Nothing is preempted.

The method is that of Gaussier et al., "Improving Backfilling by using Machine Learning to Predict
Running Times", SC 2015.
"""

import heapq
import statistics
from typing import Protocol

from msgspec import Struct

from ebbtide.model import resources
from ebbtide.model.errors import ConfigError
from ebbtide.model.messages import Want
from ebbtide.model.options import terms_of
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.request import TURN_S
from ebbtide.scheduling.scheduler import Scheduler
from ebbtide.simulation.replay.traces import BatchJob

SHORT_S = 10.0  # A shorter job counts as this long, so that it does not swamp the mean.
_SUBMIT, _FINISH, _LOOK = range(3)


class Queueing(Struct):
    bounded_slowdown: float
    mean_wait_s: float
    max_wait_s: float
    jobs: int
    waits: list[tuple[float, float]]  # When each job was submitted, and how long it waited.


class Policy(Protocol):
    """It is told no job's run time."""

    look_again_s: float | None

    def submit(self, job: int, size: int, requested_s: float | None, now: float) -> None: ...
    def finish(self, job: int, now: float) -> None: ...
    def start(self, now: float) -> list[int]: ...


class Production:
    """One client's tasks on one node, with each job's requested time as its `timeout`."""

    look_again_s: float | None = TURN_S

    def __init__(self, processors: int) -> None:
        self._scheduler = Scheduler()
        total = resources.offer_of(processors, None, None, None) | {resources.PROCESSES: processors}
        self._scheduler.add_node(Account.empty("machine", total, {}))
        self._leases: dict[int, int] = {}

    def submit(self, job: int, size: int, requested_s: float | None, now: float) -> None:
        shape = terms_of({"cpu": size, "timeout": requested_s}).shape
        self._scheduler.set_demand(f"log/{job}", [Want(job, shape, 1, 0.0, None)], now)

    def finish(self, job: int, now: float) -> None:
        self._scheduler.set_demand(f"log/{job}", [], now)
        self._scheduler.release(self._leases.pop(job), now)

    def start(self, now: float) -> list[int]:
        started = {request.key[1]: lease.id for request, [lease] in self._scheduler.place(now)}
        self._leases |= started
        return list(started)


def replay(jobs: list[BatchJob], processors: int, policy: Policy) -> Queueing:
    if (largest := max(job.size for job in jobs)) > processors:
        raise ConfigError(f"a job asks for {largest} processors, and there are {processors}")
    events = [(job.submitted_at, _SUBMIT, n, n) for n, job in enumerate(jobs)]
    waits: dict[int, float] = {}
    running: set[int] = set()
    submitted = 0
    while events:
        now, event, _, number = heapq.heappop(events)
        if event == _SUBMIT:
            policy.submit(number, jobs[number].size, jobs[number].requested_s, now)
            submitted += 1
        elif event == _FINISH:
            policy.finish(number, now)
            running.remove(number)
        for started in policy.start(now):
            waits[started] = now - jobs[started].submitted_at
            running.add(started)
            heapq.heappush(events, (now + jobs[started].run_s, _FINISH, len(waits), started))
        if event == _SUBMIT and number not in waits and policy.look_again_s:
            heapq.heappush(events, (now + policy.look_again_s, _LOOK, 0, number))
    assert len(waits) == submitted and not running
    slowdowns = (
        max(1.0, (waits[n] + job.run_s) / max(job.run_s, SHORT_S)) for n, job in enumerate(jobs)
    )
    return Queueing(
        bounded_slowdown=statistics.fmean(slowdowns),
        mean_wait_s=statistics.fmean(waits.values()),
        max_wait_s=max(waits.values()),
        jobs=len(jobs),
        waits=[(job.submitted_at, waits[n]) for n, job in enumerate(jobs)],
    )
