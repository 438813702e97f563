"""A head and its managers in one process."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import uvloop

from ebbtide.api.config import PRELOAD, HeadConfig, ManagerConfig
from ebbtide.head import records
from ebbtide.head.machine import HeadMachine
from ebbtide.head.shell import HeadShell
from ebbtide.managers.local import LocalProvider
from ebbtide.managers.provider import Launch
from ebbtide.managers.shell import ManagerShell
from ebbtide.model.credentials import Principal, Token
from ebbtide.model.launch import NodeConfig, python_command
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.nodes import NodeType
from ebbtide.model.resources import MEMORY, Amounts
from ebbtide.node import gpus
from ebbtide.wire import addresses, tokens
from ebbtide.wire.limits import raise_file_limit

if TYPE_CHECKING:
    from ebbtide.head.store import Store

STOP_TIMEOUT_S = 6.0  # For providers to confirm that their nodes have gone.


class Service(msgspec.Struct):
    config: HeadConfig
    listener: socket.socket
    state: records.State
    store: "Store | None" = None  # A private cluster has none,
    lifeline: int | None = None  # and ends when this can be read.
    context: ssl.SSLContext | None = None
    pin: str = ""


def new_cluster() -> records.Cluster:
    return records.Cluster(os.urandom(3).hex(), os.urandom(32).hex())


def run(service: Service) -> Exit:
    """Serve until a signal comes."""
    raise_file_limit()
    return uvloop.run(_serve(service))


async def _serve(service: Service) -> Exit:
    store, loop = service.store, asyncio.get_running_loop()
    settings = service.config.settings(durable=store is not None)
    machine = HeadMachine(
        service.state, store.epoch if store else 1, settings, service.pin, HeadShell.now()
    )
    head = HeadShell(machine, store)
    head.stop_on_errors()

    async def stop() -> None:
        """Busy nodes of a durable cluster are left running, for the next head to adopt."""
        give_up_at = head.now() + STOP_TIMEOUT_S
        while store is not None and not machine.retire(head.now()) and head.now() < give_up_at:
            head.step()
            await asyncio.sleep(0.01)
        head.exit(Exit("it was told to stop", planned=True))

    def told_to_stop() -> None:
        if service.lifeline is not None:
            loop.remove_reader(service.lifeline)
        head.spawn(stop())

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, told_to_stop)
    if service.lifeline is not None:
        loop.add_reader(service.lifeline, told_to_stop)
    managers = [_manage(head, manager, service) for manager in service.config.manager]
    machine.membership.forget_absent_managers(head.now())
    head.spawn(head.serve(service.listener, service.context))
    head.step()
    ending = await head.exited
    await head.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(STOP_TIMEOUT_S):
            await asyncio.gather(*(manager.exited for manager in managers))
    for manager in managers:
        await manager.close()
    return ending


def _manage(head: HeadShell, config: ManagerConfig, service: Service) -> ManagerShell:
    fleet, node_type = head.machine.fleet, config.node_type()
    recipe = _recipe(config, node_type.total, service, head.machine.keyring.for_node)
    provider = _local_provider(
        node_type, f"{config.name}-{fleet.cluster_id}-" if fleet.members else None
    )
    manager = ManagerShell(node_type, provider, recipe, service.store is not None)
    ours, theirs = socket.socketpair()
    manager.attach(theirs, HEAD)
    manager.step()
    # Read its offer now, so that no client finds the cluster without its node types.
    head.admit(ours, Principal("", "admin")).read()
    return manager


def _local_provider(node_type: NodeType, adopt_prefix: str | None) -> LocalProvider:
    """Its nodes divide the machine's GPUs among them, if there are enough to go round."""
    each, nodes = len(gpus.device_ids(node_type.total)), node_type.max_nodes
    devices = gpus.detect() if each and nodes > 1 else []
    starts = range(0, each * nodes, each) if 0 < each * nodes <= len(devices) else ()
    return LocalProvider(
        [{gpus.VISIBLE: ",".join(devices[n : n + each])} for n in starts], adopt_prefix
    )


def _recipe(
    config: ManagerConfig, total: Amounts, service: Service, token_for: Callable[[str], str]
) -> Callable[[str], Launch]:
    host, port = addresses.split(addresses.of(service.listener))
    node = partial(
        NodeConfig,
        heads=[
            addresses.join(addresses.LOOPBACK_OF.get(host, host), port),
            *service.config.standbys,
        ],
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
        return Launch(node_id, command, {tokens.TOKEN_VARIABLE: token_for(node_id)})

    return launch


def main() -> None:
    """The head of a private cluster: it ends when its standard input does."""
    listener, config = msgspec.json.decode(sys.argv.pop(), type=tuple[int, HeadConfig])
    token = Token.parse(os.environ.pop(tokens.TOKEN_VARIABLE))
    state = records.State(
        {"": new_cluster()}, token={token.id: records.Token("admin", token.verifier)}
    )
    sock = socket.socket(fileno=listener)
    sock.set_inheritable(False)
    os._exit(0 if run(Service(config, sock, state, lifeline=0)).planned else 1)
