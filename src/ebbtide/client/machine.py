"""A client's state machine: queue calls by shape, state demand, and feed the nodes.

A call is in one place at a time: a queue, or the lane of the node that has it.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from ebbtide.client.actor_calls import ActorCalls
from ebbtide.client.demand import RESTATE_AFTER_S, Demand
from ebbtide.client.dispatch import Dispatcher
from ebbtide.client.links import Links
from ebbtide.client.queues import Queues
from ebbtide.client.replies import Replies
from ebbtide.client.tasks import (
    Route,
    Task,
    Warn,
)
from ebbtide.client.unfit import Unfit
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer
from ebbtide.model.options import Terms
from ebbtide.model.tether import Tether

WARN_AFTER_HEADLESS_S = 10.0


class ClientMachine(Machine):
    def __init__(
        self,
        client_id: str,
        environment: m.Environment,
        home: m.Route | None = None,
        worker: str | None = None,
        cluster: str | None = None,
    ) -> None:
        """A client inside a task or actor has a home node, and is in one of its workers."""
        super().__init__()
        self.id = client_id
        self.ids = itertools.count(1)
        self.routes: dict[str, Route] = {}
        self.demand = Demand(self.commands, home.node if home else None)
        self.queues = Queues(self.ids, self.demand.active)
        self._environment = environment
        self._cluster = cluster
        self._home, self._worker = home.node if home else "", worker
        self._dispatcher = Dispatcher(self.commands, self.ids)
        self._actor_calls = ActorCalls(self.commands, self.routes)
        self._replies = Replies(self.commands, self.ids, self.queues, self._actor_calls)
        self.links = Links(self.commands, self.routes, self.queues, self._replies)
        self._stirred = self.queues.stirred
        self._after_demand: list[m.Question] = []
        self._turn = 0
        self._unfit = Unfit(self.commands, self.demand, self.cancel)
        self.tether = Tether(self.commands)
        self._questions: dict[int, m.Question] = {}  # Unanswered, to ask again of the next head.
        self._asked: set[int] = set()  # Those of them that have been sent.
        self._followed: set[str] = set()  # Groups.
        self._warned_at = NEVER
        if home is None:
            self.send(HEAD, m.Hello(client_id, upload=environment.upload, cluster=cluster))
        else:
            self._from_head(home, 0.0)

    def head_reached(self, now: float) -> None:
        """Say everything, since this head may know nothing, or may have missed anything."""
        self.tether.reached(now)
        self.send(
            HEAD,
            m.Hello(
                self.id,
                self.tether.epoch,
                list(self.routes),
                self._environment.upload,
                self._cluster,
            ),
        )
        for question in self._questions.values():
            if isinstance(question, m.DrainNode | m.RemoveCluster):
                question.again = question.id in self._asked
            self.send(HEAD, question)
        self._asked = set(self._questions)
        for group in sorted(self._followed):
            self.send(HEAD, m.Watch(group))
        for queue in self.queues.values():
            queue.unfit = None
            if queue.actor is not None and queue.actor.watched and not queue.actor.ended:
                self.send(HEAD, m.Watch(queue.actor.id))
        self.demand.unpark(now)
        self.demand.due_at = now

    def ask(self, question: m.Question) -> None:
        self._questions[question.id] = question
        if type(question) is m.CreateGroup:
            self._followed.add(question.group)
        if self.tether.connected:
            self._asked.add(question.id)
            self.send(HEAD, question)

    def follow(self, group: str) -> None:
        self._followed.add(group)
        self.send(HEAD, m.Watch(group))

    def tasks(self) -> list[Task]:
        """Every call that has been submitted and has not been settled or cancelled."""
        found = [task for route in self.routes.values() for task in route.doomed]
        for queue in self.queues.values():
            found += queue.tasks
            found += (task for lane in queue.lanes.values() for task in lane.sent.values())
        return [task for task in found if not task.dead]

    def idle(self, group: str | None = None) -> bool:
        queues = (q for q in self.queues.values() if group in (None, q.shape.group))
        return not any(q.busy for q in queues) and not any(r.doomed for r in self.routes.values())

    # The caller

    def submit(self, tasks: Iterable[Task], now: float) -> None:
        terms, turn = None, self._turn
        for task in tasks:
            if task.terms is not terms:
                terms = task.terms
                queue = self.queues.of(terms)
                self._stirred[queue] = None
                if queue.actor is None:
                    self.demand.activate(queue)
                if queue.unfit is not None:
                    self._unfit.due_at = now
            if not task.dead:
                task.queue, task.queued_at, task.turn = queue, now, (turn := turn + 1)
                queue.tasks.append(task)
                queue.queued += 1 if task.job is None else task.items
        self._turn = turn

    def unblock(self, task: Task) -> None:
        task.blocked = False
        if task.queue is not None:
            self._stirred[task.queue] = None

    def cancel(self, tasks: Iterable[Task], kill: bool) -> None:
        recalls: dict[tuple[str, int], list[int]] = {}
        for task in tasks:
            if task.dead:
                continue
            task.dead, queue = True, task.queue
            if queue is not None and task.lane is not None:
                recalls.setdefault((task.lane.node.id, queue.id), []).append(task.call.id)
            elif queue is not None:
                queue.queued -= task.items
                self._stirred[queue] = None
        for (node, shape_id), ids in recalls.items():
            self.send(node, m.Cancel(shape_id, ids, kill))

    def set_environment(self, environment: m.Environment) -> None:
        self._environment = environment
        for route in self.routes.values():
            if route.connected:
                self._attach(route)

    def why(self, task: Task, question: int, now: float) -> str | None:
        """Why a call has not finished, or None if the head has been asked, under that number."""
        queue = task.queue
        if (
            task.lane is not None
            and task.terms.actor
            and next(iter(task.lane.sent)) != task.call.id
        ):
            return f"it is on node {task.lane.node.id}, behind or beside earlier calls to its actor"
        if task.lane is not None:
            return f"it has been sent to node {task.lane.node.id}, which runs it"
        if queue is None:
            return "its node was lost, and the head is being asked why"
        for route in self.routes.values():
            if route.error is not None and not queue.lanes:
                return f"it is to run on node {route.id}, but {route.error}"
        if not self.tether.connected:
            return "the head is out of touch, and the client is trying to reach it"
        if queue.actor is None:
            self.demand.due_at = now
            self._after_demand.append(m.WhyShape(question, queue.id))
        elif queue.slots:
            return "it is behind earlier calls to the same actor"
        else:
            self._after_demand.append(m.WhyResident(question, queue.actor.id))
        return None

    # The head and the nodes

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            if peer == HEAD:
                self.tether.heard(now)
                if type(message) is m.Welcome and not self.tether.welcomed(message, now):
                    return
                self._from_head(message, now)
            elif type(message) is m.Report:
                self._replies.reported(self.routes[peer], message)  # type: ignore[index]
            elif type(message) is m.Leaving:
                self.routes[str(peer)].leaving = True
            elif type(message) is m.Shed:
                self.links.shed(self.routes[str(peer)], message.keys)
            elif type(message) is m.Goodbye:
                self.links.said_goodbye(str(peer), message.term)
                return

    def _from_head(self, message: m.Message, now: float) -> None:
        if type(message) is m.Answer:
            question = self._questions.pop(message.id)
            self._asked.remove(message.id)
            if type(question) is m.CreateActor and message.error is not None:
                self.queues.of(Terms(question.shape, actor=question.actor.id))
                self._from_head(m.Ended(question.actor.id, message.error), now)
        elif type(message) is m.ActorAt or type(message) is m.Ended:
            self._followed.discard(message.resident)
            if (queue := self.queues.by_target.get(message.resident)) and queue.actor:
                self._actor_calls.hear(queue, queue.actor, message)
                self._stirred[queue] = None
        elif type(message) is m.Route:
            self.links.pointed_to(message)
        elif type(message) is m.NodeGone:
            self.links.gone(message.node, message.reason)
        elif type(message) is m.Contended:
            self.demand.contended(now)
        elif type(message) is m.Unfit:
            self._unfit.judged(message, now)
        elif type(message) is m.Notice:
            self.commands.append(Warn(message.text))
        elif type(message) is m.Welcome:
            self._unfit.fit_timeout_s, self._warned_at = message.fit_timeout_s, NEVER
        elif type(message) is m.Forbidden:
            self._unfit.forbidden(message.reasons)
        elif type(message) is m.Dismiss:
            self.commands.append(Exit(message.reason, False, message.denied))

    def connected(self, node: str, round_trip_s: float, now: float, local: bool = False) -> None:
        if (route := self.routes.get(node)) is None:
            self.commands.append(Close(node))
            return
        route.connected, route.failures, route.error = True, 0, None
        route.round_trip_s, route.local = round_trip_s, local
        self._attach(route)
        if node == self._home:
            self.demand.reconnected(now)
        self._stirred |= dict.fromkeys(q for q in self.queues.values() if q.actor and q.queued)

    def _attach(self, route: Route) -> None:
        worker = self._worker if route.id == self._home else None
        self.send(
            route.id, m.Attach(self.id, self._environment, route.round_trip_s, worker, route.local)
        )

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer == HEAD:
            self.tether.lost("the connection to the head was lost", now)
        else:
            self.links.disconnected(str(peer), now)

    # Decisions

    def decide(self, now: float) -> None:
        demand, links, unfit = self.demand, self.links, self._unfit
        if now >= self.tether.wake_at:
            self._mind_head(now)
        if now >= links.wake_at:
            links.run_timers(now)
        if now >= unfit.due_at:
            unfit.expire(now)
        while self._stirred:
            queue = self._stirred.popitem()[0]
            if queue.actor is not None:
                self._actor_calls.tend(queue, queue.actor)
            slots = queue.slots
            if not queue.queued:
                queue.tasks.clear()
            elif slots:
                self._dispatcher.dispatch(queue, slots)
            if queue.id in demand.parked:
                demand.activate(queue)
            if queue.actor is None and queue.id in demand.active:
                demand.changed(queue, slots, now)
                if queue.unfit is not None and queue.queued:
                    unfit.due_at = min(unfit.due_at, now + RESTATE_AFTER_S)
        if now >= demand.due_at:
            demand.tell_head(now)
        if now >= demand.lend_at:
            demand.tell_node(self._home in self.routes and self.routes[self._home].connected, now)
        while self._after_demand:
            self.ask(self._after_demand.pop())
        self.wake_at = min(
            demand.due_at, demand.lend_at, links.wake_at, unfit.due_at, self.tether.wake_at
        )

    def _mind_head(self, now: float) -> None:
        tether = self.tether
        tether.decide(now)
        if tether.connected and tether.wake_at < NEVER:
            self.send(HEAD, m.Heard(now))
        elif (
            now > tether.lost_at + WARN_AFTER_HEADLESS_S
            and self._warned_at == NEVER
            and not self._home
        ):
            self._warned_at = now
            self.commands.append(
                Warn("the head is out of touch; running calls go on, and new ones may wait")
            )
