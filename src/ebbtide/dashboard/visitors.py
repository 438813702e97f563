"""A session with the head for each token in use, so that the head decides what each may do."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from ebbtide.client.session import Session
from ebbtide.model.errors import AuthError, ClusterUnavailable

MAX_SESSIONS = 32  # Each is a thread. Past this, the one that has been idle longest is closed.
MAX_OPENING = 8  # Tokens that are not proved yet. They never push out a session.
IDLE_S = 30.0
ANSWER_S = 5.0


class Forbidden(Exception):
    """The token is good, but not for this."""


class Visitors:
    def __init__(self, head: str) -> None:
        self._head = head
        self._sessions: dict[str, tuple[Session, float]] = {}  # In the order of their last use.
        self._opening: dict[str, asyncio.Task[None]] = {}

    @contextlib.asynccontextmanager
    async def session(self, token: str) -> AsyncIterator[Session]:
        """For a few quick questions. `AuthError` means that the token is no good at all."""
        try:
            async with asyncio.timeout(ANSWER_S):
                session = await self._find(token)
                try:
                    yield session
                except AuthError as error:
                    session.check_open()
                    raise Forbidden(str(error)) from None
        except TimeoutError:
            self._close(token)  # Or its questions would pile up, and be put much later.
            raise ClusterUnavailable(f"the head has not answered in {ANSWER_S:g} s") from None

    async def close_idle_forever(self) -> None:
        while True:
            await asyncio.sleep(IDLE_S / 6)
            for token, (_, used_at) in list(self._sessions.items()):
                if time.monotonic() > used_at + IDLE_S:
                    self._close(token)

    async def _find(self, token: str) -> Session:
        if token in self._sessions and self._sessions[token][0].closed:
            self._close(token)
        while token not in self._sessions:
            if token not in self._opening:
                if len(self._opening) >= MAX_OPENING:
                    raise ClusterUnavailable("too many visitors are signing in at once")
                opening = self._opening[token] = asyncio.create_task(self._open(token))
                opening.add_done_callback(asyncio.Task.exception)  # Its visitor may have left.
            await asyncio.shield(self._opening[token])
        session, _ = self._sessions.pop(token)
        self._sessions[token] = session, time.monotonic()
        return session

    async def _open(self, token: str) -> None:
        try:
            session = await asyncio.to_thread(Session, self._head, token, pickles=False)
        finally:
            del self._opening[token]
        if len(self._sessions) >= MAX_SESSIONS:
            self._close(next(iter(self._sessions)))
        self._sessions[token] = session, time.monotonic()

    def _close(self, token: str) -> None:
        if found := self._sessions.pop(token, None):
            found[0].shutdown(wait=False, abort=True)
