"""Setting up managers, in the head's process or in one of their own."""

import asyncio
import logging
import os
import signal
from functools import partial

import uvloop

from ebbtide.api.config import LOCAL, PRELOAD, HeadConfig, ManagerConfig
from ebbtide.managers.machine import ManagerMachine
from ebbtide.managers.shell import ManagerShell
from ebbtide.model.launch import NodeConfig, python_command
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.resources import MEMORY
from ebbtide.wire import addresses, handshake, tokens
from ebbtide.wire.limits import raise_file_limit
from ebbtide.wire.redial import Redialer

log = logging.getLogger(__name__)

# A machine that has just booted is worth keeping through a restart of the head.
JOIN_PATIENCE_S = 30.0
# A small private cluster that only runs tasks is spared the time and memory. Other nodes load all
# their code at once, since a new release may be installed over it while they run.
PRIVATE_PRELOAD_AFTER = 4
# Local nodes and Slurm's jobs, and so their tasks, inherit what is left of the environment.
SECRET_VARIABLES = ("EBBTIDE_STORE", "PGPASSWORD", tokens.TOKEN_VARIABLE)


def shell_for(
    config: ManagerConfig,
    heads: list[str],
    apart: bool = False,
    listen: str | None = None,
    trial: bool = False,
    fresh: bool = False,
    private: bool = False,
) -> ManagerShell:
    """Its nodes reach the head at `heads`, unless the config says otherwise."""
    kind, sample = config.node_type(apart), config.make_provider("000000")
    node = partial(
        NodeConfig,
        heads=addresses.several(config.head_address) if config.head_address else heads,
        total=kind.total,
        type=config.name,
        labels=config.labels,
        manager=config.name,
        preload=PRELOAD,
        preload_after=PRIVATE_PRELOAD_AFTER * private,
        listen=listen,
        memory_limit=None if config.memory is None else kind.total.get(MEMORY),
        patience_s=0.0 if config.provider == LOCAL else JOIN_PATIENCE_S,
    )
    python = config.python or sample.default_python
    return ManagerShell(
        ManagerMachine(os.urandom(8).hex(), kind, sample.cadence, embedded=not apart),
        sample.cadence,
        partial(config.make_provider, trial=trial, fresh=fresh),
        lambda node_id: python_command("ebbtide.node.main", node(id=node_id), python),
    )


def run(config: HeadConfig, heads: list[str], token: str) -> Exit:
    """Serve a head from afar until a signal comes. The nodes go on, for the next manager."""
    raise_file_limit()
    for name in SECRET_VARIABLES:
        tokens.scrub(name)
    remote = [m.name for m in config.manager if m.provider != LOCAL and not m.head_address]
    if remote and all(addresses.means_loopback(addresses.split(head)[0]) for head in heads):
        names = ", ".join(remote)
        log.warning(
            "only nodes on this machine can reach %s; set head_address for %s", heads[0], names
        )
    return uvloop.run(_serve(config, heads, token))


async def _serve(config: HeadConfig, heads: list[str], token: str) -> Exit:
    shells = [shell_for(manager, list(heads), apart=True) for manager in config.manager]
    shells[0].stop_on_errors()
    for number in (signal.SIGINT, signal.SIGTERM):
        told = Exit("it was told to stop", planned=True)
        asyncio.get_running_loop().add_signal_handler(number, shells[0].exit, told)
    try:
        for manager, shell in zip(config.manager, shells, strict=True):
            shell.attach(await handshake.dial_any(heads, token, pickles=False), HEAD)
            Redialer(shell, heads, token, pickles=False)
            shell.step()
            log.info("managing %s for the head at %s", manager.name, heads[0])
        exits = [shell.exited for shell in shells]
        done, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for shell in shells:
            await shell.close()
