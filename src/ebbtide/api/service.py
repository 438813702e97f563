"""A head and its managers in one process."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import uvloop

from ebbtide.api import managing
from ebbtide.api.config import LOCAL, HeadConfig, ManagerConfig
from ebbtide.head import garbage, records
from ebbtide.head.machine import HeadMachine
from ebbtide.head.shell import HeadShell
from ebbtide.managers.shell import ManagerShell
from ebbtide.model.credentials import Principal, Token
from ebbtide.model.machine import HEAD, Exit
from ebbtide.scaling.policy import policy_named
from ebbtide.wire import addresses, tokens
from ebbtide.wire.limits import raise_file_limit

if TYPE_CHECKING:
    from ebbtide.api.monitor import Monitor
    from ebbtide.head.store import Store

log = logging.getLogger(__name__)

STOP_TIMEOUT_S = 6.0  # For providers to confirm that their nodes have gone,
MAX_STOP_S = 120.0  # and for them to be told at all, within their rate limits.


class Service(msgspec.Struct):
    config: HeadConfig
    listener: socket.socket
    state: records.State
    store: "Store | None" = None  # A private cluster has none,
    lifeline: int | None = None  # and ends when this can be read.
    context: ssl.SSLContext | None = None
    pin: str = ""
    advertise: str | None = None
    record: Path | None = None
    monitor: "Monitor | None" = None
    trial: bool = False
    stop_timeout_s: float = STOP_TIMEOUT_S

    @property
    def advertised(self) -> str:
        """Where other machines reach the head."""
        host, port = addresses.split(addresses.of(self.listener))
        if self.advertise:
            return addresses.join(*addresses.split(self.advertise, default_port=port))
        return addresses.join(socket.gethostname() if host in addresses.LOOPBACK_OF else host, port)


def new_cluster() -> records.Cluster:
    return records.Cluster(os.urandom(3).hex(), os.urandom(32).hex())


def run(service: Service) -> Exit:
    """Serve until a signal comes."""
    raise_file_limit()
    garbage.collect_in_steps()
    return uvloop.run(serve(service))


async def serve(service: Service) -> Exit:
    store, loop = service.store, asyncio.get_running_loop()
    settings = service.config.settings(durable=store is not None)
    epoch, policy = store.epoch if store else 1, policy_named(service.config.policy)
    machine = HeadMachine(service.state, epoch, settings, service.pin, HeadShell.now(), policy)
    head = HeadShell(machine, store, service.record)
    head.stop_on_errors()

    async def stop() -> None:
        """Busy nodes of a durable cluster are left running, for the next head to adopt."""
        since, types = head.now(), [manager.name for manager in service.config.manager]
        while store is not None and not machine.retire(types, head.now()):
            untold = any(manager.machine.stops_to_send for manager in managers)
            if head.now() > since + (MAX_STOP_S if untold else STOP_TIMEOUT_S):
                break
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
    machine.suppliers.forget_absent(head.now())
    head.spawn(head.serve(service.listener, service.context))
    head.step()
    if service.monitor:
        service.monitor.watch(head)
    ending = await head.exited
    if service.monitor:
        service.monitor.watch(None)
    await head.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(service.stop_timeout_s):
            await asyncio.gather(*(asyncio.shield(manager.exited) for manager in managers))
    for manager in managers:
        if store is None and (left := manager.machine.instances):
            ending = Exit(f"its provider may still hold {', '.join(left)}", planned=False)
        await manager.close()
    return ending


def _manage(head: HeadShell, config: ManagerConfig, service: Service) -> ManagerShell:
    bound = addresses.of(service.listener)
    host, _ = addresses.split(bound)
    address, listen = service.advertised, None
    if config.provider == LOCAL:
        address = addresses.from_this_machine(service.listener)
        # Clients of an exposed head must be able to reach its local nodes too.
        listen = None if addresses.is_loopback(host) else addresses.join(host, 0)
    elif address == bound and addresses.is_loopback(host) and not config.head_address:
        log.warning("only nodes on this machine can reach %s; see --listen", bound)
    manager = managing.shell_for(
        config,
        [address, *service.config.standbys],
        listen=listen,
        trial=service.trial,
        fresh=not head.machine.fleet.count,
        private=service.store is None,
    )
    ours, theirs = socket.socketpair()
    manager.attach(theirs, HEAD)
    manager.step()
    # Read its offer now, so that no client finds the cluster without its node types.
    head.admit(ours, Principal("", "manager")).read()
    return manager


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
