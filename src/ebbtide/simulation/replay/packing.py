"""Offering pods one at a time to a cluster from which nothing leaves.

The method is that of Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
"""

import random
import statistics

from msgspec import Struct

from ebbtide.model import resources
from ebbtide.model.errors import ConfigError
from ebbtide.model.messages import Want
from ebbtide.model.options import terms_of
from ebbtide.model.shape import Shape
from ebbtide.scheduling.account import Account
from ebbtide.scheduling.scheduler import Scheduler
from ebbtide.simulation.replay import baselines
from ebbtide.simulation.replay.traces import Machine, Pod

DEMAND_PERCENT = 130
MAX_PODS = 5_000_000
_MIB = 1024**2


class Packing(Struct):
    allocated_percent: float
    by_seed: list[float]
    curve: list[tuple[int, float]]  # Demand that has arrived, and what is allocated, in percent.


def replay(machines: list[Machine], pods: list[Pod], seeds: int, best_fit: bool) -> Packing:
    capacity, demand = 1000 * sum(m.gpu for m in machines), sum(pod.demand for pod in pods)
    if not capacity or not demand:
        raise ConfigError(f"no {'pod asks for' if capacity else 'node has'} a GPU")
    if len(pods) * capacity * DEMAND_PERCENT / 100 / demand > MAX_PODS:
        raise ConfigError(f"it would take over {MAX_PODS:,} of these pods to fill these nodes")
    shapes = {pod: _shape(pod) for pod in set(pods)}
    curves = [_run(machines, pods, shapes, capacity, seed, best_fit) for seed in range(seeds)]
    ends = [curve[max(curve)] for curve in curves]
    percents = sorted(set(curves[0]).intersection(*curves))
    mean = [(x, statistics.mean(curve[x] for curve in curves)) for x in percents]
    return Packing(statistics.mean(ends), ends, mean)


def _shape(pod: Pod) -> Shape:
    models = {model.strip().lower() for model in pod.gpu_spec.split("|")} - {""}
    options = {
        "cpu": pod.cpu_milli / 1000,
        "gpu": pod.demand / 1000,
        "memory": int(pod.memory_mib * _MIB),
        "labels": {"model": models} if models else None,
    }
    return terms_of(options).shape


def _arrivals(pods: list[Pod], limit: float, draw: random.Random) -> list[Pod]:
    arrivals, total = draw.sample(pods, len(pods)), sum(pod.demand for pod in pods)
    if total > limit:
        while total > limit:
            total -= arrivals.pop().demand
        return arrivals
    while total + (pod := draw.choice(pods)).gpu_milli <= limit:
        arrivals.append(pod)
        total += pod.demand
    return arrivals


def _run(
    machines: list[Machine],
    pods: list[Pod],
    shapes: dict[Pod, Shape],
    capacity: int,
    seed: int,
    best_fit: bool,
) -> dict[int, float]:
    draw, scheduler = random.Random(seed), Scheduler()
    if best_fit:
        baselines.use_best_fit(scheduler)
    for number, machine in enumerate(draw.sample(machines, len(machines))):
        memory = int(machine.memory_mib * _MIB)
        total = resources.offer_of(machine.cpu_milli / 1000, machine.gpu, memory, None)
        scheduler.add_node(Account.empty(f"{number:08}", total, {"model": machine.model.lower()}))
    arrived = allocated = 0
    records: dict[int, list[float]] = {}
    for second, pod in enumerate(_arrivals(pods, capacity * DEMAND_PERCENT / 100, draw)):
        scheduler.set_demand("pods", [Want(second, shapes[pod], 1, 0.0, None)], second)
        allocated += pod.demand * len(scheduler.place(second))
        arrived += pod.demand
        records.setdefault(round(100 * arrived / capacity), []).append(100 * allocated / capacity)
    return {x: statistics.mean(found) for x, found in records.items() if x <= DEMAND_PERCENT}
