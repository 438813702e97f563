"""Ray Core."""

import functools
from contextlib import contextmanager

import ray

from benchmarks.systems.base import HOST, WORKERS, System

# As with the decorator, a function is exported once.
remote = functools.cache(ray.remote)


class Ray(System):
    @classmethod
    @contextmanager
    def start(cls):
        with ray.init("local", num_cpus=WORKERS, include_dashboard=False, _node_ip_address=HOST):
            yield cls(ray)

    def submit(self, fn, *args):
        return remote(fn).remote(*args)

    def result(self, future):
        return ray.get(future)

    gather = result
