"""How calls leave a lane: with a result, handed back, or lost with a worker or a node.

A call leaves only when its node answers for it, or is lost; so it never runs in two places by
our choice.
"""

from collections.abc import Iterator

from ebbtide.client import losses
from ebbtide.client.actor_calls import ActorCalls
from ebbtide.client.queues import Queues
from ebbtide.client.tasks import Fail, Lane, Queue, Requeued, Route, Settle, Task
from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command

_RAISED, _SHORTENED = m.Outcome.RAISED, m.Outcome.SHORTENED


class Replies:
    def __init__(
        self, commands: list[Command], ids: Iterator[int], queues: Queues, actor_calls: ActorCalls
    ) -> None:
        self._commands = commands
        self._ids = ids
        self._queues = queues
        self._actor_calls = actor_calls

    def reported(self, route: Route, report: m.Report) -> None:
        queue = self._queues.get(report.shape_id)
        if queue is None:
            return
        lane = queue.lanes.get(route.id)
        if lane is None:
            lane = queue.lanes[route.id] = Lane(route)
        lane.slots, lane.window, lane.borrowed = report.slots, report.window, report.borrowed
        if (actor := queue.actor) and (actor.node != route.id or actor.opened != actor.lease):
            lane.slots = 0
        queue.duration_s = report.duration_s or queue.duration_s
        queue.sent -= len(lane.sent)
        if report.returned:
            back = [t for n in report.returned if (t := lane.sent.get(n)) and not t.dead]
            self._requeue(queue, back)
            self._commands.append(Requeued(back))
        if report.done:
            self._results(queue, lane, report.done)
        for call_id in report.returned:
            lane.sent.pop(call_id, None)
        queue.sent += len(lane.sent)
        if not lane.slots and not lane.sent:
            del queue.lanes[route.id]
        self._queues.stirred[queue] = None

    def _results(self, queue: Queue, lane: Lane, results: list[m.Done]) -> None:
        sent, tasks, settled = lane.sent, [], []
        for done in results:
            if done.outcome is _SHORTENED:
                self._shorten(queue, sent[done.id], done.items)
                continue
            task = sent.pop(done.id)
            if task.dead:
                continue
            if done.outcome > _RAISED:
                self._lost(queue, task, done)
                continue
            if task.job is not None:
                task.job.measured(done.items, done.seconds)
                queue.duration_s = done.seconds / done.items
                self._shorten(queue, task, done.items)
            task.dead = True
            tasks.append(task)
            settled.append(done)
        self._commands.append(Settle(tasks, settled))

    def _shorten(self, queue: Queue, task: Task, items: int) -> None:
        if items < task.items and not task.dead:
            queue.put_back([task.part(next(self._ids), items, task.items)])
            task.call = task.part(task.call.id, 0, items).call

    def _lost(self, queue: Queue, task: Task, done: m.Done) -> None:
        if queue.actor is not None:
            return self._actor_calls.crashed(queue, queue.actor, task, done.data.decode())
        again = []
        for part, loss in losses.apportion(task, done.outcome, done.items, self._ids):
            if loss is None or (loss is not m.Outcome.TIMED_OUT and losses.charge(part, loss)):
                again.append(part)
            else:
                self._fail(part, loss, done.data.decode())
        return queue.put_back(again)

    def take_back(self, route: Route, started: bool) -> None:
        """All that a node has. `started` says whether any of it may have run."""
        outcome = m.Outcome.EVICTED if route.leaving else m.Outcome.CRASHED
        for queue in self._queues.values():
            if queue.actor is not None and queue.actor.node == route.id:
                queue.actor.opened = None
            if lane := queue.lanes.pop(route.id, None):
                queue.sent -= len(lane.sent)
                self._queues.stirred[queue] = None
                again = []
                for task in lane.sent.values():
                    if task.dead:
                        continue
                    if not started or losses.charge(task, outcome):
                        again.append(task)
                    else:
                        task.queue = task.lane = None
                        route.doomed.append(task)
                self._requeue(queue, again)

    def _requeue(self, queue: Queue, tasks: list[Task]) -> None:
        if queue.actor is None:
            queue.put_back(tasks)
        else:
            self._actor_calls.came_back(queue, queue.actor, tasks)

    def fail_doomed(self, route: Route, reason: str) -> None:
        doomed, route.doomed, route.doom_at = route.doomed, [], NEVER
        reason = f"node {route.id} was lost: {reason}"
        for task in (task for task in doomed if not task.dead):
            if task.terms.actor and (actor := self._queues.of(task.terms).actor):
                self._actor_calls.interrupted(actor, task, reason)
            else:
                self._fail(task, m.Outcome.CRASHED, reason)

    def _fail(self, task: Task, outcome: m.Outcome, reason: str) -> None:
        task.dead = True
        self._commands.append(Fail(task, losses.error_for(task, outcome, reason)))
