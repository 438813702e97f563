"""The bridge between callers' threads and the one thread that runs the client's machine.

Callers only pickle, and append to a mailbox. So no lock guards the machine, and a Ctrl-C in a
caller cannot leave it half updated.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures._base import FINISHED
from functools import partial
from typing import Any

import uvloop

from ebbtide.client import inputs, live
from ebbtide.client.callbacks import Callbacks
from ebbtide.client.future import Future, Hook
from ebbtide.client.groups import GroupView
from ebbtide.client.machine import ClientMachine
from ebbtide.client.mapping import Mapping
from ebbtide.client.shell import ClientShell
from ebbtide.client.tasks import Task
from ebbtide.client.trace import Trace
from ebbtide.client.values import Input, Values
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal, Token, user_of
from ebbtide.model.errors import AuthError, ClusterUnavailable, EbbtideError
from ebbtide.model.habitat import Habitat
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.options import DEFAULT_MAX_PAYLOAD, Terms
from ebbtide.wire import addresses, handshake
from ebbtide.wire.memory import SPARE_S

Action = Callable[[], object]


class Session:
    def __init__(
        self,
        address: str,
        token: str,
        max_payload: int = DEFAULT_MAX_PAYLOAD,
        pickles: bool = True,
        habitat: Habitat | None = None,
        upload: str | None = None,
        cluster: str | None = None,
    ) -> None:
        self.address = address
        self._upload = upload
        self.values = Values(self, max_payload, self._forget)
        self.when_closed: list[Action] = []
        self._max_payload = max_payload
        self._cwd, self._path = os.getcwdb(), list(sys.path)
        if habitat is None or habitat.terms is None:
            token_id = Token.parse(token).id
            job = Principal.of_derived(token_id, "task")  # Inside a job, that is the root.
            name = (f"{job.scope}/" if job else f"{user_of(token_id)}@") + os.urandom(6).hex()
            self._machine = ClientMachine(name, self.environment(), cluster=cluster)
        else:
            name = f"{habitat.root}/{os.urandom(6).hex()}"
            home = m.Route(habitat.node, habitat.node_address, habitat.seat.node_token)
            self._machine = ClientMachine(name, self.environment(), home, habitat.worker)
            self._machine.tether.begin_apart(habitat.terms, ClientShell.now())
        self.id = name
        self.ids = self._machine.ids
        self._tasks: deque[Task] = deque()
        self._actions: deque[Action] = deque()
        self._forgotten: deque[int] = deque()
        self._held = inputs.Held(self.values, self.post, self._release, self._drop)
        self._awaiting_quiet: list[tuple[str | None, Future[None]]] = []
        self._expiry: asyncio.TimerHandle | None = None
        self._callbacks = Callbacks()
        self._awake = False
        self._ended = False
        self._refusal: Callable[[], BaseException] | None = None
        self._failure: Callable[[], EbbtideError] | None = None
        self._closed = threading.Event()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(
            None, self._run, "ebbtide client", (token, pickles), daemon=True
        )
        self._thread.start()
        self._started.result()

    def environment(self) -> m.Environment:
        path = [os.fsencode(os.path.abspath(entry)) for entry in list(sys.path)]
        return m.Environment(self._cwd, path, self._max_payload, self._upload)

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

    def mapping(self, terms: Terms, *details: Any) -> Mapping:
        return Mapping(self, self.localise(terms), *details)

    def localise(self, terms: Terms) -> Terms:
        """The terms as they apply where this client is."""
        return terms

    @property
    def lineage(self) -> tuple[int, ...]:
        return ()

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
            task.blocked = task.terms.actor is not None
            if task.blocked:  # It takes its place in the order now.
                self._tasks.append(task)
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

    def upload(self, digest: str, archive: bytes) -> None:
        if not self.ask(bool, m.HasUpload, digest).result():
            self.ask(None, m.AddUpload, digest, archive).result()

    def why(self, future: Future[Any]) -> str:
        self._check_own()
        answer: Future[str | None] = Future(self)
        self.post(partial(self._why, future, answer))
        return answer.result() or "it has been granted a lease and is about to start"

    def withdraw(self, task: Task, kill: bool) -> None:
        self.post(partial(self._cancel, [task], kill))

    def withdraw_map(self, mapping: object) -> None:
        self.post(partial(self._cancel_where, lambda task: task.handle is mapping, kill=False))

    def call_back(self, callback: Callable[[Any], object], future: Any) -> Hook:
        return self._callbacks.hook(callback, future)

    def tell(self, question: Callable[..., m.Question], *fields: Any) -> None:
        """Give an order whose answer is of no interest, even if the client has closed."""
        self.post(partial(self._ask, question(next(self.ids), *fields), Future(self), None))

    def follow(self, group: GroupView, known_to_head: bool) -> GroupView:
        if known_to_head:
            self.post(partial(self._machine.follow, group.news.resident))
        return self._shell.groups.setdefault(group.news.resident, group)

    def quiet(self, group: str | None = None) -> Future[None]:
        """Done once this client has no unfinished call, or none in that group."""
        future: Future[None] = Future(self)
        self.post(partial(self._await_quiet, group, future))
        return future

    @contextlib.contextmanager
    def tracing(self, trace: Trace) -> Iterator[None]:
        self.check_open()
        self.post(partial(self._shell.traces.add, trace))
        try:
            yield
        finally:
            stopped = threading.Event()
            self.post(partial(self._shell.traces.discard, trace))
            self.post(stopped.set)
            stopped.wait()

    def wait_begins(self) -> None:
        self._check_own()

    def wait_ends(self) -> None:
        pass

    def new_watchers(self) -> list[Any]:
        return []

    def _check_own(self) -> None:
        if self in live.inherited:
            self.check_open()

    def shutdown(self, wait: bool, cancel_queued: bool = False, abort: bool = False) -> None:
        if self in live.inherited:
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
        live.this_thread.session = self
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
                live.sessions.discard(self)
                self._closed.set()

    async def _serve(self, token: str, pickles: bool) -> None:
        self._loop = asyncio.get_running_loop()
        heads = addresses.several(self.address)
        head = (
            await handshake.dial_any(heads, token, pickles)
            if self._machine.tether.connected
            else None
        )
        shell = self._shell = ClientShell(self._machine, self.values, heads, token, pickles)
        shell.stop_on_errors()
        if head is not None:
            shell.attach(head, HEAD)
        shell.step()
        live.sessions.add(self)
        self._started.set_result(None)
        ending = await shell.exited
        if not ending.planned:
            reason = f"the cluster at {self.address} cannot be used: {ending.reason}"
            kind = AuthError if ending.denied else ClusterUnavailable
            self._failure = self._refusal = partial(kind, reason)
        elif link := shell.links.get(HEAD):
            link.send(m.Bye())
        await shell.close()
        self._ended, self._awake = True, False
        self._abandon([*self._take_mail(), *self._unsettled()])
        for future, _ in shell.questions.values():
            future.fail(self._ending())
        for _, future in self._awaiting_quiet:
            future.settle(FINISHED, None, None)
        for group in list(shell.groups.values()):
            group.end(self._ending())

    def _ending(self) -> EbbtideError:
        return self._failure() if self._failure else EbbtideError("the client has closed")

    def _pump(self) -> None:
        self._awake = False
        if self._ended:
            return
        # Each action finds the calls made before it, and no call is sent before an earlier action.
        while True:
            actions = len(self._actions)
            self._admit()
            if not actions and not self._actions:
                break
            for _ in range(actions):
                self._actions.popleft()()
        if forgotten := self._forgotten:
            self._machine.links.forget([forgotten.popleft() for _ in range(len(forgotten))])
            if self._expiry is None:
                self._expire()
        self._before_step()
        self._shell.step()

    def _before_step(self) -> None:
        pass

    def _expire(self) -> None:
        remain = self.values.memory.expire()
        self._expiry = self._loop.call_later(SPARE_S, self._expire) if remain else None

    def _release(self, task: Task) -> None:
        if task.blocked:
            self._machine.unblock(task)
        else:
            self._tasks.append(task)

    def _drop(self, task: Task) -> None:
        self._cancel([task], kill=False)

    def _admit(self) -> None:
        if tasks := self._tasks:
            if sys.path != self._path:
                self._path = list(sys.path)
                self._machine.set_environment(self.environment())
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

    def _cancel_where(self, chosen: Callable[[Task], bool], kill: bool) -> None:
        tasks = [] if self._ended else [task for task in self._unsettled() if chosen(task)]
        self._cancel(tasks, kill)
        for task in tasks:
            inputs.cancel(task)

    def _ask(self, question: m.Question, future: Future[Any], kind: Any) -> None:
        if self._ended:
            future.fail(self._ending())
        else:
            self._shell.questions[question.id] = future, kind
            self._machine.ask(question)

    def _why(self, future: Future[Any], answer: Future[str | None]) -> None:
        task, question, reason = future.task, next(self.ids), None
        if future.done() or task is None or self._ended:
            reason = "it was cancelled" if future.cancelled() else "it has finished"
        elif lacking := self._held.tasks.get(task):
            reason = f"it is waiting for {lacking} of the futures among its arguments"
        elif (reason := self._machine.why(task, question, self._shell.now())) is None:
            self._shell.questions[question] = answer, str | None
            return
        answer.settle(FINISHED, reason, None)

    def _wind_down(self, cancel_queued: bool, abort: bool) -> None:
        if cancel_queued:
            self._cancel_where(lambda task: task.lane is None and task.call.attempt == 1, False)
        finished: Future[None] = Future(self)
        finished.when_done(partial(self._shell.exit, Exit("it was shut down", planned=True)))
        if abort:
            finished.settle(FINISHED, None, None)
        else:
            self._await_quiet(None, finished)

    def _await_quiet(self, group: str | None, future: Future[None]) -> None:
        if self._ended:
            future.settle(FINISHED, None, None)
        else:
            self._awaiting_quiet.append((group, future))
            self._shell.after_step = self._check_quiet

    def _check_quiet(self) -> None:
        if self._tasks or self._actions:
            return
        for entry in list(self._awaiting_quiet):
            group, future = entry
            held = any(group in (None, task.terms.shape.group) for task in self._held.tasks)
            if not held and self._machine.idle(group):
                self._awaiting_quiet.remove(entry)
                future.settle(FINISHED, None, None)
        if not self._awaiting_quiet:
            self._shell.after_step = None

    def disown(self) -> None:
        """In a forked child, which has the sockets but not the thread."""
        self._refusal = partial(
            EbbtideError, "this client belongs to the process that forked this one; make a new one"
        )
        self._awake = True
        for link in self._shell.links.values():
            link.disown()
