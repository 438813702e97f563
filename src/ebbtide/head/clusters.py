"""Making, changing and removing virtual clusters. The autoscaler gives them their nodes."""

from collections import defaultdict

from msgspec import structs

from ebbtide.head.actors import Actors
from ebbtide.head.groups import Groups
from ebbtide.head.scaler import Scaler
from ebbtide.model import messages as m
from ebbtide.model import status
from ebbtide.model.errors import NotFound, Refused
from ebbtide.model.nodes import MAX_NODES, NodeState
from ebbtide.model.plugins import nearest
from ebbtide.model.virtual import (
    DEFAULT,
    MAX_CLUSTERS,
    Quotas,
    VirtualCluster,
    check_cluster_name,
    title,
)
from ebbtide.scaling import autoscaler
from ebbtide.scaling.fleet import Fleet, Member
from ebbtide.scaling.supply import Census


class Clusters:
    def __init__(self, fleet: Fleet, actors: Actors, groups: Groups, scaler: Scaler) -> None:
        self._fleet = fleet
        self._residents = actors, groups
        self._scaler = scaler
        self._scheduler = actors.scheduler
        self._membership = actors.membership

    def census(self, now: float) -> Census:
        return Census(self._fleet, self._scheduler.ledger, (), now)

    def find(self, name: str) -> VirtualCluster:
        if name not in self._fleet.clusters:
            known = [c.name for c in self._fleet.children(DEFAULT) if not c.job]
            hint = f": {nearest(name, known)}" if known else ""
            raise NotFound(f"there is no virtual cluster {name!r}{hint}")
        return self._fleet.clusters[name]

    def put(self, cluster: VirtualCluster) -> None:
        self._fleet.set_cluster(cluster.name, cluster)
        limits = {kind: limit for kind, (_, limit) in cluster.nodes.items()}
        self._scheduler.set_cluster(cluster.name, limits)

    def create(self, order: m.CreateCluster, stamp: str, now: float) -> None:
        check_cluster_name(order.name)
        if known := self._fleet.clusters.get(order.name):
            if known.order == stamp:
                return
            raise Refused(f"a virtual cluster named {order.name!r} exists")
        if sum(not cluster.job for cluster in self._fleet.children(DEFAULT)) >= MAX_CLUSTERS:
            raise Refused(f"there can be at most {MAX_CLUSTERS:,} virtual clusters")
        self._check_quotas(order.nodes, {}, now)
        self.put(
            VirtualCluster(
                order.name, order.nodes, DEFAULT, order.divisible, order.lend, order.reclaim_s
            )
        )
        self._fleet.clusters[order.name].order = stamp

    def update(self, order: m.UpdateCluster, stamp: str, now: float) -> None:
        old = self._changeable(order.name)
        if old.order == stamp:
            return
        if order.revision not in (None, old.revision):
            raise Refused(
                f"{title(old.name)} has changed since it was read: its revision is "
                f"{old.revision}, so {order.revision} is stale"
            )
        if order.nodes is not None:
            self._check_quotas(order.nodes, old.nodes, now)
        given = {"nodes": order.nodes, "lend": order.lend, "reclaim_s": order.reclaim_s}
        new = structs.replace(old, **{k: v for k, v in given.items() if v is not None})
        if structs.astuple(new) == structs.astuple(old) and order.deadline_s is None:
            return
        new.revision, new.order, new.deadline_s = old.revision + 1, stamp, order.deadline_s
        self.put(new)
        for member in self._fleet.members.values() if order.deadline_s is not None else ():
            if member.cluster == new.name != member.heading and not member.leaving:
                self._membership.move(
                    member, member.heading, member.reason, now, member.lender, order.deadline_s
                )

    def _changeable(self, name: str) -> VirtualCluster:
        check_cluster_name(name.partition("/")[0])
        if (cluster := self.find(name)).job:
            raise Refused(f"{name} belongs to a job, and ends with it")
        return cluster

    def _check_quotas(self, quotas: Quotas, old: Quotas, now: float) -> None:
        census = self.census(now)
        if not quotas:
            raise Refused("a virtual cluster needs a guarantee and a limit for some type of node")
        for kind, (guarantee, limit) in quotas.items():
            if not 0 <= guarantee <= limit <= MAX_NODES:
                raise Refused(
                    f"the guarantee of {kind} must be from 0 to its limit, and that at most "
                    f"{MAX_NODES:,}, not {guarantee} and {limit}"
                )
            if kind not in census.types and kind not in old:
                raise NotFound(f"there is no node type {kind!r}: {nearest(kind, census.types)}")
            had, capacity = old.get(kind, (0, 0))[0], census.capacity(kind)
            others = self.promised(kind) - had
            if guarantee > max(had, capacity - others):
                raise Refused(
                    f"a guarantee of {guarantee} {kind} can never be met: the type has at most "
                    f"{capacity}, and others are guaranteed {others}, so the most is "
                    f"{max(0, capacity - others)}"
                )

    def promised(self, kind: str) -> int:
        return sum(c.guarantee(kind) for c in self._fleet.children(DEFAULT) if not c.job)

    def users(self, name: str) -> tuple[list[str], bool]:
        """What is in it until it is ended, and whether any task is, or waits to be."""
        self._changeable(name)
        lasting = [job.job or "" for job in self._fleet.children(name)]
        for residents in self._residents:
            lasting += (r.id for r in residents.all.values() if r.principal.cluster == name)
        leases = (account.leases for account in self._scheduler.ledger.by_cluster.get(name, ()))
        asking = (request.shape.cluster == name for request in self._scheduler.requests.values())
        return lasting, any(leases) or any(asking)

    def remove(self, name: str, reason: str, now: float) -> None:
        """Whatever is in it is ended, and its nodes go back to its parent."""
        cluster = self._fleet.clusters[name]
        for residents in self._residents:
            residents.end_where(lambda r: r.principal.cluster == name, reason, now)
        self._fleet.set_cluster(name, None)
        self._scheduler.set_cluster(name, None)
        for member in self._fleet.members.values():
            if name in (member.cluster, member.heading, member.lender):
                heading = member.heading
                if heading == name or member.lender == name:
                    owner = None if member.lender == name else member.lender
                    heading = owner or cluster.parent or DEFAULT
                lender = member.lender if heading == member.heading != DEFAULT else None
                deadline_s = 0.0 if member.cluster == name else None
                self._membership.move(member, heading, reason, now, lender, deadline_s)

    def describe(self, names: list[str], now: float) -> list[status.VirtualCluster]:
        if not names:
            return []
        census = self.census(now)
        serving: defaultdict[str, list[Member]] = defaultdict(list)  # By cluster, and by lender.
        for member in self._fleet.members.values():
            if member.state in (NodeState.READY, NodeState.DRAINING):
                for name in {member.cluster, member.cluster.partition("/")[0], member.lender}:
                    if name is not None:
                        serving[name].append(member)
        return [self._describe(self.find(name), serving[name], census, now) for name in names]

    def _describe(
        self, cluster: VirtualCluster, serving: list[Member], census: Census, now: float
    ) -> status.VirtualCluster:
        name = cluster.name
        family = {name, *(job.name for job in self._fleet.children(name))}
        shortfall = {}
        for kind, (guarantee, _) in cluster.nodes.items():
            there = (n for job in family for n in census.own[job, kind] if n.cluster in family)
            count = sum(n.state is not NodeState.BOOTING for n in there)
            if (short := guarantee - count - len(census.lent[name, kind])) > 0:
                shortfall[kind] = short
        lacking = (s for s in self._scaler.supplies.get(name, ()) if s.type.name in shortfall)
        return status.VirtualCluster(
            name=name,
            nodes=cluster.nodes,
            divisible=cluster.divisible,
            lend=cluster.lend,
            revision=cluster.revision,
            members=[member.id for member in serving if member.cluster in family],
            borrowed=[n.id for n in serving if n.cluster == name == n.heading and n.lender],
            lent=[member.id for member in serving if member.lender == name],
            shortfall=shortfall,
            reason="; ".join(
                note for s in lacking for note in autoscaler.notes(s, now, limits=False)
            ),
        )
