"""A job's life: wait for its nodes, run, and end with everything that it made.

Its command runs under a detached actor of the same id, which is the root of all its work.
"""

from ebbtide.head import records
from ebbtide.head.actors import Actors
from ebbtide.head.clusters import Clusters
from ebbtide.head.logs import Logs
from ebbtide.head.scaler import Scaler
from ebbtide.model import messages as m
from ebbtide.model import status
from ebbtide.model.credentials import Principal
from ebbtide.model.errors import AuthError, NotFound, Refused
from ebbtide.model.machine import NEVER
from ebbtide.model.nodes import NodeState
from ebbtide.model.plugins import nearest
from ebbtide.model.shape import is_job
from ebbtide.model.status import JobState
from ebbtide.model.virtual import DEFAULT, VirtualCluster, title
from ebbtide.scaling import autoscaler
from ebbtide.scaling.fleet import Fleet
from ebbtide.scaling.supply import Census

MAX_UNFINISHED = 10_000
MAX_FINISHED = 1000  # Older ones are forgotten, with their logs.
STOP_GRACE_S = 10.0  # From SIGTERM to SIGKILL.


class Jobs:
    def __init__(self, fleet: Fleet, actors: Actors, clusters: Clusters, scaler: Scaler) -> None:
        self.all: dict[str, records.Job] = {}
        self.unfinished: dict[str, records.Job] = {}  # In the order of their turns.
        self.changed: set[str] = set()
        self.logs = Logs()
        self.wake_at = NEVER
        self._fleet = fleet
        self._actors = actors
        self._clusters = clusters
        self._scaler = scaler
        self._kill_at: dict[str, float] = {}
        self._holdups: dict[str, str] = {}

    def add(self, name: str, job: records.Job) -> None:
        self.all[name] = job
        if not job.state.final:
            self.unfinished[name] = job
        self.changed.add(name)

    def find(self, name: str, principal: Principal | None = None) -> records.Job:
        """With a principal, only if that may see its output and stop it."""
        if name not in self.all:
            raise NotFound(f"there is no job {name!r}")
        if principal is not None and not principal.may_touch(self.all[name].principal.user):
            raise AuthError(f"{name} belongs to another user")
        return self.all[name]

    def submit(self, order: m.SubmitJob, principal: Principal, now: float) -> None:
        name, nodes = order.runner.actor.id, order.nodes
        if name in self.all:
            return  # Asked again after a reconnection.
        if not is_job(name):
            raise Refused(f"{name!r} is no id for a new job")
        if len(self.unfinished) >= MAX_UNFINISHED:
            raise Refused(f"{MAX_UNFINISHED:,} jobs are unfinished, which is the limit")
        parent, census = self._clusters.find(principal.cluster), self._clusters.census(now)
        if nodes and not parent.divisible:
            raise Refused(
                f"{title(parent.name)} is not divisible, so a job has no nodes of its own"
            )
        if parent.name != DEFAULT and parent.divisible and not nodes:
            nodes = {max(parent.nodes, key=lambda kind: parent.limit(kind) > 0): 1}
        if obstacle := self._obstacle(nodes, parent, census):
            raise Refused(obstacle)
        serial = next(reversed(self.all.values())).serial + 1 if self.all else 0
        job = records.Job(serial, principal, order.command, nodes, order.submitted_at, order.runner)
        self.add(name, job)

    def _limit(self, parent: VirtualCluster, kind: str, census: Census) -> int:
        if parent.name != DEFAULT:
            return min(parent.limit(kind), census.capacity(kind) - self._others(parent, kind))
        return census.capacity(kind) - self._clusters.promised(kind)

    def _others(self, parent: VirtualCluster, kind: str) -> int:
        return self._clusters.promised(kind) - parent.guarantee(kind)

    def _obstacle(
        self, nodes: dict[str, int], parent: VirtualCluster, census: Census
    ) -> str | None:
        for kind, count in nodes.items():
            if kind not in census.types:
                return f"there is no node type {kind!r}: {nearest(kind, census.types)}"
            if count > (most := max(0, self._limit(parent, kind, census))):
                return f"{title(parent.name)} can give a job at most {most} {kind}, not {count}"
        return None

    def stop(self, name: str, reason: str, now: float) -> None:
        job = self.all[name]
        if job.state is JobState.WAITING:
            self._finish(name, JobState.STOPPED, reason, now)
        elif job.state is JobState.RUNNING:
            job.state, job.reason = JobState.STOPPING, reason
            self.changed.add(name)

    def exited(self, name: str, code: int, reason: str, now: float) -> None:
        if job := self.unfinished.get(name):
            job.exit_code = code
            self._finish(name, JobState.FAILED if code else JobState.SUCCEEDED, reason, now)

    def abort(self, name: str, reason: str, now: float) -> None:
        self._finish(name, JobState.STOPPED, reason, now)

    def _finish(self, name: str, state: JobState, reason: str, now: float) -> None:
        job = self.unfinished.pop(name)
        if job.state is JobState.STOPPING:
            state, reason = JobState.STOPPED, job.reason
        job.state, job.reason, job.runner = state, reason, None
        self.changed.add(name)
        self._kill_at.pop(name, None)
        if actor := self._actors.all.get(name):
            self._actors.finish(actor, reason, now)
        if (own := _own_cluster(name, job)) in self._fleet.clusters:
            self._clusters.remove(own, f"{name} has ended", now)
        if len(self.all) - len(self.unfinished) > MAX_FINISHED:
            oldest = next(old for old in self.all if old not in self.unfinished)
            del self.all[oldest]
            self.changed.add(oldest)
            self.logs.drop(oldest)

    # Decisions

    def decide(self, now: float) -> None:
        self._holdups, self.wake_at = {}, NEVER
        census = None
        first_waiting: dict[str, str] = {}  # By parent.
        for name, job in list(self.unfinished.items()):
            parent = job.principal.cluster
            if job.runner is None:
                self._tend(name, job, now)
            elif parent not in self._fleet.clusters:
                self.abort(name, f"{title(parent)} has been removed", now)
            elif not job.nodes:
                self._start(name, job, parent, now)
            elif parent in first_waiting:
                self._holdups[name] = f"it is behind {first_waiting[parent]}"
            elif not self._actors.membership.recovering:
                census = census or self._clusters.census(now)
                if holdup := self._gather(name, job, census, now):
                    self._holdups[name], first_waiting[parent] = holdup, name

    def _gather(self, name: str, job: records.Job, census: Census, now: float) -> str | None:
        """Jobs get their nodes one at a time, so that no two hold a part each."""
        own, parent = _own_cluster(name, job), self._fleet.clusters[job.principal.cluster]
        if own not in self._fleet.clusters:
            running = [child for child in self._fleet.children(parent.name) if child.job]
            for kind, count in job.nodes.items():
                limit = self._limit(parent, kind, census)
                if count + (taken := sum(other.guarantee(kind) for other in running)) > limit:
                    return (
                        f"it needs {count} {kind}, and other jobs have {taken} of the "
                        f"{max(0, limit)} that {title(parent.name)} can give"
                    )
            quotas = {kind: (count, count) for kind, count in job.nodes.items()}
            self._clusters.put(VirtualCluster(own, quotas, parent.name, job=name))
        for kind, count in job.nodes.items():
            if sum(n.state is NodeState.READY for n in census.own[own, kind]) < count:
                supplies = self._scaler.supplies.get(own, ())
                notes = [
                    n for s in supplies if s.room or s.coming for n in autoscaler.notes(s, now)
                ]
                notes = [note for note in notes if "at its limit" not in note]
                return "; ".join([f"it is getting its {count} {kind}", *notes])
        self._start(name, job, own, now)
        return None

    def _start(self, name: str, job: records.Job, cluster: str, now: float) -> None:
        assert job.runner is not None
        self._actors.create(name, job.principal._replace(cluster=cluster), job.runner, now)
        job.runner = None
        self.changed.add(name)

    def _tend(self, name: str, job: records.Job, now: float) -> None:
        actor = self._actors.all.get(name)
        if actor is None:
            reason = self._actors.epitaph(name).reason.partition("has ended: ")[2]
            self._finish(name, JobState.FAILED, reason or self._actors.epitaph(name).reason, now)
            self.wake_at = now
        elif job.state is JobState.WAITING and actor.home is not None:
            job.state = JobState.RUNNING
            self.changed.add(name)
        elif job.state is JobState.STOPPING:
            if now >= (kill_at := self._kill_at.setdefault(name, now + STOP_GRACE_S)):
                self.abort(name, job.reason, now)
            self.wake_at = min(self.wake_at, kill_at)

    def describe(self, name: str, now: float) -> status.Job:
        job, actor = self.all[name], self._actors.all.get(name)
        reason = self._holdups.get(name) or job.reason
        if actor and actor.request:
            scheduler = self._actors.scheduler
            notes = scheduler.explain(actor.request), self._scaler.explain(actor.request, now)
            reason = "; ".join(filter(None, notes))
        return status.Job(
            id=name,
            user=job.principal.user,
            command=job.command,
            virtual_cluster=job.principal.cluster or None,
            nodes=job.nodes,
            state=job.state,
            reason=reason,
            exit_code=job.exit_code,
            submitted_at=job.submitted_at,
            node=actor.home.node if actor and actor.home else None,
        )


def _own_cluster(name: str, job: records.Job) -> str:
    return f"{job.principal.cluster}/{name}".lstrip("/")
