"""A joblib back end, so that `n_jobs` runs on a cluster. Importing it registers "ebbtide"."""

import concurrent.futures
import copy
import io
import pickle
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

import ebbtide

try:
    import joblib
    from joblib.parallel import FallbackToBackend, SequentialBackend
except ImportError as error:
    raise ImportError("ebbtide.joblib needs joblib: install ebbtide's joblib extra") from error

__all__ = ["Backend", "backend"]

# Long enough to hide the cost of a call, and short enough for the workers to end together.
BATCH_S = 0.1
# A few quick calls say little about the rest.
BATCH_GROWTH = 8
# Too high a guess only queues more batches, while too low a one would leave CPUs idle.
UNSEEN_NODE_CPUS = 32
# joblib reads twice this many calls ahead.
MAX_JOBS = 4096

_Future = concurrent.futures.Future[Any]
_Callback = Callable[[_Future], object]


def backend(client: ebbtide.Client | None = None, **config: Any) -> Any:
    """In this `with` block, joblib runs on the cluster. `config` is for `parallel_config`."""
    return joblib.parallel_config(Backend(client), **config)


class Backend(joblib.ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches as tasks of `client`, or else of an `ebbtide.Client()` of its own."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, client: ebbtide.Client | None = None, *, nesting_level: int | None = None
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if client is not None:
            if not isinstance(client, ebbtide.Client):
                raise TypeError(f"client must be an ebbtide.Client, not {client!r}")
            self.client = client

    @cached_property
    def client(self) -> ebbtide.Client:
        return ebbtide.Client()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0; -1 means the whole cluster")
        # Given one job, joblib would run the calls in the caller.
        return n_jobs if n_jobs > 0 else max(2, _most_cpus(self.client) + 1 + n_jobs)

    def configure(self, n_jobs: int = 1, **_: Any) -> int:
        # Every `Parallel` in a block is given this one object, and joblib's hooks do not say which
        # of them is calling. So each gets its own, or an error in one would cancel the others.
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        raise FallbackToBackend(_ParallelsBackend(self.client, nesting_level=self.nesting_level))


class _NestedBackend(Backend):
    """Active inside a task. It connects only if the task asks for jobs of its own."""

    default_n_jobs = 1

    def __init__(self, client: ebbtide.Client, nesting_level: int) -> None:
        super().__init__(nesting_level=nesting_level)
        self._pickled_client = cloudpickle.dumps(client)

    @cached_property
    def client(self) -> ebbtide.Client:
        client: ebbtide.Client = pickle.loads(self._pickled_client)
        return client


class _ParallelsBackend(Backend):
    """Serves one `Parallel`, which makes one call at a time."""

    def configure(
        self,
        n_jobs: int = 1,
        max_nbytes: int | None = None,
        mmap_mode: str | None = "r",
        **_: Any,
    ) -> int:
        self._limit = None if n_jobs == -1 else self.effective_n_jobs(n_jobs)
        self._max_nbytes, self._writable = max_nbytes, mmap_mode != "r"
        self._nested = _NestedBackend(self.client, (self.nesting_level or 0) + 1)
        return self._limit or self.effective_n_jobs(n_jobs)

    def get_nested_backend(self) -> tuple[Backend, None]:
        return self._nested, None

    def start_call(self) -> None:
        # Nothing is kept from the call before, since its arrays may have changed.
        self._arrays = _Arrays(self.client, self._max_nbytes, self._writable)
        self._batches = _Batches(self.client, self._limit)
        self._batch_size = 1

    def submit(self, func: Callable[[], list[Any]], callback: _Callback) -> None:
        try:
            self._batches.add(_Pickler(self._arrays).pack(func), callback)
        except Exception as error:  # Raised in a callback, it would never reach the caller.
            self._batches.fail(error, callback)

    def retrieve_result_callback(self, out: _Future) -> Any:
        results, seconds = out.result()
        # By the worker's clock: joblib's own would count the wait for a node as work.
        fitting = int(BATCH_S * len(results) / max(seconds, 1e-6))
        self._batch_size = max(1, min(fitting, max(self._batch_size, BATCH_GROWTH * len(results))))
        return results

    def compute_batch_size(self) -> int:
        return self._batch_size

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def stop_call(self) -> None:
        self._batches.close()
        self._arrays.clear()


def _most_cpus(client: ebbtide.Client) -> int:
    """What the cluster could grow to. It grows only for work that it has been sent."""
    status = client.status()
    nodes = [node for node in status.nodes if node.state in ("ready", "draining")]
    cpus = sum(node.total.get("cpu", 0) for node in nodes)
    for manager in status.managers:
        sizes = [node.total.get("cpu", 0) for node in nodes if node.type == manager.name]
        cpus += max(0, manager.max_nodes - len(sizes)) * max(sizes, default=UNSEEN_NODE_CPUS)
    return min(int(cpus) if nodes or status.managers else UNSEEN_NODE_CPUS, MAX_JOBS)


class _Batches:
    """The unfinished batches of one call, of which at most `limit` are on the cluster."""

    def __init__(self, client: ebbtide.Client, limit: int | None) -> None:
        self._client = client
        self._limit = limit
        self._lock = threading.RLock()
        self._held: deque[tuple[tuple[Any, ...], _Callback]] = deque()
        self._sent: set[_Future] = set()
        self._closed = False
        # joblib's callback reads the user's input, which may wait on this very client. So it must
        # not run on the thread that the client's callbacks share.
        self._reporter = _Errands("ebbtide joblib results")
        # joblib polls for results, which lends nothing. A task lends its CPU while a thread waits.
        self._lender = _Errands("ebbtide joblib lender") if _inside_a_task() else None

    def add(self, packed: tuple[Any, ...], callback: _Callback) -> None:
        with self._lock:
            if not self._closed:
                self._held.append((packed, callback))
                self._send()

    def fail(self, error: Exception, callback: _Callback) -> None:
        future: _Future = concurrent.futures.Future()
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
                future = self._client.submit(_run_batch, *packed)
            except Exception as error:
                self.fail(error, callback)
                return
            self._sent.add(future)
            if self._lender:
                self._lender.add(partial(concurrent.futures.wait, [future]))
            future.add_done_callback(partial(self._finished, callback))

    def _finished(self, callback: _Callback, future: _Future) -> None:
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


class _Arrays:
    """The large arrays of one call, each `put` when it is first met."""

    def __init__(self, client: ebbtide.Client, max_nbytes: int | None, writable: bool) -> None:
        self._client = client
        self._max_nbytes = max_nbytes
        self._writable = writable
        self._known: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def stand_in(self, obj: Any) -> Any:
        """What to send in place of the object, or None if it is no large array."""
        kind = type(obj)
        if not hasattr(kind, "nbytes") or not kind.__weakrefoffset__:
            return None
        key, known = id(obj), self._known
        if entry := known.get(key):
            return entry[1]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(obj, numpy.memmap) and obj.filename:
            # A write could not reach the file, so it must fail rather than be lost.
            contiguous = numpy.asarray(obj, order="F" if obj.flags.f_contiguous else "C")
            stand_in: Any = self._client.put(contiguous)
        elif self._is_large(obj):
            shared = self._client.put(obj)
            stand_in = _PrivateCopy(shared) if self._writable else shared
        else:
            return None
        # An entry goes with its array, whose id the next array may get.
        known[key] = weakref.ref(obj, lambda _: known.pop(key, None)), stand_in
        return stand_in

    def clear(self) -> None:
        self._known.clear()

    def _is_large(self, obj: Any) -> bool:
        size = getattr(obj, "nbytes", None)
        return self._max_nbytes is not None and isinstance(size, int) and size > self._max_nbytes


class _PrivateCopy:
    def __init__(self, shared: ebbtide.Shared) -> None:
        self._shared = shared

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.deepcopy, (self._shared,)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets large arrays apart, wherever they are: in a frame, an estimator or a closure."""

    def __init__(self, arrays: _Arrays) -> None:
        self._arrays = arrays
        self._file = io.BytesIO()
        self._apart: list[Any] = []
        self._plain: set[type] = set()  # Met already, and of no interest. Most objects are.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # A `ChainMap` is slow.
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def pack(self, batch: object) -> tuple[bytes, list[Any]]:
        self.dump(batch)
        return self._file.getvalue(), self._apart

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) in self._plain:
            return NotImplemented
        if not (issubclass(kind, _SPECIAL_KINDS) or hasattr(kind, "nbytes")):
            self._plain.add(kind)
        stand_in = obj if _is_for_the_client(obj) else self._arrays.stand_in(obj)
        if stand_in is None:
            return super().reducer_override(obj)
        self._apart.append(stand_in)
        return _set_apart, (len(self._apart) - 1,)


_CLIENTS_KINDS = (type, CodeType, type(cache(len)), concurrent.futures.Future, ebbtide.Shared)
_SPECIAL_KINDS = (*_CLIENTS_KINDS, FunctionType, MethodType, BuiltinMethodType)


def _is_for_the_client(obj: Any) -> bool:
    """Whether the client sends it in a way of its own, which a batch must not lose."""
    if type(obj) in (MethodType, BuiltinMethodType):  # `random.random` must not take its state.
        module = sys.modules.get(type(obj.__self__).__module__)
        return getattr(module, getattr(obj, "__name__", ""), None) is obj
    return isinstance(obj, _CLIENTS_KINDS)


def _set_apart(index: int) -> Any:
    """Only a name in a batch's pickle, which `_Unpickler` binds to that batch's own list."""
    raise pickle.UnpicklingError("a batch cannot be loaded without what was set apart from it")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, apart: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._apart = apart

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._apart.__getitem__ if found is _set_apart else found


def _run_batch(data: bytes, apart: list[Any]) -> tuple[list[Any], float]:
    batch = _Unpickler(data, apart).load()
    started = time.perf_counter()
    return batch(), time.perf_counter() - started


joblib.register_parallel_backend("ebbtide", Backend)
