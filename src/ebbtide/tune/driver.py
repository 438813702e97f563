"""Running trials in a pool's groups: starting, hearing, resizing, moving and ending them."""

import concurrent.futures
import contextlib
import itertools
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ebbtide import Actor, ActorLost, Client, Future, Group, Node, NotFound, Refused, Unschedulable
from ebbtide.tune import allocation
from ebbtide.tune.allocation import Allocate, Running
from ebbtide.tune.pool import Bundles, GroupPool, Key, key_of, take_turns
from ebbtide.tune.results import Folder, Result
from ebbtide.tune.runner import News, Resources, Runner, Trial
from ebbtide.tune.search import Search, Study
from ebbtide.tune.table import Progress

log = logging.getLogger(__name__)

MAX_LOSSES = 3  # Of one trial's process or node, with no new checkpoint in between.
TICK_S = 0.25  # How often the table and the nodes are looked at anew.
RESIZE_PATIENCE_S = 0.01  # One that takes longer is seen at a later report.


def run(
    client: Client,
    train: Callable[[Trial], Any],
    configs: Iterable[Any] | Study,
    resources: Bundles | Callable[[Any], Bundles] = ({"cpu": 1},),
    grow: bool | Allocate = False,
    *,
    folder: str | os.PathLike[str] | None = None,
    resume_raised: bool = False,
    max_running: int | None = None,
    progress: bool | None = None,
) -> list[Result]:
    """Run `train(trial)` for each config, in the first bundle of a group of its own.

    `grow=True` gives free CPUs to running trials; a function decides for itself. With `folder`,
    a later call goes on with the trials that were interrupted, and starts those that raised
    afresh unless `resume_raised`. The table shows by default in a terminal or a notebook.
    """
    search = configs if isinstance(configs, Search) else Search(configs)
    if callable(resources) and isinstance(search, Study):
        raise TypeError("a study's configs are not known in advance, so resources must be a list")
    if not callable(train):
        raise TypeError(f"train must be a function of a trial, not {train!r}")
    if not (isinstance(grow, bool) or callable(grow)):
        raise TypeError(f"grow must be True, False or an allocation function, not {grow!r}")
    if max_running is not None and not (isinstance(max_running, int) and max_running >= 1):
        raise ValueError(f"max_running must be a whole number from 1, not {max_running!r}")
    allocate = allocation.share_cpus if grow is True else grow or None
    with contextlib.ExitStack() as stack:
        store = None if folder is None else stack.enter_context(contextlib.closing(Folder(folder)))
        results = search.plan(store.load(resume_raised) if store else {})
        table = stack.enter_context(contextlib.closing(Progress(progress)))
        pool = stack.enter_context(GroupPool(client))
        driver = _Driver(client, train, pool, search, store, allocate, max_running or len(results))
        for result in results:
            if not result.done:
                driver.add(result, resources(result.config) if callable(resources) else resources)
        with contextlib.closing(search):
            driver.drive(results, table)
    if not table.shown and results and all(result.error for result in results):
        log.warning("every trial failed; the first with %r", results[0].error)
    return results


@dataclass(eq=False)
class _Active:
    result: Result
    group: Group
    runner: Actor
    least: dict[str, float]  # What the runner holds.
    resources: Resources  # What the trial has been told that it has.
    target: Bundles | None = None  # A size to move for, at a checkpoint,
    next_group: Group | None = None  # and the place for that, once there is one.
    leaving: bool = False  # It has been told to stop, to go on elsewhere,
    makes_room: bool = False  # and its own place is to be part of its `target`.

    @property
    def view(self) -> Running:
        result, group = self.result, self.group
        can_move = result.checkpoint is not None
        return Running(
            result.number, result.config, result.reports, group.bundles, group.nodes, can_move
        )


class _Driver:
    def __init__(
        self,
        client: Client,
        train: Callable[[Trial], Any],
        pool: GroupPool,
        search: Search,
        store: Folder | None,
        allocate: Allocate | None,
        max_running: int,
    ) -> None:
        self._client = client
        self._train = train
        self._pool = pool
        self._search = search
        self._store = store
        self._allocate = allocate
        self._max_running = max_running
        self._waiting: dict[Key, deque[tuple[Result, Bundles]]] = {}
        self._active: dict[Future[News], _Active] = {}
        self._runners: dict[Group, Actor] = {}
        self._first_size: dict[Result, Bundles] = {}
        self._saved_reports: dict[Result, int] = {}  # How many there were at the last checkpoint.
        self._losses: Counter[Result] = Counter()
        self._nodes: list[Node] | None = None

    def add(self, result: Result, bundles: Bundles) -> None:
        self._first_size[result], self._saved_reports[result] = bundles, len(result.reports)
        self._line(bundles).append((result, bundles))

    def _put_back(self, result: Result, bundles: Bundles | None = None) -> None:
        """At its first size by default, since room for what it grew to may never come again."""
        bundles = bundles or self._first_size[result]
        self._line(bundles).appendleft((result, bundles))

    def _line(self, bundles: Bundles) -> deque[tuple[Result, Bundles]]:
        return self._waiting.setdefault(key_of(bundles), deque())

    def drive(self, results: list[Result], table: Progress) -> None:
        tick_at = 0.0
        while self._waiting or self._active:
            self._pool.reconcile(self._wanted())
            changes = self._pool.changes()
            if self._start_trials():
                continue
            if time.monotonic() >= tick_at:
                tick_at = time.monotonic() + TICK_S
                self._reallocate()
                self._show(results, table)
            news, _ = concurrent.futures.wait([*self._active, *changes], TICK_S, "FIRST_COMPLETED")
            for future in [future for future in self._active if future in news]:
                self._hear(self._active.pop(future), future)
        self._show(results, table)

    def _wanted(self) -> list[Bundles]:
        room = self._max_running - len(self._active)
        most = self._pool.max_staged + len(self._active)
        turns = take_turns(itertools.islice(line, most) for line in self._waiting.values())
        moving = [a.target for a in self._active.values() if a.target and not a.next_group]
        return [*moving, *(bundles for _, bundles in itertools.islice(turns, room))]

    def _show(self, results: list[Result], table: Progress) -> None:
        if table.shown:
            staged = [group for group, state in self._pool.groups().items() if state == "staged"]
            running = {active.result.number: active.view for active in self._active.values()}
            table.show(results, running, self._client.why(staged[0]) if staged else "")

    # Starting

    def _start_trials(self) -> bool:
        """True if any trial started, or was found unable to."""
        for active in self._active.values():
            if active.target and not active.next_group:
                try:
                    active.next_group = self._pool.acquire(active.target)
                except Unschedulable:
                    active.target = None
        started = False
        for key, line in list(self._waiting.items()):
            while line and len(self._active) < self._max_running:
                try:
                    if (group := self._pool.acquire(line[0][1])) is None:
                        break
                except Unschedulable as error:
                    result = line.popleft()[0]
                    if key == key_of(self._first_size[result]):
                        self._conclude(result, error)
                    else:
                        self._put_back(result)
                else:
                    self._begin(line.popleft()[0], group)
                started = True
            if not line:
                del self._waiting[key]
        return started

    def _begin(self, result: Result, group: Group) -> None:
        resources = group.bundles
        if group not in self._runners:
            self._runners = {g: self._runners[g] for g in self._pool.groups() if g in self._runners}
            least = dict(resources[0])
            needs: Any = {name: least.pop(name, 0) for name in ("cpu", "gpu", "memory")}
            self._runners[group] = self._client.options(
                group=group, bundle=0, resources=least, confine=True, leaves_on_drain=True, **needs
            ).actor(Runner)
        self._search.begin(result)
        active = _Active(result, group, self._runners[group], resources[0], resources)
        details = result.number, result.config, resources, result.checkpoint
        self._active[active.runner.begin(self._train, *details)] = active
        self._nodes = None

    # Hearing

    def _hear(self, active: _Active, future: Future[News]) -> None:
        result, error = active.result, future.exception()
        if error is not None:
            return self._failed(active, error)
        news = future.result()
        if news.done:
            if news.value is not None and not active.leaving:
                result.value = news.value
            return self._leave(active, not news.draining, goes_on=active.leaving)
        result.value = news.value
        result.reports.append(news.value)
        if news.checkpoint is not None:
            result.checkpoint, self._saved_reports[result] = news.checkpoint, len(result.reports)
            del self._losses[result]
            self._save(result)
        try:
            result.pruned = self._search.should_prune(result)
        except (TypeError, ValueError) as unusable:
            return self._leave(active, False, unusable)
        if not result.pruned:
            self._adjust([active], self._active.values())
            if news.checkpoint is not None:
                active.makes_room = not news.draining and self._must_make_room(active)
                active.leaving = news.draining or active.makes_room or bool(active.next_group)
        stops = result.pruned or active.leaving
        self._active[active.runner.resume(None if stops else self._granted(active))] = active
        return None

    def _failed(self, active: _Active, error: BaseException) -> None:
        result = active.result
        # The same error may come from an actor of the trial's own.
        lost = isinstance(error, ActorLost) and active.runner.ping().exception() is not None
        self._losses[result] += lost
        resumes = lost and result.checkpoint is not None and self._losses[result] <= MAX_LOSSES
        if result.pruned:
            return self._leave(active, False)
        return self._leave(active, False, error, goes_on=resumes or active.leaving)

    def _leave(
        self,
        active: _Active,
        reuse: bool,
        error: BaseException | None = None,
        goes_on: bool = False,
    ) -> None:
        result, next_group = active.result, active.next_group
        if not goes_on:
            self._conclude(result, error)
        else:
            del result.reports[self._saved_reports[result] :]
            result.value = result.reports[-1]
            if next_group is None:
                self._put_back(result, active.target if active.makes_room else None)
            else:
                self._begin(result, next_group)
        self._pool.reconcile(self._wanted())
        if next_group is not None and not goes_on:
            idle_runner = self._runners.get(next_group)  # The next trial there will count on it.
            self._pool.release(next_group, keep=[idle_runner] if idle_runner else [])
        as_begun = active.group.bundles[0] == active.least
        self._pool.release(active.group, reuse and as_begun, keep=[active.runner])
        self._reallocate()

    def _conclude(self, result: Result, error: BaseException | None) -> None:
        result.done, result.error = True, error
        self._search.end(result)
        if error is None:  # One that failed stays as at its last checkpoint, for a later run.
            self._save(result)
        elif self._store is not None and not isinstance(error, ActorLost | Unschedulable):
            self._store.note_raised(result)

    def _save(self, result: Result) -> None:
        if self._store is not None:
            self._store.save(self._search.to_save(result))

    # Resources that change

    def _reallocate(self) -> None:
        self._nodes = None
        self._adjust(list(self._active.values()), ())

    def _known_nodes(self) -> list[Node]:
        self._nodes = self._nodes or self._client.nodes()
        return self._nodes

    def _adjust(self, trials: list[_Active], others: Iterable[_Active]) -> None:
        """Ask the allocation function about each of `trials`."""
        sharing = self._allocate is allocation.share_cpus
        if self._allocate is None or (sharing and self._waiting):
            return
        waiting = sum(map(len, self._waiting.values()))
        views = {active: active.view for active in (*trials, *others)}
        for active in trials:
            if active.leaving or (sharing and active.target) or not _in_place(active.group):
                continue
            views[active] = view = active.view
            target = self._allocate(view, list(views.values()), waiting, self._known_nodes())
            if target is not None and not active.next_group:
                self._aim_for(active, target)
                views[active] = active.view

    def _aim_for(self, active: _Active, target: Bundles) -> None:
        view, active.target = active.view, None
        if key_of(target) == key_of(view.resources):
            return
        if not all(isinstance(amount, Real) for bundle in target for amount in bundle.values()):
            raise TypeError(f"an allocation has numbers, with memory in bytes, not {target!r}")
        if allocation.fits_in_place(view, target, self._known_nodes(), active.least):
            with contextlib.suppress(Refused, Unschedulable):  # Its own actors may need more.
                self._pool.resize(active.group, target)
                self._nodes = None
                active.group.wait(RESIZE_PATIENCE_S)
        elif view.can_move:
            active.target = target

    def _must_make_room(self, active: _Active) -> bool:
        """It keeps its place until it has another, unless that place is part of the other."""
        if active.target is None or active.next_group is not None:
            return False
        return allocation.needs_own_room(active.view, active.target, self._known_nodes())

    def _granted(self, active: _Active) -> Resources:
        if _in_place(active.group):
            active.resources = active.group.bundles
        return active.resources


def _in_place(group: Group) -> bool:
    with contextlib.suppress(Unschedulable, NotFound):
        return group.wait(0)
    return False
