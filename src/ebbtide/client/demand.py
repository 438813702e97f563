"""Telling the head what the client needs and, inside a task, telling the node what it lends.

Growth that needs a decision is stated at once. Anything else waits a little, so that a steady
stream of calls does not involve the head.
"""

import heapq
import itertools
from collections import Counter

from msgspec import structs

from ebbtide.client.tasks import Queue
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, NEVER, Command, Send
from ebbtide.model.shape import Shape

RESTATE_AFTER_S = 0.02
CONTENTION_S = 1.0
# A task's children usually run on the CPU that it lends, and brief ones never need the head.
NESTED_DELAY_S = 0.002
# A task that has been woken often waits again at once.
RESUME_DELAY_S = 0.001
# Of shapes that differ only in priority, this many are named. The rest count with the last.
MAX_PRIORITIES = 16


class Demand:
    def __init__(self, commands: list[Command], home: str | None) -> None:
        self.active: dict[int, Queue] = {}  # Those with calls, or that the head thinks have.
        self.parked: dict[int, Queue] = {}  # Infeasible ones, which need no restating.
        self._restate_all = False
        self.lineage: tuple[int, ...] = ()
        self.due_at = self.lend_at = NEVER
        self._commands = commands
        self._home = home
        self._aside: dict[Shape, list[tuple[int, int, Queue]]] = {}
        self._aside_counts: dict[int, int] = {}
        self._aside_total: Counter[Shape] = Counter()
        self._order = itertools.count()
        self._contended_until = 0.0
        self._lending: int | None = None  # While the task waits: which task it is.
        self._lent: int | None = None  # The same, as the node last heard it.

    def activate(self, queue: Queue) -> None:
        self.active[queue.id] = queue
        self._restate_all |= self.parked.pop(queue.id, None) is not None
        if queue.id in self._aside_counts:
            self._aside_total[_family(queue.shape)] -= self._aside_counts.pop(queue.id)

    def counts(self, queue: Queue) -> bool:
        return queue.id in self.active or queue.id in self.parked or queue.id in self._aside_counts

    def unpark(self, now: float) -> None:
        """The head's verdicts have changed, or it may not know them."""
        if self.parked:
            self.active |= self.parked
            self.parked, self._restate_all, self.due_at = {}, True, now

    def contended(self, now: float) -> None:
        self._contended_until, self.due_at = now + CONTENTION_S, now

    def lend(self, answered: int | None, now: float) -> None:
        if answered != self._lending:
            self._lending = answered
            self.lend_at = now + RESUME_DELAY_S if answered in (None, self._lent) else now

    def reconnected(self, now: float) -> None:
        self._lent, self.lend_at = None, now

    def changed(self, queue: Queue, slots: int, now: float) -> None:
        count, stated, urgent_at = queue.queued + queue.sent, queue.stated, now
        if self._home is not None:
            if self._lending is not None and count != queue.lent_for:
                rose = count > queue.lent_for
                self.lend_at = now if rose else min(self.lend_at, now + RESTATE_AFTER_S)
            borrowed = queue.borrowed
            count, slots, urgent_at = (
                max(0, count - borrowed),
                slots - borrowed,
                now + NESTED_DELAY_S,
            )
        if count > max(stated, slots) and (stated <= slots or count >= 2 * stated):
            self.due_at = min(self.due_at, urgent_at)
        elif count != stated and min(count, stated) < slots and now < self._contended_until:
            self.due_at = now
        elif count != stated or not count:
            self.due_at = min(self.due_at, now + RESTATE_AFTER_S)

    def tell_head(self, now: float) -> None:
        wants, was_wanted = [], False
        if whole := self._restate_all:
            self.unpark(now)
            self._restate_all = False
        if self._aside or len(self.active) > MAX_PRIORITIES:
            self._set_aside()
        for queue in list(self.active.values()):
            was_wanted |= queue.stated > 0
            count, borrowed = queue.queued + queue.sent, queue.borrowed
            queue.stated = max(0, count - borrowed)
            if queue.stated:
                wants.append(self._want(queue, queue.stated, borrowed, now))
                if queue.unfit and not queue.lanes and self._home is None:
                    self.parked[queue.id] = self.active.pop(queue.id)
            else:
                queue.unfit = None
            if not count:
                self.lend_at = min(self.lend_at, now if queue.lent_for else NEVER)
                queue.lent_for = 0
                del self.active[queue.id]
        if self._aside:
            self._count_the_rest(wants)
        keep = bool(self.parked) and not whole
        if wants or was_wanted or keep:
            self._commands.append(Send(HEAD, m.Demand(wants, keep)))
        self.due_at = now + m.DEMAND_BEAT_S if wants or keep else NEVER

    def tell_node(self, connected: bool, now: float) -> None:
        self.lend_at = NEVER
        if self._home is None or not connected or (self._lending is None and self._lent is None):
            return
        lending, wants, same = self._lending, [], self._lending == self._lent
        for queue in self.active.values():
            count = 0 if lending is None else queue.queued + queue.sent
            same &= count == queue.lent_for
            queue.lent_for = count
            if count:
                wants.append(self._want(queue, count, 0, now))
        self._lent = lending
        if not (same and wants):
            statement = m.Lend(0, None) if lending is None else m.Lend(lending, wants)
            self._commands.append(Send(self._home, statement))

    def _want(self, queue: Queue, count: int, borrowed: int, now: float) -> m.Want:
        age_s = now - next((task.queued_at for task in queue.live()), now)
        return m.Want(
            queue.id, queue.shape, count, age_s, queue.duration_s, self.lineage, borrowed > 0
        )

    def _set_aside(self) -> None:
        """Keep only the highest priorities of each shape active, and the rest in a heap."""
        for heap in self._aside.values():
            restored = 0
            while heap and restored < MAX_PRIORITIES:
                queue = heapq.heappop(heap)[-1]
                if queue.id in self._aside_counts and queue.queued + queue.sent:
                    restored += 1
                    self.activate(queue)
                elif queue.id in self._aside_counts:  # All its calls were cancelled.
                    self._aside_total[_family(queue.shape)] -= self._aside_counts.pop(queue.id)
        self._aside = {family: heap for family, heap in self._aside.items() if heap}
        named: Counter[Shape] = Counter()
        for queue in sorted(self.active.values(), key=lambda queue: -queue.shape.priority):
            family = _family(queue.shape)
            named[family] += queue.queued > 0
            if named[family] > MAX_PRIORITIES and queue.queued and not queue.lanes:
                del self.active[queue.id]
                queue.stated, queue.unfit = 0, None
                self._aside_counts[queue.id] = queue.queued
                self._aside_total[family] += queue.queued
                entry = (-queue.shape.priority, next(self._order), queue)
                heapq.heappush(self._aside.setdefault(family, []), entry)

    def _count_the_rest(self, wants: list[m.Want]) -> None:
        """What is set aside still needs nodes, so it counts with the lowest of its kind."""
        by_priority = sorted(wants, key=lambda want: -want.shape.priority)
        for family, want in {_family(want.shape): want for want in by_priority}.items():
            want.count += self._aside_total[family]


def _family(shape: Shape) -> Shape:
    return structs.replace(shape, priority=0)
