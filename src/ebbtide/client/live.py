"""The sessions of this process: finding one, ending them at exit, and disowning them in a fork."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebbtide.client.session import Session

sessions: set["Session"] = set()
inherited: list["Session"] = []  # Kept alive: collecting a loop would disturb the parent's.
this_thread = threading.local()


def of_this_thread() -> "Session | None":
    """The client whose result is being unpickled here, if any."""
    return getattr(this_thread, "session", None)


def connected_to(address: str) -> "Session | None":
    return next((session for session in list(sessions) if session.address == address), None)


def finish_all() -> None:
    """A script that ends waits for its calls, as with the standard pool, except after Ctrl-C."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    try:
        for session in list(sessions):
            session.shutdown(wait=True, abort=interrupted)
    finally:
        for session in list(sessions):
            session.shutdown(wait=True, abort=True)


def _after_fork() -> None:
    while sessions:
        inherited.append(session := sessions.pop())
        session.disown()


atexit.register(finish_all)
os.register_at_fork(after_in_child=_after_fork)
