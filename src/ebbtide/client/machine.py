"""A client's state machine: queue calls by shape, state demand, and feed the nodes.

A call is in one place at a time: a queue, or the lane of the node that has it. It leaves a lane
only when that node answers for it, or is lost; so it never runs in two places by our choice.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from ebbtide.client import losses
from ebbtide.client.tasks import (
    Dial,
    Fail,
    Lane,
    Queue,
    Release,
    Requeued,
    Route,
    Settle,
    Submit,
    Task,
    Transfer,
    Warn,
)
from ebbtide.model import messages as m
from ebbtide.model.errors import Unschedulable
from ebbtide.model.machine import HEAD, NEVER, Close, Exit, Machine, Peer
from ebbtide.model.shape import Shape

# Demand that does not need the head to act at once is stated after this long.
RESTATE_AFTER_S = 0.02
BRIEF_S = 0.0001
FIRST_REDIAL_S = 0.1
MAX_REDIAL_S = 5.0
WARN_AFTER_DIALS = 4
# How long to wait for the head to say why a node was lost, before failing calls without that.
POST_MORTEM_S = 1.0
# Pieces of one block of `map` in flight per slot, while the right size is still being learnt.
_PIECES_PER_SLOT = 3
_MAX_IDLE_QUEUES = 1024
_RAISED, _SHORTENED = m.Outcome.RAISED, m.Outcome.SHORTENED


class ClientMachine(Machine):
    def __init__(self, client_id: str, environment: m.Environment) -> None:
        super().__init__()
        self.id = client_id
        self.ids = itertools.count(1)
        self.queues: dict[int, Queue] = {}
        self.routes: dict[str, Route] = {}
        self._environment = environment
        self._by_shape: dict[Shape, Queue] = {}
        self._active: dict[int, Queue] = {}  # Those with calls, or that the head thinks have.
        self._stirred: dict[Queue, None] = {}
        self._beat_s = 0.5
        self._fit_timeout_s = 0.0
        self._demand_at = self._timer_at = NEVER
        self.send(HEAD, m.Hello(client_id))

    def tasks(self) -> list[Task]:
        """Every call that has been submitted and has not been settled or cancelled."""
        found = [task for route in self.routes.values() for task in route.doomed]
        for queue in self._active.values():
            found += queue.tasks
            found += (task for lane in queue.lanes.values() for task in lane.sent.values())
        return [task for task in found if not task.dead]

    def idle(self) -> bool:
        return not any(route.doomed for route in self.routes.values()) and not any(
            queue.queued or any(not t.dead for n in queue.lanes.values() for t in n.sent.values())
            for queue in self._active.values()
        )

    # The caller

    def submit(self, tasks: Iterable[Task], now: float) -> None:
        terms = None
        for task in tasks:
            if task.terms is not terms:
                terms = task.terms
                queue = self._by_shape.get(terms.shape) or self._new_queue(terms.shape)
                self._active[queue.id] = queue
                self._stirred[queue] = None
                if queue.unfit is not None:
                    self._timer_at = now
            if not task.dead:
                task.queue, task.queued_at = queue, now
                queue.tasks.append(task)
                queue.queued += 1 if task.job is None else task.items

    def _new_queue(self, shape: Shape) -> Queue:
        if len(self.queues) > len(self._active) + _MAX_IDLE_QUEUES:
            self.queues = {n: q for n, q in self.queues.items() if n in self._active or q.lanes}
            self._by_shape = {queue.shape: queue for queue in self.queues.values()}
        queue = self._by_shape[shape] = Queue(next(self.ids), shape)
        self.queues[queue.id] = queue
        return queue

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

    def why(self, task: Task, now: float) -> str | None:
        """Why a call has not finished, or None if that is for the head to say."""
        if task.lane is not None:
            return f"it has been sent to node {task.lane.node.id}, which runs it"
        if task.queue is None:
            return "its node was lost, and the head is being asked why"
        for route in self.routes.values():
            if route.error is not None and not task.queue.lanes:
                return f"it has a lease on node {route.id}, but {route.error}"
        self._demand_at = now
        return None

    # The head and the nodes

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            if peer == HEAD:
                self._from_head(message, now)
            elif type(message) is m.Report:
                self._report(self.routes[peer], message)  # type: ignore[index]
            elif type(message) is m.Leaving:
                self.routes[peer].leaving = True  # type: ignore[index]
            elif type(message) is m.Goodbye:
                route = self.routes.pop(peer)  # type: ignore[arg-type]
                self._hang_up(route, started=False)
                return

    def _from_head(self, message: m.Message, now: float) -> None:
        match message:
            case m.Route(node, address):
                self.routes[node] = Route(node, address)
                self.commands.append(Dial(node, address))
            case m.NodeGone(node, reason) if node in self.routes:
                route = self.routes.pop(node)
                self._hang_up(route, started=True)
                self._fail_doomed(route, reason)
            case m.Unfit(reasons):
                self._judged(reasons, now)
            case m.Notice(text):
                self.commands.append(Warn(text))
            case m.Welcome(_, beat_s, fit_timeout_s):
                self._beat_s, self._fit_timeout_s = beat_s, fit_timeout_s

    def connected(self, node: str, round_trip_s: float) -> None:
        if (route := self.routes.get(node)) is None:
            self.commands.append(Close(node))
            return
        route.connected, route.failures, route.error = True, 0, None
        route.round_trip_s = round_trip_s
        self._attach(route)

    def _attach(self, route: Route) -> None:
        self.send(route.id, m.Attach(self.id, self._environment, route.round_trip_s))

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
            self.commands.append(Exit("the connection to the head was lost", planned=False))
        elif route := self.routes.get(peer):  # type: ignore[arg-type]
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
                queue.put_back(again)
        if not started:
            self._fail_doomed(route, "its connection closed")

    def _fail_doomed(self, route: Route, reason: str) -> None:
        doomed, route.doomed, route.doom_at = route.doomed, [], NEVER
        for task in doomed:
            if not task.dead:
                self._fail(task, m.Outcome.CRASHED, f"node {route.id} was lost: {reason}")

    def _fail(self, task: Task, outcome: m.Outcome, reason: str) -> None:
        task.dead = True
        self.commands.append(Fail(task, losses.error_for(task, outcome, reason)))

    def _report(self, route: Route, report: m.Report) -> None:
        queue = self.queues.get(report.shape_id)
        if queue is None:
            return
        lane = queue.lanes.get(route.id)
        if lane is None:
            lane = queue.lanes[route.id] = Lane(route)
        lane.slots, lane.window = report.slots, report.window
        queue.duration_s = report.duration_s or queue.duration_s
        queue.sent -= len(lane.sent)
        if report.returned:
            back = [t for n in report.returned if (t := lane.sent.get(n)) and not t.dead]
            queue.put_back(back)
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
        again = []
        for part, loss in losses.apportion(task, done.outcome, done.items, self.ids):
            if loss is None or (loss is not m.Outcome.TIMED_OUT and losses.charge(part, loss)):
                again.append(part)
            else:
                self._fail(part, loss, done.data.decode())
        queue.put_back(again)

    # Work that nothing fits

    def _judged(self, reasons: dict[int, str], now: float) -> None:
        for queue in self._active.values():
            reason = reasons.get(queue.id)
            if reason is not None and queue.unfit is None:
                queue.unfit_since = self._timer_at = now
                patience = max(map(self._patience, queue.live()), default=0)
                if patience:
                    text = f"{reason}. Waiting up to {patience:g} s for a node that fits."
                    self.commands.append(Warn(text))
            queue.unfit = reason

    def _patience(self, task: Task) -> float:
        return self._fit_timeout_s if task.terms.fit_timeout is None else task.terms.fit_timeout

    def _give_up(self, queue: Queue, reason: str, now: float) -> None:
        for task in queue.live():
            due = max(task.queued_at, queue.unfit_since) + self._patience(task)
            if due <= now:
                self.cancel([task], kill=False)
                self.commands.append(Fail(task, Unschedulable(reason)))
            else:
                self._timer_at = min(self._timer_at, max(due, now + RESTATE_AFTER_S))

    # Decisions

    def decide(self, now: float) -> None:
        if now >= self._timer_at:
            self._run_timers(now)
        while self._stirred:
            queue = self._stirred.popitem()[0]
            slots = 0
            for lane in queue.lanes.values():
                slots += lane.slots
            if not queue.queued:
                queue.tasks.clear()
            elif slots:
                self._dispatch(queue, slots)
            count, stated = queue.queued + queue.sent, queue.stated
            if count > max(stated, slots) and (stated <= slots or count >= 2 * stated):
                self._demand_at = now
            elif count != stated or not count:
                self._demand_at = min(self._demand_at, now + RESTATE_AFTER_S)
        if now >= self._demand_at:
            self._state_demand(now)
        self.wake_at = min(self._demand_at, self._timer_at)

    def _run_timers(self, now: float) -> None:
        self._timer_at = NEVER
        for route in self.routes.values():
            if now >= route.doom_at:
                self._fail_doomed(route, "its connection closed")
            if now >= route.dial_at:
                route.dial_at = NEVER
                self.commands.append(Dial(route.id, route.address))
            self._timer_at = min(self._timer_at, route.doom_at, route.dial_at)
        for queue in self._active.values():
            if queue.unfit is not None:
                self._give_up(queue, queue.unfit, now)

    def _dispatch(self, queue: Queue, slots: int) -> None:
        level = -(-(queue.queued + queue.sent) // slots)  # Calls per slot, if shared out evenly.
        for name, lane in list(queue.lanes.items()):
            held = len(lane.sent)
            room = min(lane.window, level * lane.slots) - held
            # A busy lane is topped up in a few large batches rather than after every result.
            if room <= 0 or (room < min(queue.queued, lane.window // 3) and held >= lane.slots):
                continue
            while room > 0 and (batch := self._take(queue, lane, room, slots)):
                self._send_batch(queue, lane, batch)
                room -= len(batch)
                if queue.shape.placement == "spread":
                    queue.lanes[name] = queue.lanes.pop(name)  # The others go first next time.

    def _take(self, queue: Queue, lane: Lane, room: int, slots: int) -> list[Task]:
        tasks, sent, batch = queue.tasks, lane.sent, []
        room = min(room, m.MAX_CALLS_PER_MESSAGE)
        while room and tasks:
            task = tasks.popleft()
            if task.dead:
                continue
            if task.job is None:
                queue.queued -= 1
            else:
                size = 1 if task.solo else min(task.job.size, queue.queued // (2 * slots) + 1)
                if task.items > size:
                    if len(sent) >= _PIECES_PER_SLOT * lane.slots:
                        tasks.appendleft(task)
                        break
                    tasks.appendleft(task.part(task.call.id, size, task.items))
                    task = task.part(next(self.ids), 0, size)
                queue.queued -= task.items
            task.lane = lane
            sent[task.call.id] = task
            batch.append(task)
            room -= 1
        queue.sent += len(batch)
        return batch

    def _send_batch(self, queue: Queue, lane: Lane, batch: list[Task]) -> None:
        route, last = lane.node, None
        for task in batch:
            if task.values is not last:
                last = task.values
                for value in last:
                    if value.key not in route.known:
                        route.known.add(value.key)
                        self.commands.append(Transfer(route.id, value))
        brief = queue.sent == 1 and (queue.duration_s or NEVER) < BRIEF_S
        self.commands.append(Submit(route.id, queue.id, batch, brief))

    def _state_demand(self, now: float) -> None:
        wants, was_wanted = [], False
        for queue in list(self._active.values()):
            was_wanted |= queue.stated > 0
            queue.stated = queue.queued + queue.sent
            if queue.stated:
                age_s = now - next((task.queued_at for task in queue.live()), now)
                wants.append(m.Want(queue.id, queue.shape, queue.stated, age_s, queue.duration_s))
            else:
                queue.unfit = None
                del self._active[queue.id]
        if wants or was_wanted:
            self.send(HEAD, m.Demand(wants))
        self._demand_at = now + self._beat_s if wants else NEVER
