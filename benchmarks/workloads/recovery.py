"""How long a cluster takes to get over the loss of a head or a node.

head-restart  The head is killed (SIGKILL) while 100 nodes hold 10,000 leases, one for each running
              task of a real client. The time is from starting the new head's process, at once,
              until its ledger shows all those leases and a task has run on a new lease. The 100 are
              stand-ins in one process: the real node state machine, protocol and sockets, with no
              workers. The new task runs on one real node. A quick run has 10 and 1,000.
failover      Two heads share a PostgreSQL server on this machine. From killing the leader until a
              client that was connected to it has run a task on a new lease.
killed-node   From killing a node until the head no longer lists it, at the default heartbeat
              timeout. The figure is the slowest of eight nodes, each hit at a random moment.
silent-node   The same with SIGSTOP, which leaves connections open, and a heartbeat timeout of 4 s.
"""

import importlib.util
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import trial
from benchmarks.deployment import Deployment
from benchmarks.spec import Limit, Metric, Workload
from benchmarks.stand_ins import LABELS
from tests.testbeds import postgres

REAL = {"kind": "real"}
LEASES_PER_NODE = 100
VICTIMS = 8
HEARTBEAT_TIMEOUT_S = 4


def echo(value):
    return value


def leased(client, labels):
    """The CPUs in use on each node with exactly these labels, by the head's ledger."""
    return [n.total["cpu"] - n.free["cpu"] for n in client.nodes() if n.labels == labels]


def warm_and_release(deployment, client):
    """Run a task and wait for its lease to end, so that the next one needs the head."""
    trial.check(client.submit(echo, 0).result(), 0)
    deployment.wait_for(lambda: leased(client, REAL) == [0])


def head_restart(adapter, quick):
    full = [LEASES_PER_NODE] * (10 if quick else 100)
    with Deployment() as deployment:
        head = deployment.head()
        deployment.node("--label", "kind=real")
        deployment.stand_ins(len(full), cpu=LEASES_PER_NODE)
        client = deployment.client()
        # Its tasks never finish, so it cannot be shut down in the usual way, by waiting for them.
        deployment.callback(client.__exit__, KeyboardInterrupt, KeyboardInterrupt(), None)
        deployment.wait_for(lambda: len(client.nodes()) == len(full) + 1)
        holder, real = client.options(labels=LABELS, retries=0), client.options(labels=REAL)
        held = [holder.submit(echo, i) for i in range(sum(full))]
        deployment.wait_for(lambda: all(future.running() for future in held))
        for _ in trial.repeats(quick):
            warm_and_release(deployment, real)
            trial.check(leased(client, LABELS), full)
            epoch = client.status().epoch
            deployment.kill(head)
            start = time.perf_counter()
            head = deployment.head()
            trial.check(real.submit(echo, epoch).result(), epoch)
            deployment.wait_for(lambda: leased(client, LABELS) == full)
            elapsed = time.perf_counter() - start
            trial.check(client.status().epoch, epoch + 1)
            trial.check(all(future.running() for future in held), True)
            yield elapsed


def failover(adapter, quick):
    with postgres.server() as url, Deployment(heads=2) as deployment:
        leader = deployment.head("--store", url)
        deployment.node("--label", "kind=real")
        client = deployment.enter_context(deployment.client())
        for turn in trial.repeats(quick):
            log = deployment.folder / f"standby-{turn}.log"
            with log.open("w") as sink:
                standby = deployment.head("--store", url, number=(turn + 1) % 2, stderr=sink)
            deployment.wait_for(lambda log=log: "standing by" in log.read_text())
            warm_and_release(deployment, client)
            epoch = client.status().epoch
            start = time.perf_counter()
            deployment.kill(leader)
            trial.check(client.submit(echo, epoch).result(), epoch)
            elapsed = time.perf_counter() - start
            trial.check(client.status().epoch, epoch + 1)
            leader = standby
            yield elapsed


def slowest_to_notice(number, config=""):
    with Deployment(config) as deployment:
        deployment.head()
        deployment.node()  # A bystander, which must not be given up with the others.
        victims = [deployment.node() for _ in range(VICTIMS)]
        client = deployment.enter_context(deployment.client())
        deployment.wait_for(lambda: len(client.nodes()) == VICTIMS + 1)

        def notice(victim):
            time.sleep(random.random())  # Anywhere between two heartbeats, and two sweeps.
            start = time.perf_counter()
            victim.send_signal(number)
            trial.wait_until(lambda: victim.pid not in [node.pid for node in client.nodes()])
            return time.perf_counter() - start

        for victim in victims:
            deployment.callback(victim.kill)  # A stopped process would not act on SIGTERM.
        with ThreadPoolExecutor(VICTIMS) as threads:
            slowest = max(threads.map(notice, victims))
        trial.check((len(client.nodes()), client.submit(echo, 1).result()), (1, 1))
        return slowest


def killed_node(adapter, quick):
    yield slowest_to_notice(signal.SIGKILL)


def silent_node(adapter, quick):
    yield slowest_to_notice(signal.SIGSTOP, f"heartbeat_timeout = {HEARTBEAT_TIMEOUT_S}")


def lacks_postgres():
    if not postgres.programs():
        return "PostgreSQL is not installed"
    return None if importlib.util.find_spec("psycopg") else "psycopg is not installed"


def within(seconds, measure, title, **options):
    metric = Metric(title, "s", must=Limit("<=", seconds), subject="ebbtide-tcp")
    return Workload(measure, (metric.subject,), metric, rounds=1, **options)


WORKLOADS = (
    within(2, head_restart, "Head restart with 10,000 leases"),
    within(5, failover, "Standby takes over", reason_to_skip=lacks_postgres),
    within(1, killed_node, "Killed node noticed"),
    within(HEARTBEAT_TIMEOUT_S, silent_node, "Silent node noticed"),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
