"""The parent of every worker. It has no threads and no event loop, so forking is safe and quick.

It also outlives a node that is killed, for just long enough to kill that node's workers.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ebbtide.model import messages as m
from ebbtide.model.exits import describe_exit
from ebbtide.model.habitat import Habitat
from ebbtide.model.launch import NodeConfig
from ebbtide.node import strays
from ebbtide.node.board import Board
from ebbtide.wire import archives, tokens
from ebbtide.wire.channel import Channel
from ebbtide.wire.frames import frame

FDS_PER_WORKER = 4  # Its socket, its tickets, its stdout and its stderr.


def start(board: Board, habitat: Habitat, config: NodeConfig) -> tuple[int, socket.socket]:
    """Fork the server. Call this before any thread or event loop exists."""
    ours, theirs = socket.socketpair()
    pid = _fork(lambda: _Server(theirs, board, habitat).serve(config.preload, config.preload_after))
    theirs.close()
    return pid, ours


def kill_tree(pid: int) -> None:
    """A worker leads a process group, which holds the subprocesses that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _fork(child: Callable[[], None]) -> int:
    sys.stdout.flush()
    return os.fork() or _be(child)


def _be(child: Callable[[], None]) -> NoReturn:
    code = 1
    try:
        child()
        code = 0
    except ConnectionError:
        pass  # The node has gone.
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(code)


def _load(modules: list[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # So that collections in workers leave the inherited pages shared.


def _close_all_but(*keep: int) -> None:
    edges = [2, *sorted(keep), os.sysconf("SC_OPEN_MAX")]
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        os.closerange(low + 1, high)


class _Server:
    def __init__(self, sock: socket.socket, board: Board, habitat: Habitat) -> None:
        os.setsid()
        _close_all_but(sock.fileno())
        self._channel = Channel(sock)
        self._board = board
        self._habitat = habitat
        self._pids: dict[str, int] = {}
        self._workers: dict[int, str] = {}
        self._forks = 0
        self._strays = strays.Strays()
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It means "drain", and the node does that.

    def serve(self, preload: list[str], after_forks: int) -> None:
        tokens.scrub(tokens.TOKEN_VARIABLE)  # Tasks inherit it.
        _load(["ebbtide.node.worker"])  # While the node is joining.
        sock = self._channel.sock.fileno()
        try:
            while True:
                if preload and self._forks >= after_forks:
                    _load(preload)
                    preload = []
                if self._reap_or_wait_for(sock):
                    if (messages := self._channel.receive()) is None:
                        return
                    for message in messages:
                        self._obey(message)
        finally:
            for pid in self._workers:
                kill_tree(pid)
            for pid in self._workers:
                os.waitpid(pid, 0)
            archives.discard(Path(self._habitat.uploads))
            self._workers.clear()
            self._reap()
            while self._strays.kill_at:
                self._reap_or_wait_for()

    def _reap_or_wait_for(self, *fds: int) -> bool:
        """True if one of them can be read."""
        ready, _, _ = select.select([self._signals, *fds], [], [], self._strays.patience_s)
        if self._signals in ready:
            os.read(self._signals, 4096)
        if self._signals in ready or self._strays.patience_s == 0:
            self._reap()
        return any(fd in ready for fd in fds)

    def _obey(self, message: m.ForkWorker | m.KillWorker | m.Listening) -> None:
        if isinstance(message, m.Listening):
            self._habitat.node_address, self._habitat.host = message.address, message.host
            return
        if isinstance(message, m.KillWorker):
            if message.worker in self._pids:
                kill_tree(self._pids[message.worker])
            return
        fds = [self._channel.fds.popleft() for _ in range(FDS_PER_WORKER)]
        self._forks += 1
        try:
            pid = _fork(lambda: self._work(message.cell, *fds))
        except OSError as error:
            self._tell(m.WorkerEnded(message.worker, f"could not be started: {error}"))
        else:
            with contextlib.suppress(OSError):  # Here too, so that a kill cannot come first.
                os.setpgid(pid, pid)
            self._pids[message.worker], self._workers[pid] = pid, message.worker
            self._tell(m.WorkerForked(message.worker, pid))
        finally:
            for fd in fds:
                os.close(fd)

    def _work(self, cell: int, sock: int, tickets: int, stdout: int, stderr: int) -> None:
        from ebbtide.node.worker import Worker

        os.setpgid(0, 0)
        strays.mark()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Slurm and systemd give their notice to every process of a node, and calls must outlive it.
        # A handler, unlike SIG_IGN, does not pass to the programs that a task runs.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        _close_all_but(sock, tickets)
        Worker(socket.socket(fileno=sock), tickets, self._board, cell, self._habitat).serve()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if worker := self._workers.pop(pid, None):
                    kill_tree(pid)
                    del self._pids[worker]
                    how = describe_exit(os.waitstatus_to_exitcode(status))
                    self._tell(m.WorkerEnded(worker, how))
        self._strays.end(self._workers)

    def _tell(self, message: m.Message) -> None:
        self._channel.sock.sendall(frame(message))
