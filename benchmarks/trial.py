"""The inside of a trial: one workload on one system, in a process of its own.

The workload's module is that process's `__main__`, so its task functions reach the workers the way
those of a user's script do. To profile one trial, run it without the runner:

    python -m benchmarks.workloads.calls throughput ebbtide /dev/stdout
"""

import argparse
import gc
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.spec import Workload
from benchmarks.systems import load_system
from benchmarks.systems.base import WORKERS, System
from benchmarks.warmup import report_pid

SAMPLE_S = 0.4


class WrongResult(Exception):
    pass


def check(actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResult(f"expected {expected!r:.200}, got {actual!r:.200}")


def timed(run: Callable[[], object], expected: object) -> float:
    """The seconds that `run` takes. Its result is checked off the clock."""
    gc.collect()
    start = time.perf_counter()
    result = run()
    elapsed = time.perf_counter() - start
    check(result, expected)
    return elapsed


def repeats(quick: bool) -> range:
    return range(1 if quick else 3)


def timings(run: Callable[[], object], expected: object, quick: bool) -> Iterator[float]:
    """Samples of `timed`, after one run to warm up."""
    timed(run, expected)
    for _ in repeats(quick):
        yield timed(run, expected)


def rates(run: Callable[[int], list[int]], quick: bool, *, start: int = 16) -> Iterator[float]:
    """Samples of items a second, where `run(n)` must return 0 to n - 1.

    Systems differ a hundredfold in speed, so each gets the n that it can do in SAMPLE_S. The search
    for that n is the warm-up.
    """

    def rate(count: int) -> float:
        return count / timed(lambda: run(count), list(range(count)))

    count = start
    rate(count)  # A slow first call would end the search early.
    while (estimate := rate(count)) * SAMPLE_S > 4 * count:
        count *= 4
    for _ in repeats(quick):
        yield rate(max(start, round(estimate * SAMPLE_S)))


def latencies(call: Callable[[int], int], quick: bool) -> Iterator[float]:
    """Samples of the median microseconds of `call(i)`, which must return i."""

    def median_us() -> float:
        times: list[float] = []
        end = time.perf_counter() + SAMPLE_S
        while (start := time.perf_counter()) < end:
            result = call(len(times))
            elapsed = time.perf_counter() - start
            check(result, len(times))
            times.append(elapsed)
        return sorted(times)[len(times) // 2] * 1e6

    median_us()
    for _ in repeats(quick):
        yield median_us()


def wait_until(condition: Callable[[], object]) -> None:
    # No deadline here: the runner's time limit covers every wait.
    while not condition():
        time.sleep(0.01)


@contextmanager
def warm(adapter: type[System]) -> Iterator[System]:
    """Start a system, and wait until each of its workers has run a task."""
    with adapter.start() as system:
        wait_until(lambda: len(set(system.each(report_pid, [0.05] * 2 * WORKERS))) >= WORKERS)
        yield system


def main(workloads: Sequence[Workload]) -> None:
    by_name = {workload.name: workload for workload in workloads}
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=by_name)
    parser.add_argument("system", type=load_system)
    parser.add_argument("output", type=Path)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    samples = by_name[args.workload].measure(args.system, args.quick)
    rows = [sample if isinstance(sample, tuple) else (sample,) for sample in samples]
    args.output.write_text(json.dumps(rows) + "\n")
