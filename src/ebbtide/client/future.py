"""A `concurrent.futures.Future` that is cheap enough to make a million of.

The standard one builds a condition variable for every future, which costs more time and memory
than all the rest of a call. These share one lock, which is all that `wait` and `as_completed`
need, and a thread that blocks on one brings its own gate.
"""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED as CANCELLED
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any, Protocol, TypeVar

from ebbtide.client.tasks import Task
from ebbtide.model.messages import Call

T = TypeVar("T")
Hook = Callable[[], object]


class Source(Protocol):
    """The client that a future came from."""

    def withdraw(self, task: Any, kill: bool) -> None: ...
    def call_back(self, callback: Callable[[Any], object], future: Any) -> Hook: ...
    def wait_begins(self) -> None: ...
    def wait_ends(self) -> None: ...
    def new_watchers(self) -> list[Any]: ...


class Future(concurrent.futures.Future[T]):
    __slots__ = ("_exception", "_hooks", "_result", "_state", "_watchers", "blob", "source", "task")

    _condition: Any = threading.RLock()

    def __init__(self, source: Source) -> None:
        self._state = PENDING
        self._result: Any = None
        self._exception: BaseException | None = None
        self._hooks: list[Hook] | None = None
        self._watchers: list[Any] | None = None
        self.source = source
        self.task: Any = None
        self.blob: Any = None  # Its value as an argument of other calls.

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        if self._watchers is None:
            self._watchers = self.source.new_watchers()
        return self._watchers

    def result(self, timeout: float | None = None) -> T:
        if self._state is not FINISHED:
            self._wait(timeout)
        if self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            raise self._exception
        finally:
            del self  # The traceback holds this frame; do not make that a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state is not FINISHED:
            self._wait(timeout)
        return self._exception

    def _wait(self, timeout: float | None) -> None:
        gate = threading.Lock()
        gate.acquire()
        if self.when_done(hook := gate.release):
            try:
                self.source.wait_begins()
                gate.acquire(True, -1 if timeout is None else min(max(timeout, 0), 1e9))
            finally:
                self.source.wait_ends()
                with self._condition:
                    if self._hooks:
                        self._hooks.remove(hook)
        if self._state is not FINISHED:
            raise CancelledError if self._state is CANCELLED else TimeoutError

    def when_done(self, hook: Hook) -> bool:
        """Run a quick hook in the thread that settles the future. False if it is too late."""
        with self._condition:
            if self._state is FINISHED or self._state is CANCELLED:
                return False
            if self._hooks is None:
                self._hooks = []
            self._hooks.append(hook)
            return True

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        if self.done() or not self.when_done(self.source.call_back(fn, self)):
            super().add_done_callback(fn)  # Runs it now, and logs what it raises.

    def cancel(self) -> bool:
        """Cancel the call if it has not been sent to a node. `Client.cancel` stops any call."""
        with self._condition:
            return self._state is not RUNNING and self.stop()

    def stop(self) -> bool:
        task = self.task
        if self.settle(CANCELLED, None, None) and task is not None:
            self.source.withdraw(task, kill=True)
        return self._state is CANCELLED

    def set_result(self, result: T) -> None:
        if not self.settle(FINISHED, result, None):
            raise InvalidStateError(repr(self))

    def set_exception(self, exception: BaseException | None) -> None:
        if not self.settle(FINISHED, None, exception):
            raise InvalidStateError(repr(self))

    def fail(self, error: BaseException) -> None:
        self.settle(FINISHED, None, error)

    def settle(self, state: str, result: Any, error: BaseException | None) -> bool:
        """False, and no change, if it was already settled."""
        with self._condition:
            if self._state is FINISHED or self._state is CANCELLED:
                return False
            self._result, self._exception, self.task = result, error, None
            self._state = state
            hooks, self._hooks = self._hooks, None
            if self._watchers:
                for watcher in self._watchers:
                    if state is CANCELLED:
                        watcher.add_cancelled(self)
                    else:
                        (watcher.add_result if error is None else watcher.add_exception)(self)
        if hooks:
            for hook in hooks:
                hook()
        return True

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a future can be an argument of a call, but cannot leave its client otherwise"
        )


def start(tasks: list[Task]) -> list[Call]:
    """Mark futures as running. A call whose future has just been cancelled is left out."""
    calls = []
    with Future._condition:
        for task in tasks:
            handle = task.handle
            if handle._state is PENDING:
                handle._state = RUNNING
            if handle._state is not CANCELLED:
                calls.append(task.call)
    return calls


def unstart(tasks: list[Task]) -> None:
    """These calls came back unstarted, so they can be cancelled again."""
    with Future._condition:
        for task in tasks:
            if task.handle._state is RUNNING and task.call.attempt == 1:
                task.handle._state = PENDING


def _renew_lock() -> None:
    Future._condition = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
