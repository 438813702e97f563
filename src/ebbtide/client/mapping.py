"""`map`: items are pickled in blocks at the call, and cut into chunks when they are sent."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ebbtide.client.tasks import Job, Task
from ebbtide.client.values import Input
from ebbtide.model.messages import Call
from ebbtide.model.options import Terms
from ebbtide.wire.failures import Failure

if TYPE_CHECKING:
    from ebbtide.client.session import Session

MAX_BLOCK_ITEMS = 8192
BLOCK_BYTES = 48 * 1024
# A slow iterator gets smaller blocks, so that its first items do not wait for its later ones.
BLOCK_S = 0.01


class Raised:
    """Stands in a list of results for an item that failed."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Mapping:
    _state = None  # Chunks have no future of their own to be marked as running.

    def __init__(
        self,
        session: "Session",
        terms: Terms,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        chunksize: int | None,
        buffersize: int | None,
    ) -> None:
        self.advance: Callable[[int], object] | None = None  # Told of items as they finish.
        self._session = session
        self._terms = terms
        self._function = session.values.mapped(fn)
        self._star = len(iterables) != 1
        self._items: Iterator[Any] | None = (
            zip(*iterables, strict=False) if self._star else iter(iterables[0])
        )
        self._buffersize = buffersize
        self._max_block = min(chunksize or MAX_BLOCK_ITEMS, (buffersize or 2**31) // 4 or 1)
        if not terms.retries:  # A crash loses a whole chunk's results, and these may not rerun.
            self._max_block = 1
        self._block = 1
        self._job = Job()
        self._submitted = 0
        self._finished: dict[int, tuple[list[Any], bool]] = {}  # By the first item's index.
        self._changed = threading.Condition()

    # The caller's thread

    def feed(self, taken: int = 0) -> None:
        """Submit all that is left or, with a buffer, as much as fits in it."""
        while self._items is not None:
            size = self._block
            if self._buffersize and self._submitted + size > taken + self._buffersize:
                return
            started = time.monotonic()
            block = list(itertools.islice(self._items, size))
            slow = time.monotonic() - started
            if len(block) < size:
                self._items = None
            weight = self._submit(block) if block else 0
            scale = min(4, BLOCK_BYTES / (weight + 1), BLOCK_S / (slow + 1e-9))
            self._block = max(1, min(int(size * scale), self._max_block, MAX_BLOCK_ITEMS))

    def _submit(self, block: list[Any]) -> int:
        """The bytes sent. A block is halved until what is large, late or broken stands alone."""
        values, alone = self._session.values, len(block) == 1
        try:
            packed = (values.payload if alone else values.small_payload)((block, self._star))
        except Exception as error:
            packed = None
            if alone:
                self._store(self._submitted, [Raised(error)], True)
                self._submitted += 1
                return 0
        if packed is None or (not alone and any(type(note) is Input for note in packed[1])):
            half = len(block) // 2
            return self._submit(block[:half]) + self._submit(block[half:])
        payload, notes = packed
        key, span = self._function[0].key, (0, len(block))
        call = Call(next(self._session.ids), key, payload, (), 1, self._terms.timeout, span)
        task = Task(call, self._terms, self, self._function, self._job, self._submitted)
        self._session.enqueue(task, notes)
        self._submitted += len(block)
        return len(payload) if not notes or not alone else max(len(payload), BLOCK_BYTES // 2)

    def results(self, deadline: float | None, return_exceptions: bool) -> Iterator[Any]:
        taken = 0
        try:
            while True:
                self.feed(taken)
                if taken == self._submitted:
                    return
                results, mixed = self._next(taken, deadline)
                taken += len(results)
                if not mixed:
                    yield from results
                    continue
                for result in results:
                    if type(result) is not Raised:
                        yield result
                    elif return_exceptions:
                        yield result.error
                    else:
                        raise result.error
        finally:
            if taken < self._submitted:
                self.abandon()

    def abandon(self) -> None:
        self._session.withdraw_map(self)

    def _next(self, index: int, deadline: float | None) -> tuple[list[Any], bool]:
        with self._changed:
            if index not in self._finished:
                self._session.before_wait()
                timeout = None if deadline is None else deadline - time.monotonic()
                if not self._changed.wait_for(lambda: index in self._finished, timeout):
                    raise TimeoutError
            return self._finished.pop(index)

    # The client's thread

    def settle(self, task: Task, results: list[Any], mixed: bool) -> None:
        assert task.call.span is not None
        if mixed:
            results = [Raised(r.rebuild()) if type(r) is Failure else r for r in results]
        self._store(task.offset + task.call.span[0], results, mixed)

    def fail(self, task: Task, error: BaseException) -> None:
        self.settle(task, [Raised(error)] * task.items, True)

    def _store(self, index: int, results: list[Any], mixed: bool) -> None:
        if self.advance is not None:
            self.advance(len(results))
        with self._changed:
            self._finished[index] = results, mixed
            self._changed.notify()
