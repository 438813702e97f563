"""A connection on an event loop."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ebbtide.model.machine import ProtocolError
from ebbtide.model.messages import Message
from ebbtide.wire.backlog import Backlog, Data, close_all
from ebbtide.wire.channel import receive_with_files
from ebbtide.wire.frames import Parser, frame
from ebbtide.wire.regions import Region

log = logging.getLogger(__name__)

READ_BYTES = 1024 * 1024
# Past this much unsent data, whatever feeds the link is paused until it has all gone.
CONGESTED_BYTES = 4 * 1024 * 1024
# A peer that has read nothing for this long is stuck, and where that is allowed, is spooled for.
STUCK_S = 1.0
_CLOSE_GRACE_S = 10.0
_TLS_RECORD_BYTES = 16 * 1024
_WAITS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Link:
    """Sends at once when it can, and otherwise keeps what piles up, in order.

    Streams of large values go out only when nothing else is waiting, one piece at a time.
    """

    def __init__(
        self,
        sock: socket.socket,
        scratch: memoryview,
        on_messages: Callable[[list[Any]], None],
        on_close: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sock = sock
        self._fd = sock.fileno()
        self._scratch = scratch  # Shared by all the links of a loop.
        self._on_messages = on_messages
        self._on_close = on_close
        self._parser = Parser()
        self._files: deque[int] | None = None  # Those that have come with messages.
        self.local = sock.family == socket.AF_UNIX
        self._unsent = Backlog()
        self.may_spool = False
        self._stuck: asyncio.TimerHandle | None = None
        self._streams: deque[Iterator[Message]] = deque()
        self._paused_feeders: set[Link] = set()
        self._secure = isinstance(sock, ssl.SSLSocket)
        self._spliced: Link | None = None
        self._writing = False
        self._writable = True
        self._open = True
        self._reset = False
        sock.setblocking(False)
        self._loop.add_reader(self._fd, self.read)

    @classmethod
    def splice(cls, one: socket.socket, other: socket.socket, scratch: memoryview) -> None:
        """Pass bytes both ways, unopened, each no faster than the other side reads."""
        left: Link = cls(one, scratch, _ignore, lambda: right.close())
        right: Link = cls(other, scratch, _ignore, left.close)
        left._spliced, right._spliced = right, left

    def expect_files(self) -> None:
        """A peer on this machine sends large values as files."""
        self._files = deque() if self.local else None

    def take_file(self) -> Region:
        if not self._files:
            raise ProtocolError("a value came without its file; is this process out of files?")
        return Region(self._files.popleft())

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        self._send_bytes(frame(message), fds)

    def _send_bytes(self, data: Data, fds: Sequence[int] = ()) -> None:
        if not self._writable:
            return
        if not self._unsent:
            sent = self._write(data, fds)
            if sent == len(data) or not self._writable:
                return
            if sent:
                data, fds = memoryview(data)[sent:], ()
        self._unsent.add(data, fds)
        self._watch_writes(True)
        self._mind_congestion()

    def _mind_congestion(self) -> None:
        if self.may_spool and self._stuck is None and (self.congested or self._paused_feeders):
            self._stuck = self._loop.call_later(STUCK_S, self._spool)

    def _spool(self) -> None:
        self._unsent.begin_spooling()
        if not self.congested:
            self._resume_feeders()

    def _unstuck(self) -> None:
        if self._stuck is not None:
            self._stuck.cancel()
            self._stuck = None

    def stream(self, messages: Iterator[Message]) -> None:
        if self._writable:
            self._streams.append(messages)
            self._watch_writes(True)

    @property
    def unsent_bytes(self) -> int:
        return self._unsent.size

    @property
    def congested(self) -> bool:
        return self._unsent.size > CONGESTED_BYTES and not self._unsent.spooling

    def throttle(self, feeder: "Link") -> None:
        """Stop reading from `feeder` for as long as this link is congested."""
        if self.congested and feeder._open:
            self._paused_feeders.add(feeder)
            self._loop.remove_reader(feeder._fd)

    def read(self) -> bool:
        """Handle what has arrived. False if there was nothing."""
        found = self._read_once()
        # After a reset the loop calls this one last time, so read on to the end without it.
        while self._reset and self._open:
            if not self._read_once() and self._open:
                self._end()
        return found

    def _read_once(self) -> bool:
        if not self._open:
            return False
        try:
            if self._secure:
                size = self._read_records()
            elif self._files is None:
                size = self._sock.recv_into(self._scratch)
            else:
                size = receive_with_files(self._sock, self._scratch, self._files)
        except _WAITS:
            size = -1
        except OSError:
            size = 0
        if size and self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._reset = True
        try:
            if size > 0 and self._spliced is not None:
                self._spliced._send_bytes(bytes(self._scratch[:size]))
                self._spliced.throttle(self)
            elif size > 0 and (messages := self._parser.feed(self._scratch[:size])):
                self._on_messages(messages)
        except ProtocolError as error:
            log.warning("dropping a connection: %s", error)
            size = 0
        if not size:
            self._end()
        return size > 0

    def _read_records(self) -> int:
        """TLS gives one record at a time, and a full one means that more are likely."""
        size = got = self._sock.recv_into(self._scratch)
        try:
            while got == _TLS_RECORD_BYTES and size + got <= len(self._scratch):
                got = self._sock.recv_into(self._scratch[size:])
                size += got
        except OSError as error:
            self._reset |= not isinstance(error, _WAITS)
        return size

    def _end(self) -> None:
        self.abort()
        self._on_close()

    def close(self) -> None:
        """Stop reading now, and close once what was sent has been written."""
        self._streams.clear()
        if self._open and self._unsent:
            self._open = False
            self._loop.remove_reader(self._fd)
            self._loop.call_later(_CLOSE_GRACE_S, self.abort)
        else:
            self.abort()

    def abort(self) -> None:
        if self._sock.fileno() < 0:
            return
        self._open = False
        self._stop_writing()
        close_all(self._files or ())
        self._loop.remove_reader(self._fd)
        with contextlib.suppress(OSError):  # Tells the peer even if a forked child holds a copy.
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()

    def disown(self) -> None:
        """In a forked child: let go of the socket without disturbing the parent's use of it."""
        self._sock.close()

    def _write(self, data: Data, fds: Sequence[int]) -> int:
        sent = 0
        try:
            if fds:
                return socket.send_fds(self._sock, [data], fds)
            sent = self._sock.send(data)
            while self._secure and sent < len(data):  # One record at a time.
                sent += self._sock.send(memoryview(data)[sent:])
            return sent
        except _WAITS:
            return sent
        except OSError:
            # Reading goes on to the end: the peer's last words may still be unread.
            self._stop_writing()
            self._reset = True
            self._loop.call_soon(self.read)
            return 0

    def _flush(self) -> None:
        while self._unsent:
            if sent := self._write(*self._unsent.front()):
                self._unstuck()
            if not (sent and self._unsent.sent(sent)):
                self._mind_congestion()
                return
        self._resume_feeders()
        if not self._open:
            self.abort()
        elif not self._streams:
            self._watch_writes(False)
        elif (message := next(self._streams[0], None)) is None:
            self._streams.popleft()
        else:
            self.send(message)

    def _stop_writing(self) -> None:
        self._writable = False
        self._streams.clear()
        self._unsent.discard()
        self._unstuck()
        self._watch_writes(False)
        self._resume_feeders()

    def _resume_feeders(self) -> None:
        while self._paused_feeders:
            feeder = self._paused_feeders.pop()
            if feeder._open:
                self._loop.add_reader(feeder._fd, feeder.read)

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self._writing:
            self._loop.add_writer(self._fd, self._flush)
        elif self._writing and not wanted:
            self._loop.remove_writer(self._fd)
        self._writing = wanted


def _ignore(messages: list[Any]) -> None:
    pass
