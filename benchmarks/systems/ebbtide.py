"""ebbtide on a local cluster."""

from contextlib import contextmanager

import ebbtide
from benchmarks.systems.base import WORKERS, System


class Ebbtide(System):
    @classmethod
    @contextmanager
    def start_local(cls, *args, **options):
        with ebbtide.LocalCluster(*args, **options) as cluster, cluster.client() as client:
            yield cls(client, cluster)

    @classmethod
    def start(cls):
        return cls.start_local(1, cpu=WORKERS)

    @classmethod
    @contextmanager
    def start_simply(cls):
        with ebbtide.Client() as client:
            yield cls(client)

    @classmethod
    def start_elastic(cls, max_nodes):
        return cls.start_local(max_nodes=max_nodes, cpu=1)

    def node_pids(self):
        return [node.pid for node in self.client.nodes()]

    @contextmanager
    def another(self):
        with self.cluster.client() as client:
            yield type(self)(client)

    def map(self, fn, items):
        return list(self.client.map(fn, items))
