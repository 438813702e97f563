"""How a worker answers: results and exceptions as bytes, on a socket that threads share."""

import contextlib
import os
import pickle
import socket
import threading
from typing import Any

from ebbtide.model import messages as m
from ebbtide.model.errors import PayloadTooLarge
from ebbtide.model.habitat import Habitat
from ebbtide.node.output import Stream
from ebbtide.node.values import Values
from ebbtide.wire import failures
from ebbtide.wire.frames import frame
from ebbtide.wire.memory import SPARE_S, Memory
from ebbtide.wire.packing import ATOMS, PROTOCOL, SCALARS, Parts, is_flat, pieces


class Replies:
    def __init__(self, sock: socket.socket, habitat: Habitat) -> None:
        self.streams = (Stream(1, self.send), Stream(2, self.send))
        self.spares_expire_s: float | None = None
        self._memory = Memory()
        self._sock = sock
        self._habitat = habitat
        self._lock = threading.RLock()

    def send(self, message: m.Message) -> None:
        data = frame(message)
        with self._lock:
            self._sock.sendall(data)

    def conclude(self, message: m.Message) -> None:
        """Send the end of a call, after any line that it left unfinished."""
        out, err = self.streams
        if out.pending or err.pending:
            out.flush()
            err.flush()
        self.send(message)

    def disown(self) -> None:
        """In a child that a task forked: it must not speak for the worker."""
        self._sock.close()
        self._lock = threading.RLock()
        self._memory.close()
        for stream in self.streams:
            stream.detach_from_worker()

    def result(self, values: Values, caller: str, call: m.Call, result: Any) -> bytes:
        """The result's bytes, or none if it was so large that it has been sent ahead."""
        if (
            type(result) in SCALARS
            and len(data := pickle.dumps(result, PROTOCOL)) <= m.INLINE_BYTES
        ):
            return data
        try:
            packed = self.pack(values, result)
        except Exception as error:
            error.add_note("The call ran, but its result could not be sent back.")
            raise
        return self.deliver(values, caller, call, packed)

    def error(self, values: Values, caller: str, call: m.Call, error: BaseException) -> bytes:
        return self.deliver(
            values, caller, call, values.packer.pack(self.capture(values, error))[0]
        )

    def deliver(self, values: Values, caller: str, call: m.Call, packed: bytes | Parts) -> bytes:
        if isinstance(packed, bytes):
            return packed
        if not (values.takes_files and self._send_as_file(caller, call, packed)):
            for piece in pieces(call.id, packed.size, packed.chunks):
                piece.caller = caller
                self.send(piece)
        return b""

    def _send_as_file(self, caller: str, call: m.Call, packed: Parts) -> bool:
        """False if it is too small for that, or the system has no file to spare."""
        data = frame(m.Piece(call.id, packed.size, 0, memoryview(b""), caller))
        with self._lock, contextlib.suppress(OSError):
            if region := self._memory.share(packed):
                loan = region.lend()
                self._sock.sendall(data[socket.send_fds(self._sock, [data], [loan.fd]) :])
                if threading.current_thread() is threading.main_thread():  # Which expires them.
                    self._memory.recycle(region)
                    self.spares_expire_s = SPARE_S
                return True
        return False

    def drop_spares(self) -> None:
        with self._lock:
            self.spares_expire_s = SPARE_S if self._memory.expire() else None

    def pack(self, values: Values, result: Any) -> bytes | Parts:
        packed, _ = values.packer.pack(result)
        if isinstance(packed, Parts):
            packed.check("the result", self._habitat.max_payload)
        return packed

    def chunk(self, values: Values, results: list[Any], plain: bool) -> bytes | Parts:
        """The results of a `map`. The limit is on each, so only a chunk over it is looked into."""
        packed, _ = values.packer.pack((results, plain))
        if isinstance(packed, bytes) or packed.size <= self._habitat.max_payload:
            return packed
        for index, result in enumerate(results):
            try:
                if type(result) in ATOMS or is_flat(result):
                    self.pack(values, result)
            except PayloadTooLarge as error:
                plain, results[index] = False, self.capture(values, error)
        return values.packer.pack((results, plain))[0]

    def capture(self, values: Values, error: BaseException) -> failures.Failure:
        def pack(obj: Any) -> bytes:
            packed = self.pack(values, obj)
            return packed if isinstance(packed, bytes) else b"".join(packed.chunks)

        if isinstance(error, ModuleNotFoundError) and error.name:
            error.add_note(
                f"Node {self._habitat.node} cannot import {error.name}. Install it there or, "
                f"if it is your own code, send it with "
                f"Client(upload=[{error.name.partition('.')[0]!r}])."
            )
        values.as_caller()
        return failures.capture(error, f"node {self._habitat.node}, pid {os.getpid()}", pack)
