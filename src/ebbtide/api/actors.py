"""Making actors, and calling them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ebbtide.api.handle import Handle, new_id
from ebbtide.model import messages as m
from ebbtide.model import options
from ebbtide.model.errors import PayloadTooLarge
from ebbtide.model.options import Terms
from ebbtide.model.resources import format_size
from ebbtide.model.shape import Shape

if TYPE_CHECKING:
    from ebbtide.client.future import Future
    from ebbtide.client.session import Session


class Actor(Handle):
    """A handle on an actor. Calling one of the actor's methods on it returns a future.

    It has no public names of its own, so that it hides none of the actor's.
    """

    def __init__(
        self, id: str, title: str, methods: list[str], address: str, session: Session | None
    ) -> None:
        super().__init__(id, address, session)
        self._title = title
        self._methods = methods
        self._class: type | None = None
        self._terms = Terms(Shape(()), retries=0, actor=id)

    def __getattr__(self, name: str) -> Callable[..., Future[Any]]:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"the actor {vars(self).get('_title')} has no method {name!r}")
        from ebbtide.client.values import MethodName

        method, terms, submit = MethodName(name), self._terms, self._session.submit

        def call(*args: Any, **kwargs: Any) -> Future[Any]:
            return submit(terms, method, args, kwargs)

        vars(call)["keeps"] = self._keeps
        vars(self)[name] = call
        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Future[Any]:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return self._methods

    def __repr__(self) -> str:
        return f"<ebbtide.Actor {self._title} {self._id}>"

    def _details(self) -> tuple[Any, ...]:
        return self._id, self._title, self._methods


def create(session: Session, given: Mapping[str, Any], cls: type, args: Any, kwargs: Any) -> Actor:
    info, shape, traits, *rest = order(session, given, cls, args, kwargs, new_id("actor"))
    actor = Actor(info.id, info.title, info.methods, session.address, session)
    actor._class = cls  # Its results may refer to a local class, which must not be collected.
    actor._created = session.ask(None, m.CreateActor, info, shape, traits, *rest)
    # Others may look for it at once, its creator may exit, or the head may refuse it.
    if traits.name is not None or traits.detached or shape.group is not None:
        actor._created.result()
    return actor


def order(
    session: Session, given: Mapping[str, Any], cls: type, args: Any, kwargs: Any, name: str
) -> tuple[Any, ...]:
    """The fields of a `CreateActor`."""
    if not isinstance(cls, type):
        raise TypeError(f"an actor is made from a class, not from {cls!r}")
    if problem := options.misplaced(given, "actor"):
        raise TypeError(problem)
    terms, traits = session.localise(options.terms_of(given, "actor")), options.traits_of(given)
    methods = [
        member
        for member in dir(cls)
        if (member == "__call__" or not member.startswith("__"))
        and _is_method(inspect.getattr_static(cls, member))
    ]
    info, recipe = m.ActorInfo(name, cls.__qualname__, methods), _recipe(session, cls, args, kwargs)
    return info, terms.shape, traits, terms.fit_timeout, session.lineage, recipe


def _is_method(member: Any) -> bool:
    wrappers = (classmethod, functools.partialmethod, functools.singledispatchmethod)
    return callable(member) or isinstance(member, wrappers)


def _recipe(session: Session, cls: type, args: Any, kwargs: Any) -> m.Recipe:
    from ebbtide.client.values import Input

    function, payload, notes = session.values.call(cls, args, kwargs)
    blobs = list(function)
    for note in notes or ():
        if type(note) is Input:
            session.values.fill(note.blob, note.future.result())
        blob = note.blob if type(note) is Input else note
        blobs += (blob, *blob.needs)
    size = len(payload) + sum(blob.size for blob in set(blobs))
    if size > m.MAX_ACTOR_BYTES:
        raise PayloadTooLarge(
            f"an actor's class and arguments take {format_size(size)}, and the limit is "
            f"{format_size(m.MAX_ACTOR_BYTES)}; pass large values to a method instead"
        )
    values = {blob.key: bytes(blob) for blob in set(blobs)}
    return m.Recipe(session.id, session.environment(), function[0].key, payload, values)
