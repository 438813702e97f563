"""A node's size in the units of ECS."""

import math
from typing import NamedTuple

from ebbtide.providers.base import Site

UNITS_PER_CPU = 1024
MIB, GIB = 2**20, 2**30
EC2_LEAST_CPU, EC2_MOST_CPU = 0.125, 192
FARGATE_GIB_BY_CPU: dict[float, list[float]] = {
    0.25: [0.5, 1, 2],
    0.5: [*range(1, 5)],
    1: [*range(2, 9)],
    2: [*range(4, 17)],
    4: [*range(8, 31)],
    8: [*range(16, 61, 4)],
    16: [*range(32, 121, 8)],
}


class Size(NamedTuple):
    cpu_units: int
    memory_mib: int | None  # None leaves it to the task definition.
    gpus: int = 0


def on_fargate(site: Site) -> Size:
    """With no memory declared, the least that Fargate sells with that many CPUs."""
    if site.gpu:
        raise ValueError('Fargate has no GPUs: use capacity = "ec2"')
    wanted_gib = (site.memory or 0) / GIB
    cpu = min(FARGATE_GIB_BY_CPU, key=lambda cpu: (abs(cpu - site.cpu), -cpu))
    gib = min(FARGATE_GIB_BY_CPU[cpu], key=lambda gib: (abs(gib - wanted_gib), -gib))
    if cpu != site.cpu or (site.memory and gib != wanted_gib):
        memory = f" and {wanted_gib:g} GiB" if site.memory else ""
        raise ValueError(
            f"Fargate has no size with cpu = {site.cpu:g}{memory}; "
            f'the nearest is cpu = {cpu:g}, memory = "{gib:g}GiB"'
        )
    return Size(int(cpu * UNITS_PER_CPU), int(gib * GIB / MIB))


def on_ec2(site: Site) -> Size:
    if not EC2_LEAST_CPU <= site.cpu <= EC2_MOST_CPU:
        raise ValueError(
            f"ECS takes a cpu from {EC2_LEAST_CPU} to {EC2_MOST_CPU}, not {site.cpu:g}"
        )
    if site.gpu % 1:
        raise ValueError(f"ECS gives whole GPUs, not gpu = {site.gpu:g}")
    memory_mib = math.ceil(site.memory / MIB) if site.memory else None
    return Size(math.ceil(site.cpu * UNITS_PER_CPU), memory_mib, int(site.gpu))
