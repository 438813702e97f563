"""What a system costs to start and to hold. Memory is the proportional set size (PSS) of every
process, the client's included, and a kB is 1,000 bytes.

startup  In a new interpreter, from just before the system's import to the result of one task.
         ebbtide starts as a plain `Client()`.
memory   One second after both workers have run a task.
backlog  Both workers are held while no-op tasks are submitted, so that every one is queued, and are
         then let go. The memory is the growth from the idle cluster to a million queued, futures
         included. The time for a task, from the first `submit` to the last result, is divided by
         its median over three backlogs of 100,000. A quick run has a tenth of each.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import trial
from benchmarks.processes import trial_memory
from benchmarks.spec import Limit, Metric, Ratio, Workload
from benchmarks.systems import CLUSTER_PEERS, EBBTIDE
from benchmarks.systems.base import WORKERS


def echo(value):
    return value


def hold(flag):
    """Create a file, and keep this worker until the file is gone."""
    open(flag, "x").close()
    while os.path.exists(flag):
        time.sleep(0.005)
    return flag


def startup(adapter, quick):
    with tempfile.NamedTemporaryFile("r") as output:
        script = [sys.executable, "-m", "benchmarks.workloads.first_result"]
        subprocess.run([*script, adapter.__module__, adapter.__name__, output.name], check=True)
        result, seconds = output.read().split()
    trial.check(result, "42")
    yield float(seconds)


def memory(adapter, quick):
    with trial.warm(adapter):
        time.sleep(1)
        yield trial_memory() / 1e6


def queue_up(system, count, inspect=lambda: None):
    """Seconds for each of `count` queued tasks, and what `inspect` returns while they all wait."""
    gc.collect()
    with tempfile.TemporaryDirectory() as directory:
        flags = [str(Path(directory, str(i))) for i in range(WORKERS)]
        holders = [system.submit(hold, flag) for flag in flags]
        trial.wait_until(lambda: all(map(os.path.exists, flags)))
        start = time.perf_counter()
        futures = [system.submit(echo, i) for i in range(count)]
        # This stays on the clock: the system may be working through the submissions meanwhile.
        seen = inspect()
    results = system.gather(futures)
    seconds = time.perf_counter() - start
    trial.check(results, list(range(count)))
    trial.check(system.gather(holders), flags)
    return seconds / count, seen


def backlog(adapter, quick):
    count = 100_000 if quick else 1_000_000
    with trial.warm(adapter) as system:
        idle = trial_memory()
        small_s = statistics.median(queue_up(system, count // 10)[0] for _ in range(3))
        large_s, used = queue_up(system, count, trial_memory)
        yield (used - idle) / count / 1e3, large_s / small_s


WORKLOADS = (
    Workload(
        startup,
        ("ebbtide", "pool", *CLUSTER_PEERS),
        Metric(
            "Import to first result", "s", "scaler", must=Ratio("<=", 1 / 3), aim=Limit("<=", 0.2)
        ),
    ),
    Workload(
        memory,
        (*EBBTIDE, "pool", *CLUSTER_PEERS),
        Metric("Idle memory", "MB", "dask", must=Ratio("<=", 1 / 2), aim=Ratio("<=", 1 / 3)),
        rounds=1,
    ),
    Workload(
        backlog,
        EBBTIDE,
        Metric("A million queued: memory", "kB/task", must=Limit("<=", 2)),
        Metric("A million queued: time against 100,000", "times", must=Limit("<=", 1)),
        rounds=1,
        limit_s=180,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
