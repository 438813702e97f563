"""Placement groups: bundles of resources that are reserved together."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, get_args

from ebbtide.api.handle import Handle, new_id
from ebbtide.model import messages as m
from ebbtide.model import options
from ebbtide.model.errors import NotFound, Unschedulable
from ebbtide.model.resources import Needs, checked_number, to_public
from ebbtide.model.shape import Strategy

if TYPE_CHECKING:
    from ebbtide.client.future import Future
    from ebbtide.client.groups import GroupView
    from ebbtide.client.session import Session

Bundles = Iterable[Mapping[str, float | str]]


class Group(Handle):
    def __init__(self, id: str, sizes: list[Needs], address: str, session: Session | None) -> None:
        super().__init__(id, address, session)
        self.id = id
        self._sizes = sizes
        self._followed: GroupView | None = None

    def _follow(self, known_to_head: bool) -> GroupView:
        from ebbtide.client.groups import GroupView

        news = m.GroupAt(self.id, self._sizes, [None] * len(self._sizes), False)
        self._followed = self._session.follow(GroupView(self._session, news), known_to_head)
        return self._followed

    @property
    def _view(self) -> GroupView:
        if self._followed is not None:
            return self._followed
        view = self._follow(known_to_head=True)
        self._session.ask(str, m.WhyResident, self.id).result()  # Its answer follows the news.
        return view

    @property
    def bundles(self) -> list[dict[str, float]]:
        """What each bundle holds, or will once a resize is done."""
        return [to_public(dict(needs)) for needs in self._view.news.bundles]

    @property
    def nodes(self) -> list[str | None]:
        """The node of each bundle. None for one that is not in place."""
        view = self._view
        return [None if view.ending else node for node in view.news.nodes]

    def wait(self, timeout: float | None = None) -> bool:
        """Whether every bundle is in place within `timeout` seconds.

        Raises `Unschedulable` if the limits of the cluster can never allow the group, or a resize.
        """
        view = self._view
        deadline = (
            None if timeout is None else time.monotonic() + checked_number(timeout, "timeout")
        )
        while True:
            changed = view.changed
            if self._created is not None and self._created.done():
                self._created.result()  # Raises if the head refused it.
            if view.ending is not None:
                raise type(view.ending)(*view.ending.args)
            if refusal := view.refusal:
                view.refusal = None
                raise Unschedulable(refusal)
            if view.news.ready:
                return True
            if deadline is not None and time.monotonic() >= deadline:
                return False
            with contextlib.suppress(TimeoutError):
                changed.result(deadline and deadline - time.monotonic())

    def resize(self, bundles: Bundles) -> None:
        """Grow or shrink in place, all or none. Bundles are matched by position. Then `wait`."""
        self._view.refusal = None
        self._session.ask(None, m.ResizeGroup, self.id, options.bundles_of(bundles, {})).result()

    def clear(self, keep: Iterable[Handle] = ()) -> None:
        """End the actors that are in it, or are waiting to be, but for those to keep."""
        self._session.ask(None, m.ClearGroup, self.id, [actor._id for actor in keep]).result()

    def changed(self) -> Future[Any]:
        """Done at the next news of it: placed, resized, broken or ended. Ask before you look."""
        return self._view.changed

    def remove(self) -> None:
        """Give everything back now. What runs in the group is stopped."""
        if self._followed is not None:
            self._followed.ending = self._followed.ending or NotFound(f"{self.id} has been removed")
        self._session.tell(m.RemoveGroup, self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Waits for this client's tasks in the group, unless an exception ends the block."""
        try:
            if kind is None:
                self._session.quiet(self.id).result()
        finally:
            self.remove()

    def __repr__(self) -> str:
        return f"<ebbtide.Group {self.id}>"

    def _repr_html_(self) -> str:
        from ebbtide.api import notebook

        # Not through `_view`, which waits for the head for as long as that takes.
        view = self._followed
        ending = view and view.ending
        state = str(ending) if ending else notebook.group_state(self._bound, self.id)
        sizes = view.news.bundles if view else self._sizes
        nodes = self.nodes if view else [None] * len(sizes)
        return notebook.group(repr(self), state, [to_public(dict(n)) for n in sizes], nodes)

    def _details(self) -> tuple[Any, ...]:
        return self.id, self._sizes


def _end_if_refused(view: GroupView, created: Any) -> None:
    if (error := created.exception()) is not None:
        view.end(error)


def create(
    session: Session, given: Mapping[str, Any], bundles: Bundles, strategy: Strategy
) -> Group:
    if strategy not in get_args(Strategy):
        raise ValueError(f"strategy must be one of {get_args(Strategy)}, not {strategy!r}")
    if problem := options.misplaced(given, "bundle"):
        raise TypeError(problem)
    shapes, detached = options.bundles_of(bundles, given), bool(given.get("detached"))
    group = Group(new_id("group"), [shape.needs for shape in shapes], session.address, session)
    view = group._follow(known_to_head=False)
    details = shapes, strategy, detached, options.terms_of(given).fit_timeout, session.lineage
    group._created = session.ask(None, m.CreateGroup, group.id, *details)
    group._created.when_done(partial(_end_if_refused, view, group._created))
    if detached:
        group._created.result()  # Its creator may exit at once.
    return group
