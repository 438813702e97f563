"""What `ebbtide why` finds out."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ebbtide.cli import render
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, NotFound
from ebbtide.model.overview import ClusterSummary, Overview
from ebbtide.model.status import Job, JobState, VirtualCluster

if TYPE_CHECKING:
    from ebbtide.client.session import Session

ASK_EVERY_S = 1.0


class Reason(Struct):
    id: str
    kind: str
    reason: str


def of_one(session: "Session", name: str) -> Reason:
    # Nodes come first, since a node's id begins with its type, which may be "job" or "actor".
    with contextlib.suppress(NotFound):
        return Reason(name, "node", session.ask(str, m.WhyNode, name).result())
    kind = name.partition("-")[0]
    if kind == "job":
        with contextlib.suppress(NotFound):
            [job] = session.ask(list[Job], m.ListJobs, name).result()
            state = f"{name} {'has' if job.state.final else 'is'} {job.state}"
            return Reason(name, kind, state + f": {job.reason}" * bool(job.reason))
    with contextlib.suppress(NotFound, AuthError):  # A read-only token cannot look a name up.
        name, kind = session.ask(m.ActorInfo, m.FindActor, name).result().id, "actor"
    if kind in ("actor", "group"):
        return Reason(name, kind, session.ask(str, m.WhyResident, name).result())
    with contextlib.suppress(NotFound, AuthError):
        [team] = session.ask(list[VirtualCluster], m.ListClusters, name).result()
        reason = _shortfall(team) or "not short of any node that it is guaranteed"
        return Reason(name, "virtual cluster", f"{name} is {reason}")
    kinds = "node, actor, group, job or virtual cluster"
    raise NotFound(f"there is no {kinds} {name!r}; `ebbtide status` has the ids")


def while_draining(session: "Session", node: str, drained: Future[Any]) -> Iterator[str]:
    """What holds the node, whenever that changes."""
    said = ""
    while not wait([drained], ASK_EVERY_S).done:
        with contextlib.suppress(NotFound):
            # Without how long it has been draining, which always changes.
            reason = session.ask(str, m.WhyNode, node).result().split("): ", 1)[-1]
            if reason != said:
                yield (said := reason)


def _shortfall(team: VirtualCluster | ClusterSummary) -> str:
    short = ", ".join(f"{kind} by {count:,}" for kind, count in team.shortfall.items())
    return short and f"short of {short}" + f": {team.reason}" * bool(team.reason)


def held_up(cluster: Overview) -> list[Reason]:
    """What waits for something other than room, and so is not among the requests."""
    found = [Reason(a.id, "actor", f"{a.title} is {a.state}") for a in cluster.actors if not a.node]
    found += (Reason(g.id, "group", g.state) for g in cluster.groups if None in g.nodes)
    found += (Reason(j.id, "job", j.reason) for j in cluster.jobs if j.state is JobState.WAITING)
    asking = {render.asker(work.client) for work in cluster.waiting}
    found = [reason for reason in found if reason.id not in asking]
    for team in cluster.virtual_clusters:
        if team.shortfall:
            found.append(Reason(team.name, "virtual cluster", _shortfall(team)))
    troubled = filter(render.trouble, cluster.managers)
    return found + [Reason(pool.name, "node type", render.trouble(pool)) for pool in troubled]
