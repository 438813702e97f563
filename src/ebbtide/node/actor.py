"""An actor inside its worker: making it, running its methods, and pickling it to move."""

import asyncio
import inspect
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from msgspec import Struct

from ebbtide.model import messages as m
from ebbtide.model.habitat import Habitat
from ebbtide.model.resources import format_size
from ebbtide.node.replies import Replies
from ebbtide.node.values import Values
from ebbtide.wire import references
from ebbtide.wire.packing import Packer, Parts, unpack

_clock = time.monotonic


class Job(Struct):
    values: Values
    caller: str
    call: m.Call
    started: float
    method: Callable[[], Any]


class Actor:
    def __init__(
        self, replies: Replies, habitat: Habitat, values: defaultdict[str, Values]
    ) -> None:
        self._replies = replies
        self._pid = os.getpid()
        self._habitat = habitat
        self._values = values
        self._instance: Any = None
        self._concurrency = 1
        self._environment: m.Environment | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._threads: ThreadPoolExecutor | None = None
        self._running: set[object] = set()  # A loop holds its tasks only weakly.

    def start(self, order: m.StartActor) -> None:
        recipe, values = order.recipe, self._values[order.recipe.creator]
        self._environment, self._concurrency = recipe.environment, order.concurrency
        for key, data in recipe.values.items():
            if data:  # A large one has come ahead, in shared memory.
                values.store(key, data)
        references.here.load = values.load
        Values.redefines = False
        try:
            self._make(recipe, values)
        except BaseException as error:
            failure = self._replies.capture(values, error)
            doing = "its constructor" if recipe.function else "unpickling it"
            reason = f"{doing} raised {failure.summary}\n{failure.traceback}"
            self._replies.conclude(m.ActorDied(order.lease, _printable(reason), True))
        else:
            values.forget(list(recipe.values))
            self._replies.conclude(m.ActorStarted(order.lease))

    def _make(self, recipe: m.Recipe, values: Values) -> None:
        if recipe.function:
            cls, (args, kwargs) = values.load(recipe.function), unpack(recipe.payload)
            self._choose_threads(bool(inspect.getmembers_static(cls, _is_async)))
            self._instance = self._in_its_thread(lambda: cls(*args, **kwargs or {}))
            return
        self._choose_threads(recipe.asynchronous)
        self._instance, classes = self._in_its_thread(lambda: unpack(recipe.payload))
        for caller, tokens in classes.items():
            self._values[caller].classes.update(tokens)

    def _choose_threads(self, asynchronous: bool) -> None:
        if asynchronous:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        elif self._concurrency > 1:
            self._threads = ThreadPoolExecutor(self._concurrency)

    def _in_its_thread(self, action: Callable[[], Any]) -> Any:
        """An async actor's own code always finds its loop running, its constructor included."""

        async def act() -> Any:
            return action()

        if self._loop is None:
            return action()
        return asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    def run(self, values: Values, caller: str, call: m.Call) -> None:
        started = _clock()
        try:
            method = getattr(self._instance, values.load(call.function))
            args, kwargs = unpack(call.payload)
        except BaseException as error:
            return self._answer(Job(values, caller, call, started, object), None, error)
        job = Job(values, caller, call, started, partial(method, *args, **kwargs or {}))
        if self._loop is not None:
            finished = asyncio.run_coroutine_threadsafe(self._await(job), self._loop)
            self._running.add(finished)
            finished.add_done_callback(self._running.discard)
            if self._concurrency == 1:  # Calls are sent ahead, and must wait for their turn.
                finished.result()
        elif self._threads is not None:
            self._threads.submit(self._call, job)
        else:
            self._call(job)
        return None

    def _call(self, job: Job) -> None:
        try:
            result = job.method()
        except BaseException as error:
            self._answer(job, None, error)
        else:
            self._answer(job, result, None)

    async def _await(self, job: Job) -> None:
        try:
            result = job.method()
            if inspect.iscoroutine(result):
                result = await result
        except BaseException as error:
            self._answer(job, None, error)
        else:
            self._answer(job, result, None)

    def _answer(self, job: Job, result: Any, error: BaseException | None) -> None:
        outcome, values, caller, call = m.Outcome.RETURNED, job.values, job.caller, job.call
        if error is None:
            try:
                data = self._replies.result(values, caller, call, result)
            except Exception as unsendable:
                error = unsendable
        if error is not None:
            outcome, data = m.Outcome.RAISED, self._replies.error(values, caller, call, error)
        self._replies.conclude(
            m.Done(
                call.id, outcome, data, _clock() - job.started, 0, caller, job.started, self._pid
            )
        )

    def pack(self, order: m.PackActor) -> None:
        answer = m.ActorPacked(order.lease, order.move, None)
        if self._habitat.busy():
            answer.obstacle, answer.passing = "calls that it made have not finished", True
        elif (
            self._loop
            and not hasattr(self._instance, "__setstate__")
            and self._has_background_tasks()
        ):
            answer.obstacle = "it has asyncio tasks, and no __setstate__ to start them again"
            answer.passing = True
        else:
            try:
                answer.recipe = self._in_its_thread(self._recipe)
            except BaseException as error:
                answer.obstacle = _printable(f"pickling it raised {error!r}")
        self._replies.conclude(answer)

    def _has_background_tasks(self) -> bool:
        return bool(self._in_its_thread(lambda: len(asyncio.all_tasks()) > 1))

    def _recipe(self) -> m.Recipe:
        classes = {caller: dict(values.classes) for caller, values in self._values.items()}
        packed, _ = Packer(lambda *_: NotImplemented).pack((self._instance, classes))
        if isinstance(packed, Parts):
            if packed.size > m.MAX_ACTOR_BYTES:
                size, limit = format_size(packed.size), format_size(m.MAX_ACTOR_BYTES)
                raise ValueError(f"its state takes {size}, and the limit for a move is {limit}")
            packed = b"".join(packed.chunks)
        assert self._environment is not None
        return m.Recipe("", self._environment, 0, packed, {}, self._loop is not None)


def _is_async(member: Any) -> bool:
    return inspect.iscoroutinefunction(getattr(member, "__func__", member))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
