"""The head's side of its managers: what they offer and report, and the orders that they get."""

from collections.abc import Callable

from msgspec import Struct, structs

from ebbtide.head.membership import Membership
from ebbtide.head.settings import HeadSettings
from ebbtide.model import messages as m
from ebbtide.model.machine import NEVER, Command, Peer, Send
from ebbtide.model.nodes import NodeState
from ebbtide.model.provision import Sighting, Stage
from ebbtide.scaling.fleet import Fleet, Member, Pool, Purpose
from ebbtide.scheduling.scheduler import Scheduler

# Until then, work waits for the manager to come back rather than fail.
FORGET_TYPE_AFTER_S = 3600.0


class Supplier(Struct, eq=False):
    """A connected manager."""

    peer: Peer
    pool: Pool
    offer: m.Offer
    heard_at: float


class Suppliers:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        membership: Membership,
        settings: HeadSettings,
        commands: list[Command],
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._membership = membership
        self._settings = settings
        self._commands = commands
        self._connected: dict[str, Supplier] = {}

    def enlist(self, peer: Peer, offer: m.Offer, now: float) -> Supplier | None:
        kind = offer.type
        if rival := self._connected.get(kind.name):
            if rival.pool.reachable and rival.offer.manager != offer.manager:
                reason = f"another manager is already in charge of {kind.name}"
                self._membership.dismiss(peer, reason, planned=False)
                return None
            reason = f"another manager has taken over {kind.name}"
            self._membership.dismiss(rival.peer, reason, planned=False)
        pool = self._fleet.pools.setdefault(kind.name, Pool(kind))
        pool.type, pool.limits = kind, (kind.min_nodes, kind.max_nodes)
        pool.reachable = pool.changed = True
        self._fleet.changed_types.add(kind.name)
        self._apply_limits(pool)
        supplier = self._connected[kind.name] = Supplier(peer, pool, offer, now)
        for session in self._membership.sessions.values():
            self._membership.attribute(session)
        return supplier

    def hear(self, supplier: Supplier, message: m.Offer | m.Heard, now: float) -> None:
        supplier.heard_at, supplier.pool.reachable = now, True
        if isinstance(message, m.Offer):
            supplier.offer = message
        else:
            self._commands.append(Send(supplier.peer, message))

    def lost(self, supplier: Supplier) -> None:
        if self._connected.get(name := supplier.pool.type.name) is supplier:
            self._connected.pop(name).pool.reachable = False

    def forget_absent(self, now: float) -> None:
        """Once the head's own managers have connected: drain the local nodes that have none."""
        for name, pool in list(self._fleet.pools.items()):
            if not pool.reachable and not pool.type.standalone:
                self._forget(name)
                for member in list(pool.members.values()):
                    reason = f"the config no longer has a manager named {name}"
                    self._membership.disown(member, reason, now)

    def _forget(self, name: str) -> None:
        del self._fleet.pools[name]
        self._fleet.changed_types.add(name)
        self._scheduler.remove_type(name)

    # Decisions

    def observe(self, now: float) -> None:
        for name, pool in list(self._fleet.pools.items()):
            self._apply_limits(pool)
            pool.absent_since = NEVER if name in self._connected else min(pool.absent_since, now)
            if not pool.members and now > pool.absent_since + FORGET_TYPE_AFTER_S:
                self._forget(name)
        for supplier in self._connected.values():
            pool, offer = supplier.pool, supplier.offer
            pool.reachable &= now < supplier.heard_at + self._settings.heartbeat_timeout
            pool.listing_error = offer.error
            if self._membership.recovering:
                continue
            for node, seen in offer.sightings.items():
                if member := pool.members.get(node):
                    self._sighted(member, seen, now)
            for node, reason in offer.gone.items():
                if member := pool.members.get(node):
                    self._membership.vanished(member, reason, now)

    def _apply_limits(self, pool: Pool) -> None:
        minimum, pool.maximum = self._fleet.policy.size(pool.type, *pool.limits)
        pool.minimum = 0 if pool.retiring else min(minimum, pool.maximum)
        if pool.lifetime_s is not None and pool.type.lifetime_s != pool.lifetime_s:
            pool.type = structs.replace(pool.type, lifetime_s=pool.lifetime_s)
        if self._scheduler.offers.types.get(pool.type.name) != (pool.type, pool.maximum):
            self._scheduler.set_type(pool.type, pool.maximum)

    def _sighted(self, member: Member, seen: Sighting, now: float) -> None:
        reason = seen.reason or f"its provider says that it is {seen.stage}"
        if member.state is not NodeState.BOOTING:
            if seen.stage is Stage.LEAVING and not member.leaving:
                self._membership.drain(member, None, reason, now, Purpose.DOOMED)
        elif seen.stage is Stage.QUEUED:
            member.delay = seen.reason
        else:
            self._membership.refused(member.id, reason, now)

    def order(self, token_for: Callable[[str], str]) -> None:
        for supplier in () if self._membership.recovering else self._connected.values():
            if (pool := supplier.pool).changed:
                pool.changed, booting = False, pool.having(NodeState.BOOTING)
                orders = m.Orders(
                    start={n.id: token_for(n.id) for n in booting},
                    keep=[n.id for n in pool.having(NodeState.READY, NodeState.DRAINING)],
                    stop=[n.id for n in pool.having(NodeState.STOPPING)],
                    again=[member.id for member in booting if member.ordered],
                )
                for member in booting:
                    member.ordered = True
                self._commands.append(Send(supplier.peer, orders))
