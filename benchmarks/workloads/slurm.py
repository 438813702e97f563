"""Bursts of work on the real Slurm of tests/testbeds/slurm.sh, beside dask-jobqueue's adaptive
mode. Both have up to four jobs of one CPU and 1 GiB, and give a job up after 3 s of idleness.

slurm-bursts  Bursts of 16, 3, 24 and 8 tasks (a quick run has the first two), each of which sleeps
              for a seeded 1 to 5 s. The next burst comes 10 s after the last result of one.
              The time is from the first `submit` to the last result, less those pauses.
              Wasted node-seconds are the jobs' run times in Slurm's own records, which are in
              whole seconds, less the time that each task took when it finished.

Dask is tuned for this. It looks at demand four times a second, asks for a worker for each waiting
task, queues no second task on a busy worker, starts no nanny, and is rid of each result at once.
"""

import concurrent.futures
import importlib.util
import random
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import trial
from benchmarks.spec import Metric, Ratio, Workload
from benchmarks.systems.base import HOST

JOBS = 4
IDLE_S = 3
BURSTS = (16, 3, 24, 8)
PAUSE_S = 10
DASK_INTERVAL_S = 0.25


def nap(value, seconds):
    start = time.monotonic()
    time.sleep(seconds)
    return value, time.monotonic() - start


@contextmanager
def ebbtide_on_slurm(folder):
    from benchmarks.deployment import Deployment

    config = f"""
        [[manager]]
        name = "batch"
        provider = "slurm"
        cpu = 1
        memory = "1GiB"
        max_nodes = {JOBS}
        idle_timeout = {IDLE_S}
        slurm = {{ folder = '{folder}', time_limit = "0:30:00" }}
    """

    def run(tasks):
        futures = [client.submit(nap, *task) for task in tasks]
        return [future.result() for future in concurrent.futures.as_completed(futures)]

    with Deployment(config) as deployment:
        deployment.head()
        with deployment.client() as client:
            yield run


@contextmanager
def dask_on_slurm(folder):
    import dask
    from dask_jobqueue import SLURMCluster
    from distributed import Client, as_completed

    def run(tasks):
        # Only `as_completed` holds the futures, so each result is let go once it is fetched.
        done = as_completed(client.submit(nap, *task, pure=False) for task in tasks)
        return [future.result() for future in done]

    dask.config.set({"distributed.scheduler.worker-saturation": 1.0})
    cluster = SLURMCluster(
        cores=1,
        memory="1GiB",
        walltime="00:30:00",
        nanny=False,
        log_directory=folder,
        local_directory=folder,
        worker_extra_args=["--host", HOST, "--no-dashboard"],
        scheduler_options={"host": HOST, "dashboard_address": f"{HOST}:0"},
    )
    with cluster, Client(cluster) as client:
        cluster.adapt(
            minimum=0,
            maximum=JOBS,
            interval=DASK_INTERVAL_S,
            wait_count=round(IDLE_S / DASK_INTERVAL_S),
            target_duration="500ms",  # What Dask assumes of a task that it has not yet timed.
        )
        yield run


def squeue(*options):
    command = ["squeue", "--noheader", *options]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def run_times():
    """By job, for the five minutes that the controller remembers one."""
    records = (line.replace(":", " ").split() for line in squeue("--states=all", "--format=%i %M"))
    return {job: 60 * int(minutes) + int(seconds) for job, minutes, seconds in records}


def wait_for_an_empty_queue():
    while squeue():
        time.sleep(0.5)


def slurm_bursts(adapter, quick):
    start = {"Ebbtide": ebbtide_on_slurm, "Dask": dask_on_slurm}[adapter.__name__]
    draw = random.Random(0)
    wait_for_an_empty_queue()
    earlier = run_times()
    elapsed = worked = 0.0
    with tempfile.TemporaryDirectory() as folder, start(folder) as run:
        for number, count in enumerate(BURSTS[:2] if quick else BURSTS):
            time.sleep(PAUSE_S if number else 0)
            tasks = [(i, draw.uniform(1, 5)) for i in range(count)]
            submitted = time.monotonic()
            results = run(tasks)
            elapsed += time.monotonic() - submitted
            trial.check(sorted(value for value, _ in results), list(range(count)))
            worked += sum(seconds for _, seconds in results)
        wait_for_an_empty_queue()
    paid = sum(seconds for job, seconds in run_times().items() if job not in earlier)
    trial.check(paid >= worked, True)  # Or a job went unseen.
    yield elapsed, paid - worked


def lacks_slurm():
    if not Path("/run/testbed/slurmctld").is_dir():
        return "it runs only under tests/testbeds/slurm.sh"
    if importlib.util.find_spec("dask_jobqueue") is None:
        return "dask-jobqueue is not installed"
    return None


WORKLOADS = (
    Workload(
        slurm_bursts,
        ("ebbtide", "dask"),
        Metric("Bursts on Slurm: time to finish", "s", "dask", must=Ratio("<=", 1)),
        Metric("Bursts on Slurm: node time wasted", "s", "dask", must=Ratio("<=", 0.5)),
        rounds=1,
        limit_s=200,
        on_request=True,
        reason_to_skip=lacks_slurm,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
