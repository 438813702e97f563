"""A node's or a client's hold on the head: noticing that it is lost, and finding it again."""

from ebbtide.model.machine import HEAD, NEVER, Close, Command, Exit
from ebbtide.model.messages import Welcome

FIRST_REDIAL_S = 0.05
MAX_REDIAL_S = 0.5


class DialHead(Command):
    """Try the head's next address. Answered by `head_reached` or the tether's `unreachable`."""

    token: str | None  # In place of the one that the process started with.


class Tether:
    def __init__(self, commands: list[Command]) -> None:
        self.welcome: Welcome | None = None
        self.connected = True
        self.wake_at = NEVER
        self._commands = commands
        self.lost_at = NEVER
        self._heard_at = self._checked_at = self._dial_at = NEVER
        self._delay_s = FIRST_REDIAL_S
        self._error = ""

    @property
    def epoch(self) -> int:
        return self.welcome.epoch if self.welcome else 0

    def begin_apart(self, terms: Welcome, now: float) -> None:
        """Start with no connection, on the terms that another was given."""
        self.welcome, self.connected = terms, False
        self.lost_at = self._dial_at = self.wake_at = now

    def welcomed(self, welcome: Welcome, now: float) -> bool:
        """False if this is not the head to obey."""
        if self.welcome is not None and welcome.cluster != self.welcome.cluster:
            self._commands.append(Exit("the head now serves a different cluster", planned=False))
            return False
        if welcome.epoch < self.epoch:
            self._commands.append(Close(HEAD))
            self.lost("the head that answered has been replaced", now)
            return False
        self.welcome, self.lost_at, self._delay_s = welcome, NEVER, FIRST_REDIAL_S
        self._heard_at = self._checked_at = self.wake_at = now
        return True

    def heard(self, now: float) -> None:
        self._heard_at = now

    def lost(self, reason: str, now: float) -> None:
        self.connected = False
        self.lost_at = min(self.lost_at, now)
        self.unreachable(reason, False, now)

    def unreachable(self, error: str, final: bool, now: float) -> None:
        if final or not (self.welcome and self.welcome.durable):
            self._commands.append(Exit(error, planned=False, denied=final))
        self._error, self._dial_at, self.wake_at = error, now + self._delay_s, now
        self._delay_s = min(MAX_REDIAL_S, 1.5 * self._delay_s)

    def reached(self, now: float) -> None:
        self.connected = True
        self._heard_at = self._checked_at = self.wake_at = now

    def decide(self, now: float) -> None:
        welcome, self.wake_at = self.welcome, NEVER
        if welcome is None or (self.connected and not welcome.durable):
            return
        if now > self.lost_at + welcome.orphan_timeout_s:
            gone = f"the head has been gone for {welcome.orphan_timeout_s:g} s ({self._error})"
            self._commands.append(Exit(gone, planned=False))
        elif self.connected:
            if now - self._checked_at > 2 * welcome.heartbeat_s:  # It was we who were paused.
                self._heard_at = now
            self._checked_at, self.wake_at = now, now + welcome.heartbeat_s
            if now - self._heard_at > welcome.silence_s:
                self._commands.append(Close(HEAD))
                self.lost(f"the head was silent for {welcome.silence_s:g} s", now)
        elif now >= self._dial_at:
            self._dial_at = NEVER
            self._commands.append(DialHead(welcome.token))
        else:
            self.wake_at = self._dial_at
