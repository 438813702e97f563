"""A head and its managers in one process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

import msgspec
import uvloop

from ebbtide.api.config import PRELOAD, HeadConfig, ManagerConfig
from ebbtide.head.settings import HeadSettings
from ebbtide.head.shell import HeadShell
from ebbtide.managers.local import LocalProvider
from ebbtide.managers.provider import Launch
from ebbtide.managers.shell import ManagerShell
from ebbtide.model.launch import NodeConfig, python_command
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.resources import MEMORY
from ebbtide.node import gpus
from ebbtide.wire import addresses, tokens
from ebbtide.wire.limits import raise_file_limit

STOP_TIMEOUT_S = 6.0  # For providers to confirm that their nodes have gone.


def run(config: HeadConfig, listener: socket.socket, token: str, lifeline: int | None) -> Exit:
    """Serve until a signal comes, or until `lifeline` can be read."""
    raise_file_limit()
    return uvloop.run(_serve(config, listener, token, lifeline))


async def _serve(
    config: HeadConfig, listener: socket.socket, token: str, lifeline: int | None
) -> Exit:
    head = HeadShell(
        HeadSettings(config.heartbeat_timeout, config.fit_timeout, config.orphan_timeout)
    )
    head.stop_on_errors()
    loop = asyncio.get_running_loop()

    def stop() -> None:
        if lifeline is not None:
            loop.remove_reader(lifeline)
        head.exit(Exit("it was told to stop", planned=True))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    if lifeline is not None:
        loop.add_reader(lifeline, stop)
    address = addresses.of(listener)
    managers = [_manage(head, manager, address, token) for manager in config.manager]
    head.spawn(head.serve(listener, token))
    ending = await head.exited
    await head.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(STOP_TIMEOUT_S):
            await asyncio.gather(*(manager.exited for manager in managers))
    for manager in managers:
        await manager.close()
    return ending


def _manage(head: HeadShell, config: ManagerConfig, address: str, token: str) -> ManagerShell:
    manager = ManagerShell(
        config.node_type(), _local_provider(config), _recipe(config, address, token)
    )
    ours, theirs = socket.socketpair()
    manager.attach(theirs, HEAD)
    manager.step()
    # Read its offer now, so that no client finds the cluster without its node types.
    head.attach(ours).read()
    return manager


def _local_provider(config: ManagerConfig) -> LocalProvider:
    """Its nodes divide the machine's GPUs among them, if there are enough to go round."""
    each, nodes = len(gpus.device_ids(config.node_type().total)), config.max_nodes or 0
    devices = gpus.detect() if each and nodes > 1 else []
    starts = range(0, each * nodes, each) if 0 < each * nodes <= len(devices) else ()
    return LocalProvider([{gpus.VISIBLE: ",".join(devices[n : n + each])} for n in starts])


def _recipe(config: ManagerConfig, address: str, token: str) -> Callable[[str], Launch]:
    host, port = addresses.split(address)
    total = config.node_type().total
    node = partial(
        NodeConfig,
        head=addresses.join(addresses.LOOPBACK_OF.get(host, host), port),
        total=total,
        type=config.name,
        labels=config.labels,
        manager=config.name,
        preload=PRELOAD,
        # Clients of an exposed head must be able to reach its local nodes too.
        listen=None if addresses.is_loopback(host) else addresses.join(host, 0),
        memory_limit=None if config.memory is None else total.get(MEMORY),
    )

    def launch(node_id: str) -> Launch:
        command = python_command("ebbtide.node.main", node(id=node_id), config.python)
        return Launch(node_id, command, {tokens.TOKEN_VARIABLE: token})

    return launch


def main() -> None:
    """The head of a private cluster: it ends when its standard input does."""
    listener, config = msgspec.json.decode(sys.argv.pop(), type=tuple[int, HeadConfig])
    token = os.environ.pop(tokens.TOKEN_VARIABLE)
    sock = socket.socket(fileno=listener)
    sock.set_inheritable(False)
    os._exit(0 if run(config, sock, token, lifeline=0).planned else 1)
