"""The bridge between callers' threads and the one thread that runs the client's machine.

Callers only pickle, and append to a mailbox. So no lock guards the machine, and a Ctrl-C in a
caller cannot leave it half updated.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures._base import FINISHED
from functools import partial
from typing import Any

import uvloop

from ebbtide.client import inputs
from ebbtide.client.callbacks import Callbacks
from ebbtide.client.future import Future, Hook
from ebbtide.client.machine import ClientMachine
from ebbtide.client.mapping import Mapping
from ebbtide.client.shell import ClientShell
from ebbtide.client.tasks import Task
from ebbtide.client.values import Input, Values
from ebbtide.model import messages as m
from ebbtide.model.errors import ClusterUnavailable, EbbtideError
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.options import DEFAULT_MAX_PAYLOAD, Terms
from ebbtide.wire import handshake

Action = Callable[[], object]

_live: set["Session"] = set()


class Session:
    def __init__(
        self,
        address: str,
        token: str,
        max_payload: int = DEFAULT_MAX_PAYLOAD,
        pickles: bool = True,
    ) -> None:
        self.address = address
        self.values = Values(self, max_payload, self._forget)
        self.when_closed: list[Action] = []
        self._max_payload = max_payload
        self._cwd, self._path = os.getcwd(), list(sys.path)
        self._machine = ClientMachine(f"client-{os.urandom(6).hex()}", self._environment())
        self.ids = self._machine.ids
        self._tasks: deque[Task] = deque()
        self._actions: deque[Action] = deque()
        self._forgotten: deque[int] = deque()
        self._held = inputs.Held(self.values, self.post, self._tasks.append)
        self._callbacks = Callbacks()
        self._awake = False
        self._ended = False
        self._refusal: Callable[[], BaseException] | None = None
        self._failure: Callable[[], BaseException] | None = None
        self._closed = threading.Event()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(
            None, self._run, "ebbtide client", (token, pickles), daemon=True
        )
        self._thread.start()
        self._started.result()

    def _environment(self) -> m.Environment:
        path = [os.path.abspath(entry) for entry in self._path]
        return m.Environment(self._cwd, path, self._max_payload)

    # Any thread

    def submit(self, terms: Terms, fn: Any, args: tuple[Any, ...], kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future(self)
        try:
            function, payload, notes = self.values.call(fn, args, kwargs)
        except Exception as error:
            self.check_open()
            future.fail(error)
            return future
        call = m.Call(next(self.ids), function[0].key, payload, (), 1, terms.timeout)
        future.task = task = Task(call, terms, future, function)
        self.enqueue(task, notes)
        return future

    def mapping(self, *details: Any) -> Mapping:
        return Mapping(self, *details)

    def enqueue(self, task: Task, notes: list[Any] | None) -> None:
        if self._refusal is not None:
            task.handle = None
            raise self._refusal()
        if not notes or self._resolve(task, notes):
            self._tasks.append(task)
            if not self._awake:
                self._wake()

    def _resolve(self, task: Task, notes: list[Any]) -> bool:
        """Give the task the blobs that it needs. False if it has to wait for futures."""
        awaited = [note for note in notes if type(note) is Input]
        inputs.attach(task, [note for note in notes if type(note) is not Input])
        for needed in awaited:
            if needed.future.done():  # Its value is fixed now; any error is dealt with later.
                inputs.fill(self.values, needed)
        if awaited:
            self.post(partial(self._held.add, task, awaited))
        return not awaited

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal()

    def post(self, action: Action) -> None:
        self._actions.append(action)
        if not self._awake:
            self._wake()

    def _wake(self) -> None:
        self._awake = True
        try:
            self._loop.call_soon_threadsafe(self._pump)
        except BaseException as error:  # The loop has closed, or Ctrl-C came at this very moment.
            self._awake = False
            if not isinstance(error, RuntimeError):
                raise
        if self._ended:
            self._awake = False
            self._abandon(self._take_mail())

    def _forget(self, key: int) -> None:
        if not self._ended:
            self._forgotten.append(key)
            if not self._awake:
                self._wake()

    def ask(self, kind: Any, question: Callable[..., m.Question], *fields: Any) -> Future[Any]:
        self.check_open()
        future: Future[Any] = Future(self)
        self.post(partial(self._ask, question(next(self.ids), *fields), future, kind))
        return future

    def why(self, future: Future[Any]) -> str:
        self.before_wait()
        answer: Future[str | None] = Future(self)
        self.post(partial(self._why, future, answer))
        return answer.result() or "it has been granted a lease and is about to start"

    def withdraw(self, task: Task, kill: bool) -> None:
        self.post(partial(self._cancel, [task], kill))

    def withdraw_map(self, mapping: object) -> None:
        self.post(
            lambda: self._cancel([t for t in self._unsettled() if t.handle is mapping], False)
        )

    def call_back(self, callback: Callable[[Any], object], future: Any) -> Hook:
        return self._callbacks.hook(callback, future)

    def before_wait(self) -> None:
        if _inherited and self in _inherited:
            self.check_open()

    def shutdown(self, wait: bool, cancel_queued: bool = False, abort: bool = False) -> None:
        if self in _inherited:
            return
        self._refusal = self._refusal or partial(
            RuntimeError, "cannot schedule new futures after shutdown"
        )
        self.post(partial(self._wind_down, cancel_queued, abort))
        current = threading.current_thread()
        if wait and current is not self._thread:
            self._closed.wait()
            if (thread := self._callbacks.thread) and thread is not current and not abort:
                thread.join()

    # The client's own thread

    def _run(self, token: str, pickles: bool) -> None:
        try:
            uvloop.run(self._serve(token, pickles))
        except BaseException as error:
            if self._started.done():
                raise
            self._ended = True
            self._started.set_exception(error)
        finally:
            self._callbacks.finish()
            self.values.clear()
            try:
                for action in self.when_closed:
                    action()
            finally:
                _live.discard(self)
                self._closed.set()

    async def _serve(self, token: str, pickles: bool) -> None:
        self._loop = asyncio.get_running_loop()
        head = await handshake.dial(self.address, token, pickles=pickles)
        shell = self._shell = ClientShell(self._machine, self.values, self.address, token)
        shell.stop_on_errors()
        shell.attach(head, HEAD)
        shell.step()
        _live.add(self)
        self._started.set_result(None)
        ending = await shell.exited
        if not ending.planned:
            reason = f"the cluster at {self.address} cannot be used: {ending.reason}"
            self._failure = self._refusal = partial(ClusterUnavailable, reason)
        await shell.close()
        self._ended, self._awake = True, False
        self._abandon([*self._take_mail(), *self._unsettled()])
        for future, _ in shell.questions.values():
            future.fail(self._failure() if self._failure else EbbtideError("the client has closed"))

    def _pump(self) -> None:
        self._awake = False
        if self._ended:
            return
        # Actions are counted first, so that each finds the calls that were submitted before it.
        actions = len(self._actions)
        self._admit()
        for _ in range(actions):
            self._actions.popleft()()
        if actions:
            self._admit()
        if forgotten := self._forgotten:
            self._machine.forget([forgotten.popleft() for _ in range(len(forgotten))])
        self._shell.step()

    def _admit(self) -> None:
        if tasks := self._tasks:
            if sys.path != self._path:
                self._path = list(sys.path)
                self._machine.set_environment(self._environment())
            self._machine.submit([tasks.popleft() for _ in range(len(tasks))], self._shell.now())

    def _take_mail(self) -> list[Task]:
        """After the end: run what was posted, and return the calls that never got in."""
        tasks = []
        with contextlib.suppress(IndexError):
            while True:
                self._actions.popleft()()
        with contextlib.suppress(IndexError):
            while True:
                tasks.append(self._tasks.popleft())
        return [*tasks, *self._held.tasks]

    def _unsettled(self) -> list[Task]:
        return [*self._machine.tasks(), *self._held.tasks]

    def _abandon(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._held.tasks.pop(task, None)
        for task in tasks:
            if self._failure is not None:
                inputs.fail(task, self._failure())
            else:
                inputs.cancel(task)

    def _cancel(self, tasks: list[Task], kill: bool) -> None:
        if not self._ended:
            for task in tasks:
                self._held.tasks.pop(task, None)
            self._machine.cancel(tasks, kill)

    def _ask(self, question: m.Question, future: Future[Any], kind: Any) -> None:
        if self._ended:
            future.fail(self._failure() if self._failure else EbbtideError("the client has closed"))
        else:
            self._shell.ask(question, future, kind)

    def _why(self, future: Future[Any], answer: Future[str | None]) -> None:
        task, reason = future.task, None
        if future.done() or task is None:
            reason = "it was cancelled" if future.cancelled() else "it has finished"
        elif lacking := self._held.tasks.get(task):
            reason = f"it is waiting for {lacking} of the futures among its arguments"
        elif (reason := self._machine.why(task, self._shell.now())) is None:
            return self._ask(m.WhyShape(next(self.ids), task.queue.id), answer, str | None)
        answer.settle(FINISHED, reason, None)

    def _wind_down(self, cancel_queued: bool, abort: bool) -> None:
        if self._ended:
            return
        if cancel_queued:
            queued = [t for t in self._unsettled() if t.lane is None and t.call.attempt == 1]
            self._cancel(queued, kill=False)
            for task in queued:
                inputs.cancel(task)
        self._shell.after_step = self._close if abort else self._close_if_idle

    def _close_if_idle(self) -> None:
        if not (self._tasks or self._actions or self._held.tasks) and self._machine.idle():
            self._close()

    def _close(self) -> None:
        self._shell.exit(Exit("it was shut down", planned=True))

    def _disown(self) -> None:
        """In a forked child, which has the sockets but not the thread."""
        self._refusal = partial(
            EbbtideError, "this client belongs to the process that forked this one; make a new one"
        )
        self._awake = True
        for link in self._shell.links.values():
            link.disown()


def interrupted() -> bool:
    """Whether the program is ending because of Ctrl-C."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


def finish_all() -> None:
    """A script that ends waits for its calls, as with the standard pool."""
    try:
        for session in list(_live):
            session.shutdown(wait=True, abort=interrupted())
    finally:
        for session in list(_live):
            session.shutdown(wait=True, abort=True)


_inherited: list[Session] = []  # Kept alive: collecting a loop would disturb the parent's.


def _after_fork() -> None:
    while _live:
        _inherited.append(session := _live.pop())
        session._disown()


atexit.register(finish_all)
os.register_at_fork(after_in_child=_after_fork)
