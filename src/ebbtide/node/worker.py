"""The process that runs user code. It blocks on a socket and has no event loop or threads.

Each result is written as soon as it is ready, so a crash can cost only the call that was running.
"""

import asyncio
import importlib
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import CoroutineType
from typing import Any

from ebbtide.hardware import gpus
from ebbtide.model import messages as m
from ebbtide.model.habitat import Habitat
from ebbtide.node import context
from ebbtide.node.actor import Actor
from ebbtide.node.board import CALL, CUTOFF, ITEM, TICKET_BYTES, Board, ticket
from ebbtide.node.replies import Replies
from ebbtide.node.values import Values
from ebbtide.wire import archives, references
from ebbtide.wire.channel import Channel
from ebbtide.wire.packing import ATOMS, is_flat, seal, unpack
from ebbtide.wire.regions import Region

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_RETURNED, _RAISED = m.Outcome.RETURNED, m.Outcome.RAISED
_clock = time.monotonic


class Worker:
    def __init__(
        self, sock: socket.socket, tickets: int, board: Board, cell: int, habitat: Habitat
    ) -> None:
        self._channel = Channel(sock)
        self._tickets = tickets
        self._ticket = b""  # Taken, but for a batch that has not been reached yet.
        self._cell = board.cell(cell)
        self._habitat = context.habitat = habitat
        self._context = context.current = context.Context(habitat, board, cell)
        self._replies = Replies(sock, habitat)
        self._values: defaultdict[str, Values] = defaultdict(Values)  # By caller.
        self._actor: Actor | None = None
        self._pid = os.getpid()
        self._own_path = list(sys.path)
        sys.stdout, sys.stderr = (stream.as_text() for stream in self._replies.streams)
        os.register_at_fork(after_in_child=self._disown)

    def serve(self) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            m.Work: self._work,
            m.Load: self._load,
            m.Unload: self._unload,
            m.Setup: self._set_up,
            m.StartActor: self._start_actor,
            m.PackActor: lambda order: self._actor.pack(order) if self._actor else None,
        }
        replies = self._replies
        while (messages := self._channel.receive(replies.spares_expire_s)) is not None:
            if replies.spares_expire_s:
                replies.drop_spares()
            messages.reverse()
            while messages:  # Each is dropped once handled, since one may be large.
                handlers[type(messages[-1])](messages.pop())

    def _load(self, load: m.Load) -> None:
        values = self._values[load.caller]
        values.takes_files = load.takes_files
        values.store(load.key, load.data or Region(self._channel.fds.popleft()))

    def _unload(self, unload: m.Unload) -> None:
        if unload.keys is None:
            self._values.pop(unload.caller, None)
            references.here.load = None
        else:
            self._values[unload.caller].forget(unload.keys)

    def _set_up(self, setup: m.Setup) -> None:
        environment, habitat = setup.environment, self._habitat
        digest = habitat.upload = environment.upload
        uploaded = archives.import_paths(Path(habitat.uploads), digest) if digest else []
        if not habitat.node:
            os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(setup.threads)))
            if setup.gpu_ids is not None:
                os.environ[gpus.VISIBLE] = ",".join(setup.gpu_ids)
                self._context.gpu_ids = [int(n) if n.isdigit() else n for n in setup.gpu_ids]
            name = os.path.basename(os.fsdecode(environment.cwd))
            folders = [
                Path(os.fsdecode(environment.cwd)),
                *(path for path in uploaded if path.name == name),
                *uploaded[:1],
            ]
            if usable := [folder for folder in folders if os.access(folder, os.X_OK)]:
                os.chdir(usable[0])
        habitat.node, habitat.worker, habitat.root = setup.node, setup.worker, setup.root
        habitat.max_payload, habitat.terms = environment.max_payload, setup.terms
        sys.path[:] = dict.fromkeys(
            [*map(str, uploaded), *map(os.fsdecode, environment.path), *self._own_path]
        )
        importlib.invalidate_caches()

    def _start_actor(self, order: m.StartActor) -> None:
        self._habitat.seat = order.seat or self._habitat.seat
        self._actor = Actor(self._replies, self._habitat, self._values)
        self._actor.start(order)

    def _disown(self) -> None:
        self._replies.disown()
        self._habitat.worker, self._habitat.settle = "", None

    def _work(self, work: m.Work) -> None:
        if work.seat is not None:
            self._habitat.seat = work.seat
        expected, tickets = ticket(work.batch), self._tickets
        values, run = self._values[work.caller], self._actor.run if self._actor else self._run
        references.here.load = values.load
        for call in work.calls:
            try:
                self._ticket = self._ticket or os.read(tickets, TICKET_BYTES)
            except BlockingIOError:
                return
            if self._ticket != expected:
                return  # The rest of this batch was taken back.
            self._ticket = b""
            run(values, work.caller, call)

    def _run(self, values: Values, caller: str, call: m.Call) -> None:
        started, habitat, replies = _clock(), self._habitat, self._replies
        outcome, items = _RETURNED, 0
        self._context.attempt = call.attempt
        try:
            function = values.function(call.function)
            arguments = unpack(call.payload)
            if call.timeout_s:
                replies.send(m.Started())
            if call.span is None:
                args, kwargs = arguments
                result = function(*args, **kwargs) if kwargs else function(*args)
                if type(result) is CoroutineType:
                    result = asyncio.run(result)
                data = replies.result(values, caller, call, result)
            else:
                results, plain = self._run_chunk(values, call, function, *arguments)
                items = len(results)
                data = replies.deliver(values, caller, call, replies.chunk(values, results, plain))
        except BaseException as error:
            outcome, data = _RAISED, replies.error(values, caller, call, error)
            items = call.span[1] - call.span[0] if call.span else 0
        if habitat.settle is not None:
            habitat.settle(outcome is _RETURNED)
        habitat.answered += 1
        replies.conclude(
            m.Done(call.id, outcome, data, _clock() - started, items, "", started, self._pid)
        )

    def _run_chunk(
        self,
        values: Values,
        call: m.Call,
        function: Callable[..., Any],
        block: list[Any],
        star: bool,
    ) -> tuple[list[Any], bool]:
        """The results, and whether all are plain values rather than sealed ones or failures."""
        plain, cell, clock = True, self._cell, _clock
        results: list[Any] = []
        cutoff = clock() + call.cutoff_s
        cell[ITEM], cell[CUTOFF] = 0, cutoff
        cell[CALL] = call.id
        for index, item in enumerate(block[slice(*call.span or ())]):
            cell[ITEM] = index
            if clock() > cutoff and index:
                break
            try:
                if type(item) is list:
                    item = unpack(item[0])
                result = function(*item) if star else function(item)
                if type(result) not in ATOMS and not is_flat(result):
                    result = asyncio.run(result) if type(result) is CoroutineType else result
                    plain, result = False, seal(self._replies.pack(values, result))
            except BaseException as error:
                plain, result = False, self._replies.capture(values, error)
            results.append(result)
        cell[CALL] = 0
        return results, plain
