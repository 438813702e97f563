"""Dask's distributed scheduler. A worker process of one thread stands for a node."""

import pickle
from contextlib import contextmanager

from distributed import Client, LocalCluster

from benchmarks.systems.base import HOST, WORKERS, System


class Dask(System):
    @classmethod
    @contextmanager
    def start(cls, workers=WORKERS):
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=HOST,
            protocol="tcp://",
            dashboard_address=f"{HOST}:0",
        )
        with cluster, Client(cluster) as client:
            yield cls(client, cluster)

    @classmethod
    @contextmanager
    def start_elastic(cls, max_nodes):
        with cls.start(workers=0) as system:
            system.adaptive = system.cluster.adapt(minimum=0, maximum=max_nodes)
            yield system

    def scale(self, nodes):
        self.adaptive.stop()  # Or it would undo the change.
        super().scale(nodes)

    def node_pids(self):
        return [pid for nanny in list(self.cluster.workers.values()) if (pid := nanny.pid)]

    def ready_nodes(self):
        return len(self.cluster.scheduler.workers)

    @contextmanager
    def another(self):
        with Client(self.cluster.scheduler_address, set_as_default=False) as client:
            yield type(self)(client)

    def submit(self, fn, *args):
        # A pure call is hashed, and answered from memory when it is repeated.
        return self.client.submit(fn, *args, pure=False)

    def gather(self, futures):
        return self.client.gather(futures)

    def map_chunks(self, fn, chunks):
        # Dask handles a list element by element, which is a hundred times slower than bytes.
        def run(chunk):
            return pickle.dumps([fn(item) for item in pickle.loads(chunk)])

        return map(pickle.loads, self.each(run, map(pickle.dumps, chunks)))
