"""A virtual clock, processes that can pause and crash, and connections that delay and drop."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ebbtide.model.credentials import Token
from ebbtide.model.machine import HEAD, NEVER, Close, Command, Exit, Machine, Peer, Send
from ebbtide.model.messages import Message
from ebbtide.model.tether import DialHead
from ebbtide.wire.frames import Parser, frame

M = TypeVar("M", bound=Machine)
Action = Callable[[], object]

# Two passes never happen at the same instant, and a machine that spins is found out.
_PASS_S = 1e-6
_MAX_EVENTS_PER_SECOND = 50_000


class Network:
    def __init__(self, seed: int, latency_s: float) -> None:
        self.random = random.Random(seed)
        self.now = 0.0
        self.latency_s = latency_s
        self.listeners: dict[str, Process[Any]] = {}
        self.history: deque[tuple[float, str, object]] = deque(maxlen=200)
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Action) -> None:
        heapq.heappush(self._events, (max(moment, self.now), next(self._order), action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Move time forward. True as soon as `until` holds."""
        end, second, count = self.now + seconds, int(self.now), 0
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, action = heapq.heappop(self._events)
            action()
            second, count = int(self.now), count + 1 if int(self.now) == second else 0
            assert count < _MAX_EVENTS_PER_SECOND, "a livelock: events without end"
        return True

    def delay(self) -> float:
        spike = 20 if self.random.random() < 0.01 else 1
        return self.latency_s * spike * self.random.uniform(0.2, 1.8)

    def connect(self, dialer: "Process[Any]", peer: Peer, address: str, token: str) -> bool:
        listener, credential = self.listeners.get(address), Token.parse(token)
        if listener is None or not listener.alive:
            return False
        known = listener.machine.authenticate(credential.id)
        if known is None or known[0] != credential.verifier:
            return False
        near, far = End(dialer, peer), End(listener, next(self._order))
        near.other, far.other = far, near
        listener.machine.admitted(far.peer, known[1])
        return True


class End:
    """One end of a connection. Messages arrive in order, through the real encoding."""

    other: "End"

    def __init__(self, process: "Process[Any]", peer: Peer) -> None:
        self.process = process
        self.peer = peer
        self.open = True
        self.mute = False  # A one-way partition: from now on, nothing that it sends arrives.
        self._clear_at = 0.0
        process.ends[peer] = self

    def send(self, message: Message) -> None:
        if not self.mute:
            self.other.arrive(bytes(frame(message)))

    def arrive(self, data: bytes | None) -> None:
        network = self.process.network
        self._clear_at = max(self._clear_at, network.now + network.delay())
        network.at(self._clear_at, partial(self.process.happen, self._deliver, data))

    def _deliver(self, data: bytes | None) -> None:
        if not self.open:
            return
        if data is None:
            self.close()
            self.process.machine.disconnected(self.peer, self.process.network.now)
        else:
            self.process.received(self.peer, Parser().feed(memoryview(data)))

    def close(self) -> None:
        if self.open:
            self.open = False
            del self.process.ends[self.peer]
            if not self.mute:
                self.other.arrive(None)

    def sever(self) -> None:
        """Both sides see it close, and what was on the way is lost."""
        for end in (self, self.other):
            end.process.network.after(0, partial(end.process.happen, end._deliver, None))


class Process(Generic[M]):
    def __init__(self, network: Network, name: str, machine: M, token: str = "") -> None:
        self.network = network
        self.token = token  # For the head.
        self.name = name
        self.machine = machine
        self.alive = True
        self.cut_off_until = 0.0  # It cannot reach the head before then.
        self.ends: dict[Peer, End] = {}
        self._backlog: list[Action] | None = None  # Not None while paused.
        self._wake_at = NEVER
        network.listeners[name] = self

    def happen(self, event: Callable[..., object], *details: Any) -> None:
        """An event, a pass, the commands that it gives, and then the checks."""
        if not self.alive:
            return
        if self._backlog is not None:
            self._backlog.append(partial(self.happen, event, *details))
            return
        event(*details)
        for command in self.machine.advance(self.network.now):
            self.network.history.append((self.network.now, self.name, command))
            if self.alive:
                self.perform(command)
        self.check()
        if self.machine.wake_at < self._wake_at:
            self._wake_at = max(self.machine.wake_at, self.network.now + _PASS_S)
            self.network.at(self._wake_at, partial(self._wake, self._wake_at))

    def _wake(self, moment: float) -> None:
        if moment == self._wake_at:
            self._wake_at = NEVER
            self.step()

    def step(self) -> None:
        self.happen(lambda: None)

    def later(self, seconds: float, event: Callable[..., object], *details: Any) -> None:
        self.network.after(seconds, partial(self.happen, event, *details))

    def received(self, peer: Peer, messages: list[Any]) -> None:
        self.machine.receive(peer, messages, self.network.now)

    def perform(self, command: Command) -> None:
        match command:
            case Send(peer, message):
                if end := self.ends.get(peer):
                    end.send(message)
            case Close(peer):
                if end := self.ends.get(peer):
                    end.close()
            case Exit():
                self.crash()
            case DialHead(token):
                self.later(3 * self.network.delay(), self._redial, token or self.token)
            case _:
                raise NotImplementedError(command)

    def _redial(self, token: str) -> None:
        machine: Any = self.machine
        if self.network.now >= self.cut_off_until and self.network.connect(
            self, HEAD, "head", token
        ):
            machine.head_reached(self.network.now)
        else:
            machine.tether.unreachable("connection refused", False, self.network.now)

    def check(self) -> None:
        """Assert what must hold after every event."""

    def pause(self, seconds: float) -> None:
        if self._backlog is None:
            self._backlog = []
            self.network.after(seconds, self._resume)

    def _resume(self) -> None:
        backlog, self._backlog = self._backlog or [], None
        for event in backlog:
            event()

    def crash(self) -> None:
        self.alive = False
        for end in list(self.ends.values()):
            end.close()
