"""One run, inside its enclosure: bouts of faults, each followed by a reckoning."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil

import ebbtide
from chaos import checks, enclosure, report
from chaos.client import SHARED
from chaos.cluster import CLIENTS, CPUS, HEAD, NODES, PATIENCE_S, Cluster, Stuck
from chaos.faults import Faults
from chaos.journal import Journal

# A later fault would clear away what an earlier one leaked, so the end alone is not enough.
BOUT = 250


def ask(cluster, question):
    """What `question(client)` returns, or None while the head is on its way back."""
    with contextlib.suppress(ebbtide.ClusterUnavailable), cluster.connect() as client:
        return question(client)


def leftovers(cluster, client):
    with contextlib.suppress(ebbtide.NotFound):
        client.kill(client.get_actor(SHARED))
    status = client.status()
    busy = [node for node in status.nodes if node.free != node.total or node.state != "ready"]
    missing = set(NODES) - {node.labels.get("host") for node in status.nodes}
    return [*busy, *missing, *status.actors, *status.groups, *status.waiting, *cluster.workers()]


def takes_everything(client):
    """The nodes must agree with the head that all is free, or they would refuse this."""
    with client.group([{"cpu": CPUS}] * len(NODES), "strict_spread") as group:
        return group.wait(PATIENCE_S / 10)


def wait_until_idle(cluster):
    def left():
        return ask(cluster, lambda client: leftovers(cluster, client))

    cluster.wait_for(lambda: left() == [], lambda: f"an idle cluster, but found {left()}")
    cluster.wait_for(lambda: ask(cluster, takes_everything), "a group of every CPU")


def strays():
    ours = (1, os.getpid())
    everyone = psutil.process_iter(["cmdline", "status"])
    return [(process.pid, process.info) for process in everyone if process.pid not in ours]


def torment(cluster, seed, total):
    faults = Faults(cluster, seed)
    cluster.wanted.update(NODES)
    wait_until_idle(cluster)
    while faults.counts.total() < total:
        cluster.wanted.update(CLIENTS)
        faults.inflict_until(min(total, faults.counts.total() + BOUT))
        cluster.wanted -= set(CLIENTS)
        for host in cluster.members.keys() & CLIENTS:
            cluster.members[host].process.stdin.close()  # Their actors could hold up a drain.
        faults.heal()
        cluster.dismiss(CLIENTS)
        wait_until_idle(cluster)
        print(f"Idle again after {faults.counts.total():,} faults")
    cluster.dismiss(NODES)
    cluster.dismiss([HEAD])
    cluster.wait_for(lambda: not strays(), lambda: f"every process to end, but found {strays()}")


def main(folder, seed, total):
    enclosure.end_with_parent()
    began, journal = time.monotonic(), Journal(folder)
    cluster = Cluster(folder, journal, seed)
    try:
        torment(cluster, seed, total)
    except Stuck as error:
        cluster.problems.append(str(error))
        (folder / "status").write_text(repr(ask(cluster, ebbtide.Client.status)))
    records = journal.read()
    problems = cluster.problems + checks.breaches(records)
    if not any(counts["right"] for counts in report.outcomes(records).values()):
        problems.append("no call succeeded, so the run shows nothing")
    report.show(seed, time.monotonic() - began, records, problems)
    os._exit(bool(problems))  # A thread may still be waiting on a cluster that is stuck.


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
