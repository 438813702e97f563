"""Runs a client's state machine, and settles futures with what it decides."""

import contextlib
import logging
import mmap
import os
import socket
import sys
import warnings
import weakref
from concurrent.futures._base import FINISHED
from typing import Any

import msgspec

from ebbtide.client import inputs
from ebbtide.client.future import Future, start, unstart
from ebbtide.client.groups import GroupView
from ebbtide.client.machine import ClientMachine
from ebbtide.client.tasks import Dial, Fail, Release, Requeued, Settle, Submit, Transfer, Warn
from ebbtide.client.trace import Trace
from ebbtide.client.values import Values
from ebbtide.model import errors
from ebbtide.model import messages as m
from ebbtide.model.errors import ClusterUnavailable, EbbtideError, SchedulingWarning
from ebbtide.model.machine import Close, Peer
from ebbtide.model.shape import root_of
from ebbtide.wire import addresses, handshake, huge_pages, memory
from ebbtide.wire.link import Link
from ebbtide.wire.packing import pieces, unpack
from ebbtide.wire.redial import Redialer
from ebbtide.wire.regions import Region
from ebbtide.wire.shell import Shell

log = logging.getLogger(__name__)

# Set it to 1 to send everything through the head, without first trying each node.
RELAY_VARIABLE = "EBBTIDE_RELAY"
DIRECT_S = 3.0
DIRECT_AFTER_RELAY_S = 0.5  # If one node could not be reached, the next probably cannot either.
POLL_S = 0.00025
_ONE_MESSAGE_BYTES = 1024 * 1024  # A larger value goes in pieces, so that it holds up no call.
_SKIP_AFTER_MISS = 16  # So that polling costs next to nothing where replies come later.


class ClientShell(Shell[ClientMachine]):
    def __init__(
        self, machine: ClientMachine, values: Values, heads: list[str], token: str, pickles: bool
    ) -> None:
        super().__init__(machine)
        self.questions: dict[int, tuple[Future[Any], Any]] = {}
        self.groups: weakref.WeakValueDictionary[str, GroupView] = weakref.WeakValueDictionary()
        self.traces: set[Trace] = set()
        self._values = values
        self.redialer = Redialer(self, heads, token, pickles)
        self._direct_s = DIRECT_S
        self._polls_to_skip = 0
        self._arriving: dict[Peer, dict[int, bytearray | mmap.mmap]] = {}
        self.effects |= {
            Submit: self._submit,
            Settle: self._settle,
            Transfer: self._transfer,
            Release: self._release,
            Requeued: lambda command: unstart(command.tasks),
            Fail: lambda command: inputs.fail(command.task, command.error),
            Dial: lambda command: self.spawn(self._dial(command)),
            Warn: lambda command: _warn(command.text),
        }

    def received(self, peer: Peer, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is not m.Report or self._arriving.get(peer):
                self._inspect(peer, message)
        self.machine.receive(peer, messages, self.now())
        self.step()

    def _inspect(self, peer: Peer, message: m.Message) -> None:
        """Deal with what is not for the machine: large results, output and answers."""
        if type(message) is m.Answer:
            future, kind = self.questions.pop(message.id)
            if message.error is None:
                future.settle(FINISHED, kind and msgspec.convert(message.value, kind), None)
            else:
                future.fail(getattr(errors, message.error_type)(message.error))
        elif type(message) is m.GroupAt or type(message) is m.Ended:
            if group := self.groups.get(message.resident):
                group.hear(message)
        elif type(message) is m.Output:
            _print(message.stream, message.data)
        elif type(message) is m.Piece:
            arriving, offset = self._arriving.setdefault(peer, {}), message.offset
            if not message.data:
                arriving[message.key] = memory.adopt(self.links[peer].take_file())
                return
            if not offset:
                arriving[message.key] = huge_pages.allocate(message.size)
            arriving[message.key][offset : offset + len(message.data)] = message.data
        elif type(message) is m.Report:
            for done in message.done:
                if done.outcome is not m.Outcome.SHORTENED:
                    large = self._arriving[peer].pop(done.id, b"")
                    done.data = done.data or large  # type: ignore[assignment]

    def hang_up(self, command: Close) -> None:
        self._arriving.pop(command.peer, None)
        super().hang_up(command)

    def _submit(self, command: Submit) -> None:
        if link := self.links.get(command.node):
            link.send(m.Calls(command.shape_id, start(command.tasks)))
            if command.brief:
                self.loop.call_soon(self._await_reply, link)

    def _await_reply(self, link: Link) -> None:
        """Poll for a moment. A CPU that goes idle takes longer to wake than a brief call runs."""
        if self._polls_to_skip:
            self._polls_to_skip -= 1
            return
        until = self.now() + POLL_S
        while not link.read():
            if self.now() > until:
                self._polls_to_skip = _SKIP_AFTER_MISS
                return
            os.sched_yield()

    def _transfer(self, command: Transfer) -> None:
        link, blob = self.links.get(command.node), command.value
        if link is None:
            return
        if link.local and isinstance(blob.data, Region):
            loan = blob.data.lend()
            link.send(m.Value(blob.key, None), [loan.fd])
        elif blob.size < _ONE_MESSAGE_BYTES:
            link.send(m.Value(blob.key, bytes(blob)))
        else:
            chunks = memory.read(blob.data.lend()) if isinstance(blob.data, Region) else [blob.data]
            link.stream(pieces(blob.key, blob.size, chunks))

    def _release(self, command: Release) -> None:
        if link := self.links.get(command.node):  # Behind any that is still on its way there.
            link.stream(iter([m.Forget(command.keys)]))

    def _settle(self, command: Settle) -> None:
        for trace in self.traces:
            trace.add(command, self.now())
        for task, done in zip(command.tasks, command.results, strict=True):
            handle = task.handle
            try:
                value = unpack(done.data)
            except BaseException as error:
                error.add_note("The call ran, but its result could not be unpickled here.")
                inputs.fail(task, error)
                continue
            if done.outcome:
                inputs.fail(task, value.rebuild())
            elif task.job is not None:
                handle.settle(task, *value)
            else:
                if handle.blob is not None:  # Before the caller can see the value and change it.
                    with contextlib.suppress(Exception):  # The calls that need it will say.
                        self._values.fill(handle.blob, value)
                handle.settle(FINISHED, value, None)

    async def _dial(self, command: Dial) -> None:
        try:
            sock, round_trip_s = await self._reach(command)
        except EbbtideError as error:
            self.machine.links.dial_failed(command.node, str(error), self.now())
        else:
            link = self.attach(sock, command.node)
            link.expect_files()
            self.machine.connected(command.node, round_trip_s, self.now(), link.local)
        self.step()

    async def _reach(self, node: Dial) -> tuple[socket.socket, float]:
        """Directly if that works, and otherwise through the head."""
        head, started = self.redialer.addresses[0], self.now()
        failure: EbbtideError = ClusterUnavailable("it cannot be reached")
        if os.environ.get(RELAY_VARIABLE) != "1":
            try:
                address, patience = addresses.reachable(node.address, via=head), self._direct_s
                sock = await handshake.dial(address, node.token, timeout_s=patience)
                return sock, (self.now() - started) / 3
            except EbbtideError as error:
                failure, started = error, self.now()
        try:
            errand = f"{node.node} {root_of(self.machine.id)}"
            sock = await handshake.dial(head, self.redialer.token, errand=errand)
        except EbbtideError:
            self._direct_s = DIRECT_S
            raise ClusterUnavailable(f"{failure}, and the head could not relay to it") from None
        self._direct_s = DIRECT_AFTER_RELAY_S
        return sock, (self.now() - started) / 3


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
