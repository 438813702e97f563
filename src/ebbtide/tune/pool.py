"""Placement groups for work that comes and goes.

Only `reconcile` makes or removes a group that is not in use, and it looks at every shape that is
wanted or held. So there is no path by which one could be forgotten.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

from ebbtide import Actor, Client, EbbtideError, Future, Group, NotFound, Unschedulable

Bundles = Sequence[Mapping[str, Any]]
Key = tuple[tuple[tuple[str, Any], ...], ...]
State = Literal["staged", "ready", "in use", "cached"]
T = TypeVar("T")


def key_of(bundles: Bundles) -> Key:
    if not isinstance(bundles, Sequence) or not all(isinstance(b, Mapping) for b in bundles):
        raise TypeError(f'expected a list of bundles such as [{{"cpu": 1}}], not {bundles!r}')
    if not bundles:
        raise ValueError('expected at least one bundle, such as [{"cpu": 1}]')
    return tuple(tuple(sorted(bundle.items())) for bundle in bundles)


def take_turns(lines: Iterable[Iterable[T]]) -> Iterator[T]:
    """One from each line in turn, so that many requests of one shape hold up no other."""
    for turn in itertools.zip_longest(*lines):
        yield from (item for item in turn if item is not None)


class GroupPool:
    """A group is staged (asked for), ready, in use, or cached for reuse. For one thread."""

    def __init__(self, client: Client, max_staged: int = 32, strategy: Any = "pack") -> None:
        if max_staged < 1:
            raise ValueError(f"max_staged must be at least 1, not {max_staged}")
        self.max_staged = max_staged
        self._client = client.options(warn=False)  # Its groups are meant to queue.
        self._strategy = strategy
        self._wanted: Counter[Key] = Counter()
        self._idle: dict[Group, tuple[Key, bool]] = {}  # With whether it has been used.
        self._in_use: dict[Group, Key] = {}
        self._refusals: dict[Key, EbbtideError] = {}
        self._closed = False

    def reconcile(self, wanted: Iterable[Bundles] | None = None) -> None:
        """`wanted` has the bundles of each piece of work that waits. None means as before."""
        if wanted is not None:
            self._wanted = Counter(map(key_of, wanted))
            self._refusals = {k: e for k, e in self._refusals.items() if k in self._wanted}
        if self._closed and self._wanted:
            raise RuntimeError("the pool has closed")
        states = {group: self._look_at(group) for group in list(self._idle)}
        lacking = Counter({k: n for k, n in self._wanted.items() if k not in self._refusals})
        self._keep([group for group in self._idle if states[group] != "staged"], lacking)
        turns = take_turns(itertools.repeat(key, count) for key, count in lacking.items())
        to_stage = Counter(itertools.islice(turns, self.max_staged))
        self._keep([group for group in self._idle if states[group] == "staged"], to_stage)
        for key in to_stage.elements():
            self._idle[self._client.group([dict(b) for b in key], self._strategy)] = key, False

    def _keep(self, groups: list[Group], quota: Counter[Key]) -> None:
        """Count as many of them against the quota as it has room for, and remove the rest."""
        for group in groups:
            if quota[key := self._idle[group][0]] > 0:
                quota[key] -= 1
            else:
                del self._idle[group]
                group.remove()

    def _look_at(self, group: Group) -> State:
        key, used = self._idle[group]
        try:
            if group.wait(0):
                return "cached" if used else "ready"
        except Unschedulable as refusal:
            self._refusals[key] = refusal
        except NotFound:  # Someone else has removed it.
            del self._idle[group]
        return "staged"

    def acquire(self, bundles: Bundles) -> Group | None:
        """A group for one of the wanted pieces of work, if one is in place.

        Raises `Unschedulable` if the cluster could never hold such a group.
        """
        key = key_of(bundles)
        alike = [group for group, (held, _) in self._idle.items() if held == key]
        for group in sorted(alike, key=lambda group: not self._idle[group][1]):
            if self._look_at(group) != "staged":
                self._in_use[group] = self._idle.pop(group)[0]
                self._wanted -= Counter([key])
                return group
        if key in self._refusals:
            raise self._refusals[key].with_traceback(None)
        return None

    def resize(self, group: Group, bundles: Bundles) -> None:
        self._check_in_use(group)
        group.resize(bundles)
        self._in_use[group] = key_of(bundles)

    def release(self, group: Group, reuse: bool = True, keep: Iterable[Actor] = ()) -> None:
        """It is cached only if waiting work can use it, and then its actors end, but for `keep`."""
        self._check_in_use(group)
        key = self._in_use.pop(group)
        if reuse and self._wanted[key] and _is_as_asked(group, key):
            group.clear(keep)
            self._idle[group] = key, True
        else:
            group.remove()
        self.reconcile()

    def _check_in_use(self, group: Group) -> None:
        if group not in self._in_use:
            raise ValueError(f"{group!r} is not in use from this pool")

    def groups(self) -> dict[Group, State]:
        states = {group: self._look_at(group) for group in list(self._idle)}
        return {g: states[g] for g in self._idle} | dict.fromkeys(self._in_use, "in use")

    def changes(self) -> list[Future[Any]]:
        """One of these is done when there is news of a group that is not in use."""
        return [group.changed() for group in self._idle]

    def close(self) -> None:
        """Remove every group, in use or not."""
        self._closed, self._wanted = True, Counter()
        self.reconcile()
        while self._in_use:
            self._in_use.popitem()[0].remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_as_asked(group: Group, key: Key) -> bool:
    """False while it is broken or being resized, and after a resize that the cluster gave up."""
    try:
        return (
            group.wait(0)
            and len(group.bundles) == len(key)
            and all(
                isinstance(amount, str) or held.get(name, 0) == amount
                for held, bundle in zip(group.bundles, key, strict=True)
                for name, amount in bundle
            )
        )
    except (Unschedulable, NotFound):
        return False
