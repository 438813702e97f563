"""ebbtide's heads and nodes as an operator runs them: started by command, and reached over TCP."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import ebbtide
from benchmarks.systems.base import HOST
from benchmarks.trial import wait_until


class Deployment(ExitStack):
    """`config` is the heads' TOML. Leaving the block ends all that was started."""

    def __init__(self, config: str = "", heads: int = 1):
        super().__init__()
        self.addresses = [f"{HOST}:{_free_port()}" for _ in range(heads)]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._config = self.folder / "head.toml"
        self._config.write_text(config)
        self._daemons: list[subprocess.Popen] = []

    def head(self, *options: str, number: int = 0, stderr=None) -> subprocess.Popen:
        """Each number has its own address and state folder, so to repeat one is a restart."""
        place = ["--listen", self.addresses[number], "--state-dir", self.folder / str(number)]
        return self._launch(
            ["ebbtide", "head", "--config", self._config, *place, *options], {}, stderr
        )

    def node(self, *options: str, cpu: int = 1) -> subprocess.Popen:
        return self._join("ebbtide", "node", "--cpu", str(cpu), "--listen", f"{HOST}:0", *options)

    def stand_ins(self, count: int, cpu: int) -> subprocess.Popen:
        return self._join("benchmarks.stand_ins", str(count), str(cpu))

    def light_nodes(self, count: int, cpu: int, *options: str) -> subprocess.Popen:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self._join("benchmarks.light_nodes", str(count), str(cpu), *options, **pipes)

    def client(self) -> ebbtide.Client:
        return ebbtide.Client(self.addresses, token=self.token())

    def kill(self, daemon: subprocess.Popen) -> None:
        self._daemons.remove(daemon)
        daemon.kill()
        daemon.wait()

    def wait_for(self, condition: Callable[[], object]) -> None:
        def settled() -> object:
            for daemon in self._daemons.copy():
                if daemon.poll() is not None and daemon in self._daemons:
                    raise RuntimeError(f"{daemon.args} exited with {daemon.returncode}")
            return condition()

        wait_until(settled)

    def token(self) -> str:
        file = self.folder / "0" / "token"
        self.wait_for(lambda: file.exists() and file.read_text())
        return file.read_text().strip()

    def _join(self, *command: str, **pipes) -> subprocess.Popen:
        address = ",".join(self.addresses)
        return self._launch(
            [*command, "--address", address], {"EBBTIDE_TOKEN": self.token()}, **pipes
        )

    def _launch(self, command: list, env: dict[str, str], stderr=None, **pipes) -> subprocess.Popen:
        daemon = subprocess.Popen(
            [sys.executable, "-m", *command], env=os.environ | env, stderr=stderr, **pipes
        )
        self.enter_context(daemon)
        self.callback(daemon.terminate)
        self._daemons.append(daemon)
        return daemon


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]
