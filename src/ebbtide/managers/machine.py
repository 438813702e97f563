"""A manager's state machine: make what the provider holds match the head's orders.

A provider is late and unreliable. A call that failed may still have taken effect, and a listing
may lag, so only a successful listing that is new enough can show that a node is gone.
"""

from typing import Any

from msgspec import Struct

from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, NEVER, Command, Exit, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeType

FIRST_RETRY_S = 0.5
MAX_RETRY_S = 30.0


class LaunchNode(Command):
    node: str


class StopNode(Command):
    node: str


class ListNodes(Command):
    pass


class Instance(Struct):
    busy: bool = False  # A call to the provider is under way.
    visible_at: float = NEVER  # A listing asked for after this must show it, if it exists.
    stopping: bool = False
    stop_at: float = 0.0
    retry_s: float = FIRST_RETRY_S
    error: str | None = None


class ManagerMachine(Machine):
    def __init__(
        self, node_type: NodeType, list_every_s: float, listing_lag_s: float, durable: bool
    ) -> None:
        super().__init__()
        self._type = node_type
        self._list_every_s = list_every_s
        self._lag_s = listing_lag_s
        self.instances: dict[str, Instance] = {}
        self._gone: dict[str, str] = {}  # Kept until the head's orders no longer name them.
        self._listing_since: float | None = None
        self._list_at = 0.0
        self._changed = True
        self._headless = self._ordered = False
        self._durable = durable
        self._epoch = 0

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        for message in messages:
            if not isinstance(message, m.Orders):
                raise ProtocolError(f"unexpected {type(message).__name__}")
        orders: m.Orders = messages[-1]
        if orders.epoch < self._epoch:
            return
        if not self._ordered:
            self.hinted(now)  # Only now can an orphan be told from a node of the head's.
        self._epoch, self._ordered = orders.epoch, True
        wanted = {*orders.start, *orders.keep}
        named = wanted | set(orders.stop)
        self._gone = {node: why for node, why in self._gone.items() if node in named}
        for node in orders.start:
            if node not in self.instances and node not in self._gone:
                self.instances[node] = Instance(busy=True)
                self.commands.append(LaunchNode(node))
        for node in (*orders.keep, *orders.stop):  # An earlier manager may have launched these.
            if node not in self.instances and node not in self._gone:
                self.instances[node] = Instance(visible_at=now + self._lag_s, error=m.NEVER_SEEN)
                self.hinted(now + self._lag_s)
        for node, instance in self.instances.items():
            instance.stopping |= node not in wanted

    def disconnected(self, peer: Peer, now: float) -> None:
        """Unless a head can come back for them, nodes and their machines end with it."""
        self._headless = True
        for instance in self.instances.values():
            instance.stopping |= not self._durable

    def launched(self, node: str, error: str | None, now: float) -> None:
        instance = self.instances[node]
        instance.busy, instance.visible_at = False, now + self._lag_s
        if error is not None:
            # It may exist all the same, and may already have work, so it is not ours to stop.
            instance.error = error
            self.hinted(instance.visible_at)

    def stopped(self, node: str, error: str | None, now: float) -> None:
        instance = self.instances[node]
        # Until a listing confirms it, the stop is repeated, ever more slowly.
        instance.busy, instance.stop_at = False, now + instance.retry_s + self._lag_s
        instance.retry_s = min(MAX_RETRY_S, 2 * instance.retry_s)
        if error is None:
            self.hinted(now + self._lag_s)

    def hinted(self, moment: float) -> None:
        """A listing at this moment is likely to show something new."""
        self._list_at = min(self._list_at, moment)

    def listed(self, found: dict[str, str | None] | None, now: float) -> None:
        """`found` maps each node to None if it lives or to how it ended; it is None on failure."""
        asked_at, self._listing_since = self._listing_since, None
        if found is None or asked_at is None or not self._ordered:
            return
        for node, ending in found.items():
            if node not in self.instances:
                self.instances[node] = Instance(visible_at=now, stopping=True)
            self.instances[node].error = ending
            self.instances[node].stopping |= ending is not None
        for node, instance in list(self.instances.items()):
            if node not in found and not instance.busy and instance.visible_at <= asked_at:
                del self.instances[node]
                ending = "it was stopped" if instance.stopping else "its provider lost it"
                self._forget(node, instance.error or ending)

    def _forget(self, node: str, reason: str) -> None:
        self._gone[node] = reason
        self._changed = True

    def decide(self, now: float) -> None:
        self.wake_at = NEVER
        for node, instance in self.instances.items():
            if instance.stopping and not instance.busy:
                if instance.stop_at <= now:
                    instance.busy = True
                    self.commands.append(StopNode(node))
                else:
                    self.wake_at = min(self.wake_at, instance.stop_at)
        if self._listing_since is None:
            if self._list_at <= now:
                self._listing_since, self._list_at = now, now + self._list_every_s
                self.commands.append(ListNodes())
            else:
                self.wake_at = min(self.wake_at, self._list_at)
        if self._headless:
            if self._durable or not self.instances:
                self.commands.append(Exit("the head has gone", planned=True))
        elif self._changed:
            self._changed = False
            self.send(HEAD, m.Offer(self._type.name, self._type, dict(self._gone)))
