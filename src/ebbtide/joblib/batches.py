"""Sending the batches of one `Parallel` call, and reporting their results to joblib."""

import concurrent.futures
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import ebbtide
from ebbtide.joblib.pickling import run_batch

Future = concurrent.futures.Future[Any]
Callback = Callable[[Future], object]


class Batches:
    """The unfinished batches of one call, of which at most `limit` are on the cluster."""

    def __init__(self, client: ebbtide.Client, limit: int | None) -> None:
        self._client = client
        self._limit = limit
        self._lock = threading.RLock()
        self._held: deque[tuple[tuple[Any, ...], Callback]] = deque()
        self._sent: set[Future] = set()
        self._closed = False
        # joblib's callback reads the user's input, which may wait on this very client. So it must
        # not run on the thread that the client's callbacks share.
        self._reporter = _Errands("ebbtide joblib results")
        # joblib polls for results, which lends nothing. A task lends its CPU while a thread waits.
        self._lender = _Errands("ebbtide joblib lender") if _inside_a_task() else None

    def add(self, packed: tuple[Any, ...], callback: Callback) -> None:
        with self._lock:
            if not self._closed:
                self._held.append((packed, callback))
                self._send()

    def fail(self, error: Exception, callback: Callback) -> None:
        future: Future = concurrent.futures.Future()
        future.set_exception(error)
        self._finished(callback, future)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._held.clear()
            sent, self._sent = self._sent, set()
            # Those still queued go first, so that none starts in the place of one that is killed.
            for future in [future for future in sent if not future.cancel()]:
                self._client.cancel(future)
            self._reporter.finish()
            if self._lender:
                self._lender.finish()

    def _send(self) -> None:
        while self._held and (self._limit is None or len(self._sent) < self._limit):
            packed, callback = self._held.popleft()
            try:
                future = self._client.submit(run_batch, *packed)
            except Exception as error:
                self.fail(error, callback)
                return
            self._sent.add(future)
            if self._lender:
                self._lender.add(partial(concurrent.futures.wait, [future]))
            future.add_done_callback(partial(self._finished, callback))

    def _finished(self, callback: Callback, future: Future) -> None:
        with self._lock:
            if self._closed:
                return
            self._sent.discard(future)
            self._reporter.add(partial(callback, future))
            if future.cancelled() or future.exception() is not None:
                self.close()  # joblib would do so only when its generator is next read.
            else:
                self._send()


class _Errands:
    """Runs calls in order, on a thread that starts with the first and never delays an exit."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def add(self, errand: Callable[[], object]) -> None:
        self._queue.put(errand)
        if self._thread.ident is None:
            self._thread.start()

    def finish(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        for errand in iter(self._queue.get, None):
            errand()


def _inside_a_task() -> bool:
    try:
        ebbtide.context()
    except ebbtide.EbbtideError:
        return False
    return True
