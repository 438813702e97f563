"""The wall time of each listing command, from starting its process until that has exited.

Each cluster has a virtual cluster, two tokens, and 20 each of actors, groups, jobs and shapes of
task that wait because nothing fits them. Its nodes are the stand-ins of benchmarks/light_nodes.py:
2 of them, or 2,000. A figure is the median of three runs. Python's bytecode is cached, as it is
after an install.
"""

import os
import statistics
import subprocess
import sys
import time
import warnings

from benchmarks import trial
from benchmarks.deployment import Deployment
from benchmarks.spec import Limit, Metric, Workload

# With something that each must print.
COMMANDS = {
    "status": "light-",
    "status --json": "light-",
    "top": "light-",
    "top --json": "light-",
    "why": "licence",
    "why --json": "licence",
    "job list": "job-",
    "cluster list": "team",
    "token list": "reader",
}
SIZES = (2, 2000)
WAITING = 20


def fill(client):
    client.virtual_clusters.create("team", {"light": (0, 1)})
    for number in range(1, WAITING + 1):
        unfit = client.options(resources={"licence": number})
        unfit.submit(abs, number)
        unfit.options(detached=True, name=f"actor {number}").actor(dict)
        unfit.jobs.submit(["true"], folder=None)
        client.options(detached=True).group([{"licence": number}])


def listings(nodes, quick):
    warnings.simplefilter("ignore")
    with Deployment() as deployment:
        deployment.head(stderr=subprocess.DEVNULL)
        light = deployment.light_nodes(nodes, 8)
        print(file=light.stdin, flush=True)
        trial.check(int(light.stdout.readline().split()[2]), nodes)
        env = os.environ | {
            "EBBTIDE_ADDRESS": deployment.addresses[0],
            "EBBTIDE_TOKEN": deployment.token(),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(deployment.folder / "bytecode"),
        }

        def milliseconds(command, expected):
            words, start = [sys.executable, "-m", "ebbtide", *command.split()], time.perf_counter()
            out = subprocess.run(words, env=env, check=True, stdout=subprocess.PIPE, text=True)
            elapsed = time.perf_counter() - start
            trial.check(expected in out.stdout, True)
            return 1000 * elapsed

        client = deployment.client()
        deployment.callback(client.shutdown, cancel_futures=True)
        fill(client)
        milliseconds("token create reader --role read-only", "reader")
        milliseconds("status", "")  # It fills the cache.
        return tuple(
            statistics.median(milliseconds(*command) for _ in trial.repeats(quick))
            for command in COMMANDS.items()
        )


def commands(adapter, quick):
    yield sum((listings(nodes, quick) for nodes in SIZES), ())


METRICS = [
    Metric(f"{command}, {nodes:,} nodes", "ms", must=Limit("<=", 300))
    for nodes in SIZES
    for command in COMMANDS
]
WORKLOADS = (Workload(commands, ("ebbtide",), *METRICS, rounds=1),)

if __name__ == "__main__":
    trial.main(WORKLOADS)
