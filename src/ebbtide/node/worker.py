"""The process that runs user code. It blocks on a socket and has no event loop or threads.

Each result is written as soon as it is ready, so a crash can cost only the call that was running.
"""

import importlib
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ebbtide.model import messages as m
from ebbtide.node import context
from ebbtide.node.board import CALL, CUTOFF, ITEM, TICKET_BYTES, Board, ticket
from ebbtide.node.output import Stream
from ebbtide.node.values import Values
from ebbtide.wire import failures, references
from ebbtide.wire.channel import Channel
from ebbtide.wire.frames import frame
from ebbtide.wire.packing import PROTOCOL, SCALARS, Parts, pieces, unpack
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
    def __init__(self, sock: socket.socket, tickets: int, board: Board, cell: int) -> None:
        self._channel = Channel(sock)
        self._tickets = tickets
        self._ticket = b""  # Taken, but for a batch that has not been reached yet.
        self._cell = board.cell(cell)
        self._sending = threading.RLock()  # A task's own threads may print.
        self._values = Values()
        self._context = context.current = context.Context(board)
        self._streams = (Stream(1, self._send), Stream(2, self._send))
        self._own_path = list(sys.path)
        self._max_payload = 0
        references.loader = self._values.load
        sys.stdout, sys.stderr = (stream.as_text() for stream in self._streams)
        os.register_at_fork(after_in_child=self._disown)

    def serve(self) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            m.Work: self._work,
            m.Load: self._load,
            m.Forget: lambda forget: self._values.forget(forget.keys),
            m.Setup: self._set_up,
        }
        while (messages := self._channel.receive()) is not None:
            for message in messages:
                handlers[type(message)](message)

    def _load(self, load: m.Load) -> None:
        self._values.store(load.key, load.data or Region(self._channel.fds.popleft()))

    def _set_up(self, setup: m.Setup) -> None:
        environment = setup.environment
        if not self._context.node_id:
            os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(setup.threads)))
            if os.access(environment.cwd, os.X_OK):
                os.chdir(environment.cwd)
        self._context.node_id, self._max_payload = setup.node, environment.max_payload
        sys.path[:] = dict.fromkeys([*environment.path, *self._own_path])
        importlib.invalidate_caches()

    def _disown(self) -> None:
        """In a child that a task forked: it must not speak for the worker."""
        self._channel.sock.close()
        self._sending = threading.RLock()
        for stream in self._streams:
            stream.detach_from_worker()

    def _send(self, message: m.Message) -> None:
        data = frame(message)
        with self._sending:
            self._channel.sock.sendall(data)

    def _work(self, work: m.Work) -> None:
        if work.shape is not None:
            self._context.shape = work.shape
        expected, tickets = ticket(work.batch), self._tickets
        out, err = self._streams
        for call in work.calls:
            try:
                self._ticket = self._ticket or os.read(tickets, TICKET_BYTES)
            except BlockingIOError:
                return
            if self._ticket != expected:
                return  # The rest of this batch was taken back.
            self._ticket = b""
            done = self._run(call)
            if out.pending or err.pending:
                out.flush()
                err.flush()
            self._send(done)

    def _run(self, call: m.Call) -> m.Done:
        started = _clock()
        outcome, span = _RETURNED, call.span
        items = span[1] - span[0] if span else 0
        self._context.attempt = call.attempt
        try:
            function = self._values.load(call.function)
            arguments = unpack(call.payload)
            if call.timeout_s:
                self._send(m.Started())
            if span is None:
                args, kwargs = arguments
                result = function(*args, **kwargs) if kwargs else function(*args)
            else:
                outcome, result = self._run_chunk(call, function, *arguments)
                items = len(result)
            if type(result) in SCALARS:
                data = pickle.dumps(result, PROTOCOL)
            else:
                outcome, data = self._pack_result(call, outcome, result)
        except BaseException as error:
            failure = self._capture(error)
            outcome, data = _RAISED, self._deliver(call, [failure] * items if span else failure)
        return m.Done(call.id, outcome, data, _clock() - started, items)

    def _run_chunk(
        self, call: m.Call, function: Callable[..., Any], block: list[Any], star: bool
    ) -> tuple[m.Outcome, list[Any]]:
        outcome, cell, clock = _RETURNED, self._cell, _clock
        results: list[Any] = []
        cutoff = clock() + call.cutoff_s
        cell[ITEM], cell[CUTOFF] = 0, cutoff
        cell[CALL] = call.id
        for index, item in enumerate(block[slice(*call.span or ())]):
            cell[ITEM] = index
            if clock() > cutoff and index:
                break
            try:
                results.append(function(*item) if star else function(item))
            except BaseException as error:
                outcome = _RAISED
                results.append(self._capture(error))
        cell[CALL] = 0
        return outcome, results

    def _pack_result(
        self, call: m.Call, outcome: m.Outcome, result: Any
    ) -> tuple[m.Outcome, bytes]:
        try:
            return outcome, self._deliver(call, result, self._max_payload)
        except Exception as error:
            if call.span is None:
                error.add_note("The task ran, but its result could not be sent back.")
                raise
        return _RAISED, self._deliver(call, [self._sendable(item) for item in result])

    def _sendable(self, result: Any) -> Any:
        try:
            self._pack(result, self._max_payload)
        except Exception as error:
            return self._capture(error)
        return result

    def _pack(self, result: Any, limit: int | None) -> bytes | Parts:
        packed, _ = self._values.packer.pack(result)
        if isinstance(packed, Parts) and limit is not None:
            packed.check("the result", limit)
        return packed

    def _deliver(self, call: m.Call, result: Any, limit: int | None = None) -> bytes:
        """The result's bytes, or none if it was so large that it has been sent in pieces."""
        packed = self._pack(result, limit)
        if isinstance(packed, bytes):
            return packed
        for piece in pieces(call.id, packed.chunks):
            self._send(piece)
        return b""

    def _capture(self, error: BaseException) -> failures.Failure:
        def pack(obj: Any) -> bytes:
            packed = self._pack(obj, self._max_payload)
            return packed if isinstance(packed, bytes) else b"".join(packed.chunks)

        self._values.as_caller()
        return failures.capture(error, f"node {self._context.node_id}, pid {os.getpid()}", pack)
