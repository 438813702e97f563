"""Finding the client that a task, or a handle that has been unpickled, should use."""

import os
import threading

from ebbtide.client import live
from ebbtide.client.nested import NestedSession, Scope
from ebbtide.client.session import Session
from ebbtide.model.credentials import Principal, Token
from ebbtide.model.errors import AuthError, EbbtideError
from ebbtide.model.virtual import title
from ebbtide.node import context

_lock = threading.Lock()
_own: list[NestedSession] = []


def session() -> NestedSession:
    """The one client of this worker, started on first use."""
    assert context.habitat is not None
    with _lock:
        if not _own:
            _own.append(NestedSession(context.habitat))
    return _own[0]


def scope(cluster: str | None) -> Scope:
    assert context.habitat is not None
    principal = Principal.of_derived(Token.parse(context.habitat.seat.token).id, "task")
    if principal and cluster not in (None, principal.cluster or "default"):
        raise AuthError(f"nested work stays in {title(principal.cluster)}")
    return Scope(session())


def session_for(address: str) -> Session:
    if context.habitat is not None:
        return session()
    if found := live.connected_to(address):
        return found
    raise EbbtideError(f"this handle needs a client of the cluster at {address}; make one first")


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _own.clear()


os.register_at_fork(after_in_child=_after_fork)
