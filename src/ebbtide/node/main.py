"""A node's process, from start to exit. Providers run this module; people run `ebbtide node`."""

import asyncio
import logging
import os
import signal
import socket
import sys

import msgspec
import uvloop

from ebbtide.model.errors import EbbtideError
from ebbtide.model.habitat import Habitat
from ebbtide.model.launch import NodeConfig
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.messages import Route
from ebbtide.model.nodes import NodeInfo
from ebbtide.node import forkserver
from ebbtide.node.board import Board
from ebbtide.node.gpus import device_ids
from ebbtide.node.machine import NodeMachine
from ebbtide.node.memory import MemoryGuard
from ebbtide.node.shell import NodeShell
from ebbtide.wire import addresses, handshake, tokens
from ebbtide.wire.frames import frame
from ebbtide.wire.limits import raise_file_limit

log = logging.getLogger(__name__)


def run(config: NodeConfig, token: str) -> Exit:
    os.environ.pop(tokens.TOKEN_VARIABLE, None)  # Tasks inherit the environment.
    raise_file_limit()
    board = Board()
    pid, server = forkserver.start(board, Habitat(config.head, token), config.preload)
    try:
        return uvloop.run(_serve(config, token, board, server))
    finally:
        server.close()
        os.waitpid(pid, 0)


async def _serve(config: NodeConfig, token: str, board: Board, server: socket.socket) -> Exit:
    head = await handshake.dial(config.head, token, node=config.id or "")
    listener = addresses.listen(config.listen or _default_address(head))
    address = addresses.of(listener)
    if not addresses.is_loopback(head.getsockname()[0]):
        address = addresses.reachable(address, via=addresses.of(head))
    server.sendall(frame(Route("", address)))  # For the clients that tasks make.
    info = NodeInfo(config.id, config.type, config.total, config.labels, address, os.getpid())
    machine = NodeMachine(info, config.manager, device_ids(config.total))
    shell = NodeShell(machine, board, server, MemoryGuard(config.memory_limit))
    shell.stop_on_errors()
    shell.attach(head, HEAD)
    shell.spawn(shell.serve(listener, token))

    def interrupt(number: signal.Signals) -> None:
        if number is signal.SIGINT and machine.tally is not None:
            shell.exit(Exit("it was interrupted twice", planned=False))
        elif machine.tally is None:
            log.info("draining: running calls will finish first (Ctrl-C stops them)")
            shell.drain()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    log.info("serving the cluster at %s on %s", config.head, address)
    shell.step()
    try:
        return await shell.exited
    finally:
        await shell.close()


def _default_address(head: socket.socket) -> str:
    """No more exposed than the head: the interface that it is reached from."""
    host = head.getsockname()[0]
    if sys.platform == "linux" and addresses.is_loopback(host):
        return f"@ebbtide-{os.urandom(8).hex()}"
    return addresses.join(host, 0)


def main() -> None:
    config = msgspec.json.decode(sys.argv.pop(), type=NodeConfig)
    try:
        ending = run(config, os.environ[tokens.TOKEN_VARIABLE])
    except EbbtideError as error:
        if not isinstance(error, ConnectionError):  # A cluster that closed needs no report.
            print(f"ebbtide node {config.id}: {error}", file=sys.stderr)
        os._exit(1)
    os._exit(0 if ending.planned else 1)  # Skips a teardown that the machine would be paid for.
