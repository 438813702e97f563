"""Running the autoscaler for each virtual cluster, and carrying out what it plans."""

import itertools
from collections.abc import Collection

from ebbtide.head.membership import Membership
from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.virtual import DEFAULT, VirtualCluster, title
from ebbtide.scaling import autoscaler
from ebbtide.scaling.consolidation import CHECK_EVERY_S
from ebbtide.scaling.fleet import Fleet, Member, Purpose
from ebbtide.scaling.outlook import SETTLE_S, Holds, Outlook, Plan
from ebbtide.scaling.supply import LEND_AFTER_S, Census, Option, Source, Supply
from ebbtide.scheduling.request import Request
from ebbtide.scheduling.scheduler import Scheduler

# A plan looks at every node, so beyond this many, plans are this far apart for each one.
SMALL = 200
REST_S = 0.0001
MAX_GAINS_PER_PLAN = 2000


class Scaler:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, membership: Membership) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._membership = membership
        self._consolidate_at, self._planned_at = 0.0, -NEVER
        self._settled_at = -NEVER
        self.supplies: dict[str, list[Supply]] = {}  # As the last plan saw them.
        self.wake_at = NEVER

    def may_supply(self, request: Request) -> bool:
        supplies = self.supplies.get(request.shape.cluster)
        return supplies is None or autoscaler.may_supply(supplies, request)

    def explain(self, request: Request, now: float) -> str:
        return autoscaler.explain(self.supplies.get(request.shape.cluster, []), request, now)

    def decide(self, holds: Holds, now: float) -> None:
        fleet, ledger = self._fleet, self._scheduler.ledger
        size = len(fleet.members) + len(self._scheduler.lines) + 10 * len(fleet.clusters)
        if size > SMALL and now < self._planned_at + size * REST_S:
            self.wake_at = self._planned_at + size * REST_S
            return
        self.wake_at, self.supplies, self._planned_at = NEVER, {}, now
        if self._membership.recovering:
            self._settled_at = NEVER
            return
        # A call on a node that came back late may have been given a second lease, which soon ends.
        self._settled_at = min(self._settled_at, now + SETTLE_S)
        if now < self._settled_at:
            self.wake_at = self._settled_at
            return
        waiting: dict[str, list[Collection[Request]]] = {}
        for line in self._scheduler.lines.values():
            waiting.setdefault(next(iter(line.values())).shape.cluster, []).append(line.values())
        if consolidate := now >= self._consolidate_at:
            self._consolidate_at = now + CHECK_EVERY_S
        census = None
        # Jobs in their order, then those that have nodes to win back, and the default one last.
        for cluster in sorted(
            fleet.clusters.values(), key=lambda c: (not c.job, not c.parent, not c.name)
        ):
            census = census or Census(fleet, ledger, holds.fixed, now)
            supplies = self.supplies[cluster.name] = census.supplies(cluster, holds.moving)
            lines = waiting.get(cluster.name, [])
            outlook = Outlook(supplies, lines, fleet, self._scheduler, holds, now)
            plan = autoscaler.plan(outlook, consolidate)
            self._carry_out(plan, cluster, now)
            if plan.gain or plan.remove or plan.resume or self._tidy(cluster, census, holds, now):
                census, self.wake_at = None, now
            self.wake_at = min(self.wake_at, plan.wake_at)
        if waiting and any(cluster.lend for cluster in fleet.clusters.values()):
            self.wake_at = min(self.wake_at, now + LEND_AFTER_S)

    def _carry_out(self, plan: Plan, cluster: VirtualCluster, now: float) -> None:
        membership = self._membership
        each = ((s, option, why) for s, option, count, why in plan.gain for _ in range(count))
        for gain in itertools.islice(each, MAX_GAINS_PER_PLAN):
            self._gain(*gain, now)
        for member, reason, purpose in plan.remove:
            if member.lender is not None:
                membership.move(member, member.lender, reason, now, deadline_s=cluster.deadline_s)
            elif cluster.parent is None:
                membership.drain(member, None, reason, now, purpose)
            else:
                over = purpose is Purpose.STOP and member.cluster == cluster.name
                deadline_s = cluster.deadline_s if over else None
                membership.move(member, cluster.parent, reason, now, deadline_s=deadline_s)
        for member, reason in plan.resume.items():
            membership.move(member, member.cluster, reason, now)
        over_limit = (name for name, _ in self._fleet.over_since)
        if cluster.deadline_s is not None and cluster.name not in over_limit:
            cluster.deadline_s = None  # The order that gave it has been carried out.
            self._fleet.changed_clusters.add(cluster.name)

    def _gain(self, supply: Supply, option: Option, reason: str, now: float) -> None:
        name, member = supply.cluster.name, option.member
        if member is None:
            self._fleet.add(supply.type.name, supply.pool, reason, now, name)
        elif option.source is Source.LOAN:
            self._membership.move(member, name, reason, now, lender=member.heading)
        elif option.source is Source.LENT:
            self._reclaim(member, name, now)
        else:
            self._membership.move(member, name, reason, now)

    def _reclaim(self, member: Member, heading: str, now: float) -> None:
        lender = self._fleet.clusters[member.lender or DEFAULT]
        reason = f"{title(lender.name)} wants back the node that it lent"
        self._membership.move(member, heading, reason, now, deadline_s=lender.reclaim_s)

    def _tidy(self, cluster: VirtualCluster, census: Census, holds: Holds, now: float) -> bool:
        """Make one move that no demand calls for. True if there was one."""
        on_node, move = self._scheduler.ledger.on_node, self._membership.move
        for supply in self.supplies[cluster.name] if cluster.parent is not None else ():
            kind = supply.type.name
            if lent := census.lent[cluster.name, kind]:
                surplus = census.held(cluster, kind) - cluster.guarantee(kind)
                if not cluster.lend or surplus > len(supply.ready) + len(supply.coming):
                    self._reclaim(lent[0], cluster.name, now)
                    return True
            options = {option.source: option.member for option in reversed(supply.options)}
            busy = (n for n in supply.coming if on_node.get(n.id) and n.deadline_at is None)
            slow = next((n for n in busy if n.cluster != cluster.name and not n.lender), None)
            if slow and (free := options.get(Source.FREE)):
                move(slow, cluster.parent or DEFAULT, "another node fell idle first", now)
                move(free, cluster.name, f"it is idle, and {slow.id} is not", now)
                return True
            for option in supply.options:
                if (member := option.member) and option.source is Source.OUTGOING and supply.room:
                    leases = on_node.get(member.id, {}).values()
                    stuck = any(n.shape.kind != "task" and not holds.may_move(n) for n in leases)
                    if (
                        stuck
                        and member.state is NodeState.DRAINING
                        and member.cluster == cluster.name
                    ):
                        move(member, cluster.name, "something on it cannot move after all", now)
                        return True
        return False
