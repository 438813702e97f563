"""Runs the head's state machine."""

import asyncio
import logging
import os

from ebbtide.head.machine import HeadMachine
from ebbtide.head.membership import Probe
from ebbtide.head.settings import HeadSettings
from ebbtide.model.status import Event
from ebbtide.wire import addresses, handshake
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)


class HeadShell(Shell[HeadMachine]):
    def __init__(self, settings: HeadSettings) -> None:
        super().__init__(HeadMachine(os.urandom(2).hex(), settings, self.now()))
        self._due = False
        self._logged: Event | None = None
        self.effects[Probe] = lambda probe: self.spawn(self._probe(probe))

    async def _probe(self, probe: Probe) -> None:
        try:
            async with asyncio.timeout(1):
                (
                    await handshake.connect(addresses.reachable(probe.address, via="localhost"))
                ).close()
        except ConnectionRefusedError:
            self.machine.found_dead(probe.node)
            self.step()
        except OSError:
            pass  # No answer proves nothing.

    def step(self) -> None:
        """One pass serves everything that arrived in the same turn of the loop."""
        if not self._due:
            self._due = True
            self.loop.call_soon(self._pass)

    def _pass(self) -> None:
        self._due = False
        super().step()
        fresh = []
        for event in reversed(self.machine.fleet.events):
            if event is self._logged:
                break
            fresh.append(event)
        for self._logged in reversed(fresh):
            log.info("%s is %s: %s", self._logged.node, self._logged.action, self._logged.reason)

    def refused(self, node: str, reason: str) -> None:
        super().refused(node, reason)
        self.machine.refused(node, reason, self.now())
        self.step()
