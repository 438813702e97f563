"""An actor's life: lease, start, restart, move and end.

An actor has at most two leases. `home` is where it serves. `next` is where it is being made or
restored, and becomes home only when that has worked, so a failed move changes nothing.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from ebbtide.head.liveness import PROBE_EVERY_S
from ebbtide.head.membership import Membership
from ebbtide.head.owners import Owners
from ebbtide.head.residents import Resident, Residents
from ebbtide.model import messages as m
from ebbtide.model.credentials import Principal
from ebbtide.model.errors import NotFound, Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.options import Traits
from ebbtide.model.shape import Shape, is_job
from ebbtide.scheduling.account import Account, Lease
from ebbtide.scheduling.scheduler import Scheduler

# Nodes that may be lost under an actor that has not started yet, before that counts as its death.
FREE_FALSE_STARTS = 3
MOVE_AGAIN_S = 0.25


class Actor(Resident, kw_only=True):
    info: m.ActorInfo
    shape: Shape
    traits: Traits
    lineage: tuple[int, ...]
    recipe: m.Recipe | None  # Dropped once no restart could need it.
    upload: str | None
    incarnation: int = 0
    cause: str | None = None  # What ended the last incarnation.
    home: Lease | None = None
    next: Lease | None = None
    packed: bool = False  # Its state is on the way to `next`.
    false_starts: int = 0
    spared: int = 0  # Restarts after preemption, which do not count.
    obstacle: str | None = None  # Why it could not move.
    move_at: float = 0.0
    fence: str | None = None  # A lost node where its last incarnation may still be running.

    @property
    def holds_its_node(self) -> bool:
        return not (self.traits.movable or self.traits.leaves_on_drain)

    @property
    def may_restart(self) -> bool:
        return self.incarnation - self.spared < self.traits.restarts

    @property
    def title(self) -> str:
        if is_job(self.id):
            return self.id
        return f"actor {self.info.title}" + (f" {self.traits.name!r}" if self.traits.name else "")


def _name(principal: Principal, name: str | None) -> tuple[str, str | None, str]:
    return principal.cluster, name, principal.user


class Actors(Residents[Actor]):
    def __init__(self, scheduler: Scheduler, membership: Membership, owners: Owners) -> None:
        super().__init__(scheduler, membership, owners)
        self._names: dict[tuple[str, str | None, str], Actor] = {}
        self._fenced: dict[str, Actor] = {}
        self.fixed: Counter[str] = Counter()  # Actors that cannot move, by node.
        self.moving: set[str] = set()

    def may_move(self, lease: Lease) -> bool:
        actor = self.by_lease.get(lease.id)
        return actor is None or (actor.traits.movable and actor.move_at < NEVER)

    def within(self, account: Account) -> list[Actor]:
        return [self.by_lease[lease] for lease in account.leases if lease in self.by_lease]

    def in_group(self, group: str) -> list[Actor]:
        return [actor for actor in self.all.values() if actor.shape.group == group]

    # Clients

    def create(self, creator: str, principal: Principal, order: m.CreateActor, now: float) -> None:
        traits = order.traits
        if not self.is_new(order.actor.id, creator):
            return
        if _name(principal, traits.name) in self._names:
            raise Refused(f"an actor named {traits.name!r} already exists")
        actor = Actor(
            id=order.actor.id,
            root=self.root_for(creator, order.actor.id, traits.detached),
            principal=principal,
            fit_timeout_s=self.patience(order.fit_timeout_s),
            info=order.actor,
            shape=structs.replace(order.shape, cluster=principal.cluster),
            traits=traits,
            lineage=order.lineage,
            recipe=order.recipe,
            upload=order.recipe.environment.upload,
        )
        self.add(actor)
        if creator in self.owners:  # A job has no client.
            self.follow(actor, creator)
        self._seek(actor, now)

    def add(self, actor: Actor) -> None:
        super().add(actor)
        if actor.traits.name is not None:
            self._names[_name(actor.principal, actor.traits.name)] = actor

    def named(self, name: str, principal: Principal) -> Actor:
        """Each user has their own names in each virtual cluster. An admin also finds others'."""
        if (wanted := _name(principal, name)) in self._names:
            return self._names[wanted]
        others = [
            a
            for key, a in self._names.items()
            if key[:2] == wanted[:2] and principal.role == "admin"
        ]
        if len(others) != 1:
            raise NotFound(f"there is no actor named {name!r}")
        return others[0]

    def finish(self, actor: Actor, why: str, now: float) -> None:
        self.end(actor, f"{actor.title} has ended: {why}", now)

    def whereabouts(self, actor: Actor, watcher: str) -> m.Message:
        home = actor.home
        if home is None:
            return m.ActorAt(actor.id, actor.incarnation, None, None, actor.cause)
        self.owners.route(watcher, home.node)
        return m.ActorAt(actor.id, actor.incarnation, home.node, home.id, actor.cause)

    # The scheduler

    def _seek(self, actor: Actor, now: float) -> None:
        # Its creator's ancestors stand in its way only at first; later they may be long gone.
        self.ask(actor, actor.shape, now).lineage, actor.lineage = actor.lineage, ()

    def granted(self, actor: Actor, leases: list[Lease], now: float) -> None:
        [actor.next] = leases
        self.hold(actor, actor.next)
        if actor.home is not None:
            self.membership.tell(actor.home.node, m.PackActor(actor.home.id, actor.next.id))
        else:
            assert actor.recipe is not None
            self._start(actor, actor.next, actor.recipe)

    def hold(self, actor: Actor, lease: Lease) -> None:
        super().hold(actor, lease)
        if actor.holds_its_node:
            self.fixed[lease.node] += 1

    def _start(self, actor: Actor, lease: Lease, recipe: m.Recipe) -> None:
        if lease.node in self.membership.sessions:
            self.membership.tell(
                lease.node, m.StartActor(lease.id, actor.traits.concurrency, recipe)
            )

    def vacated(self, actor: Actor, lease: Lease, now: float) -> None:
        loss = self.membership.cause_of_loss(lease.node)
        actor.false_starts += loss is not None
        if lease != actor.next or actor.packed or actor.false_starts > FREE_FALSE_STARTS:
            self._died(actor, lease, loss or "its node ended it", now, blameless=True)
        elif actor.home is not None:
            self._stay(actor, "the node that it was moving to went away", now + MOVE_AGAIN_S, now)
        else:
            self._drop_next(actor, "")
            self._seek(actor, now)

    def cannot_fit(self, actor: Actor, reason: str, now: float) -> None:
        if actor.home is None:  # One that is only looking for somewhere to move keeps looking.
            self.end(actor, f"{actor.title} cannot be placed: {reason}", now, unschedulable=True)

    # Nodes

    def hear(self, message: m.ActorStarted | m.ActorDied | m.ActorPacked, now: float) -> None:
        actor = self.by_lease.get(message.lease)
        if actor is None:
            return
        lease = actor.next if actor.next and actor.next.id == message.lease else actor.home
        assert lease is not None
        if isinstance(message, m.ActorStarted):
            if lease is actor.next:
                self._started(actor)
        elif isinstance(message, m.ActorDied):
            self._died(actor, lease, message.reason, now, final=message.final)
        elif actor.next is None or message.move != actor.next.id:
            pass  # That move has been called off.
        elif message.recipe is not None:
            actor.packed = True
            self._start(actor, actor.next, message.recipe)
        else:
            again_at = now + MOVE_AGAIN_S if message.passing else NEVER
            self._stay(actor, str(message.obstacle), again_at, now)

    def _started(self, actor: Actor) -> None:
        if actor.home is not None:
            self._let_go(actor, actor.home, "it has moved", moved=True)
        actor.home, actor.next, actor.packed = actor.next, None, False
        actor.false_starts, actor.obstacle, actor.move_at = 0, None, 0.0
        if not actor.may_restart and not (actor.shape.preemptible and actor.traits.restarts):
            actor.recipe = None
        self.announce(actor)

    def _died(
        self,
        actor: Actor,
        lease: Lease,
        why: str,
        now: float,
        final: bool = False,
        blameless: bool = False,
    ) -> None:
        if lease == actor.next and actor.home is not None:
            again_at = now + MOVE_AGAIN_S if blameless else NEVER
            return self._stay(actor, f"it could not be restored: {why}", again_at, now)
        if lease == actor.home and actor.packed:  # Its state has got away, so the move goes on.
            self._let_go(actor, lease, why)
            actor.home = None
            return None
        group = actor.shape.group
        homeless = group is not None and group not in self.scheduler.offers.groups
        actor.spared += why == m.PREEMPTED and actor.traits.restarts > 0
        if final or homeless or not actor.may_restart:
            return self.finish(actor, why, now)
        self.withdraw(actor, now)
        self._vacate(actor, why)
        actor.incarnation += 1
        actor.cause, actor.fence = (
            f"{actor.title} was restarted, and its state reset: {why}",
            lease.node,
        )
        self._fenced[actor.id] = actor
        return self.announce(actor)

    def _stay(self, actor: Actor, obstacle: str, again_at: float, now: float) -> None:
        assert actor.home is not None
        self._drop_next(actor, "the move was called off")
        actor.obstacle, actor.move_at = obstacle, again_at
        if actor.home.node in self.membership.sessions:
            self.membership.tell(actor.home.node, m.ResumeActor(actor.home.id))
        if again_at == NEVER:
            self.warn(actor, f"{actor.title} stays on {actor.home.node}: {obstacle}")

    def _drop_next(self, actor: Actor, reason: str) -> None:
        if actor.next is not None:
            self._let_go(actor, actor.next, reason)
        actor.next, actor.packed = None, False

    def _let_go(self, actor: Actor, lease: Lease, reason: str, moved: bool = False) -> None:
        self.release(lease, reason, moved)
        if actor.holds_its_node:
            self.fixed[lease.node] -= 1
            if not self.fixed[lease.node]:
                del self.fixed[lease.node]

    def _vacate(self, actor: Actor, reason: str) -> None:
        self._drop_next(actor, reason)
        if actor.home is not None:
            self._let_go(actor, actor.home, reason)
        actor.home = None

    def dismantle(self, actor: Actor, reason: str) -> None:
        self._vacate(actor, reason)
        self._fenced.pop(actor.id, None)
        self._names.pop(_name(actor.principal, actor.traits.name), None)

    def resynchronise(self, node: str, holdings: m.Holdings, now: float) -> None:
        """Orders to this node, and its replies, may have been lost."""
        started, unstarted = set(holdings.started), set(holdings.unstarted)
        for lease in list(self.scheduler.ledger.on_node[node].values()):
            if (actor := self.by_lease.get(lease.id)) is None:
                continue
            if lease == actor.next and lease.id in started:
                self._started(actor)
            elif actor.home is not None and actor.next is not None:
                self._stay(actor, "a connection broke during its move", now, now)
            elif actor.home is not None:
                self.membership.tell(node, m.ResumeActor(lease.id))
            elif lease.id in unstarted and actor.packed:
                self._died(actor, lease, "its state was lost while it moved", now)
            elif lease.id in unstarted and actor.recipe is not None:
                self._start(actor, lease, actor.recipe)

    def restored(self, actor: Actor, now: float) -> None:
        """Carry on from what the store had."""
        if lease := actor.home or actor.next:
            self.hold(actor, lease)
            if lease.id not in self.scheduler.ledger.leases:  # Its bundle was on the way out.
                self.vacated(actor, lease, now)
        else:
            self._fenced[actor.id] = actor

    # Decisions

    def try_again(self, node: str) -> None:
        """A drain has been asked for anew, so moves that failed get another chance."""
        for lease in self.scheduler.ledger.on_node.get(node, ()):
            if lease in self.by_lease:
                self.by_lease[lease].move_at = 0.0

    def fences(self) -> Iterator[str]:
        """The lost nodes that must be known to be dead before an actor restarts."""
        return (actor.fence for actor in self._fenced.values() if actor.fence)

    def decide(self, now: float) -> None:
        while self.membership.resumed:
            for number in self.scheduler.ledger.on_node.get(self.membership.resumed.pop(), ()):
                actor = self.by_lease.get(number)
                if actor and actor.home and actor.home.within is None:
                    self.withdraw(actor, now)  # It no longer needs to move.
        for freed in [a for a in self._fenced.values() if a.fence not in self.membership.unfenced]:
            del self._fenced[freed.id]
            freed.fence = None
            self._seek(freed, now)
        self.wake_at = now + PROBE_EVERY_S if self._fenced else NEVER
        self.moving = set()
        for node in self.membership.draining:
            if self.scheduler.ledger.accounts[node].loans:  # A task there waits for work elsewhere.
                self.moving.add(node)
            for lease in self.scheduler.ledger.on_node[node].values():
                mover = self.by_lease.get(lease.id)
                if mover is not None and mover.traits.leaves_on_drain:
                    self.moving.add(node)
                if mover is None or mover.home != lease or not mover.traits.movable:
                    continue
                if self.scheduler.ledger.account_of(lease).open:
                    continue  # Its bundle is held there by another actor.
                if mover.move_at < NEVER:
                    self.moving.add(node)
                if mover.move_at > now:
                    self.wake_at = min(self.wake_at, mover.move_at)
                elif mover.request is None and mover.next is None:
                    self._seek(mover, now)
