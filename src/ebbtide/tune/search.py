"""Where configs come from: a list, or an Optuna study by ask and tell."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ebbtide.tune.results import Result


class Search:
    """A fixed list of configs."""

    def __init__(self, configs: Iterable[Any]) -> None:
        if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
            raise TypeError(f"configs must be a list with one for each trial, not {configs!r}")
        self._configs = list(configs)

    def plan(self, saved: Mapping[int, Result]) -> list[Result]:
        for number, result in sorted(saved.items()):
            if number >= len(self._configs) or not _same(result.config, self._configs[number]):
                raise ValueError(
                    f"the folder is of another run: its trial {number} has {result.config!r}"
                )
        return [saved.get(n) or Result(n, config) for n, config in enumerate(self._configs)]

    def begin(self, result: Result) -> None:
        """It is about to start, or to go on from a checkpoint."""

    def should_prune(self, result: Result) -> bool:
        return False

    def end(self, result: Result) -> None:
        """It is done, or the run is being interrupted."""


class Study(Search):
    """`count` trials of an Optuna study. `suggest(optuna_trial)` returns the config of one.

    Each is asked for only when there is room to run it, so the sampler knows all that it can.
    """

    def __init__(self, study: Any, suggest: Callable[[Any], Any], count: int) -> None:
        self._study = study
        self._suggest = suggest
        self._count = count
        self._asked: dict[Result, Any] = {}

    def plan(self, saved: Mapping[int, Result]) -> list[Result]:
        return [
            saved.get(n) or Result(n) for n in range(max([self._count, *(n + 1 for n in saved)]))
        ]

    def begin(self, result: Result) -> None:
        if result not in self._asked:
            if result.suggestion is not None:
                self._study.enqueue_trial(result.suggestion)
            trial = self._asked[result] = self._study.ask()
            result.config, result.suggestion = self._suggest(trial), trial.params

    def should_prune(self, result: Result) -> bool:
        if len(self._study.directions) > 1:  # Optuna cannot prune those.
            return False
        trial = self._asked[result]
        trial.report(result.reports[-1], len(result.reports) - 1)
        return bool(trial.should_prune())

    def end(self, result: Result) -> None:
        from optuna.trial import TrialState

        if (trial := self._asked.pop(result, None)) is None:
            return
        if result.pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        elif result.error is not None or not result.done:
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self._study.tell(trial, math.nan if result.value is None else result.value)


def _same(saved: Any, given: Any) -> bool:
    """Arrays and plain objects have no useful equality, so their text must do."""
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        return saved.keys() == given.keys() and all(_same(saved[k], given[k]) for k in saved)
    if isinstance(saved, set | frozenset):
        return bool(saved == given)
    return re.sub(" at 0x[0-9a-f]+", "", repr(saved)) == re.sub(" at 0x[0-9a-f]+", "", repr(given))
