"""Dask on ebbtide's leases, beside Dask's own `LocalCluster`. Both have the scheduler in the
caller's process and workers of one thread in processes of their own, on loopback.

dask-shrink  Four workers are given 24 tasks that each sleep for 0.5 s. When the second four have
             started, so that each worker is busy and holds a result, the cluster is told
             `scale(2)`. Each start is written to a file, and starts beyond 24 are counted.
dask-job     Two workers shuffle 500,000 seeded rows in 10 partitions by key and count the
             distinct keys of each, then run 400 tiny tasks. The time is for both, after one run
             to warm up.
"""

import logging
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import trial
from benchmarks.spec import Limit, Metric, Ratio, Workload
from benchmarks.systems.base import HOST, WORKERS

TASKS = 24
TASK_S = 0.5
PARTITIONS = 10
ROWS = 50_000
KEYS = 1000
TINY_TASKS = 400


@contextmanager
def on_leases(workers):
    import ebbtide
    from ebbtide.dask import Cluster

    with (
        ebbtide.LocalCluster(1, cpu=workers) as nodes,
        nodes.client() as client,
        Cluster(client, n_workers=workers, host=HOST, silence_logs=logging.ERROR) as cluster,
    ):
        yield cluster


def on_its_own(workers):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host=HOST,
        protocol="tcp://",
        dashboard_address=f"{HOST}:0",
        silence_logs=logging.ERROR,
    )


@contextmanager
def running(adapter, workers):
    from distributed import Client

    start = {"Ebbtide": on_leases, "Dask": on_its_own}[adapter.__name__]
    with start(workers) as cluster, Client(cluster) as client:
        client.wait_for_workers(workers)
        yield cluster, client


def logged_nap(number, log):
    with open(log, "a") as starts:
        starts.write(f"{number}\n")
    time.sleep(TASK_S)
    return number


def dask_shrink(adapter, quick):
    with tempfile.TemporaryDirectory() as folder, running(adapter, 4) as (cluster, client):
        log = Path(folder, "starts")
        log.touch()
        futures = client.map(logged_nap, range(TASKS), log=str(log))
        trial.wait_until(lambda: len(log.read_text().split()) >= 8)
        cluster.scale(2)
        trial.wait_until(lambda: len(cluster.scheduler.workers) == 2)
        trial.check(client.gather(futures), list(range(TASKS)))
        yield len(log.read_text().split()) - TASKS


def partition(seed):
    import numpy as np
    import pandas as pd

    draw = np.random.default_rng(seed)
    return pd.DataFrame({"key": draw.integers(KEYS, size=ROWS), "value": draw.random(ROWS)})


def dask_job(adapter, quick):
    import dask.dataframe as dd

    def run():
        table = dd.from_map(partition, range(PARTITIONS), meta=meta)
        keys = table.shuffle("key", shuffle_method="p2p").map_partitions(
            lambda part: part[["key"]].drop_duplicates(), meta=meta[["key"]]
        )
        distinct = len(keys.compute())
        return distinct, client.gather(client.map(abs, range(TINY_TASKS), pure=False))

    meta = partition(0).iloc[:0]
    with running(adapter, WORKERS) as (_, client):
        yield from trial.timings(run, (KEYS, list(range(TINY_TASKS))), quick)


WORKLOADS = (
    Workload(
        dask_shrink,
        ("ebbtide", "dask"),
        Metric("Dask, 4 busy workers to 2: computed twice", "tasks", "dask", must=Limit("<=", 0)),
        rounds=1,
    ),
    Workload(
        dask_job,
        ("ebbtide", "dask"),
        Metric("Dask, a shuffle and tiny tasks: time", "s", "dask", must=Ratio("<=", 1.05)),
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
