"""Calls that the head says nothing could fit, or that the client's token does not allow."""

from collections.abc import Callable

from ebbtide.client.demand import RESTATE_AFTER_S, Demand
from ebbtide.client.tasks import Fail, Queue, Task, Warn
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, Unschedulable
from ebbtide.model.machine import NEVER, Command


class Unfit:
    def __init__(
        self, commands: list[Command], demand: Demand, cancel: Callable[[list[Task], bool], None]
    ) -> None:
        self.fit_timeout_s = 0.0  # The head's, for calls that have none of their own.
        self.due_at = NEVER
        self._commands = commands
        self._demand = demand
        self._cancel = cancel

    def judged(self, verdicts: m.Unfit, now: float) -> None:
        final, self.due_at = set(verdicts.final), now
        for queue in self._queues():
            reason, queue.final = verdicts.reasons.get(queue.id), queue.id in final
            if reason is not None and queue.unfit is None:
                queue.unfit_since = now
                patience = max((self._patience(queue, task) for task in queue.live()), default=0)
                if patience and not queue.slots:
                    text = f"{reason}. Waiting up to {patience:g} s for a node that fits."
                    self._commands.append(Warn(text))
            queue.unfit = reason
        if not self._demand.parked.keys() <= verdicts.reasons.keys():
            self._demand.unpark(now)

    def _queues(self) -> list[Queue]:
        return [*self._demand.active.values(), *self._demand.parked.values()]

    def forbidden(self, reasons: dict[int, str]) -> None:
        for queue in self._demand.active.values():
            for task in queue.live() if queue.id in reasons else ():
                self._fail(task, AuthError(reasons[queue.id]))

    def expire(self, now: float) -> None:
        """Fail the calls that have waited long enough."""
        soon, next_at = now + RESTATE_AFTER_S, NEVER
        for queue in self._queues():
            if queue.unfit is None:
                continue
            if queue.borrowed:  # They are running on a loan.
                next_at = soon
                continue
            for task in queue.live():
                due = max(task.queued_at, queue.unfit_since) + self._patience(queue, task)
                if due <= now:
                    self._fail(task, Unschedulable(queue.unfit))
                    self._demand.due_at = now  # So that later calls are judged afresh.
                else:
                    next_at = min(next_at, max(due, soon))
        self.due_at = next_at

    def _patience(self, queue: Queue, task: Task) -> float:
        if queue.final:
            return 0.0
        return self.fit_timeout_s if task.terms.fit_timeout is None else task.terms.fit_timeout

    def _fail(self, task: Task, error: BaseException) -> None:
        self._cancel([task], False)
        self._commands.append(Fail(task, error))
