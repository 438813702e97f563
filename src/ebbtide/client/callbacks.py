"""Users' callbacks run on a thread of their own, so that a slow or blocking one stalls no call."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

log = logging.getLogger("concurrent.futures")


class Callbacks:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.thread: threading.Thread | None = None

    def hook(self, callback: Callable[[Any], object], future: Any) -> Callable[[], None]:
        with self._lock:
            if self.thread is None:
                self.thread = threading.Thread(None, self._run, "ebbtide callbacks", daemon=True)
                self.thread.start()
        return partial(self._queue.put, partial(callback, future))

    def _run(self) -> None:
        while (callback := self._queue.get()) is not None:
            try:
                callback()
            except BaseException:
                log.exception("exception calling %r", callback)
            del callback

    def finish(self) -> None:
        self._queue.put(None)
