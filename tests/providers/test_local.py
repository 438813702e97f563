"""The local provider, with small programs in the place of nodes."""

import asyncio
import contextlib
import json
import secrets
import sys

import psutil
import pytest
import uvloop
from support import alive, wait_for

from ebbtide.hardware import gpus
from ebbtide.providers import Launch, LaunchRefused, Site, Stage, local
from ebbtide.providers.local import LocalProvider

# Writes its process id and its GPUs to a file, and waits.
STAND_IN = """
import os, sys, time
if "closing" in sys.argv:
    os.closerange(3, 1024)
with open(sys.argv[1] + ".new", "w") as file:
    print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
os.rename(sys.argv[1] + ".new", sys.argv[1])
time.sleep(20)
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.owner = folder, f"own-{secrets.token_hex(4)}"
        self.processes = []

    def provider(self, **site):
        return LocalProvider(None, Site(self.owner, 1, **site))

    def node(self, number):
        return f"{self.owner}-{number}"

    async def launch(self, provider, number, *args, wrapper=()):
        """The stand-in's process id and GPUs."""
        node, report = self.node(number), self.folder / str(number)
        config = json.dumps({"id": node}, separators=(",", ":"))
        command = [*wrapper, sys.executable, "-c", STAND_IN, str(report), *args, config]
        await provider.launch(Launch(node, command, {}))
        await asyncio.to_thread(wait_for, report.exists)
        pid, cards = report.read_text().split()
        self.processes.append(psutil.Process(int(pid)))
        return pid, cards


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "EXIT_GRACE_S", 0.05)
    machine = Machine(tmp_path)
    yield machine
    for process in machine.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            process.wait()


def test_a_command_that_closes_its_files_does_not_hold_up_the_loop(machine):
    async def main():
        provider = machine.provider(fresh=True)
        await machine.launch(provider, 1, "closing")
        assert (await provider.list())[machine.node(1)].stage is Stage.RUNNING
        await provider.stop(machine.node(1))
        assert await provider.list() == {}

    uvloop.run(main())


@pytest.mark.parametrize("adopted", [False, True])
def test_a_stuck_node_behind_a_wrapper_is_killed_with_it(machine, adopted):
    async def main():
        provider = machine.provider(fresh=True)
        pid, _ = await machine.launch(provider, 1, wrapper=["sh", "-c", '"$@"; exit', "sh"])
        if adopted:
            provider = machine.provider()
        assert list(await provider.list()) == [machine.node(1)]
        await asyncio.wait_for(provider.stop(machine.node(1)), 10)
        wait_for(lambda: not alive(pid), "the node to end", patience_s=10)

    uvloop.run(main())


def test_a_node_beyond_the_maximum_gets_no_gpu_that_another_has(machine, monkeypatch):
    monkeypatch.setattr(gpus, "detect", lambda: ["0", "1", "2"])

    async def main():
        provider = machine.provider(gpu=1, max_nodes=2, fresh=True)
        assert [(await machine.launch(provider, n))[1] for n in range(3)] == ["0", "1", "2"]
        with pytest.raises(LaunchRefused, match="GPUs"):
            await machine.launch(provider, 3)
        await provider.stop(machine.node(1))
        assert (await machine.launch(provider, 3))[1] == "1"

    uvloop.run(main())


def test_a_launch_before_the_first_listing_gets_no_gpu_of_an_adopted_node(machine, monkeypatch):
    monkeypatch.setattr(gpus, "detect", lambda: ["0", "1"])

    async def main():
        first, second = (machine.provider(gpu=1, max_nodes=2) for _ in range(2))
        assert (await machine.launch(first, 1))[1] == "0"
        assert (await machine.launch(second, 2))[1] == "1"

    uvloop.run(main())
