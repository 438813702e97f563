"""Why work waits and why a node has not left, in words."""

from typing import Any

from ebbtide.head.actors import Actor, Actors
from ebbtide.head.groups import Group, Groups
from ebbtide.head.residents import Residents
from ebbtide.head.scaler import Scaler
from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import DEFAULT, title
from ebbtide.scaling.fleet import Fleet, Member
from ebbtide.scheduling import deadlock
from ebbtide.scheduling.request import Request

_MOST_NAMED = 3


class Reports:
    def __init__(self, fleet: Fleet, actors: Actors, groups: Groups, scaler: Scaler) -> None:
        self.findings: dict[object, str | None] = {}  # Why a shape or a gang may wait for ever.
        self._scaler = scaler
        self._fleet = fleet
        self._actors = actors
        self._groups = groups
        self._scheduler = actors.scheduler
        self._membership = actors.membership

    def why_waiting(self, request: Request, now: float) -> str:
        reason = self._scheduler.explain(request)
        if request.key in self._scheduler.waiting:
            finding = self.findings.get(request.gang or request.shape)
            return "; ".join(filter(None, [reason, finding, self._scaler.explain(request, now)]))
        return reason

    def _wait(self, request: Request, now: float) -> str:
        """The same, to follow "is"."""
        reason = self.why_waiting(request, now)
        return reason if reason.startswith("waiting") else f"waiting: {reason}"

    def blockers(self, request: Request) -> str | None:
        names = []
        for lease in deadlock.blockers(self._scheduler, request):
            actor, group = self._actors.by_lease.get(lease.id), self._groups.by_lease.get(lease.id)
            if actor or group or lease.shape.kind == "task":
                names.append(actor.title if actor else group.id if group else "a waiting task")
            else:
                return None  # It has been told to end.
        if not names:
            return None
        return (
            f"the room is held by {_some(list(dict.fromkeys(names)))}, and the cluster cannot grow"
        )

    def why_resident(self, residents: Residents[Any], name: str, now: float) -> str:
        resident = residents.all.get(name)
        if resident is None:
            return residents.epitaph(name).reason
        if isinstance(resident, Actor):
            return f"{resident.title} is {self.of_actor(resident, now)}"
        return f"{name} is {self.of_group(resident, now)}"

    def of_actor(self, actor: Actor, now: float) -> str:
        if actor.fence is not None:
            return f"waiting to restart until it is certain that {actor.fence} has stopped"
        waiting = actor.request and self._wait(actor.request, now)
        if actor.home is None:
            return waiting or (f"starting on {actor.next.node}" if actor.next else "starting")
        text = f"running on {actor.home.node}"
        if actor.next is not None:
            return f"{text}, and moves to {actor.next.node} when its running calls finish"
        if actor.obstacle is not None:
            return f"{text}, and could not move: {actor.obstacle}"
        if waiting:
            return f"{text}, and has nowhere to move yet: {waiting}"
        if actor.traits.leaves_on_drain:
            return f"{text}, and leaves by itself in a drain"
        return text if actor.traits.movable else f"{text}, and is not movable"

    def of_group(self, group: Group, now: float) -> str:
        if group.request is not None:
            return self._wait(group.request, now)
        if group.ready:
            return "ready"
        return "being confirmed by its nodes" if group.pending else "shrinking as its calls finish"

    def why_here(self, member: Member, now: float) -> str:
        """Why the node has not left."""
        pool, waited = member.pool, now - member.since
        if member.state is NodeState.BOOTING:
            text = f"{member.id} has been booting for {waited:.1f} s because {member.reason}"
            return f"{text}; its provider says: {member.delay}" if member.delay else text
        if member.state is NodeState.STOPPING:
            text = f"{member.id} is waiting for its provider to confirm that it has stopped"
            return text if pool and pool.reachable else f"{text}, and its manager is not connected"
        if self._membership.sessions[member.id].peer is None:
            return f"{member.id} is out of touch, and the head is waiting for it to come back"
        held = self._scheduler.ledger.on_node[member.id]
        if member.state is NodeState.DRAINING:
            rest = self._actors_on(member, now) or self._calls_on(member)
            return f"{member.id} has been draining for {waited:.1f} s ({member.reason}): {rest}"
        if held:
            text = f"{member.id} is in use, with {len(held)} lease{'s' * (len(held) > 1)}"
            return ": ".join(filter(None, [text, self._actors_on(member, now)]))
        return self._why_idle(member, now)

    def _actors_on(self, member: Member, now: float) -> str:
        """Those that cannot move come first."""
        held = self._scheduler.ledger.on_node[member.id]
        actors = [self._actors.by_lease[n] for n in held if n in self._actors.by_lease]
        actors.sort(key=lambda actor: actor.traits.movable and not actor.obstacle)
        return _some([f"{a.title} is {self.of_actor(a, now)}" for a in actors], "; ")

    def _calls_on(self, member: Member) -> str:
        ledger = self._scheduler.ledger
        running = sum(lease.shape.kind == "task" for lease in ledger.on_node[member.id].values())
        text = f"{running} still running" if running else "a client has yet to confirm results"
        loans = len(ledger.accounts[member.id].loans)
        return f"{text}, of which {loans} waiting for other work" if loans else text

    def _why_idle(self, member: Member, now: float) -> str:
        pool = member.pool
        if member.cluster != DEFAULT or member.lender:
            return f"{member.id} is idle in {title(member.cluster)}, {self._why_kept(member)}"
        if pool is None:
            return f"{member.id} is idle; it was started by hand, so it stays until it is drained"
        if len(pool.having(NodeState.BOOTING, NodeState.READY)) <= pool.minimum:
            return f"{member.id} is idle, and kept because the minimum is {pool.minimum}"
        if member.needed_at >= now:
            return f"{member.id} is idle, and kept as a spare or for work that waits"
        if not self._fleet.policy.may_remove(member.id, pool.type):
            return f"{member.id} is idle, and kept by the scaling policy"
        left = max(0.0, member.needed_at + pool.idle_timeout_s - now)
        return f"{member.id} is idle, and will be stopped in {left:.1f} s"

    def _why_kept(self, member: Member) -> str:
        for supply in () if member.lender else self._scaler.supplies.get(member.cluster, ()):
            own = len(supply.ready) - supply.borrowed
            if supply.type.name == member.type and own <= supply.minimum:
                return f"which is guaranteed {supply.minimum}"
        return "and goes back in a moment unless it is needed"


def _some(texts: list[str], separator: str = ", ") -> str:
    more = len(texts) - _MOST_NAMED
    return separator.join(texts[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
