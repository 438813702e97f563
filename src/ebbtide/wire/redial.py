"""The shell's half of a tether: dialling the head's addresses in turn."""

from typing import Any, Protocol

from ebbtide.model.errors import ClusterUnavailable, EbbtideError
from ebbtide.model.machine import HEAD
from ebbtide.model.tether import DialHead, Tether
from ebbtide.wire import handshake
from ebbtide.wire.shell import Shell

REDIAL_TIMEOUT_S = 2.0


class Tethered(Protocol):
    tether: Tether

    def head_reached(self, now: float) -> None: ...


class Redialer:
    def __init__(
        self, shell: Shell[Any], addresses: list[str], token: str, pickles: bool = True
    ) -> None:
        self.addresses = list(addresses)  # The first is the one in use.
        self.token = token
        self._shell = shell
        self._pickles = pickles
        shell.effects[DialHead] = lambda command: shell.spawn(
            self._dial(command.token or self.token)
        )

    async def _dial(self, token: str) -> None:
        shell = self._shell
        machine: Tethered = shell.machine
        failures = []
        for _ in self.addresses:
            self.addresses.append(self.addresses.pop(0))  # The last one used is the last tried.
            try:
                sock = await handshake.dial(
                    self.addresses[0], token, self._pickles, "", REDIAL_TIMEOUT_S
                )
            except EbbtideError as error:
                failures.append(error)
            else:
                shell.attach(sock, HEAD)
                machine.head_reached(shell.now())
                return shell.step()
        final = not any(isinstance(failure, ClusterUnavailable) for failure in failures)
        machine.tether.unreachable("; ".join(map(str, failures)), final, shell.now())
        return shell.step()
