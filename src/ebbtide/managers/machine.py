"""A manager's state machine: make what the provider holds match the head's orders.

A provider is late and unreliable. A call that failed may still have taken effect, and a listing
may lag, so only a successful listing that is new enough can show that a node is gone.
"""

from typing import Any, Literal

from msgspec import Struct, structs

from ebbtide.managers.pacer import Pacer
from ebbtide.model import messages as m
from ebbtide.model.machine import HEAD, NEVER, Command, Exit, Machine, Peer, ProtocolError
from ebbtide.model.nodes import NodeType
from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.model.tether import Tether

FIRST_RETRY_S = 0.5
MAX_RETRY_S = 30.0
MAX_UNCLEAR_LAUNCHES = 3  # Of one node, before its launch counts as failed.


class LaunchNode(Command):
    node: str
    token: str
    again: bool


class StopNode(Command):
    node: str


class ListNodes(Command):
    pass


class Failure(Struct):
    reason: str
    kind: Literal["refused", "throttled", "unclear"] = "unclear"


class Instance(Struct):
    token: str = ""
    again: bool = False  # An earlier attempt may have taken effect.
    unclear: int = 0
    unfinished: bool = False  # Its launch was cut short, and may have done only a part.
    busy: bool = False  # A call to the provider is under way.
    visible_at: float = NEVER  # A listing asked for after this must show it, if it exists.
    seen: Sighting | None = None
    error: str | None = None  # Of its launch.
    stop_at: float = 0.0
    stop_accepted: bool = False
    retry_s: float = FIRST_RETRY_S

    @property
    def stage(self) -> Stage | None:
        return self.seen.stage if self.seen else None


class ManagerMachine(Machine):
    def __init__(self, manager_id: str, kind: NodeType, cadence: Cadence, embedded: bool) -> None:
        """One that is `embedded` runs in the head's process, and ends with it."""
        super().__init__()
        self.instances: dict[str, Instance] = {}
        self.tether = Tether(self.commands)
        self._id = manager_id
        self._type = kind
        self._cadence = cadence
        self._embedded = embedded
        self._unlaunched: dict[str, None] = {}
        self._stopping: dict[str, None] = {}
        self._joined: set[str] = set()
        self._gone: dict[str, str] = {}  # Kept until the head's orders no longer name them.
        self._cleared: set[str] = set()  # Ended and dealt with, but still listed.
        self._strangers: dict[str, float] = {}  # Listed but not ordered, and since when.
        self._launch_pacer, self._stop_pacer = Pacer(cadence), Pacer(cadence)
        self._listing_since: float | None = None
        self._list_at, self._list_not_before = NEVER, 0.0
        self._list_retry_s = FIRST_RETRY_S
        self._list_error: str | None = None
        self._surveyed = self._ordered = self._closing = False
        self._beat_at = NEVER
        self._orphan_s = NEVER
        self._changed = True

    @property
    def stops_to_send(self) -> bool:
        return any(not self.instances[node].stop_accepted for node in self._stopping)

    # The head

    def head_reached(self, now: float) -> None:
        self.tether.reached(now)
        self._changed, self._ordered = True, False

    def receive(self, peer: Peer, messages: list[Any], now: float) -> None:
        self.tether.heard(now)
        for message in messages:
            match message:
                case m.Welcome():
                    # It waits for a head for ever: it holds nothing, and has ended nodes to clear.
                    terms = structs.replace(message, orphan_timeout_s=NEVER)
                    if not self.tether.welcomed(terms, now):
                        return
                    self._orphan_s = message.orphan_timeout_s
                    self._beat_at = now + message.heartbeat_s
                case m.Orders():
                    self._obey(message, now)
                case m.Heard(clock):
                    self._stop_orphans(clock)
                case m.Dismiss(reason, planned, denied):
                    self.commands.append(Exit(reason, planned, denied))
                case _:
                    raise ProtocolError(f"unexpected {type(message).__name__}")

    def _obey(self, orders: m.Orders, now: float) -> None:
        if not self._ordered:
            self.hinted(now)
        self._ordered, again = True, set(orders.again)
        self._joined, wanted = set(orders.keep), {*orders.start, *orders.keep}
        named = wanted | set(orders.stop)
        self._gone = {node: why for node, why in self._gone.items() if node in named}
        visible_at = now + self._cadence.listing_lag_s
        for node in (*orders.start, *orders.keep, *orders.stop):
            if node in self.instances or node in self._gone:
                continue
            self._strangers.pop(node, None)
            if node in orders.start:
                self.instances[node] = Instance(orders.start[node], again=node in again)
                self._unlaunched[node] = None
            else:  # An earlier manager launched it.
                self.instances[node] = Instance(visible_at=visible_at, error=m.NEVER_SEEN)
                self.hinted(visible_at)
        for node in [node for node in self._unlaunched if node not in orders.start]:
            del self._unlaunched[node]
            if self.instances[node].again or self.instances[node].seen or node in wanted:
                self.instances[node].visible_at = visible_at
            else:
                self._forget(node, "it was never launched")
        self._stopping |= {node: None for node in self.instances if node not in wanted}

    def _stop_orphans(self, clock: float) -> None:
        """The head still answers to this manager, so no other can have launched these for it."""
        for node, since in list(self._strangers.items()):
            if since <= clock and self._ordered:
                del self._strangers[node]
                self.instances[node], self._stopping[node] = Instance(visible_at=since), None

    def disconnected(self, peer: Peer, now: float) -> None:
        welcome = self.tether.welcome
        if welcome is not None and not welcome.durable:  # No head will come back for the nodes.
            self._closing = True
            self._obey(m.Orders({}, [], []), now)
        elif self._embedded:
            self.commands.append(Exit("the head has gone", planned=True))
        else:
            self.tether.lost("the connection to the head closed", now)

    # The provider

    def launched(self, node: str, failure: Failure | None, now: float) -> None:
        instance, kind = self.instances[node], failure and failure.kind
        self._launch_pacer.ended(kind in ("throttled", "unclear"), now)
        instance.busy, instance.unfinished = False, failure is not None
        if failure is not None and kind == "refused" and not (instance.seen or instance.unclear):
            return self._forget(node, failure.reason)
        if failure is not None and kind != "throttled":
            # It may exist all the same, and may already have work, so it is not ours to stop.
            instance.error, instance.again, self._changed = failure.reason, True, True
            instance.unclear += 1
        if failure and instance.unclear < MAX_UNCLEAR_LAUNCHES and node not in self._stopping:
            self._unlaunched = {node: None} | self._unlaunched
        elif instance.seen is None:
            instance.visible_at = now + self._cadence.listing_lag_s
            self.hinted(instance.visible_at if failure else NEVER)
        return None

    def stopped(self, node: str, failure: Failure | None, now: float) -> None:
        instance, throttled = self.instances[node], bool(failure and failure.kind == "throttled")
        self._stop_pacer.ended(throttled, now)
        instance.busy = False
        if not throttled:  # Until a listing confirms it, the stop is repeated, ever more slowly.
            instance.stop_at = now + instance.retry_s + self._cadence.list_gap_s
            instance.retry_s = min(MAX_RETRY_S, 2 * instance.retry_s)
        if failure is None:
            instance.stop_accepted = True
            if not self._clear_if_ended(node, instance):
                self.hinted(now)

    def hinted(self, moment: float) -> None:
        """A listing at this moment is likely to show something new."""
        self._list_at = min(self._list_at, moment)

    def listed(self, found: dict[str, Sighting] | Failure, now: float) -> None:
        asked_at, self._listing_since, self._surveyed = self._listing_since or 0.0, None, True
        error = found.reason if isinstance(found, Failure) else None
        self._changed |= error != self._list_error
        self._list_error = error
        if isinstance(found, Failure):
            self._list_at = self._list_not_before = max(
                self._list_not_before, now + self._list_retry_s
            )
            self._list_retry_s = min(MAX_RETRY_S, 2 * self._list_retry_s)
            return
        self._list_retry_s = FIRST_RETRY_S
        self._cleared = {n for n in self._cleared if n in found and found[n].stage is Stage.ENDED}
        self._strangers = {
            node: self._strangers.get(node, now)
            for node in found
            if node not in self.instances and node not in self._cleared and node not in self._gone
        }
        for node in [n for n in self._gone if n in found and n not in self._cleared]:
            del self._gone[node]  # It was only missing for a while.
            self.instances[node] = Instance()
        for node, instance in list(self.instances.items()):
            if node in found:
                self._sighted(node, instance, found[node], asked_at)
            elif not instance.busy and instance.visible_at <= asked_at:
                self._forget(node, self._fate(node, instance))

    def _sighted(self, node: str, instance: Instance, seen: Sighting, asked_at: float) -> None:
        self._changed |= seen != instance.seen
        if not instance.unfinished:
            self._unlaunched.pop(node, None)
        instance.seen, instance.error = seen, None
        instance.visible_at = min(instance.visible_at, asked_at + self._cadence.listing_lag_s)
        if seen.stage is Stage.ENDED:
            self._stopping[node] = None
            self._unlaunched.pop(node, None)
            self._clear_if_ended(node, instance)

    def _clear_if_ended(self, node: str, instance: Instance) -> bool:
        over = instance.stage is Stage.ENDED and instance.stop_accepted and not instance.busy
        if over:
            self._cleared.add(node)
            self._forget(node, self._fate(node, instance))
        return over

    def _fate(self, node: str, instance: Instance) -> str:
        if instance.seen and instance.seen.reason and instance.stage is not Stage.QUEUED:
            return instance.seen.reason
        return instance.error or (
            "it was stopped" if node in self._stopping else "its provider lost it"
        )

    def _forget(self, node: str, reason: str) -> None:
        del self.instances[node]
        self._stopping.pop(node, None)
        self._unlaunched.pop(node, None)
        self._gone[node], self._changed = reason, True

    # Decisions

    def decide(self, now: float) -> None:
        self.wake_at = NEVER
        if self._closing:
            if not self.instances:
                self.commands.append(Exit("the head has gone", planned=True))
        else:
            self._mind_head(now)
        self._launch(now)
        self._stop(now)
        if self._listing_since is None and self._due(
            max(self._list_at, self._list_not_before), now
        ):
            self._listing_since, self._list_at = now, now + self._cadence.list_every_s
            self._list_not_before = now + self._cadence.list_gap_s
            self.commands.append(ListNodes())

    def _due(self, moment: float, now: float) -> bool:
        if moment > now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= now

    def _mind_head(self, now: float) -> None:
        tether = self.tether
        if not self._embedded:
            tether.decide(now)
            self.wake_at = tether.wake_at
        if tether.connected:
            if self._changed:
                self._changed = False
                self.send(HEAD, self._offer())
            if tether.welcome and now >= self._beat_at:
                self._beat_at = now + tether.welcome.heartbeat_s
                self.send(HEAD, m.Heard(now))
            self._due(self._beat_at, now)
        elif self._due(tether.lost_at + self._orphan_s, now):
            self._cancel_queued()

    def _cancel_queued(self) -> None:
        """Running nodes end by themselves if the head is lost to them too. These would not."""
        for node, instance in self.instances.items():
            # The last listing may be from before a node joined.
            if instance.stage in (Stage.QUEUED, Stage.BLOCKED) and node not in self._joined:
                self._stopping[node] = None
                self._unlaunched.pop(node, None)

    def _offer(self) -> m.Offer:
        sightings = {
            node: instance.seen
            or Sighting(
                Stage.BLOCKED if instance.unclear >= MAX_UNCLEAR_LAUNCHES else Stage.QUEUED,
                instance.error or "",
            )
            for node, instance in self.instances.items()
            if instance.stage not in (None, Stage.RUNNING)
            or instance.error not in (None, m.NEVER_SEEN)
        }
        return m.Offer(
            self._id, self.tether.epoch, self._type, dict(self._gone), sightings, self._list_error
        )

    def _launch(self, now: float) -> None:
        while self._unlaunched and self.tether.connected:
            instance = self.instances[node := next(iter(self._unlaunched))]
            # A first listing finds most of what an earlier manager launched, in one call.
            if (instance.again and not self._surveyed) or not self._due(
                self._launch_pacer.ready_at, now
            ):
                return
            del self._unlaunched[node]
            instance.busy = True
            self._launch_pacer.began(now)
            self.commands.append(LaunchNode(node, instance.token, instance.again))

    def _stop(self, now: float) -> None:
        # Those that have never been stopped go first, and of those, launches that could yet start.
        waiting = [(n, i) for n in self._stopping if not (i := self.instances[n]).busy]
        waiting.sort(key=lambda pair: (pair[1].stop_accepted, pair[1].stage is not Stage.QUEUED))
        for node, instance in waiting:
            if self._due(max(instance.stop_at, self._stop_pacer.ready_at), now):
                instance.busy = True
                self._stop_pacer.began(now)
                self.commands.append(StopNode(node))
