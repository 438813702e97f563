"""The manager's end of `client.py`: starts it when needed, and matches answers to requests."""

import asyncio
import contextlib
import itertools
import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ebbtide.model.exits import describe_exit
from ebbtide.providers.base import LaunchRefused

SCRIPT = Path(__file__).with_name("client.py")
STDERR = 2


class Bridge:
    def __init__(self, python: str, hear: Callable[[dict[str, Any]], None]) -> None:
        """`hear` gets what Symphony says of a session unasked."""
        self._python, self._hear = python, hear
        self._starting = asyncio.Lock()
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}

    @property
    def running(self) -> bool:
        return self._writer is not None

    async def call(self, verb: str, **arguments: Any) -> Any:
        async with self._starting:
            writer = self._writer or await self._start()
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            writer.write(json.dumps([number, verb, arguments]).encode() + b"\n")
            answer = await self._waiting[number]
        finally:
            del self._waiting[number]
        if "refused" in answer:
            raise LaunchRefused(answer["refused"])
        if "failed" in answer:
            raise ConnectionError(answer["failed"])
        return answer["result"]

    async def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        if self._listener is not None:
            await self._listener

    async def _start(self) -> asyncio.StreamWriter:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_ready:
            reader, writer = await asyncio.open_connection(sock=ours)
            unless_ready.callback(writer.close)
            try:
                process = await asyncio.create_subprocess_exec(
                    self._python,
                    SCRIPT,
                    stdin=theirs.fileno(),
                    stdout=STDERR,
                    start_new_session=True,  # After Ctrl-C, it still has idle nodes to stop.
                )
            except OSError as error:
                raise LaunchRefused(f"cannot run client_python {self._python}: {error}") from None
            theirs.close()
            greeting = await reader.readline()
            if not greeting:
                ending = describe_exit(await process.wait())
                raise LaunchRefused(f"the Symphony client {ending} under {self._python}")
            if problem := json.loads(greeting):
                await process.wait()
                raise LaunchRefused(problem)
            unless_ready.pop_all()
        self._writer = writer
        self._listener = asyncio.create_task(self._listen(reader, writer, process))
        return writer

    async def _listen(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        process: asyncio.subprocess.Process,
    ) -> None:
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                message = json.loads(await reader.readuntil())
                if "number" in message:
                    self._answer(message["number"], message)
                else:
                    self._hear(message)
        writer.close()
        ending = describe_exit(await process.wait())
        self._writer = None
        for number in self._waiting:
            self._answer(number, {"failed": f"the Symphony client {ending}"})

    def _answer(self, number: int, answer: dict[str, Any]) -> None:
        if (future := self._waiting.get(number)) and not future.done():
            future.set_result(answer)
