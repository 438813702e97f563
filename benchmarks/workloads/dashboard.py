"""What an open dashboard costs a head of 10,000 stand-in nodes, set up as in `scale`.

The page is stood in for by its own request, at its own pace. The head's CPU is read with and
without it, in turns, and the time for the page's data is that of the whole HTTP request.
"""

import http.client
import json
import statistics
import time
from urllib.parse import urlsplit

import psutil

from benchmarks import trial
from benchmarks.spec import Limit, Metric, Workload
from benchmarks.workloads.scale import large_cluster

EVERY_S = 2.0
# Twice the 3 s between the head's own samples of so many nodes, so that each turn holds as many.
POLLS_A_TURN = 3


def dashboard(adapter, quick):
    from ebbtide.api.dashboard import Dashboard

    nodes = 2000 if quick else 10_000
    with large_cluster(nodes, 8) as (deployment, head, _, _):
        server = Dashboard(deployment.addresses[0], "127.0.0.1:0")
        deployment.callback(server.close)
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        headers = {"Authorization": f"Bearer {deployment.token()}"}
        process, waits = psutil.Process(head.pid), []

        def poll():
            started = time.perf_counter()
            connection.request("GET", "/api/overview?rows=25", headers=headers)
            body = connection.getresponse().read()
            waits.append(time.perf_counter() - started)
            trial.check(json.loads(body)["counts"]["nodes"], nodes)

        def cores(action):
            process.cpu_percent()
            started = time.monotonic()
            for turn in range(1, POLLS_A_TURN + 1):
                action()
                time.sleep(max(0, started + turn * EVERY_S - time.monotonic()))
            return process.cpu_percent() / 100

        poll()
        waits.clear()
        time.sleep(1)
        extra = [cores(poll) - cores(lambda: None) for _ in range(1 if quick else 2)]
        yield statistics.mean(extra), 1000 * statistics.median(waits)


WORKLOADS = (
    Workload(
        dashboard,
        ("ebbtide",),
        Metric("An open dashboard, 10,000 nodes: head's CPU", "cores", must=Limit("<", 0.05)),
        Metric("Time for the page's data", "ms", must=Limit("<=", 300)),
        rounds=1,
        limit_s=90,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
