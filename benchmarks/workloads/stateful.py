"""Actors, placement groups, shared values and nested tasks, on a warm cluster.

actor-calls      Calls to one actor, all submitted and then all gathered.
actor-roundtrip  The median time of one call, one at a time.
actor-starts     Actors started, called once and killed, one at a time. Dask is left out, since its
                 actors are objects in a running worker and not processes.
groups           Groups of one small bundle created, awaited and removed, 50 at a time.
put              `put` a 100 MB array and have 8 tasks read a byte from each of its pages. The
                 array changes each time. The second figure is that time over the time to copy the
                 array into memory that is already mapped.
nested           The 8th Fibonacci number by recursion, each of the 67 calls a task that waits for
                 its children.
actor-move       The longest gap between replies to a caller who keeps calling a movable actor with
                 10 MB of state, while its node drains and it moves to the other of two.
idle-actors      The growth in proportional set size (PSS) of all processes, for each of 1,000
                 actors (100 in a quick run) that have answered one call. Ray gets 20, since 1,000
                 of its processes would take about 50 GB.
"""

import itertools
import os
import time

from benchmarks import trial
from benchmarks.processes import trial_memory
from benchmarks.spec import Limit, Metric, Ratio, Workload
from benchmarks.systems import EBBTIDE
from benchmarks.systems.stateful import stateful

GROUPS_AT_ONCE = 50
SHARED_BYTES = 100_000_000
READERS = 8
PAGE_BYTES = 4096
FIBONACCI_N, FIBONACCI_VALUE, FIBONACCI_TASKS = 8, 21, 67
MOVED_BYTES = 10_000_000


class Echo:
    def echo(self, value):
        return value


class Counter:
    def __init__(self, state):
        self.state = state
        self.count = 0

    def step(self):
        self.count += 1
        return self.count

    def node(self):
        import ebbtide

        return ebbtide.context().node_id

    def dump(self):
        return self.state


def sum_pages(array):
    return int(array[::PAGE_BYTES].sum())


def actor_calls(adapter, quick):
    with stateful(trial.warm(adapter)) as api:
        actor = api.actor(Echo)
        echo = api.method(actor, "echo")
        yield from trial.rates(lambda count: api.gather([echo(i) for i in range(count)]), quick)


def actor_roundtrip(adapter, quick):
    with stateful(trial.warm(adapter)) as api:
        actor = api.actor(Echo)
        echo = api.method(actor, "echo")
        yield from trial.latencies(lambda i: api.result(echo(i)), quick)


def actor_starts(adapter, quick):
    with stateful(trial.warm(adapter)) as api:

        def cycle(value):
            actor = api.actor(Echo)
            reply = api.result(api.method(actor, "echo")(value))
            api.kill(actor)
            return reply

        # Two at least, or the warm-up would not use up the workers that a system keeps ready.
        yield from trial.rates(lambda count: [cycle(i) for i in range(count)], quick, start=2)


def groups(adapter, quick):
    with stateful(trial.warm(adapter)) as api:

        def run(batches):
            return [i for i in range(batches) if all(api.cycle_groups(GROUPS_AT_ONCE))]

        for rate in trial.rates(run, quick, start=1):
            yield rate * GROUPS_AT_ONCE


def put(adapter, quick):
    import numpy

    array = numpy.ones(SHARED_BYTES, numpy.uint8)
    copy = array.copy()
    with stateful(trial.warm(adapter)) as api:

        def share():
            return api.system.each(sum_pages, [api.put(array)] * READERS)

        def sample():
            array[::PAGE_BYTES] += 1
            share_s = trial.timed(share, [sum_pages(array)] * READERS)
            return share_s * 1e3, share_s / trial.timed(lambda: numpy.copyto(copy, array), None)

        sample()
        for _ in trial.repeats(quick):
            yield sample()


def nested(adapter, quick):
    with stateful(trial.warm(adapter)) as api:
        fibonacci = api.fibonacci()
        for seconds in trial.timings(lambda: fibonacci(FIBONACCI_N), FIBONACCI_VALUE, quick):
            yield FIBONACCI_TASKS / seconds


def actor_move(adapter, quick):
    state = os.urandom(MOVED_BYTES)
    with adapter.start_local(2, cpu=1) as system:
        counter = system.client.options(movable=True).actor(Counter, state)
        origin = counter.node().result()
        replied = [time.perf_counter()]
        drain = system.client.drain(origin)
        drained = False
        while not drained:
            drained = drain.done()  # Read first, so that the last call follows the move.
            trial.check(counter.step().result(), len(replied))
            replied.append(time.perf_counter())
        drain.result()
        trial.check(counter.node().result() != origin, True)
        trial.check(counter.dump().result(), state)
        yield max(after - before for before, after in itertools.pairwise(replied)) * 1e3


def idle_actors(adapter, quick):
    count = 20 if adapter.__name__ == "Ray" else 100 if quick else 1000
    with stateful(trial.warm(adapter)) as api:
        before = trial_memory()
        actors = [api.actor(Echo) for _ in range(count)]
        replies = api.gather([api.method(actor, "echo")(i) for i, actor in enumerate(actors)])
        trial.check(replies, list(range(count)))
        time.sleep(1)
        yield (trial_memory() - before) / count / 1e6


WITH_RAY = (*EBBTIDE, "ray")
WITH_BOTH = (*WITH_RAY, "dask")

WORKLOADS = (
    Workload(
        actor_calls,
        WITH_BOTH,
        Metric("Calls to one actor", "calls/s", "ray", must=Ratio(">=", 8), aim=Ratio(">=", 20)),
    ),
    Workload(
        actor_roundtrip,
        WITH_BOTH,
        Metric("Actor round trip", "µs", "ray", must=Ratio("<=", 1 / 2.5), aim=Ratio("<=", 1 / 5)),
    ),
    Workload(
        actor_starts,
        WITH_RAY,
        Metric(
            "Actor start, call and kill",
            "actors/s",
            "ray",
            must=Ratio(">=", 50),
            aim=Ratio(">=", 150),
        ),
    ),
    Workload(
        groups,
        WITH_RAY,
        Metric(
            "Group create, wait and remove",
            "groups/s",
            "ray",
            must=Ratio(">=", 4),
            aim=Ratio(">=", 10),
        ),
    ),
    Workload(
        put,
        WITH_BOTH,
        Metric("Share 100 MB with 8 tasks", "ms", "dask", must=Ratio("<=", 1 / 2)),
        Metric("Share 100 MB, against copying it", "copies", aim=Limit("<=", 1)),
    ),
    Workload(
        nested,
        WITH_BOTH,
        Metric("Nested Fibonacci", "tasks/s", "ray", must=Ratio(">=", 4), aim=Ratio(">=", 10)),
        rounds=1,
        limit_s=120,
    ),
    Workload(
        actor_move,
        ("ebbtide",),
        Metric("Pause as a 10 MB actor moves", "ms", must=Limit("<=", 100)),
    ),
    Workload(
        idle_actors,
        ("ebbtide", "ray"),
        Metric("Idle actor", "MB", "ray", must=Limit("<=", 5)),
        rounds=1,
        limit_s=120,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
