"""The actor that holds a lease and runs one Ray node in it."""

import os
import socket
import subprocess
import sys
import tempfile
from typing import NamedTuple

import ebbtide
from ebbtide.ray import internals
from ebbtide.ray.demand import Survey

# Ray's socket paths add about 80 characters, and the system allows 103.
LONGEST_TEMP_PATH = 20
# These are for the whole lease. Ray sets the first for each task if it is unset, and the other
# libraries then follow that.
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")]


class Started(NamedTuple):
    address: str  # Of the Ray head.
    ray_id: str
    host: str
    machine: str
    folder: str


class Health(NamedTuple):
    node_id: str
    draining: bool
    ended: str | None


class RayHost:
    """Ray's processes stay in this actor's process group, so they end when it does."""

    def __init__(self) -> None:
        self._ray: internals.Processes | None = None

    def start(self, token: str, head: str | None, host: str | None = None) -> Started:
        internals.check_version()
        context = ebbtide.context()
        host = host or _numeric(context.host)
        for name in (*THREAD_VARIABLES, "RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT"):
            os.environ.pop(name, None)
        os.environ.update(internals.environment(token))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # It has the client's uploads.
        folder = self._make_folder()
        self._ray = ray = internals.Processes(host, head, folder, context.resources)
        return Started(ray.address, ray.ray_id, host, socket.gethostname(), folder)

    def health(self) -> Health:
        context = ebbtide.context()
        return Health(context.node_id, context.draining, self._ray.ended() if self._ray else None)

    def survey(self) -> Survey:
        return self._running().survey()

    def drain(self, ray_id: str, only_if_idle: bool) -> bool:
        return self._running().drain(ray_id, only_if_idle)

    def _running(self) -> internals.Processes:
        assert self._ray is not None
        if how := self._ray.ended():
            raise ebbtide.ActorLost(how)
        return self._ray

    def _make_folder(self) -> str:
        """For sockets, logs and spilled objects. Only this user can enter it."""
        parent = tempfile.gettempdir()
        folder = tempfile.mkdtemp(
            prefix="ray-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"
        )
        # This actor ends by SIGKILL, so a shell outside its group waits for the pipe to close.
        self._sweeper = subprocess.Popen(
            ["sh", "-c", 'trap "" TERM; read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }', folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return os.path.join(folder, "r")  # Ray opens the one that it is given to everyone.


def _numeric(host: str) -> str:
    """Ray knows a node by its IP address."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
