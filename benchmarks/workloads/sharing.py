"""Sharing one cluster. Tasks that take time sleep, so that any number of CPUs fit on any machine.

latecomer      One client keeps two CPUs busy with 2,000 tasks of 50 ms. After a second, a client in
               another process, which has already run a task, times ten of its own.
weights        Users of weights 1, 2 and 4 flood four CPUs with tasks of 20 ms for 20 s. The figure
               is the largest relative error in a user's part of the tasks that finished.
node-move      From `update` to the node being ready in the virtual cluster, and the same back. The
               node has just run a task, so it has a worker to end and a client to take leave of.
resizes        Two virtual clusters and the default one flood four nodes with tasks of 2 ms, while
               guarantees change 1,000 times. Each task notes its start, its node and the time; the
               head's events say whom each node served when.
lending        In simulation: four teams with two of eight nodes each, and a limit of eight. Each
               has bursts of 24 tasks of 1 to 9 s at random times, on average every 150 s for an
               hour. A task's wait is up to the start of the run that finished. A guarantee is
               broken if a burst has under two nodes after the 5 s that borrowers get, and 1 s more.
virtual-rate   No-op tasks per second inside a virtual cluster over those outside, in turns.
"""

import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks import trial
from benchmarks.spec import Limit, Metric, Ratio, Workload


def nap(seconds):
    time.sleep(seconds)


def noop(value):
    return value


@contextlib.contextmanager
def second_client(adapter, address):
    if adapter.__name__ == "Ray":
        import ray

        with ray.init(address[0], _node_ip_address="127.0.0.1"):
            yield adapter(ray)
    else:
        import ebbtide

        with ebbtide.Client(address[0], token=address[1]) as client:
            yield adapter(client)


def come_late(adapter, address, pipe):
    def nap(seconds):  # Ray cannot send the global functions of a spawned process.
        time.sleep(seconds)

    with second_client(adapter, address) as system:
        system.call(nap, 0)
        pipe.send("ready")
        pipe.recv()
        started = time.monotonic()
        system.each(nap, [0.05] * 10)
        pipe.send(time.monotonic() - started)


def latecomer(adapter, quick):
    with adapter.start() as system:
        if system.cluster is None:
            address = (system.client.get_runtime_context().gcs_address,)
        else:
            address = system.cluster.address, system.cluster.token
        ours, theirs = multiprocessing.Pipe()
        other = multiprocessing.get_context("spawn").Process(
            target=come_late, args=(adapter, address, theirs)
        )
        other.start()
        theirs.close()
        ours.recv()
        flood = [system.submit(nap, 0.05) for _ in range(200 if quick else 2000)]
        time.sleep(1)
        ours.send("go")
        seconds = ours.recv()
        other.join()
        for future in flood if system.cluster else ():
            future.cancel()
        yield seconds, seconds


def weights(adapter, quick):
    import subprocess
    import sys

    import ebbtide

    with adapter.start_local(1, cpu=4) as system:
        cluster, floods = system.cluster, []
        env = os.environ | {"EBBTIDE_ADDRESS": cluster.address, "EBBTIDE_TOKEN": cluster.token}
        commands = (["token", "create", f"user{n}", "--weight", str(n)] for n in (1, 2, 4))
        tokens = [
            subprocess.check_output([sys.executable, "-m", "ebbtide", *words], env=env, text=True)
            for words in commands
        ]
        clients = [ebbtide.Client(cluster.address, token=token.strip()) for token in tokens]
        floods = [[client.submit(nap, 0.02) for _ in range(4000)] for client in clients]
        before = [sum(future.done() for future in flood) for flood in floods]
        time.sleep(5 if quick else 20)
        done = [sum(f.done() for f in flood) - n for flood, n in zip(floods, before, strict=True)]
        for client in clients:
            client.shutdown(cancel_futures=True)
        yield 100 * max(
            abs(7 * n / sum(done) / w - 1) for n, w in zip(done, (1, 2, 4), strict=True)
        )


def node_move(adapter, quick):
    with adapter.start_local(1, cpu=1) as system:
        admin = system.client
        admin.virtual_clusters.create("team", {"local": (0, 0)})
        team = system.cluster.client(virtual_cluster="team")
        for turn in range(10 if quick else 40):
            size, user, name = (0, team, None) if turn % 2 else (1, admin, "team")
            user.submit(noop, 0).result()
            time.sleep(0.1)
            started = time.monotonic()
            admin.virtual_clusters.update("team", {"local": size})
            while [(n.virtual_cluster, n.state) for n in admin.nodes()] != [(name, "ready")]:
                pass
            yield 1000 * (time.monotonic() - started)


def note(log, name):
    import ebbtide

    with open(log, "a") as file:
        file.write(f"{name} {ebbtide.context().node_id} {time.monotonic()}\n")
        file.flush()
        time.sleep(0.002)
        file.write(f"{name} {ebbtide.context().node_id} {time.monotonic()}\n")


def resizes(adapter, quick):
    with adapter.start_local(4, cpu=1) as system, tempfile.NamedTemporaryFile() as log:
        admin, draw, over = system.client, random.Random(0), threading.Event()
        clients, sizes, events = {"default": admin}, {"a": 1, "b": 1}, {}
        for name in sizes:
            admin.virtual_clusters.create(name, {"local": 1})
            clients[name] = system.cluster.client(virtual_cluster=name)

        def flood(name):
            for batch in range(10**9):
                names = [f"{name}:{batch}:{n}" for n in range(20)]
                system.gather([clients[name].submit(note, log.name, each) for each in names])
                if over.is_set():
                    return

        def settled():
            status = admin.status()
            events.update(dict.fromkeys(status.events))
            serving = Counter(n.virtual_cluster for n in status.nodes if n.state == "ready")
            return serving == Counter({**sizes, None: 4 - sum(sizes.values())})

        trial.wait_until(settled)
        threads = [threading.Thread(target=flood, args=(name,)) for name in clients]
        for thread in threads:
            thread.start()
        for _ in range(100 if quick else 1000):
            name, other = draw.sample(sorted(sizes), 2)
            sizes[name] = draw.choice(
                [n for n in range(4 - sizes[other]) if n != sizes[name]] or [0]
            )
            admin.virtual_clusters.update(name, {"local": sizes[name]})
            while not settled():
                time.sleep(0.002)
        sizes = {"a": 1, "b": 1}
        for name in sorted(sizes, key=lambda n: -admin.virtual_clusters.get(n).nodes["local"][0]):
            admin.virtual_clusters.update(name, {"local": 1})
        over.set()
        for thread in threads:
            thread.join()
        trial.wait_until(settled)
        marks = [line.split() for line in Path(log.name).read_text().splitlines()]
        reruns = sum(count != 2 for count in Counter(name for name, _, _ in marks).values())
        yield reruns, _strays(marks, list(events))


def _strays(marks, events):
    """On each node, the teams whose tasks ran must come in the order in which it served them."""
    strays = 0
    for node in {node for _, node, _ in marks}:
        reasons = [e.reason for e in events if e.node == node and e.action == "ready"]
        served = [why.split()[-1] if "virtual" in why else "default" for why in reasons]
        turn = 0
        for name, _, _ in sorted((m for m in marks if m[1] == node), key=lambda m: float(m[2])):
            if (team := name.partition(":")[0]) in served[turn:]:
                turn = served.index(team, turn)
            else:
                strays += 1
    return strays


def _simulate_teams(lend, span_s):
    from ebbtide.model.messages import CreateCluster
    from ebbtide.model.virtual import RECLAIM_S
    from ebbtide.simulation.world import World, node_type

    world, draw, bursts, broken = World(), random.Random(0), [], []
    world.manage(node_type(min_nodes=8, max_nodes=8))
    admin = world.client()

    def burst(client, durations):
        items = [client.submit(seconds)[0] for seconds in durations]
        bursts.append((world.now, items))
        world.network.after(RECLAIM_S + 1, lambda: check(client))

    def check(client):
        nodes = sum(node.account.cluster == client.cluster for node in world.nodes.values())
        broken.append(nodes < min(2, sum(item.outcome is None for item in client.items)))

    for name in "abcd":
        admin.await_answer(CreateCluster, name, {"sim": (2, 8)}, False, lend, RECLAIM_S)
        client, at = world.client(cluster=name), 5.0
        while (at := at + draw.expovariate(1 / 150)) < span_s:
            durations = [draw.uniform(1, 9) for _ in range(24)]
            world.network.at(at, lambda c=client, d=durations: burst(c, d))
    world.run(span_s)
    while world.unsettled():
        world.run(10)
    waits = (item.runs[-1].started_at - at for at, items in bursts for item in items)
    return statistics.mean(waits), sum(broken)


def lending(adapter, quick):
    (lent, broken), (fixed, _) = (
        _simulate_teams(lend, 600 if quick else 3600) for lend in (True, False)
    )
    yield lent / fixed, broken


def virtual_rate(adapter, quick):
    with adapter.start_local(2, cpu=2) as system:
        system.client.virtual_clusters.create("team", {"local": 1})
        inside = adapter(system.cluster.client(virtual_cluster="team"))
        for _ in range(5 if quick else 15):
            seconds = []
            for side in (system, inside):
                side.each(noop, range(1000))
                started = time.monotonic()
                side.each(noop, range(30_000))
                seconds.append(time.monotonic() - started)
            yield seconds[0] / seconds[1]


OURS = ("ebbtide",)
NONE = Limit("<=", 0)

WORKLOADS = (
    Workload(
        latecomer,
        ("ebbtide", "ray"),
        Metric("Ten tasks behind a flood", "s", "ray", must=Ratio("<=", 0.5)),
        Metric("The same, on its own", "s", must=Limit("<=", 0.8)),
        rounds=1,
        limit_s=120,
    ),
    Workload(weights, OURS, Metric("Error in shares of 1:2:4", "%", must=Limit("<=", 5)), rounds=1),
    Workload(node_move, OURS, Metric("Move an idle node", "ms", must=Limit("<=", 50)), rounds=1),
    Workload(
        resizes,
        OURS,
        Metric("1,000 resizes: run twice", "tasks", must=NONE),
        Metric("1,000 resizes: run in the wrong cluster", "tasks", must=NONE),
        rounds=1,
        limit_s=300,
    ),
    Workload(
        lending,
        OURS,
        Metric("Mean wait with lending over without", "s/s", must=Limit("<=", 0.5)),
        Metric("Guarantees broken by lending", "bursts", must=NONE),
        rounds=1,
        limit_s=300,
    ),
    Workload(
        virtual_rate,
        OURS,
        Metric("Tasks/s in a virtual cluster over outside", "ratio", must=Limit(">=", 0.95)),
        rounds=1,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
