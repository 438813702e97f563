"""The dashboard's process. It is a client of the head, so a slow page holds up no decision."""

import importlib.util
import os
import socket

from ebbtide.api import lifeline
from ebbtide.model.errors import ConfigError
from ebbtide.wire import addresses, tokens

DEFAULT_PORT = 7712

_running: set["Dashboard"] = set()


class Dashboard:
    """It holds no token: each visitor brings one. It ends with the process that started it."""

    def __init__(self, head: str, listen: str) -> None:
        with _listen(checked(listen)) as listener:
            self.url = f"http://{addresses.of(listener)}/"
            env = {k: v for k, v in os.environ.items() if k != tokens.TOKEN_VARIABLE}
            self._process = lifeline.spawn("ebbtide.dashboard.main", listener, head, env)
        _running.add(self)

    def close(self) -> None:
        if self in _running:
            _running.discard(self)
            with self._process:
                self._process.kill()


def checked(address: str) -> str:
    """The address with its port, if a dashboard can be served there."""
    if importlib.util.find_spec("aiohttp") is None:
        raise ConfigError("the dashboard needs aiohttp: install ebbtide's dashboard extra")
    host, port = addresses.split(address, default_port=DEFAULT_PORT)
    if not addresses.means_loopback(host):
        raise ConfigError(
            f"the dashboard listens on loopback only, not on {host}, since tokens would cross the "
            f"network in plain HTTP; reach it through an SSH tunnel (ssh -L {port}:127.0.0.1:{port}"
            " HOST), or put a TLS proxy in front of it"
        )
    return addresses.join(host, port)


def _listen(address: str) -> socket.socket:
    try:
        return addresses.listen(address)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise ConfigError(f"the dashboard cannot listen on {address}: {reason}") from None


def _after_fork() -> None:
    while _running:
        lifeline.disown(_running.pop()._process)


os.register_at_fork(after_in_child=_after_fork)
