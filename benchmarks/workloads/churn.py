"""Whether the head's memory stays flat while everything around it comes and goes.

head-memory  Ten minutes (a quick run has one) of five loops at once, each round of each with a new
             client: tasks of random shapes; actors, a few called and most ended while they wait
             for room; groups; a node that the head launches and is then drained; and stand-in nodes
             that join and are killed. The head's resident set size (RSS) is read every second. Its
             median over the last two minutes is compared with that over the two after a warm-up of
             three, and flat is taken to mean within 2%. The head keeps histories of ended actors,
             ended groups and events, and a full run fails unless the warm-up has filled all three.
             In a quick run they are still filling, so it shows growth.
"""

import random
import statistics
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import trial
from benchmarks.deployment import Deployment
from benchmarks.spec import Limit, Metric, Workload
from ebbtide import SchedulingWarning
from ebbtide.head.residents import MAX_EPITAPHS
from ebbtide.scaling.fleet import MAX_EVENTS

FULL_S, QUICK_S = 600, 60
WARM_UP, WINDOW = 0.3, 0.2  # As shares of the run.
BATCH = 50
STAND_INS = 20
FIXED, LAUNCHED = {"kind": "fixed"}, {"kind": "launched"}
CONFIG = """
[[manager]]
name = "launched"
cpu = 1
labels = { kind = "launched" }
idle_timeout = 60
"""


def echo(value):
    return value


class Echo:
    def echo(self, value):
        return value


def tasks(client, deployment):
    def of_random_shape():
        cpu, memory = random.randint(500, 1000) / 1000, random.randint(1, 10**7)
        return client.options(cpu=cpu, memory=memory, priority=random.randrange(100))

    futures = [of_random_shape().submit(echo, i) for i in range(BATCH)]
    trial.check([future.result() for future in futures], list(range(BATCH)))
    return BATCH


def actors(client, deployment):
    # With a process for every actor, too few would end for the head's history to fill early.
    running = [client.actor(Echo) for _ in range(2)]
    waiting = [client.options(resources={"absent": 1}).actor(Echo) for _ in range(4 * BATCH)]
    trial.check([actor.echo(1).result() for actor in running], [1] * len(running))
    for actor in (running[0], waiting[-1]):  # The rest end when the client leaves.
        client.kill(actor)
    return len(running + waiting)


def groups(client, deployment):
    made = [client.group([{"cpu": 0.01}] * random.randint(1, 2)) for _ in range(BATCH)]
    trial.check([group.wait(30) for group in made], [True] * BATCH)
    for group in made:
        group.remove()
    return BATCH


def launches(client, deployment):
    trial.check(client.options(labels=LAUNCHED).submit(echo, 1).result(), 1)
    (node,) = [node for node in client.nodes() if node.labels == LAUNCHED]
    trial.check(client.drain(node).result().interrupted, 0)
    return 1


def deaths(client, deployment):
    process = deployment.stand_ins(STAND_INS, cpu=1)

    def listed():
        return sum(node.pid == process.pid for node in client.nodes())

    deployment.wait_for(lambda: listed() == STAND_INS)
    deployment.kill(process)
    deployment.wait_for(lambda: not listed())
    return STAND_INS


LOOPS = (tasks, actors, groups, launches, deaths)


def head_memory(adapter, quick):
    warnings.filterwarnings("ignore", ".* absent", SchedulingWarning)
    seconds = QUICK_S if quick else FULL_S
    warm_up, window = round(seconds * WARM_UP), round(seconds * WINDOW)
    ended, stop, megabytes = Counter(), threading.Event(), []

    def repeat(one_round):
        try:
            while not stop.is_set():
                with deployment.client() as client:
                    ended[one_round.__name__] += one_round(client.options(labels=FIXED), deployment)
        finally:
            stop.set()

    with Deployment(CONFIG) as deployment, ThreadPoolExecutor(len(LOOPS)) as threads:
        head = psutil.Process(deployment.head().pid)
        deployment.node("--label", "kind=fixed", cpu=4)
        observer = deployment.enter_context(deployment.client())
        deployment.wait_for(observer.nodes)
        loops = [threads.submit(repeat, one_round) for one_round in LOOPS]
        try:
            while len(megabytes) < seconds and not stop.wait(1):
                megabytes.append(head.memory_info().rss / 1e6)
                print(f"{len(megabytes)} s: {megabytes[-1]:.2f} MB after {dict(ended)}", flush=True)
                if len(megabytes) == warm_up and not quick:
                    trial.check(min(ended["actors"], ended["groups"], MAX_EPITAPHS), MAX_EPITAPHS)
                    trial.check(len(observer.status().events), MAX_EVENTS)
        finally:
            stop.set()
        for loop in loops:
            loop.result()
    early = statistics.median(megabytes[warm_up : warm_up + window])
    late = statistics.median(megabytes[-window:])
    yield early, late, 100 * (late / early - 1)


WORKLOADS = (
    Workload(
        head_memory,
        ("ebbtide-tcp",),
        Metric("Head memory after warm-up", "MB", subject="ebbtide-tcp"),
        Metric("Head memory at the end", "MB", subject="ebbtide-tcp"),
        Metric("Head memory growth under churn", "%", must=Limit("<=", 2), subject="ebbtide-tcp"),
        rounds=1,
        limit_s=FULL_S + 60,
        on_request=True,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
