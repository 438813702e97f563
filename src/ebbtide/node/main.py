"""A node's process, from start to exit. Providers run this module; people run `ebbtide node`."""

import asyncio
import logging
import os
import signal
import socket
import sys
from pathlib import Path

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
from ebbtide.wire import addresses, handshake, tls, tokens
from ebbtide.wire.frames import frame
from ebbtide.wire.limits import raise_file_limit
from ebbtide.wire.redial import Redialer

log = logging.getLogger(__name__)


def run(config: NodeConfig, token: str) -> Exit:
    raise_file_limit()
    board = Board()
    uploads = Path(
        os.environ.get("TMPDIR") or "/tmp", f"ebbtide-uploads-{os.urandom(8).hex()}"
    ).absolute()
    pid, server = forkserver.start(
        board, Habitat(",".join(config.heads), str(uploads)), config.preload
    )
    try:
        return uvloop.run(_serve(config, token, board, server, uploads))
    finally:
        server.close()
        os.waitpid(pid, 0)


async def _serve(
    config: NodeConfig, token: str, board: Board, server: socket.socket, uploads: Path
) -> Exit:
    heads = list(config.heads)
    head = await handshake.dial_any(heads, token)
    listener = addresses.listen(config.listen or _default_address(head, bool(config.advertise)))
    bound = addresses.of(listener)
    context, pin = tls.serving(tls.generate()) if _needs_tls(bound) else (None, "")
    address = bound
    if config.advertise:
        host, port = addresses.split(config.advertise, default_port=addresses.split(bound)[1])
        address = addresses.join(host, port)
    elif not addresses.is_loopback(head.getsockname()[0]):
        address = addresses.reachable(bound, via=addresses.of(head))
    # For the clients that tasks make.
    server.sendall(frame(Route("", addresses.reachable(bound, via="localhost"))))
    info = NodeInfo(config.id, config.type, config.total, config.labels, address, os.getpid(), pin)
    machine = NodeMachine(info, config.manager, device_ids(config.total))
    shell = NodeShell(machine, board, server, MemoryGuard(config.memory_limit), uploads)
    Redialer(shell, heads, token)
    shell.stop_on_errors()
    shell.attach(head, HEAD)
    shell.spawn(shell.serve(listener, context))

    def interrupt(number: signal.Signals) -> None:
        if number is signal.SIGINT and machine.tally is not None:
            shell.exit(Exit("it was interrupted twice", planned=False))
        elif machine.tally is None:
            log.info("draining: running calls will finish first (Ctrl-C stops them)")
            shell.drain()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    log.info("serving the cluster at %s on %s", heads[0], address)
    shell.step()
    try:
        return await shell.exited
    finally:
        await shell.close()


def _needs_tls(bound: str) -> bool:
    if bound.startswith("@"):
        return False
    return handshake.always_tls() or not addresses.is_loopback(addresses.split(bound)[0])


def _default_address(head: socket.socket, advertised: bool) -> str:
    """No more exposed than the head: the interface that it is reached from."""
    host = head.getsockname()[0]
    if sys.platform == "linux" and addresses.is_loopback(host) and not advertised:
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
