"""Where configs come from: a list, or an Optuna study by ask and tell."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ebbtide.tune.fingerprint import fingerprints
from ebbtide.tune.results import Result


class Search:
    """A fixed list of configs."""

    def __init__(self, configs: Iterable[Any]) -> None:
        if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
            raise TypeError(f"configs must be a list with one for each trial, not {configs!r}")
        self._configs = list(configs)

    @cached_property
    def _fingerprints(self) -> list[str]:
        return fingerprints(self._configs)

    def plan(self, saved: Mapping[int, Result]) -> list[Result]:
        for number, result in sorted(saved.items()):
            if number >= len(self._configs) or result.config != self._fingerprints[number]:
                raise ValueError(
                    f"the folder is of another run: its trial {number} has {result.config}. "
                    f"Use another folder, or delete trial-{number}.pickle"
                )
        return [
            replace(saved.get(n) or Result(n), config=config)
            for n, config in enumerate(self._configs)
        ]

    def to_save(self, result: Result) -> Result:
        """The next run brings the config again, and any code in it may have been fixed by then."""
        return replace(result, config=self._fingerprints[result.number])

    def begin(self, result: Result) -> None:
        """It is about to start, or to go on from a checkpoint."""

    def should_prune(self, result: Result) -> bool:
        return False

    def end(self, result: Result) -> None:
        """It is done."""

    def close(self) -> None:
        """The run has ended, or is being interrupted."""


class Study(Search):
    """`count` trials of an Optuna study. `suggest(optuna_trial)` returns the config of one.

    Each is asked for only when there is room to run it, so the sampler knows all that it can.
    """

    def __init__(self, study: Any, suggest: Callable[[Any], Any], count: int) -> None:
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"count must be a whole number of trials, not {count!r}")
        self._study = study
        self._suggest = suggest
        self._count = count
        self._asked: dict[Result, Any] = {}
        self._asked_early: deque[Any] = deque()

    def plan(self, saved: Mapping[int, Result]) -> list[Result]:
        # A study that is kept in memory has forgotten the trials that the folder has.
        known = {_point(t) for t in self._study.get_trials(False) if t.state.is_finished()}
        for _, result in sorted(saved.items()):
            if result.done and _point(result.suggestion) not in known:
                self._study.add_trial(result.suggestion)
        return [
            saved.get(n) or Result(n) for n in range(max([self._count, *(n + 1 for n in saved)]))
        ]

    def to_save(self, result: Result) -> Result:
        return result

    def begin(self, result: Result) -> None:
        if result not in self._asked:
            trial = self._asked[result] = self._ask(result.suggestion)
            result.config, result.suggestion = self._suggest(trial), trial.params

    def _ask(self, params: dict[str, Any] | None) -> Any:
        from optuna.trial import TrialState

        if params is None:
            return self._asked_early.popleft() if self._asked_early else self._study.ask()
        # Whatever is in the study's queue comes out first, and must not get this checkpoint.
        queued = self._study.get_trials(False, [TrialState.WAITING])
        self._asked_early.extend([self._study.ask() for _ in queued])
        self._study.enqueue_trial(params)
        return self._study.ask()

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
            told = self._study.tell(trial, state=TrialState.PRUNED)
        elif result.error is not None:
            told = self._study.tell(trial, state=TrialState.FAIL)
        else:
            told = self._study.tell(trial, math.nan if result.value is None else result.value)
        result.suggestion = told

    def close(self) -> None:
        from optuna.trial import TrialState

        unfinished = [*self._asked.values(), *self._asked_early]
        self._asked, self._asked_early = {}, deque()
        for trial in unfinished:
            self._study.tell(trial, state=TrialState.FAIL)


def _point(trial: Any) -> str:
    return repr((trial.state, sorted(trial.params.items())))
