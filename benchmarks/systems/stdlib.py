"""The standard library's two pools."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from benchmarks.systems.base import WORKERS, System, chunk_size


class ProcessPool(System):
    @classmethod
    @contextmanager
    def start(cls):
        with ProcessPoolExecutor(WORKERS) as pool:
            yield cls(pool)

    def map(self, fn, items):
        return list(self.client.map(fn, items, chunksize=chunk_size(items)))

    def chain(self, fn, value, length):
        # A future cannot be an argument here, so the caller carries each value over.
        for _ in range(length):
            value = self.call(fn, value)
        return value


class MultiprocessingPool(System):
    @classmethod
    @contextmanager
    def start(cls):
        with multiprocessing.Pool(WORKERS) as pool:
            yield cls(pool)

    def each(self, fn, items):
        return self.client.map(fn, items, chunksize=1)

    def map(self, fn, items):
        return self.client.map(fn, items)
