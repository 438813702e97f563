"""What a workload, its figures and their targets are."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.systems.base import System

# The system that the targets are about.
SUBJECT = "ebbtide"

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Limit:
    """A target on the subject's own figure."""

    comparison: str
    bound: float


class Ratio(Limit):
    """A target on the subject's figure divided by the baseline's."""


@dataclass(frozen=True)
class Metric:
    title: str
    unit: str
    baseline: str | None = None
    must: Limit | None = None
    aim: Limit | None = None


class Workload:
    """`measure(adapter, quick)` yields samples: a number, or a tuple with one for each metric."""

    def __init__(
        self,
        measure: Callable[[type[System], bool], Iterable[float | tuple[float, ...]]],
        systems: tuple[str, ...],
        *metrics: Metric,
        rounds: int = 3,
        limit_s: float = 60,
    ):
        self.name = measure.__name__.rstrip("_").replace("_", "-")
        self.measure = measure
        self.systems = systems
        self.metrics = metrics
        self.rounds = rounds
        self.limit_s = limit_s
