"""A node's process, from start to exit. Providers run this module; people run `ebbtide node`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec
import uvloop

from ebbtide.hardware.gpus import device_ids
from ebbtide.hardware.measure import Cgroups, usable_memory
from ebbtide.model.errors import ClusterUnavailable, EbbtideError
from ebbtide.model.habitat import Habitat
from ebbtide.model.launch import NodeConfig
from ebbtide.model.machine import HEAD, Exit
from ebbtide.model.messages import Listening
from ebbtide.model.nodes import NodeInfo
from ebbtide.model.provision import TIME_LEFT_VARIABLE, TRIAL_TOKEN_VARIABLE
from ebbtide.model.resources import MEMORY
from ebbtide.model.tether import MAX_REDIAL_S
from ebbtide.model.version import __version__
from ebbtide.node import forkserver
from ebbtide.node.board import Board
from ebbtide.node.machine import NodeMachine
from ebbtide.node.memory import MemoryGuard
from ebbtide.node.shell import NodeShell
from ebbtide.wire import addresses, handshake, tls, tokens
from ebbtide.wire.frames import frame
from ebbtide.wire.limits import keep_freed_memory, raise_file_limit
from ebbtide.wire.redial import Redialer

log = logging.getLogger(__name__)


def run(config: NodeConfig, token: str) -> Exit:
    raise_file_limit()
    keep_freed_memory()
    board = Board()
    uploads = Path(
        os.environ.get("TMPDIR") or "/tmp", f"ebbtide-uploads-{os.urandom(8).hex()}"
    ).absolute()
    pid, server = forkserver.start(board, Habitat(",".join(config.heads), str(uploads)), config)
    try:
        return uvloop.run(_serve(config, token, board, server, uploads))
    finally:
        server.close()
        os.waitpid(pid, 0)


async def _serve(
    config: NodeConfig, token: str, board: Board, server: socket.socket, uploads: Path
) -> Exit:
    heads = list(config.heads)
    started, time_left = time.monotonic(), os.environ.pop(TIME_LEFT_VARIABLE, None)
    head = await _reach(heads, token, started + config.patience_s)
    listener = addresses.listen(config.listen or _default_address(head, bool(config.advertise)))
    bound = addresses.of(listener)
    context, pin = tls.serving(tls.generate()) if _needs_tls(bound) else (None, "")
    address = bound
    if config.advertise:
        host, port = addresses.split(config.advertise, default_port=addresses.split(bound)[1])
        address = addresses.join(host, port)
    elif not addresses.is_loopback(head.getsockname()[0]):
        address = addresses.reachable(bound, via=addresses.of(head))
    server.sendall(frame(Listening(addresses.reachable(bound, via="localhost"), _host(address))))
    total, now = {MEMORY: usable_memory(Cgroups())} | config.total, time.monotonic()
    info = NodeInfo(
        config.id, config.type, total, config.labels, address, os.getpid(), pin, __version__
    )
    left = max(0.0, float(time_left) - (now - started)) if time_left else None
    machine = NodeMachine(info, config.manager, device_ids(total), now, left)
    shell = NodeShell(machine, board, server, MemoryGuard(config.memory_limit), uploads)
    Redialer(shell, heads, token)
    shell.stop_on_errors()
    shell.attach(head, HEAD)
    shell.spawn(shell.serve(listener, context))

    def interrupt(number: signal.Signals) -> None:
        if number is signal.SIGINT and machine.drain.final:
            shell.exit(Exit("it was interrupted twice", planned=False))
        elif not machine.drain.final:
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


async def _reach(heads: list[str], token: str, give_up_at: float) -> socket.socket:
    while time.monotonic() < give_up_at:
        with contextlib.suppress(ClusterUnavailable):
            return await handshake.dial_any(heads, token)
        await asyncio.sleep(MAX_REDIAL_S)
    return await handshake.dial_any(heads, token)


def _host(address: str) -> str:
    host = "127.0.0.1" if address.startswith("@") else addresses.split(address)[0]
    return socket.gethostname() if host in addresses.LOOPBACK_OF else host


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
    token = os.environ.pop(TRIAL_TOKEN_VARIABLE, None) or os.environ.get(tokens.TOKEN_VARIABLE, "")
    # The first process of a container would otherwise ignore this until it had joined.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        ending = run(config, token)
    except (EbbtideError, ValueError) as error:
        # A cluster on this machine that has closed needs no report.
        if config.patience_s or not isinstance(error, ConnectionError):
            print(f"ebbtide node {config.id}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    if config.patience_s:
        print(f"ebbtide node {config.id} stopped: {ending.reason}", file=sys.stderr, flush=True)
    os._exit(0 if ending.planned else 1)  # Skips a teardown that the machine would be paid for.
