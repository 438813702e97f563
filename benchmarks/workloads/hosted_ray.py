"""The same Ray jobs on Ray hosted by ebbtide, and on Ray's own local cluster.

Each has one Ray node of two CPUs, and is warm. Their layouts differ, as they do for a user. Ray's
own driver is on that node. The hosted one is on the head, a second Ray node of no CPU, which passes
its requests for workers on. The hosted cluster adapts between one node and one, so that the cost of
watching demand is counted.

hosted-ray  The times of three jobs: 16 tasks that each count primes; 1,000 empty tasks; and three
            shuffles, in each of which 8 tasks each store 8 arrays of 2 MB and 8 more each sum one
            from each.
"""

from contextlib import contextmanager

from benchmarks import trial
from benchmarks.runner import reason_to_skip
from benchmarks.spec import Metric, Ratio, Workload
from benchmarks.systems.base import WORKERS

PRIME_TASKS, PRIMES_BELOW, PRIMES = 16, 30_000, 3245
EMPTY_TASKS = 1000
SHUFFLES, PARTS, PART_ITEMS = 3, 8, 250_000


def count_primes(below):
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, below))


def echo(value):
    return value


def split():
    import numpy

    # One array, which Ray stores once for each part. With eight, glibc returns their pages after
    # every task in some workers and not in others, which moves the time by 30% on either system.
    return [numpy.ones(PART_ITEMS)] * PARTS


def merge(*parts):
    return sum(part.sum() for part in parts)


@contextmanager
def connected(adapter):
    with adapter.start() as system:
        if adapter.__name__ == "Ray":
            yield
            return
        import ebbtide.ray

        with ebbtide.ray.Cluster(system.client, cpu=WORKERS) as cluster:
            cluster.adapt(minimum=1, maximum=1)
            cluster.wait(1)
            cluster.connect()
            yield


def hosted_ray(adapter, quick):
    import ray

    counter, echoer, merger = map(ray.remote, (count_primes, echo, merge))
    splitter = ray.remote(num_returns=PARTS)(split)

    def compute():
        return ray.get([counter.remote(PRIMES_BELOW) for _ in range(PRIME_TASKS)])

    def empty():
        return ray.get([echoer.remote(n) for n in range(EMPTY_TASKS)])

    def shuffle():
        rows = [splitter.remote() for _ in range(PARTS)]
        return sum(ray.get([merger.remote(*column) for column in zip(*rows, strict=True)]))

    def shuffles():
        return [shuffle() for _ in range(SHUFFLES)]

    with connected(adapter):
        yield from zip(
            trial.timings(compute, [PRIMES] * PRIME_TASKS, quick),
            trial.timings(empty, list(range(EMPTY_TASKS)), quick),
            trial.timings(shuffles, [PARTS * PARTS * PART_ITEMS] * SHUFFLES, quick),
            strict=True,
        )


WITHIN_5_PERCENT = {"baseline": "ray", "must": Ratio("<=", 1.05)}
WORKLOADS = [
    Workload(
        hosted_ray,
        ("ebbtide", "ray"),
        Metric("Hosted Ray: tasks that compute", "s", **WITHIN_5_PERCENT),
        Metric("Hosted Ray: empty tasks", "s", **WITHIN_5_PERCENT),
        Metric("Hosted Ray: a shuffle", "s", **WITHIN_5_PERCENT),
        rounds=4,
        reason_to_skip=lambda: reason_to_skip("ray"),
    )
]

if __name__ == "__main__":
    trial.main(WORKLOADS)
