"""Placement groups for work that comes and goes.

Only `reconcile` makes or removes a group that is not in use, and it looks at every shape that is
wanted or held. So there is no path by which one could be forgotten.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from ebbtide import Actor, Client, EbbtideError, Future, Group, NotFound, Unschedulable

Bundles = Sequence[Mapping[str, Any]]
Key = tuple[tuple[tuple[str, Any], ...], ...]
State = Literal["staged", "ready", "in use", "cached"]


def key_of(bundles: Bundles) -> Key:
    if not isinstance(bundles, Sequence) or not all(isinstance(b, Mapping) for b in bundles):
        raise TypeError(f'expected a list of bundles such as [{{"cpu": 1}}], not {bundles!r}')
    return tuple(tuple(sorted(bundle.items())) for bundle in bundles)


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
        lacking, staged = Counter(self._wanted), 0
        states = {group: self._look_at(group) for group in list(self._idle)}
        # Those that can be used at once are kept first, so it is a request that is withdrawn.
        for group in sorted(self._idle, key=lambda group: states[group] == "staged"):
            key = self._idle[group][0]
            if lacking[key] > 0 and key not in self._refusals:
                lacking[key] -= 1
                staged += states[group] == "staged"
            else:
                del self._idle[group]
                group.remove()
        # Shapes take turns, so that many requests of one that must wait hold up no other.
        queues = [
            [k] * min(n, self.max_staged) for k, n in lacking.items() if k not in self._refusals
        ]
        turns = filter(None, itertools.chain(*itertools.zip_longest(*queues)))
        for key in itertools.islice(turns, max(0, self.max_staged - staged)):
            self._idle[self._client.group([dict(b) for b in key], self._strategy)] = key, False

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
