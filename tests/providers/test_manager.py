"""What a manager does whatever its provider is."""

import asyncio
import os
import socket

import msgspec
import pytest
import uvloop
from support import PATIENCE_S

from ebbtide.managers.machine import Failure, LaunchNode, ManagerMachine, StopNode
from ebbtide.managers.shell import MAX_REASON_LENGTH, ManagerShell
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD
from ebbtide.providers import Cadence, LaunchRefused, Provider, Sighting, Site, Stage
from ebbtide.simulation.world import node_type

ORPHAN_S = 100
TERMS = m.Welcome("x", "abc", 1, True, 1, 8, 0, ORPHAN_S)
FIRST, SECOND = "sim-abc-1", "sim-abc-2"


def calls(manager, now):
    commands = manager.advance(now)
    return [(type(c), c.node) for c in commands if isinstance(c, LaunchNode | StopNode)]


def with_queued_launches(failure=None):
    """A manager apart from the head, whose last listing showed two nodes as queued."""
    manager = ManagerMachine("x", node_type(), Cadence(), embedded=False)
    manager.receive(HEAD, [TERMS, m.Orders({FIRST: "", SECOND: ""}, [], [])], 0)
    assert calls(manager, 0) == [(LaunchNode, FIRST), (LaunchNode, SECOND)]
    manager.launched(FIRST, None, 0)
    manager.launched(SECOND, failure, 0)
    manager.listed(dict.fromkeys([FIRST, SECOND], Sighting(Stage.QUEUED)), 0)
    return manager


def test_without_a_head_a_node_that_has_joined_is_not_cancelled_on_an_old_listing():
    manager = with_queued_launches()
    manager.receive(HEAD, [m.Orders({SECOND: ""}, [FIRST], [])], 1)
    manager.disconnected(HEAD, 1)
    assert calls(manager, 2 + ORPHAN_S) == [(StopNode, SECOND)]


def test_a_launch_that_is_being_cancelled_is_not_repeated_when_the_head_returns():
    manager = with_queued_launches(Failure("slow down", "throttled"))
    manager.disconnected(HEAD, 0)
    assert calls(manager, 1 + ORPHAN_S) == [(StopNode, FIRST), (StopNode, SECOND)]
    manager.head_reached(2 + ORPHAN_S)
    assert calls(manager, 2 + ORPHAN_S) == []


class Wordy(Provider):
    """It says too much, and quotes a path that is not UTF-8."""

    REASON = os.fsdecode(b"/home/\xe9") + "!" * 100_000

    async def launch(self, launch):
        if launch.node == FIRST:
            raise LaunchRefused(self.REASON)

    async def list(self):
        return {SECOND: Sighting(Stage.QUEUED, self.REASON)}

    async def stop(self, node):
        pass


def test_a_providers_reasons_are_cut_short_and_can_be_sent():
    async def main():
        machine = ManagerMachine("x", node_type(), Cadence(), embedded=True)
        shell = ManagerShell(machine, Cadence(), lambda _: Wordy(None, Site("sim-abc", 1)), list)
        shell.received(HEAD, [TERMS, m.Orders({FIRST: "", SECOND: ""}, [], [])])
        async with asyncio.timeout(PATIENCE_S):
            while not ((offer := machine._offer()).gone and offer.sightings):
                await asyncio.sleep(0)
        await shell.close()
        return offer

    offer = uvloop.run(main())
    for reason in (offer.gone[FIRST], offer.sightings[SECOND].reason):
        assert reason.startswith("/home/") and len(reason) <= MAX_REASON_LENGTH
    assert msgspec.msgpack.encode(offer)


def start_apart(standing, table, address=None, **env):
    (path := standing.folder / "manager.toml").write_text(f'[[manager]]\nname = "own"\n{table}')
    options = "--config", path, "--address", address or standing.address
    return standing.spawn("manager", *options, state=None, EBBTIDE_TOKEN=standing.token, **env)


@pytest.mark.filterwarnings("ignore::ebbtide.SchedulingWarning")
def test_the_stores_password_does_not_reach_tasks_through_a_manager_apart(standing):
    standing.head()
    start_apart(standing, "cpu = 1", EBBTIDE_STORE="postgresql://a:hush@b", PGPASSWORD="hush")
    with standing.client() as client:
        found = client.submit(lambda: [k for k, v in os.environ.items() if "hush" in v]).result()
    assert found == []


@pytest.mark.parametrize(
    ("host", "table", "warned"),
    [
        ("127.0.0.1", 'provider = "slurm"', True),
        ("localhost", 'provider = "slurm"', True),
        ("127.0.0.1", 'provider = "slurm"\nhead_address = "head.invalid"', False),
        ("127.0.0.1", 'provider = "local"', False),
    ],
)
def test_a_manager_apart_warns_if_its_nodes_would_dial_their_own_machine(
    standing, host, table, warned
):
    standing.token = "admin-abcdef.0123"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        said = start_apart(standing, table, f"{host}:{deaf.getsockname()[1]}").stderr.read()
    assert ("set head_address" in said) == warned, said
