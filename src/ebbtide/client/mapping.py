"""`map`: items are pickled in blocks at the call, and cut into chunks when they are sent."""

import itertools
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ebbtide.client.tasks import Job, Task
from ebbtide.client.values import Input
from ebbtide.model.messages import Call
from ebbtide.model.options import Terms
from ebbtide.wire.failures import Failure
from ebbtide.wire.packing import ATOMS, is_flat, unpack

if TYPE_CHECKING:
    from ebbtide.client.session import Session

MAX_BLOCK_ITEMS = 16384
BLOCK_BYTES = 96 * 1024
# A slow iterator gets smaller blocks, so that its first items do not wait for its later ones.
BLOCK_S = 0.01


class Raised:
    """Stands in a list of items or of results for one that failed."""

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
        # Reading these runs no code, so their items can be read first and looked at together.
        self._inert = all(type(iterable) in (list, tuple, range) for iterable in iterables)
        self._buffersize = buffersize
        self._max_block = min(chunksize or MAX_BLOCK_ITEMS, (buffersize or 2**31) // 4 or 1)
        if not terms.retries:  # A crash loses a whole chunk's results, and these may not rerun.
            self._max_block = 1
        self._block = 1
        self._job = Job()
        self._notes: dict[int, list[Any]] = {}  # What sealed items refer to, by their id.
        self._broken = False  # An item of the current block could not be sealed.
        self._input_error: Exception | None = None
        self._submitted = 0
        self._settled = 0
        # Not a Condition, which a Ctrl-C at the wrong moment would leave locked.
        self._arrivals: queue.SimpleQueue[tuple[int, list[Any], bool]] = queue.SimpleQueue()
        self._early: dict[int, tuple[list[Any], bool]] = {}  # By the first item's index.

    def done(self) -> bool:
        return self._settled >= self._submitted

    # The caller's thread

    def feed(self, taken: int = 0) -> None:
        """Submit all that is left or, with a buffer, as much as fits in it."""
        while self._items is not None:
            size = self._block
            if self._buffersize and self._submitted + size > taken + self._buffersize:
                return
            started = time.monotonic()
            block = self._read(self._items, size)
            slow = time.monotonic() - started
            if len(block) < size:
                self._items = None
            weight = self._submit(block) if block else 0
            self._notes, self._broken = {}, False
            scale = min(4, BLOCK_BYTES / (weight + 1), BLOCK_S / (slow + 1e-9))
            self._block = max(1, min(int(size * scale), self._max_block, MAX_BLOCK_ITEMS))

    def _read(self, items: Iterator[Any], count: int) -> list[Any]:
        """Whatever could change is pickled as it is read, since the iterator may reuse it."""
        block, seal = [], self._seal
        if self._inert:
            block = list(itertools.islice(items, count))
            if ATOMS.issuperset(map(type, block)):
                return block
            items, block = iter(block), []
        try:
            for item in itertools.islice(items, count):
                block.append(item if type(item) in ATOMS else seal(item))
        except Exception as error:
            if not self._buffersize:
                raise
            self._input_error = error  # Raised in its turn, after the results before it.
        return block

    def _seal(self, item: Any) -> Any:
        if is_flat(item):
            return item
        try:
            payload, notes = self._session.values.payload(item)
        except Exception as error:
            self._broken = True
            return Raised(error)
        sealed = [payload]
        if notes:
            self._notes[id(sealed)] = notes
        return sealed

    def _submit(self, block: list[Any]) -> int:
        """The bytes sent. A block is halved until what is large, late or broken stands alone."""
        values, alone = self._session.values, len(block) == 1
        notes = [n for item in block for n in self._notes.get(id(item), ())] if self._notes else []
        broken = self._broken and any(type(item) is Raised for item in block)
        payload: bytes | None = None
        if alone and not broken:
            try:
                payload, large = values.payload((block, self._star))
                notes += large
            except Exception as error:
                block = [Raised(error)]
        elif not broken and not any(type(note) is Input for note in notes):
            payload = values.small_payload((block, self._star))
        if payload is None and not alone:
            half = len(block) // 2
            return self._submit(block[:half]) + self._submit(block[half:])
        offset, self._submitted = self._submitted, self._submitted + len(block)
        if payload is None:
            self._store(offset, block, True)
            return 0
        function, span = self._function[0], (0, len(block))
        call = Call(
            next(self._session.ids), function.key, payload, (), 1, self._terms.timeout, span
        )
        task = Task(call, self._terms, self, self._function, self._job, offset)
        self._session.enqueue(task, [*notes, *function.needs])
        own = {note.key: note.size for note in notes if type(note) is not Input and not note.code}
        return len(payload) + min(BLOCK_BYTES, sum(own.values())) * (len(own) >= len(block))

    def results(self, deadline: float | None, return_exceptions: bool) -> Iterator[Any]:
        taken = 0
        try:
            while True:
                self.feed(taken)
                if taken == self._submitted:
                    break
                results, mixed = self._next(taken, deadline)
                taken += len(results)
                if not mixed:
                    yield from results
                    continue
                results.reverse()
                while results:  # Each is the caller's alone once it has been yielded.
                    if type(results[-1]) is not Raised:
                        yield results.pop()
                    elif return_exceptions:
                        yield results.pop().error
                    else:
                        raise results.pop().error
        finally:
            if taken < self._submitted:
                self.abandon()
        if self._input_error is not None:
            raise self._input_error

    def abandon(self) -> None:
        self._session.withdraw_map(self)

    def wait(self) -> None:
        """Until all that has been submitted has finished. The results stay, to be read."""
        while not self.done():
            self._receive(None)

    def _next(self, index: int, deadline: float | None) -> tuple[list[Any], bool]:
        while index not in self._early:
            self._receive(deadline)
        return self._early.pop(index)

    def _receive(self, deadline: float | None) -> None:
        waits = self._arrivals.empty()
        try:
            if waits:
                self._session.wait_begins()
            timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
            first, results, mixed = self._arrivals.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        finally:
            if waits:
                self._session.wait_ends()
        self._early[first] = results, mixed

    # The client's thread

    def settle(self, task: Task, results: list[Any], plain: bool) -> None:
        assert task.call.span is not None
        if not plain:
            results = [_opened(result) for result in results]
        self._store(task.offset + task.call.span[0], results, not plain)

    def fail(self, task: Task, error: BaseException) -> None:
        self.settle(task, [Raised(error)] * task.items, False)

    def _store(self, index: int, results: list[Any], mixed: bool) -> None:
        if self.advance is not None:
            self.advance(len(results))
        self._settled += len(results)
        self._arrivals.put((index, results, mixed))


def _opened(result: Any) -> Any:
    try:
        if type(result) is list:
            return unpack(result[0])
        return Raised(result.rebuild()) if type(result) is Failure else result
    except Exception as error:
        error.add_note("The call ran, but its result could not be unpickled here.")
        return Raised(error)
