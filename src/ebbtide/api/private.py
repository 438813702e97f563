"""The head process of a private cluster, which cannot outlive the process that started it."""

import atexit
import contextlib
import os
import subprocess
from typing import TYPE_CHECKING

from ebbtide.api import lifeline
from ebbtide.api.config import HeadConfig, ManagerConfig
from ebbtide.model import messages as m
from ebbtide.model.options import DEFAULT_MAX_PAYLOAD
from ebbtide.wire import addresses, tokens

if TYPE_CHECKING:
    from ebbtide.client.session import Session

NODE_TYPE = "local"
EXIT_TIMEOUT_S = 8.0

_running: set["PrivateHead"] = set()


class PrivateHead:
    def __init__(self, config: HeadConfig) -> None:
        self.token = str(tokens.new_token("admin"))
        with addresses.listen("127.0.0.1:0") as listener:
            self.address = addresses.of(listener)
            env = os.environ | {tokens.TOKEN_VARIABLE: self.token}
            self.process = lifeline.spawn("ebbtide.api.service", listener, config, env)
        _running.add(self)

    @classmethod
    def one_node(cls) -> "PrivateHead":
        return cls(HeadConfig([ManagerConfig(NODE_TYPE, min_nodes=1)], fit_timeout=0))

    def connect(
        self, max_payload: int = DEFAULT_MAX_PAYLOAD, upload: str | None = None
    ) -> "Session":
        """A first session, once the minimum of nodes has joined."""
        from ebbtide.client.session import Session  # Loads while the head's process does.

        try:
            first = Session(self.address, self.token, max_payload, upload=upload)
            first.ask(None, m.AwaitMinimum).result()
        except BaseException:
            self.stop()
            raise
        return first

    def stop(self) -> None:
        if self not in _running:
            return
        assert self.process.stdin is not None
        with contextlib.suppress(OSError, ValueError), self.process.stdin:
            self.process.stdin.write(b"\n")
        try:
            self.process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        _running.discard(self)


def _stop_all() -> None:
    if not _running:
        return
    from ebbtide.client.live import finish_all

    try:
        finish_all()
    finally:
        for head in list(_running):
            head.stop()


def _after_fork() -> None:
    while _running:
        lifeline.disown(_running.pop().process)


atexit.register(_stop_all)
os.register_at_fork(after_in_child=_after_fork)
