"""Runs a state machine on an event loop: connections, the clock and the common commands."""

import asyncio
import itertools
import logging
import mmap
import socket
import ssl
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

from ebbtide.model.credentials import Principal
from ebbtide.model.machine import NEVER, Close, Command, Exit, Machine, Peer, Send
from ebbtide.wire import handshake, sockets
from ebbtide.wire.link import READ_BYTES, Link

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Machine)

# Connections that have not proved a token. Past this, the oldest makes way for the newest.
MAX_UNPROVEN = 4096
_ACCEPT_RETRY_S = 0.1
_ACCEPTS_PER_TURN = 32  # Nodes that join in one turn share a commit.
_TIMER_RESOLUTION_S = 0.001


class Shell(Generic[M]):
    now = staticmethod(time.monotonic)

    def __init__(self, machine: M) -> None:
        self.machine = machine
        self.loop = asyncio.get_running_loop()
        self.links: dict[Peer, Link] = {}
        self.exited: asyncio.Future[Exit] = self.loop.create_future()
        self.scratch = memoryview(mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE))
        # How to carry out each kind of command. A table, since `match` is slow for the call path.
        self.effects: dict[type[Command], Callable[[Any], object]] = {
            Send: self._send,
            Close: self.hang_up,
            Exit: self.exit,
        }
        self.after_step: Callable[[], None] | None = None
        self._peer_numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = NEVER

    def attach(self, sock: socket.socket, peer: Peer) -> Link:
        self.links[peer] = Link(
            sock, self.scratch, partial(self.received, peer), partial(self.closed, peer)
        )
        return self.links[peer]

    def received(self, peer: Peer, messages: list[Any]) -> None:
        self.machine.receive(peer, messages, self.now())
        self.step()

    def closed(self, peer: Peer) -> None:
        self.links.pop(peer, None)
        self.machine.disconnected(peer, self.now())
        self.step()

    def step(self) -> None:
        """Let the machine decide, and carry out what it says."""
        if self.exited.done():
            return
        now = self.now()
        for command in self.machine.advance(now):
            self.effects[type(command)](command)
        wake_at = self.machine.wake_at
        if wake_at <= now:
            self.loop.call_soon(self.step)
        elif wake_at < self._timer_at:  # Waking early is harmless, so a timer is never put off.
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self.loop.call_later(wake_at - now + _TIMER_RESOLUTION_S, self._wake)
        if self.after_step is not None:
            self.after_step()

    def _wake(self) -> None:
        self._timer, self._timer_at = None, NEVER
        self.step()

    def _send(self, command: Send) -> None:
        if link := self.links.get(command.peer):
            link.send(command.message)

    def hang_up(self, command: Close) -> None:
        if link := self.links.pop(command.peer, None):
            link.close()

    def exit(self, ending: Exit) -> None:
        if not self.exited.done():
            self.exited.set_result(ending)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.result()  # Raises into the loop's exception handler.

    def stop_on_errors(self) -> None:
        """A broken invariant ends the process's loop, rather than leave its peers hanging."""

        def stop(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            loop.default_exception_handler(context)
            if "exception" in context:
                self.exit(Exit(f"an internal error: {context['exception']!r}", planned=False))

        self.loop.set_exception_handler(stop)

    async def serve(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        listener.setblocking(False)
        unproven: dict[asyncio.Task[None], None] = {}
        with listener:
            for accepted in itertools.count():
                try:
                    sock, _ = await sockets.attempt(listener, listener.accept)
                except OSError as error:  # Out of file descriptors, most likely.
                    log.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                    continue
                if len(unproven) >= MAX_UNPROVEN:
                    next(iter(unproven)).cancel()
                    await asyncio.sleep(0)
                task = self.spawn(self._admit(sock, context))
                unproven[task] = None
                task.add_done_callback(unproven.pop)
                if not accepted % _ACCEPTS_PER_TURN:  # So that a flood holds up nothing else.
                    await asyncio.sleep(0)

    async def _admit(self, sock: socket.socket, context: ssl.SSLContext | None) -> None:
        if visitor := await handshake.accept(
            sock, context, self.machine.authenticate, self.refused
        ):
            await self.welcome(*visitor)

    async def welcome(self, sock: socket.socket, principal: Principal, errand: str) -> None:
        self.admit(sock, principal)

    def admit(self, sock: socket.socket, principal: Principal) -> Link:
        link = self.attach(sock, peer := next(self._peer_numbers))
        self.machine.admitted(peer, principal)
        self.step()
        return link

    def refused(self, principal: Principal, reason: str) -> None:
        log.warning("refused a connection: %s", reason)

    async def close(self) -> None:
        self.exit(Exit("it was closed", planned=True))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        while self.links:
            self.links.popitem()[1].abort()
