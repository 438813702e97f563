"""Runs a manager's state machine against a provider."""

import logging
from collections.abc import Awaitable, Callable

from ebbtide.managers.machine import LaunchNode, ListNodes, ManagerMachine, StopNode
from ebbtide.managers.provider import Launch, Provider
from ebbtide.model.nodes import NodeType
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)


class ManagerShell(Shell[ManagerMachine]):
    def __init__(
        self,
        node_type: NodeType,
        provider: Provider,
        recipe: Callable[[str], Launch],
        durable: bool,
    ) -> None:
        super().__init__(
            ManagerMachine(node_type, provider.list_every_s, provider.listing_lag_s, durable)
        )
        self._provider = provider
        self._recipe = recipe
        provider.watch(self._hinted)
        self.effects |= {
            LaunchNode: self._launch,
            StopNode: self._stop,
            ListNodes: lambda _: self.spawn(self._list()),
        }

    def _launch(self, command: LaunchNode) -> None:
        launch = self._provider.launch(self._recipe(command.node))
        self.spawn(self._call(command.node, launch, self.machine.launched))

    def _stop(self, command: StopNode) -> None:
        stop = self._provider.stop(command.node)
        self.spawn(self._call(command.node, stop, self.machine.stopped))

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
