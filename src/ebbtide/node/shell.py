"""Runs a node's state machine: its connections, and its workers' processes, pipes and memory."""

import asyncio
import contextlib
import os
import socket
from typing import Any

from msgspec import Struct, field

from ebbtide.model import messages as m
from ebbtide.model.machine import Close, Exit, Peer
from ebbtide.model.resources import MEMORY
from ebbtide.node import forkserver
from ebbtide.node.board import CALL, MAX_WORKERS, Board, Tickets
from ebbtide.node.machine import NodeMachine
from ebbtide.node.memory import Candidate, MemoryGuard
from ebbtide.node.records import Dispatch, Fork, Kill, PostDraining, Revoke, Share
from ebbtide.wire.link import Link
from ebbtide.wire.regions import Region
from ebbtide.wire.shell import Shell

MEMORY_CHECK_EVERY_S = 0.1
_OUTPUT_READ_BYTES = 64 * 1024


class Process(Struct):
    cell: int
    tickets: Tickets | None = None
    pipes: dict[int, int] = field(default_factory=dict)  # The stream that each one carries.
    pid: int | None = None


class NodeShell(Shell[NodeMachine]):
    def __init__(
        self, machine: NodeMachine, board: Board, server: socket.socket, guard: MemoryGuard
    ) -> None:
        super().__init__(machine)
        self._board = board
        self._guard = guard
        self._server = Link(server, self.scratch, self._from_server, self._server_died)
        self._processes: dict[str, Process] = {}
        self._free_cells = list(range(MAX_WORKERS))[::-1]
        self._arriving: dict[Peer, Region] = {}  # A peer sends one large value at a time.
        self._watching_memory = False
        self.effects |= {
            Dispatch: self._dispatch,
            Share: self._share,
            Revoke: self._revoke,
            Fork: lambda command: self._fork(command.worker),
            Kill: lambda command: self._server.send(m.KillWorker(command.worker)),
            PostDraining: lambda _: board.post_draining(),
        }

    def drain(self) -> None:
        self.machine.drain(None, self.now())
        self.step()

    def received(self, peer: Peer, messages: list[Any]) -> None:
        # Only large values and output need the shell; calls and results go straight through.
        kinds = {*map(type, messages)}
        if m.Piece in kinds and peer not in self._processes:
            for message in messages:
                if type(message) is m.Piece:
                    self._gather(peer, message)
            messages = [message for message in messages if type(message) is not m.Piece]
        self.machine.receive(peer, messages, self.now())
        self.step()
        if (m.Piece in kinds or m.Output in kinds) and (feeder := self.links.get(peer)):
            client = self._client_of(peer)
            if client is not None:
                client.throttle(feeder)

    def _client_of(self, worker_id: Peer) -> Link | None:
        worker = self.machine.pool.workers.get(str(worker_id))
        return (
            None
            if worker is None or worker.owner.peer is None
            else self.links.get(worker.owner.peer)
        )

    def _gather(self, peer: Peer, piece: m.Piece) -> None:
        if not piece.offset:
            self._arriving[peer] = Region.create(piece.size)
        self._arriving[peer].write(piece.offset, piece.data)
        if piece.offset + len(piece.data) == piece.size:
            self.machine.stored(peer, piece.key, self._arriving.pop(peer))

    def closed(self, peer: Peer) -> None:
        self._arriving.pop(peer, None)
        if peer in self._processes:  # Dead, or of no use. The fork server will say how it ended.
            self.links.pop(peer, None)
            self.loop.call_later(0.1, self._server.send, m.KillWorker(str(peer)))
        else:
            super().closed(peer)

    def hang_up(self, command: Close) -> None:
        self._arriving.pop(command.peer, None)
        super().hang_up(command)

    def _dispatch(self, command: Dispatch) -> None:
        work = command.work
        if tickets := self._processes[command.worker].tickets:
            tickets.issue(work.batch, len(work.calls))
        if link := self.links.get(command.worker):
            link.send(work)

    def _share(self, command: Share) -> None:
        if link := self.links.get(command.worker):
            if isinstance(command.data, Region):
                link.send(m.Load(command.key, None), [command.data.fd])
            else:
                link.send(m.Load(command.key, command.data))

    def _revoke(self, command: Revoke) -> None:
        self.machine.revoked(command.worker, *self._take_back(command.worker, final=False))
        self.loop.call_soon(self.step)

    def _take_back(self, worker: str, final: bool) -> tuple[int, tuple[int, int] | None]:
        process = self._processes[worker]
        unstarted = process.tickets.revoke() if process.tickets else 0
        return unstarted, self._board.position(process.cell, final)

    def _fork(self, worker: str) -> None:
        process = self._processes[worker] = Process(self._free_cells.pop())
        self._board.cell(process.cell)[CALL] = 0
        try:
            with contextlib.ExitStack() as theirs:
                process.tickets = Tickets()
                ours, sock = socket.socketpair()
                fds = [theirs.enter_context(sock).fileno(), process.tickets.source]
                self.attach(ours, worker)
                for stream in (1, 2):
                    source, sink = os.pipe()
                    theirs.callback(os.close, sink)
                    fds.append(sink)
                    process.pipes[source] = stream
                    os.set_blocking(source, False)
                    self._watch_pipe(worker, source)
                self._server.send(m.ForkWorker(worker, process.cell), fds)
        except OSError as error:
            self.loop.call_soon(self._ended, worker, f"could not be started: {error}")
        if not self._watching_memory:
            self._watching_memory = True
            self.spawn(self._watch_memory())

    def _watch_pipe(self, worker: str, source: int) -> None:
        if worker in self._processes:
            self.loop.add_reader(source, self._read_pipe, worker, source)

    def _read_pipe(self, worker: str, source: int) -> None:
        """Output from native code and subprocesses, which bypasses `sys.stdout`."""
        try:
            data = os.read(source, _OUTPUT_READ_BYTES)
        except BlockingIOError:
            return
        client = self._client_of(worker)
        if data and client is not None:
            client.send(m.Output(self._processes[worker].pipes[source], data))
        if not data or (client is not None and client.congested):
            self.loop.remove_reader(source)
            if data:
                self.loop.call_later(0.05, self._watch_pipe, worker, source)

    def _from_server(self, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, m.WorkerForked):
                self._processes[message.worker].pid = message.pid
            else:
                self._ended(message.worker, message.how)

    def _ended(self, worker: str, how: str) -> None:
        process = self._processes[worker]
        while (link := self.links.get(worker)) and link.read():
            pass
        if link := self.links.pop(worker, None):
            link.abort()
        for source in process.pipes:
            self._read_pipe(worker, source)
            self.loop.remove_reader(source)
            os.close(source)
        self.machine.ended(worker, how, *self._take_back(worker, final=True))
        if process.tickets is not None:
            process.tickets.close()
        self._free_cells.append(self._processes.pop(worker).cell)
        self.step()

    def _server_died(self) -> None:
        for process in self._processes.values():
            if process.pid is not None:
                forkserver.kill_tree(process.pid)
        self.exit(Exit("its fork server died", planned=False))

    async def _watch_memory(self) -> None:
        while self._processes:
            # With many workers a check takes longer, so it is made less often.
            await asyncio.sleep(MEMORY_CHECK_EVERY_S * (1 + len(self._processes) / 50))
            workers = self.machine.pool.workers.values()
            if any(worker.killed for worker in workers):
                continue  # Memory is about to be freed.
            candidates = [
                Candidate(
                    w.id, pid, dict(w.shape.needs if w.shape else ()).get(MEMORY, 0), bool(w.sent)
                )
                for w in workers
                if (pid := self._processes[w.id].pid)
            ]
            if victim := self._guard.victim(candidates):
                self.machine.out_of_memory(*victim)
                self.step()
        self._watching_memory = False

    async def close(self) -> None:
        await super().close()
        self._server.abort()
