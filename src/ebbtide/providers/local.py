"""Nodes as processes of this machine."""

import asyncio
import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from ebbtide.hardware import gpus
from ebbtide.model.exits import describe_exit
from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.providers.base import Launch, LaunchRefused, Provider, Site

# A dismissed node exits by itself, after its workers. Only one that is stuck has to be killed.
EXIT_GRACE_S = 2.0
_POLL_S = 0.02
_RUNNING = Sighting(Stage.RUNNING)


class LocalProvider(Provider):
    default_python = sys.executable
    cadence = Cadence(list_every_s=5.0, list_gap_s=0.0, parallel_calls=1024)

    def __init__(self, settings: Any, site: Site) -> None:
        super().__init__(settings, site)
        self._shares = _gpu_shares(site)
        self._share_of: dict[str, str] = {}  # For each running node, if there are shares.
        self._adopted: dict[str, Any] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._exits: dict[str, asyncio.Event] = {}
        self._changed: Callable[[], None] = lambda: None
        self._searched = site.fresh

    def _adopt(self) -> None:
        """Find the nodes that an earlier manager launched, before any is launched here."""
        if self._searched:
            return
        import psutil

        self._searched, self._adopted = True, _find_nodes(f"{self.site.owner}-")
        for node, process in self._adopted.items():
            with contextlib.suppress(psutil.Error):
                self._share_of[node] = process.environ().get(gpus.VISIBLE, "")

    async def watch(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    async def launch(self, launch: Launch) -> None:
        self._adopt()
        node = launch.node
        if node in self._processes or node in self._adopted:
            return
        cards = {gpus.VISIBLE: self._free_share()} if self._shares else {}
        try:
            process = subprocess.Popen(
                launch.command,
                env=os.environ | cards | launch.secrets,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C at a terminal is not meant for nodes.
            )
        except OSError as error:
            raise LaunchRefused(str(error)) from None
        self._processes[node], self._exits[node] = process, asyncio.Event()
        self._share_of[node] = cards.get(gpus.VISIBLE, "")
        loop = asyncio.get_running_loop()

        def reap() -> None:
            process.wait()
            with contextlib.suppress(RuntimeError):  # The node has outlived the loop.
                loop.call_soon_threadsafe(self._ended, node)

        threading.Thread(target=reap, name=f"ebbtide-{node}", daemon=True).start()

    def _free_share(self) -> str:
        """A replacement is launched while the node that it replaces is still draining."""
        for share in self._shares:
            if share not in self._share_of.values():
                return share
        raise LaunchRefused("other nodes have all of this machine's GPUs, until one has left")

    def _ended(self, node: str) -> None:
        del self._share_of[node]
        self._changed()  # First, so that a listing sees how it ended before `stop` forgets.
        self._exits[node].set()

    async def list(self) -> dict[str, Sighting]:
        self._adopt()
        ended = Sighting(Stage.ENDED, "its process has ended")
        adopted = {node: _RUNNING if _runs(old) else ended for node, old in self._adopted.items()}
        return adopted | {node: _sighting(process) for node, process in self._processes.items()}

    async def stop(self, node: str) -> None:
        self._adopt()
        if old := self._adopted.get(node):
            for _ in range(int(EXIT_GRACE_S / _POLL_S)):
                if _runs(old):
                    await asyncio.sleep(_POLL_S)
            if _runs(old):
                _kill(old)
            self._adopted.pop(node, None)
            self._share_of.pop(node, None)
        if node not in self._processes:
            return
        try:
            await asyncio.wait_for(self._exits[node].wait(), EXIT_GRACE_S)
        except TimeoutError:
            _kill(self._processes[node])
            await self._exits[node].wait()
        del self._processes[node], self._exits[node]


def _gpu_shares(site: Site) -> list[str]:
    """Nodes divide the machine's GPUs among them, if there are enough to go round."""
    each, nodes = math.ceil(site.gpu), site.max_nodes
    devices = gpus.detect() if each and nodes > 1 else []
    starts = range(0, len(devices) - each + 1, each) if 0 < each * nodes <= len(devices) else ()
    return [",".join(devices[n : n + each]) for n in starts]


def _kill(process: Any) -> None:
    """With its group, since `python` may be a wrapper that has the node as its child."""
    process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _sighting(process: subprocess.Popen[bytes]) -> Sighting:
    code = process.returncode
    return _RUNNING if code is None else Sighting(Stage.ENDED, f"it {describe_exit(code)}")


def _find_nodes(prefix: str) -> dict[str, Any]:
    import psutil

    found: dict[str, Any] = {}
    pattern = re.compile(f'"id":"({re.escape(prefix)}\\d+)"')
    # A node's fork server and workers have its command line too, and descend from it.
    for process in psutil.process_iter(["cmdline", "ppid", "uids"]):
        uids, command = process.info["uids"], process.info["cmdline"] or [""]
        if uids and uids.real == os.getuid() and (match := pattern.search(command[-1])):
            found.setdefault(match[1], []).append(process)
    tops = (
        (n, p) for n, ps in found.items() for p in ps if p.info["ppid"] not in {q.pid for q in ps}
    )
    return dict(tops)


def _runs(process: Any) -> bool:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
