"""Runs a client's state machine, and settles futures with what it decides."""

import contextlib
import logging
import mmap
import sys
import warnings
from collections.abc import Callable
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any

import msgspec

from ebbtide.client import inputs
from ebbtide.client.future import Future, mark
from ebbtide.client.machine import ClientMachine
from ebbtide.client.tasks import Dial, Fail, Release, Requeued, Settle, Submit, Task, Transfer, Warn
from ebbtide.client.values import Values
from ebbtide.model import messages as m
from ebbtide.model.errors import EbbtideError, SchedulingWarning
from ebbtide.model.machine import HEAD, Command, Peer
from ebbtide.wire import addresses, handshake
from ebbtide.wire.packing import pieces, unpack
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)

_MAP_ABOVE_BYTES = 4 * 1024 * 1024  # A mapping needs no clearing first, unlike a bytearray.


class ClientShell(Shell[ClientMachine]):
    def __init__(self, machine: ClientMachine, values: Values, address: str, token: str) -> None:
        super().__init__(machine)
        self.after_step: Callable[[], None] | None = None
        self.questions: dict[int, tuple[Future[Any], Any]] = {}
        self._values = values
        self._address = address
        self._token = token
        self._arriving: dict[Peer, dict[int, bytearray | mmap.mmap]] = {}

    def ask(self, question: m.Question, future: Future[Any], kind: Any) -> None:
        self.step()  # The head should know the demand that the question is about.
        self.questions[question.id] = future, kind
        if link := self.links.get(HEAD):
            link.send(question)

    def step(self) -> None:
        super().step()
        if self.after_step is not None:
            self.after_step()

    def received(self, peer: Peer, messages: list[Any]) -> None:
        for message in messages:
            match message:
                case m.Report():
                    if arriving := self._arriving.get(peer):
                        for done in message.done:
                            if done.outcome is not m.Outcome.SHORTENED:
                                large = arriving.pop(done.id, b"")
                                done.data = done.data or large  # type: ignore[assignment]
                case m.Piece(key, size, offset, data):
                    arriving = self._arriving.setdefault(peer, {})
                    if not offset:
                        arriving[key] = _allocate(size)
                    arriving[key][offset : offset + len(data)] = data
                case m.Output(stream, text):
                    _print(stream, text)
                case m.Answer(number, value, error):
                    future, kind = self.questions.pop(number)
                    if error is None:
                        future.settle(FINISHED, msgspec.convert(value, kind), None)
                    else:
                        future.fail(EbbtideError(error))
        super().received(peer, messages)

    def perform(self, command: Command) -> None:
        match command:
            case Settle(tasks, results):
                self._settle(tasks, results)
            case Submit(node, shape_id, tasks):
                if not mark([task.handle for task in tasks], PENDING, RUNNING):
                    tasks = [t for t in tasks if t.job is not None or not t.handle.cancelled()]
                if link := self.links.get(node):
                    link.send(m.Calls(shape_id, [task.call for task in tasks]))
            case Transfer(node, blob):
                if (link := self.links.get(node)) and len(blob.data) > m.INLINE_BYTES:
                    link.stream(pieces(blob.key, [blob.data]))
                elif link:
                    link.send(m.Value(blob.key, blob.data))
            case Release(node, keys):
                if link := self.links.get(node):  # Behind any of them that is still on its way.
                    link.stream(iter([m.Forget(keys)]))
            case Requeued(tasks):
                mark([t.handle for t in tasks if t.call.attempt == 1], RUNNING, PENDING)
            case Fail(task, error):
                inputs.fail(task, error)
            case Dial(node, address):
                self.spawn(self._dial(node, addresses.reachable(address, via=self._address)))
            case Warn(text):
                _warn(text)
            case _:
                self._arriving.pop(getattr(command, "peer", ""), None)
                super().perform(command)

    def _settle(self, tasks: list[Task], results: list[m.Done]) -> None:
        for task, done in zip(tasks, results, strict=True):
            handle = task.handle
            try:
                value = unpack(done.data)
            except BaseException as error:
                error.add_note("The task ran, but its result could not be unpickled here.")
                inputs.fail(task, error)
                continue
            if task.job is not None:
                handle.settle(task, value, bool(done.outcome))
            elif done.outcome:
                handle.fail(value.rebuild())
            else:
                if handle.blob is not None:  # Before the caller can see the value and change it.
                    with contextlib.suppress(Exception):  # The calls that need it will say.
                        self._values.fill(handle.blob, value)
                handle.settle(FINISHED, value, None)

    async def _dial(self, node: str, address: str) -> None:
        started = self.now()
        try:
            sock = await handshake.dial(address, self._token)
        except EbbtideError as error:
            self.machine.dial_failed(node, str(error), self.now())
        else:
            self.attach(sock, node)
            self.machine.connected(node, (self.now() - started) / 2)
        self.step()


def _allocate(size: int) -> bytearray | mmap.mmap:
    if size < _MAP_ABOVE_BYTES:
        return bytearray(size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _print(stream: int, text: bytes) -> None:
    with contextlib.suppress(Exception):  # A closed terminal must not fail the calls.
        file = sys.stdout if stream == 1 else sys.stderr
        file.write(text.decode(errors="replace"))
        file.flush()


def _warn(text: str) -> None:
    try:
        warnings.warn_explicit(text, SchedulingWarning, "ebbtide", 0)
    except SchedulingWarning:  # Warnings are errors here, but this thread has no caller to tell.
        log.warning(text)
