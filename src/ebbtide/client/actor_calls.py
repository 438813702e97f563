"""What is particular to the queue of calls to an actor: finding it, order, and its death.

A call is sent to one incarnation. When that dies, every call that was made to it fails, or else
the next call does, so a restart is never a silent reset.
"""

from collections.abc import Mapping

from ebbtide.client.tasks import Fail, Queue, Route, Task, Whereabouts
from ebbtide.model import messages as m
from ebbtide.model.errors import ActorLost, Unschedulable
from ebbtide.model.machine import HEAD, Command, Send


class ActorCalls:
    def __init__(self, commands: list[Command], routes: Mapping[str, Route]) -> None:
        self._commands = commands
        self._routes = routes

    def hear(self, queue: Queue, actor: Whereabouts, news: m.ActorAt | m.Ended) -> None:
        if isinstance(news, m.Ended):
            actor.ended, actor.node = actor.ended or news, None
        else:
            self._mourn(queue, actor, news.incarnation - 1, news.cause or "")
            actor.incarnation, actor.node, actor.lease = news.incarnation, news.node, news.lease
        for lane in queue.lanes.values():
            if actor.opened != actor.lease or actor.ended:
                lane.slots = 0

    def crashed(self, queue: Queue, actor: Whereabouts, task: Task, reason: str) -> None:
        self._mourn(queue, actor, actor.served_by, reason)
        self.interrupted(actor, task, reason)

    def interrupted(self, actor: Whereabouts, task: Task, reason: str) -> None:
        self._fail(actor, task, f"the call may have run, but its actor was lost: {reason}")

    def came_back(self, queue: Queue, actor: Whereabouts, tasks: list[Task]) -> None:
        if actor.served_by > actor.mourned:
            queue.put_back(tasks)
        else:
            for task in tasks:
                self._fail(actor, task, f"the call did not run: {actor.cause}")

    def _mourn(self, queue: Queue, actor: Whereabouts, incarnation: int, cause: str) -> None:
        if incarnation > actor.mourned:
            news = actor.mourned < actor.served_by <= incarnation
            actor.mourned, actor.cause = incarnation, cause
            if news:
                actor.untold = True
                self._fail_queued(queue, actor, f"the call did not run: {cause}")

    def _fail_queued(self, queue: Queue, actor: Whereabouts, reason: str) -> None:
        for task in queue.live():
            self._fail(actor, task, reason)
        queue.queued = 0

    def _fail(self, actor: Whereabouts, task: Task, reason: str) -> None:
        task.dead, actor.untold = True, False
        unschedulable = actor.ended is not None and actor.ended.unschedulable
        self._commands.append(Fail(task, (Unschedulable if unschedulable else ActorLost)(reason)))

    def tend(self, queue: Queue, actor: Whereabouts) -> None:
        """Open a way to the actor, once no earlier call could still come back by the old one."""
        if not actor.watched:
            actor.watched = True
            self._commands.append(Send(HEAD, m.Watch(actor.id)))
        if actor.ended is not None:
            return self._fail_queued(queue, actor, actor.ended.reason)
        if not queue.queued or queue.sent:
            return None
        if actor.untold:
            self._fail_queued(queue, actor, f"the call did not run: {actor.cause}")
        route = self._routes.get(actor.node or "")
        if route and route.connected and actor.lease is not None and actor.opened != actor.lease:
            actor.opened, actor.served_by = actor.lease, actor.incarnation
            queue.lanes.clear()
            self._commands.append(Send(route.id, m.Open(queue.id, actor.lease)))
        return None
