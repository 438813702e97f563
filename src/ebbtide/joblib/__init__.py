"""A joblib back end, so that `n_jobs` runs on a cluster. Importing it registers "ebbtide"."""

import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any

import cloudpickle

import ebbtide
from ebbtide.joblib.batches import Batches, Callback, Future
from ebbtide.joblib.pickling import Arrays, Pickler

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
        self._arrays = Arrays(self.client, self._max_nbytes, self._writable)
        self._batches = Batches(self.client, self._limit)
        self._batch_size = 1

    def submit(self, func: Callable[[], list[Any]], callback: Callback) -> None:
        try:
            self._batches.add(Pickler(self._arrays).pack(func), callback)
        except Exception as error:  # Raised in a callback, it would never reach the caller.
            self._batches.fail(error, callback)

    def retrieve_result_callback(self, out: Future) -> Any:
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


joblib.register_parallel_backend("ebbtide", Backend)
