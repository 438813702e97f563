"""Work of other shapes than a stream of equal calls.

payloads   A NumPy array goes to a task, which returns it with one element changed: the median time,
           one call at a time, for 1 KB, 100 KB and 10 MB.
gigabyte   The same for 1 GB.
graphs     300 functions, each made anew and called once. 1,000 tasks whose futures all go to
           one task. A binary tree that adds up 512 leaves, pair by pair. 16 threads that each make
           50 calls, one at a time.
crowd      50 clients in threads of one process, each with 20 tasks of 1 ms, on the usual two
           workers. Then one client with 2,000 such tasks on 50 nodes of one CPU, on the same cores.
"""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import trial
from benchmarks.spec import Metric, Ratio, Workload

SHORT_S = 0.001


def echo(value):
    return value


def stamped(array, mark):
    array = array.copy()
    array[-1] = mark
    return array


def total(*values):
    return sum(values)


def burn(value):
    end = time.thread_time() + SHORT_S
    while time.thread_time() < end:
        pass
    return value


def there_and_back_ms(system, size, calls):
    import numpy

    array, times = numpy.random.default_rng(0).random(size // 8), []
    for mark in range(calls + 1):
        started = time.perf_counter()
        result = system.call(stamped, array, mark)
        times.append(time.perf_counter() - started)
        trial.check((result[0], result[-1], len(result)), (array[0], mark, len(array)))
        del result
    return 1000 * statistics.median(times[1:])


def payloads(adapter, quick):
    with trial.warm(adapter) as system:
        sizes = (10**3, 60), (10**5, 60), (10**7, 12)
        for _ in trial.repeats(quick):
            yield tuple(there_and_back_ms(system, size, calls) for size, calls in sizes)


def gigabyte(adapter, quick):
    with trial.warm(adapter) as system:
        yield there_and_back_ms(system, 10**8 if quick else 10**9, 5)


def graphs(adapter, quick):
    def functions():
        made = [lambda n=n, salt=time.time(): n for n in range(300)]  # noqa: B008
        return system.gather([system.submit(function) for function in made])

    def wide():
        return system.call(total, *(system.submit(echo, n) for n in range(1000)))

    def deep():
        level = [system.submit(echo, n) for n in range(512)]
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [system.submit(total, *pair) for pair in pairs]
        return system.result(level[0])

    def threads():
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(lambda _: sum(system.call(echo, 1) for _ in range(50)), range(16)))

    runs = (
        (functions, list(range(300)), 300),
        (wide, sum(range(1000)), 1001),
        (deep, sum(range(512)), 1023),
        (threads, 800, 800),
    )
    with trial.warm(adapter) as system:
        for _ in range(1 if quick else 2):
            yield tuple(count / trial.timed(run, expected) for run, expected, count in runs)


def crowd(adapter, quick):
    with trial.warm(adapter) as system, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(system.another()) for _ in range(50)]
        pool = stack.enter_context(ThreadPoolExecutor(50))

        def run():
            return list(pool.map(lambda client: client.each(burn, range(20)), clients))

        by_clients = 1000 / statistics.median(trial.timings(run, [list(range(20))] * 50, True))
    with adapter.start_elastic(size := 10 if quick else 50) as system:
        system.scale(size)
        trial.wait_until(lambda: system.ready_nodes() == size)
        items = list(range(2000))
        [seconds] = trial.timings(lambda: system.each(burn, items), items, True)
    yield by_clients, 2000 / seconds


HALF, TWICE = Ratio("<=", 0.5), Ratio(">=", 2)
PEERS = ("ebbtide", "ray", "dask")

WORKLOADS = (
    Workload(
        payloads,
        (*PEERS, "pool"),
        Metric("1 KB there and back", "ms", "ray", aim=HALF),
        Metric("100 KB there and back", "ms", "ray", aim=HALF),
        Metric("10 MB there and back", "ms", "ray", aim=HALF),
        rounds=1,
    ),
    Workload(gigabyte, PEERS, Metric("1 GB there and back", "ms", "ray", aim=HALF), rounds=1),
    Workload(
        graphs,
        PEERS,
        Metric("Functions called once", "tasks/s", "ray", aim=TWICE),
        Metric("1,000 tasks into one", "tasks/s", "ray", aim=TWICE),
        Metric("A tree of 1,023 tasks", "tasks/s", "ray", aim=TWICE),
        Metric("Calls from 16 threads", "tasks/s", "ray", aim=TWICE),
        rounds=1,
    ),
    Workload(
        crowd,
        ("ebbtide", "dask"),
        Metric("1 ms tasks from 50 clients", "tasks/s", "dask", aim=TWICE),
        Metric("1 ms tasks on 50 nodes", "tasks/s", "dask", aim=TWICE),
        rounds=1,
        limit_s=150,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
