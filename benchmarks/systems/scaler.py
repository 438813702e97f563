"""OpenGRIS Scaler."""

from contextlib import contextmanager

from scaler import Client, SchedulerClusterCombo

from benchmarks.systems.base import WORKERS, System


class Scaler(System):
    @classmethod
    @contextmanager
    def start(cls):
        # Given no address, it listens on a free port of 127.0.0.1.
        cluster = SchedulerClusterCombo(n_workers=WORKERS)
        try:
            with Client(cluster.get_address()) as client:
                yield cls(client, cluster)
        finally:
            cluster.shutdown()

    def chain(self, fn, value, length):
        # Dependencies are given as a graph, not as futures.
        graph = {"0": value} | {str(i + 1): (fn, str(i)) for i in range(length)}
        return self.client.get(graph, [str(length)])[str(length)]
