"""A group's life: reserve, repair, resize and end.

Whatever a group lacks is asked for as one gang, and is `pending` until every node has granted its
part. If one does not, all of it is given back, so no group keeps half of what it asked for.
"""

from msgspec import field, structs

from ebbtide.head.actors import Actors
from ebbtide.head.residents import Resident, Residents
from ebbtide.head.scaler import Scaler
from ebbtide.model import messages as m
from ebbtide.model import resources
from ebbtide.model.errors import Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.resources import GPU, PROCESSES, UNIT, Amounts, Needs
from ebbtide.model.shape import Shape, Strategy
from ebbtide.scheduling import deadlock, gangs
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.gangs import Gang

UNTANGLE_EVERY_S = 0.25


class Group(Resident, kw_only=True):
    serial: int  # The order of their creation.
    strategy: Strategy
    shapes: list[Shape]
    target: list[Shape] | None = None  # What a resize is heading for.
    bundles: dict[int, Lease] = field(default_factory=dict)
    asked: list[int] = field(default_factory=list)  # The bundle that each part of its gang is for.
    pending: list[Lease] = field(default_factory=list)
    refusal: str | None = None
    lineage: tuple[int, ...] = ()  # Of its creator, until it is first placed.

    @property
    def nodes(self) -> list[str | None]:
        return [
            lease.node if (lease := self.bundles.get(n)) else None for n in range(len(self.shapes))
        ]

    @property
    def broken(self) -> bool:
        return 0 < len(self.bundles) < len(self.shapes)

    @property
    def ready(self) -> bool:
        held = [lease.shape for _, lease in sorted(self.bundles.items())]
        return self.target is None and held == self.shapes


class Groups(Residents[Group]):
    def __init__(self, actors: Actors, scaler: Scaler) -> None:
        super().__init__(actors.scheduler, actors.membership, actors.owners)
        self._actors = actors
        self._scaler = scaler
        self._unsettled: dict[str, Group] = {}  # Those to look at in each pass.
        self._broken: dict[str, Group] = {}
        self._leaving: dict[int, Lease] = {}  # Bundles that end when they are empty.
        self._untangle_at = 0.0
        self._count = 0

    def _account(self, lease: Lease) -> Account:
        return self.scheduler.ledger.bundles[lease.id]

    def may_move(self, lease: Lease) -> bool:
        """Whether a lease, with all that is in it, would be as well off on any other node."""
        if lease.shape.kind == "actor":
            return self._actors.may_move(lease)
        group, inside = self.by_lease.get(lease.id), self._account(lease).leases.values()
        alone = group is None or (len(group.shapes) == 1 and group.target is None)
        return alone and all(map(self._actors.may_move, inside))

    # Clients

    def create(self, creator: str, order: m.CreateGroup, now: float) -> None:
        if self.is_new(order.group, creator):
            group = Group(
                id=order.group,
                root=self.root_for(creator, order.group, order.detached),
                principal=self.owners[creator].principal,
                fit_timeout_s=self.patience(order.fit_timeout_s),
                serial=self._count,
                strategy=order.strategy,
                shapes=order.bundles,
                lineage=order.lineage,
            )
            self.add(group)
            self.follow(group, creator)

    def add(self, group: Group) -> None:
        super().add(group)
        self._count = group.serial + 1
        self._changed(group)

    def leaving(self, group: Group) -> list[Lease]:
        return [lease for lease in self._leaving.values() if self.by_lease[lease.id] is group]

    def restored(self, group: Group, leaving: list[Lease]) -> None:
        """Carry on from what the store had."""
        for lease in (*group.bundles.values(), *leaving):
            self.hold(group, lease)
        for lease in leaving:
            self._leave(lease)

    def resized_by_node(self, lease: Lease, now: float) -> None:
        """A change of size never reached the node, so it has to be made again."""
        if (group := self.by_lease.get(lease.id)) is None:
            return
        for index, held in group.bundles.items():
            if held.id == lease.id:
                group.bundles[index], group.target = lease, group.target or list(group.shapes)
                group.shapes[index] = _common(lease.shape, group.shapes[index])
        self._call_off(group, now)
        self._changed(group)

    def resize(self, group: Group, sizes: list[Shape], now: float) -> None:
        shapes = [structs.replace(group.shapes[0], needs=size.needs) for size in sizes]
        if obstacle := self._obstacle(group, shapes):
            raise Refused(f"{group.id} cannot be resized: {obstacle}")
        self._call_off(group, now)
        group.target, group.refusal = shapes, None
        self._changed(group)

    def _obstacle(self, group: Group, shapes: list[Shape]) -> str | None:
        for index, lease in group.bundles.items():
            if index >= len(shapes):
                continue
            old, new = lease.shape.amount(GPU), shapes[index].amount(GPU)
            if 0 < old < new and (old % UNIT or new % UNIT):
                return f"bundle {index} holds part of a GPU, and more of that card may not be free"
            if _fitted(self._account(lease), shapes[index], actors_only=True) is None:
                return f"the actors in bundle {index} need more than {shapes[index]}"
        return None

    def whereabouts(self, group: Group, watcher: str) -> m.Message:
        sizes = [shape.needs for shape in group.target or group.shapes]
        return m.GroupAt(group.id, sizes, group.nodes, group.ready, group.refusal)

    # The scheduler

    def granted(self, group: Group, leases: list[Lease], now: float) -> None:
        group.pending = leases
        for lease in leases:
            self.hold(group, lease)
        self._unsettled[group.id] = group

    def vacated(self, group: Group, lease: Lease, now: float) -> None:
        del self.by_lease[lease.id]
        self._leaving.pop(lease.id, None)
        self.changed.add(group.id)
        kept = {index: held for index, held in group.bundles.items() if held.id != lease.id}
        if lease in group.pending or len(kept) < len(group.bundles):
            group.bundles = kept
            self._call_off(group, now)
            self._changed(group)

    def cannot_fit(self, group: Group, reason: str, now: float) -> None:
        if group.target is None or len(group.bundles) < len(group.shapes):
            self.end(group, f"{group.id} cannot be placed: {reason}", now, unschedulable=True)
        else:
            self._refuse_resize(group, reason, now)

    def _refuse_resize(self, group: Group, reason: str, now: float) -> None:
        self._call_off(group, now)
        group.target, group.refusal = None, f"{group.id} keeps its size: {reason}"
        self._changed(group)
        group.refusal = None  # It is said once.

    def dismantle(self, group: Group, reason: str) -> None:
        for lease in (*group.bundles.values(), *group.pending, *self.leaving(group)):
            self._leaving.pop(lease.id, None)
            self.release(lease, reason)
        self._unsettled.pop(group.id, None)
        self._broken.pop(group.id, None)
        self.scheduler.set_group(group.id, None, [])

    def _call_off(self, group: Group, now: float) -> None:
        self.withdraw(group, now)
        while group.pending:
            self.release(group.pending.pop(), "the rest of its group could not be placed")

    def _changed(self, group: Group) -> None:
        self._unsettled[group.id] = group
        places = []
        for index, lease in group.bundles.items():
            if account := self.scheduler.ledger.bundles.get(lease.id):
                account.bundle = index
                places.append(account)
        self.scheduler.set_group(group.id, group.shapes, places)
        self.announce(group)

    # Decisions

    def decide(self, now: float) -> None:
        for node in self.membership.draining:
            for lease in list(self.scheduler.ledger.accounts[node].leases.values()):
                if (group := self.by_lease.get(lease.id)) and lease in group.bundles.values():
                    self._evacuate(group, lease, now)
        for group in list(self._unsettled.values()):
            self._advance(group, now)
        for lease in [n for n in self._leaving.values() if not self._account(n).leases]:
            self.release(self._leaving.pop(lease.id), "it is no longer part of its group")
        self._broken = {name: group for name, group in self._broken.items() if group.broken}
        if len(self._broken) > 1 and now >= self._untangle_at:
            self._untangle_at = now + UNTANGLE_EVERY_S
            self._untangle(now)
        self.wake_at = self._untangle_at if len(self._broken) > 1 else NEVER

    def _evacuate(self, group: Group, lease: Lease, now: float) -> None:
        together = group.strategy == "strict_pack"
        going = {n: held for n, held in group.bundles.items() if together or held == lease}
        occupants = (a for held in going.values() for a in self._actors.within(self._account(held)))
        if all(actor.traits.movable for actor in occupants):
            for index in going:
                self._retire(group, index)
            self._call_off(group, now)
            self._changed(group)

    def _retire(self, group: Group, index: int) -> None:
        self._leave(group.bundles.pop(index))

    def _leave(self, lease: Lease) -> None:
        self._leaving[lease.id] = lease
        self.scheduler.set_open(self._account(lease), False)

    def _advance(self, group: Group, now: float) -> None:
        if group.pending and all(map(self.membership.confirmed, group.pending)):
            self._commit(group, now)
        if group.pending:
            return
        shrinking = self._shrink(group)
        if group.request is None and not shrinking:
            self._ask(group, now)
        trading = self._trade(group)
        if not shrinking and not trading and (group.request is not None or group.ready):
            self._unsettled.pop(group.id, None)

    def _ask(self, group: Group, now: float) -> None:
        """Repair comes before a resize, so that one that cannot be met holds up nothing."""
        if group.target is not None and not group.bundles:
            group.shapes, group.target = group.target, None
            self._changed(group)
        shapes = group.shapes if group.broken else group.target or group.shapes
        new = {n: shape for n, shape in enumerate(shapes) if n not in group.bundles}
        kept = {n: lease for n, lease in group.bundles.items() if n < len(shapes)}
        growth = {n: more for n, lease in kept.items() if (more := _growth(lease, shapes[n]))}
        group.asked = [*new, *growth]
        if group.broken:
            self._broken[group.id] = group
        if group.asked:
            parts = (*new.values(), *growth.values())
            request = self.ask(group, parts[0], now)
            request.lineage, group.lineage = group.lineage, ()
            anchors = tuple(lease.node for lease in kept.values())
            request.gang = Gang(parts, group.strategy, anchors, len(growth))
            whole = [
                structs.replace(s, node=kept[n].node) if n in growth else s
                for n, s in enumerate(shapes)
            ]
            request.whole = Gang(tuple(whole), group.strategy)
        elif group.target is not None:
            self._commit(group, now)
            self._shrink(group)

    def _trade(self, group: Group) -> bool:
        """A resize reserves before it gives up, unless what it gives up is just what it lacks.

        True while that may yet come about.
        """
        request, target = group.request, group.target
        if request is None or request.gang is None or target is None or group.broken:
            return False
        kept = {
            n: _common(lease.shape, target[n] if n < len(target) else None)
            for n, lease in group.bundles.items()
        }
        kept = {n: shape for n, shape in kept.items() if shape != group.bundles[n].shape}
        accounts = self.scheduler.search.around(request.gang)
        own = (self.scheduler.ledger.accounts[lease.node] for lease in group.bundles.values())
        accounts = list(dict.fromkeys([*accounts, *own]))
        if not kept or gangs.plan(accounts, request.gang, {}):
            return False
        rooms, trimmed = {account: dict(account.free) for account in accounts}, {}
        for index, shape in kept.items():
            lease = group.bundles[index]
            if (cards := _fitted(self._account(lease), shape, actors_only=False)) is not None:
                room, trimmed[index] = rooms[self.scheduler.ledger.account_of(lease)], cards
                resources.add(room, lease.needs)
                resources.add(room, shape.needs + cards, -1)
        if not gangs.plan(accounts, request.gang, rooms):
            return True
        for index, cards in trimmed.items():
            self._amend(group, index, kept[index], cards, None)
            group.shapes[index] = kept[index]
        request.unserved_since = 0.0  # First in the pass that follows, so that nobody else gets it.
        return False

    def _commit(self, group: Group, now: float) -> None:
        target = group.target if len(group.bundles) == len(group.shapes) else None
        if target is not None and (obstacle := self._obstacle(group, target)):
            return self._refuse_resize(group, obstacle, now)
        for index, lease in zip(group.asked, group.pending, strict=False):
            if old := group.bundles.get(index):
                amounts = dict(old.shape.needs)
                resources.add(amounts, lease.shape.needs)
                larger = structs.replace(old.shape, needs=tuple(sorted(amounts.items())))
                del self.by_lease[lease.id]
                self.scheduler.ledger.release(lease.id)
                self._amend(group, index, larger, old.cards + lease.cards, lease.id)
            else:
                group.bundles[index] = lease
        group.pending = []
        if target is not None:
            for index in range(len(target), len(group.shapes)):
                for actor in self._actors.within(self._account(group.bundles[index])):
                    self._actors.finish(actor, f"its bundle was removed from {group.id}", now)
                self._retire(group, index)
            group.shapes, group.target = target, None
        return self._changed(group)

    def _shrink(self, group: Group) -> bool:
        """Trim bundles that are too large. True while calls in one are in the way."""
        waiting = False
        for index, lease in list(group.bundles.items()):
            if lease.shape != group.shapes[index]:
                cards = _fitted(self._account(lease), group.shapes[index], actors_only=False)
                self.scheduler.set_open(self._account(lease), cards is not None)
                waiting |= cards is None
                if cards is not None:
                    self._amend(group, index, group.shapes[index], cards, None)
                    self._changed(group)
        return waiting

    def _amend(
        self, group: Group, index: int, shape: Shape, cards: Needs, absorbs: int | None
    ) -> None:
        lease = group.bundles[index] = self.scheduler.amend(group.bundles[index].id, shape, cards)
        self.changed.add(group.id)
        self.membership.tell(lease.node, m.Amend(lease.id, shape, cards, absorbs))

    def _untangle(self, now: float) -> None:
        """If broken groups block one another, the youngest gives everything back and requeues."""
        broken = sorted(self._broken.values(), key=lambda group: group.serial)
        for age, group in enumerate(broken[:-1]):
            request, younger = group.request, broken[age + 1 :]
            if request is None or self._scaler.may_supply(request):
                continue
            held = {*self._actors.by_lease, *self.by_lease}
            others = held - {lease.id for other in younger for lease in other.bundles.values()}
            now_fits, would_fit = (
                deadlock.fits_beside(self.scheduler, request, lambda n, ids=ids: n.id in ids)  # type: ignore[misc]
                for ids in (held, others)
            )
            if would_fit and not now_fits:
                youngest = younger[-1]
                self._call_off(youngest, now)
                while youngest.bundles:
                    self.release(
                        youngest.bundles.popitem()[1], f"{youngest.id} made way for {group.id}"
                    )
                self._changed(youngest)
                return self._advance(youngest, now)
        return None


def _common(old: Shape, new: Shape | None) -> Shape:
    both = ((name, min(amount, new.amount(name) if new else 0)) for name, amount in old.needs)
    return structs.replace(old, needs=tuple(need for need in both if need[1]))


def _growth(lease: Lease, shape: Shape) -> Shape | None:
    more = [(name, amount - lease.shape.amount(name)) for name, amount in shape.needs]
    needs = tuple((name, amount) for name, amount in more if amount > 0)
    return structs.replace(shape, needs=needs, node=lease.node) if needs else None


def _fitted(bundle: Account, shape: Shape, actors_only: bool) -> Needs | None:
    """The cards that a bundle keeps at this size, or None if what runs in it would not fit."""
    used: Amounts = {}
    for lease in bundle.leases.values():
        if not actors_only or lease.shape.kind == "actor":
            resources.add(used, lease.needs)
    used.pop(PROCESSES, None)
    busy = [name for name in used if name.startswith(resources.CARD)]
    gpu = shape.amount(GPU)
    count = -(-gpu // UNIT)
    if len(busy) > count or any(
        n > shape.amount(name) for name, n in used.items() if name not in busy
    ):
        return None
    idle = [name for name in bundle.total if name.startswith(resources.CARD) and name not in busy]
    return tuple((name, min(gpu, UNIT)) for name in (busy + idle)[:count])
