"""What the head lists for a client: only what its virtual cluster may see."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import TypeVar

from ebbtide.head import records
from ebbtide.head.actors import Actor, Actors
from ebbtide.head.clusters import Clusters
from ebbtide.head.groups import Group, Groups
from ebbtide.head.jobs import Jobs
from ebbtide.head.meter import Meter
from ebbtide.head.reports import Reports
from ebbtide.model import status
from ebbtide.model.credentials import Principal
from ebbtide.model.messages import GetOverview
from ebbtide.model.nodes import NodeState
from ebbtide.model.overview import MAX_ROWS, ClusterSummary, Overview, Spending, Stay, Tally
from ebbtide.model.resources import to_public
from ebbtide.model.shape import root_of
from ebbtide.model.version import __version__
from ebbtide.model.virtual import DEFAULT
from ebbtide.scaling.fleet import Fleet, Member, Pool
from ebbtide.scheduling.request import Request

T = TypeVar("T")


class _Rank(IntEnum):
    """The order of nodes in an overview: those that an operator is likeliest to ask about first."""

    DRAINING = auto()
    STOPPING = auto()
    BOOTING = auto()
    HELD = auto()  # By an actor or a group.
    IDLE = auto()
    RUNNING_TASKS = auto()


_RANK_OF_STATE = {state: _Rank[state.name] for state in NodeState if state is not NodeState.READY}


class Listings:
    def __init__(
        self,
        fleet: Fleet,
        actors: Actors,
        groups: Groups,
        clusters: Clusters,
        jobs: Jobs,
        reports: Reports,
        meter: Meter,
    ) -> None:
        self.reports = reports
        self._meter = meter
        self._clusters = clusters
        self._jobs = jobs
        self._fleet = fleet
        self._actors = actors
        self._groups = groups
        self._scheduler = actors.scheduler
        self._membership = actors.membership

    def clusters(self, within: str) -> list[str]:
        return [c.name for c in self._fleet.children(DEFAULT) if not c.job and sees(within, c.name)]

    def jobs(self, within: str, jobs: dict[str, records.Job]) -> list[str]:
        return [name for name, job in jobs.items() if sees(within, job.principal.cluster)]

    def nodes(self, within: str) -> list[status.Node]:
        return [self._node(member) for member in self._members(within)]

    def summary(self, within: str, now: float) -> status.Status:
        requests = self._requests(within)
        return status.Status(
            nodes=self.nodes(within),
            managers=self._managers(within),
            waiting=[self._waiting(request, now) for request in requests],
            actors=[self._actor(actor, now) for actor in self._own_actors(within)],
            groups=[self._group(group, now) for group in self._own_groups(within)],
            virtual_clusters=self._clusters.describe(self.clusters(within), now),
            jobs=[self._jobs.describe(n, now) for n in self.jobs(within, self._jobs.unfinished)],
            events=self._events(within),
            clients=self._clients(within, requests),
            epoch=self._membership.epoch,
        )

    def overview(self, asked: GetOverview, who: Principal, now: float) -> Overview:
        within, meter, rows = who.cluster, self._meter, max(0, min(asked.rows, MAX_ROWS))
        meter.refresh(now)
        tallies = _seen(within, meter.tallies, lambda tally: tally.virtual_cluster or DEFAULT)
        sample, history, spending = meter.latest, meter.history * asked.history, meter.spending
        if within != DEFAULT:  # The rest is metered only for the whole.
            fronts = _seen(within, self._scheduler.fronts(), lambda front: front.shape.cluster)
            sample, history, spending = meter.sample(tallies, fronts, now), [], Spending()
        members, skip = self._members(within), max(0, asked.skip)
        other_versions = sum(n.info is not None and n.info.version != __version__ for n in members)
        if match := asked.match.casefold():
            members = [member for member in members if match in _searchable(member)]
        requests, actors = self._requests(within), self._own_actors(within)
        groups, jobs = self._own_groups(within), self.jobs(within, self._jobs.all)
        clusters = self.clusters(within)
        return Overview(
            now=sample,
            history=history,
            spending=spending,
            tallies=tallies,
            managers=self._managers(within),
            virtual_clusters=self._first_clusters(clusters, tallies, rows, now),
            nodes=[
                Stay(self._node(member), self.reports.why_here(member, now))
                for member in sorted(members, key=self._rank)[skip : skip + rows]
            ],
            waiting=[
                self._waiting(request, now)
                for request in heapq.nsmallest(rows, requests, key=lambda r: r.oldest_at)
            ],
            actors=[
                self._actor(actor, now) for actor in heapq.nsmallest(rows, actors, key=_settled)
            ],
            groups=[
                self._group(group, now)
                for group in heapq.nsmallest(rows, groups, key=lambda g: g.ready)
            ],
            jobs=[
                self._jobs.describe(name, now)
                for name in heapq.nsmallest(rows, reversed(jobs), key=self._progress)
            ],
            events=self._events(within)[::-1][:rows],
            counts={
                "nodes": len(members),
                "waiting": len(requests),
                "actors": len(actors),
                "groups": len(groups),
                "jobs": len(jobs),
                "virtual_clusters": len(clusters),
            },
            clients=self._clients(within, requests),
            version=__version__,
            other_versions=other_versions,
            user=who.user,
            role=who.role,
            virtual_cluster=within or None,
        )

    def _first_clusters(
        self, names: list[str], tallies: list[Tally], rows: int, now: float
    ) -> list[ClusterSummary]:
        """Describing one is costly, so the tallies pick those that may be short of nodes."""
        ready = Counter[tuple[str, str]]()
        for tally in tallies:
            if tally.virtual_cluster and tally.state is NodeState.READY:
                ready[tally.virtual_cluster.partition("/")[0], tally.type] += tally.nodes

        def has_its_guarantee(name: str) -> bool:
            cluster = self._fleet.clusters[name]
            return all(ready[name, kind] >= cluster.guarantee(kind) for kind in cluster.nodes)

        first = heapq.nsmallest(rows, names, key=has_its_guarantee)
        return list(map(ClusterSummary.of, self._clusters.describe(first, now)))

    def _managers(self, within: str) -> list[status.Manager]:
        """A virtual cluster sees those of the types that it may have."""
        cluster = self._fleet.clusters.get(within)
        return [
            _manager(pool)
            for kind, pool in self._fleet.pools.items()
            if within == DEFAULT or (cluster and kind in cluster.nodes)
        ]

    def _clients(self, within: str, requests: list[Request]) -> int:
        """Commands and dashboards connect as clients too, but none of them asks for work."""
        waiting = {request.owner for request in requests}
        return sum(
            bool(owner.routes or owner.watching or name in waiting)
            for name, owner in self._actors.owners.items()
            if name == root_of(name) and sees(within, owner.principal.cluster)
        )

    def _members(self, within: str) -> list[Member]:
        return _seen(within, self._fleet.members.values(), lambda member: member.place)

    def _events(self, within: str) -> list[status.Event]:
        return _seen(within, self._fleet.events, lambda event: event.virtual_cluster or DEFAULT)

    def _requests(self, within: str) -> list[Request]:
        requests = itertools.chain(self._scheduler.fronts(), self._scheduler.infeasible.values())
        return _seen(within, requests, lambda request: request.shape.cluster)

    def _own_actors(self, within: str) -> list[Actor]:
        actors = (actor for actor in self._actors.all.values() if actor.id not in self._jobs.all)
        return _seen(within, actors, lambda actor: actor.shape.cluster)

    def _own_groups(self, within: str) -> list[Group]:
        return _seen(within, self._groups.all.values(), lambda group: group.principal.cluster)

    def _rank(self, member: Member) -> _Rank:
        if member.state is not NodeState.READY:
            return _RANK_OF_STATE[member.state]
        leases = self._scheduler.ledger.accounts[member.id].leases
        if not leases:
            return _Rank.IDLE
        oldest = next(iter(leases.values()))  # Looking at all would be slow on a large cluster.
        return _Rank.RUNNING_TASKS if oldest.shape.kind == "task" else _Rank.HELD

    def _progress(self, job: str) -> tuple[bool, bool]:
        state = self._jobs.all[job].state
        return state.final, state is not status.JobState.WAITING

    def _waiting(self, request: Request, now: float) -> status.Waiting:
        return status.Waiting(
            client=request.owner,
            needs=str(request),
            count=self._scheduler.behind(request),
            seconds=now - request.oldest_at,
            reason=self.reports.why_waiting(request, now),
        )

    def _actor(self, actor: Actor, now: float) -> status.Actor:
        node = actor.home.node if actor.home else None
        state = self.reports.of_actor(actor, now)
        return status.Actor(actor.id, actor.title, node, state, actor.principal.user)

    def _group(self, group: Group, now: float) -> status.Group:
        state = self.reports.of_group(group, now)
        return status.Group(group.id, group.strategy, group.nodes, state, group.principal.user)

    def _node(self, member: Member) -> status.Node:
        offer = member.info or (member.pool.type if member.pool else None)
        assert offer is not None, member
        account = self._scheduler.ledger.accounts.get(member.id)
        session = self._membership.sessions.get(member.id)
        return status.Node(
            id=member.id,
            type=member.type,
            state=member.state,
            total=to_public(offer.total),
            free=to_public(
                {name: max(0, account.free[name]) if account else 0 for name in offer.total}
            ),
            labels=offer.labels,
            pid=member.info.pid if member.info else None,
            version=member.info.version if member.info else None,
            manager=(session and session.manager)
            or (member.pool.type.name if member.pool else None),
            virtual_cluster=member.cluster or None,
            lent_by=member.lender if member.heading == member.cluster else None,
        )


def _searchable(member: Member) -> str:
    version = member.info.version if member.info else ""
    return f"{member.id} {member.state} {member.place} {version}".casefold()


def _settled(actor: Actor) -> bool:
    return actor.home is not None and actor.request is None


def _seen(within: str, items: Iterable[T], cluster_of: Callable[[T], str]) -> list[T]:
    if within == DEFAULT:
        return list(items)
    return [item for item in items if sees(within, cluster_of(item))]


def sees(within: str, cluster: str) -> bool:
    """A client of the default cluster sees all; any other, its own and those of its jobs."""
    return within in (DEFAULT, cluster, cluster.partition("/")[0])


def _manager(pool: Pool) -> status.Manager:
    return status.Manager(
        name=pool.type.name,
        min_nodes=pool.minimum,
        max_nodes=pool.maximum,
        nodes=len(pool.members),
        error=pool.error or pool.listing_error,
        connected=pool.reachable,
        delay=next((n.delay for n in pool.having(NodeState.BOOTING) if n.delay), None),
    )
