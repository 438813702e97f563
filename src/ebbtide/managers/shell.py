"""Runs a manager's state machine against a provider."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TypeVar

from ebbtide.managers.machine import Failure, LaunchNode, ListNodes, ManagerMachine, StopNode
from ebbtide.model.provision import Cadence, Sighting
from ebbtide.providers import Launch, LaunchRefused, Provider, Throttled
from ebbtide.wire.shell import Shell
from ebbtide.wire.tokens import TOKEN_VARIABLE

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_REASON_LENGTH = 1000


class ManagerShell(Shell[ManagerMachine]):
    def __init__(
        self,
        machine: ManagerMachine,
        cadence: Cadence,
        provider_for: Callable[[str], Provider],
        command_for: Callable[[str], list[str]],
    ) -> None:
        """The provider is made for a cluster's id, once the head has said what that is."""
        super().__init__(machine)
        self._cadence = cadence
        self._provider_for = provider_for
        self._command_for = command_for
        self.effects |= {
            LaunchNode: lambda command: self.spawn(self._launch(command)),
            StopNode: lambda command: self.spawn(self._stop(command.node)),
            ListNodes: lambda _: self.spawn(self._list()),
        }

    @cached_property
    def _provider(self) -> Provider:
        assert self.machine.tether.welcome is not None
        provider = self._provider_for(self.machine.tether.welcome.cluster)
        self.spawn(self._watch(provider))
        return provider

    async def _launch(self, command: LaunchNode) -> None:
        node, secrets = command.node, {TOKEN_VARIABLE: command.token}
        launch = Launch(node, self._command_for(node), secrets, command.again)
        failure = await self._attempt(f"launch {node}", lambda: self._provider.launch(launch))
        self.machine.launched(node, failure, self.now())
        self.step()

    async def _stop(self, node: str) -> None:
        failure = await self._attempt(f"stop {node}", lambda: self._provider.stop(node))
        self.machine.stopped(node, failure, self.now())
        self.step()

    async def _list(self) -> None:
        self.machine.listed(await self._attempt("list its nodes", self._own_nodes), self.now())
        self.step()

    async def _own_nodes(self) -> dict[str, Sighting]:
        return {
            node: Sighting(seen.stage, _sendable(seen.reason))
            for node, seen in (await self._provider.list()).items()
            if self._provider.site.owns(node)  # Whatever a provider says, others' nodes are safe.
        }

    async def _watch(self, provider: Provider) -> None:
        def changed() -> None:
            self.machine.hinted(self.now())
            self.step()

        while True:
            try:
                return await provider.watch(changed)
            except Exception as error:  # Listings go on without it.
                log.debug("the provider's watch broke: %r", error)
                await asyncio.sleep(self._cadence.list_every_s)

    async def _attempt(self, what: str, call: Callable[[], Awaitable[T]]) -> T | Failure:
        timeout = asyncio.timeout(self._cadence.call_timeout_s)
        try:
            async with timeout:
                return await call()
        except Throttled as error:
            return Failure(_sendable(f"throttled: {error}"), "throttled")
        except Exception as error:
            reason = _sendable(str(error).strip() or repr(error))
            if timeout.expired():
                reason = f"no answer in {self._cadence.call_timeout_s:g} s"
            log.warning("the provider could not %s: %s", what, reason)
            return Failure(reason, "refused" if isinstance(error, LaunchRefused) else "unclear")

    async def close(self) -> None:
        await super().close()
        if "_provider" in vars(self):
            await self._attempt("close", self._provider.close)


def _sendable(reason: str) -> str:
    """Messages are UTF-8, which a path that a provider quotes need not be."""
    return reason[:MAX_REASON_LENGTH].encode(errors="replace").decode()
