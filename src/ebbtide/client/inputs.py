"""Calls that wait for futures among their arguments. They join a queue once all have values."""

import concurrent.futures
from collections.abc import Callable
from functools import partial
from typing import Any

from ebbtide.client.future import Future
from ebbtide.client.tasks import Task
from ebbtide.client.values import Blob, Input, Values


def attach(task: Task, blobs: list[Blob]) -> None:
    """Make the task carry these blobs, and those that they need."""
    needs = {blob.key: blob for outer in blobs for blob in (outer, *outer.needs)}
    task.values += tuple(needs.values())
    task.call.needs += tuple(needs)


class Held:
    """Used on the client's own thread only."""

    def __init__(
        self,
        values: Values,
        post: Callable[[Callable[[], None]], None],
        release: Callable[[Task], None],
        drop: Callable[[Task], None],
    ) -> None:
        self.tasks: dict[Task, int] = {}  # How many inputs each still lacks.
        self._values = values
        self._post = post
        self._release = release
        self._drop = drop

    def add(self, task: Task, inputs: list[Input]) -> None:
        if task.dead:
            return
        self.tasks[task] = len(inputs)
        for needed in inputs:
            arrived = partial(self._arrived, task, needed)
            # Always through the mailbox, so that a failure runs down a long chain in a loop.
            hook: Callable[..., None] = partial(self._later, arrived)
            if not isinstance(needed.future, Future):
                needed.future.add_done_callback(hook)
            elif not needed.future.when_done(hook):
                hook()

    def _later(self, action: Callable[[], None], *_: Any) -> None:
        self._post(action)

    def _arrived(self, task: Task, needed: Input) -> None:
        if task not in self.tasks:
            return
        error = fill(self._values, needed)
        self.tasks[task] -= 1
        if error is None:
            attach(task, [needed.blob])
            if self.tasks[task]:
                return
        del self.tasks[task]
        if error is None:
            self._release(task)
            return
        self._drop(task)
        if needed.future.cancelled():
            cancel(task)
        else:
            fail(task, error)


def fill(values: Values, needed: Input) -> BaseException | None:
    """Fix the value of a finished future, or return why it has none."""
    try:
        if (error := needed.future.exception()) is None:
            values.fill(needed.blob, needed.future.result())
    except Exception as failure:
        return failure
    return error


def fail(task: Task, error: BaseException) -> None:
    if task.job is None:
        task.handle.fail(error)
    else:
        task.handle.fail(task, error)


def cancel(task: Task) -> None:
    if task.job is None:
        task.handle.stop()
    else:
        task.handle.fail(task, concurrent.futures.CancelledError())
