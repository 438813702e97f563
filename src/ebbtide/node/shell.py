"""Runs a node's state machine: its connections, and its workers' processes, pipes and memory."""

import asyncio
import contextlib
import logging
import os
import socket
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct, field

from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.machine import Close, Exit, Peer, Send
from ebbtide.model.resources import MEMORY
from ebbtide.node import forkserver
from ebbtide.node.board import CALL, MAX_WORKERS, NOTICE, Board, Tickets
from ebbtide.node.machine import NodeMachine
from ebbtide.node.memory import Candidate, MemoryGuard
from ebbtide.node.records import (
    Begin,
    Discard,
    Dispatch,
    Fork,
    Kill,
    PostDraining,
    PostNotice,
    Revoke,
    Share,
    Unpack,
)
from ebbtide.wire import archives
from ebbtide.wire.link import Link
from ebbtide.wire.regions import MIN_REGION_BYTES, Region
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)

MEMORY_CHECK_EVERY_S = 0.1
_FOR_THE_SHELL = frozenset({m.Piece, m.Output, m.Value})
_OUTPUT_READ_BYTES = 64 * 1024


class Process(Struct):
    cell: int
    tickets: Tickets | None = None
    pipes: dict[int, int] = field(default_factory=dict)  # The stream that each one carries.
    pid: int | None = None
    regions: list[Region] = field(default_factory=list)  # Those that its actor was made from.


class NodeShell(Shell[NodeMachine]):
    def __init__(
        self,
        machine: NodeMachine,
        board: Board,
        server: socket.socket,
        guard: MemoryGuard,
        uploads: Path,
    ) -> None:
        super().__init__(machine)
        self._board = board
        self._guard = guard
        self._server = Link(server, self.scratch, self._from_server, self._server_died)
        self._processes: dict[str, Process] = {}
        self._free_cells = list(range(MAX_WORKERS))[::-1]
        self._arriving: dict[Peer, Region] = {}  # A peer sends one large value at a time.
        self._recipe_values: WeakValueDictionary[tuple[str, int], Region] = WeakValueDictionary()
        self._watching_memory = False
        self.effects |= {
            Dispatch: self._dispatch,
            Share: self._share,
            Begin: self._begin,
            Revoke: self._revoke,
            Fork: lambda command: self._fork(command.worker),
            Kill: lambda command: self._server.send(m.KillWorker(command.worker)),
            Unpack: lambda command: self.spawn(self._unpack(command, uploads)),
            Discard: lambda command: archives.discard(uploads, command.digest),
            PostDraining: lambda command: board.post_draining(command.draining),
            PostNotice: self._post_notice,
        }

    def drain(self) -> None:
        self.machine.drain.begin(None, self.now())
        self.step()

    def admit(self, sock: socket.socket, principal: Principal) -> Link:
        link = super().admit(sock, principal)
        link.expect_files()
        link.may_spool = True  # Or a stuck client would hold a CPU, or an actor that others share.
        return link

    def received(self, peer: Peer, messages: list[Any]) -> None:
        # Only large values and output need the shell; calls and results go straight through.
        if _FOR_THE_SHELL.isdisjoint(map(type, messages)):
            self.machine.receive(peer, messages, self.now())
            self.step()
        elif peer in self._processes:
            super().received(peer, [n for n in messages if not self._pass_on_file(peer, n)])
            if (feeder := self.links.get(peer)) and (client := self._audience(str(peer), messages)):
                client.throttle(feeder)
        else:
            for message in messages:
                self._from_client(peer, message)
            self.step()

    def _pass_on_file(self, worker: Peer, message: m.Message) -> bool:
        if type(message) is not m.Piece or message.data:
            return False
        result = self.links[worker].take_file()
        caller = self.machine.leases.owners.get(message.caller)
        if caller and caller.peer in self.links and self._takes_files(caller.id):
            self.links[caller.peer].send(message, [result.fd])
        return True

    def _takes_files(self, client: str) -> bool:
        owner = self.machine.leases.owners.get(client)
        return bool(owner and owner.attach and owner.attach.takes_files)

    def _audience(self, worker_id: str, messages: list[Any]) -> Link | None:
        worker, last = self.machine.pool.workers[worker_id], messages[-1]
        if type(last) is m.Piece and (caller := self.machine.leases.owners.get(last.caller)):
            peer = caller.peer
        else:
            peer = worker.holder.audience() if worker.holder else None
        return None if peer is None else self.links.get(peer)

    def _from_client(self, peer: Peer, message: m.Message) -> None:
        if type(message) is m.Piece:
            self._gather(peer, message)
        elif type(message) is m.Value and message.data is None:
            region = self.links[peer].take_file()
            self.machine.clients.stored(peer, message.key, region, len(region))
        else:
            self.machine.receive(peer, [message], self.now())

    def _gather(self, peer: Peer, piece: m.Piece) -> None:
        if not piece.offset:
            self._arriving[peer] = Region.create(piece.size)
        self._arriving[peer].write(piece.offset, [piece.data])
        if piece.offset + len(piece.data) == piece.size:
            self.machine.clients.stored(peer, piece.key, self._arriving.pop(peer), piece.size)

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

    def _begin(self, command: Begin) -> None:
        """Actors that are made from the same large value share one copy of it."""
        recipe = command.order.recipe
        for key, data in list(recipe.values.items()):
            if len(data) >= MIN_REGION_BYTES:
                if (region := self._recipe_values.get((recipe.creator, key))) is None:
                    region = self._recipe_values[recipe.creator, key] = Region.create(len(data))
                    region.write(0, [data])
                self._processes[command.worker].regions.append(region)
                self._share(Share(command.worker, recipe.creator, key, region))
                recipe.values[key] = b""
        self._send(Send(command.worker, command.order))

    def _share(self, command: Share) -> None:
        if link := self.links.get(command.worker):
            load = m.Load(command.caller, command.key, None, self._takes_files(command.caller))
            if isinstance(command.data, Region):
                link.send(load, [command.data.fd])
            else:
                load.data = command.data
                link.send(load)

    def _post_notice(self, command: PostNotice) -> None:
        if process := self._processes.get(command.worker):
            self._board.cell(process.cell)[NOTICE] = command.given

    def _revoke(self, command: Revoke) -> None:
        self.machine.revoked(command.worker, *self._take_back(command.worker, final=False))
        self.loop.call_soon(self.step)

    async def _unpack(self, upload: Unpack, folder: Path) -> None:
        try:
            await asyncio.to_thread(archives.unpack, upload.archive, folder, upload.digest)
        except Exception as error:  # Its calls go ahead, and say which import fails.
            log.warning("could not unpack an upload: %r", error)
        self.machine.unpacked(upload.digest, self.now())
        self.step()

    def _take_back(self, worker: str, final: bool) -> tuple[int, tuple[int, int] | None]:
        process = self._processes[worker]
        unstarted = process.tickets.revoke() if process.tickets else 0
        return unstarted, self._board.position(process.cell, final)

    def _fork(self, worker: str) -> None:
        cell = self._free_cells.pop() if self._free_cells else MAX_WORKERS
        process = self._processes[worker] = Process(cell)
        self._board.cell(cell)[CALL] = self._board.cell(cell)[NOTICE] = 0
        try:
            if cell == MAX_WORKERS:
                raise OSError(f"the node has {MAX_WORKERS:,} processes, which is the limit")
            with contextlib.ExitStack() as theirs:
                process.tickets = Tickets()
                ours, sock = socket.socketpair()
                fds = [theirs.enter_context(sock).fileno(), process.tickets.source]
                self.attach(ours, worker).expect_files()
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
        output = [m.Output(self._processes[worker].pipes[source], data)]
        client = self._audience(worker, output)
        if data:
            super().received(worker, output)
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
        if not self.machine.pool.workers[worker].killed:
            how = self._guard.explain(how)
        self.machine.ended(worker, how, *self._take_back(worker, final=True))
        if process.tickets is not None:
            process.tickets.close()
        if self._processes.pop(worker).cell < MAX_WORKERS:
            self._free_cells.append(process.cell)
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
                    w.id, pid, w.seat.shape.amount(MEMORY) if w.seat else 0, w.holder is not None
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
