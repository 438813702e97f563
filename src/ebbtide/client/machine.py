"""A client's state machine: queue calls by shape, state demand, and feed the nodes.

A call is in one place at a time: a queue, or the lane of the node that has it. It leaves a lane
only when that node answers for it, or is lost; so it never runs in two places by our choice.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from ebbtide.client import losses
from ebbtide.client.actor_calls import ActorCalls
from ebbtide.client.demand import RESTATE_AFTER_S, Demand
from ebbtide.client.dispatch import Dispatcher
from ebbtide.client.tasks import (
    Dial,
    Fail,
    Lane,
    Queue,
    Release,
    Requeued,
    Route,
    Settle,
    Task,
    Warn,
    Whereabouts,
)
from ebbtide.client.unfit import Unfit
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer
from ebbtide.model.options import Terms
from ebbtide.model.shape import Shape
from ebbtide.model.tether import Tether

FIRST_REDIAL_S = 0.1
MAX_REDIAL_S = 5.0
WARN_AFTER_DIALS = 4
WARN_AFTER_HEADLESS_S = 10.0
# How long to wait for the head to say why a node was lost, before failing calls without that.
POST_MORTEM_S = 1.0
_MAX_IDLE_QUEUES = 1024
_RAISED, _SHORTENED = m.Outcome.RAISED, m.Outcome.SHORTENED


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
        self.queues: dict[int, Queue] = {}
        self.routes: dict[str, Route] = {}
        self.demand = Demand(self.commands, home.node if home else None)
        self._environment = environment
        self._cluster = cluster
        self._home, self._worker = home.node if home else "", worker
        self._dispatcher = Dispatcher(self.commands, self.ids)
        self._actor_calls = ActorCalls(self.commands, self.routes)
        self._by_target: dict[Shape | str, Queue] = {}
        self._stirred: dict[Queue, None] = {}
        self._after_demand: list[m.Question] = []
        self._turn = 0
        self._prune_above = _MAX_IDLE_QUEUES
        self._unfit = Unfit(self.commands, self.demand, self.cancel)
        self._timer_at = NEVER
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
                queue = self._by_target.get(terms.actor or terms.shape) or self._new_queue(terms)
                self._stirred[queue] = None
                if queue.actor is None:
                    self.demand.activate(queue)
                if queue.unfit is not None:
                    self._timer_at = self._unfit.due_at = now
            if not task.dead:
                task.queue, task.queued_at, task.turn = queue, now, (turn := turn + 1)
                queue.tasks.append(task)
                queue.queued += 1 if task.job is None else task.items
        self._turn = turn

    def _new_queue(self, terms: Terms) -> Queue:
        if len(self.queues) > self._prune_above:
            for target, old in list(self._by_target.items()):
                remembers = old.actor is not None and old.actor.opened and not old.actor.ended
                if not (old.id in self.demand.active or old.lanes or old.queued or remembers):
                    del self._by_target[target], self.queues[old.id]
            self._prune_above = 2 * len(self.queues) + _MAX_IDLE_QUEUES
        queue = Queue(
            next(self.ids), terms.shape, Whereabouts(terms.actor) if terms.actor else None
        )
        self.queues[queue.id] = self._by_target[terms.actor or terms.shape] = queue
        return queue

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

    def forget(self, keys: list[int]) -> None:
        """No call refers to these values any more."""
        for route in self.routes.values():
            if held := route.known.intersection(keys):
                route.known -= held
                self.commands.append(Release(route.id, sorted(held)))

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
                self._report(self.routes[peer], message)  # type: ignore[index]
            elif type(message) is m.Leaving:
                self.routes[str(peer)].leaving = True
            elif type(message) is m.Shed:
                self._shed(self.routes[str(peer)], message.keys)
            elif type(message) is m.Goodbye:
                self._hang_up(route := self.routes.pop(str(peer)), started=False)
                if route.term > message.term:  # The node stays after all, and has a lease for us.
                    self._from_head(m.Route(route.id, route.address, route.token, route.term), now)
                return

    def _from_head(self, message: m.Message, now: float) -> None:
        if type(message) is m.Answer:
            question = self._questions.pop(message.id)
            self._asked.remove(message.id)
            if type(question) is m.CreateActor and message.error is not None:
                terms = Terms(question.shape, actor=question.actor.id)
                if terms.actor not in self._by_target:
                    self._new_queue(terms)
                self._from_head(m.Ended(question.actor.id, message.error), now)
        elif type(message) is m.ActorAt or type(message) is m.Ended:
            self._followed.discard(message.resident)
            if (queue := self._by_target.get(message.resident)) and queue.actor:
                self._actor_calls.hear(queue, queue.actor, message)
                self._stirred[queue] = None
        elif type(message) is m.Route and message.node not in self.routes:
            self.routes[message.node] = Route(
                message.node, message.address, message.token, message.term
            )
            self.commands.append(Dial(message.node, message.address, message.token))
        elif type(message) is m.Route and message.term > (route := self.routes[message.node]).term:
            route.term, route.leaving = message.term, False
        elif type(message) is m.NodeGone and message.node in self.routes:
            route = self.routes.pop(message.node)
            self._hang_up(route, started=True)
            self._fail_doomed(route, message.reason)
        elif type(message) is m.Contended:
            self.demand.contended(now)
        elif type(message) is m.Unfit:
            self._unfit.judged(message, now)
            self._timer_at = now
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

    def dial_failed(self, node: str, error: str, now: float) -> None:
        if route := self.routes.get(node):
            route.error = error
            self._redial(route, now)
            if route.failures == WARN_AFTER_DIALS:
                self.commands.append(Warn(f"work is waiting for node {node}: {error}"))

    def _redial(self, route: Route, now: float) -> None:
        route.dial_at = now + min(MAX_REDIAL_S, FIRST_REDIAL_S * 2 ** min(route.failures, 16))
        route.failures += 1
        self._timer_at = now

    def disconnected(self, peer: Peer, now: float) -> None:
        if peer == HEAD:
            self.tether.lost("the connection to the head was lost", now)
        elif route := self.routes.get(str(peer)):
            self._hang_up(route, started=True)
            route.doom_at = min(route.doom_at, now + POST_MORTEM_S)
            self._redial(route, now)

    def _hang_up(self, route: Route, started: bool) -> None:
        """Take back all that a node has. `started` says whether any of it may have run."""
        route.connected = False
        route.known.clear()
        self.commands.append(Close(route.id))
        outcome = m.Outcome.EVICTED if route.leaving else m.Outcome.CRASHED
        for queue in self.queues.values():
            if queue.actor is not None and queue.actor.node == route.id:
                queue.actor.opened = None
            if lane := queue.lanes.pop(route.id, None):
                queue.sent -= len(lane.sent)
                self._stirred[queue] = None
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
        if not started:
            self._fail_doomed(route, "its connection closed")

    def _requeue(self, queue: Queue, tasks: list[Task]) -> None:
        if queue.actor is None:
            queue.put_back(tasks)
        else:
            self._actor_calls.came_back(queue, queue.actor, tasks)

    def _fail_doomed(self, route: Route, reason: str) -> None:
        doomed, route.doomed, route.doom_at = route.doomed, [], NEVER
        reason = f"node {route.id} was lost: {reason}"
        for task in (task for task in doomed if not task.dead):
            if task.terms.actor is None:
                self._fail(task, m.Outcome.CRASHED, reason)
            else:
                queue = self._by_target.get(task.terms.actor) or self._new_queue(task.terms)
                self._actor_calls.interrupted(queue.actor or Whereabouts(""), task, reason)

    def _fail(self, task: Task, outcome: m.Outcome, reason: str) -> None:
        task.dead = True
        self.commands.append(Fail(task, losses.error_for(task, outcome, reason)))

    def _shed(self, route: Route, keys: list[int]) -> None:
        spare = route.known.intersection(keys)
        for queue in self.queues.values():
            for task in queue.lanes[route.id].sent.values() if route.id in queue.lanes else ():
                spare.difference_update(value.key for value in task.values)
        route.known -= spare
        self.send(route.id, m.Forget(sorted(spare)))

    def _report(self, route: Route, report: m.Report) -> None:
        queue = self.queues.get(report.shape_id)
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
            self.commands.append(Requeued(back))
        if report.done:
            self._results(queue, lane, report.done)
        for call_id in report.returned:
            lane.sent.pop(call_id, None)
        queue.sent += len(lane.sent)
        if not lane.slots and not lane.sent:
            del queue.lanes[route.id]
        self._stirred[queue] = None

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
        self.commands.append(Settle(tasks, settled))

    def _shorten(self, queue: Queue, task: Task, items: int) -> None:
        if items < task.items and not task.dead:
            queue.put_back([task.part(next(self.ids), items, task.items)])
            task.call = task.part(task.call.id, 0, items).call

    def _lost(self, queue: Queue, task: Task, done: m.Done) -> None:
        if queue.actor is not None:
            return self._actor_calls.crashed(queue, queue.actor, task, done.data.decode())
        again = []
        for part, loss in losses.apportion(task, done.outcome, done.items, self.ids):
            if loss is None or (loss is not m.Outcome.TIMED_OUT and losses.charge(part, loss)):
                again.append(part)
            else:
                self._fail(part, loss, done.data.decode())
        return queue.put_back(again)

    # Decisions

    def decide(self, now: float) -> None:
        demand = self.demand
        if now >= self.tether.wake_at:
            self._mind_head(now)
        if now >= self._timer_at:
            self._run_timers(now)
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
                    self._unfit.due_at = min(self._unfit.due_at, now + RESTATE_AFTER_S)
                    self._timer_at = min(self._timer_at, self._unfit.due_at)
        if now >= demand.due_at:
            demand.tell_head(now)
        if now >= demand.lend_at:
            demand.tell_node(self._home in self.routes and self.routes[self._home].connected, now)
        while self._after_demand:
            self.ask(self._after_demand.pop())
        self.wake_at = min(demand.due_at, demand.lend_at, self._timer_at, self.tether.wake_at)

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

    def _run_timers(self, now: float) -> None:
        self._timer_at = NEVER
        for route in self.routes.values():
            if now >= route.doom_at:
                self._fail_doomed(route, "its connection closed")
            if now >= route.dial_at:
                route.dial_at = NEVER
                self.commands.append(Dial(route.id, route.address, route.token))
            self._timer_at = min(self._timer_at, route.doom_at, route.dial_at)
        self._timer_at = min(self._timer_at, self._unfit.expire(now))
