"""The client inside a worker, which all its tasks share.

While a task waits on it, in whatever way, the task's CPU is lent to the node. A task does not end
before its calls have, so no work is left behind on a worker that could be reaped or drained.
"""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from ebbtide.client.future import Future, Hook
from ebbtide.client.mapping import Mapping
from ebbtide.client.session import Session
from ebbtide.client.tasks import Task
from ebbtide.model.errors import EbbtideError
from ebbtide.model.habitat import Habitat
from ebbtide.model.options import Terms
from ebbtide.model.shape import MAX_DEPTH, Shape

H = TypeVar("H")
# The end of a wait this short is not worth waking the client's thread for.
BRIEF_WAIT_S = 0.002


class _Unfinished(list[Any]):
    """Futures and maps that may not be done. Any thread may add to it."""

    def __init__(self) -> None:
        self._pruning = threading.Lock()
        self._prune_above = 64

    def note(self, handle: H) -> H:
        self.append(handle)
        if len(self) > self._prune_above:
            self.prune()
        return handle

    def prune(self) -> bool:
        """True if any is left."""
        with self._pruning:
            count = len(self)
            self[:count] = [made for made in dict.fromkeys(self[:count]) if not made.done()]
            self._prune_above = 2 * len(self) + 64
        return bool(self)


class NestedSession(Session):
    def __init__(self, habitat: Habitat) -> None:
        self._habitat = habitat
        self._waits: list[None] = []  # One for each thread that waits; a list is atomic.
        self._made = _Unfinished()
        self._watching = False  # The client's thread will soon look whether the wait is over.
        super().__init__(
            habitat.head, habitat.seat.token, habitat.max_payload, True, habitat, habitat.upload
        )
        habitat.settle, habitat.busy = self._settle, self._made.prune

    def localise(self, terms: Terms) -> Terms:
        return _localised(terms, self._habitat.seat.shape, self._habitat.node)

    @property
    def lineage(self) -> tuple[int, ...]:
        return self._habitat.seat.lineage

    def submit(self, terms: Terms, fn: Any, args: tuple[Any, ...], kwargs: Any) -> Future[Any]:
        return super().submit(terms if terms.actor else self.localise(terms), fn, args, kwargs)

    def enqueue(self, task: Task, notes: list[Any] | None) -> None:
        super().enqueue(task, notes)
        self._made.note(task.handle)

    def _settle(self, succeeded: bool) -> None:
        if self._made and self._made.prune():
            if not succeeded:  # Calls to actors have effects that others may count on.
                self.post(partial(self._cancel_where, lambda t: t.terms.actor is None, kill=True))
            self.quiet().result()

    def finish(self, made: list[Any], wait: bool, cancel_queued: bool) -> None:
        """What shutting down means for one `Client`. The connection stays, for the others."""
        mine = {handle for handle in made if not handle.done()}
        if mine and cancel_queued:
            self.post(
                partial(self._cancel_where, lambda t: t.handle in mine and t.lane is None, False)
            )
        for handle in mine if wait else ():
            if isinstance(handle, Future):
                concurrent.futures.wait([handle])
            else:
                handle.wait()

    def shutdown(self, wait: bool, cancel_queued: bool = False, abort: bool = False) -> None:
        """It ends with its worker."""

    # Lending

    def wait_begins(self) -> None:
        self._waits.append(None)
        self._check_own()
        if not self._awake:
            self._wake()

    def wait_ends(self) -> None:
        self._waits.pop()
        if not self._awake and not self._watching:
            self._wake()

    def _before_step(self) -> None:
        demand = self._machine.demand
        demand.lineage = self._habitat.seat.lineage
        demand.lend(self._habitat.answered if self._waits else None, self._shell.now())
        if self._waits and not self._watching:
            self._watching = True
            self._loop.call_later(BRIEF_WAIT_S, self._look_again)

    def _look_again(self) -> None:
        self._watching = False
        if not self._waits:
            self._pump()

    def new_watchers(self) -> list[Any]:
        return _Watchers(self)

    def call_back(self, callback: Callable[[Any], object], future: Any) -> Hook:
        if getattr(callback, "__module__", "") == "asyncio.futures":  # It is being awaited.
            self.wait_begins()
            if not future.when_done(self.wait_ends):
                self.wait_ends()
        return super().call_back(callback, future)


class Scope:
    """One `Client`'s use of its worker's session, so that closing it touches only its own calls."""

    def __init__(self, session: NestedSession) -> None:
        self.session = session
        self._made = _Unfinished()

    def submit(self, *call: Any) -> Future[Any]:
        return self._made.note(self.session.submit(*call))

    def mapping(self, *details: Any) -> Mapping:
        return self._made.note(self.session.mapping(*details))

    def shutdown(self, wait: bool, cancel_queued: bool = False) -> None:
        self.session.finish(self._made, wait, cancel_queued)


class _Watchers(list[Any]):
    """`wait` and `as_completed` add a waiter here, and then block on its event."""

    def __init__(self, session: NestedSession) -> None:
        self._session = session

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, _LendingEvent):
            waiter.event = _LendingEvent(self._session)
        super().append(waiter)


class _LendingEvent(threading.Event):
    def __init__(self, session: NestedSession) -> None:
        super().__init__()
        self._session = session

    def wait(self, timeout: float | None = None) -> bool:
        if self.is_set():
            return True
        try:
            self._session.wait_begins()
            return super().wait(timeout)
        finally:
            self._session.wait_ends()


@functools.lru_cache(maxsize=1024)
def _localised(terms: Terms, parent: Shape, node: str) -> Terms:
    if (depth := parent.depth + 1) > MAX_DEPTH:
        raise EbbtideError(f"tasks are nested more than {MAX_DEPTH} deep, which is the limit")
    shape = terms.shape
    if parent.confine and shape.group is None:
        shape = structs.replace(shape, group=parent.group, confine=True)
    near = node if shape.placement == "local" else None
    shape = structs.replace(shape, depth=depth if shape.kind == "task" else 0, near=near)
    return structs.replace(terms, shape=shape)
