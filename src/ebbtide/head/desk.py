"""Clients' questions and orders: who may give each, and the answer."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from ebbtide.head.actors import Actors
from ebbtide.head.clusters import Clusters
from ebbtide.head.groups import Groups
from ebbtide.head.jobs import Jobs
from ebbtide.head.keyring import Keyring
from ebbtide.head.listings import Listings, sees
from ebbtide.head.owners import Owner
from ebbtide.head.residents import Residents
from ebbtide.head.uploads import Uploads
from ebbtide.model import messages as m
from ebbtide.model.errors import AuthError, NotFound, Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState, check_limits
from ebbtide.model.status import DrainReport, JobState, LogPiece
from ebbtide.model.virtual import DEFAULT, title
from ebbtide.scaling.fleet import Fleet, Member

# These are answered after the next pass, so that they reflect all that was said before them.
_QUERIES = (
    *(m.GetStatus, m.GetOverview, m.GetNodes, m.ListClusters, m.ListJobs),
    *(m.WhyShape, m.WhyNode, m.WhyResident),
)
_FOR_ADMINS = (
    *(m.DrainNode, m.SetLimits, m.CreateToken, m.ListTokens, m.RevokeToken),
    *(m.CreateCluster, m.UpdateCluster, m.RemoveCluster),
)
_ABOUT_A_JOB = (m.StopJob, m.AwaitJob, m.ReadLog, m.JobOutput, m.JobExited)
# In place of an answer: another part gives it later, or the question is put again after each pass.
_LATER, _AGAIN = object(), object()
# The leases of calls that have just finished linger, so a virtual cluster gets this long to empty.
SETTLE_S = 0.3


class Parts(Struct):
    fleet: Fleet
    actors: Actors
    groups: Groups
    clusters: Clusters
    jobs: Jobs
    keyring: Keyring
    uploads: Uploads


class Desk:
    def __init__(
        self, parts: Parts, listings: Listings, revoke: Callable[[str, float], None]
    ) -> None:
        self.listings, self.reports = listings, listings.reports
        self.awaiting_minimum: list[tuple[str, int]] = []
        self.wake_at = NEVER
        self._parts = parts
        self._revoke = revoke
        self._owners = parts.actors.owners
        self._open: list[tuple[Owner, m.Question, float]] = []

    def kind_of(self, name: str) -> Residents[Any]:
        return self._parts.groups if name.startswith("group-") else self._parts.actors

    def resident_of(self, owner: str) -> tuple[Residents[Any], Any]:
        name = owner.rpartition("/")[2]
        residents = self.kind_of(name)
        return residents, residents.all.get(name)

    def hear(self, owner: Owner, question: m.Question, now: float) -> None:
        if isinstance(question, _QUERIES):
            self._open.append((owner, question, now))
        else:
            self._answer(owner, question, now, now)

    def after_pass(self, now: float) -> None:
        waiting, self._open, self.wake_at = self._open, [], NEVER
        for owner, question, since in waiting:
            if self._owners.get(owner.id) is owner:
                self._answer(owner, question, since, now)

    def _answer(self, owner: Owner, question: m.Question, since: float, now: float) -> None:
        try:
            self._authorise(owner, question)
            value = self._consider(owner, question, since, now)
        except (Refused, AuthError) as error:
            self._owners.tell(
                owner.id, m.Answer(question.id, None, str(error), type(error).__name__)
            )
        else:
            if value is _AGAIN:
                self._open.append((owner, question, since))
            elif value is not _LATER:
                self._owners.tell(owner.id, m.Answer(question.id, value))

    def _authorise(self, owner: Owner, question: m.Question) -> None:
        principal = owner.principal
        if isinstance(question, _QUERIES):
            if not sees(owner.team, self._cluster_asked_about(question, owner.team)):
                raise AuthError(f"this token is confined to {title(owner.team)}")
            return
        if principal.role == "read-only" or (
            isinstance(question, _FOR_ADMINS) and principal.role != "admin"
        ):
            needed = "an admin" if isinstance(question, _FOR_ADMINS) else "a user"
            raise AuthError(
                f"this needs {needed} token, and the role of {principal.user!r} is {principal.role}"
            )
        match question:
            case m.CreateActor():
                touched = [_checked_id(question.actor.id, "actor")]
                if refusal := self.group_refusal(question.shape.group, owner):
                    raise AuthError(refusal)
            case m.CreateGroup():
                touched = [_checked_id(question.group, "group")]
            case m.KillActor(_, name):
                touched = [name]
            case m.ResizeGroup() | m.ClearGroup() | m.RemoveGroup():
                touched = [question.group]
            case m.JobOutput(_, name) | m.JobExited(_, name) if principal.scope != name:
                raise AuthError(f"only {name} itself can report on it")
            case _:
                touched = []
        for name in touched:
            if self.kind_of(name).belongs_to_another(name, principal):
                raise AuthError(f"{name} belongs to another user")

    def _cluster_asked_about(self, query: m.Question, otherwise: str) -> str:
        parts = self._parts
        match query:
            case m.WhyNode(_, name) if name in parts.fleet.members:
                return parts.fleet.members[name].place
            case m.WhyResident(_, name) if name in self.kind_of(name).all:
                return str(self.kind_of(name).all[name].principal.cluster)
            case m.ListJobs(_, str() as name) if name in parts.jobs.all:
                return parts.jobs.all[name].principal.cluster
            case m.ListClusters(_, str() as name):
                return name
        return otherwise

    def group_refusal(self, name: str | None, owner: Owner) -> str | None:
        if group := self._parts.groups.all.get(name or ""):
            if not owner.principal.may_touch(group.principal.user):
                return f"{name} belongs to another user"
            if group.principal.cluster != owner.principal.cluster:
                return f"{name} is in {title(group.principal.cluster)}"
        return None

    def _consider(self, owner: Owner, question: m.Question, since: float, now: float) -> object:
        parts, principal = self._parts, owner.principal
        actors, groups = parts.actors, parts.groups
        match question:
            case m.CreateGroup():
                cluster = principal.cluster
                question.bundles = [structs.replace(s, cluster=cluster) for s in question.bundles]
                groups.create(owner.id, question, now)
            case m.RemoveGroup(_, name) if name in groups.all:
                groups.end(groups.all[name], f"{name} has been removed", now)
            case m.ClearGroup(_, name, keep):
                for actor in actors.in_group(name):
                    if actor.id not in keep:
                        actors.finish(actor, f"{name} was cleared", now)
            case m.CreateActor():
                actors.create(owner.id, principal, question, now)
            case m.KillActor(_, name) if name in actors.all:
                actors.finish(actors.all[name], "it was killed", now)
            case m.FindActor(_, name):
                return actors.named(name, principal).info
            case m.ResizeGroup(_, name, bundles):
                groups.resize(groups.find(name), bundles, now)
            case m.HasUpload(_, digest):
                return parts.uploads.has(digest)
            case m.AddUpload(_, digest, archive):
                parts.uploads.add(digest, archive, self._uploads_in_use())
            case m.AwaitMinimum():
                self.awaiting_minimum.append((owner.id, question.id))
                return _LATER
            case m.SubmitJob():
                parts.jobs.submit(question, principal, now)
            case _ if isinstance(question, _ABOUT_A_JOB):
                parts.jobs.find(question.job, principal)
                return self._about_job(question, now)
            case _ if isinstance(question, _QUERIES):
                return self._query(owner, question, now)
            case _:
                return self._administer(owner, question, since, now)
        return None

    def _uploads_in_use(self) -> set[str | None]:
        waiting = (job.runner for job in self._parts.jobs.unfinished.values())
        return {
            *(owner.upload for owner in self._owners.values()),
            *(actor.upload for actor in self._parts.actors.all.values()),
            *(runner.recipe.environment.upload for runner in waiting if runner),
        }

    def _about_job(self, question: m.Question, now: float) -> object:
        jobs = self._parts.jobs
        match question:
            case m.StopJob(_, name):
                jobs.stop(name, "it was told to stop", now)
            case m.AwaitJob(_, name, or_stopping):
                state = jobs.all[name].state
                over = state.final or (or_stopping and state is JobState.STOPPING)
                return jobs.describe(name, now) if over else _AGAIN
            case m.ReadLog(_, name, offset, follow):
                if follow and offset >= jobs.logs.end(name) and name in jobs.unfinished:
                    return _AGAIN
                return LogPiece(*jobs.logs.read(name, offset))
            case m.JobOutput(_, name, offset, data):
                jobs.logs.append(name, offset, data)
            case m.JobExited(_, name, code, reason):
                jobs.exited(name, code, reason, now)
        return None

    def _query(self, owner: Owner, question: m.Question, now: float) -> object:
        parts, within = self._parts, owner.principal.cluster
        match question:
            case m.GetNodes():
                return self.listings.nodes(within)
            case m.WhyShape(_, shape_id):
                request = parts.actors.scheduler.requests.get((owner.id, shape_id))
                return request and self.reports.why_waiting(request, now)
            case m.WhyNode(_, node):
                return self.reports.why_here(self._member(node), now)
            case m.WhyResident(_, name):
                return self.reports.why_resident(self.kind_of(name), name, now)
            case m.ListClusters(_, name):
                names = self.listings.clusters(within) if name is None else [name]
                return parts.clusters.describe(names, now)
            case m.ListJobs(_, name):
                if name is not None:
                    parts.jobs.find(name)
                names = self.listings.jobs(within, parts.jobs.all) if name is None else [name]
                return [parts.jobs.describe(name, now) for name in names]
        if isinstance(question, m.GetOverview):
            return self.listings.overview(question, owner.principal, now)
        return self.listings.summary(within, now)

    def _administer(self, owner: Owner, question: m.Question, since: float, now: float) -> object:
        parts = self._parts
        match question:
            case m.SetLimits(_, name, minimum, maximum):
                check_limits(minimum, maximum)
                if (pool := parts.fleet.pools.get(name)) is None:
                    raise NotFound(f"there is no node type {name!r}")
                if maximum < min(pool.maximum, promised := parts.clusters.promised(name)):
                    raise Refused(f"virtual clusters are guaranteed {promised} {name}")
                pool.limits = minimum, maximum
            case m.DrainNode(_, node, deadline_s, again):
                member = parts.fleet.members.get(node)
                if member is None or member.state is NodeState.STOPPING:
                    if again:  # It left while the client was away, and its figures with it.
                        return DrainReport(node, 0.0, 0, 0, 0, 0, 0)
                    raise NotFound(f"there is no node {node!r}")
                owner.drains.setdefault(node, []).append(question.id)
                parts.actors.membership.drain(member, deadline_s, "a drain was asked for", now)
                parts.actors.try_again(node)
                return _LATER
            case m.CreateCluster():
                parts.clusters.create(question, f"{owner.id} {question.id}", now)
            case m.UpdateCluster():
                parts.clusters.update(question, f"{owner.id} {question.id}", now)
            case m.RemoveCluster(_, name, force, again):
                if not again or name in parts.fleet.clusters:
                    return self._remove_cluster(name, force, since, now)
            case m.CreateToken():
                if question.cluster != DEFAULT:
                    parts.clusters.find(question.cluster)
                parts.keyring.add(question)
                return parts.keyring.pin
            case m.ListTokens():
                return parts.keyring.listing()
            case m.RevokeToken(_, name):
                if name == owner.principal.user:
                    raise Refused("a token cannot revoke itself; use another admin token")
                self._revoke(parts.keyring.revoke(name), now)
        return None

    def _remove_cluster(self, name: str, force: bool, since: float, now: float) -> object:
        clusters, jobs = self._parts.clusters, self._parts.jobs
        lasting, tasks = clusters.users(name)
        own = [job for job, record in jobs.unfinished.items() if record.principal.cluster == name]
        if not force and (lasting or own or tasks):
            if now < since + SETTLE_S:
                self.wake_at = min(self.wake_at, since + SETTLE_S)
                return _AGAIN
            users = ", ".join(list(dict.fromkeys([*own, *lasting, *["tasks"] * tasks]))[:4])
            raise Refused(f"{title(name)} is in use by {users}; force its removal to end them")
        reason = f"{title(name)} has been removed"
        for job in own:
            jobs.abort(job, reason, now)
        clusters.remove(name, reason, now)
        self.wake_at = now
        return None

    def _member(self, node: str) -> Member:
        if node not in self._parts.fleet.members:
            raise NotFound(f"there is no node {node!r}")
        return self._parts.fleet.members[node]


def _checked_id(name: str, kind: str) -> str:
    prefix, _, rest = name.partition("-")
    if prefix != kind or not (rest.isascii() and rest.isalnum() and len(rest) <= 32):
        raise Refused(f"{name!r} is no id for a new {kind}")
    return name
