"""What `ebbtide why` finds out."""

import contextlib
from typing import TYPE_CHECKING

from msgspec import Struct

from ebbtide.cli import render
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, NotFound
from ebbtide.model.overview import Overview
from ebbtide.model.status import Job, JobState

if TYPE_CHECKING:
    from ebbtide.client.session import Session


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
    raise NotFound(f"there is no node, actor, group or job {name!r}; `ebbtide status` has the ids")


def held_up(cluster: Overview) -> list[Reason]:
    """What waits for something other than room, and so is not among the requests."""
    found = [Reason(a.id, "actor", f"{a.title} is {a.state}") for a in cluster.actors if not a.node]
    found += (Reason(g.id, "group", g.state) for g in cluster.groups if None in g.nodes)
    found += (Reason(j.id, "job", j.reason) for j in cluster.jobs if j.state is JobState.WAITING)
    asking = {render.asker(work.client) for work in cluster.waiting}
    found = [reason for reason in found if reason.id not in asking]
    for team in cluster.virtual_clusters:
        if short := ", ".join(f"{kind} by {count:,}" for kind, count in team.shortfall.items()):
            found.append(Reason(team.name, "virtual cluster", f"short of {short}: {team.reason}"))
    troubled = filter(render.trouble, cluster.managers)
    return found + [Reason(pool.name, "node type", render.trouble(pool)) for pool in troubled]
