"""The actor that runs trials, one at a time, and what a trial sees."""

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import ebbtide

Resources = list[dict[str, float]]


class News(NamedTuple):
    value: Any
    checkpoint: Any
    done: bool
    draining: bool


class _Stopped(BaseException):
    """Not an Exception, so that a trial's own handlers let it pass."""


class Trial:
    """`checkpoint` is None at the start, and otherwise the last one that was reported."""

    def __init__(self, number: int, config: Any, resources: Resources, checkpoint: Any) -> None:
        self.number = number
        self.config = config
        self.resources = resources
        self.checkpoint = checkpoint
        self._news: queue.SimpleQueue[News | BaseException] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Resources | None] = queue.SimpleQueue()
        self._stopped = False

    def report(self, value: Any, checkpoint: Any = None) -> None:
        """The trial may be ended here, to be pruned or to go on elsewhere from `checkpoint`.

        Afterwards `resources` may have changed.
        """
        if not self._stopped:
            self._news.put(News(value, checkpoint, False, ebbtide.context().draining))
            answer = self._answers.get()
            self.resources, self._stopped = answer or self.resources, answer is None
        if self._stopped:
            raise _Stopped
        if checkpoint is not None:
            self.checkpoint = checkpoint

    def _run(self, train: Callable[["Trial"], Any]) -> None:
        try:
            value = train(self)
        except _Stopped:
            value = None
        except BaseException as error:
            return self._news.put(error)
        return self._news.put(News(value, None, True, ebbtide.context().draining))


class Runner:
    """A trial has a thread of its own, so that each of its reports can be the result of a call."""

    def begin(self, train: Callable[[Trial], Any], *details: Any) -> News:
        self._trial = Trial(*details)
        threading.Thread(target=self._trial._run, args=(train,), daemon=True).start()
        return self._listen()

    def resume(self, resources: Resources | None) -> News:
        """With None, the trial ends at the report that it is in."""
        self._trial._answers.put(resources)
        return self._listen()

    def ping(self) -> None:
        pass

    def _listen(self) -> News:
        if isinstance(news := self._trial._news.get(), BaseException):
            raise news
        return news
