"""ebbtide as it is deployed: a head and two nodes of one CPU, started by command, over TCP."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ebbtide
from benchmarks.systems.base import HOST, WORKERS
from benchmarks.systems.ebbtide import Ebbtide
from benchmarks.trial import wait_until


class EbbtideOverTcp(Ebbtide):
    @classmethod
    @contextmanager
    def start(cls):
        with ExitStack() as stack:
            daemons = []

            def launch(*args, **env):
                command = [sys.executable, "-m", "ebbtide", *args]
                daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | env))
                stack.callback(daemon.terminate)
                daemons.append(daemon)

            def wait_for(condition):
                wait_until(lambda: condition() or any(d.poll() is not None for d in daemons))
                if not condition():
                    raise RuntimeError("the head or a node exited while starting")

            address = f"{HOST}:{free_port()}"
            state_dir = stack.enter_context(tempfile.TemporaryDirectory())
            token_file = Path(state_dir, "token")
            launch("head", "--listen", address, "--state-dir", state_dir)
            wait_for(lambda: token_file.exists() and token_file.read_text())
            token = token_file.read_text().strip()
            for _ in range(WORKERS):
                options = ["--address", address, "--cpu", "1", "--listen", f"{HOST}:0"]
                launch("node", *options, EBBTIDE_TOKEN=token)
            client = stack.enter_context(ebbtide.Client(address, token=token))
            wait_for(lambda: len(client.nodes()) == WORKERS)
            yield cls(client)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]
