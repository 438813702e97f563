"""Runs a manager's state machine against a provider."""

import logging
from collections.abc import Awaitable, Callable

from ebbtide.managers.machine import LaunchNode, ListNodes, ManagerMachine, StopNode
from ebbtide.managers.provider import Launch, Provider
from ebbtide.model.machine import Command
from ebbtide.model.nodes import NodeType
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)


class ManagerShell(Shell[ManagerMachine]):
    def __init__(
        self, node_type: NodeType, provider: Provider, recipe: Callable[[str], Launch]
    ) -> None:
        super().__init__(ManagerMachine(node_type, provider.list_every_s, provider.listing_lag_s))
        self._provider = provider
        self._recipe = recipe
        provider.watch(self._hinted)

    def perform(self, command: Command) -> None:
        match command:
            case LaunchNode(node):
                launch = self._provider.launch(self._recipe(node))
                self.spawn(self._call(node, launch, self.machine.launched))
            case StopNode(node):
                self.spawn(self._call(node, self._provider.stop(node), self.machine.stopped))
            case ListNodes():
                self.spawn(self._list())
            case _:
                super().perform(command)

    def _hinted(self) -> None:
        self.machine.hinted(self.now())
        self.step()

    async def _call(
        self, node: str, call: Awaitable[None], report: Callable[[str, str | None, float], None]
    ) -> None:
        error = None
        try:
            await call
        except Exception as failure:
            error = str(failure) or repr(failure)
            log.warning("the provider failed on %s: %s", node, error)
        report(node, error, self.now())
        self.step()

    async def _list(self) -> None:
        found = None
        try:
            found = await self._provider.list()
        except Exception as failure:
            log.warning("the provider could not list its nodes: %s", failure)
        self.machine.listed(found, self.now())
        self.step()
