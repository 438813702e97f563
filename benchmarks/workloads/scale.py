"""The head at the size of a large cluster. It has one core to itself, and the rest have the other.
Nodes are the stand-ins of benchmarks/light_nodes.py, and clients only state their demand.

placements  The scheduler alone, on nodes of eight kinds, three with GPUs, and 100 seeded shapes of
            which a quarter ask for GPUs. Half the CPUs are filled. Then, timed, rounds in which
            leases that were picked at random end and as many are asked for and placed: 500 a round
            and, for the last figure, one.
lease-rate  2,000 nodes of 8 CPUs end each lease as it arrives, while four clients want them all.
at-rest     10,000 nodes hold 200,000 leases. The head's CPU is read over 10 s. Then it is killed
            and started again, so that every node comes back at once.
plan        One pass of the autoscaler over 10,000 full nodes of four types, with 100,000 actors of
            100 shapes waiting and room for as many nodes again.
infeasible  No-op tasks per second, while the same client has 10,000 tasks of as many shapes that
            nothing can fit, over the same on a cluster that has none; in turns.

A stall is the longest that a ping, sent every 10 ms on a connection of its own, went unanswered.
"""

import asyncio
import contextlib
import os
import random
import subprocess
import threading
import time
import warnings

import psutil

from benchmarks import trial
from benchmarks.deployment import Deployment
from benchmarks.spec import Limit, Metric, Workload
from ebbtide.model import messages as m
from ebbtide.model.nodes import NodeType
from ebbtide.model.options import terms_of
from ebbtide.model.resources import CPU, offer_of

KINDS = [
    (8, 0, 32),
    (16, 0, 64),
    (32, 0, 64),
    (64, 0, 512),
    (96, 0, 384),
    (32, 2, 256),
    (64, 4, 512),
    (96, 8, 768),
]


def mixed_shapes(draw, kind="task", gpus=True):
    shapes = set()
    while len(shapes) < 100:
        cpu = draw.choice([0.5, 1, 1, 2, 2, 3, 4, 6, 8])
        gpu = draw.choice([0.25, 0.5, 1, 2]) if gpus and len(shapes) < 25 else 0
        memory = f"{int(cpu * draw.randrange(256, 6144, 256))}MiB"
        shapes.add(terms_of({"cpu": cpu, "gpu": gpu, "memory": memory}, kind).shape)
    return sorted(shapes, key=lambda shape: shape.needs)


def placement_rates(size, batches):
    from ebbtide.scheduling.account import Account
    from ebbtide.scheduling.scheduler import Scheduler

    draw, scheduler, held = random.Random(0), Scheduler(), []
    shapes, ledger = mixed_shapes(draw), scheduler.ledger
    for number in range(size):
        cpu, gpu, memory = KINDS[number % len(KINDS)]
        scheduler.add_node(Account.empty(str(number), offer_of(cpu, gpu, f"{memory}GiB", None), {}))
    counts = dict.fromkeys(range(len(shapes)), 0)
    weights = [0.2 if shape.amount("gpu") else 1 for shape in shapes]

    def ask(numbers):
        for number in numbers:
            counts[number] += 1
        wants = [m.Want(n, shapes[n], count, 0.0, None) for n, count in counts.items()]
        started, before = time.perf_counter(), len(held)
        scheduler.set_demand("client", wants, started)
        while grants := scheduler.place(time.perf_counter()):
            held.extend(leases[0] for _, leases in grants)
        return len(held) - before, time.perf_counter() - started

    total = sum(account.total[CPU] for account in ledger.accounts.values())
    while ledger.used.get("client", {}).get(CPU, 0) < total / 2:
        ask(draw.choices(range(len(shapes)), weights, k=size // 2))
    for batch, rounds in batches:
        placed = seconds = 0
        for _ in range(rounds):
            for _ in range(batch):
                n = draw.randrange(len(held))
                held[-1], held[n] = held[n], held[-1]
                scheduler.release((lease := held.pop()).id, time.perf_counter())
                counts[lease.request[1]] -= 1
            count, took = ask(draw.choices(range(len(shapes)), weights, k=batch))
            placed, seconds = placed + count, seconds + took
        trial.check(placed > 0.95 * batch * rounds, True)
        yield placed / seconds


def placements(adapter, quick):
    [small] = placement_rates(1000, [(500, 40)])
    large, singly = placement_rates(2000 if quick else 10_000, [(500, 40), (1, 1000)])
    yield large, large / small, singly


class Voices(contextlib.AbstractContextManager):
    """Clients that only restate a demand, and one that pings."""

    def __init__(self, deployment, demands):
        self.stall = 0.0
        self._loop = asyncio.new_event_loop()
        self._details = deployment.addresses[0], deployment.token(), demands
        self._task = self._loop.create_task(self._speak())
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _connect(self, name, hear):
        from ebbtide.model.errors import ClusterUnavailable
        from ebbtide.wire import handshake
        from ebbtide.wire.link import Link

        while True:
            with contextlib.suppress(ClusterUnavailable):
                sock = await handshake.dial(*self._details[:2])
                link = Link(sock, memoryview(bytearray(2**20)), hear, lambda: None)
                link.send(m.Hello(f"admin@{name}"))
                return link
            await asyncio.sleep(0.01)

    def _heard(self, messages):
        for message in messages:
            if type(message) is m.Heard:
                self.stall = max(self.stall, time.monotonic() - message.clock)

    async def _speak(self):
        ping, demands = await self._connect("ping", self._heard), self._details[2]
        links = [await self._connect(n, lambda _: None) for n in range(len(demands))]
        for tick in range(10**9):
            ping.send(m.Heard(time.monotonic()))
            for link, wants in zip(links, demands, strict=True) if tick % 25 == 0 else ():
                link.send(m.Demand(wants))
            await asyncio.sleep(0.01)

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()


@contextlib.contextmanager
def large_cluster(nodes, cpu, *options):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:] or cores)
    with Deployment() as deployment:

        def start_head():
            head = deployment.head(stderr=subprocess.DEVNULL)
            os.sched_setaffinity(head.pid, cores[:1])
            return head

        def counts():
            print(file=light.stdin, flush=True)
            return [int(number) for number in light.stdout.readline().split()]

        head = start_head()
        light = deployment.light_nodes(nodes, cpu, *options)
        trial.check(counts()[2], nodes)
        yield deployment, head, start_head, counts


def wanting(count):
    return [[m.Want(1, terms_of({}).shape, count // 4, 0.0, None)] for _ in range(4)]


def lease_rate(adapter, quick):
    with large_cluster(2000, 8, "--churn") as (deployment, _, _, counts):
        with Voices(deployment, wanting(16_000)) as voices:
            time.sleep(2)
            before, started = counts()[0], time.monotonic()
            time.sleep(3 if quick else 10)
            granted, _, connected, dismissed = counts()
            rate = (granted - before) / (time.monotonic() - started)
        trial.check((connected, dismissed), (2000, 0))
        yield rate, 1000 * voices.stall


def at_rest(adapter, quick):
    nodes = 2000 if quick else 10_000

    def wait_for(condition):
        while not condition(*counts()):
            time.sleep(0.5)

    with large_cluster(nodes, 20) as (deployment, head, start_head, counts):
        with Voices(deployment, wanting(20 * nodes)) as voices:
            wait_for(lambda granted, held, *_: held == 20 * nodes)
            time.sleep(2)
            process = psutil.Process(head.pid)
            cores, memory = process.cpu_percent(10) / 100, process.memory_info().rss / 1e6
        deployment.kill(head)
        wait_for(lambda granted, held, connected, _: not connected)
        start_head()
        started = time.monotonic()
        with Voices(deployment, []) as later:
            wait_for(lambda granted, held, connected, dismissed: connected == nodes or dismissed)
            seconds = time.monotonic() - started
            time.sleep(2)
        yield cores, memory, 1000 * voices.stall, 1000 * later.stall, seconds, counts()[3]


def plan(adapter, quick):
    from ebbtide.scaling.outlook import Holds
    from ebbtide.scaling.policy import Policy
    from ebbtide.simulation.replay.scaling import Replay

    size, draw = 500 if quick else 2500, random.Random(0)
    totals = [offer_of(cpu, gpu, f"{memory}GiB", None) for cpu, gpu, memory in KINDS[1::2]]
    types = [NodeType(f"t{n}", total, {}, size, 2 * size) for n, total in enumerate(totals)]
    head, holds = Replay(types, Policy(), 0.0, False), Holds((), set(), lambda lease: True)
    while len(head.scheduler.ledger.accounts) < 4 * size:
        head.advance(holds, head.now + 2)
    slices = size * sum(cpu for cpu, _, _ in KINDS[1::2]) // 16
    filler = m.Want(1, terms_of({"cpu": 16}).shape, slices, 0.0, None)
    head.scheduler.set_demand("filler", [filler], head.now)
    shapes = mixed_shapes(draw, "actor")
    while head.scheduler.place(head.now):
        pass
    for number in range(40 * size):
        head.scheduler.ask_once(f"client/{number}", draw.choice(shapes), head.now)
    while head.scheduler.place(head.now):
        pass
    trial.check(len(head.scheduler.waiting) >= 40 * size, True)
    for turn in range(1, 6):
        started = time.perf_counter()
        head.scaler.decide(holds, head.now + 3 * turn)
        yield 1000 * (time.perf_counter() - started)
    trial.check(len(head.fleet.members) > 4 * size, True)


def noop(value):
    return value


def infeasible(adapter, quick):
    warnings.simplefilter("ignore")
    with adapter.start() as plain, adapter.start() as burdened:
        views = (burdened.client.options(cpu=100 + n, fit_timeout=3600) for n in range(10_000))
        futures = [view.submit(noop, 0) for view in views]
        trial.wait_until(lambda: "nothing can fit" in burdened.client.why(futures[-1]))
        time.sleep(2)
        for _ in range(5 if quick else 21):
            seconds = []
            for system in (plain, burdened):
                system.each(noop, range(1000))
                started = time.monotonic()
                system.each(noop, range(50_000))
                seconds.append(time.monotonic() - started)
            yield seconds[0] / seconds[1]
        trial.check(all(future.cancel() for future in futures), True)


OURS = ("ebbtide",)
STALL = Limit("<=", 250)

WORKLOADS = (
    Workload(
        placements,
        OURS,
        Metric("Placements in the core, 10,000 nodes", "/s", must=Limit(">=", 20_000)),
        Metric("The same over that at 1,000 nodes", "ratio", must=Limit(">=", 0.5)),
        Metric("The same, asked for one at a time", "/s"),
        rounds=1,
        limit_s=120,
    ),
    Workload(
        lease_rate,
        OURS,
        Metric("Leases granted, 2,000 nodes", "/s", must=Limit(">=", 7500)),
        Metric("Longest stall meanwhile", "ms", must=STALL),
        rounds=1,
    ),
    Workload(
        at_rest,
        OURS,
        Metric("10,000 nodes at rest: CPU", "cores", must=Limit("<=", 0.5)),
        Metric("10,000 nodes at rest: memory", "MB", must=Limit("<=", 1000)),
        Metric("Longest stall, filling and at rest", "ms", must=STALL),
        Metric("Longest stall when all reconnect", "ms", must=STALL),
        Metric("Time for all to reconnect", "s"),
        Metric("Live nodes taken for dead", "nodes", must=Limit("<=", 0)),
        rounds=1,
        limit_s=150,
    ),
    Workload(plan, OURS, Metric("An autoscaler pass", "ms", must=Limit("<=", 250)), rounds=1),
    Workload(
        infeasible,
        OURS,
        Metric("Tasks/s beside 10,000 infeasible shapes", "ratio", must=Limit(">=", 0.95)),
        rounds=1,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
