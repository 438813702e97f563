"""What the handles of actors and groups share: they can be passed to tasks and used there."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ebbtide.client.future import Future
    from ebbtide.client.session import Session


class Handle:
    def __init__(self, id: str, address: str, session: Session | None) -> None:
        self._id = id
        self._address = address
        self._bound = session
        self._created: Future[Any] | None = None
        self._keeps: object = None  # The client that made it, which must not be collected first.

    @property
    def _session(self) -> Session:
        if self._bound is None:
            from ebbtide.api import nested

            self._bound = nested.session_for(self._address)
        return self._bound

    def _details(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _known_id(self) -> str:
        """Its id, once the head knows it, as any other client that is given it must find."""
        if self._created is not None:
            self._created.result()
        return self._id

    def __reduce__(self) -> tuple[Any, ...]:
        self._known_id()
        return _revive, (type(self), self._address, *self._details())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)


def new_id(kind: str) -> str:
    return f"{kind}-{os.urandom(8).hex()}"


def _revive(kind: Any, address: str, *details: Any) -> Any:
    from ebbtide.client.live import of_this_thread

    return kind(*details, address, of_this_thread())
