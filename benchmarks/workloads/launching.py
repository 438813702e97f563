"""How fast demand becomes launches, through a real head and manager, on a fake of Amazon ECS.

The fake throttles at the published limits of Fargate, and starts no processes. Times are taken
where it receives a request, so they include boto3 and HTTP.

mass-launch   A client submits 1,000 tasks that need a node each (a quick run has 100). The time
              until the fake has accepted the last launch is divided by the least that the limits
              allow. Each reply takes 0.5 s. A listing is all the pages of one ListTasks, and a
              cycle is the provider's default period; the figure is the most in any one cycle.
first-launch  From `client.submit` on a cluster with no nodes to the RunTask request. Each sample
              has a new head, so it is the manager's first launch.
"""

import importlib.util
import os
import time
from contextlib import closing, contextmanager

from benchmarks import trial
from benchmarks.deployment import Deployment
from benchmarks.spec import Limit, Metric, Workload

REPLY_S = 0.5
CYCLE_S = 10
# Listings a whole cycle apart may arrive a little nearer than that.
JITTER_S = 0.5
MANAGER = """
[[manager]]
name = "fargate"
provider = "ecs"
cpu = 1
memory = "2GiB"
max_nodes = {nodes}
{table}
"""


def echo(value):
    return value


@contextmanager
def idle_cluster(nodes):
    """The fake, the deployment and a client, once the manager has made its first listing."""
    from tests.providers import ecs_fake  # Only this workload needs botocore.

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(ecs_fake.ENV)
    with (
        closing(ecs_fake.FakeEcs()) as fake,
        Deployment(MANAGER.format(nodes=nodes, table=fake.toml())) as deployment,
    ):
        head = deployment.head()
        deployment.callback(head.kill)  # Or it would take time to cancel its launches.
        client = deployment.client()
        # Its tasks never run, so it cannot be shut down in the usual way, by waiting for them.
        deployment.callback(client.__exit__, KeyboardInterrupt, KeyboardInterrupt(), None)
        deployment.wait_for(lambda: fake.accepted("ListTasks"))
        yield fake, deployment, client


def mass_launch(adapter, quick):
    from tests.providers.ecs_fake import LIMITS

    nodes = 100 if quick else 1000
    limits = [LIMITS[name] for name in ("modify", "fargate calls", "fargate launches")]
    least_s = max((nodes - burst) / rate for burst, rate in limits)
    with idle_cluster(nodes) as (fake, deployment, client):
        fake.run_task_s = REPLY_S
        start = time.monotonic()
        futures = [client.submit(echo, i) for i in range(nodes)]
        deployment.wait_for(lambda: len(fake.accepted("RunTask")) >= nodes)
        launches = fake.accepted("RunTask")
        trial.check(len({call.request["clientToken"] for call in launches}), nodes)
        trial.check(any(future.done() for future in futures), False)
        listings = [
            call.at
            for call in fake.calls.copy()
            if "startedBy" in call.request
            and call.operation == "ListTasks"
            and "nextToken" not in call.request
        ]
        most = max(
            sum(at <= other < at + CYCLE_S - JITTER_S for other in listings) for at in listings
        )
        throttled = sum(call.error == "ThrottlingException" for call in fake.calls.copy())
        yield (launches[-1].at - start) / least_s, most, throttled


def first_launch(adapter, quick):
    for _ in trial.repeats(quick):
        with idle_cluster(1) as (fake, deployment, client):
            start = time.monotonic()
            client.submit(echo, 0)
            deployment.wait_for(lambda: fake.accepted("RunTask"))
            yield (fake.accepted("RunTask")[0].at - start) * 1000


def lacks_boto3():
    return None if importlib.util.find_spec("boto3") else "boto3 is not installed"


SYSTEM = "ebbtide-tcp"
WORKLOADS = (
    Workload(
        mass_launch,
        (SYSTEM,),
        Metric("Launching 1,000 nodes", "x the least", must=Limit("<=", 1.1), subject=SYSTEM),
        Metric("Listings while launching", "a cycle", must=Limit("<=", 1), subject=SYSTEM),
        Metric("Throttled while launching", "calls", subject=SYSTEM),
        rounds=1,
        limit_s=120,
        on_request=True,
        reason_to_skip=lacks_boto3,
    ),
    Workload(
        first_launch,
        (SYSTEM,),
        Metric("New demand to the launch call", "ms", must=Limit("<=", 100), subject=SYSTEM),
        rounds=1,
        reason_to_skip=lacks_boto3,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
