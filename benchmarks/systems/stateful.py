"""Actors, groups, shared values and nested tasks on each system that has them.

Libraries are imported where they are used, so that a trial loads only its own system.
"""

import functools
from contextlib import contextmanager

from benchmarks.systems.base import System

# Small enough that fifty groups fit on one node at once.
BUNDLE_CPU = 0.01


class Stateful:
    def __init__(self, system: System):
        self.client = system.client
        self.system = system

    def result(self, future):
        return self.system.result(future)

    def gather(self, futures):
        return self.system.gather(futures)

    def method(self, actor, name):
        return getattr(actor, name)

    def put(self, value):
        return self.client.put(value)


class Ebbtide(Stateful):
    def actor(self, cls):
        return self.client.actor(cls)

    def kill(self, actor):
        self.client.kill(actor)

    def cycle_groups(self, count):
        """Create `count` groups, await them all and remove them. Returns whether each was ready."""
        groups = [self.client.group([{"cpu": BUNDLE_CPU}]) for _ in range(count)]
        ready = [group.wait(30) for group in groups]
        for group in groups:
            group.remove()
        return ready

    def fibonacci(self):
        def fibonacci(n):
            if n < 2:
                return n
            import ebbtide

            with ebbtide.Client() as client:
                children = [client.submit(fibonacci, n - i) for i in (1, 2)]
                return sum(child.result() for child in children)

        return functools.partial(self.system.call, fibonacci)


class Ray(Stateful):
    def __init__(self, system):
        super().__init__(system)
        self.remote_class = functools.cache(self.client.remote(num_cpus=0))

    def actor(self, cls):
        return self.remote_class(cls).remote()

    def method(self, actor, name):
        return getattr(actor, name).remote

    def kill(self, actor):
        self.client.kill(actor)

    def cycle_groups(self, count):
        from ray.util import placement_group, remove_placement_group

        groups = [placement_group([{"CPU": BUNDLE_CPU}]) for _ in range(count)]
        ready = [group.wait(30) for group in groups]
        for group in groups:
            remove_placement_group(group)
        return ready

    def fibonacci(self):
        import ray

        @ray.remote
        def fibonacci(n):
            if n < 2:
                return n
            return sum(ray.get([fibonacci.remote(n - i) for i in (1, 2)]))

        return lambda n: ray.get(fibonacci.remote(n))


class Dask(Stateful):
    def actor(self, cls):
        return self.client.submit(cls, actor=True, pure=False).result()

    def gather(self, futures):
        return [future.result() for future in futures]

    def put(self, value):
        return self.client.scatter(value, hash=False)

    def fibonacci(self):
        def fibonacci(n):
            if n < 2:
                return n
            from distributed import worker_client

            with worker_client() as client:
                return sum(client.gather(client.map(fibonacci, [n - 1, n - 2], pure=False)))

        return functools.partial(self.system.call, fibonacci)


@contextmanager
def stateful(started):
    """Give a started system the operations above."""
    with started as system:
        kinds = {kind.__name__: kind for kind in (Ebbtide, Ray, Dask)}
        yield next(kinds[c.__name__] for c in type(system).mro() if c.__name__ in kinds)(system)
