"""What a workload, its figures and their targets are."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.systems.base import System

# The system that a target is about, unless its metric names another.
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
    subject: str = SUBJECT


class Workload:
    """`measure(adapter, quick)` yields samples: a number, or a tuple with one for each metric.

    One that is `on_request` runs only when named. `reason_to_skip` says what the machine lacks.
    """

    def __init__(
        self,
        measure: Callable[[type[System], bool], Iterable[float | tuple[float, ...]]],
        systems: tuple[str, ...],
        *metrics: Metric,
        name: str | None = None,
        rounds: int = 3,
        limit_s: float = 60,
        on_request: bool = False,
        reason_to_skip: Callable[[], str | None] = lambda: None,
    ):
        self.name = name or measure.__name__.rstrip("_").replace("_", "-")
        self.measure = measure
        self.systems = systems
        self.metrics = metrics
        self.rounds = rounds
        self.limit_s = limit_s
        self.on_request = on_request
        self.reason_to_skip = reason_to_skip
