"""Runs the head's state machine, commits what it asks, and relays for clients that need it."""

import asyncio
import contextlib
import logging
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from ebbtide.head.liveness import Probe
from ebbtide.head.machine import HeadMachine
from ebbtide.head.recorder import Recorder
from ebbtide.head.records import Commit
from ebbtide.model.credentials import Principal
from ebbtide.model.errors import EbbtideError, StoreError
from ebbtide.model.machine import Exit, Send
from ebbtide.model.messages import Answer
from ebbtide.model.status import Event
from ebbtide.wire import addresses, handshake, sockets
from ebbtide.wire.frames import MAX_FRAME_BYTES
from ebbtide.wire.link import Link
from ebbtide.wire.shell import Shell

if TYPE_CHECKING:
    from ebbtide.head.store import Store

log = logging.getLogger(__name__)

CONFIRM_LEAD_EVERY_S = 0.5
PROBE_TIMEOUT_S = 1.0
# A peer that has left this much unread is disconnected. It is told all anew when it comes back.
MAX_UNREAD_BYTES = 4 * MAX_FRAME_BYTES
# A node that comes back says all that it holds, so only this many are let in to speak at once.
MAX_ARRIVING = 128
ARRIVAL_S = 0.25  # How long each may keep the next waiting.


class HeadShell(Shell[HeadMachine]):
    def __init__(self, machine: HeadMachine, store: "Store | None", record: Path | None) -> None:
        super().__init__(machine)
        self._recorder = record and Recorder(record, machine.scheduler, self.now())
        self._store = store
        self._due = False
        self._logged: Event | None = None
        self._probing: set[str] = set()
        self._turnstile = asyncio.Semaphore(MAX_ARRIVING)
        self.effects[Probe] = self._start_probe
        self.effects[Commit] = self._commit
        if store is not None:
            self.spawn(self._confirm_lead(store))

    def step(self) -> None:
        """One pass, and one commit, serves everything that arrived in the same turn of the loop."""
        if not self._due:
            self._due = True
            self.loop.call_soon(self._pass)

    def _pass(self) -> None:
        self._due = False
        try:
            super().step()
        except StoreError as error:  # Nothing of this pass was sent, and nothing more will be.
            self.exit(Exit(str(error), planned=False))
        if self._recorder:
            self._recorder.write(self.now())
        fresh = []
        for event in reversed(self.machine.fleet.events):
            if event is self._logged:
                break
            fresh.append(event)
        for self._logged in reversed(fresh):
            log.info("%s is %s: %s", self._logged.node, self._logged.action, self._logged.reason)

    async def close(self) -> None:
        if self._recorder:
            self._recorder.write(self.now(), last=True)
        await super().close()

    def _commit(self, commit: Commit) -> None:
        assert self._store is not None
        self._store.commit(commit.changes)

    async def _confirm_lead(self, store: "Store") -> None:
        try:
            while True:
                await asyncio.sleep(CONFIRM_LEAD_EVERY_S)
                store.confirm()
        except StoreError as error:
            self.exit(Exit(str(error), planned=False))

    def _send(self, command: Send) -> None:
        if link := self.links.get(command.peer):
            link.send(command.message)
            if link.unsent_bytes > MAX_UNREAD_BYTES:
                link.abort()
                self.closed(command.peer)
            elif isinstance(command.message, Answer):  # It is asking faster than it reads.
                link.throttle(link)

    def _start_probe(self, probe: Probe) -> None:
        if probe.node not in self._probing:
            self._probing.add(probe.node)
            self.spawn(self._probe(probe))

    async def _probe(self, probe: Probe) -> None:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                (await sockets.connect(addresses.reachable(probe.address, via="localhost"))).close()
        except ConnectionRefusedError:
            self.machine.probed(probe.node, False, self.now())
        except OSError:
            pass  # Silence proves nothing.
        else:
            self.machine.probed(probe.node, True, self.now())
        self._probing.discard(probe.node)
        self.step()

    def refused(self, principal: Principal, reason: str) -> None:
        super().refused(principal, reason)
        self.machine.refused(principal.scope or "", reason, self.now())
        self.step()

    async def _let_in(self, sock: socket.socket, principal: Principal) -> None:
        with contextlib.ExitStack() as unused:
            unused.enter_context(sock)
            async with self._turnstile:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ARRIVAL_S):
                        await sockets.ready(sock)
                unused.pop_all()
                self.admit(sock, principal).read()
                await asyncio.sleep(0)

    async def welcome(self, sock: socket.socket, principal: Principal, errand: str) -> None:
        if not errand:
            return await self._let_in(sock, principal)
        node, _, root = errand.partition(" ")
        route = self.machine.relay_to(node, root, principal)
        with contextlib.ExitStack() as unused, contextlib.suppress(EbbtideError, OSError):
            unused.enter_context(sock)
            if route is not None:
                address = addresses.reachable(route.address, via="localhost")
                far = unused.enter_context(await handshake.dial(address, route.token))
                await sockets.write(sock, handshake.RELAYED)
                unused.pop_all()
                Link.splice(sock, far, self.scratch)
        return None
