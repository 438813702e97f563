"""Growing and shrinking, between zero and four nodes of one CPU. Tasks sleep, so that four nodes
fit on any machine. Dask is adaptive, with a worker process for a node.

scale-up      From `submit` on an empty cluster to the task's first line, by the machine's clock.
node-seconds  40 tasks of 3 s (a quick run has 8), from zero nodes and back to zero: the lifetimes
              of the node processes, from creation to exit, over the seconds of work.
shrink        12 tasks of 2 s on four nodes, which are told to become two (`scale(2)`) while the
              second four tasks run, and must have done so by the end. Each task notes its start in
              a file, and the figure is the starts beyond one for each task.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import trial
from benchmarks.processes import lifetimes
from benchmarks.spec import Limit, Metric, Workload

NODES = 4


def read_clock():
    return time.monotonic()


def nap(value, seconds, log=None):
    if log:
        with open(log, "a") as file:
            file.write(f"{value}\n")
    time.sleep(seconds)
    return value


def scale_up(adapter, quick):
    with adapter.start_elastic(NODES) as system:
        # Dask looks at demand once a second. Submitting at once would always be its worst case.
        time.sleep(0.5)
        trial.check(system.node_pids(), [])
        submitted = time.monotonic()
        started = system.call(read_clock)
        trial.check(submitted < started < time.monotonic(), True)
        yield started - submitted


def node_seconds(adapter, quick):
    count, seconds = 8 if quick else 40, 3
    with adapter.start_elastic(NODES) as system:
        with lifetimes(system.node_pids) as paid:
            # No future is kept, since Dask holds a worker for as long as its results are wanted.
            results = system.gather([system.submit(nap, i, seconds) for i in range(count)])
        trial.check(results, list(range(count)))
        # Less than the work itself would mean that a node went unseen.
        trial.check(sum(paid) >= count * seconds, True)
        yield sum(paid) / (count * seconds)


def shrink(adapter, quick):
    count, seconds = 3 * NODES, 2
    with adapter.start_elastic(NODES) as system, tempfile.NamedTemporaryFile() as log:

        def starts():
            return [int(line) for line in Path(log.name).read_text().split()]

        system.scale(NODES)
        trial.wait_until(lambda: len(system.node_pids()) == NODES)
        futures = [system.submit(nap, i, seconds, log.name) for i in range(count)]
        trial.wait_until(lambda: len(starts()) >= 2 * NODES)
        system.scale(NODES // 2)
        trial.check(system.gather(futures), list(range(count)))
        trial.check(len(system.node_pids()), NODES // 2)
        trial.check(set(starts()), set(range(count)))
        yield len(starts()) - count


ELASTIC = ("ebbtide", "dask")

WORKLOADS = (
    Workload(
        scale_up,
        ELASTIC,
        Metric(
            "Zero nodes to first task", "s", "dask", must=Limit("<=", 0.5), aim=Limit("<=", 0.2)
        ),
    ),
    Workload(
        node_seconds,
        ELASTIC,
        Metric(
            "Node time paid for work", "s/s", "dask", must=Limit("<=", 1.055), aim=Limit("<=", 1.03)
        ),
        rounds=1,
        limit_s=120,
    ),
    Workload(
        shrink,
        ELASTIC,
        Metric("Run twice when 4 nodes shrink to 2", "tasks", "dask", must=Limit("<=", 0)),
        rounds=1,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
