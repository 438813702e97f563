"""The cost of calls on a warm cluster, once both workers have run a task.

throughput  No-op tasks, one `submit` each, all submitted and then all gathered.
tls         The same with TLS on every link, against the same cluster on plain TCP.
relay       The same when the client reaches nodes only through the head, against Ray's direct rate.
roundtrip   The median time from `submit` to the result of a no-op, one at a time.
efficiency  Tasks that each burn 1 ms of their own CPU time, submitted as for throughput: the CPU
            time asked for, as a share of what two cores offer meanwhile. On a two-core machine the
            client and scheduler take their time from the same cores.
stragglers  The time for 198 such tasks and two of 1 s. The long two are neighbours halfway through
            and call the same function, which is the worst case for a system that batches.
map         Doubling a list of a million integers. ebbtide and `multiprocessing.Pool` pick their
            own chunks; the others would make a task of each item, so they get the latter's chunks.
chain       200 increments, each taking the last one's future. Scaler gets them as one graph, and
            the standard pool waits for each value and submits it again.
"""

import time

from benchmarks import trial
from benchmarks.spec import Limit, Metric, Ratio, Workload
from benchmarks.systems import CLUSTER_PEERS, EBBTIDE
from benchmarks.systems.base import WORKERS

SHORT_S = 0.001
LONG_S = 1.0
MAP_ITEMS = 1_000_000
CHAIN_LENGTH = 200


def echo(value):
    return value


def increment(value):
    return value + 1


def double(value):
    return 2 * value


def burn(value, seconds=SHORT_S):
    # By the wall clock, time lost to another process would count as work.
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return value


def throughput(adapter, quick):
    with trial.warm(adapter) as system:
        yield from trial.rates(lambda count: system.each(echo, range(count)), quick)


def roundtrip(adapter, quick):
    with trial.warm(adapter) as system:
        yield from trial.latencies(lambda i: system.call(echo, i), quick)


def efficiency(adapter, quick):
    with trial.warm(adapter) as system:
        for rate in trial.rates(lambda count: system.each(burn, range(count)), quick):
            yield 100 * rate * SHORT_S / WORKERS


def stragglers(adapter, quick):
    durations = [SHORT_S] * 99 + [LONG_S] * 2 + [SHORT_S] * 99
    with trial.warm(adapter) as system:

        def run():
            return system.gather([system.submit(burn, *task) for task in enumerate(durations)])

        trial.check(system.each(burn, range(50)), list(range(50)))
        for _ in range(1 if quick else 2):
            yield trial.timed(run, list(range(len(durations))))


def map_(adapter, quick):
    items = list(range(MAP_ITEMS))
    expected = [double(item) for item in items]
    with trial.warm(adapter) as system:
        for seconds in trial.timings(lambda: system.map(double, items), expected, quick):
            yield MAP_ITEMS / seconds


def chain(adapter, quick):
    with trial.warm(adapter) as system:
        for seconds in trial.timings(
            lambda: system.chain(increment, 0, CHAIN_LENGTH), CHAIN_LENGTH, quick
        ):
            yield CHAIN_LENGTH / seconds


EVERYONE = (*EBBTIDE, "pool", *CLUSTER_PEERS)

WORKLOADS = (
    Workload(
        throughput,
        EVERYONE,
        Metric("No-op tasks", "tasks/s", "pool", must=Ratio(">=", 5), aim=Ratio(">=", 10)),
    ),
    Workload(
        throughput,
        ("ebbtide-tls", "ebbtide-tcp"),
        Metric(
            "No-op tasks over TLS",
            "tasks/s",
            "ebbtide-tcp",
            must=Ratio(">=", 0.8),
            subject="ebbtide-tls",
        ),
        name="tls",
    ),
    Workload(
        throughput,
        ("ebbtide-relay", "ray"),
        Metric(
            "No-op tasks through the head",
            "tasks/s",
            "ray",
            must=Ratio(">=", 5),
            subject="ebbtide-relay",
        ),
        name="relay",
        rounds=2,
    ),
    Workload(
        roundtrip,
        EVERYONE,
        Metric("Round trip", "µs", "pool", must=Ratio("<=", 1.25), aim=Ratio("<", 1)),
    ),
    Workload(
        efficiency,
        EVERYONE,
        Metric("Efficiency on 1 ms tasks", "%", "pool", must=Ratio(">=", 1), aim=Limit(">=", 95)),
    ),
    Workload(
        stragglers,
        EVERYONE,
        Metric("Two 1 s tasks among 198 of 1 ms", "s", "pool", must=Ratio("<=", 1.05)),
    ),
    Workload(
        map_,
        (*EVERYONE, "mp-pool"),
        Metric(
            "Map over a million", "items/s", "mp-pool", must=Ratio(">=", 0.5), aim=Ratio(">=", 1)
        ),
    ),
    Workload(
        chain,
        EVERYONE,
        Metric("Chain of 200 tasks", "tasks/s", "ray", must=Ratio(">=", 4), aim=Ratio(">=", 8)),
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
