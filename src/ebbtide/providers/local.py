"""Nodes as processes of this machine."""

import asyncio
import contextlib
import math
import os
import re
import subprocess
import sys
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
        self._unused = _gpu_shares(site)  # Each running node has one in its environment.
        self._adopted: dict[str, Any] = {}
        self._in_use: dict[str, dict[str, str]] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._exits: dict[str, asyncio.Event] = {}
        self._changed: Callable[[], None] = lambda: None
        self._searched = site.fresh

    def _adopt(self) -> None:
        """Find the nodes that an earlier manager launched."""
        self._searched, self._adopted = True, _find_nodes(f"{self.site.owner}-")
        for node, process in self._adopted.items():
            with contextlib.suppress(Exception):
                taken = process.environ().items()
                self._in_use[node] = next(s for s in self._unused if s.items() <= taken)
        self._unused = [share for share in self._unused if share not in self._in_use.values()]

    async def watch(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    async def launch(self, launch: Launch) -> None:
        if launch.node in self._processes or launch.node in self._adopted:
            return
        variation = self._unused[0] if self._unused else {}
        # The node holds the only writing end, so the end of the pipe is the end of the node.
        ended, held = os.pipe()
        try:
            self._processes[launch.node] = subprocess.Popen(
                launch.command,
                env=os.environ | variation | launch.secrets,
                stdin=subprocess.DEVNULL,
                pass_fds=[held],
                start_new_session=True,  # Ctrl-C at a terminal is not meant for nodes.
            )
        except OSError as error:
            os.close(ended)
            raise LaunchRefused(str(error)) from None
        finally:
            os.close(held)
        self._exits[launch.node] = asyncio.Event()
        if self._unused:
            self._in_use[launch.node] = self._unused.pop(0)
        asyncio.get_running_loop().add_reader(ended, self._reap, launch.node, ended)

    def _reap(self, node: str, ended: int) -> None:
        asyncio.get_running_loop().remove_reader(ended)
        os.close(ended)
        self._processes[node].wait()
        if node in self._in_use:
            self._unused.append(self._in_use.pop(node))
        self._changed()  # First, so that a listing sees how it ended before `stop` forgets.
        self._exits[node].set()

    async def list(self) -> dict[str, Sighting]:
        if not self._searched:
            self._adopt()
        ended = Sighting(Stage.ENDED, "its process has ended")
        adopted = {node: _RUNNING if _runs(old) else ended for node, old in self._adopted.items()}
        return adopted | {node: _sighting(process) for node, process in self._processes.items()}

    async def stop(self, node: str) -> None:
        if old := self._adopted.get(node):
            for _ in range(int(EXIT_GRACE_S / _POLL_S)):
                if _runs(old):
                    await asyncio.sleep(_POLL_S)
            if _runs(old):
                old.kill()
            self._adopted.pop(node, None)
            self._unused += filter(None, [self._in_use.pop(node, None)])
        if node not in self._processes:
            return
        try:
            await asyncio.wait_for(self._exits[node].wait(), EXIT_GRACE_S)
        except TimeoutError:
            self._processes[node].kill()
            await self._exits[node].wait()
        del self._processes[node], self._exits[node]


def _gpu_shares(site: Site) -> list[dict[str, str]]:
    """Nodes divide the machine's GPUs among them, if there are enough to go round."""
    each, nodes = math.ceil(site.gpu), site.max_nodes
    devices = gpus.detect() if each and nodes > 1 else []
    starts = range(0, each * nodes, each) if 0 < each * nodes <= len(devices) else ()
    return [{gpus.VISIBLE: ",".join(devices[n : n + each])} for n in starts]


def _sighting(process: subprocess.Popen[bytes]) -> Sighting:
    code = process.poll()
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
