"""What workloads ask of a system. The defaults suit an executor; an adapter overrides them
wherever its system has a faster way."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

HOST = "127.0.0.1"
WORKERS = 2


def chunk_size(items: Sequence) -> int:
    """The rule of `multiprocessing.Pool.map`: four chunks for each worker."""
    return -(-len(items) // (4 * WORKERS))


class System:
    def __init__(self, client, cluster=None):
        self.client = client
        self.cluster = cluster

    @classmethod
    def start(cls) -> AbstractContextManager["System"]:
        """One node of WORKERS workers."""
        raise NotImplementedError

    @classmethod
    def start_simply(cls) -> AbstractContextManager["System"]:
        """The first thing that a new user would write."""
        return cls.start()

    @classmethod
    def start_elastic(cls, max_nodes: int) -> AbstractContextManager["System"]:
        """No nodes at first, then up to `max_nodes` of one CPU each, on demand."""
        raise NotImplementedError

    def scale(self, nodes: int) -> None:
        """Fix the size of an elastic cluster."""
        self.cluster.scale(nodes)

    def node_pids(self) -> list[int]:
        raise NotImplementedError

    def ready_nodes(self) -> int:
        return len(self.node_pids())

    def another(self) -> AbstractContextManager["System"]:
        """One more client of the same cluster."""
        raise NotImplementedError

    def submit(self, fn: Callable, *args):
        return self.client.submit(fn, *args)

    def result(self, future):
        return future.result()

    def gather(self, futures: list) -> list:
        return [future.result() for future in futures]

    def call(self, fn: Callable, *args):
        return self.result(self.submit(fn, *args))

    def each(self, fn: Callable, items: Iterable) -> list:
        """One task for each item, all submitted before any is awaited."""
        return self.gather([self.submit(fn, item) for item in items])

    def map(self, fn: Callable, items: Sequence) -> list:
        """Chunked by hand, as users must where every item would otherwise be a task."""
        size = chunk_size(items)
        chunks = (items[i : i + size] for i in range(0, len(items), size))
        return list(itertools.chain.from_iterable(self.map_chunks(fn, chunks)))

    def map_chunks(self, fn: Callable, chunks: Iterable[Sequence]) -> Iterable[list]:
        return self.each(lambda chunk: [fn(item) for item in chunk], chunks)

    def chain(self, fn: Callable, value, length: int):
        """Apply `fn` `length` times, each task taking the future of the one before."""
        for _ in range(length):
            value = self.submit(fn, value)
        return self.result(value)
